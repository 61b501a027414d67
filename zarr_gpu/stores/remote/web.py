"""A plain web server: read-only, and listed only if it serves index pages."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.stores.remote.client import Client, StorageOptions
from zarr_gpu.stores.remote.secrets import digest, unsigned
from zarr_gpu.stores.remote.transport import Body, basic_login, login_in

# What may stand in a URL's path as it is; "%" too, since the user's URL may be encoded already.
_PATH_CHARACTERS = "/%:@!$&'()*+,;="


def _split(url: str) -> SplitResult:
    with suppress(ValueError):  # its message may quote the password
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return parts
    raise ValueError("the URL has no valid host and port; a password in it must be percent-encoded")


class WebClient(Client):
    has_exact_tags = False

    def __init__(self, url: str, options: StorageOptions) -> None:
        parts = _split(url)
        self._root = (
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quote(parts.path.rstrip('/'), _PATH_CHARACTERS)}"
        )
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = dict(options.take("headers") or {})
        if login := options.take("auth") or login_in(parts):
            self._headers["Authorization"] = basic_login(login[0], login[1])
        super().__init__(self._root, digest(self._query, sorted(self._headers.items())), options.take_settings())

    def url(self, key: str) -> str:
        return f"{self._root}/{quote(key)}{self._query}"

    def address(self) -> tuple[object, ...]:
        """Any header or parameter may choose the content, except those of a known signature."""
        return self._root, digest(unsigned(self._query.removeprefix("?")), sorted(self._headers.items()))

    def authorized(
        self, method: str, url: str, headers: Mapping[str, str], body: Body | None
    ) -> tuple[str, dict[str, str]]:
        own = {name.lower() for name in self._headers}
        return url, {**{name: value for name, value in headers.items() if name.lower() not in own}, **self._headers}

    def _cannot_list(self, prefix: str) -> UnsupportedError:
        advice = "open members by name, or consolidate the metadata"
        return UnsupportedError(f"{self.name_of(prefix)} cannot be listed over HTTP: {advice}")

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        def attempt() -> bytes:
            with self.send("GET", prefix, self.url(prefix), {}) as reply:
                if reply.status != 200 or "html" not in reply.headers.get("content-type", ""):
                    raise self._cannot_list(prefix)
                return self.body(prefix, reply, MAX_METADATA_BYTES)

        page = _Links(folder := f"{self._root}/{quote(prefix)}")
        page.feed(self.retrying(attempt, prefix).decode(errors="replace"))
        paths = {unquote(link.partition("?")[0].partition("#")[0]) for link in page.links}
        names = {path.removeprefix(unquote(folder)) for path in paths if path.startswith(unquote(folder))}
        names = {name for name in names if name.strip("./") and "/" not in name[:-1]}
        if not names:  # some other page; a folder worth listing has a document in it
            raise self._cannot_list(prefix)
        return sorted(name for name in names if name[-1] != "/"), sorted(name[:-1] for name in names if name[-1] == "/")

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        raise self._cannot_list(prefix)


class _Links(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self._base = base
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            with suppress(ValueError):  # no URL, and so no member
                self.links.append(urljoin(self._base, link))
