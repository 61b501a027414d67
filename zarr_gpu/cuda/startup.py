"""Starts CUDA in this process, or says why it cannot."""

import ctypes
import os
import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from zarr_gpu.errors import DeviceError

# cudaError_t
OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE = 2, 3, 100

DRIVER = "libcuda.so.1"
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA started; "
    'start workers with the "spawn" method, or use device="cpu" in them'
)

_started_in: int | None = None  # a process id


class NoGpuError(DeviceError):
    """Nothing is amiss: this process just has no GPU to use."""


def has_started() -> bool:
    return _started_in is not None


def forked_after_start() -> bool:
    return _started_in is not None and _started_in != os.getpid()


def driver_present() -> bool:
    """Loading the driver does not start it, so a later fork still may."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return False
    return True


def start() -> Any:
    """CuPy, once the driver has answered."""
    global _started_in
    if _started_in is None:
        cupy = _import_packages()
        try:
            cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise explain(error) from error
        _started_in = os.getpid()
    elif forked_after_start():
        raise NoGpuError(_FORKED)
    return sys.modules["cupy"]


def explain(error: Any) -> DeviceError:
    """Our error for one that CUDA gave on first use."""
    if error.status == _NOT_INITIALISED:  # what the driver says in a child, whichever library started it
        return NoGpuError(f"{_FORKED} ({error})")
    if error.status == _NO_DEVICE or not driver_present():
        return NoGpuError(f"no NVIDIA GPU can be used ({error})")
    return DeviceError(f"CUDA did not start ({error}); the cuda12 or cuda13 extra must match the driver")


def _import_packages() -> Any:
    try:
        import_module("nvidia.libnvcomp")
        if "cupy" in sys.modules or not driver_present() or not find_spec("cupy"):
            return import_module("cupy")
        starting = threading.Thread(target=ctypes.CDLL(DRIVER).cuInit, args=(0,))  # while CuPy takes its second
        starting.start()
        try:
            return import_module("cupy")
        finally:
            starting.join()
    except ImportError as error:
        raise DeviceError(f"the GPU needs CuPy and nvCOMP; install the cuda12 or cuda13 extra ({error})") from error
