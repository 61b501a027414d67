"""The types that CuPy holds, numbered as in `kernels/numbers.cu`."""

import numpy as np
from numpy.typing import DTypeLike

NUMBER_TYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# By scalar class, since a dtype takes microseconds to spell its name.
_codes: dict[type, int | None] = {}


def number_code(dtype: DTypeLike) -> int | None:
    """The `CODE` of `Number<CODE>` for this type in either byte order, if it has one."""
    dtype = np.dtype(dtype)
    if dtype.type not in _codes:
        _codes[dtype.type] = NUMBER_TYPES.index(dtype.name) if dtype.name in NUMBER_TYPES else None
    return _codes[dtype.type]
