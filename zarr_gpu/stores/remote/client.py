"""What all stores over HTTP share: one attempt at a request, and what its answer means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.base import DeniedError, check_size
from zarr_gpu.stores.remote.options import Settings
from zarr_gpu.stores.remote.tasks import TRANSIENT_STATUSES, TransientError, retrying, sleep
from zarr_gpu.stores.remote.transport import Body, Reply, send

T = TypeVar("T")
Headers: TypeAlias = Mapping[str, str]
#: By key, the URL to which its requests have led during one read.
Redirects: TypeAlias = dict[str, str]

REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 10
# With these codes, a 404 says nothing about the key.
_NO_STORE = frozenset({"NoSuchBucket", "ContainerNotFound", "RepoNotFound", "RevisionNotFound"})
_ENCODINGS = frozenset({"gzip", "x-gzip", "deflate"})


def _names(url: str, key: str) -> bool:
    """Whether a URL that a server has redirected to is still that of the key."""
    return unquote(urlsplit(url).path).rstrip("/").endswith(f"/{key}".rstrip("/"))


def _location(name: str, reply: Reply) -> str:
    with suppress(ValueError):
        return urljoin(reply.url, reply.headers["location"])
    raise StoreError(f"{name}: the server redirects to a malformed URL")


class Client(ABC):
    """Speaks to one service about the keys under one root. It can be pickled."""

    #: The service takes a range that counts from the end.
    has_suffixes = True
    #: Content-Encoding is of the transfer, and not a label on the stored bytes.
    decodes_content = True
    #: Every change of an object changes its ETag, however soon it follows the last.
    has_exact_tags = True

    def __init__(self, name: str, identity: int, settings: Settings) -> None:
        self.name, self.identity, self.settings = name, identity, settings
        #: The server has answered the last request for a range with the whole object.
        self.ignored_range = False
        #: Hardly two answers about these objects have the same ETag, so their ranges cannot be joined.
        self.keys_without_stable_tags: set[str] = set()
        self._has_answered = False

    @abstractmethod
    def url(self, key: str) -> str: ...

    @abstractmethod
    def authorized(self, method: str, url: str, headers: Headers, body: Body | None) -> tuple[str, Headers]:
        """Return the URL and the headers to send to the store's own host."""

    @abstractmethod
    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]: ...

    @abstractmethod
    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]: ...

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        """A web server would have to be asked for each object, so by default none is listed."""
        return iter(())

    def _headers_elsewhere(self, url: str, headers: Headers) -> Headers:
        """Return the headers for another host, to which a redirect has led. It gets none of the store's credentials."""
        return headers

    def _connection_settings(self) -> Settings:
        return self.settings

    def _observe(self, reply: Reply) -> None:
        """Learn from an answer what kind of server this is."""
        self._has_answered = True

    def _log_in(self, sent: Headers, reply: Reply) -> bool:
        """After a failed request, return whether there are now credentials that it lacked."""
        return False

    def _corrected(self, sent: Headers, reply: Reply) -> str | None:
        """Return the URL to ask again, if the answer has told how the request should have been made."""
        return None

    def _advice_on_denial(self) -> str:
        return "check the credentials"

    def _is_own(self, url: str) -> bool:
        own, other = urlsplit(self.url("")), urlsplit(url)
        return own[:2] == other[:2] or (other.scheme == "https" and own.netloc == other.netloc)

    def address(self) -> tuple[object, ...]:
        """Identify the objects by the endpoint that is really used, which a configuration file may have chosen."""
        return self.name, self.url("").partition("?")[0]

    def name_of(self, key: str) -> str:
        return f"{self.name}/{key}" if key else self.name

    def retrying(self, attempt: Callable[[], T], key: str, pause: Callable[[float], None] = sleep) -> T:
        return retrying(attempt, self.name_of(key), self.settings.retry_seconds, pause, self._has_answered)

    def send(
        self, method: str, key: str, url: str, headers: Headers, body: Body | None = None, is_redirected: bool = False
    ) -> Reply:
        """Make a request, following redirects and logging in where the server asks for it."""
        name, headers = self.name_of(key), {"Accept-Encoding": "identity", "User-Agent": "zarr_gpu", **headers}
        may_log_in = True
        for _ in range(_MAX_REDIRECTS):
            is_own = not is_redirected or self._is_own(url)
            target, sent = (
                self.authorized(method, url, headers, body) if is_own else (url, self._headers_elsewhere(url, headers))
            )
            reply = send(name, method, target, sent, body, self._connection_settings())
            reply.url = url
            self._observe(reply)
            if reply.status < 300:
                return reply
            with reply:
                cause = reply.summary
            if reply.status in TRANSIENT_STATUSES or reply.error_code == "RequestTimeout":
                rejected = reply.status in (408, 429, 503)
                raise TransientError(cause, wait_seconds=reply.retry_after_seconds, rejected=rejected)
            if corrected := self._corrected(sent, reply):
                url = corrected
            elif reply.status in REDIRECT_STATUSES and "location" in reply.headers:
                url, is_redirected, may_log_in = _location(name, reply), True, True
            elif may_log_in and self._log_in(sent, reply):
                may_log_in = False
            elif reply.status == 404 and is_redirected and not _names(url, key):
                raise StoreError(f"{name}: redirected to a page that is not found, as a login may be")
            else:
                return reply
        raise StoreError(f"{name}: more than {_MAX_REDIRECTS} redirects, the last with {cause}")

    def error_for(self, key: str, reply: Reply, hint: str = "") -> StoreError:
        if reply.status in (401, 403):
            return DeniedError(f"{self.name_of(key)}: {reply.summary}; {self._advice_on_denial()}{hint}")
        return StoreError(f"{self.name_of(key)}: {reply.summary}")

    def _ask_for(self, method: str, key: str, headers: Headers, redirects: Redirects | None) -> Reply:
        return self.send(method, key, self.url(key), headers)

    def get(
        self, key: str, byte_range: str | None = None, method: str = "GET", redirects: Redirects | None = None
    ) -> Reply | None:
        """Ask for an object. Return None if it is definitely absent; a rejected range comes back with its status."""
        reply = self._ask_for(method, key, {"Range": f"bytes={byte_range}"} if byte_range else {}, redirects)
        status = reply.status
        if status == 200 or (byte_range and status in (206, 400, 416, 501)):
            return reply
        with reply:
            if status == 404 and reply.error_code not in _NO_STORE:
                return None
            if status == 403 and self.settings.missing_on_403 and reply.error_code in ("", "AccessDenied"):
                return None
            hint = '. If this server answers 403 for absent keys, pass storage_options={"missing_on_403": True}'
            raise self.error_for(key, reply, hint if status == 403 and not self.settings.missing_on_403 else "")

    def is_encoded(self, key: str, reply: Reply) -> bool:
        encoding = reply.headers.get("content-encoding", "").strip().lower()
        if not self.decodes_content or encoding in ("", "identity"):
            return False
        if encoding not in _ENCODINGS:
            raise StoreError(f"{self.name_of(key)}: the server sent Content-Encoding {encoding[:20]!r}, unasked")
        return True

    def body(self, key: str, reply: Reply, limit_bytes: int) -> bytes:
        encoded = self.is_encoded(key, reply)
        check_size(key, 0 if encoded else reply.length or 0, limit_bytes)
        data = b"".join(reply.blocks(limit_bytes + 1, encoded))
        check_size(key, len(data), limit_bytes)
        return data

    def read(self, key: str, limit_bytes: int, pause: Callable[[float], None] = sleep) -> tuple[bytes, Reply] | None:
        def attempt() -> tuple[bytes, Reply] | None:
            if (reply := self.get(key)) is None:
                return None
            with reply:
                return self.body(key, reply, limit_bytes), reply

        return self.retrying(attempt, key, pause)
