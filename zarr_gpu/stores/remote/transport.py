"""Single HTTP/1.1 requests, on plain blocking sockets that are kept between them and work after a fork.

A general client spends longer on a request than a core takes to decode a small chunk, and holds the GIL meanwhile.
This one receives a body straight into the caller's buffer.
"""

import http.client
import re
import select
import socket
import ssl
import string
import struct
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import NamedTuple, Self, TypeAlias
from urllib.parse import SplitResult, quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httptools

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.remote.logins import basic_login, login_in_netrc, login_in_url
from zarr_gpu.stores.remote.options import Settings
from zarr_gpu.stores.remote.tasks import MAX_IN_FLIGHT, TransientError, unwatch, watch
from zarr_gpu.threads import PerProcess

Body: TypeAlias = bytes | bytearray

# Gateways forget a quiet connection after a few minutes without a word, and a request on it then waits in vain.
_IDLE_SECONDS = 60
# Enough for a read from one server beside a write to another.
_MOST_IDLE = 2 * MAX_IN_FLIGHT
# Over TLS the timeout is for a whole call, however steadily its bytes leave.
_SEND_BYTES = 128 * KiB
# Small enough to stay in the cache, and for the allocator to reuse its pages.
BLOCK_BYTES = 256 * KiB
# Holds most heads, and with them a small document or index.
_FIRST_BYTES = 8 * KiB
# Browsers take no more than this before a body.
_MAX_FRAMING_BYTES = 256 * KiB
# Reading this much that is not wanted is cheaper than a new connection.
_DRAIN_BYTES = 64 * KiB
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_HEADER_NAMES = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]*")
_CONTROL = re.compile(r"[\0\r\n]")
# The system's timers take no more than a few decades.
_LONGEST_TIMEOUT_SECONDS = 1e6
# The draft standard for rate limits, as Hugging Face sends it: no request remains, for so many seconds.
_EXHAUSTED_LIMIT = re.compile(r"\b(?:r|remaining) *= *0 *[;,] *(?:t|reset) *= *([0-9]{1,9})")


class SettingError(Exception):
    """A setting keeps the connection from being made, so no second try would help. Its text holds no credentials."""


class Endpoint(NamedTuple):
    """A server and how it is reached. Requests with the same one can share a connection."""

    scheme: str
    host: str  # with its port
    verify: bool | str
    timeout: float
    may_use_proxy: bool


