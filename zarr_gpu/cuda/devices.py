"""From a device's name to the GPU that it means in this process and thread."""

import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda import budget, startup, transfers
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import PerProcess


class _Thread(threading.local):
    has_context = False  # which a launch needs: unlike the runtime's calls, it does not bind one


_thread, _ALREADY_ACTIVE = _Thread(), nullcontext()


class Gpu:
    """One CUDA device. "The current stream" is the calling thread's current CuPy stream on this device."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.xp, self.number = cupy, number
        self._device, self._current_number = cupy.cuda.Device(number), cupy.cuda.runtime.getDevice
        with self.activate():
            cupy.cuda.runtime.memGetInfo()  # needs a context, so a device that cannot be used fails here
        attributes = self._device.attributes
        self.processors: int = attributes["MultiProcessorCount"]
        self.shared_bytes: int = attributes["MaxSharedMemoryPerBlockOptin"]  # the most for one thread block

    def __repr__(self) -> str:
        return f"cuda:{self.number}"

    def activate(self) -> AbstractContextManager[Any]:
        """Makes this the thread's current device, and restores the earlier one afterwards."""
        if self._current_number() != self.number:
            if not threading.current_thread().name.startswith("zarr_gpu") or self.xp.cuda.driver.ctxGetCurrent():
                return self._device
            self._device.use()  # going back to device 0 would make a context there for a thread of ours
        elif not _thread.has_context:
            self._device.use()
        _thread.has_context = True
        return _ALREADY_ACTIVE

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        """Makes the device and this stream current. `with stream:` alone would undo the caller's `Stream.use()`."""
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
        with self.activate():
            return self.xp.cuda.get_current_stream()

    def mark(self) -> Any:
        """An event after all that the current stream has been given."""
        with self.activate():
            return self.xp.cuda.get_current_stream().record(self.xp.cuda.Event(disable_timing=True))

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
