"""Turns arrays into dask arrays and back, in blocks of whole shards that stay on the GPU."""

import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, Unpack

import numpy as np

from zarr_gpu.api.creating import WRITABLE, NewArrayKeywords, place_in
from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling, shape_of
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.results import gpu_for
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.assignment import Update
from zarr_gpu.hierarchy.building import Build, create_node
from zarr_gpu.hierarchy.new_array import plan_array
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.overlap import layer_readers
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import WHOLE_MARK, check_finished, remove_marks, with_attributes
from zarr_gpu.imaging.targets import opened_for_job
from zarr_gpu.metadata.grid import ChunkGrid, GridAxis, RegularAxis, VaryingAxis
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.plan.selection import Line, Selection
from zarr_gpu.tables import Shape
from zarr_gpu.views import Indexable

Chunks: TypeAlias = tuple[Shape, ...]  # along each axis, the length of every block


class FromDaskKeywords(NewArrayKeywords, total=False):
    """The keywords of `create_array` that `from_dask` takes for a new array."""

    shape: int | Iterable[int] | None
    dtype: Any
    fill_value: Any


def _dask() -> Any:
    try:
        import dask.array
    except ImportError as error:
        raise UnsupportedError(f"this needs dask; install the dask extra: {error}") from error
    return dask


def to_dask(source: Indexable, chunks: Any = "auto") -> Any:
    """Return an array or a view as a dask array, whose blocks are CuPy arrays if it is read to a GPU.

    Parameters
    ----------
    source : Array or View
        What the blocks are read from. A slice taken directly of the result reads only the chunks that it touches.
    chunks : optional
        The blocks, in any form that dask takes. By default they are whole shards, up to dask's `array.chunk-size`.

    Returns
    -------
    dask.array.Array
        It reads nothing until it is computed.

    Raises
    ------
    UnfinishedError
        If a job that writes `source` is running or was interrupted.
    UnsupportedError
        If dask is not installed.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> a = zg.create_array("a.zarr", data=[[1, 2], [3, 4]], chunks=1)
    >>> int(zg.to_dask(a, chunks=1).sum().compute())
    10
    """
    if not isinstance(source, Indexable):
        raise TypeError(f"to_dask takes an array or a view of zarr_gpu, not {type(source).__name__}")
    check_finished([source])
    name = f"zarr_gpu_read-{uuid.uuid4().hex}"  # not from its place: what is stored there may have changed
    return blocks_to_dask(partial(_read_array, source), _block_chunks(source, chunks), _meta_for(source), name, source)


def _read_array(source: Indexable, key: tuple[Any, ...]) -> Any:
    """Read an array and never an item, of which dask would make an array of another type."""
    return source[(*key, ...)]


def blocks_to_dask(read: Callable[[Any], Any], chunks: Chunks, meta: Any, name: str, source: Any = None) -> Any:
    """Return a dask array whose graph is not spelt out until it is computed. A slice of a block is read by itself."""
    reader = layer_readers[name] = _Sliced(read, tuple(map(sum, chunks)), meta.dtype, source)
    return _dask().array.from_array(reader, chunks, name, meta=meta, inline_array=True)


class _Sliced:
    """What dask slices to read a block."""

    def __init__(self, read: Callable[[Any], Any], shape: Shape, dtype: np.dtype[Any], source: Any) -> None:
        self._read, self.shape, self.dtype, self.ndim, self.source = read, shape, dtype, len(shape), source

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)


def _meta_for(source: Indexable) -> Any:
    """Return an empty array of the kind that a read gives."""
    gpu = gpu_for(source._context, source.dtype)
    return (np if gpu is None else gpu).empty((0,) * source.ndim, source.dtype)


def _block_chunks(source: Indexable, chunks: Any = "auto") -> Chunks:
    dask, grid = _dask(), _grid_of(source)
    if not (isinstance(chunks, str) and chunks == "auto"):
        sized = source.dtype if not source.dtype.hasobject else np.dtype(np.complex128)  # dask refuses unsized items
        return dask.array.core.normalize_chunks(chunks, source.shape, dtype=sized, previous_chunks=grid.largest_shape)
    return _whole_objects(source.shape, grid, source.dtype.itemsize)