@cache
def _context(verify: bool | str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    except OSError as error:
        raise SettingError(f"the trusted certificates in {verify} cannot be read ({error.strerror})") from None
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


# Loading certificates takes longer than a request, so the first threads must not all do it.
_loading = PerProcess(threading.Lock)


def _proxy_for(endpoint: Endpoint) -> SplitResult | None:
    proxies = getproxies() if endpoint.may_use_proxy else {}
    general = proxies.get("all", "")  # often a SOCKS proxy that is meant for other programs
    address = proxies.get(endpoint.scheme) or (general if general.startswith("http://") else None)
    if not address or proxy_bypass(endpoint.host):
        return None
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    if proxy.scheme != "http" or not proxy.hostname:
        raise SettingError(f"{endpoint.scheme}_proxy must name a proxy that is reached by http://")
    return proxy


class Connection:
    """One socket to a server or a proxy. Failures are `OSError`s. Only `interrupt` may be called by a second thread."""

    def __init__(self, endpoint: Endpoint, connected: socket.socket, proxy_headers: dict[str, str] | None) -> None:
        self.endpoint, self._socket = endpoint, connected
        #: Not None where a proxy forwards each request, which must then name its whole URL.
        self.proxy_headers = proxy_headers
        self.idle_since = 0.0
        self._flags = 0
        if endpoint.scheme == "http":
            # With the timeout left to the system, a whole body arrives in one call, and no thread waits for the GIL.
            self._flags = socket.MSG_WAITALL
            connected.settimeout(None)
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                seconds, microseconds = divmod(max(1, round(endpoint.timeout * 1e6)), 10**6)
                connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, microseconds))

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def send(self, data: Body) -> None:
        view = memoryview(data)
        for at in range(0, len(view), _SEND_BYTES):
            self._socket.sendall(view[at : at + _SEND_BYTES])

    def receive(self, most_bytes: int) -> bytes:
        """What has arrived; nothing at the connection's end."""
        return self._socket.recv(most_bytes)

    def fill(self, target: memoryview) -> None:
        while target:
            if not (count := self._socket.recv_into(target, len(target), self._flags)):
                raise EOFError
            target = target[count:]

    def interrupt(self) -> None:
        """Wakes the thread that waits on it. TLS's own `shutdown` would change state under that thread."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def is_usable(self) -> bool:
        """Between requests, there is something to read only if the server has hung up or is out of step."""
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        decrypted = isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()
        return time.monotonic() - self.idle_since < _IDLE_SECONDS and not decrypted and not waiting.poll(0)


def _connect(endpoint: Endpoint) -> Connection:
    proxy, server, secure = _proxy_for(endpoint), urlsplit(f"//{endpoint.host}"), endpoint.scheme == "https"
    end = server.hostname or "", server.port or (443 if secure else 80)
    first = (proxy.hostname or "", proxy.port or 80) if proxy else end
    login = (login_in_url(proxy) or login_in_netrc(first[0])) if proxy else None
    headers = {"Proxy-Authorization": basic_login(*login)} if login else {}
    opener: http.client.HTTPConnection
    if secure:
        with _loading():
            opener = http.client.HTTPSConnection(*first, timeout=endpoint.timeout, context=_context(endpoint.verify))
        if proxy:
            opener.set_tunnel(*end, headers)
    else:
        opener = http.client.HTTPConnection(*first, timeout=endpoint.timeout)
    try:
        opener.connect()
    except BaseException:
        opener.close()
        raise
    return Connection(endpoint, opener.sock, headers if proxy and not secure else None)


class _Pool:
    """The connections that are idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Connection] = []  # the longest unused first

    def _newest(self, endpoint: Endpoint) -> Connection | None:
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place].endpoint == endpoint:
                    return self._idle.pop(place)
        return None

    def take(self, endpoint: Endpoint) -> Connection:
        while connection := self._newest(endpoint):
            if connection.is_usable():
                return connection
            connection.close()
        return _connect(endpoint)

    def give_back(self, connection: Connection) -> None:
        connection.idle_since = now = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            while len(self._idle) > _MOST_IDLE or now - self._idle[0].idle_since > _IDLE_SECONDS:
                self._idle.pop(0).close()


pool = PerProcess(_Pool)


def _reason(error: Exception) -> str:
    """Describe an error in the system's own words, since other messages may quote URLs and headers."""
    if isinstance(error, BlockingIOError | TimeoutError):
        return "timed out"
    return "it ended early" if isinstance(error, EOFError) else getattr(error, "strerror", None) or type(error).__name__


def _broken(error: Exception) -> TransientError:
    return TransientError(f"the connection failed ({_reason(error)})")


