"""Sockets to servers, kept between requests. They are plain and blocking, so they work after a fork and in a loop."""

import base64
import http.client
import select
import socket
import ssl
import struct
import threading
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeAlias
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from zarr_gpu.limits import KiB
from zarr_gpu.stores.remote.flight import MAX_IN_FLIGHT
from zarr_gpu.threads import PerProcess

Body: TypeAlias = bytes | bytearray

# Gateways forget a quiet connection after a few minutes without a word, and a request on it then waits in vain.
_IDLE_SECONDS = 60
# Enough for a read from one server beside a write to another.
_MOST_IDLE = 2 * MAX_IN_FLIGHT
# Over TLS the timeout is for a whole call, however steadily its bytes leave.
_SEND_BYTES = 128 * KiB


class SettingError(Exception):
    """No second try would help. Its text holds no credentials."""


class Route(NamedTuple):
    scheme: str
    host: str  # with its port
    verify: bool | str
    timeout: float


def basic_login(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def login_in(url: SplitResult) -> tuple[str, str] | None:
    return (unquote(url.username), unquote(url.password or "")) if url.username else None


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


def _proxy_for(route: Route) -> SplitResult | None:
    if not (address := getproxies().get(route.scheme)) or proxy_bypass(route.host):
        return None
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    if proxy.scheme != "http" or not proxy.hostname:
        raise SettingError(f"{route.scheme}_proxy must name a proxy that is reached by http://")
    return proxy


class Connection:
    """Failures are `OSError`s. Only `interrupt` may be called by a second thread."""

    def __init__(self, route: Route, connected: socket.socket, proxy_headers: dict[str, str] | None) -> None:
        self.route, self._socket = route, connected
        #: Not None where a proxy forwards each request, which must then name its whole URL.
        self.proxy_headers = proxy_headers
        self.idle_since = 0.0
        self._flags = 0
        if route.scheme == "http":
            # With the timeout left to the system, a whole body arrives in one call, and no thread waits for the GIL.
            self._flags = socket.MSG_WAITALL
            connected.settimeout(None)
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                seconds, microseconds = divmod(max(1, round(route.timeout * 1e6)), 10**6)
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


def _connect(route: Route) -> Connection:
    proxy, server, secure = _proxy_for(route), urlsplit(f"//{route.host}"), route.scheme == "https"
    end = server.hostname or "", server.port or (443 if secure else 80)
    first = (proxy.hostname or "", proxy.port or 80) if proxy else end
    headers = {"Proxy-Authorization": basic_login(*login)} if proxy and (login := login_in(proxy)) else {}
    opener: http.client.HTTPConnection
    if secure:
        with _loading():
            opener = http.client.HTTPSConnection(*first, timeout=route.timeout, context=_context(route.verify))
        if proxy:
            opener.set_tunnel(*end, headers)
    else:
        opener = http.client.HTTPConnection(*first, timeout=route.timeout)
    try:
        opener.connect()
    except BaseException:
        opener.close()
        raise
    return Connection(route, opener.sock, headers if proxy and not secure else None)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Connection] = []  # the longest unused first

    def _newest(self, route: Route) -> Connection | None:
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place].route == route:
                    return self._idle.pop(place)
        return None

    def take(self, route: Route) -> Connection:
        while connection := self._newest(route):
            if connection.is_usable():
                return connection
            connection.close()
        return _connect(route)

    def give_back(self, connection: Connection) -> None:
        connection.idle_since = now = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            while len(self._idle) > _MOST_IDLE or now - self._idle[0].idle_since > _IDLE_SECONDS:
                self._idle.pop(0).close()


pool = PerProcess(_Pool)
