"""Loads the C runtime in place of NVIDIA's driver, and does for it what needs Python."""

import ctypes
import gc
import itertools
import os
from collections import Counter
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any

import cupy
import numpy as np
from cuda.bindings import cydriver, cyruntime
from cupy.cuda import memory_hook
from numpy.typing import DTypeLike

from zarr_gpu.tables import Values
from zarr_gpu.testing.build import Builder

# These mirror runtime/runtime.h and runtime/kernel.h.
_DEVICE_COUNT = 2
_LOAD, _STORE = 0, 1
_PATH_MAX = 4096


class State(ctypes.Structure):
    _fields_ = [
        *((name, c_uint64) for name in ("memory_bytes", "shared_bytes", "switch_interval", "random_state")),
        *((name, c_uint64) for name in ("bytes_to_device", "bytes_to_host", "copies", "allocations")),
        *((name, c_uint64) for name in ("peak_device_bytes", "peak_pinned_bytes")),
        ("device_bytes", c_uint64 * _DEVICE_COUNT),
        *((name, c_uint64) for name in ("pinned_bytes", "context_bits")),
    ]


class _Callbacks(ctypes.Structure):
    _fields_ = [
        ("watch_pools", ctypes.CFUNCTYPE(None)),
        ("compile", ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p)),
        ("run_work", ctypes.CFUNCTYPE(None, c_void_p)),
    ]


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "sim_clear_faults": (None,),
    "sim_enqueue": (c_int, c_void_p, c_void_p),
    "sim_fail_work": (None, c_int, c_char_p),
    "sim_fault_text": (c_char_p, c_uint32),
    "sim_pool_allocated": (None, c_uint64, c_uint64, c_uint64, c_void_p),
    "sim_pool_freed": (None, c_uint64, c_uint64),
    "sim_queue_time": (c_uint32,),
    "sim_replace_pointers": (None, c_void_p, c_size_t),
    "sim_take_launches": (c_char_p, c_void_p),
    "sim_unknown_call": (c_int, c_char_p),
    "sim_view": (c_char_p, c_uint64, c_uint64, c_int, c_int, c_uint32, c_void_p),
}


class DeviceMemory:
    """The memory of one device, for Python code that stands in for a kernel."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self.device, self._time = library, cupy.cuda.runtime.getDevice(), library.sim_queue_time() + 1

    def read(self, address: int, count: int, dtype: DTypeLike = np.uint8) -> Values:
        """Return a view of `count` elements. A range that a kernel could not load raises `ValueError`."""
        return self._view(address, count, np.dtype(dtype), _LOAD)

    def write(self, address: int, count: int, dtype: DTypeLike = np.uint8) -> Values:
        """Return a view to assign to. A range that a kernel could not store to raises `ValueError`."""
        return self._view(address, count, np.dtype(dtype), _STORE)

    def _view(self, address: int, count: int, dtype: np.dtype[Any], access: int) -> Values:
        found, size = c_void_p(), count * dtype.itemsize
        if not size:
            return np.empty(0, dtype)
        why = self._library.sim_view(address, size, access, self.device, self._time, ctypes.byref(found))
        if why or address % dtype.alignment:
            raise ValueError(f"the range of {size} bytes at {address:#x} is {(why or b'misaligned').decode()}")
        return np.frombuffer((ctypes.c_char * size).from_address(found.value or 0), dtype)


class _PoolHook(memory_hook.MemoryHook):  # type: ignore[misc]
    """Tells the runtime which parts of a pool's blocks are in use."""

    name = "zarr_gpu.testing"

    def __init__(self, library: ctypes.CDLL) -> None:
        self._allocated, self._freed = library.sim_pool_allocated, library.sim_pool_freed

    def malloc_postprocess(self, *, size: int, mem_size: int, mem_ptr: int, **_: int) -> None:
        self._allocated(mem_ptr, size, mem_size, cupy.cuda.get_current_stream().ptr)

    def free_preprocess(self, *, mem_size: int, mem_ptr: int, **_: int) -> None:
        self._freed(mem_ptr, mem_size)


