"""All that one wave in flight owns: a stream, device scratch and pinned staging."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda.arenas import DeviceArena, PinnedArena
from zarr_gpu.cuda.handles import OwnsHandles
from zarr_gpu.cuda.program import Kernel
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import Bytes, Values
from zarr_gpu.threads import blocking

if TYPE_CHECKING:
    from zarr_gpu.cuda.devices import Gpu, Mark

# Decoders load whole words, and so may read a little past their input.
PADDING_BYTES = 64


class Workspace(OwnsHandles):
    """Serves one thread at a time, whichever device is current. Only `wait` and `reset` wait for the device."""

    def __init__(self, gpu: "Gpu") -> None:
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

    def array(self, nbytes: int) -> Any:
        """The same as a CuPy uint8 array, to be used within `with work.gpu.using(work.stream):`."""
        return self.gpu.xp.ndarray((int(nbytes),), np.uint8, self._take(nbytes))

    def zeros(self, nbytes: int) -> int:
        address = self.allocate(nbytes)
        if nbytes:
            with self.gpu.activate():
                self._runtime.memsetAsync(address, 0, int(nbytes), self.stream.ptr)
        return address

    def pinned(self, nbytes: int) -> Bytes:
        with self.gpu.activate():
            return self._staging.take(int(nbytes))

    def upload(self, table: Values) -> int:
        """The device address of a C-ordered copy. `table` may be changed at once."""
        staged, address = self.pinned(table.nbytes), self.allocate(table.nbytes)
        np.ndarray(table.shape, table.dtype, staged)[...] = table
        self.copy_in(address, staged)
        return address

    def copy_in(self, address: int, pinned_bytes: Bytes) -> None:
        """The bytes, which are contiguous, must stay as they are until `wait()`."""
        self._copy(address, pinned_bytes.ctypes.data, pinned_bytes.nbytes, self._runtime.memcpyHostToDevice)

    def download(self, address: int, count: int, dtype: DTypeLike) -> Values:
        """Valid from `wait()` until `reset()`."""
        staged = self.pinned(int(count) * np.dtype(dtype).itemsize)
        self._copy(staged.ctypes.data, address, staged.nbytes, self._runtime.memcpyDeviceToHost)
        return staged.view(dtype)

    def launch(self, kernel: Kernel, blocks: int, threads: int, /, shared_bytes: int = 0, **fields: Any) -> None:
        """Fields that are left out are zero. With no blocks, nothing is launched."""
        self.launch_packed(kernel, blocks, threads, shared_bytes, kernel.pack(fields))

    def launch_packed(
        self, kernel: Kernel, blocks: int, threads: int, shared_bytes: int, argument: ctypes.Structure
    ) -> None:
        """For many launches with one struct, which may be changed at once."""
        with self.gpu.activate():
            kernel.launch(self.gpu, self.stream, blocks, threads, shared_bytes, argument)

    def overlap(self, first: Callable[[], object], second: Callable[[], object]) -> None:
        """Lets the work of two functions run at the same time. Later work waits for both."""
        outer = self.stream
        self._order(outer, self._side)
        try:
            first()
            self.stream = self._side
            second()
        finally:
            self.stream = outer
            self._order(self._side, outer)

    def wait_for(self, mark: "Mark") -> None:
        """Later work waits for the mark; the host does not."""
        with self.gpu.activate():
            self.stream.wait_event(mark.event)

    def wait(self) -> None:
        try:
            with self.gpu.activate(), blocking():
                self.stream.record(self._finished).synchronize()
        except self._runtime.CUDARuntimeError as error:
            raise DeviceError(f"{self.gpu} failed: {error}") from error

    def reset(self) -> None:
        """Waits; then all that was handed out is void, and will be handed out again."""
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
        """Device and pinned bytes."""
        return self._scratch.held, self._staging.held

    def resize(self, device_bytes: int, pinned_bytes: int) -> None:
        """Only after `reset()`. Frees now, and allocates at `claim()` or first use."""
        with self.gpu.activate():
            for arena, nbytes in ((self._scratch, device_bytes), (self._staging, pinned_bytes)):
                if arena.capacity != nbytes:
                    arena.resize(nbytes)

    def claim(self) -> None:
        """Takes the device memory now, so that a shortage shows before a wave starts."""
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
