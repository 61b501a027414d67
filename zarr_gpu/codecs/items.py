"""What is inside one item of a data type, for the types of ml_dtypes as well as NumPy's."""

import importlib
from typing import Any

import numpy as np


def is_extension(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def component(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Half of a complex number; any other type itself."""
    if dtype.kind == "c" or (is_extension(dtype) and "complex" in dtype.name):
        return np.dtype(float_info(dtype).dtype)
    return dtype


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" or (is_extension(dtype) and "int" in dtype.name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (is_extension(dtype) and "float" in dtype.name)


def integer_info(dtype: np.dtype[Any]) -> Any:
    return importlib.import_module("ml_dtypes").iinfo(dtype)


def float_info(dtype: np.dtype[Any]) -> Any:
    return importlib.import_module("ml_dtypes").finfo(dtype)


def used_bits(dtype: np.dtype[Any]) -> int:
    """How many of an item's bits carry its value."""
    if is_extension(dtype) and dtype.itemsize == 1:
        return (integer_info(dtype) if is_integer(dtype) else float_info(dtype)).bits
    return 8 * dtype.itemsize


def leaves(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    """The types of all the fields of a record, at any depth; any other type itself."""
    if dtype.base.names is None:
        return [dtype.base]
    return [leaf for name in dtype.base.names for leaf in leaves(dtype.base[name])]


def plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same layout with unsigned integers for extension types, whose bytes NumPy does not reliably swap."""
    if dtype.subdtype is not None:
        return np.dtype((plain(dtype.base), dtype.shape))
    if dtype.names is not None:
        assert dtype.fields is not None
        formats = [plain(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    if not is_extension(dtype):
        return dtype
    part = np.dtype(f"u{component(dtype).itemsize}")
    return part if part.itemsize == dtype.itemsize else np.dtype([("real", part), ("imag", part)])
