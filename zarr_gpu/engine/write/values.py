"""Brings what a user assigns to the shape of a plan, by NumPy's rules. Whatever NumPy refuses is refused here."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import as_array, gpu_of, is_device_array, on_device_of
from zarr_gpu.engine.job import field_dtype
from zarr_gpu.engine.target import castable
from zarr_gpu.engine.write.casts import check_none_missing
from zarr_gpu.metadata.dtypes import is_small_type
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape, Values


def assignable(values: Any, dtype: np.dtype[Any], selection: Selection) -> Any:
    """A NumPy or CuPy array whose cast to `dtype` cannot fail. Numeric casts are left to the copy into chunks."""
    if dtype.kind == "O" and selection.is_scalar:
        return _assigned(values, (), dtype, key=())
    if hasattr(values, "_stored"):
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
    """To `shape`, dropping further leading axes of length 1 as an assignment does."""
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
    """`result` is NumPy's cast of a scalar or a list. It refuses Python's floats out of range, but not all its own."""
    if (
        result.dtype.kind not in "iu"
        or type(given) is int
        or "float" not in (given := np.asarray(given).real).dtype.name
    ):
        return result
    is_near = np.abs(result - given.astype(np.float64)) <= 1  # a list's large integers stay exact
    return np.where(is_near, result, castable(given, result.dtype).astype(result.dtype))


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_small_type(dtype)


def _checked_numbers(values: Any, dtype: np.dtype[Any]) -> Any:
    """Casts a sample, so that NumPy's warnings, which the caller may have made errors, come before any change."""
    sample = np.zeros(1, values.dtype)
    if values.dtype.kind == "f" and dtype.kind in "iu" and values.size and not is_device_array(values):
        sample = np.array([distinct(values).min(), distinct(values).max()])
    sample.astype(dtype)
    return values.real if values.dtype.kind == "c" and dtype.kind not in "bc" else values
