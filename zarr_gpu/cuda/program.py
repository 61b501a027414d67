"""Compiles the CUDA source in `kernels/` with NVRTC, and launches its kernels. CuPy keeps the result on disk.

A program is compiled at its first launch, or ahead of that by `load_in_background`.
"""

import atexit
import ctypes
import operator
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from zarr_gpu.cuda import startup
from zarr_gpu.cuda.context import Device
from zarr_gpu.errors import DeviceError
from zarr_gpu.threads import PerProcess, submit

# CuPy adds -ftz=true: plain float32 arithmetic flushes subnormals to zero. `kernels/numbers.cu` does not.
OPTIONS = ("--std=c++17",)

WARP = 32

# A wheel has the kernels within the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels"

# Every program of the modules imported so far.
PROGRAMS: list["Program"] = []
# The longest that a fork or an exit waits for the compiler, which takes a few seconds for a program.
_COMPILER_PATIENCE_SECONDS = 30


def words(*names: str) -> list[tuple[str, Any]]:
    """Declare 64-bit fields, for addresses and sizes, in a kernel's struct."""
    return [(name, ctypes.c_uint64) for name in names]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Program:
    """Files that are compiled together, after `common.cu` and the constants, each a `constexpr unsigned`.

    Declare all of its kernels before launching one, or it is compiled again for each.
    """

    def __init__(self, files: Sequence[str], constants: Mapping[str, int] | None = None) -> None:
        self.files = ("common.cu", *files)
        self.constants = {name: operator.index(value) for name, value in (constants or {}).items()}
        self.kernels: dict[str, Kernel] = {}
        self.devices: set[int] = set()  # on which it has been loaded
        self._modules: dict[str, Any] = {}  # by source
        self._lock = threading.Lock()
        PROGRAMS.append(self)

    def __repr__(self) -> str:
        return f"Program({self.files[1:]}, {self.constants})"

    def kernel(self, name: str, arguments: type[ctypes.Structure], prefer_shared: bool = False) -> "Kernel":
        """Declare a kernel. `arguments` mirrors its struct, and `prefer_shared` trades L1 cache for shared memory."""
        return self.kernels.setdefault(name, Kernel(self, name, arguments, prefer_shared))

    def source(self) -> str:
        lines = [f"constexpr unsigned {name}{{{int(value)}}};" for name, value in self.constants.items()]
        lines += [f'#line 1 "{name}"\n{(FOLDER / name).read_text("utf-8")}' for name in self.files]
        for name, kernel in sorted(self.kernels.items()):
            size = ctypes.sizeof(kernel.arguments)
            lines.append(f'static_assert(ArgumentOf<decltype({name})>::bytes == {size}, "the host struct differs");')
        return "\n".join(lines) + "\n"

    def load(self, gpu: Device, name: str) -> Any:
        """CuPy's kernel object, loaded on this GPU, which must be active."""
        cupy = gpu.xp
        with self._lock:
            source = self.source()
            if source not in self._modules:
                self._modules[source] = cupy.RawModule(code=source, options=OPTIONS)
            try:
                kernel = _compiled(self._modules[source], name)
            except (cupy.cuda.compiler.CompileException, ImportError, OSError, RuntimeError) as error:
                raise DeviceError(_why_not_loaded(self.files[-1], error)) from error
            self.devices.add(gpu.number)
            return kernel


def _compiled(module: Any, name: str) -> Any:
    try:
        return module.get_function(name)
    except OSError as error:
        if error.errno is None or startup.lacks_memory(error):  # the dynamic loader's errors have no number
            raise
        startup.keep_kernels_in_memory(error)  # since CUDA started, the disk has filled up or the folder has gone
        return module.get_function(name)


def _why_not_loaded(file: str, error: Exception) -> str:
    if startup.lacks_memory(error):
        return f"cannot load the kernels of {file} for lack of memory ({error}); {startup.MEMORY_ADVICE}"
    if isinstance(error, OSError) and error.errno is not None:
        return f"cannot compile {file}, because a file cannot be read or written: {error}"
    if type(error).__name__ == "CUDADriverError":
        return f"the driver cannot load the kernels of {file}: {error}"
    return f"cannot compile {file}, which needs NVRTC from the cuda12 or cuda13 extra: {error}"


@dataclass
class _Loaded:
    kernel: Any
    pointer: int
    shared_bytes: int = 0  # the most dynamic shared memory that it has been allowed


