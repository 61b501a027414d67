"""Converts between NumPy's data types and their spellings in v2 and v3 metadata."""

import math
import re
import sys
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_ITEM_BYTES
from zarr_gpu.metadata.fields import (
    Document,
    as_extension,
    as_integer,
    as_list,
    as_shape,
    check_understood,
    invalid,
    unsupported,
)

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtypes.StringDType()
OBJECT: DType = np.dtype(object)

_CORE = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_CORE += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMED: dict[str, DType] = {name: np.dtype(name) for name in _CORE} | {
    "complex_float32": np.dtype("complex64"),
    "complex_float64": np.dtype("complex128"),
    "string": STRING,
    "bytes": OBJECT,
    "variable_length_bytes": OBJECT,
}
_SMALL_TYPE = re.compile(r"bfloat16|float[468]_e\dm\d\w*|u?int[24]")
_SMALL_COMPLEX = {"complex_float16": "complex32", "complex_bfloat16": "bcomplex32"}
# Each one's NumPy kind, and bytes per character.
_SIZED = {"fixed_length_utf32": ("U", 4), "null_terminated_bytes": ("S", 1), "raw_bytes": ("V", 1)}
_TIMES = {"numpy.datetime64": "M8", "numpy.timedelta64": "m8"}
_RECORDS = ("struct", "structured")
_SETTINGS = (
    dict.fromkeys(_SIZED, frozenset({"length_bytes"}))
    | dict.fromkeys(_TIMES, frozenset({"unit", "scale_factor"}))
    | dict.fromkeys(_RECORDS, frozenset({"fields"}))
)
_TIME_UNITS = ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "μs", "ns", "ps", "fs", "as", "generic")
_V2_TYPE = re.compile(r"[<>|=]?([biufcSUV][0-9]{1,10}|O8?|[Mm]8(\[([1-9][0-9]{0,9})?[a-zA-Zμ]{1,7}\])?)")


def is_small_type(dtype: DType) -> bool:
    """Tell whether ml_dtypes defines the type. NumPy's `kind` says nothing reliable about those."""
    return dtype.type.__module__ == "ml_dtypes"


def kind_of(dtype: DType) -> str:
    """Return NumPy's kind, also for the types of ml_dtypes."""
    if not is_small_type(dtype):
        return dtype.kind
    return "c" if "complex" in dtype.name else "f" if "float" in dtype.name else "u" if "uint" in dtype.name else "i"


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


