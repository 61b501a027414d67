"""The bookkeeping of one fetch, for stores that answer key by key."""

import threading

import numpy as np

from zarr_gpu.stores.base import ANY_VERSION, CHANGED, FOUND, MISSING, NO_ROOM, WHOLE, Answers, Requests
from zarr_gpu.tables import Bytes


def clip(start: int, size: int, object_size: int) -> tuple[int, int]:
    """The start and size of what a row gets of an object."""
    if size == WHOLE:
        return 0, object_size
    if start < 0:
        start = max(0, object_size + start)
    return start, max(0, min(size, object_size - start))


class Filling:
    """Hands out room in the buffer and collects the answers. Threads may work on different keys.

    It keeps lists, since a NumPy call costs more than a whole small read.
    """

    def __init__(self, requests: Requests, buffer: Bytes) -> None:
        keys, rows = len(requests.keys), len(requests.object)
        self._buffer = buffer
        self._limit = len(buffer) if requests.limit_bytes is None else requests.limit_bytes
        self._asked: list[tuple[int, int]] = list(zip(requests.start.tolist(), requests.size.tolist(), strict=True))
        self._first = range(keys + 1) if keys == rows else requests.object.searchsorted(np.arange(keys + 1)).tolist()
        self.expected: list[int] = [ANY_VERSION] * keys if requests.version is None else requests.version.tolist()
        self._status, self._offset, self._size = [MISSING] * rows, [0] * rows, [0] * rows
        self._object_size, self._version, self._settled = [0] * keys, [ANY_VERSION] * keys, [False] * keys
        self._used = 0
        self._lock = threading.Lock()

    def asked(self, index: int) -> list[tuple[int, int]]:
        """The start and size of each row of a key."""
        return self._asked[self._first[index] : self._first[index + 1]]

    def is_ranged(self, index: int) -> bool:
        return self._asked[self._first[index]][1] != WHOLE

    def missing(self, index: int) -> None:
        if self.expected[index] != ANY_VERSION:
            self.changed(index)

    def changed(self, index: int) -> None:
        for row in range(self._first[index], self._first[index + 1]):
            self._status[row], self._size[row] = CHANGED, 0

    def found(self, index: int, object_size: int, version: int, settled: bool) -> list[tuple[int, Bytes]]:
        """What is left to do for the key: places in the object, each with the part of the buffer to fill from it."""
        self._object_size[index], self._version[index], self._settled[index] = object_size, version, settled
        if self.expected[index] not in (ANY_VERSION, version):
            self.changed(index)
            return []
        copies = []
        for row in range(self._first[index], self._first[index + 1]):
            start, asked = self._asked[row]
            start, size = clip(start, asked, object_size)
            self._size[row] = size
            with self._lock:
                offset = self._used
                if offset + size > len(self._buffer) or (asked == WHOLE and size > self._limit):
                    self._status[row] = NO_ROOM
                    continue
                self._used += size
            self._status[row], self._offset[row] = FOUND, offset
            if size:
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
