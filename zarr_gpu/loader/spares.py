"""Host memory of batches that were dropped, since fresh pages cost up to a tenth of a read."""

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.tables import Bytes, Shape, Values

# Smaller memory is reused by malloc itself.
LEAST_BYTES = MiB
# Enough for the arrays of a few batches. More are idle only after the consumer has dropped a hoard.
_MOST_IDLE = 16


class Spares:
    def __init__(self) -> None:
        self._idle: deque[Bytes] = deque(maxlen=_MOST_IDLE)
        self._lock, self._is_open = threading.Lock(), True

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Values:
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        buffer = self._take(size)
        # With a memoryview between them, every view holds `values` itself and not just `buffer`.
        values = np.frombuffer(buffer.data, dtype)
        weakref.finalize(values, self._give_back, buffer).atexit = False
        return values.reshape(shape)

    def close(self) -> None:
        self._is_open = False
        self._idle.clear()

    def _take(self, size: int) -> Bytes:
        """New memory displaces as much that is idle, so all of it stays within the most that was ever in use."""
        with self._lock:
            for _ in range(len(self._idle)):
                if len(buffer := self._idle.popleft()) == size:
                    return buffer
                self._idle.append(buffer)
            buffer, displaced = np.empty(size, np.uint8), 0
            while self._idle and displaced < size:
                displaced += len(self._idle.popleft())
            return buffer

    def _give_back(self, buffer: Bytes) -> None:
        """Takes no lock, because the garbage collector may call it anywhere."""
        if self._is_open:
            self._idle.append(buffer)