class Kernel:
    """A kernel whose only argument is a struct. It is launched through the driver, which is quicker than CuPy."""

    def __init__(self, program: Program, name: str, arguments: type[ctypes.Structure], prefer_shared: bool) -> None:
        self.program, self.name, self.arguments = program, name, arguments
        self._prefer_shared = prefer_shared
        self._names = {field[0] for field in arguments._fields_}
        self._integers = {field[0] for field in arguments._fields_ if getattr(field[1], "_type_", 0) in {*"bBhHiIlLqQ"}}
        self._loaded: dict[int, _Loaded] = {}  # by device
        self._lock = threading.Lock()

    def launch(
        self, gpu: Device, stream: Any, blocks: int, threads: int, shared_bytes: int, argument: ctypes.Structure
    ) -> None:
        """Launch it with a copy of `argument`. The GPU must be active. With no blocks, nothing is launched."""
        if blocks:
            self.launcher(gpu, stream, blocks, threads, shared_bytes, argument)()

    def launcher(
        self, gpu: Device, stream: Any, blocks: int, threads: int, shared_bytes: int, argument: ctypes.Structure
    ) -> Callable[[], None]:
        """A function that launches it with `argument` as that then is, and runs no Python on the way to the driver."""
        loaded = self._loaded.get(gpu.number)
        if loaded is None or shared_bytes > loaded.shared_bytes:
            loaded = self.prepare(gpu, shared_bytes)
        pointers = ctypes.c_void_p(ctypes.addressof(argument))
        shape = (int(blocks), 1, 1, int(threads), 1, 1, int(shared_bytes))
        launch = partial(
            gpu.xp.cuda.driver.launchKernel, loaded.pointer, *shape, stream.ptr, ctypes.addressof(pointers), 0
        )
        vars(launch)["kept_alive"] = pointers, argument
        return launch

    def pack(self, fields: dict[str, Any]) -> ctypes.Structure:
        """Make its argument. ctypes alone would drop a misspelt field, and wrap an integer that is too large."""
        if not self._names.issuperset(fields):
            raise TypeError(f"{self.name} has no field {sorted(fields.keys() - self._names)}")
        argument = self.arguments(**fields)
        for name in self._integers.intersection(fields):
            if getattr(argument, name) != fields[name]:
                raise OverflowError(f"{fields[name]} does not fit the field {name} of {self.name}")
        return argument

    def prepare(self, gpu: Device, shared_bytes: int = 0) -> _Loaded:
        """Load it on this GPU, which must be active, and allow it so much dynamic shared memory."""
        with self._lock:
            if gpu.number not in self._loaded:
                kernel = self.program.load(gpu, self.name)
                if self._prefer_shared:
                    kernel.preferred_shared_memory_carveout = 100
                self._loaded[gpu.number] = _Loaded(kernel, kernel.kernel.ptr)
            loaded = self._loaded[gpu.number]
            if shared_bytes > loaded.shared_bytes:
                loaded.kernel.max_dynamic_shared_size_bytes = int(shared_bytes)
                loaded.shared_bytes = shared_bytes
            return loaded


class _BackgroundLoader:
    """Compiles on a thread of the pool. An exit or a fork waits for that thread to leave the compiler.

    At exit, NVRTC's destructors would otherwise run beneath it. A forked child would inherit the locks that it holds.
    """

    def __init__(self) -> None:
        self._loading: dict[tuple[int, Program], Future[None]] = {}  # by device and program
        self._is_exiting = False
        self._process = os.getpid()
        atexit.register(self._stop)  # after CuPy's handlers were, so it runs before them
        os.register_at_fork(before=self._wait)

    def load(self, gpu: Device, programs: Sequence[Program], timeout_seconds: float) -> bool:
        if new := [program for program in programs if (gpu.number, program) not in self._loading]:
            future = submit(lambda: self._load_each(gpu, new))
            self._loading.update({(gpu.number, program): future for program in new})
        futures = {each for program in programs if (each := self._loading.get((gpu.number, program)))}
        for future in wait(futures, max(timeout_seconds, 0)).done:
            if (error := future.exception()) is not None:
                self._loading = {key: other for key, other in self._loading.copy().items() if other is not future}
                warnings.warn(f'"auto" takes the host route: {error}', RuntimeWarning, stacklevel=2)
        return all(gpu.number in program.devices for program in programs)

    def _load_each(self, gpu: Device, programs: Sequence[Program]) -> None:
        with gpu.activate():
            for kernel in [kernel for program in programs for kernel in program.kernels.values()]:
                if not self._is_exiting:
                    kernel.prepare(gpu)

    def _stop(self) -> None:
        self._is_exiting = True
        self._wait()

    def _wait(self) -> None:
        if self._process == os.getpid():  # a child inherits the handlers, and not the thread
            wait(set(self._loading.copy().values()), _COMPILER_PATIENCE_SECONDS)


_background_loader = PerProcess(_BackgroundLoader)


def load_in_background(gpu: Device, programs: Sequence[Program], timeout_seconds: float) -> bool:
    """Start compiling those that are not loaded on this GPU, and wait so long. Returns whether all are loaded now.

    If one fails, there is a `RuntimeWarning`, and the next call tries it again.
    """
    missing = [program for program in programs if gpu.number not in program.devices]
    return not missing or _background_loader().load(gpu, missing, timeout_seconds)
