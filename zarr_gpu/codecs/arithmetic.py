"""The v3 extensions `scale_offset` and `cast_value`.

Both use `cast`, which converts between real types, rounds as asked, and never overflows silently.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import ElementCodec, Form, Source
from zarr_gpu.codecs.device_decoding import FLOAT_SCALE_OFFSET, INTEGER_SCALE_OFFSET, ElementDecoder, StageDecoder
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata.dtypes import is_small_type, parse_v3_dtype
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.fill import parse_fill
from zarr_gpu.tables import Bytes, Flags, Values

ROUNDINGS: dict[str, Callable[[Values], Values]] = {
    "nearest-even": np.rint,
    "towards-zero": np.trunc,
    "towards-positive": np.ceil,
    "towards-negative": np.floor,
    "nearest-away": lambda values: _round_away(values),
}


class Arithmetic(ElementCodec):
    """A codec that computes each item, and the fill value too."""

    is_itemwise = True

    @property
    def may_refuse_values(self) -> bool:
        return True

    def encoded_fill(self, fill: Values) -> Values:
        try:
            return self.encode(fill).reshape(())
        except ValueError as error:
            raise MetadataError(f"cannot encode the fill value: {error}") from error


class ScaleOffset(Arithmetic):
    """(value - offset) * scale, in the array's own type."""

    def configure(self, settings: Settings, source: Source) -> None:
        _check_real(self.dtype)
        self._offset, self._scale = (
            settings.keep(key, widen(_scalar(settings.get(key, default), self.dtype, key)).item())
            for key, default in (("offset", 0), ("scale", 1))
        )
        if not self._scale or not np.isfinite([float(self._scale), float(self._offset)]).all():
            raise MetadataError("scale and offset must be finite, and scale must not be 0")

    def encode(self, values: Values) -> Values:
        values = values.ravel()
        if items.is_integer(self.dtype):
            wide = widen(values)
            ends = [int(end) - self._offset for end in (wide.min(), wide.max())]
            self._check_range(*ends, *(end * self._scale for end in ends))
            return ((wide - self._offset) * self._scale).astype(self.dtype)
        if self.dtype.itemsize == 1:  # some of these floats saturate, which would hide an overflow
            shifted = cast(widen(values) - self._offset, self.dtype, "nearest-even", None)
            return cast(widen(shifted) * self._scale, self.dtype, "nearest-even", None)
        with np.errstate(all="ignore"):
            return self._finite(values, (values - self.dtype.type(self._offset)) * self.dtype.type(self._scale))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        values = values.ravel()
        with np.errstate(all="ignore"):
            if not items.is_integer(self.dtype):
                return self._finite(values, values / self.dtype.type(self._scale) + self.dtype.type(self._offset))
            wide = widen(values)
            if (wide % self._scale).any():
                raise ValueError(f"a value is no multiple of the scale {self._scale}")
            self._check_range(*(int(end) // self._scale + self._offset for end in (wide.min(), wide.max())))
            return (wide // self._scale + self._offset).astype(self.dtype)

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        if not ElementDecoder.takes(self.dtype):
            return None
        kernel = FLOAT_SCALE_OFFSET if self.dtype.kind == "f" else INTEGER_SCALE_OFFSET
        return ElementDecoder(kernel, self.dtype, self.dtype, self.dtype, self._scale, self._offset)

    def _check_range(self, *results: int) -> None:
        limits = items.integer_info(self.dtype)
        for result in results:
            if not limits.min <= result <= limits.max:
                raise ValueError(f"scale_offset gives {result}, which {self.dtype} cannot hold")

    def _finite(self, values: Values, results: Values) -> Values:
        finite = np.isfinite(results)
        if not finite.all() and (np.isfinite(values) & ~finite).any():
            raise ValueError(f"scale_offset gives a value that {self.dtype} cannot hold")
        return results


class CastValue(Arithmetic):
    """Converts each value to another type, except those that `scalar_map` lists."""

    def configure(self, settings: Settings, source: Source) -> None:
        self.encoded_dtype = parse_v3_dtype(settings.get("data_type"))
        _check_real(self.dtype)
        _check_real(self.encoded_dtype)
        self._rounding = settings.choice("rounding", tuple(ROUNDINGS), "nearest-even")
        rules = ("clamp", "wrap") if items.is_integer(self.encoded_dtype) else ("clamp",)
        self._out_of_range = settings.choice("out_of_range", rules, None)
        maps = settings.get("scalar_map", {})
        if not isinstance(maps, dict) or maps.keys() - {"encode", "decode"}:
            raise settings.invalid("scalar_map", "an object with encode and decode")
        self._encode_map = _scalar_map(maps.get("encode", []), self.dtype, self.encoded_dtype)
        self._decode_map = _scalar_map(maps.get("decode", []), self.encoded_dtype, self.dtype)
        self._fill = source.fill

    def check_writable(self, form: Form) -> None:
        try:
            back = self.decode(self.encode(self._fill), form, None)[0]
        except ValueError as error:
            raise MetadataError(f"cannot decode the fill value: {error}") from error
        if not np.array_equal(widen(back), widen(self._fill), equal_nan=True):
            raise MetadataError(f"the fill value {self._fill} would read back as {back}")

    def encode(self, values: Values) -> Values:
        return self._cast(values.ravel(), self._encode_map)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return self._cast(values.ravel(), self._decode_map)

    def _cast(self, values: Values, scalar_map: tuple[Values, Values]) -> Values:
        keys, results = scalar_map
        if not len(keys):
            return cast(values, results.dtype, self._rounding, self._out_of_range)
        wide = widen(values)
        nearest = keys.searchsorted(wide).clip(max=len(keys) - 1)
        unmapped = (keys[nearest] != wide) & ~(np.isnan(keys[nearest]) & np.isnan(wide))
        mapped = results[nearest]
        mapped[unmapped] = cast(values[unmapped], results.dtype, self._rounding, self._out_of_range)
        return mapped


def _scalar_map(pairs: Any, source: np.dtype[Any], target: np.dtype[Any]) -> tuple[Values, Values]:
    """Sorted keys, and what each maps to. Of equal keys the first counts."""
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise MetadataError("scalar_map must hold lists of pairs")
    keys = widen(np.array([_scalar(key, source, "scalar_map") for key, _ in pairs], source))
    results = np.array([_scalar(result, target, "scalar_map") for _, result in pairs], target)
    order = keys.argsort(kind="stable")
    return keys[order], results[order]


def _scalar(value: Any, dtype: np.dtype[Any], key: str) -> Values:
    """Parse a scalar of the configuration, which is written like a fill value."""
    with naming(key):
        return parse_fill(value, dtype)


def _check_real(dtype: np.dtype[Any]) -> None:
    if not (items.is_integer(dtype) or items.is_float(dtype)):
        raise MetadataError(f"takes integers and floats, not {dtype}")


def widen(values: Values) -> Values:
    """The same values in one of NumPy's 64-bit types."""
    if values.dtype == np.uint64:
        return values
    return values.astype(np.int64 if items.is_integer(values.dtype) else np.float64, copy=False)


def cast(values: Values, dtype: np.dtype[Any], rounding: str, out_of_range: str | None) -> Values:
    """Convert values, and raise `ValueError` for a value that no rule covers."""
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
        _check_none(values, ~np.isfinite(values), dtype)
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
        _check_none(values, below | above, dtype)
    return result


def _to_float(values: Values, dtype: np.dtype[Any], rounding: str, out_of_range: str | None) -> Values:
    limits = items.float_info(dtype)
    low, high = float(limits.min), float(limits.max)
    nan, infinity = np.array([np.nan, np.inf]).astype(dtype).astype(np.float64)
    if not np.isnan(nan):
        _check_none(values, np.isnan(values), dtype)
    if not np.isinf(infinity):
        _check_none(values, np.isinf(values), dtype)
    # Count in units of the target's last place, and round to a whole number of them.
    place = np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant
    rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -place)), place)
    below, above = np.isfinite(values) & (rounded < low), np.isfinite(values) & (rounded > high)
    if out_of_range != "clamp":
        _check_none(values, below | above, dtype)
    rounded[below], rounded[above] = (-np.inf, np.inf) if np.isinf(infinity) else (low, high)
    return rounded.astype(np.float64, copy=False).astype(dtype)


def _check_none(values: Values, uncastable: Flags, dtype: np.dtype[Any]) -> None:
    if uncastable.any():
        raise ValueError(f"{values[uncastable][0]} cannot be cast to {dtype}")


def _round_away(values: Values) -> Values:
    whole = np.trunc(values)
    return np.where(abs(values - whole) >= 0.5, whole + np.sign(values), whole)
