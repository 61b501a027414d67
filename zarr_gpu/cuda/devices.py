"""Finds the GPU that a device's name means in this process and thread."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda import budget, startup, transfers
from zarr_gpu.cuda.context import Device
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import PerProcess

# By number. They are kept in a forked child, where freeing the parent's streams and memory would fail.
_gpus: dict[int, "Gpu"] = {}


class Gpu(Device):
    """A device, with the arrays on it. Their memory and staging come under the budget."""

    def __reduce__(self) -> tuple[Callable[[int], "Gpu"], tuple[int]]:
        """Pickle it by its number, since its events belong to this process."""
        return numbered, (self.number,)

    def empty(self, shape: Shape | int, dtype: DTypeLike) -> Any:
        """An array that belongs to the current stream: work on another must first wait for a `record_event()`."""
        return budget.empty(self, shape, dtype)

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


def resolve(device: str) -> Gpu | None:
    """The GPU that "auto", "cuda" or "cuda:N" means here and now; None for the CPU."""
    if device == "auto":
        device = _from_environment()
    if device == "cpu" or (device == "auto" and not _auto_uses_gpu()):
        return None
    return numbered(int(device[5:]) if device.startswith("cuda:") else None)


def is_surely_cpu(device: str) -> bool:
    """Whether it is known, without starting CUDA, that `resolve` gives None."""
    if device == "auto":
        device = _from_environment()
    return device == "cpu" or (device == "auto" and "cupy" not in sys.modules and not _has_driver())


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
_has_driver = PerProcess(lambda: startup.driver_present())


def look_for_gpu_again() -> None:
    """Forget what "auto" has found, since a driver has been loaded."""
    _auto_uses_gpu.reset()
    _has_driver.reset()