def _whole_objects(shape: Shape, grid: ChunkGrid, item_bytes: int) -> Chunks:
    dask, ones = _dask(), (1,) * len(shape)
    items = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // max(item_bytes, 1)
    tiling = choose_tiling(shape, grid, ones, (0,) * len(shape), items, items)
    return tuple(
        tuple(np.diff(axis.start_of(np.arange(count) * step), append=size).tolist()) or (0,)
        for axis, count, step, size in zip(grid.axes, tiling.counts, tiling.steps, shape, strict=True)
    )


def _grid_of(source: Indexable) -> ChunkGrid:
    """Return how the stored objects cut an array or a view."""
    grid, selection = source._context.metadata.grid, source._selection or Selection.whole(source.shape)
    axes: list[GridAxis] = [RegularAxis(1)] * source.ndim
    for line, axis in zip(selection.maps, grid.axes, strict=True):
        if isinstance(line, Line) and line.dim is not None and line.step and source.shape[line.dim]:
            axes[line.dim] = _along(line, source.shape[line.dim], axis)
    return ChunkGrid(tuple(axes))


def _along(line: Line, size: int, axis: GridAxis) -> GridAxis:
    if line.step != 1:
        return RegularAxis(max(1, axis.longest // abs(line.step)))
    if line.start == 0:
        return axis
    first, last = axis.chunk_at(np.array([line.start, line.start + size - 1]))
    lengths = np.diff(axis.start_of(np.arange(first + 1, last + 2)), prepend=line.start)
    return VaryingAxis(tuple((length, 1) for length in lengths.tolist()))


def from_dask(
    values: Any,
    target: Any,
    *,
    region: Box | None = None,
    compute: bool = True,
    client: Any = None,
    **creation: Unpack[FromDaskKeywords],
) -> Any:
    """Write a dask array of NumPy or CuPy blocks, which are cut anew where needed so that no shard has two writers.

    The blocks are gathered out of sight, and take their place at the end. So `values` may read its own target.

    Parameters
    ----------
    values : dask.array.Array
        The numbers to store, as they are. For a variable of an xarray dataset use `to_zarr`, which applies its packing.
    target : Array, path, URL, mapping or store
        An open array, or a store in which one is created.
    region : tuple of slice, optional
        The part of an open array to write.
    compute : bool
        If False, return a dask object that writes when it is computed. A target that replaces nothing is created at
        once, and is unfinished until then.
    client : distributed.Client, optional
        The cluster to compute on, in place of dask's current scheduler.
    **creation
        For a new array, as for `create_array`.

    Returns
    -------
    Array or dask.delayed.Delayed
        The array, or with `compute=False` the dask object.

    Raises
    ------
    ValueError
        If the shape of `values` is unknown or is not the region's, or they are floats for a packed array of integers.
    NodeExistsError
        If a node is where the array would be created, and `overwrite` is not given.
    UnfinishedError
        If `values` reads an array that is unfinished.

    Examples
    --------
    >>> import dask.array
    >>> import zarr_gpu as zg
    >>> a = zg.from_dask(dask.array.arange(6, chunks=4), "a.zarr", chunks=3)
    >>> a[...].tolist()
    [0, 1, 2, 3, 4, 5]
    """
    dask = _dask()
    if not isinstance(values, dask.array.Array):
        raise TypeError(f"from_dask takes a dask array, not {type(values).__name__}")
    if np.isnan(values.shape).any():
        raise ValueError("the shape of this dask array is unknown; call its compute_chunk_sizes() first")
    check_finished([values])
    stage: Build | Update
    if isinstance(target, Array):
        context = opened_for_job(target, creation, durable=False)
        box, array = _checked_region(region, target, values.shape), target
        _check_is_not_packed(target, values.dtype)
        stage = Update(context, box)
    elif region is not None:
        raise TypeError("region is for a target that is an open array")
    else:
        place, node, context = _planned(target, {"shape": values.shape, "dtype": values.dtype, **creation})
        box = _checked_region(None, array := Array(context), values.shape)
        stage = Build(place, {"": node}, bool(creation.get("overwrite")), context.options.durable)
        if not (compute or stage.check()):
            create_node(place, with_attributes(node, node.attributes | {WHOLE_MARK: True}), False, array.config.durable)
            unmark = partial(remove_marks, place, node.zarr_format, [WHOLE_MARK], array.config.durable)
            return delayed_call(unmark, [store_blocks(values, array, box)])
    if not compute:
        stage.choose_stage()
        writing = store_blocks(values, Array(stage.target(context)), box, delayed_call(stage.begin))
        return delayed_call(stage.publish, [writing])
    scheduler = {} if client is None else {"scheduler": client}
    stage.run(lambda: dask.compute(store_blocks(values, Array(stage.target(context)), box), **scheduler))
    return array


def _planned(store: Any, keywords: dict[str, Any]) -> tuple[Place, NodeMetadata, ArrayContext]:
    """Plan a new array from the keywords of `create_array`."""
    name, path = keywords.pop("name", None), keywords.pop("path", None)
    if name is not None and path is not None:
        raise ValueError("give either name or path, not both")
    place = place_in(store, path if name is None else name, True, keywords.pop("storage_options", None))
    keywords.pop("overwrite", None)
    options = take_options(keywords, WRITABLE)
    return place, *plan_array(place, options, **keywords)


def _check_is_not_packed(array: Array, dtype: np.dtype[Any]) -> None:
    """Floats for such an array are surely decoded values, and would be decoded again by whoever reads them."""
    packing = array.metadata.attributes.keys() & {"scale_factor", "add_offset"}
    if packing and dtype.kind == "f" and array.dtype.kind in "iu":
        raise ValueError(
            f"{array._place.name} is packed as {array.dtype} with a {min(packing)}, and the values are {dtype}; "
            "to_zarr(region=) packs them"
        )


def store_blocks(values: Any, array: Array, region: Box, after: Any = None) -> Any:
    """Return a dask object that writes straight to the array, once the dask object `after` has been computed."""
    dask, part = _dask(), array.lazy[(*region, ...)]
    grid = _grid_of(part)
    if values.size and not all(map(_ends_on_objects, values.chunks, grid.axes)):
        values = values.rechunk(_whole_objects(values.shape, grid, values.dtype.itemsize))
    writer = _Writer(part, array.store.name)
    target = writer if after is None else dask.delayed(_Step(tuple, writer), pure=False)(after)
    return dask.array.store(values, target, lock=False, compute=False)


def delayed_call(action: Callable[[], object], after: Sequence[Any] = ()) -> Any:
    """Return a dask object that calls `action` once the dask objects in `after` have been computed."""
    dask, waits = _dask(), list[Any]()
    for each in after:
        is_array = isinstance(each, dask.array.Array)
        # Optimised one by one, they would each get a copy of the tasks that they share.
        waits += each.to_delayed(optimize_graph=len(after) == 1).ravel().tolist() if is_array else [each]
    return dask.delayed(_Step(action), pure=False)(*waits)


class _Step:
    """A task that dask does not look into. Its arguments only make it wait."""

    def __init__(self, action: Callable[[], object], result: Any = None) -> None:
        self._action, self._result = action, result

    def __call__(self, *_: Any) -> Any:
        self._action()
        return self._result


def _checked_region(region: Box | None, array: Array, shape: Shape) -> Box:
    given = () if region is None else region if isinstance(region, tuple) else (region,)
    if len(given) > array.ndim or not all(isinstance(part, slice) and part.step in (None, 1) for part in given):
        raise ValueError(f"region must be up to {array.ndim} slices without steps, not {region!r}")
    parts = (*given, *[slice(None)] * (array.ndim - len(given)))
    box = tuple(slice(*part.indices(size)[:2]) for part, size in zip(parts, array.shape, strict=True))
    if shape_of(box) != shape:
        raise ValueError(f"{array._place.name}: the values have shape {shape}, and the region has {shape_of(box)}")
    return box


def _ends_on_objects(lengths: Shape, axis: GridAxis) -> bool:
    cuts = np.cumsum(lengths[:-1], dtype=np.int64)
    return bool((axis.start_of(axis.chunk_at(cuts)) == cuts).all())


@dataclass(frozen=True)
class _Writer:
    """What dask assigns each block to."""

    part: Indexable
    store_name: str
    process: int = field(default_factory=os.getpid)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # so that dask never takes a write as done before

    def __setitem__(self, box: Box, values: Any) -> None:
        name = self.part._context.name
        if self.store_name.startswith("memory:") and (self.process, self.store_name) != (
            os.getpid(),
            self.part._context.store.name,
        ):
            raise ValueError(f"{name} is in one process's memory, where a cluster's workers cannot write")
        if np.shape(values) != shape_of(box):  # it might be broadcast
            raise ValueError(f"{name}: a block has shape {np.shape(values)}, and dask's chunks say {shape_of(box)}")
        self.part[(*box, ...)] = values

    def __dask_tokenize__(self) -> str:
        return self.token
