"""Single HTTP requests. It runs on plain sockets and threads, so it works after a fork and inside an event loop."""

import re
import ssl
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.remote.flight import MAX_IN_FLIGHT, LocalToProcess
from zarr_gpu.stores.remote.retry import RETRY_SECONDS, PassingError

# Small enough to stay in the cache, and for the allocator to reuse its pages.
BLOCK_BYTES = 256 * KiB
# Reading this much that is not wanted is cheaper than a new connection.
_DRAIN_BYTES = 64 * KiB

_managers = LocalToProcess[dict[tuple[str | None, bool | str], urllib3.PoolManager]]()
_routes = LocalToProcess[dict[tuple[str, str], str | None]]()


@dataclass(frozen=True)
class Settings:
    """The storage options that every store over HTTP takes."""

    timeout: float = 30.0  # for a connection, and for each wait for bytes
    retry_seconds: float = RETRY_SECONDS
    concurrency: int = 64
    missing_on_403: bool = False
    verify: bool | str = True  # or the path of trusted certificates
    conditional_writes: bool = True

    def __post_init__(self) -> None:
        if not (self.timeout > 0 and self.retry_seconds >= 0 and 1 <= self.concurrency <= MAX_IN_FLIGHT):
            raise ValueError(f"timeout must be above 0, retry_seconds at least 0, and concurrency 1 to {MAX_IN_FLIGHT}")


def _proxy_for(url: str) -> str | None:
    routes, (scheme, host) = _routes.get(dict), urlsplit(url)[:2]
    if (scheme, host) not in routes:
        routes[scheme, host] = None if proxy_bypass(host) else getproxies().get(scheme)
    return routes[scheme, host]


def _manager(url: str, verify: bool | str) -> urllib3.PoolManager:
    proxy, managers, secure = _proxy_for(url), _managers.get(dict), url.startswith("https")
    key = proxy, verify if secure else ""
    if key not in managers:
        # One context, since loading certificates takes longer than a request.
        options = {"maxsize": MAX_IN_FLIGHT, "num_pools": 32, "ssl_context": _context(verify) if secure else None}
        if secure and not verify:
            options["cert_reqs"] = ssl.CERT_NONE
        if proxy:
            address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
            manager: urllib3.PoolManager = urllib3.ProxyManager(address.url, proxy_headers=login, **options)  # type: ignore[arg-type]
        else:
            manager = urllib3.PoolManager(**options)  # type: ignore[arg-type]
        managers.setdefault(key, manager)
    return managers[key]


def _context(verify: bool | str) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _failure(name: str, error: Exception) -> Exception:
    """Made of class names and the system's own words, since urllib3's messages quote URLs and headers."""
    cause = error.__cause__ or next((part for part in error.args if isinstance(part, Exception)), error)
    words = getattr(cause, "strerror", None) or type(cause).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return StoreError(f"{name}: the server's certificate is not trusted: {cause.verify_message}")
    if isinstance(error, exceptions.DecodeError):
        return StoreError(f"{name}: the answer does not match its Content-Encoding")
    if isinstance(error, ValueError):
        return StoreError(f"{name}: the URL or a header is malformed ({type(error).__name__})")
    if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ProxyError):
        return PassingError(f"cannot connect ({words})", connected=False)
    return PassingError(f"the connection failed ({words})")


class Reply:
    """An answer whose body has not been read. As a context, it gives the connection back."""

    def __init__(self, name: str, method: str, response: urllib3.BaseHTTPResponse) -> None:
        self._name, self.method, self._response = name, method, response
        self.status, self.headers = response.status, response.headers
        self.length: int | None = response.length_remaining
        self._error_code: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        left = self._response.length_remaining
        if left is not None and left <= _DRAIN_BYTES and not isinstance(sys.exception(), KeyboardInterrupt):
            self._response.drain_conn()
        else:
            self._response.close()
        self._response.release_conn()

    def blocks(self, limit_bytes: int, decode: bool = False) -> Iterator[bytes]:
        """The body, up to the limit."""
        while limit_bytes > 0:
            try:
                block = self._response.read(min(BLOCK_BYTES, limit_bytes), decode_content=decode)
            except (exceptions.HTTPError, OSError) as error:
                failure = _failure(self._name, error)
            else:
                if not block:
                    return
                limit_bytes -= len(block)
                yield block
                continue
            raise failure

    @property
    def error_code(self) -> str:
        """The one word by which object stores name a failure. The rest of such a body may quote credentials."""
        if self._error_code is None:
            found = re.search(rb"<Code>(\w{1,64})</Code>", b"".join(self.blocks(_DRAIN_BYTES)))
            self._error_code = found[1].decode() if found else ""
        return self._error_code

    @property
    def summary(self) -> str:
        return f"HTTP {self.status} {self.error_code}".rstrip()

    def seconds_between(self, earlier: str, later: str) -> float | None:
        """Of two headers that hold dates."""
        try:
            return (
                parsedate_to_datetime(self.headers[later]) - parsedate_to_datetime(self.headers[earlier])
            ).total_seconds()
        except (KeyError, ValueError, TypeError):
            return None

    @property
    def retry_after_seconds(self) -> float:
        value = self.headers.get("Retry-After", "")
        return float(value) if value.isdecimal() else self.seconds_between("Date", "Retry-After") or 0.0


def send(name: str, method: str, url: str, headers: Mapping[str, str], body: bytes | None, settings: Settings) -> Reply:
    try:
        response = _manager(url, settings.verify).urlopen(
            method,
            url,
            headers=headers,
            body=body,
            timeout=settings.timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
    except (exceptions.HTTPError, ValueError) as error:
        failure = _failure(name, error)
    else:
        return Reply(name, method, response)
    raise failure  # outside the handler, so that the first error is not kept as its context
