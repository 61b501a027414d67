"""Converts between the fill values in metadata and 0-d arrays."""

import base64
import math
import re
from typing import Any

import numpy as np

from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata.dtypes import DType, is_small_type, kind_of, native
from zarr_gpu.metadata.fields import as_integer, invalid
from zarr_gpu.tables import Values

_NOT_A_TIME = -(1 << 63)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def parse_fill(value: Any, dtype: DType) -> Values:
    """Parse a fill value into native byte order. `dtype` has the byte order of one that is given as bytes."""
    kind = kind_of(dtype)
    if kind == "O":
        return boxed(b"" if _is_blank(value) else _bytes_of(value))
    if value is None or (kind in "SUTV" and _is_blank(value)):
        return np.zeros((), native(dtype))
    if dtype.names is not None:
        return _parse_record(value, dtype)
    if kind in "SV":
        return _parse_bytes(value, dtype)
    return _PARSERS[kind](value, native(dtype))


def boxed(item: object) -> Values:
    """Put an item in a 0-d object array, even if it is itself a sequence."""
    box = np.empty((), object)
    box[()] = item
    return box


def _is_blank(value: object) -> bool:
    """Tell whether a fill value stands for an empty item. zarr-python 2 gave every type the fill value 0."""
    return value is None or value == 0 or value == ""


def _bytes_of(value: object) -> bytes:
    if isinstance(value, list):
        return bytes(as_integer(byte, "each byte of fill_value", 0, 255) for byte in value)
    try:
        return base64.b64decode(value, validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise invalid("fill_value", "base64 text or a list of bytes", value) from None


def _parse_bytes(value: object, dtype: DType) -> Values:
    data = _bytes_of(value)
    if dtype.kind == "S":
        data = data.ljust(dtype.itemsize, b"\0")
    if len(data) != dtype.itemsize:
        raise invalid("fill_value", f"{dtype.itemsize} bytes long", value)
    return np.frombuffer(data, dtype).reshape(()).astype(native(dtype))


def _parse_record(value: object, dtype: DType) -> Values:
    names = dtype.names or ()
    if isinstance(value, str):
        try:
            return _parse_bytes(value, dtype)
        except MetadataError:
            if len(names) > 1:
                raise
    if len(names) == 1 and not isinstance(value, dict):  # tensorstore leaves out the name of an only field
        value = {names[0]: value}
    elif isinstance(value, list) and len(value) == len(names):
        value = dict(zip(names, value, strict=True))
    if not isinstance(value, dict) or set(value) != set(names):
        raise invalid("fill_value", f"an object with the fields {', '.join(names)}", value)
    fill = np.zeros((), native(dtype))
    for name in names:
        fill[name] = parse_fill(value[name], dtype[name].base)
    return fill


def _parse_text(value: object, dtype: DType) -> Values:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise invalid("fill_value", "a string of Unicode characters", value)
    if dtype.kind == "U" and 4 * len(value) > dtype.itemsize:
        raise invalid("fill_value", f"at most {dtype.itemsize // 4} characters long", value)
    return np.array(value, dtype)


def _parse_bool(value: object, dtype: DType) -> Values:
    if value not in (False, True):
        raise invalid("fill_value", "true or false", value)
    return np.array(value, dtype)


def _parse_integer(value: Any, dtype: DType) -> Values:
    is_quoted = isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value)  # by GDAL, where a double is too short
    if is_quoted or isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    count = 1 << (int(dtype.name[-1]) if is_small_type(dtype) else 8 * dtype.itemsize)
    least = -count // 2 if kind_of(dtype) == "i" else 0
    return np.array(as_integer(value, "fill_value", least, least + count - 1), dtype)


def _parse_time(value: object, dtype: DType) -> Values:
    return _parse_integer(_NOT_A_TIME if value == "NaT" else value, np.dtype(np.int64)).view(dtype)


def _parse_float(value: Any, dtype: DType) -> Values:
    if isinstance(value, str) and dtype.itemsize <= 8 and re.fullmatch(f"0x[0-9a-fA-F]{{{2 * dtype.itemsize}}}", value):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype)
    if isinstance(value, str) and value.endswith("==") and dtype.itemsize == 1:
        return _parse_bytes(value, dtype)  # tensorstore's float4 in v2
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        expected = f'a number, "NaN", "Infinity", "-Infinity" or "0x" and {2 * dtype.itemsize} digits'
        raise invalid("fill_value", expected, value) from None
    if dtype.itemsize >= 4 and not abs(number) > _LARGEST_FLOAT32:  # nearly all, and no cast of theirs can warn
        return np.array(number, dtype)
    with np.errstate(all="ignore"):
        fill = np.array(number).astype(dtype)
    if not math.isfinite(number) and str(float(fill)) != str(number):
        raise MetadataError(f"fill_value is {number}, which {dtype} cannot hold")
    return fill


def _part_type(dtype: DType) -> DType:
    return np.dtype("bfloat16" if dtype.name == "bcomplex32" else f"f{dtype.itemsize // 2}")


def _parse_complex(value: object, dtype: DType) -> Values:
    parts = value if isinstance(value, list) else [value, 0]
    if len(parts) != 2:
        raise invalid("fill_value", "a real and an imaginary part", value)
    return np.stack([_parse_float(part, _part_type(dtype)) for part in parts]).view(dtype).reshape(())


_PARSERS = {
    "b": _parse_bool,
    "i": _parse_integer,
    "u": _parse_integer,
    "f": _parse_float,
    "c": _parse_complex,
    "M": _parse_time,
    "m": _parse_time,
    "U": _parse_text,
    "T": _parse_text,
}


def write_fill(fill: Values, zarr_format: int) -> Any:
    """Return the JSON for a 0-d array. In v2 a record is written as its bytes, so give it in the stored byte order."""
    dtype, kind = fill.dtype, kind_of(fill.dtype)
    if dtype.names is not None and zarr_format == 3:
        return {name: write_fill(fill[name], 3) for name in dtype.names}
    if kind in "SV" or (zarr_format == 2 and dtype.name == "float4_e2m1fn"):
        return base64.b64encode(fill.tobytes()).decode()
    fill = fill.astype(native(dtype))
    if kind == "c":
        return [_write_float(np.array(part), zarr_format) for part in fill.reshape(1).view(_part_type(dtype))]
    if kind == "f":
        return _write_float(fill, zarr_format)
    item = fill.view(np.int64).item() if kind in "Mm" else fill.item()
    return base64.b64encode(item).decode() if isinstance(item, bytes) else item


def _write_float(fill: Values, zarr_format: int) -> float | str:
    with np.errstate(invalid="ignore"):
        number = float(fill)
    if math.isfinite(number):
        return number
    if math.isinf(number):
        return "Infinity" if number > 0 else "-Infinity"
    if zarr_format == 2 or fill.tobytes() == _parse_float("NaN", fill.dtype).tobytes():
        return "NaN"
    return f"0x{fill.view(f'u{fill.itemsize}').item():0{2 * fill.itemsize}x}"
