"""Where a read's values go, and how they are converted on the way. The gather kernel does the same."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.tables import Values


@dataclass(frozen=True, eq=False)
class Target:
    """With a scale, each value becomes `value * scale + offset`, in `working_dtype` and before the cast."""

    values: Any  # NumPy or CuPy, of the plan's shape
    scale: Values | None = None  # float64, like `offset`; one item, or one for each position along `channel_dim`
    offset: Values | None = None
    channel_dim: int = 0
    working_dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (dtypes are immutable)


def working_dtype(source: np.dtype[Any], target: np.dtype[Any]) -> np.dtype[Any]:
    """float32, unless either type holds more than it does."""
    wide = any(dtype.itemsize > (4 if dtype.kind == "f" else 2) for dtype in (source, target))
    return np.dtype(np.float64 if wide else np.float32)


def check_cast(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    if source == target:
        return
    loses_imaginary_part = source.kind == "c" and target.kind not in "cbO"
    if loses_imaginary_part or not target.itemsize or not np.can_cast(source, target, "unsafe"):
        raise TypeError(f"{source} cannot be read as {target}")


def castable(values: Values, dtype: np.dtype[Any]) -> Values:
    """Values whose assignment to `dtype` is the same everywhere.

    NumPy leaves a float outside an integer's range to the processor. Here it saturates, and NaN gives 0.
    """
    if dtype.kind not in "iu" or "float" not in values.dtype.name:  # those of ml_dtypes have other kinds than "f"
        return values
    limits, wide = np.iinfo(dtype), values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    end = float(limits.max + 1)  # a power of two, so exact where the maximum is not
    if wide.min(initial=0) >= limits.min and wide.max(initial=0) < end:
        return wide
    beyond = wide >= end
    within = np.where(beyond | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(beyond, dtype.type(limits.max), within)
