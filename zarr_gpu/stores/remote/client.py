"""What all stores over HTTP share: one attempt at a request, and what its answer means."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.base import DeniedError, check_size
from zarr_gpu.stores.remote.tasks import TRANSIENT_STATUSES, TransientError, retrying, sleep
from zarr_gpu.stores.remote.transport import Body, Reply, Settings, send

# They tune fsspec's file objects, caches and connection pools, none of which is used here.
_WITHOUT_EFFECT = frozenset({
    "asynchronous", "loop", "batch_size", "skip_instance_cache", "use_listings_cache", "listings_expiry_time",
    "max_paths", "cache_timeout", "block_size", "blocksize", "default_block_size", "cache_type", "default_cache_type",
    "default_fill_cache", "cache_options", "max_concurrency", "max_pool_connections", "cache_regions", "trust_env",
    "simple_links", "same_scheme", "retries", "allow_http", "project",
})  # fmt: skip


class StorageOptions:
    """Options that nobody takes are left over, and mean that the store is fsspec's to open."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in options.items() if value is not None}
        for group in ("client_kwargs", "config_kwargs"):
            self._left = {**self._left.pop(group, {}), **self._left}

    def take(self, *spellings: str) -> Any:
        values = [self._left.pop(name, None) for name in spellings]
        return next((value for value in values if value is not None), None)

    def take_if(self, name: str, is_ours: Callable[[Any], bool]) -> Any:
        return self.take(name) if name in self._left and is_ours(self._left[name]) else None

    def take_settings(self, **defaults: Any) -> Settings:
        self._left = {name: value for name, value in defaults.items() if value is not None} | self._left
        if False in (self.take("verify_ssl"), self.take_if("ssl", lambda value: value is False)):
            self._left["verify"] = False
        if (timeout := self.take("read_timeout", "connect_timeout")) is not None:
            self._left.setdefault("timeout", timeout)
        if hasattr(timeout := self._left.get("timeout"), "sock_read"):  # aiohttp's ClientTimeout
            self._left["timeout"] = timeout.sock_read or timeout.total  # type: ignore[union-attr]
        return Settings(
            **{each.name: value for each in fields(Settings) if (value := self.take(each.name)) is not None}
        )

    @property
    def left_over(self) -> list[str]:
        return sorted(self._left.keys() - _WITHOUT_EFFECT)


T = TypeVar("T")

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 10
_NO_BUCKET = frozenset({"NoSuchBucket", "ContainerNotFound"})
_ENCODINGS = frozenset({"gzip", "x-gzip", "deflate"})


def _names(url: str, key: str) -> bool:
    """Whether a URL that a server has redirected to is still that of the key."""
    return unquote(urlsplit(url).path).rstrip("/").endswith(f"/{key}".rstrip("/"))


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
        self.ignored_range = False
        self._has_answered = False

    @abstractmethod
    def url(self, key: str) -> str: ...

    @abstractmethod
    def authorized(
        self, method: str, url: str, headers: Mapping[str, str], body: Body | None
    ) -> tuple[str, dict[str, str]]:
        """The URL and headers to send."""

    @abstractmethod
    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]: ...

    @abstractmethod
    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]: ...

    def _moved(self, url: str, reply: Reply) -> str | None:
        """Where to ask instead."""
        if reply.status not in _REDIRECTS or "location" not in reply.headers:
            return None
        with suppress(ValueError):
            return urljoin(url, reply.headers["location"])
        raise StoreError(f"{self.name}: the server redirects to a malformed URL")

    def _is_own(self, url: str) -> bool:
        own, other = urlsplit(self.url("")), urlsplit(url)
        return own[:2] == other[:2] or (other.scheme == "https" and own.netloc == other.netloc)

    def address(self) -> tuple[object, ...]:
        """With the endpoint that is really used, which a configuration file may have chosen."""
        return self.name, self.url("").partition("?")[0]

    def name_of(self, key: str) -> str:
        return f"{self.name}/{key}" if key else self.name

    def retrying(self, attempt: Callable[[], T], key: str, pause: Callable[[float], None] = sleep) -> T:
        return retrying(attempt, self.name_of(key), self.settings.retry_seconds, pause, self._has_answered)

    def send(self, method: str, key: str, url: str, headers: Mapping[str, str], body: Body | None = None) -> Reply:
        """Follows redirects, with credentials for the store's own host only."""
        headers = {"Accept-Encoding": "identity", "User-Agent": "zarr_gpu", **headers}
        for hop in range(_MAX_REDIRECTS):
            request = self.authorized(method, url, headers, body) if not hop or self._is_own(url) else (url, headers)
            reply = send(self.name_of(key), method, *request, body, self.settings)
            self._has_answered = True
            if reply.status < 300:
                return reply
            with reply:
                cause = reply.summary
            if reply.status in TRANSIENT_STATUSES or reply.error_code == "RequestTimeout":
                refused = reply.status in (408, 429, 503)
                raise TransientError(cause, wait_seconds=reply.retry_after_seconds, refused=refused)
            if (moved := self._moved(url, reply)) is None:
                if reply.status == 404 and hop and not _names(url, key):
                    raise StoreError(f"{self.name_of(key)}: redirected to a page that is not found, as a login may be")
                return reply
            url = moved
        raise StoreError(f"{self.name_of(key)}: more than {_MAX_REDIRECTS} redirects, the last with {cause}")

    def refusal(self, key: str, reply: Reply, hint: str = "") -> StoreError:
        if reply.status in (401, 403):
            return DeniedError(f"{self.name_of(key)}: {reply.summary}; check the credentials{hint}")
        return StoreError(f"{self.name_of(key)}: {reply.summary}")

    def get(self, key: str, byte_range: str | None = None, method: str = "GET") -> Reply | None:
        """None for a definite not-found. A range that the server does not take comes back with its status."""
        reply = self.send(method, key, self.url(key), {"Range": f"bytes={byte_range}"} if byte_range else {})
        status = reply.status
        if status == 200 or (byte_range and status in (206, 400, 416, 501)):
            return reply
        with reply:
            if status == 404 and reply.error_code not in _NO_BUCKET:
                return None
            if status == 403 and self.settings.missing_on_403 and reply.error_code in ("", "AccessDenied"):
                return None
            hint = '. If this server answers 403 for absent keys, pass storage_options={"missing_on_403": True}'
            raise self.refusal(key, reply, hint if status == 403 and not self.settings.missing_on_403 else "")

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
