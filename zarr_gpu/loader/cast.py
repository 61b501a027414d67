"""The type, scale and offset with which an array's values enter a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.arrays import address_of, gpu_of
from zarr_gpu.cuda.workspace import DeviceBatch
from zarr_gpu.engine.device_gather import prepare_gather
from zarr_gpu.engine.host_gather import ProjectionCopier
from zarr_gpu.engine.job import Target, check_cast, working_dtype
from zarr_gpu.limits import KiB
from zarr_gpu.loader.arguments import on_host
from zarr_gpu.loader.compat import is_xarray_variable, variable_contents
from zarr_gpu.metadata.dtypes import numpy_dtype
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.boxes import Runs, plan_runs
from zarr_gpu.plan.planner import ChunkPlan, plan_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape, Values
from zarr_gpu.views import parts_of

# More than the gather kernel's tables take, for each dimension of a projection and in all.
_TABLE_BYTES_PER_DIM, _TABLE_BYTES = 256, 64 * KiB


@dataclass(frozen=True, eq=False)
class Conversion:
    """The steps from a stored value to one in a batch: xarray's unpacking, then the scaling, then the cast."""

    dtype: np.dtype[Any] | None = None
    scaling: Values | None = None  # the scale stacked on the offset; they vary along one axis at most
    unpacking: Any = None  # the xarray integration's `Unpacking`

    def key(self) -> tuple[Any, ...]:
        """Return a value that is equal for conversions that do the same."""
        return (
            self.dtype,
            self.unpacking,
            None if self.scaling is None else (self.scaling.shape, self.scaling.tobytes()),
        )

    def dtype_from(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        source = stored if self.unpacking is None else self.unpacking.dtype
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
        """Return the target of a gather that scales and casts values of type `source`.

        `values` has a plan's shape. Its first dimensions are those of `shape`, or these spans of them flattened.
        """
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
        """Return a converted copy of values in memory."""
        converted = np.empty(values.shape, self.dtype_from(values.dtype))
        if values.size:
            source = np.atleast_1d(values)
            plan = plan_selection(Selection.whole(source.shape), ChunkGrid.regular(source.shape))
            target = self.target(converted.reshape(plan.shape), values.dtype, source.shape)
            ProjectionCopier(plan, target.values, target).gather(0, source)
        return converted

    def unpack_into(self, packed: Any, runs: Runs, values: Any) -> None:
        """Convert runs of the rows of `packed`, which this may overwrite, into `values` on the same device."""
        source = self.unpacking.apply(packed)
        plan = plan_runs(Selection.whole(source.shape), ChunkGrid.regular(source.shape), runs, values.shape)
        target = self.target(values.reshape(plan.shape), source.dtype, values.shape)
        if isinstance(source, np.ndarray):
            ProjectionCopier(plan, target.values, target).gather(0, source)
        else:
            _gather_on_device(source, plan, target)


def _gather_on_device(source: Any, plan: ChunkPlan, target: Target) -> None:
    """Gather from a C-ordered CuPy array, as if it were the plan's one chunk."""
    gpu, sizes = gpu_of(source), np.array([source.nbytes])
    scaling_bytes = 0 if target.scale is None else 2 * target.scale.nbytes
    table_bytes = _TABLE_BYTES + plan.count.size * _TABLE_BYTES_PER_DIM + scaling_bytes
    with budget.lease(gpu, table_bytes, table_bytes) as lease:
        work, chain = lease.work, _plain_chain(source.dtype, source.ndim)
        work.wait_for(gpu.record_event())
        gather = prepare_gather(work, plan, np.array([source.shape]), chain, np.zeros((), source.dtype), target)
        gather(DeviceBatch(1, work.upload(np.array([address_of(source)])), work.upload(sizes), work.zeros(4), sizes))
        work.wait()


@cache
def _plain_chain(dtype: np.dtype[Any], rank: int) -> CodecChain:
    """Return the codecs of a chunk that is stored as it lies in memory."""
    array = create_array(shape=(1,) * rank, dtype=dtype, shards=None, compressors=None, device="cpu")
    return parts_of(array)[0].layout.chain


UNCHANGED = Conversion()


class Cast:
    """An array whose values enter a batch as `(value * scale + offset).astype(dtype)`.

    It stands wherever a sampler takes an array. The conversion happens in the pass that copies the values.

    Parameters
    ----------
    array : Array, View, xarray variable, array in memory, or list of them
        The values. An xarray variable is unpacked and masked first.
    dtype : data-type, optional
        The type in the batch. By default it is the array's, and float32 for integers that are scaled.
    scale, offset : number or array_like, optional
        They broadcast against one sample, and vary along one axis at most. For images with their channels first they
        have the shape `(channels, 1, 1)`.

    Raises
    ------
    ValueError
        If `scale` and `offset` vary along more than one axis.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> pixels = zg.create_array(None, data=np.array([0, 51, 255], "uint8"))
    >>> rows = zg.Rows({"x": zg.Cast(pixels, "float16", scale=1 / 255)})
    >>> next(iter(zg.Loader(rows, 3, shuffle=False)))["x"]
    array([0. , 0.2, 1. ], dtype=float16)
    """

    def __init__(self, array: Any, dtype: Any = None, *, scale: Any = None, offset: Any = None) -> None:
        if isinstance(array, Cast):
            raise TypeError("a Cast cannot be cast again")
        self.array = array
        self.conversion = Conversion(None if dtype is None else numpy_dtype(dtype), _scaling(scale, offset))

    def around(self, array: Any) -> "Cast":
        """Return the same conversion of another array."""
        other = Cast(array)
        other.conversion = self.conversion
        return other


def unwrap(array: Any) -> tuple[Any, Conversion]:
    """Return the array within a `Cast` or an xarray variable, and the conversion that they stand for."""
    array, conversion = (array.array, array.conversion) if isinstance(array, Cast) else (array, UNCHANGED)
    if not is_xarray_variable(array):
        return array, conversion
    contents, unpacking = variable_contents(array)
    return contents, conversion if unpacking is None else replace(conversion, unpacking=unpacking)


def _scaling(scale: Any, offset: Any) -> Values | None:
    if scale is None and offset is None:
        return None
    pair = on_host(1 if scale is None else scale), on_host(0 if offset is None else offset)
    scaling = np.array(np.broadcast_arrays(*pair), np.float64)
    if sum(size != 1 for size in scaling.shape[1:]) > 1 or not scaling.size:
        raise ValueError(f"scale and offset may vary along one axis, and together have the shape {scaling.shape[1:]}")
    return scaling
