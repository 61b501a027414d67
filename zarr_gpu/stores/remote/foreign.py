"""The batched interface over another library's store, which gives sizes and bytes by separate calls."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from zarr_gpu.errors import StoreError, UnsupportedError, ZarrError
from zarr_gpu.limits import MAX_CHUNK_BYTES, MiB
from zarr_gpu.stores.base import (
    ANY_VERSION,
    REMOTE_RECHECK_SECONDS,
    WHOLE,
    Answers,
    Buffer,
    ByteRanges,
    DeniedError,
    Parts,
    Store,
    Writer,
    check_keys,
    check_size,
)
from zarr_gpu.stores.filling import Filling
from zarr_gpu.stores.remote.secrets import describe
from zarr_gpu.stores.remote.tasks import RETRY_SECONDS, TRANSIENT_STATUSES, TaskGroup, TransientError, retrying, sleep
from zarr_gpu.stores.writers import LockingWriter
from zarr_gpu.tables import Bytes

T = TypeVar("T")
R = TypeVar("R")
#: A start and an end; None for the whole object.
Span: TypeAlias = tuple[int, int] | None
Pause: TypeAlias = Callable[[float], None]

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


def _is_transient(error: BaseException) -> bool:
    return any(
        isinstance(cause, ConnectionError | TimeoutError)
        or getattr(cause, "status", None) in TRANSIENT_STATUSES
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
    """A store of another library. A subclass asks it for sizes and bytes, and puts objects."""

    concurrency = 32
    settles_versions = False
    recheck_seconds = REMOTE_RECHECK_SECONDS
    gap_bytes = 1 * MiB
    #: Without this, asking for a size costs as much as reading the object.
    has_sizes = True
    #: A span may end past its object, so a whole one is read within its limit by a single call.
    clips_spans = False
    #: How many keys or spans a thread asks for at once.
    group_size = 1

    _options: object = None  # whose secrets the library's errors may quote

    @abstractmethod
    def stats(self, keys: Sequence[str], pause: Pause) -> list[Stat | None]: ...

    @abstractmethod
    def gets(self, spans: Sequence[tuple[str, Span]], pause: Pause) -> list[Buffer | None]: ...

    @abstractmethod
    def put(self, key: str, data: bytes | None) -> None: ...

    @abstractmethod
    def lock_name(self, key: str) -> Hashable:
        """The same for every store object through which the key's object may be written."""

    def task_group(self) -> TaskGroup:
        return TaskGroup(self.concurrency // self.group_size)

    def groups(self, items: Sequence[T]) -> list[Sequence[T]]:
        return [items[at : at + self.group_size] for at in range(0, len(items), self.group_size)]

    def map_groups(self, function: Callable[[Sequence[T], Pause], list[R]], items: Sequence[T]) -> list[R]:
        tasks = self.task_group()
        results = tasks.map(lambda group: function(group, tasks.pause), self.groups(items))
        return [result for group in results for result in group]

    def whole_span(self, limit_bytes: int) -> Span:
        return (0, limit_bytes + 1) if self.clips_spans else None

    def call(self, key: str, function: Callable[[], T], pause: Pause = sleep) -> T:
        """Call the library, and retry transient errors. Its own errors are not kept, since they may hold secrets."""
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
                failure = TransientError(text, connected=connected) if _is_transient(error) else kind(f"{name}: {text}")
            raise failure

        return retrying(attempt, name, RETRY_SECONDS, pause, known_host=False)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        check_keys(requests.keys)
        for _ in range(_ATTEMPTS):
            fetch = _Fetch(self, requests, buffer)
            if not (torn := fetch.run()):
                return fetch.filling.answers()
        cause = "it kept changing, or the store ignores byte ranges"
        raise StoreError(f"{self.name}/{torn[0]}: the bytes did not match the size; {cause}")

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        def read(group: Sequence[str], pause: Pause) -> list[bytes | None]:
            present = group
            if self.has_sizes and not self.clips_spans:
                sizes = {key: stat.size for key, stat in zip(group, self.stats(group, pause), strict=True) if stat}
                present = list(sizes)
                for key, size in sizes.items():
                    check_size(key, size, limit_bytes)
            found = self.gets([(key, self.whole_span(limit_bytes)) for key in present], pause)
            contents = {key: bytes(data) for key, data in zip(present, found, strict=True) if data is not None}
            for key, data in contents.items():
                check_size(key, len(data), limit_bytes)
            return [contents.get(key) for key in group]

        check_keys(keys)
        return self.map_groups(read, keys)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return nullcontext(ForeignWriter(self))


class ForeignWriter(LockingWriter):
    _store: ForeignStore

    def _lock_name(self, key: str) -> Hashable:
        return self._store.lock_name(key)

    def _put(self, key: str, parts: Parts | None) -> None:
        self._store.call(key, partial(self._store.put, key, None if parts is None else b"".join(parts)))


class _Copy(NamedTuple):
    key_index: int
    span: Span
    target: Bytes


class _Fetch:
    """One attempt at a fetch. Ranges are of one version if the object is the same before and after them."""

    def __init__(self, store: ForeignStore, requests: ByteRanges, buffer: Bytes) -> None:
        self._store, self._keys, self._tasks = store, requests.keys, store.task_group()
        self.filling = Filling(requests, buffer)
        self._limit_bytes = MAX_CHUNK_BYTES if requests.limit_bytes is None else requests.limit_bytes
        wants_whole_objects = len(buffer) > 0 and (requests.size == WHOLE).all()
        self._measures_first = store.has_sizes and not (store.clips_spans and wants_whole_objects)
        self._before: dict[int, Stat] = {}
        self._torn: set[int] = set()

    def run(self) -> list[str]:
        """Return the keys of which any version would do, and which were replaced half-way."""
        begin = self._measure if self._measures_first else self._slice_whole_objects
        self._tasks.run([partial(begin, group) for group in self._store.groups(range(len(self._keys)))])
        if self._before:
            after = self._store.map_groups(self._store.stats, [self._keys[index] for index in self._before])
            for (index, before), now in zip(self._before.items(), after, strict=True):
                if now != before:
                    self._tear(index)
        return [self._keys[index] for index in self._torn if self.filling.expected[index] == ANY_VERSION]

    def _measure(self, indexes: Sequence[int]) -> None:
        filling, copies = self.filling, []
        stats = self._store.stats([self._keys[index] for index in indexes], self._tasks.pause)
        for index, stat in zip(indexes, stats, strict=True):
            if stat is None:
                filling.missing(index)
                continue
            places = filling.found(index, *stat, settled=False)
            for (start, target), (_, asked) in zip(places, filling.asked(index), strict=True):
                if len(target):
                    copies.append(_Copy(index, None if asked == WHOLE else (start, start + len(target)), target))
                    if asked != WHOLE and stat.version != ANY_VERSION:
                        self._before[index] = stat
        if groups := self._store.groups(copies):
            self._tasks.add(*(partial(self._copy, group) for group in groups[1:]))
            self._copy(groups[0])

    def _copy(self, copies: Sequence[_Copy]) -> None:
        found = self._store.gets([(self._keys[index], span) for index, span, _ in copies], self._tasks.pause)
        with self._tasks.gate():
            for (index, _, target), data in zip(copies, found, strict=True):
                if data is None or len(data) != len(target):
                    self._tear(index)
                else:
                    target[:] = np.frombuffer(data, np.uint8)

    def _slice_whole_objects(self, indexes: Sequence[int]) -> None:
        span = self._store.whole_span(self._limit_bytes)
        found = self._store.gets([(self._keys[index], span) for index in indexes], self._tasks.pause)
        with self._tasks.gate():
            for index, data in zip(indexes, found, strict=True):
                if data is None:
                    self.filling.missing(index)
                    continue
                for start, target in self.filling.found(index, len(data), ANY_VERSION, settled=False):
                    target[:] = np.frombuffer(data, np.uint8)[start : start + len(target)]

    def _tear(self, index: int) -> None:
        self._torn.add(index)
        self.filling.changed(index)
