"""Arrays as dask arrays and back, in blocks of whole shards that stay on the GPU."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.api.creating import WRITABLE, place_in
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


def _dask() -> Any:
    try:
        import dask.array
    except ImportError as error:
        raise UnsupportedError(f"this needs dask; install the dask extra: {error}") from error
    return dask


def to_dask(source: Indexable, chunks: Any = "auto") -> Any:
    """An array or view as a dask array, whose blocks are CuPy arrays if it is read to a GPU.

    Automatic blocks are whole shards, up to dask's `array.chunk-size`. `chunks` may be anything that dask takes.
    """
    if not isinstance(source, Indexable):
        raise TypeError(f"to_dask takes an array or a view of zarr_gpu, not {type(source).__name__}")
    check_finished([source])
    name = f"zarr_gpu_read-{uuid.uuid4().hex}"  # not from its place: what is stored there may have changed
    return blocks_to_dask(partial(_read_array, source), block_chunks(source, chunks), _meta_for(source), name, source)


def _read_array(source: Indexable, key: tuple[Any, ...]) -> Any:
    """Never an item, of which dask would make an array of another type."""
    return source[(*key, ...)]


def blocks_to_dask(read: Callable[[Any], Any], chunks: Chunks, meta: Any, name: str, source: Any = None) -> Any:
    """Its graph is not spelt out until it is computed, and then a slice of a block is read in place of the block."""
    reader = layer_readers[name] = _Sliced(read, tuple(map(sum, chunks)), meta.dtype, source)
    return _dask().array.from_array(reader, chunks, name, meta=meta, inline_array=True)


class _Sliced:
    def __init__(self, read: Callable[[Any], Any], shape: Shape, dtype: np.dtype[Any], source: Any) -> None:
        self._read, self.shape, self.dtype, self.ndim, self.source = read, shape, dtype, len(shape), source

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)


def _meta_for(source: Indexable) -> Any:
    """An empty array of the kind that a read gives."""
    gpu = gpu_for(source._context, source.dtype)
    return (np if gpu is None else gpu).empty((0,) * source.ndim, source.dtype)


def block_chunks(source: Indexable, chunks: Any = "auto") -> Chunks:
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
    """How the stored objects cut an array or a view."""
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
    values: Any, target: Any, *, region: Box | None = None, compute: bool = True, client: Any = None, **creation: Any
) -> Any:
    """Stores a dask array of NumPy or CuPy blocks, cut anew where needed so that no shard has two writers.

    `target` is an open array, of which `region` may name a part, or a store in which one is created with the keywords
    of `create_array`. Returns the array; or without `compute`, a dask object that writes when it is computed.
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
        stage = Update(context, box)
    elif region is not None:
        raise TypeError("region is for a target that is an open array")
    else:
        place, node, context = _planned(target, {"shape": values.shape, "dtype": values.dtype} | creation)
        box = _checked_region(None, array := Array(context), values.shape)
        stage = Build(place, {"": node}, bool(creation.get("overwrite")), context.options.durable)
        if not (compute or stage.check()):
            create_node(place, with_attributes(node, node.attributes | {WHOLE_MARK: True}), False, array.config.durable)
            unmark = partial(remove_marks, place, node.zarr_format, [WHOLE_MARK], array.config.durable)
            return _afterwards(store_blocks(values, array, box), unmark)
    if not compute:
        stage.choose_stage()
        return _afterwards(store_blocks(values, Array(stage.target(context)), box, stage.begin), stage.publish)
    scheduler = {} if client is None else {"scheduler": client}
    stage.run(lambda: dask.compute(store_blocks(values, Array(stage.target(context)), box), **scheduler))
    return array


def _planned(store: Any, keywords: dict[str, Any]) -> tuple[Place, NodeMetadata, ArrayContext]:
    """From the keywords of `create_array`."""
    name, path = keywords.pop("name", None), keywords.pop("path", None)
    if name is not None and path is not None:
        raise ValueError("give either name or path, not both")
    place = place_in(store, path if name is None else name, True, keywords.pop("storage_options", None))
    keywords.pop("overwrite", None)
    options = take_options(keywords, WRITABLE)
    return place, *plan_array(place, options, **keywords)


def store_blocks(values: Any, array: Array, region: Box, first: Callable[[], None] | None = None) -> Any:
    """A dask object that calls `first`, and then writes straight to the array."""
    dask, part = _dask(), array.lazy[(*region, ...)]
    grid = _grid_of(part)
    if values.size and not all(map(_ends_on_objects, values.chunks, grid.axes)):
        values = values.rechunk(_whole_objects(values.shape, grid, values.dtype.itemsize))
    writer = _Writer(part, array.store.name)
    target = writer if first is None else dask.delayed(_Step(first, writer), pure=False)()
    return dask.array.store(values, target, lock=False, compute=False)


def _afterwards(writing: Any, last: Callable[[], None]) -> Any:
    dask = _dask()
    blocks = writing.to_delayed().ravel().tolist() if isinstance(writing, dask.array.Array) else [writing]
    return dask.delayed(_Step(last), pure=False)(*blocks)


class _Step:
    """A task that dask does not look into. Its arguments only make it wait."""

    def __init__(self, action: Callable[[], None], result: Any = None) -> None:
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
