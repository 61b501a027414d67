"""Casts between real types that round as asked and never overflow silently, as `cast_value` specifies."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.metadata.dtypes import is_small_type
from zarr_gpu.tables import Flags, Values


def _round_away(values: Values) -> Values:
    whole = np.trunc(values)
    return np.where(abs(values - whole) >= 0.5, whole + np.sign(values), whole)


ROUNDINGS: dict[str, Callable[[Values], Values]] = {
    "nearest-even": np.rint,
    "towards-zero": np.trunc,
    "towards-positive": np.ceil,
    "towards-negative": np.floor,
    "nearest-away": _round_away,
}


def widen(values: Values) -> Values:
    """The same values in one of NumPy's 64-bit types."""
    if values.dtype == np.uint64:
        return values
    return values.astype(np.int64 if items.is_integer(values.dtype) else np.float64, copy=False)


def cast(values: Values, dtype: np.dtype[Any], rounding: str, out_of_range: str | None) -> Values:
    """Raises ValueError for a value that no rule covers."""
    with np.errstate(all="ignore"):
        if items.is_integer(dtype):
            return _to_integer(widen(values), dtype, rounding, out_of_range)
        if items.is_integer(values.dtype) and values.itemsize == 8:
            return _to_float(values.astype(np.longdouble), dtype, rounding, out_of_range)
        if values.dtype.kind in "iuf" and not is_small_type(dtype) and np.can_cast(values.dtype, dtype):
            return values.astype(dtype)
        return _to_float(values.astype(np.float64), dtype, rounding, out_of_range)


def _to_integer(values: Values, dtype: np.dtype[Any], rounding: str, out_of_range: str | None) -> Values:
    limits = items.integer_info(dtype)
    low, high = int(limits.min), int(limits.max)
    if values.dtype.kind == "f":
        _refuse(values, ~np.isfinite(values), dtype)
        values = ROUNDINGS[rounding](values)
        below, above = values < float(low), values >= float(high + 1)
        magnitude = abs(np.fmod(values, 2.0**64) if (below | above).any() else values).astype(np.uint64)
        wrapped = np.where(values < 0, -magnitude, magnitude)
    else:
        below, above, wrapped = values < low, values > high, values
    result = (wrapped.astype(np.int8) if is_small_type(dtype) else wrapped).astype(dtype)
    if out_of_range == "clamp":
        result[below], result[above] = low, high
    elif out_of_range != "wrap":
        _refuse(values, below | above, dtype)
    return result


def _to_float(values: Values, dtype: np.dtype[Any], rounding: str, out_of_range: str | None) -> Values:
    limits = items.float_info(dtype)
    low, high = float(limits.min), float(limits.max)
    nan, infinity = np.array([np.nan, np.inf]).astype(dtype).astype(np.float64)
    if not np.isnan(nan):
        _refuse(values, np.isnan(values), dtype)
    if not np.isinf(infinity):
        _refuse(values, np.isinf(values), dtype)
    # Count in units of the target's last place, and round to a whole number of them.
    place = np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant
    rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -place)), place)
    below, above = np.isfinite(values) & (rounded < low), np.isfinite(values) & (rounded > high)
    if out_of_range != "clamp":
        _refuse(values, below | above, dtype)
    rounded[below], rounded[above] = (-np.inf, np.inf) if np.isinf(infinity) else (low, high)
    return rounded.astype(np.float64, copy=False).astype(dtype)


def _refuse(values: Values, refused: Flags, dtype: np.dtype[Any]) -> None:
    if refused.any():
        raise ValueError(f"{values[refused][0]} cannot be cast to {dtype}")
