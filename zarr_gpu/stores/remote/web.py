"""A plain web server: read-only, and listed only if it serves index pages. Also its redirects and logins."""

import re
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from http.client import HTTPMessage
from http.cookiejar import CookieJar
from types import SimpleNamespace
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import Request

from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.stores.remote.client import REDIRECT_STATUSES, Client, Headers, Redirects
from zarr_gpu.stores.remote.logins import basic_login, login_in_netrc, login_in_url, shared
from zarr_gpu.stores.remote.options import Settings, StorageOptions
from zarr_gpu.stores.remote.secrets import digest, unsigned
from zarr_gpu.stores.remote.tasks import LocalToProcess, TransientError
from zarr_gpu.stores.remote.transport import Body, Reply
from zarr_gpu.stores.writers import key_lock

# What may stand in a URL's path as it is; "%" too, since the user's URL may be encoded already.
_PATH_CHARACTERS = "/%:@!$&'()*+,;="
# The files of a Hugging Face commit never change.
_AT_COMMIT = re.compile(r"/resolve/[0-9a-f]{40}/")
# A signed URL takes about 1 KiB.
_MOST_LASTING_REDIRECTS = 16_384


def _split(url: str) -> SplitResult:
    with suppress(ValueError):  # its message may quote the password
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return parts
    raise ValueError("the URL has no valid host and port; a password in it must be percent-encoded")


class _Session:
    """What a process has learned from the servers of one store."""

    def __init__(self) -> None:
        self.cookies: CookieJar | None = None
        self.hosts_that_want_logins: set[str] = set()
        self.has_redirected = False
        self.lasting_redirects: Redirects = {}


class RedirectingClient(Client):
    """A client of a server that may send each request on to a mirror, a CDN or a login page."""

    def __init__(self, name: str, identity: int, settings: Settings) -> None:
        super().__init__(name, identity, settings)
        self._sessions = LocalToProcess[_Session]()

    @property
    def _session(self) -> _Session:
        return self._sessions.get(lambda: shared((_Session, self.name, self.identity), _Session))

    def _observe(self, reply: Reply) -> None:
        super()._observe(reply)
        if "x-ms-request-id" in reply.headers or "x-ms-blob-type" in reply.headers:
            self.has_suffixes = False  # Azure would send the whole blob
        if reply.status in REDIRECT_STATUSES:
            session = self._session
            session.has_redirected = True
            if reply.cookies:  # a login page sends the client back with one
                message = HTTPMessage()
                for cookie in reply.cookies:
                    message["Set-Cookie"] = cookie
                response: Any = SimpleNamespace(info=lambda: message)
                session.cookies = CookieJar() if session.cookies is None else session.cookies
                session.cookies.extract_cookies(response, Request(reply.url))

    def _netrc_login(self, url: str) -> Headers:
        """Only the store's own host may get the file's default login, and none travels unencrypted by a redirect."""
        parts, is_own, trusts = urlsplit(url), self._is_own(url), self.settings.trust_env
        if trusts is False or not (parts.scheme == "https" or self.url("").startswith("http:")):
            return {}
        login = login_in_netrc(parts.hostname or "", or_default=bool(trusts) and is_own)
        return {"Authorization": basic_login(*login)} if login else {}

    def _headers_elsewhere(self, url: str, headers: Headers) -> Headers:
        session, trusts = self._session, self.settings.trust_env
        if trusts or (session.hosts_that_want_logins and urlsplit(url).netloc in session.hosts_that_want_logins):
            headers = {**headers, **self._netrc_login(url)}
        if session.cookies and url.startswith(("http://", "https://")):
            session.cookies.add_cookie_header(request := Request(url))
            headers = {**headers, **dict(request.header_items())}
        return headers

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        is_denied = reply.status in (401, 403) and "authorization" not in map(str.lower, sent)
        if not (is_denied and self._netrc_login(reply.url)):
            return False
        self._session.hosts_that_want_logins.add(urlsplit(reply.url).netloc)
        return True

    def _ask_for(self, method: str, key: str, headers: Headers, redirects: Redirects | None) -> Reply:
        """The ranges of an object follow one redirect, so they come from one mirror and count once in a quota."""
        url, session = self.url(key), self._session
        if redirects is None:
            return self.send(method, key, url, headers)
        if session.has_redirected and _AT_COMMIT.search(url):
            redirects = session.lasting_redirects
            if len(redirects) > _MOST_LASTING_REDIRECTS:
                redirects.clear()

        def follow() -> Reply:
            reply = self.send(method, key, url, headers)
            if session.has_redirected:
                redirects[key] = reply.url if reply.status < 300 else url
            return reply

        if not session.has_redirected:
            return follow()
        while True:
            with key_lock((id(redirects), key)):
                if (target := redirects.get(key)) is None:
                    return follow()
            if target == url:
                return follow()
            try:
                reply = self.send(method, key, target, headers, is_redirected=True)
            except (TransientError, StoreError):
                pass
            else:
                if reply.status < 300 or reply.status == 416:
                    return reply
            # Its signature has expired, or the mirror is down.
            with key_lock((id(redirects), key)):
                if redirects.get(key, target) == target:
                    redirects.pop(key, None)
                    return follow()


class WebClient(RedirectingClient):
    """A folder on a web server."""

    has_exact_tags = False

    def __init__(self, url: str, options: StorageOptions) -> None:
        parts = _split(url)
        path = quote(parts.path.rstrip("/"), _PATH_CHARACTERS)
        self._root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = dict(options.take("headers") or {})
        if login := options.take("auth") or login_in_url(parts):
            self._headers["Authorization"] = basic_login(login[0], login[1])
        super().__init__(self._root, digest(self._query, sorted(self._headers.items())), options.take_settings())

    def url(self, key: str) -> str:
        return f"{self._root}/{quote(key)}{self._query}"

    def address(self) -> tuple[object, ...]:
        """Any header or parameter may choose the content, except those of a known signature."""
        return self._root, digest(unsigned(self._query.removeprefix("?")), sorted(self._headers.items()))

    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        given, defaults = {name.lower() for name in self._headers}, self._headers_elsewhere(url, headers)
        return url, {**{name: value for name, value in defaults.items() if name.lower() not in given}, **self._headers}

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
        if not names:  # some other page; a folder worth listing has metadata in it
            raise self._cannot_list(prefix)
        return sorted(name for name in names if name[-1] != "/"), sorted(name[:-1] for name in names if name[-1] == "/")

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        raise self._cannot_list(prefix)


class _Links(HTMLParser):
    """Collects the links of an index page."""

    def __init__(self, base: str) -> None:
        super().__init__()
        self._base = base
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            with suppress(ValueError):  # no URL, and so no member
                self.links.append(urljoin(self._base, link))
