"""The data type and fill value that a user asks for."""

import math
import numbers
from enum import Enum
from typing import Any

import numpy as np

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.metadata.dtypes import OBJECT, STRING, DType, kind_of, native, numpy_dtype, parse_v3_dtype
from zarr_gpu.metadata.fields import invalid
from zarr_gpu.metadata.fill import boxed, parse_fill, write_fill
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.tables import Values


class Default(Enum):
    """For keywords where None means something else."""

    DEFAULT = "default"

    def __repr__(self) -> str:
        return "DEFAULT"


DEFAULT = Default.DEFAULT


def as_dtype(dtype: Any) -> DType:
    """Takes NumPy's spellings, Zarr v3's, and the type objects of zarr-python and PyTorch."""
    if hasattr(dtype, "to_native_dtype"):
        dtype = dtype.to_native_dtype()
    if isinstance(dtype, str) or (isinstance(dtype, dict) and "name" in dtype):
        try:
            return parse_v3_dtype(dtype)
        except UnsupportedError:
            if isinstance(dtype, dict):
                raise
    result = numpy_dtype(dtype)
    if result.shape:
        raise UnsupportedError(f"the data type {result} has a shape of its own; add that to the array's shape")
    if result.kind == "T" or (result.kind == "U" and not result.itemsize):
        return STRING
    return OBJECT if result.kind == "S" and not result.itemsize else result


def fill_document(value: Any, dtype: DType, zarr_format: int, holds_bytes: bool) -> Any:
    """The `fill_value` of the document. `holds_bytes` tells byte strings from other objects."""
    if value is None and zarr_format == 2:
        return None
    if dtype == OBJECT and not holds_bytes:
        return None if value is DEFAULT else to_json(value, "fill_value")
    if value is None or value is DEFAULT:
        value = "NaT" if dtype.kind in "Mm" else None
    try:
        fill = _as_fill(value, native(dtype))
    except MetadataError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise MetadataError(f"fill_value {value!r} is no value of {dtype}: {error}") from None
    return write_fill(fill.astype(dtype) if zarr_format == 2 else fill, zarr_format)


def _as_fill(value: Any, dtype: DType) -> Values:
    """Refuses what the type would change by more than rounding."""
    kind = kind_of(dtype)
    if getattr(value, "shape", None) == ():
        if isinstance(value, np.generic | np.ndarray) and (value.dtype == dtype or kind in "Mm") and kind != "O":
            return np.asarray(value).astype(dtype)
        value = value.item()
    if isinstance(value, bytes) or (isinstance(value, str) and kind in "SO"):
        data = value if isinstance(value, bytes) else value.encode()
        if kind not in "SVO":
            raise invalid("fill_value", f"a value of {dtype}", value)
        return boxed(data) if kind == "O" else parse_fill(list(data), dtype)
    if kind in "Mm" and not isinstance(value, numbers.Real):
        return np.array(value, dtype).reshape(())
    if dtype.names and isinstance(value, tuple):
        return np.array(value, dtype)
    if isinstance(value, complex):
        value = [value.real, value.imag]
    fill = parse_fill(value, dtype)
    if kind == "f" and isinstance(value, numbers.Real) and math.isfinite(value) and not math.isfinite(fill):
        raise invalid("fill_value", f"within the range of {dtype}", value)
    return fill