class Runtime:
    """The C runtime. Making one points CuPy's calls of CUDA at it, for the rest of the process."""

    def __init__(self) -> None:
        self._builder = Builder()
        # It has the driver's soname, so code that loads the driver from now on gets it. The calls that are made from
        # here are short and keep the GIL; those that may wait release it themselves.
        self.library = ctypes.PyDLL(str(self._builder.runtime))
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, parameters
        self.state = State.in_dll(self.library, "sim_state")
        self.launches = Counter[str]()
        self._queued: dict[int, tuple[str, Callable[[DeviceMemory], None], DeviceMemory]] = {}
        self._keys, self._hook = itertools.count(1), _PoolHook(self.library)
        self._callbacks = _Callbacks.in_dll(self.library, "sim_callbacks")
        for name, kind, *_ in _Callbacks._fields_:
            setattr(self._callbacks, name, kind(getattr(self, f"_{name}")))
        self._watch_pools()
        self._kept: list[Any] = []
        self._redirect_calls()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # CuPy calls CUDA while the interpreter shuts down

    def enqueue(self, name: str, work: Callable[[DeviceMemory], None], stream: int | None = None) -> None:
        """Queue a function on a stream, by default the current one. An exception that it raises is a fault."""
        key = next(self._keys)
        self._queued[key] = name, work, DeviceMemory(self.library)
        self.launches[name] += 1
        stream = cupy.cuda.get_current_stream().ptr if stream is None else stream
        if status := self.library.sim_enqueue(stream, key):
            del self._queued[key]
            raise cupy.cuda.runtime.CUDARuntimeError(status)

    def _run_work(self, key: int) -> None:
        name, work, memory = self._queued.pop(key)
        # A destructor could wait for a pool's lock, whose holder may be waiting for this work.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with np.errstate(all="ignore"):  # a GPU does not warn
                work(memory)
        except Exception as error:
            self.library.sim_fail_work(memory.device, f"{name}: {error}".encode())
        finally:
            if was_collecting:
                gc.enable()

    def _compile(self, ptx: bytes, path_or_error: int) -> int:
        try:
            text, status = os.fsencode(self._builder.module(ptx)), 0
        except Exception as error:  # nothing can be raised through C
            text, status = f"{type(error).__name__}: {error}".encode(), 1
        text = text[: _PATH_MAX - 1] + b"\0"
        ctypes.memmove(path_or_error, text, len(text))
        return status

    def _watch_pools(self) -> None:
        memory_hook.get_memory_hooks()[self._hook.name] = self._hook

    def _redirect_calls(self) -> None:
        """CuPy reaches CUDA through the C functions that two Cython modules of cuda.bindings export in capsules.

        Both the capsules and the copies that modules have taken are changed, since CuPy may have been imported already:
        importing zarr-python does that.
        """
        api = ctypes.PyDLL(None)
        get_name, get_pointer, set_pointer = api.PyCapsule_GetName, api.PyCapsule_GetPointer, api.PyCapsule_SetPointer
        get_name.restype, get_pointer.restype = c_char_p, c_void_p
        replacements = {}
        for name, capsule in (cydriver.__pyx_capi__ | cyruntime.__pyx_capi__).items():
            if name.startswith("cu"):
                capsule, address = ctypes.py_object(capsule), ctypes.cast(self._function_for(name), c_void_p)
                replacements[get_pointer(capsule, get_name(capsule))] = address.value
                set_pointer(capsule, address)
        table = np.array(sorted(replacements.items()), np.uintp)
        self.library.sim_replace_pointers(table.ctypes.data, len(table))

    def _function_for(self, name: str) -> Any:
        for symbol in (f"{name}_v2", name):  # cuda.h gives some names a version
            if hasattr(self.library, symbol):
                return getattr(self.library, symbol)
        self._kept.append(ctypes.CFUNCTYPE(c_int)(partial(self.library.sim_unknown_call, name.encode())))
        return self._kept[-1]
