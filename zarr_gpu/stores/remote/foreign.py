"""The batched interface over another library's store, which gives sizes and bytes by separate calls."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from zarr_gpu.errors import StoreError, UnsupportedError, ZarrError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import (
    ANY_VERSION,
    WHOLE,
    Answers,
    Buffer,
    DeniedError,
    Parts,
    Requests,
    Store,
    Writer,
    check_size,
)
from zarr_gpu.stores.filling import Filling
from zarr_gpu.stores.keys import check_keys
from zarr_gpu.stores.remote.flight import Flight
from zarr_gpu.stores.remote.retry import PASSING_STATUSES, RETRY_SECONDS, PassingError, retrying, sleep
from zarr_gpu.stores.remote.secrets import describe
from zarr_gpu.stores.writers import LockingWriter
from zarr_gpu.tables import Bytes

T = TypeVar("T")

_ATTEMPTS = 5
# aiohttp's classes for a broken connection or body, which share no built-in class.
_BROKEN_TRANSFERS = frozenset({"ClientPayloadError", "ServerDisconnectedError", "ClientOSError"})


class Stat(NamedTuple):
    size: int
    version: int = ANY_VERSION


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _may_pass(error: BaseException) -> bool:
    return any(
        isinstance(cause, ConnectionError | TimeoutError)
        or getattr(cause, "status", None) in PASSING_STATUSES
        or type(cause).__name__ in _BROKEN_TRANSFERS
        for cause in causes(error)
    )


def _is_denial(error: BaseException) -> bool:
    """gcsfs raises a plain OSError for a 403."""
    return any(
        isinstance(cause, PermissionError)
        or str(cause).startswith("Forbidden")
        or any(getattr(cause, field, None) in (401, 403) for field in ("status", "status_code"))
        for cause in causes(error)
    )


class ForeignStore(Store):
    concurrency = 32
    settles_versions = False
    gap_bytes = 1 * MiB
    #: Asking for a size is cheap, so a whole object is measured before it is read.
    measures_first = True

    _options: object = None  # whose secrets the library's errors may quote

    @abstractmethod
    def stat(self, key: str) -> Stat | None: ...

    @abstractmethod
    def get(self, key: str, span: tuple[int, int] | None) -> Buffer | None:
        """The whole object, or from a start to an end that lie within it."""

    @abstractmethod
    def put(self, key: str, data: bytes | None) -> None: ...

    @abstractmethod
    def lock_name(self, key: str) -> Hashable:
        """The same for every store object through which the key's object may be written."""

    def call(self, key: str, function: Callable[[], T], pause: Callable[[float], None] = sleep) -> T:
        """Retries what may pass. The library's own errors are not kept, since they may hold credentials."""
        name = f"{self.name}/{key}"

        def attempt() -> T:
            failure: Exception
            try:
                return function()
            except ZarrError:
                raise
            except (ImportError, NotImplementedError) as error:
                failure = UnsupportedError(f"{name}: {describe(error, self._options)}")
            except Exception as error:
                text = describe(error, self._options)
                connected = not any(isinstance(cause, ConnectionRefusedError) for cause in causes(error))
                kind = DeniedError if _is_denial(error) else StoreError
                failure = PassingError(text, connected=connected) if _may_pass(error) else kind(f"{name}: {text}")
            raise failure

        return retrying(attempt, name, RETRY_SECONDS, pause, known_host=False)

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        for _ in range(_ATTEMPTS):
            fetch = _Fetch(self, requests, buffer)
            if not (torn := fetch.run()):
                return fetch.filling.answers()
        cause = "it kept changing, or the store ignores byte ranges"
        raise StoreError(f"{self.name}/{torn[0]}: the bytes did not match the size; {cause}")

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        def read(key: str) -> bytes | None:
            if self.measures_first:
                if (stat := self.call(key, partial(self.stat, key), flight.pause)) is None:
                    return None
                check_size(key, stat.size, limit_bytes)
            if (data := self.call(key, partial(self.get, key, None), flight.pause)) is None:
                return None
            check_size(key, len(data), limit_bytes)
            return bytes(data)

        check_keys(keys)
        flight = Flight(self.concurrency)
        return flight.map(read, keys)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return nullcontext(_ForeignWriter(self))


class _ForeignWriter(LockingWriter):
    _store: ForeignStore

    def _lock_name(self, key: str) -> Hashable:
        return self._store.lock_name(key)

    def _put(self, key: str, parts: Parts | None) -> None:
        self._store.call(key, partial(self._store.put, key, None if parts is None else b"".join(parts)))


class _Fetch:
    """Ranges are of one version if the object has the same size and version before and after them."""

    def __init__(self, store: ForeignStore, requests: Requests, buffer: Bytes) -> None:
        self._store, self._keys = store, requests.keys
        self.filling = Filling(requests, buffer)
        self._before: dict[int, Stat] = {}
        self._torn: set[int] = set()

    def run(self) -> list[str]:
        """Returns the keys of which any version would do, and which were replaced half-way."""
        flight = Flight(self._store.concurrency)
        flight.run([partial(self._read, flight, index) for index in range(len(self._keys))])
        flight = Flight(self._store.concurrency)
        flight.run([partial(self._confirm, flight, index) for index in self._before])
        return [self._keys[index] for index in self._torn if self.filling.expected[index] == ANY_VERSION]

    def _stat(self, flight: Flight, index: int) -> Stat | None:
        return self._store.call(self._keys[index], partial(self._store.stat, self._keys[index]), flight.pause)

    def _get(self, flight: Flight, index: int, span: tuple[int, int] | None) -> Buffer | None:
        return self._store.call(self._keys[index], partial(self._store.get, self._keys[index], span), flight.pause)

    def _read(self, flight: Flight, index: int) -> None:
        filling = self.filling
        if not self._store.measures_first:
            self._slice_whole(flight, index)
        elif (stat := self._stat(flight, index)) is None:
            filling.missing(index)
        else:
            copies = filling.found(index, *stat, settled=False)
            for (start, target), (_, asked) in zip(copies, filling.asked(index), strict=True):
                if len(target):
                    span = None if asked == WHOLE else (start, start + len(target))
                    flight.add(partial(self._copy, flight, index, span, target))
                    if span and stat.version != ANY_VERSION:
                        self._before[index] = stat

    def _slice_whole(self, flight: Flight, index: int) -> None:
        if (data := self._get(flight, index, None)) is None:
            self.filling.missing(index)
            return
        with flight.gate():
            for start, target in self.filling.found(index, len(data), ANY_VERSION, settled=False):
                target[:] = np.frombuffer(data, np.uint8)[start : start + len(target)]

    def _copy(self, flight: Flight, index: int, span: tuple[int, int] | None, target: Bytes) -> None:
        data = self._get(flight, index, span)
        if data is None or len(data) != len(target):
            self._tear(index)
            return
        with flight.gate():
            target[:] = np.frombuffer(data, np.uint8)

    def _confirm(self, flight: Flight, index: int) -> None:
        if self._stat(flight, index) != self._before[index]:
            self._tear(index)

    def _tear(self, index: int) -> None:
        self._torn.add(index)
        self.filling.changed(index)
