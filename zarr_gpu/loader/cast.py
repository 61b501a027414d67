"""The type, scale and offset with which an array's values enter a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.engine.host_gather import ProjectionCopier
from zarr_gpu.engine.job import Target, check_cast, working_dtype
from zarr_gpu.loader.arguments import on_host
from zarr_gpu.metadata.dtypes import numpy_dtype
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape, Values


@dataclass(frozen=True, eq=False)
class Conversion:
    dtype: np.dtype[Any] | None = None
    scaling: Values | None = None  # the scale stacked on the offset; they vary along one axis at most

    def dtype_from(self, source: np.dtype[Any]) -> np.dtype[Any]:
        dtype = source if self.dtype is None else self.dtype
        if self.scaling is not None:
            if "c" in (source.kind, dtype.kind) or not all(np.can_cast(each, np.float64) for each in (source, dtype)):
                raise TypeError(f"only real numbers can be scaled, not {source} into {dtype}")
            if self.dtype is None and source.kind in "biu":
                dtype = np.dtype(np.float32)
        check_cast(source, dtype)
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    def check(self, sample_shape: Shape, name: str) -> None:
        own = () if self.scaling is None else self.scaling.shape[1:]
        pairs = zip(own[::-1], sample_shape[::-1], strict=False)
        if len(own) > len(sample_shape) or any(size not in (1, length) for size, length in pairs):
            raise ValueError(f"{name}: a scale or offset of shape {own} does not broadcast to the shape {sample_shape}")

    def target(self, values: Any, source: np.dtype[Any], shape: Shape, spans: Sequence[range] = ()) -> Target:
        """`values` has a plan's shape. Its first dimensions are those of `shape`, or these spans of them flattened."""
        if self.scaling is None:
            return Target(values)
        working, own = working_dtype(source, values.dtype), self.scaling.shape[1:]
        tables, dim = self.scaling.reshape(2, -1), 0
        if tables.shape[1] > 1:
            dim = len(shape) - len(own) + int(np.argmax(own))
        if tables.shape[1] > 1 and spans:
            number, span = next((number, span) for number, span in enumerate(spans) if dim in span)
            spread = tables.reshape(2, *(-1 if axis == dim else 1 for axis in span))
            tables, dim = np.broadcast_to(spread, (2, *shape[span.start : span.stop])).reshape(2, -1), number
        return Target(values, tables[0], tables[1], dim, working)

    def apply(self, values: Values) -> Values:
        """A converted copy of values in memory."""
        converted = np.empty(values.shape, self.dtype_from(values.dtype))
        if values.size:
            source = np.atleast_1d(values)
            plan = plan_selection(Selection.whole(source.shape), ChunkGrid.regular(source.shape))
            target = self.target(converted.reshape(plan.shape), values.dtype, source.shape)
            ProjectionCopier(plan, target.values, target).gather(0, source)
        return converted


UNCHANGED = Conversion()


class Cast:
    """An array whose values enter a batch as `(value * scale + offset).astype(dtype)`, in the pass that copies them.

    `scale` and `offset` broadcast against one sample, and vary along one axis at most: for channels first they
    have the shape `(channels, 1, 1)`. Scaled integers become float32 unless `dtype` says otherwise.
    """

    def __init__(self, array: Any, dtype: Any = None, *, scale: Any = None, offset: Any = None) -> None:
        if isinstance(array, Cast):
            raise TypeError("a Cast cannot be cast again")
        self.array = array
        self.conversion = Conversion(None if dtype is None else numpy_dtype(dtype), _scaling(scale, offset))

    def around(self, array: Any) -> "Cast":
        """The same conversion for another array."""
        other = Cast(array)
        other.conversion = self.conversion
        return other


def unwrap(array: Any) -> tuple[Any, Conversion]:
    return (array.array, array.conversion) if isinstance(array, Cast) else (array, UNCHANGED)


def _scaling(scale: Any, offset: Any) -> Values | None:
    if scale is None and offset is None:
        return None
    pair = on_host(1 if scale is None else scale), on_host(0 if offset is None else offset)
    scaling = np.array(np.broadcast_arrays(*pair), np.float64)
    if sum(size != 1 for size in scaling.shape[1:]) > 1 or not scaling.size:
        raise ValueError(f"scale and offset may vary along one axis, and together have the shape {scaling.shape[1:]}")
    return scaling