class _Message:
    """What the parser has found so far. Interim answers are passed over."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # as RFC 9112 allows a recipient
        self.status, self.keeps_alive, self.is_complete = 0, False, False
        self.headers: dict[str, str] = {}
        self.cookies: list[str] = []  # the one header whose lines cannot be joined
        self.body = bytearray()

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are of no use
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
            if key == "set-cookie":
                self.cookies.append(text)
            self.headers[key] = text if self.headers.get(key, text) == text else f"{self.headers[key]}, {text}"

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status, self.keeps_alive = status, self.parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_complete = self.status != 0


class Reply:
    """An answer whose body has not been read; header names are in lower case. Closing gives the connection back."""

    def __init__(self, name: str, method: str, connection: Connection) -> None:
        self._name, self.method, self._connection = name, method, connection
        self._message = message = _Message()
        self._framing_bytes, self._is_open = 0, True
        while not message.status:
            if not self._parse_more(_FIRST_BYTES):
                raise _broken(EOFError())
        self.status, self.headers, self.cookies = message.status, message.headers, message.cookies
        #: Where the request went in the end, without the credentials that a client adds.
        self.url = ""
        self.length = self._stated_length()
        self._unreceived_bytes = (self.length or 0) - len(message.body)
        self._short_body: bytes | None = None

    def _stated_length(self) -> int | None:
        if self.method == "HEAD" or self.status in (204, 304):
            return 0
        if self.headers.get("transfer-encoding", "chunked").lower() != "chunked":
            raise StoreError(f"{self._name}: the server sent an unknown Transfer-Encoding")
        return int(self.headers["content-length"].lstrip("0") or 0) if "content-length" in self.headers else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open, message = False, self._message
        if message.keeps_alive and 0 < self._unreceived_bytes <= _DRAIN_BYTES and sys.exception() is None:
            with suppress(TransientError):
                self._fill(memoryview(bytearray(self._unreceived_bytes)))
        has_ended = message.is_complete if self.length is None else not self._unreceived_bytes
        del message.parser  # they refer to each other
        if unwatch(self._connection.interrupt) and has_ended and message.keeps_alive:
            pool().give_back(self._connection)
        else:
            self._connection.close()

    def disconnect(self) -> None:
        """Close the connection too, so that the next request may reach another of the machines behind the name."""
        self._message.keeps_alive = False
        self.close()

    def _parse_more(self, most_bytes: int) -> bool:
        """Receive and parse more bytes. Return False at the connection's end."""
        message, had_bytes = self._message, len(self._message.body)
        try:
            data = self._connection.receive(most_bytes)
            message.parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            message.keeps_alive = False
            if message.is_complete:  # whatever follows the answer spoils only the connection
                return True
            failure = _broken(error)
        else:
            self._framing_bytes = 0 if len(message.body) > had_bytes else self._framing_bytes + len(data)
            if self._framing_bytes > _MAX_FRAMING_BYTES:
                raise StoreError(f"{self._name}: the server sent more than {_MAX_FRAMING_BYTES} bytes of headers")
            return bool(data)
        raise failure  # outside the handler, so that the first error is not kept as its context

    def _fill(self, target: memoryview) -> None:
        try:
            self._connection.fill(target)
        except (OSError, EOFError) as error:
            self._message.keeps_alive = False
            raise _broken(error) from None
        self._unreceived_bytes -= len(target)

    def read_into(self, target: memoryview) -> int:
        """Receive the next bytes of the body. Return their number, which is less than asked only at its end."""
        message, done = self._message, 0
        while True:
            count = min(len(message.body), len(target) - done)
            target[done : done + count] = message.body[:count]
            del message.body[:count]
            done += count
            if self.length is not None:
                count = max(0, min(self._unreceived_bytes, len(target) - done))
                self._fill(target[done : done + count])
                return done + count
            if done == len(target) or message.is_complete:
                return done
            if not self._parse_more(BLOCK_BYTES):
                if "transfer-encoding" in self.headers:
                    raise _broken(EOFError())
                message.is_complete, message.keeps_alive = True, False

    def blocks(self, limit_bytes: int, decode: bool = False) -> Iterator[bytes]:
        """Yield the body, up to the limit."""
        return self._decoded(limit_bytes) if decode else self._as_sent(limit_bytes)

    def _as_sent(self, limit_bytes: int) -> Iterator[bytes]:
        left = limit_bytes if self.length is None else min(limit_bytes, self.length)
        block = memoryview(bytearray(min(left, BLOCK_BYTES)))
        while left and (count := self.read_into(block[:left])):
            left -= count
            yield bytes(block[:count])

    def _decoded(self, limit_bytes: int) -> Iterator[bytes]:
        """No valid stream is twice as long as its content, so one that never yields any still ends."""
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        for data in self._as_sent(2 * limit_bytes + BLOCK_BYTES):
            block = b""
            while data or (block and not stream.eof):
                if stream.eof:
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    block = stream.decompress(data, min(BLOCK_BYTES, limit_bytes))
                except zlib.error:
                    raise StoreError(f"{self._name}: the answer does not match its Content-Encoding") from None
                data, limit_bytes = stream.unused_data or stream.unconsumed_tail, limit_bytes - len(block)
                yield block
                if not limit_bytes:
                    return
        if not stream.eof:
            raise _broken(EOFError())

    @property
    def short_body(self) -> bytes:
        """The start of the body, which stays at hand after closing if it was asked for before."""
        if self._short_body is None:
            self._short_body = b"".join(self.blocks(_DRAIN_BYTES * self._is_open))
        return self._short_body

    @property
    def error_code(self) -> str:
        """The one word by which object stores name a failure. The rest of such a body may quote credentials."""
        found = re.search(rb"<Code>(\w{1,64})</Code>", self.short_body)
        code = found[1].decode() if found else self.headers.get("x-error-code", "")  # as Hugging Face sends it
        return code if re.fullmatch(r"\w{1,64}", code) else ""

    @property
    def summary(self) -> str:
        return f"HTTP {self.status} {self.error_code}".rstrip()

    def seconds_between(self, earlier: str, later: str) -> float | None:
        """Subtract two headers that hold dates."""
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            start, end = self.headers[earlier], self.headers[later]
            return (parsedate_to_datetime(end) - parsedate_to_datetime(start)).total_seconds()
        return None

    @property
    def retry_after_seconds(self) -> float:
        """How long the server asks to be left alone."""
        value = self.headers.get("retry-after", "")
        if self.status == 429 and not value:
            resets = _EXHAUSTED_LIMIT.findall(self.headers.get("ratelimit", ""))
            value = max(resets, key=int, default=self.headers.get("ratelimit-reset", ""))
        return float(value) if value.isdecimal() else self.seconds_between("date", "retry-after") or 0.0


