"""Single HTTP/1.1 requests.

A general client spends longer on a request than a core takes to decode a small chunk, and holds the GIL meanwhile.
"""

import http.client
import os
import re
import ssl
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from urllib.parse import quote, urlsplit

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.remote.connections import Body, Connection, Route, SettingError, pool
from zarr_gpu.stores.remote.flight import MAX_IN_FLIGHT, unwatch, watch
from zarr_gpu.stores.remote.reply import Reply, broken, words_for
from zarr_gpu.stores.remote.retry import RETRY_SECONDS, PassingError

_HEADER_NAMES = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]*")
_CONTROL = re.compile(r"[\0\r\n]")
# The system's timers take no more than a few decades.
_LONGEST_TIMEOUT_SECONDS = 1e6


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
        if isinstance(self.verify, os.PathLike):
            object.__setattr__(self, "verify", os.fspath(self.verify))
        kinds = {"timeout": Real, "retry_seconds": Real, "concurrency": int, "verify": bool | str}
        for name, value in vars(self).items():
            if not isinstance(value, kinds.get(name, bool)) or value == "":
                raise TypeError(f"the storage option {name} cannot be {value!r}")
        if not (self.timeout > 0 and self.retry_seconds >= 0 and 1 <= self.concurrency <= MAX_IN_FLIGHT):
            raise ValueError(f"timeout must be above 0, retry_seconds at least 0, and concurrency 1 to {MAX_IN_FLIGHT}")


def _route(url: str, settings: Settings) -> tuple[Route, str]:
    """With the path and query to ask for."""
    scheme, place, path, query, _ = urlsplit(url)
    host = place.rpartition("@")[2]
    if scheme not in ("http", "https") or not host:
        raise ValueError
    host = host if host.isascii() else host.encode("idna").decode()
    route = Route(scheme, host, settings.verify, min(float(settings.timeout), _LONGEST_TIMEOUT_SECONDS))
    return route, quote(f"{path or '/'}{'?' * bool(query)}{query}", string.punctuation)


def _head(method: str, target: str, headers: Mapping[str, str], body: Body | None, connection: Connection) -> bytes:
    scheme, host, *_ = connection.route
    if connection.proxy_headers is not None:
        target, headers = f"{scheme}://{host}{target}", {**headers, **connection.proxy_headers}
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if "host" not in map(str.lower, headers):
        lines.insert(1, f"Host: {host}")
    if body is not None:
        lines.append(f"Content-Length: {len(body)}")
    if _CONTROL.search("".join(lines)) or not _HEADER_NAMES.fullmatch("".join(headers)):
        raise ValueError
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _failure(name: str, error: Exception, connected: bool) -> Exception:
    if isinstance(error, ssl.SSLCertVerificationError):
        return StoreError(f"{name}: the server's certificate is not trusted: {error.verify_message}")
    if isinstance(error, SettingError):
        return StoreError(f"{name}: {error}")
    if isinstance(error, ValueError | http.client.InvalidURL):
        return StoreError(f"{name}: the URL or a header is malformed")
    if refusal := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return PassingError(f"cannot connect (the proxy answered {refusal[1]})", connected=False)
    return broken(error) if connected else PassingError(f"cannot connect ({words_for(error)})", connected=False)


def _exchange(name: str, method: str, head: bytes, body: Body | None, connection: Connection) -> Reply:
    connection.send(head)
    if body:
        with suppress(ConnectionError, ssl.SSLEOFError):  # a server that refuses a body may say why and hang up
            connection.send(body)
    return Reply(name, method, connection)


def send(name: str, method: str, url: str, headers: Mapping[str, str], body: Body | None, settings: Settings) -> Reply:
    connection = None
    try:
        route, target = _route(url, settings)
        connection = pool().take(route)
        try:
            watch(connection.interrupt)
            return _exchange(name, method, _head(method, target, headers, body, connection), body, connection)
        except BaseException:
            unwatch(connection.interrupt)
            connection.close()
            raise
    except StoreError:
        raise
    except (OSError, ValueError, SettingError, http.client.HTTPException) as error:
        failure = _failure(name, error, connected=connection is not None)
    raise failure  # outside the handler, so that the first error is not kept as its context
