"""Compiles the runtime and the translated kernels with gcc, and keeps the results on disk."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from pathlib import Path

from zarr_gpu.cuda.startup import DRIVER
from zarr_gpu.errors import DeviceError
from zarr_gpu.testing.ptx import translate

_PACKAGE = Path(__file__).parent
_RUNTIME = _PACKAGE / "runtime"
_FLAGS = ["-shared", "-fPIC", "-pipe", "-fno-plt", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"]
_FLAGS += ["-fcf-protection=none"]  # threads switch stacks behind the compiler's back
# `-Bsymbolic` keeps the runtime's calls to itself away from a real libcudart that is loaded too.
_RUNTIME_FLAGS = ["-O2", "-frounding-math", "-pthread", f"-Wl,-soname,{DRIVER},-Bsymbolic"]
_KERNEL_FLAGS = ["-O1", "-w", "-fno-math-errno", "-fno-asynchronous-unwind-tables"]
_SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def sanitizer_environment() -> dict[str, str]:
    """Return the environment for a new process whose kernels are built with AddressSanitizer and UBSan."""
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    # AddressSanitizer looks for the C++ runtime when it starts, and Python does not link to one.
    preload = f"{runtime.stdout.strip()} libstdc++.so.6"
    options = "detect_leaks=0:detect_stack_use_after_return=0"  # the latter moves local arrays off a thread's stack
    # It also takes over dlopen, after which NVRTC no longer finds the library that lies beside it.
    libraries = str(distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13/lib"))
    libraries = os.pathsep.join(filter(None, [libraries, os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": options, "LD_LIBRARY_PATH": libraries}


class Builder:
    """Builds shared libraries in the cache folder. Processes may share the folder, and then build each only once."""

    def __init__(self) -> None:
        if not (gcc := shutil.which("gcc")):
            raise DeviceError("the simulated GPU needs gcc; on Debian or Ubuntu: apt install gcc libc6-dev")
        # Taken now, since tests change the environment.
        self._gcc, self._environment = gcc, {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        self._is_sanitized = hasattr(ctypes.CDLL(None), "__asan_init")
        headers = distribution("nvidia-cuda-runtime")
        sources = sorted([*_RUNTIME.glob("*.[ch]"), *_PACKAGE.glob("ptx*.py"), Path(__file__)])
        self._folder = _cache_folder(_digest(b"".join(map(Path.read_bytes, sources)) + headers.version.encode()))
        inputs = [f"-I{headers.locate_file('nvidia/cu13/include')}", *(str(path) for path in _RUNTIME.glob("*.c"))]
        self.runtime = self._build(DRIVER, [*_RUNTIME_FLAGS, *inputs, "-lm"], str)

    def module(self, ptx: bytes) -> Path:
        """Return the library for a module of PTX."""
        flags = _KERNEL_FLAGS + (_SANITIZER_FLAGS if self._is_sanitized else ["-nostdlib"])
        arguments = [*flags, f"-I{_RUNTIME}", "-xc", "-", "-xnone", str(self.runtime), "-lgcc"]
        name = f"{_digest(ptx)}{'-sanitized' * self._is_sanitized}.so"
        return self._build(name, arguments, lambda: translate(ptx.decode(errors="replace")))

    def _build(self, name: str, arguments: Sequence[str], standard_input: Callable[[], str]) -> Path:
        target = self._folder / name
        if target.exists():
            return target
        self._folder.mkdir(parents=True, exist_ok=True)
        lock_path, partial = self._folder / f"{name}.lock", self._folder / f"{name}.{os.urandom(8).hex()}"
        with lock_path.open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not target.exists():
                command = [self._gcc, *_FLAGS, *arguments, "-o", str(partial)]
                result = subprocess.run(
                    command, input=standard_input(), capture_output=True, text=True, env=self._environment
                )
                if result.returncode:
                    raise DeviceError(f"gcc could not build {name} for the simulated GPU: {result.stderr}")
                partial.replace(target)
            lock_path.unlink(missing_ok=True)
        return target


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _cache_folder(version: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("ZARR_GPU_SIMULATOR_CACHE") or Path(caches, "zarr_gpu", "simulator"), version)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "set ZARR_GPU_SIMULATOR_CACHE to a folder that can be written"
        raise DeviceError(f"the simulated GPU cannot keep its compiled code; {advice} ({error})") from error
    return folder.absolute()