def numpy_dtype(value: Any) -> DType:
    """Return the type that a user has given, perhaps by a name such as "bfloat16", or as a type of PyTorch's."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        return np.dtype(value)
    except TypeError:
        import ml_dtypes  # noqa: F401 (teaches NumPy its names)

        return np.dtype(value)


def _small_type(name: str) -> DType | None:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None


def _check_item_bytes(size: int, field: str) -> None:
    if not 0 < size <= MAX_ITEM_BYTES:
        raise MetadataError(f"{field} has items of {size} bytes; the limit is 1 to {MAX_ITEM_BYTES}")


def _record(fields: list[tuple[Any, DType, tuple[int, ...]]], field: str) -> DType:
    for name, dtype, shape in fields:
        if not isinstance(name, str):
            raise invalid(f"each name in {field}", "a string", name)
        if dtype.hasobject:
            raise UnsupportedError(f"{field}: the record field {name!r} has no fixed size")
        _check_item_bytes(dtype.itemsize * math.prod(shape), field)
    _check_item_bytes(sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in fields), field)
    try:
        return np.dtype(fields)
    except ValueError as error:
        raise MetadataError(f"{field}: {error}") from None


def parse_v2_dtype(value: object) -> DType:
    """Parse the `dtype` of a v2 array, keeping its byte order."""
    if isinstance(value, list):
        return _record([_v2_field(entry) for entry in value], "dtype")
    if not isinstance(value, str):
        raise invalid("dtype", "a string or a list of fields", value)
    if _SMALL_TYPE.fullmatch(value) and (small := _small_type(value)) is not None:
        return small if sys.byteorder == "little" else small.newbyteorder("<")
    if not _V2_TYPE.fullmatch(value):
        raise invalid("dtype", 'a type string such as "<f4"', value)
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, OverflowError):
        raise invalid("dtype", "a type that NumPy has", value) from None
    _check_item_bytes(dtype.itemsize, "dtype")
    return dtype


def _v2_field(entry: object) -> tuple[Any, DType, tuple[int, ...]]:
    if not isinstance(entry, list) or len(entry) not in (2, 3):
        raise invalid("each field in dtype", "[name, type] or [name, type, shape]", entry)
    return entry[0], parse_v2_dtype(entry[1]), as_shape(entry[2], "dtype") if len(entry) == 3 else ()


def parse_v3_dtype(value: object) -> DType:
    name, configuration = as_extension(value, "data_type")
    dtype = _v3_type(name, configuration)
    check_understood(configuration, _SETTINGS.get(name, frozenset()), "data_type.")
    return dtype


def _v3_type(name: str, configuration: Document) -> DType:
    if name in _NAMED:
        return _NAMED[name]
    if name in _SIZED:
        kind, unit = _SIZED[name]
        size = as_integer(configuration.get("length_bytes"), "data_type.length_bytes", unit, MAX_ITEM_BYTES)
        if size % unit:
            raise invalid("data_type.length_bytes", f"a multiple of {unit}", size)
        return np.dtype(f"{kind}{size // unit}")
    if name in _TIMES:
        return _time_type(_TIMES[name], configuration)
    if name in _RECORDS:
        fields = as_list(configuration.get("fields"), "data_type.fields")
        return _record([_v3_field(entry) for entry in fields], "data_type")
    if re.fullmatch(r"r[0-9]{1,18}", name) and int(name[1:]) % 8 == 0:
        _check_item_bytes(int(name[1:]) // 8, "data_type")
        return np.dtype(f"V{int(name[1:]) // 8}")
    if (small := _small_v3_type(name)) is None:
        raise unsupported("data_type", name)
    return small


def _small_v3_type(name: str) -> DType | None:
    """Return the small type of this name, if any. A complex one that ml_dtypes lacks is a record of its two parts."""
    if _SMALL_TYPE.fullmatch(name):
        return _small_type(name)
    if name in _SMALL_COMPLEX and (whole := _small_type(_SMALL_COMPLEX[name])) is not None:
        return whole
    if re.fullmatch(r"complex_b?float\w+", name):
        part = parse_v3_dtype(name.removeprefix("complex_"))
        return np.dtype([("real", part), ("imag", part)])
    return None


def _time_type(code: str, configuration: Document) -> DType:
    unit = configuration.get("unit")
    if unit not in _TIME_UNITS:
        raise invalid("data_type.unit", f"one of {', '.join(_TIME_UNITS)}", unit)
    scale = as_integer(configuration.get("scale_factor", 1), "data_type.scale_factor", 1, (1 << 31) - 1)
    return np.dtype(code if unit == "generic" else f"{code}[{scale}{unit}]")


def _v3_field(entry: object) -> tuple[Any, DType, tuple[int, ...]]:
    if isinstance(entry, dict):
        check_understood(entry, {"name", "data_type"}, "data_type.fields.")
        return entry.get("name"), parse_v3_dtype(entry.get("data_type")), ()
    if not isinstance(entry, list) or len(entry) != 2:
        raise invalid("each of data_type.fields", "an object with a name and a data_type", entry)
    return entry[0], parse_v3_dtype(entry[1]), ()


def write_v2_dtype(dtype: DType) -> Any:
    """Return the `dtype` of a v2 array. Records lose their padding, and small types take tensorstore's names."""
    if dtype.names is not None:
        fields = [(name, dtype[name]) for name in dtype.names]
        return [[name, write_v2_dtype(part.base), *([list(part.shape)] if part.shape else [])] for name, part in fields]
    if is_small_type(dtype):
        if not _SMALL_TYPE.fullmatch(dtype.name):
            raise UnsupportedError(f"Zarr v2 has no data type for {dtype}")
        return dtype.name
    return "|O" if dtype.hasobject else dtype.str


def write_v3_dtype(dtype: DType) -> Any:
    if dtype.names is not None:
        fields = [{"name": name, "data_type": write_v3_dtype(dtype[name])} for name in dtype.names]
        return {"name": "struct", "configuration": {"fields": fields}}
    if dtype.hasobject:
        return "string" if dtype.kind == "T" else "bytes"
    if dtype.name in _CORE or _SMALL_TYPE.fullmatch(dtype.name):
        return dtype.name
    for name, small in _SMALL_COMPLEX.items():
        if dtype.name == small:
            return name
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": {"unit": unit, "scale_factor": scale}}
    for name, (kind, _) in _SIZED.items():
        if kind_of(dtype) == kind and not dtype.shape:
            return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}
    raise UnsupportedError(f"Zarr v3 has no data type for {dtype}")
