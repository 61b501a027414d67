"""Memory that is handed out piece by piece and taken back all at once.

An arena is one block. What does not fit is allocated beside it, and the block grows at the next reset.
So similar waves allocate nothing: cudaMalloc and cudaFree stall the device, and pinning costs 0.4 s per GiB.
"""

from typing import Any

import numpy as np

from zarr_gpu.cuda.startup import OUT_OF_MEMORY
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes

# What CuPy's pool rounds to; more than any kernel or nvCOMP asks for.
_ALIGNMENT = 512


def roomy(nbytes: int) -> int:
    """With room for a wave's tables, and for the next wave to be a little larger."""
    return _aligned(nbytes + nbytes // 8 + 64 * KiB)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Arena:
    def __init__(self) -> None:
        self.capacity = 0
        self.used = 0

    @property
    def held(self) -> int:
        return max(self.capacity, self.used)

    def reset(self) -> None:
        """Nothing may still use what was handed out."""
        used, self.used = self.used, 0
        if used > self.capacity:
            self.resize(roomy(used))

    def resize(self, capacity: int) -> None:
        """Frees the block of an arena that is not in use. The new one is allocated when it is needed."""
        self.capacity = capacity


class DeviceArena(Arena):
    """A private CuPy pool that holds one block and splits it. Its device and stream must be current."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._pool = cupy.cuda.MemoryPool()
        self._pieces: list[Any] = []
        self._claimed = False

    def claim(self) -> None:
        if not self._claimed and self.capacity:
            self._pool.malloc(self.capacity)  # dropped at once, it stays in the pool
            self._claimed = True

    def take(self, nbytes: int) -> Any:
        self.claim()
        self._pieces.append(self._pool.malloc(nbytes))
        self.used += _aligned(nbytes)
        return self._pieces[-1]

    def reset(self) -> None:
        self._pieces.clear()
        super().reset()

    def resize(self, capacity: int) -> None:
        self._pool.free_all_blocks()
        self._claimed = False
        super().resize(capacity)


class PinnedArena(Arena):
    """Outside CuPy's pinned pool, which rounds up to a power of two and never gives memory back."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._cuda = cupy.cuda
        self._block: Bytes | None = None
        self._beside: list[Bytes] = []

    def take(self, nbytes: int) -> Bytes:
        if not nbytes:
            return np.empty(0, np.uint8)
        start = self.used
        if start + nbytes > self.capacity:
            piece = self._pin(nbytes)
            self._beside.append(piece)
        else:
            if self._block is None:
                self._block = self._pin(self.capacity)
            piece = self._block[start : start + nbytes]
        self.used = _aligned(start + nbytes)
        return piece

    def reset(self) -> None:
        if not self._beside:
            self.used = 0  # rounding alone may have taken it past the capacity
        self._beside.clear()
        super().reset()

    def resize(self, capacity: int) -> None:
        self._block = None
        super().resize(capacity)

    def _pin(self, nbytes: int) -> Bytes:
        try:
            memory = self._cuda.PinnedMemory(nbytes)
        except self._cuda.runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cannot pin {nbytes:,} bytes of host memory") from error
        return np.frombuffer(self._cuda.PinnedMemoryPointer(memory, 0), np.uint8)
