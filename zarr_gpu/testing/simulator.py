"""Switches the simulated GPU on."""

import ctypes
import os
import platform
import threading
from importlib.metadata import PackageNotFoundError, version

from zarr_gpu.cuda.devices import look_for_gpu_again
from zarr_gpu.cuda.startup import DRIVER
from zarr_gpu.errors import DeviceError
from zarr_gpu.testing.machine import Machine

# The simulator reaches into these packages, so it takes only the releases that the `simulator` extra pins.
_RELEASES = {
    "cupy-cuda13x": "14.3.",
    "cuda-bindings": "13.5.",
    "nvidia-cuda-crt": "13.5.",
    "nvidia-cuda-nvrtc": "13.5.",
    "nvidia-cuda-runtime": "13.5.",
    "nvidia-libnvcomp-cu13": "6.0.",
}

_machine: Machine | None = None
_lock = threading.Lock()


def simulate_gpu() -> Machine:
    """Give this process two simulated GPUs, on which the real CuPy runs.

    Call it before anything uses a GPU; CuPy may have been imported. It cannot be undone,
    and a second call returns the same machine. A new process, such as a spawned worker, must call it too.

    Returns
    -------
    Machine
        The simulator's settings, counters and faults.

    Raises
    ------
    DeviceError
        If the `simulator` extra or gcc is missing, the platform is not Linux on x86-64, or the process has loaded
        NVIDIA's driver.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> from zarr_gpu.testing import simulate_gpu
    >>> machine = simulate_gpu()  # doctest: +SKIP
    >>> zg.array([3, 1, 2]).device  # doctest: +SKIP
    'cuda:0'
    """
    global _machine
    with _lock:
        if _machine is None:
            if reason := why_unavailable():
                raise DeviceError(reason)
            _machine = _start()
        return _machine


def is_simulated() -> bool:
    """Return whether this process uses the simulated GPU.

    Returns
    -------
    bool
        True once `simulate_gpu` has been called.
    """
    return _machine is not None


def why_unavailable() -> str | None:
    """Return what this platform or environment lacks for the simulator, if anything."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the simulated GPU needs Linux on x86-64"
    for package, release in _RELEASES.items():
        try:
            found = version(package)
        except PackageNotFoundError:
            found = "none"
        if not found.startswith(release):
            return f"the simulated GPU needs {package} {release}*, and finds {found}; install the simulator extra"
    return None


def _start() -> Machine:
    try:
        ctypes.CDLL(DRIVER, os.RTLD_NOLOAD)
    except OSError:
        pass
    else:
        raise DeviceError("NVIDIA's driver is loaded already; call simulate_gpu() before anything looks for a GPU")

    import cupy

    from zarr_gpu.testing.libraries import replace_libraries
    from zarr_gpu.testing.nvcomp import replace_nvcomp
    from zarr_gpu.testing.runtime_library import Runtime

    runtime = Runtime()
    cupy.cuda.compiler._use_ptx = True  # CuPy reads CUPY_COMPILE_WITH_PTX only when it is imported
    cupy.cuda._available = None  # it may remember that there was no GPU
    replace_libraries(runtime)
    replace_nvcomp(runtime)
    os.environ["KVIKIO_COMPAT_MODE"] = "ON"  # cuFile needs the real driver
    look_for_gpu_again()
    return Machine(runtime)
