"""Assignment between arrays in memory that gives the same values on the host and on the device.

NumPy and CuPy each leave a float outside an integer's range to the processor. Here it saturates, and NaN gives 0.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of, is_device_array
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.engine.host_copy import copy_box
from zarr_gpu.engine.target import castable

_MAX_AXES, _THREADS = 64, 256


class _Converting(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("source", "target", "count", "rank")),
        ("shape", ctypes.c_uint64 * _MAX_AXES),
        *((name, ctypes.c_int64 * _MAX_AXES) for name in ("source_strides", "target_strides")),
    )


@cache
def kernel_for(source_code: int, target_code: int) -> Kernel:
    constants = {"FROM": source_code, "TO": target_code, "MAX_AXES": _MAX_AXES, "THREADS": _THREADS}
    return Program(["numbers.cu", "convert.cu"], constants).kernel("convert_items", _Converting)


def check_none_missing(values: Any, dtype: np.dtype[Any]) -> None:
    """NumPy would store a missing string as a word, such as "None" or "nan"."""
    if dtype.kind not in "SUT" or isinstance(values, str | bytes):
        return
    given = getattr(values, "dtype", None)
    if isinstance(given, np.dtype) and given.kind != "O" and isinstance(getattr(given, "na_object", ""), str):
        return
    for item in np.asarray(values, object).flat:
        if not isinstance(item, str | bytes) and (item is None or not _equals_itself(item)):
            raise ValueError(
                f"Zarr has no missing string, so {item!r} cannot be stored as text; put a text in its place"
            )


def _equals_itself(item: Any) -> bool:
    """NaN and NaT do not, and pandas' NA does not say."""
    return isinstance(same := item == item, bool | np.bool_) and bool(same)


def assign(out: Any, values: Any) -> None:
    """`out[...] = values`, wherever each of them is. They have one shape."""
    if is_device_array(values) and is_device_array(out) and gpu_of(values) is gpu_of(out):
        return _assign_on_device(out, values)
    values = gpu_of(values).download(values) if is_device_array(values) else values
    if values.dtype != out.dtype:
        check_none_missing(values, out.dtype)
    with np.errstate(all="ignore"):
        values = castable(values.real if out.dtype.kind in "iu" else values, out.dtype)
        if is_device_array(out):
            gpu_of(out).upload(values, out)
        else:
            copy_box(out, np.asarray(values))
    return None


def _assign_on_device(out: Any, values: Any) -> None:
    gpu = gpu_of(out)
    with gpu.activate():
        if values.dtype == out.dtype:
            out[...] = values
            return
        kernel = kernel_for(number_code(values.dtype), number_code(out.dtype))
        fields = {"source": address_of(values), "target": address_of(out), "count": out.size, "rank": out.ndim}
        fields |= {"shape": out.shape, "source_strides": values.strides, "target_strides": out.strides}
        kernel.launch(gpu, gpu.current_stream(), -(-out.size // _THREADS), _THREADS, 0, kernel.pack(fields))
