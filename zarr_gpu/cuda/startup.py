"""Starts CUDA in this process, or says why it cannot. `ask_driver` describes the machine without CuPy."""

import ctypes
import errno
import os
import sys
import tempfile
import threading
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from zarr_gpu.errors import DeviceError

# CUdevice_attribute
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
# cudaError_t
OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE = 2, 3, 100

DRIVER = "libcuda.so.1"
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA started; "
    'start workers with the "spawn" method, or use device="cpu" in them'
)
# What the dynamic loader, the C library and NVRTC say, where they give no number.
_OUT_OF_MEMORY_TEXTS = ("failed to map segment", os.strerror(errno.ENOMEM), "NVRTC_ERROR_OUT_OF_MEMORY")
MEMORY_ADVICE = "other programs may have filled the GPU or the host, or `ulimit -v` may be too low for CUDA"

_started_in: int | None = None  # a process id


class NoGpuError(DeviceError):
    """Nothing is amiss: this process just has no GPU to use."""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]


class Driver(NamedTuple):
    cuda_version: tuple[int, int]  # the newest that it runs
    cards: list[Card]
    error: str | None  # why it did not start


def has_started() -> bool:
    return _started_in is not None


def forked_after_start() -> bool:
    return _started_in is not None and _started_in != os.getpid()


def driver_present() -> bool:
    """Whether the driver loads and may show a GPU. This does not start CUDA, so a forked child still can."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return False
    return True


def start() -> Any:
    """Start CUDA, and return CuPy. Raises `DeviceError`, or `NoGpuError` where nothing is amiss."""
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
    if lacks_memory(error):
        return DeviceError(f"CUDA did not start for lack of memory ({error}); {MEMORY_ADVICE}")
    if error.status == _NO_DEVICE or not driver_present():
        return NoGpuError(f"no NVIDIA GPU can be used ({error})")
    return DeviceError(f"CUDA did not start ({error}); the cuda12 or cuda13 extra must match the driver")


def lacks_memory(error: Exception) -> bool:
    """Whether loading a library or a kernel, or starting CUDA, failed for lack of host or device memory."""
    return (
        isinstance(error, MemoryError)
        or getattr(error, "status", None) == OUT_OF_MEMORY  # the same number in the driver and in the runtime
        or any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
    )


def keep_kernels_in_memory(error: OSError) -> None:
    """Turn off CuPy's cache on disk, which has failed with this error. CuPy reads the switch at each compilation."""
    was_on_disk, folder = _caches_on_disk(), _cache_folder()
    # Even so, importing CuPy 14.3 makes the folder unless it exists.
    os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)
    if was_on_disk:
        warnings.warn(
            f"CuPy cannot keep compiled kernels in {folder} ({error}), so every process compiles them anew; "
            "set CUPY_CACHE_DIR to a folder that can be written, or CUPY_CACHE_IN_MEMORY=1",
            RuntimeWarning,
            stacklevel=2,
        )


def _caches_on_disk() -> bool:
    return os.environ.get("CUPY_CACHE_IN_MEMORY") != "1"


def _cache_folder() -> str:
    return os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))


def _check_kernel_cache() -> None:
    """Where CuPy cannot write, it fails on import or at any of its own kernels, with a bare `OSError`."""
    try:
        os.makedirs(_cache_folder(), exist_ok=True)
        if _caches_on_disk():
            for folder in (_cache_folder(), tempfile.gettempdir()):  # each source is compiled in a temporary folder
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.write(b"\0")
    except OSError as error:
        keep_kernels_in_memory(error)


def _import_packages() -> Any:
    try:
        import_module("nvidia.libnvcomp")
        if find_spec("cupy"):
            _check_kernel_cache()
            if "cupy" not in sys.modules and driver_present():
                return _import_while_the_driver_starts()
        return import_module("cupy")
    except (ImportError, OSError, MemoryError, RuntimeError) as error:
        if lacks_memory(error):
            raise DeviceError(f"CuPy did not load for lack of memory ({error!r}); {MEMORY_ADVICE}") from error
        if isinstance(error, ImportError):
            raise DeviceError(f"the GPU needs CuPy and nvCOMP; install the cuda12 or cuda13 extra ({error})") from error
        raise DeviceError(f"CuPy did not load ({error})") from error


def _import_while_the_driver_starts() -> Any:
    """Import CuPy and start the driver side by side, since each takes about a second."""
    starting = threading.Thread(target=ctypes.CDLL(DRIVER).cuInit, args=(0,))
    try:
        starting.start()
    except RuntimeError:  # no room for a thread, which only saves time
        return import_module("cupy")
    try:
        return import_module("cupy")
    finally:
        starting.join()


def _load() -> Any:
    return ctypes.CDLL(DRIVER)


def ask_driver() -> Driver | None:
    """Ask the driver for its version and its GPUs, which starts CUDA in this process. None if there is no driver."""
    try:
        library = _load()
    except OSError:
        return None
    version = _integer(library.cuDriverGetVersion)
    cuda_version = version // 1000, version % 1000 // 10
    if status := library.cuInit(0):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.pointer(text))
        return Driver(cuda_version, [], (text.value or b"error %d" % status).decode())
    devices = [_integer(library.cuDeviceGet, number) for number in range(_integer(library.cuDeviceGetCount))]
    return Driver(cuda_version, [_card(library, device) for device in devices], None)


def _integer(function: Any, *arguments: int) -> int:
    """Call a function of the driver that gives an integer. It is 0 if the call fails."""
    result = ctypes.c_int()
    function(ctypes.pointer(result), *arguments)
    return result.value


def _card(library: Any, device: int) -> Card:
    name = ctypes.create_string_buffer(256)
    library.cuDeviceGetName(name, len(name), device)
    major, minor = (
        _integer(library.cuDeviceGetAttribute, part, device) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return Card(name.value.decode(), (major, minor))
