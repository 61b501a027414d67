"""A server's answer. llhttp parses it, but a body of known length goes straight from the socket to its place."""

import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Self

import httptools

from zarr_gpu.errors import StoreError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.remote.connections import Connection, pool
from zarr_gpu.stores.remote.flight import unwatch
from zarr_gpu.stores.remote.retry import PassingError

# Small enough to stay in the cache, and for the allocator to reuse its pages.
BLOCK_BYTES = 256 * KiB
# Holds most heads, and with them a small document or index.
_FIRST_BYTES = 8 * KiB
# Browsers take no more than this before a body.
_MAX_FRAMING_BYTES = 256 * KiB
# Reading this much that is not wanted is cheaper than a new connection.
_DRAIN_BYTES = 64 * KiB
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def words_for(error: Exception) -> str:
    """The system's own, since other messages may quote URLs and headers."""
    if isinstance(error, BlockingIOError | TimeoutError):
        return "timed out"
    return "it ended early" if isinstance(error, EOFError) else getattr(error, "strerror", None) or type(error).__name__


def broken(error: Exception) -> PassingError:
    return PassingError(f"the connection failed ({words_for(error)})")


class _Message:
    """What the parser has found so far. Interim answers are passed over."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # as RFC 9112 allows a recipient
        self.status, self.keeps_alive, self.is_complete = 0, False, False
        self.headers: dict[str, str] = {}
        self.body = bytearray()

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are of no use
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip()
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
                raise broken(EOFError())
        self.status, self.headers = message.status, message.headers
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
            with suppress(PassingError):
                self._fill(memoryview(bytearray(self._unreceived_bytes)))
        has_ended = message.is_complete if self.length is None else not self._unreceived_bytes
        del message.parser  # they refer to each other
        if unwatch(self._connection.interrupt) and has_ended and message.keeps_alive:
            pool().give_back(self._connection)
        else:
            self._connection.close()

    def _parse_more(self, most_bytes: int) -> bool:
        """False at the connection's end."""
        message, had_bytes = self._message, len(self._message.body)
        try:
            data = self._connection.receive(most_bytes)
            message.parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            message.keeps_alive = False
            if message.is_complete:  # whatever follows the answer spoils only the connection
                return True
            failure = broken(error)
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
            raise broken(error) from None
        self._unreceived_bytes -= len(target)

    def read_into(self, target: memoryview) -> int:
        """The next bytes of the body. Returns their number, which is less than asked only at its end."""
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
                    raise broken(EOFError())
                message.is_complete, message.keeps_alive = True, False

    def blocks(self, limit_bytes: int, decode: bool = False) -> Iterator[bytes]:
        """The body, up to the limit."""
        return self._decoded(limit_bytes) if decode else self._as_sent(limit_bytes)

    def _as_sent(self, limit_bytes: int) -> Iterator[bytes]:
        left = limit_bytes if self.length is None else min(limit_bytes, self.length)
        block = memoryview(bytearray(min(left, BLOCK_BYTES)))
        while left and (count := self.read_into(block[:left])):
            left -= count
            yield bytes(block[:count])

    def _decoded(self, limit_bytes: int) -> Iterator[bytes]:
        """No sound stream is twice as long as its content, so one that never yields any still ends."""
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
            raise broken(EOFError())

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
        return found[1].decode() if found else ""

    @property
    def summary(self) -> str:
        return f"HTTP {self.status} {self.error_code}".rstrip()

    def seconds_between(self, earlier: str, later: str) -> float | None:
        """Of two headers that hold dates."""
        with suppress(KeyError, ValueError, TypeError, OverflowError):
            start, end = self.headers[earlier], self.headers[later]
            return (parsedate_to_datetime(end) - parsedate_to_datetime(start)).total_seconds()
        return None

    @property
    def retry_after_seconds(self) -> float:
        value = self.headers.get("retry-after", "")
        return float(value) if value.isdecimal() else self.seconds_between("date", "retry-after") or 0.0
