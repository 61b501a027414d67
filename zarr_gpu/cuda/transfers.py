"""Copies whole arrays to and from the device, in order with the current stream. The GPU must be active."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zarr_gpu.cuda import budget
from zarr_gpu.cuda.context import Device
from zarr_gpu.cuda.program import Program, ceil_div, words
from zarr_gpu.tables import Bytes, Values
from zarr_gpu.threads import parallel_map
from zarr_gpu.tuning import tuning

# NumPy's 64 axes, and one for the words of an element.
_MAX_AXES = 65
_THREADS = 256


class _StridedCopy(ctypes.Structure):
    _fields_ = [
        *words("array", "packed", "first", "count"),
        *((name, ctypes.c_uint32) for name in ("rank", "word_bytes", "unpacks")),
        ("shape", ctypes.c_uint64 * _MAX_AXES),
        ("strides", ctypes.c_int64 * _MAX_AXES),
    ]


_PROGRAM = Program(["strided.cu"], {"MAX_AXES": _MAX_AXES, "THREADS": _THREADS})
_COPY_STRIDED = _PROGRAM.kernel("copy_strided", _StridedCopy)


def upload(gpu: Device, values: Values, out: Any) -> None:
    """Copy `values`, which is C-ordered and has the shape and type of `out`, to the device."""
    data = values.reshape(-1).view(np.uint8)
    if out.flags.c_contiguous:
        return _send(gpu, data, out.data.ptr)
    packed = budget.empty(gpu, min(len(data), tuning.staging_bytes), np.uint8)
    for start, part in _slices(data, tuning.staging_bytes):
        _send(gpu, part, packed.data.ptr)
        _copy_strided(gpu, out, packed.data.ptr, start, len(part), unpacks=True)


def download(gpu: Device, array: Any, values: Values) -> None:
    """Fill `values`, which is C-ordered and has the shape and type of `array`, from the device."""
    data = values.reshape(-1).view(np.uint8)
    if array.flags.c_contiguous:
        return _receive(gpu, array.data.ptr, data)
    packed = budget.empty(gpu, min(len(data), tuning.staging_bytes), np.uint8)
    for start, part in _slices(data, tuning.staging_bytes):
        _copy_strided(gpu, array, packed.data.ptr, start, len(part), unpacks=False)
        _receive(gpu, packed.data.ptr, part)


def _slices(data: Bytes, step: int) -> Iterator[tuple[int, Bytes]]:
    return ((start, data[start : start + step]) for start in range(0, len(data), step))


def _staging(gpu: Device, nbytes: int) -> tuple[budget.Lease | None, int]:
    """Pinned memory for a large copy, and its size, if there is room now: the caller may hold a lease already."""
    if nbytes <= tuning.staging_thread_bytes:
        return None, 0
    nbytes = min(nbytes, tuning.staging_bytes, budget.pinned_limit())
    return (budget.lease(gpu, 0, nbytes, block=False) if nbytes > tuning.staging_thread_bytes else None), nbytes


def _copy_on_threads(target: Bytes, source: Bytes) -> None:
    def copy(start: int) -> None:
        target[start : start + tuning.staging_thread_bytes] = source[start : start + tuning.staging_thread_bytes]

    parallel_map(copy, range(0, len(source), tuning.staging_thread_bytes))


def _send(gpu: Device, data: Bytes, address: int) -> None:
    lease, step = _staging(gpu, len(data))
    if lease is None:
        runtime, stream = gpu.xp.cuda.runtime, gpu.xp.cuda.get_current_stream()
        for start, part in _slices(data, tuning.staging_thread_bytes):
            # The driver takes pageable bytes before it returns; the caller's might be pinned, and read later.
            own = part.copy()
            runtime.memcpyAsync(address + start, own.ctypes.data, len(own), runtime.memcpyHostToDevice, stream.ptr)
        return
    with lease:
        lease.work.wait_for(gpu.record_event())
        for start, part in _slices(data, step):
            pinned = lease.work.pinned(len(part))
            _copy_on_threads(pinned, part)
            lease.work.copy_in(address + start, pinned)
            lease.work.reset()


def _receive(gpu: Device, address: int, data: Bytes) -> None:
    lease, step = _staging(gpu, len(data))
    if lease is None:
        runtime, stream = gpu.xp.cuda.runtime, gpu.xp.cuda.get_current_stream()
        if len(data):
            runtime.memcpyAsync(data.ctypes.data, address, len(data), runtime.memcpyDeviceToHost, stream.ptr)
            stream.synchronize()
        return
    with lease:
        lease.work.wait_for(gpu.record_event())
        for start, part in _slices(data, step):
            pinned = lease.work.download(address + start, len(part), np.uint8)
            lease.work.wait()
            _copy_on_threads(part, pinned)
            lease.work.reset()


def _copy_strided(gpu: Device, array: Any, packed: int, start: int, nbytes: int, unpacks: bool) -> None:
    word_bytes = math.gcd(8, array.itemsize, array.data.ptr, *array.strides)
    shape, strides = (*array.shape, array.itemsize // word_bytes), (*array.strides, word_bytes)
    count = nbytes // word_bytes
    fields = {"array": array.data.ptr, "packed": packed, "first": start // word_bytes, "count": count}
    fields |= {"rank": len(shape), "word_bytes": word_bytes, "unpacks": unpacks, "shape": shape, "strides": strides}
    stream, argument = gpu.xp.cuda.get_current_stream(), _COPY_STRIDED.pack(fields)
    _COPY_STRIDED.launch(gpu, stream, ceil_div(count, _THREADS), _THREADS, 0, argument)
