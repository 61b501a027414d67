"""What blocks are read from: an array or view of ours, or anything else that can be sliced."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import as_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.tiling import Box, box_text, choose_tiling
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.job import Field, field_dtype
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.engine.write.values import assign
from zarr_gpu.metadata.dtypes import DType, native
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.selection import Line, Selection, numpy_index
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.tables import Shape


def is_strided(selection: Selection) -> bool:
    """Whether it has no index array, and so names no item twice."""
    return all(isinstance(line, Line) for line in selection.maps)


def cell_shape(selection: Selection, grid: ChunkGrid) -> Shape:
    """How many successive items along each dimension come from one cell of the grid."""
    lengths = [1] * len(selection.shape)
    for line, length in zip(selection.maps, grid.largest_shape, strict=True):
        if isinstance(line, Line) and line.dim is not None and line.step:
            lengths[line.dim] = max(1, length // abs(line.step))
    return tuple(lengths)


def boxes_of(
    selection: Selection, grid: ChunkGrid, items: int, source_chunks: Shape | None = None, most_parts: int = 1
) -> Iterator[Box]:
    """Cuts a selection into boxes of about `items`, in C order, and of whole cells of the grid where that can be.

    A larger cell is cut into up to `most_parts`.
    Boxes grow to several times `items` where that saves much decoding of `source_chunks`.
    """
    units, rank = list(cell_shape(selection, grid)), len(selection.shape)
    leads = [0] * rank  # the items of the first cell that lie before the selection
    for line in selection.maps:
        if isinstance(line, Line) and line.dim is not None and line.step == 1:
            leads[line.dim] = line.start % units[line.dim]
    while most_parts > 1 and math.prod(units) > items:
        longest = units.index(max(units))
        units[longest], most_parts = -(-units[longest] // 2), most_parts // 2
    shape = tuple(map(int.__add__, selection.shape, leads))
    cells = ChunkGrid.regular(tuple(units))
    for _, box in choose_tiling(shape, cells, source_chunks or (1,) * rank, (0,) * rank, items, 8 * items).boxes():
        if all(part.stop > lead for part, lead in zip(box, leads, strict=True)):
            yield tuple(
                slice(max(part.start - lead, 0), part.stop - lead) for part, lead in zip(box, leads, strict=True)
            )


@dataclass(frozen=True, eq=False)
class StoredSource:
    """An array or view of ours."""

    context: ArrayContext
    selection: Selection
    field: Field

    @property
    def shape(self) -> Shape:
        return self.selection.shape

    @property
    def dtype(self) -> DType:
        return field_dtype(self.context.metadata.dtype, self.field)

    @property
    def chunks(self) -> Shape:
        return cell_shape(self.selection, self.context.layout.grid)

    @property
    def is_whole(self) -> bool:
        whole, maps = Selection.whole(self.context.metadata.shape), self.selection.maps
        return self.shape == whole.shape and is_strided(self.selection) and maps == whole.maps

    def read(self, box: Box, out: Any) -> None:
        selection = self.selection.then(numpy_index((*box, ...), self.shape))
        prepare_selection(self.context, selection, self.field, out).run()


@dataclass(frozen=True, eq=False)
class SlicedSource:
    """A NumPy, CuPy, HDF5, dask or zarr-python array."""

    data: Any
    #: What stands for the items that a masked array hides. By default they keep the values that lie under the mask.
    unmask: Callable[[Any], Any] = np.asarray

    @property
    def shape(self) -> Shape:
        return tuple(map(int, self.data.shape))

    @property
    def dtype(self) -> DType:
        return native(np.dtype(self.data.dtype))

    @property
    def chunks(self) -> Shape:
        try:
            return tuple(max(int(np.max(lengths)), 1) for lengths in self.data.chunks)
        except (AttributeError, TypeError, NotImplementedError):  # it has none, or no regular ones
            return (1,) * len(self.shape)

    def read(self, box: Box, out: Any) -> None:
        with key_lock(id(self.data)):  # netCDF4's arrays, for one, are not for several threads at once
            values = self.data[box or ...]
        if (values := as_array(values)).shape != out.shape:
            raise ValueError(f"{box_text(box)} of the {type(self.data).__name__} has the shape {values.shape}")
        if out.dtype.kind in "iu" and values.dtype.kind == "f":
            raise TypeError(
                f"the {type(self.data).__name__} has the type {out.dtype}, and gives {values.dtype}, which would be "
                "cut to integers; for a packed variable of netCDF4, call its set_auto_scale(False)"
            )
        assign(out, self.unmask(values) if isinstance(values, np.ma.MaskedArray) else values)


Source: TypeAlias = StoredSource | SlicedSource


def block_source(data: Any) -> Source:
    if hasattr(data, "_context"):
        return StoredSource(data._context, data._selection or Selection.whole(data.shape), data._field)
    return SlicedSource(data)


def new_block(shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
    """An uninitialised block. It is on the GPU, for the current stream, if there is one that can hold the type."""
    return gpu.empty(shape, dtype) if gpu is not None and gpu.holds(dtype) else np.empty(shape, dtype)
