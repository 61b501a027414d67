"""Brings what a user assigns to the shape of a plan, by NumPy's rules. Whatever NumPy refuses is refused here.

NumPy and CuPy each leave a float outside an integer's range to the processor. Here it saturates, and NaN gives 0.
"""

import ctypes
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, as_array, gpu_of, is_device_array, on_device_of
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program, ceil_div, words
from zarr_gpu.engine.host_gather import copy_box
from zarr_gpu.engine.job import castable, field_dtype
from zarr_gpu.metadata.dtypes import is_small_type
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape, Values

_MAX_AXES, _THREADS = 64, 256


class _Converting(ctypes.Structure):
    _fields_ = (
        *words("source", "target", "count", "rank"),
        ("shape", ctypes.c_uint64 * _MAX_AXES),
        *((name, ctypes.c_int64 * _MAX_AXES) for name in ("source_strides", "target_strides")),
    )


@cache
def kernel_for(source_code: int, target_code: int) -> Kernel:
    constants = {"FROM": source_code, "TO": target_code, "MAX_AXES": _MAX_AXES, "THREADS": _THREADS}
    return Program(["numbers.cu", "convert.cu"], constants).kernel("convert_items", _Converting)


def check_none_missing(values: Any, dtype: np.dtype[Any]) -> None:
    """Raise for a missing string. NumPy would store it as a word, such as "None" or "nan"."""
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
    """Do `out[...] = values`, wherever each of them is. They have one shape."""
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
        kernel.launch(gpu, gpu.current_stream(), ceil_div(out.size, _THREADS), _THREADS, 0, kernel.pack(fields))


def assignable(values: Any, dtype: np.dtype[Any], selection: Selection) -> Any:
    """A NumPy or CuPy array whose cast to `dtype` cannot fail. Numeric casts are left to the copy into chunks."""
    if dtype.kind == "O" and selection.is_scalar:
        return _assigned(values, (), dtype, key=())
    if hasattr(values, "_context"):
        values = values.read()  # whole, as it may be a part of the array that is about to change
    check_none_missing(values, dtype)
    if isinstance(values, np.generic):
        return _with_floats_saturated(_assigned(values, (), dtype), values)
    if not isinstance(values, np.ndarray) and (is_device_array(values) or hasattr(values, "__dlpack__")):
        values = as_array(values)
    elif hasattr(values, "__array__"):
        values = np.asarray(values)
    elif dtype.kind == "O" and not isinstance(values, str | bytes):
        return _assigned(values, selection.shape, dtype)  # the target's rank decides which sequences are items
    else:
        return _with_floats_saturated(np.array(values, dtype), values)
    if values.dtype == dtype:
        return values
    if _is_numeric(values.dtype) and _is_numeric(dtype):
        return _checked_numbers(values, dtype)
    return np.broadcast_to(_distinct_on_host(values).astype(dtype), values.shape)


def field_values(values: Any, dtype: np.dtype[Any], field: str | list[str], selection: Selection) -> dict[str, Values]:
    """Each field's values on the host, with the selection's shape and then the field's own."""
    values = whole_on_host(assignable(values, field_dtype(dtype, field).base, selection))
    columns = {field: values} if isinstance(field, str) else {name: values[name] for name in field}
    return {name: broadcast(column, selection.shape + dtype[name].shape) for name, column in columns.items()}


def broadcast(values: Any, shape: Shape) -> Any:
    """Broadcast to `shape`, dropping further leading axes of length 1 as an assignment does."""
    if isinstance(values, np.ndarray) and values.shape == shape:
        return values
    given, surplus = values.shape, max(values.ndim - len(shape), 0)
    pairs = zip(given[::-1], (*[1] * surplus, *shape)[::-1], strict=False)
    if any(length not in (1, wanted) for length, wanted in pairs):
        raise ValueError(f"could not broadcast input array from shape {given} into shape {shape}")
    gpu = gpu_of(values) if is_device_array(values) else None
    with nullcontext() if gpu is None else gpu.activate():
        xp = np if gpu is None else gpu.xp
        return xp.broadcast_to(values.reshape(given[surplus:]), shape)


def reshaped(values: Any, shape: Shape) -> Any:
    with on_device_of(values):
        return values.reshape(shape)


def distinct(values: Any) -> Any:
    """The view that has one item along each broadcast axis."""
    return values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]


def whole_on_host(values: Any) -> Values:
    return np.broadcast_to(_distinct_on_host(values), values.shape)


def _distinct_on_host(values: Any) -> Values:
    return gpu_of(values).download(distinct(values)) if is_device_array(values) else distinct(values)


def _assigned(values: Any, shape: Shape, dtype: np.dtype[Any], key: Any = ...) -> Values:
    result = np.empty(shape, dtype)
    result[key] = values
    return result


def _with_floats_saturated(result: Values, given: Any) -> Values:
    """Saturate the floats in `result`, which is NumPy's cast of a scalar or a list.

    NumPy refuses Python's floats out of range, but not all its own.
    """
    if result.dtype.kind not in "iu" or type(given) is int:
        return result
    if "float" not in (given := np.asarray(given).real).dtype.name:
        return result
    is_near = np.abs(result - given.astype(np.float64)) <= 1  # a list's large integers stay exact
    return np.where(is_near, result, castable(given, result.dtype).astype(result.dtype))


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_small_type(dtype)


def _checked_numbers(values: Any, dtype: np.dtype[Any]) -> Any:
    """Cast a sample, so that NumPy's warnings, which the caller may have made errors, come before any change."""
    sample = np.zeros(1, values.dtype)
    if values.dtype.kind == "f" and dtype.kind in "iu" and values.size and not is_device_array(values):
        sample = np.array([distinct(values).min(), distinct(values).max()])
    sample.astype(dtype)
    return values.real if values.dtype.kind == "c" and dtype.kind not in "bc" else values
