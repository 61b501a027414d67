"""The bookkeeping of one fetch, for stores that answer key by key."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, WHOLE, Answers, ByteRanges
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM, VALID, Bytes
from zarr_gpu.threads import parallel_map

# A thread is worth waking for a copy of this size.
_SEGMENT_BYTES = 2 * MiB

#: A place in an object, and the memory to fill from there.
Copy: TypeAlias = tuple[int, Bytes]


def copy_from_stream(
    blocks: Iterable[bytes], copies: Sequence[Copy], gate: Callable[[], AbstractContextManager[None]] = nullcontext
) -> int:
    """Make the copies from an object that can only be read from its start. Return the bytes that went by."""
    waiting = sorted((copy for copy in copies if len(copy[1])), key=lambda copy: -copy[0])
    active: list[Copy] = []
    position = 0
    for block in blocks:
        source, end = np.frombuffer(block, np.uint8), position + len(block)
        while waiting and waiting[-1][0] < end:
            active.append(waiting.pop())
        with gate():
            for start, target in active:
                low, high = max(start, position), min(start + len(target), end)
                target[low - start : high - start] = source[low - position : high - position]
        active = [copy for copy in active if copy[0] + len(copy[1]) > end]
        position = end
    return position


def copy_from_memory(objects: Iterable[tuple[Bytes, Sequence[Copy]]], threads: int) -> None:
    """Make each object's copies."""
    segments = [
        (target[done : done + _SEGMENT_BYTES], data[start + done : start + min(done + _SEGMENT_BYTES, len(target))])
        for data, copies in objects
        for start, target in copies
        for done in range(0, len(target), _SEGMENT_BYTES)
    ]
    threads = min(threads, 1 + sum(len(target) for target, _ in segments) // _SEGMENT_BYTES)
    parallel_map(lambda segment: np.copyto(*segment), segments, threads)


def clip(start: int, size: int, object_size: int) -> tuple[int, int]:
    """Return the start and size of what a row gets of an object."""
    if size == WHOLE:
        return 0, object_size
    if start < 0:
        start = max(0, object_size + start)
    return start, max(0, min(size, object_size - start))


class Filling:
    """Hands out room in the buffer and collects the answers. Threads may work on different keys.

    It keeps lists, since a NumPy call costs more than a whole small read.
    """

    def __init__(self, requests: ByteRanges, buffer: Bytes) -> None:
        keys, rows = len(requests.keys), len(requests.object)
        self._buffer = buffer
        self._limit = len(buffer) if requests.limit_bytes is None else requests.limit_bytes
        self._asked: list[tuple[int, int]] = list(zip(requests.start.tolist(), requests.size.tolist(), strict=True))
        self._first = range(keys + 1) if keys == rows else requests.object.searchsorted(np.arange(keys + 1)).tolist()
        self.expected: list[int] = [ANY_VERSION] * keys if requests.version is None else requests.version.tolist()
        self._status, self._offset, self._size = [MISSING] * rows, [0] * rows, [0] * rows
        self._object_size, self._version, self._settled = [0] * keys, [ANY_VERSION] * keys, [False] * keys
        self.used_bytes = 0
        self._lock = threading.Lock()

    def asked(self, index: int) -> list[tuple[int, int]]:
        """Return the start and size of each row of a key."""
        return self._asked[self._first[index] : self._first[index + 1]]

    def is_ranged(self, index: int) -> bool:
        return self._asked[self._first[index]][1] != WHOLE

    def missing(self, index: int) -> None:
        if self.expected[index] != ANY_VERSION:
            self.changed(index)

    def changed(self, index: int) -> None:
        for row in range(self._first[index], self._first[index + 1]):
            self._status[row], self._size[row] = CHANGED, 0

    def found(self, index: int, object_size: int, version: int, settled: bool) -> list[Copy]:
        """Make room for the key's rows. Return a copy for each, which is empty if the row gets nothing."""
        self._object_size[index], self._version[index], self._settled[index] = object_size, version, settled
        if self.expected[index] not in (ANY_VERSION, version):
            self.changed(index)
            return [(0, self._buffer[:0])] * len(self.asked(index))
        copies = []
        for row in range(self._first[index], self._first[index + 1]):
            start, asked = self._asked[row]
            start, size = clip(start, asked, object_size)
            self._size[row] = size
            with self._lock:
                offset = self.used_bytes
                if offset + size > len(self._buffer) or (asked == WHOLE and size > self._limit):
                    self._status[row], size = NO_ROOM, 0
                else:
                    self._status[row], self._offset[row] = VALID, offset
                    self.used_bytes += size
            copies.append((start, self._buffer[offset : offset + size]))
        return copies

    def answers(self) -> Answers:
        return Answers(
            np.array(self._status, np.int64),
            np.array(self._offset, np.int64),
            np.array(self._size, np.int64),
            np.array(self._object_size, np.int64),
            np.array(self._version, np.int64),
            np.array(self._settled, bool),
        )
