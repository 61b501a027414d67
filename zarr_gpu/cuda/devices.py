"""From a device's name to the GPU that it means in this process and thread."""

import os
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda import budget, startup, transfers
from zarr_gpu.cuda.handles import OwnsHandles
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import PerProcess


class _Thread(threading.local):
    has_context = False  # which a launch needs: unlike the runtime's calls, it does not bind one


_thread, _UNCHANGED = _Thread(), nullcontext()


class Mark(OwnsHandles):
    """A point in a stream. It may be dropped on any thread, so its event is used again rather than destroyed."""

    def __init__(self, event: Any, idle: list[Any]) -> None:
        self.event = event
        # Unlike `__del__`, this holds the event, so the collector cannot destroy it along with a cycle.
        weakref.finalize(self, idle.append, event).atexit = False

    def synchronize(self) -> None:
        self.event.synchronize()


class Gpu:
    """One CUDA device. "The current stream" is the calling thread's current CuPy stream on this device."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.xp, self.number = cupy, number
        self._idle_events: list[Any] = []
        self._device, self._current_number = cupy.cuda.Device(number), cupy.cuda.runtime.getDevice
        with self.activate():
            # This needs a context, so a device that cannot be used fails here.
            self.total_bytes: int = cupy.cuda.runtime.memGetInfo()[1]
            self.processors: int = self._device.attributes["MultiProcessorCount"]

    def __repr__(self) -> str:
        return f"cuda:{self.number}"

    def __reduce__(self) -> tuple[Callable[[int], "Gpu"], tuple[int]]:
        """By its number, since its events belong to this process."""
        return numbered, (self.number,)

    def activate(self) -> AbstractContextManager[Any]:
        """Makes this the thread's current device, and restores the earlier one afterwards.

        Most of CUDA's calls, an event's destructor included, otherwise make a context on the current device.
        """
        if self._current_number() != self.number:
            if self.xp.cuda.driver.ctxGetCurrent():
                return self._device
            if not threading.current_thread().name.startswith("zarr_gpu"):
                return self._visit()
            self._device.use()  # a thread of ours has nothing to go back to
        elif not _thread.has_context:
            self._device.use()
        _thread.has_context = True
        return _UNCHANGED

    @contextmanager
    def _visit(self) -> Iterator[None]:
        """For a thread without a context. Selecting its earlier device again would make one, and take memory there."""
        cuda, earlier = self.xp.cuda, self._current_number()
        try:
            cuda.driver.ctxSetCurrent(self._context)
            _thread.has_context = True
            yield
        finally:
            _thread.has_context = False
            cuda.driver.ctxSetCurrent(0)
            if self._current_number() != earlier:  # other code has selected a device meanwhile
                cuda.runtime.setDevice(earlier)

    @cached_property
    def _context(self) -> int:
        """The primary one. CuPy gives it only to a thread that selects the device."""
        with ThreadPoolExecutor(1) as other:
            other.submit(self._device.use).result()
            other.submit(lambda: self._device.compute_capability).result()  # the first to ask selects the device too
            return other.submit(self.xp.cuda.driver.ctxGetCurrent).result()

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        """Makes the device and this stream current."""
        if self.activate() is _UNCHANGED and self.xp.cuda.get_current_stream() is stream:
            return _UNCHANGED
        return self._switch_to(stream)

    @contextmanager
    def _switch_to(self, stream: Any) -> Iterator[None]:
        """`with stream:` alone would undo the caller's `Stream.use()`."""
        with self.activate():
            earlier = self.xp.cuda.get_current_stream()
            try:
                with stream:
                    yield
            finally:
                earlier.use()

    def free_bytes(self) -> int:
        """Counts what CuPy's pool would give back."""
        with self.activate():
            return self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()

    @staticmethod
    def holds(dtype: DTypeLike) -> bool:
        return np.dtype(dtype).isnative and number_code(dtype) is not None

    def empty(self, shape: Shape | int, dtype: DTypeLike) -> Any:
        """An array that belongs to the current stream: work on another must first wait for a `mark()`."""
        with self.activate():
            try:
                return self.xp.empty(shape, dtype)
            except MemoryError:
                budget.free_idle(self)
                return self.xp.empty(shape, dtype)

    def upload(self, values: Values, out: Any = None) -> Any:
        """`values` on the device, ready on the current stream. They may be changed as soon as this returns."""
        if out is None:
            out = self.empty(values.shape, values.dtype if values.dtype.isnative else values.dtype.newbyteorder("="))
        elif out.shape != values.shape:
            raise ValueError(f"cannot copy values of shape {values.shape} into an array of shape {out.shape}")
        with self.activate():
            transfers.upload(self, np.asarray(values, out.dtype, order="C"), out)
        return out

    def download(self, array: Any) -> Values:
        """A C-ordered copy of `array` as the current stream leaves it."""
        values = np.empty(array.shape, array.dtype)
        with self.activate():
            transfers.download(self, array, values)
        return values

    def current_stream(self) -> Any:
        """For any thread. The legacy default stream stands in for a per-thread one, since each waits for the other."""
        cuda = self.xp.cuda
        stream = cuda.get_current_stream(self.number)
        return self.wrap_stream(cuda.runtime.streamLegacy) if stream.ptr == cuda.runtime.streamPerThread else stream

    def wrap_stream(self, pointer: int) -> Any:
        """Another library's stream as CuPy's, which may take 0 for the per-thread default stream."""
        pointer = pointer or self.xp.cuda.runtime.streamLegacy
        return self.xp.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))

    def mark(self) -> Mark:
        """After all that the current stream has been given."""
        with self.activate():
            try:
                event = self._idle_events.pop()
            except IndexError:
                event = self.xp.cuda.Event(disable_timing=True)
            return Mark(self.xp.cuda.get_current_stream().record(event), self._idle_events)

    def synchronize(self) -> None:
        """Waits for the current stream, for a consumer whose own stream is unknown."""
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()


# Kept in a forked child, where freeing the parent's streams and memory would fail.
_gpus: dict[int, Gpu] = {}


def resolve(device: str) -> Gpu | None:
    """The GPU that "auto", "cuda" or "cuda:N" means here and now; None for the CPU."""
    if device == "auto":
        device = _from_environment()
    if device == "cpu" or (device == "auto" and not _auto_uses_gpu()):
        return None
    return numbered(int(device[5:]) if device.startswith("cuda:") else None)


def numbered(number: int | None) -> Gpu:
    """The GPU with this number, or the thread's current one."""
    cupy = startup.start()
    try:
        number = cupy.cuda.runtime.getDevice() if number is None else number
        if number not in _gpus:
            if number >= (count := cupy.cuda.runtime.getDeviceCount()):
                raise DeviceError(f"there is no cuda:{number}; this process sees {count} GPU(s)")
            _gpus.setdefault(number, Gpu(cupy, number))
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise startup.explain(error) from error
    return _gpus[number]


def _from_environment() -> str:
    device = os.environ.get("ZARR_GPU_DEVICE") or "auto"
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise DeviceError(f'ZARR_GPU_DEVICE must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    return device


def _gpu_is_usable() -> bool:
    if "cupy" not in sys.modules and not startup.driver_present():  # importing CuPy takes a second
        return False
    try:
        numbered(None)
    except startup.NoGpuError:
        return False
    except DeviceError as error:
        warnings.warn(f'device="auto" uses the CPU: {error}', RuntimeWarning, stacklevel=2)
        return False
    return True


_auto_uses_gpu = PerProcess(_gpu_is_usable)
