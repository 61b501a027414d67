"""Compiles CUDA source with g++, and launches it."""

import ctypes
import fcntl
import functools
import hashlib
import mmap
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from tests.emulator.memory import block_at, device_block
from tests.emulator.state import SHARED_BYTES, CUDARuntimeError, driver_call, machine
from tests.emulator.streams import Device, get_device, queue_at

_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-sanitize-recover=all"]
_FLAGS += ["-fno-semantic-interposition", "-fno-gnu-unique", "-fno-exceptions", "-w"]
_FLAGS += ["-fcf-protection=none"] * (platform.machine() == "x86_64")
_SANITIZERS = ["-fsanitize=address,undefined", "-g"]
_MAX_ARGUMENT_BYTES = 4096
_DEFAULT_SHARED_BYTES = 48 << 10
# Where Linux puts a process's heap and mappings.
_HOST_ADDRESSES = range(0x5500_0000_0000, 0x8000_0000_0000)

_libc = ctypes.CDLL(None)
_libc.msync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_functions = {}  # by pointer


class CompileException(Exception):
    pass


def _cache_folder():
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zarr_gpu", "emulator")
    folder = Path(os.environ.get("ZARR_GPU_EMULATOR_CACHE") or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


_CACHE = _cache_folder()  # before a test moves HOME
_TOOLS = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def _argument_sizes(code):
    """Of each kernel, from the assertions that a Program ends with."""
    return {name: int(size) for name, size in re.findall(r"ArgumentOf<decltype\((\w+)\)>::bytes == (\d+)", code)}


@functools.cache
def _headers():
    here = Path(__file__).parent
    return "".join(f'#line 1 "{name}"\n{(here / name).read_text()}' for name in ("fibers.h", "emulate.h"))


@functools.cache
def _library(code):
    text = _headers() + code
    for name in _argument_sizes(code):
        bounds = re.search(rf"KERNEL\((.*)\)\s+{name}\(", code)
        text += f"EMULATE_ENTRY({name}, {bounds[1] if bounds else 1024})\n"
    flags = _FLAGS + (_SANITIZERS if machine.sanitize else ["-fsanitize=alignment"])
    path = _CACHE / f"{hashlib.sha256(repr((flags, text)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # another process may be building the same
            if not path.exists():
                _build(text, flags, path)
    library = ctypes.CDLL(str(path))
    library.emulate_launch.restype = ctypes.c_char_p
    return library


def _build(text, flags, path):
    with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
        compiled, linked = Path(folder, "kernels.o"), Path(folder, "kernels.so")
        for command in (
            ["g++", *flags, "-c", "-xc++", "-", "-o", compiled],
            ["g++", "-shared", "-Wl,-Bsymbolic", *_SANITIZERS * machine.sanitize, compiled, "-o", linked],
        ):
            result = subprocess.run(command, input=text, capture_output=True, text=True, env=_TOOLS, check=False)
            if result.returncode:
                raise CompileException(result.stderr)
        linked.replace(path)


class RawModule:
    def __init__(self, *, code, options=()):
        self.code = code

    @driver_call
    def get_function(self, name):
        assert Device().compute_capability  # CuPy asks, to compile for it
        return Function(_library(self.code), name, _argument_sizes(self.code)[name])


class Function:
    """Stands for both CuPy's RawKernel and the function within it. It belongs to one device."""

    def __init__(self, library, name, argument_bytes):
        if argument_bytes > _MAX_ARGUMENT_BYTES:
            raise CompileException(f"the argument of {name} is over {_MAX_ARGUMENT_BYTES} bytes")
        self._library, self.name, self._argument_bytes, self._device = library, name, argument_bytes, get_device()
        self._max_threads = min(1024, ctypes.c_uint.in_dll(library, f"{name}_max_threads").value)
        self.max_dynamic_shared_size_bytes = _DEFAULT_SHARED_BYTES
        self.preferred_shared_memory_carveout = -1
        self.kernel, self.ptr = self, id(self)
        _functions[self.ptr] = self

    def _check(self, blocks, threads, shared_bytes):
        if not machine.thread.has_context:
            machine.fault(f"{self.name} is launched from a thread without a context")
        if self._device != get_device():
            machine.fault(f"{self.name} was loaded on device {self._device}, and is launched on {get_device()}")
        if not (0 < blocks < 1 << 31 and 0 < threads <= self._max_threads):
            machine.fault(f"{self.name} cannot run {blocks} blocks of {threads} threads")
        if not shared_bytes <= self.max_dynamic_shared_size_bytes <= SHARED_BYTES:
            machine.fault(f"{self.name} cannot have {shared_bytes} bytes of shared memory")

    def _blocks_named_in(self, argument):
        """Checks each word that looks like a pointer."""
        blocks = []
        for word in memoryview(argument[: len(argument) // 8 * 8]).cast("Q"):
            if not 1 << 20 <= word < 1 << 48:
                continue
            if block := block_at(word):
                blocks.append(block if block.device is None else device_block(word, 0, self._device, self.name))
            elif word in _HOST_ADDRESSES and not machine.sanitize and not _libc.msync(word & -mmap.PAGESIZE, 1, 1):
                machine.fault(f"{self.name}: {word:#x} is not device memory")
        return blocks

    def _run(self, argument, blocks, threads, shared_bytes):
        entry = getattr(self._library, f"{self.name}_entry")
        if failure := self._library.emulate_launch(entry, argument, blocks, threads, shared_bytes, machine.reverse):
            machine.fault(f"{self.name}: {failure.decode()}")


@driver_call
def launch_kernel(pointer, blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, parameters, extra):
    if (grid_y, grid_z, block_y, block_z, extra) != (1, 1, 1, 1, 0):
        raise CUDARuntimeError(1)
    function, queue = _functions[pointer], queue_at(stream)
    function._check(blocks, threads, shared_bytes)
    argument = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, function._argument_bytes)
    named = function._blocks_named_in(argument)
    machine.launches[function.name] += 1
    queue.add(lambda alive=named: function._run(argument, blocks, threads, shared_bytes))
