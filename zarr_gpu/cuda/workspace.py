"""All that one wave in flight owns: a stream, device scratch and pinned staging.

Each kind of memory comes from an arena, which is one block. What does not fit is allocated beside it, and the block
grows at the next reset. So similar waves allocate nothing: cudaMalloc and cudaFree stall the device, and pinning costs
0.4 s per GiB.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda.context import Device, Event, OwnsHandles
from zarr_gpu.cuda.program import Kernel, words
from zarr_gpu.cuda.startup import OUT_OF_MEMORY
from zarr_gpu.errors import DeviceError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Table, Values, offsets_of
from zarr_gpu.threads import blocking

# What CuPy's pool rounds to; more than any kernel or nvCOMP asks for.
_ALIGNMENT = 512
# Decoders load whole words, and so may read a little past their input.
PADDING_BYTES = 64
# The most that an allocation takes beyond what was asked for.
ALLOCATION_BYTES = _ALIGNMENT + PADDING_BYTES
# Kernels move 16 bytes at a time to and from rows that allow it.
ROW_ALIGNMENT = 16


def roomy(nbytes: int) -> int:
    """Add room for a wave's tables, and for the next wave to be a little larger."""
    return _aligned(nbytes + nbytes // 8 + 64 * KiB)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Arena:
    """The accounts of a block of memory that is handed out in order, and taken back all at once."""

    def __init__(self) -> None:
        self.capacity = 0
        self.used = 0

    @property
    def held(self) -> int:
        return max(self.capacity, self.used)

    def reset(self) -> None:
        """Take back all that was handed out, which nothing may still use."""
        used, self.used = self.used, 0
        if used > self.capacity:
            self.resize(roomy(used))

    def resize(self, capacity: int) -> None:
        """Free the block of an arena that is not in use. The new one is allocated when it is needed."""
        self.capacity = capacity


class DeviceArena(Arena):
    """A private CuPy pool that holds one block and splits it. Its device and stream must be current."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._pool = cupy.cuda.MemoryPool()
        self._taken: list[Any] = []
        self._claimed = False

    def claim(self) -> None:
        if not self._claimed and self.capacity:
            self._pool.malloc(self.capacity)  # dropped at once, it stays in the pool
            self._claimed = True

    def take(self, nbytes: int) -> Any:
        self.claim()
        self._taken.append(self._pool.malloc(nbytes))
        self.used += _aligned(nbytes)
        return self._taken[-1]

    def reset(self) -> None:
        self._taken.clear()
        super().reset()

    def resize(self, capacity: int) -> None:
        self._pool.free_all_blocks()
        self._claimed = False
        super().resize(capacity)


class PinnedArena(Arena):
    """Pinned host memory. CuPy's pinned pool would round up to a power of two, and never give memory back."""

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
            taken = self._pin(nbytes)
            self._beside.append(taken)
        else:
            if self._block is None:
                self._block = self._pin(self.capacity)
            taken = self._block[start : start + nbytes]
        self.used = _aligned(start + nbytes)
        return taken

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


class BatchArgument(ctypes.Structure):
    """`DeviceBatch` as a field of a kernel's struct."""

    _fields_ = words("addresses", "sizes", "statuses", "count")


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """The chunks of a wave at one stage. Stages skip rows that are not VALID, and never clear a status."""

    count: int
    addresses: int  # device u64[count]
    sizes: int  # device u64[count]
    statuses: int  # device i32[count], shared by all stages of the wave
    bounds: Table  # on the host: an upper bound on each size
    wanted: int = 0  # device u64[count][2], if any: the start and stop of the decoded bytes that will be looked at

    @property
    def argument(self) -> BatchArgument:
        return BatchArgument(self.addresses, self.sizes, self.statuses, self.count)


class Workspace(OwnsHandles):
    """Serves one thread at a time, whichever device is current. Only `wait` and `reset` wait for the device."""

    def __init__(self, gpu: Device) -> None:
        self.gpu = gpu
        cuda = gpu.xp.cuda
        self._runtime = cuda.runtime
        with gpu.activate():
            self._main, self._side = cuda.Stream(non_blocking=True), cuda.Stream(non_blocking=True)
            self._handover = cuda.Event(disable_timing=True)
            self._finished = cuda.Event(block=True, disable_timing=True)  # sleeps, leaving the core to the readers
            self._scratch, self._staging = DeviceArena(gpu.xp), PinnedArena(gpu.xp)
        self.stream = self._main  # where work goes now

    def allocate(self, nbytes: int) -> int:
        """The address of device memory, aligned to 256 bytes and followed by `PADDING_BYTES`."""
        return self._take(nbytes).ptr

    def allocate_rows(self, capacities: Table) -> Table:
        """The address of device memory for each of many chunks, aligned to `ROW_ALIGNMENT`."""
        padded = (capacities + (ROW_ALIGNMENT - 1)) & -ROW_ALIGNMENT
        return self.allocate(int(padded.sum())) + offsets_of(padded)

    def array(self, nbytes: int) -> Any:
        """The same as a CuPy uint8 array, to be used within `with work.gpu.using(work.stream):`."""
        return self.gpu.xp.ndarray((int(nbytes),), np.uint8, self._take(nbytes))

    def zeros(self, nbytes: int) -> int:
        """The address of device memory that will hold zeros."""
        address = self.allocate(nbytes)
        if nbytes:
            with self.gpu.activate():
                self._runtime.memsetAsync(address, 0, int(nbytes), self.stream.ptr)
        return address

    def pinned(self, nbytes: int) -> Bytes:
        """Pinned host memory, valid until `reset()`."""
        with self.gpu.activate():
            return self._staging.take(int(nbytes))

    def upload(self, table: Values) -> int:
        """The device address of a C-ordered copy. `table` may be changed at once."""
        staged, address = self.pinned(table.nbytes), self.allocate(table.nbytes)
        np.ndarray(table.shape, table.dtype, staged)[...] = table
        self.copy_in(address, staged)
        return address

    def copy_in(self, address: int, pinned_bytes: Bytes) -> None:
        """Queue a copy to the device. The bytes, which are contiguous, must stay as they are until `wait()`."""
        self._copy(address, pinned_bytes.ctypes.data, pinned_bytes.nbytes, self._runtime.memcpyHostToDevice)

    def copy_out(self, pinned_bytes: Bytes, address: int) -> None:
        """Queue a copy from the device, which has filled the bytes after `wait()`."""
        self._copy(pinned_bytes.ctypes.data, address, pinned_bytes.nbytes, self._runtime.memcpyDeviceToHost)

    def download(self, address: int, count: int, dtype: DTypeLike) -> Values:
        """Queue a copy from the device into a new array, which is valid from `wait()` until `reset()`."""
        staged = self.pinned(int(count) * np.dtype(dtype).itemsize)
        self.copy_out(staged, address)
        return staged.view(dtype)

    def launch(self, kernel: Kernel, blocks: int, threads: int, /, shared_bytes: int = 0, **fields: Any) -> None:
        """Launch a kernel with these fields of its struct; the others are zero. With no blocks, nothing happens."""
        self.launch_packed(kernel, blocks, threads, shared_bytes, kernel.pack(fields))

    def launch_packed(
        self, kernel: Kernel, blocks: int, threads: int, shared_bytes: int, argument: ctypes.Structure
    ) -> None:
        """Launch a kernel with a ready struct, which may be changed at once."""
        with self.gpu.activate():
            kernel.launch(self.gpu, self.stream, blocks, threads, shared_bytes, argument)

    def overlap(self, first: Callable[[], object], second: Callable[[], object]) -> None:
        """Let the work of two functions run at the same time. Later work waits for both."""
        outer = self.stream
        self._order(outer, self._side)
        try:
            first()
            self.stream = self._side
            second()
        finally:
            self.stream = outer
            self._order(self._side, outer)

    def wait_for(self, event: Event) -> None:
        """Make later work wait for the event. The host does not wait."""
        with self.gpu.activate():
            self.stream.wait_event(event.event)

    def wait(self) -> None:
        """Sleep until all the work so far is done."""
        try:
            with self.gpu.activate(), blocking():
                self.stream.record(self._finished).synchronize()
        except self._runtime.CUDARuntimeError as error:
            raise DeviceError(f"{self.gpu} failed: {error}") from error

    def reset(self) -> None:
        """Wait for the work so far, and take back all the memory that was handed out."""
        with self.gpu.activate():
            if not self.stream.done:  # even on an idle stream, a wait takes an interrupt
                self.wait()
            self._scratch.reset()
            self._staging.reset()

    @property
    def used(self) -> tuple[int, int]:
        """Device and pinned bytes handed out since the last reset."""
        return self._scratch.used, self._staging.used

    @property
    def held(self) -> tuple[int, int]:
        """The device and pinned bytes that it holds."""
        return self._scratch.held, self._staging.held

    def resize(self, device_bytes: int, pinned_bytes: int) -> None:
        """Set the arenas' sizes, after `reset()`. It frees now, and allocates at `claim()` or first use."""
        with self.gpu.activate():
            for arena, nbytes in ((self._scratch, device_bytes), (self._staging, pinned_bytes)):
                if arena.capacity != nbytes:
                    arena.resize(nbytes)

    def claim(self) -> None:
        """Take the device memory now, so that a shortage shows before a wave starts."""
        with self.gpu.using(self._main):
            self._scratch.claim()

    def _take(self, nbytes: int) -> Any:
        with self.gpu.using(self._main):
            return self._scratch.take(int(nbytes) + PADDING_BYTES)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        if nbytes:
            with self.gpu.activate():
                self._runtime.memcpyAsync(int(target), int(source), nbytes, kind, self.stream.ptr)

    def _order(self, earlier: Any, later: Any) -> None:
        with self.gpu.activate():
            later.wait_event(earlier.record(self._handover))