def _endpoint_of(url: str, settings: Settings) -> tuple[Endpoint, str]:
    """Split a URL into its endpoint, and the path and query to ask for."""
    scheme, place, path, query, _ = urlsplit(url)
    host = place.rpartition("@")[2]
    if scheme not in ("http", "https") or not host:
        raise ValueError
    host = host if host.isascii() else host.encode("idna").decode()
    verify = True if settings.verify is None else settings.verify
    timeout = min(float(settings.timeout), _LONGEST_TIMEOUT_SECONDS)
    endpoint = Endpoint(scheme, host, verify, timeout, may_use_proxy=settings.trust_env is not False)
    return endpoint, quote(f"{path or '/'}{'?' * bool(query)}{query}", string.punctuation)


def _head(method: str, target: str, headers: Mapping[str, str], body: Body | None, connection: Connection) -> bytes:
    scheme, host, *_ = connection.endpoint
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
    if answer := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return TransientError(f"cannot connect (the proxy answered {answer[1]})", connected=False)
    return _broken(error) if connected else TransientError(f"cannot connect ({_reason(error)})", connected=False)


def _exchange(name: str, method: str, head: bytes, body: Body | None, connection: Connection) -> Reply:
    connection.send(head)
    if body:
        with suppress(ConnectionError, ssl.SSLEOFError):  # a server that rejects a body may say why and hang up
            connection.send(body)
    return Reply(name, method, connection)


def send(name: str, method: str, url: str, headers: Mapping[str, str], body: Body | None, settings: Settings) -> Reply:
    """Make one request, and return once the answer's headers have arrived. `name` is for messages."""
    connection = None
    try:
        endpoint, target = _endpoint_of(url, settings)
        connection = pool().take(endpoint)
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
