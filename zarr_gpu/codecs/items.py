"""What is inside one item of a data type, for the types of ml_dtypes as well as NumPy's."""

import importlib
from typing import Any

import numpy as np

from zarr_gpu.metadata.dtypes import is_small_type, kind_of


def component(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Half of a complex number, also of one that is held as a record; any other type itself."""
    if dtype.names == ("real", "imag") and dtype["real"] == dtype["imag"]:
        return dtype["real"]
    return np.dtype(float_info(dtype).dtype) if kind_of(dtype) == "c" else dtype


def is_integer(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "iu"


def is_float(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) == "f"


def integer_info(dtype: np.dtype[Any]) -> Any:
    return importlib.import_module("ml_dtypes").iinfo(dtype)


def float_info(dtype: np.dtype[Any]) -> Any:
    return importlib.import_module("ml_dtypes").finfo(dtype)


def used_bits(dtype: np.dtype[Any]) -> int:
    """How many of an item's bits carry its value."""
    if is_small_type(dtype) and dtype.itemsize == 1:
        return (integer_info(dtype) if is_integer(dtype) else float_info(dtype)).bits
    return 8 * dtype.itemsize


def leaves(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    """The types of all the fields of a record, at any depth; any other type itself."""
    if dtype.base.names is None:
        return [dtype.base]
    return [leaf for name in dtype.base.names for leaf in leaves(dtype.base[name])]


def plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same layout with unsigned integers for the types of ml_dtypes, whose bytes NumPy does not reliably swap."""
    if dtype.subdtype is not None:
        return np.dtype((plain(dtype.base), dtype.shape))
    if dtype.names is not None:
        assert dtype.fields is not None
        formats = [plain(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    if not is_small_type(dtype):
        return dtype
    part = np.dtype(f"u{component(dtype).itemsize}")
    return part if part.itemsize == dtype.itemsize else np.dtype([("real", part), ("imag", part)])
