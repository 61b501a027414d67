"""Where values start and end: the same place for every library."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from benchmarks.fields import Shape
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.options import Options
from zarr_gpu.testing import is_simulated

# In none of the fields, so a run that leaves part of a reused buffer unwritten is caught.
POISON = 0xFF


class Memory:
    """The CPU's memory, or one GPU's."""

    def __init__(self, device: str) -> None:
        self.gpu = resolve(Options(device=device).device)  # Options checks the name
        self.device = f"cuda:{self.gpu.number}" if self.gpu else "cpu"
        self.xp = self.gpu.xp if self.gpu else np

    @property
    def description(self) -> str:
        if self.gpu and is_simulated():
            return f"{self.device}, a simulated GPU whose rates mean nothing"
        return f"{self.device} with {self.gpu.processors} multiprocessors" if self.gpu else "no GPU"

    def activate(self) -> AbstractContextManager[Any]:
        return self.gpu.activate() if self.gpu else nullcontext()

    def host_empty(self, shape: Shape, dtype: Any) -> np.ndarray:
        """Pinned if there is a GPU."""
        if not self.gpu:
            return np.empty(shape, dtype)
        count, cuda = math.prod(shape), self.xp.cuda
        pinned = cuda.PinnedMemoryPointer(cuda.PinnedMemory(max(1, count * np.dtype(dtype).itemsize)), 0)
        return np.frombuffer(pinned, dtype, count).reshape(shape)

    def upload(self, host: np.ndarray, array: Any) -> None:
        self._copy(array.data.ptr, host.ctypes.data, host.nbytes, self.xp.cuda.runtime.memcpyHostToDevice)

    def download(self, array: Any, host: np.ndarray) -> None:
        self._copy(host.ctypes.data, array.data.ptr, host.nbytes, self.xp.cuda.runtime.memcpyDeviceToHost)
        self.wait()

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        self.xp.cuda.runtime.memcpyAsync(target, source, nbytes, kind, self.xp.cuda.get_current_stream().ptr)

    def wait(self, result: Any = None) -> Any:
        """Returns `result` once the GPU has made it."""
        if self.gpu:
            self.xp.cuda.get_current_stream().synchronize()
        return result

    def from_host(self, values: Any) -> Any:
        return self.wait(self.xp.asarray(values)) if self.gpu else values

    def equal(self, found: Any, expected: Any) -> bool:
        """A result that has axes must also be in this memory."""
        in_place = np.ndim(expected) == 0 or isinstance(found, self.xp.ndarray)
        if in_place and isinstance(expected, self.xp.ndarray):
            return bool(self.xp.array_equal(found, expected))
        return in_place and np.array_equal(to_host(found), expected)


def to_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


class Source:
    """The values that a row's writers store. zarr_gpu takes `array`, and a peer calls `fetch`."""

    def __init__(self, memory: Memory, values: np.ndarray) -> None:
        self._memory, self.array = memory, memory.from_host(values)
        self._host = memory.host_empty(values.shape, values.dtype) if memory.gpu else values

    def fetch(self) -> np.ndarray:
        if self._memory.gpu:
            self._memory.download(self.array, self._host)
        return self._host


class Destination:
    """The reused array that a row's readers fill, and its check.

    zarr_gpu reads into `array`. A peer decodes into `host` and calls `deliver`; on the CPU the two are one array
    unless the values are to be cast.
    """

    def __init__(self, memory: Memory, expected: np.ndarray, dtype: Any = None) -> None:
        self._memory = memory
        self._expected = expected
        self._host_is_used = True
        self.host = memory.host_empty(expected.shape, expected.dtype)
        self._uncast = memory.xp.empty(expected.shape, expected.dtype) if memory.gpu else self.host
        self.is_cast = dtype is not None and dtype != expected.dtype
        self.array = memory.xp.empty(expected.shape, dtype) if self.is_cast else self._uncast

    def deliver(self) -> Any:
        self._host_is_used = True
        if self._memory.gpu:
            self._memory.upload(self.host, self._uncast)
        if self.is_cast:
            self.array[...] = self._uncast
        return self._memory.wait(self.array)

    def poison(self) -> None:
        if self._host_is_used:
            self.host.view("uint8")[...] = POISON
            self._host_is_used = False
        self.array.view("uint8")[...] = POISON
        self._memory.wait()

    def is_right(self, result: Any) -> bool:
        self._expected = self._memory.from_host(self._expected)  # once, since a download takes longer than a read
        return self._memory.equal(result, self._expected)
