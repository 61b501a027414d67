"""Where a sparse array has stored chunks, so that a job can pass over the rest without asking the store."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.engine.blocks.sources import Source, StoredSource
from zarr_gpu.engine.blocks.tiling import Box, Tiling, within
from zarr_gpu.engine.coherence import check_in_place
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import BadIndex, Objects, StoredRanges, all_objects, stored_chunks
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.errors import CorruptChunkError, StoreError, UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.selection import Line, numpy_index
from zarr_gpu.tables import Flags, Shape, Table, run_starts
from zarr_gpu.tuning import tuning

#: Ranges along one axis, as their starts and their stops.
Ranges: TypeAlias = tuple[Table, Table]

# After one of these there is no telling what is stored. A read may get by, or will say what is wrong.
_LISTING_ERRORS = (UnsupportedError, StoreError, CorruptChunkError)
# A shard that takes this many times less than its values may be mostly empty, which is worth reading its index for.
_SPARSE_RATIO = 16
# Listing an array costs more than it saves for a view of a smaller part than this.
_LEAST_LISTED_SHARE = 1 / 64
# In a folder, looking for the missing files takes less time than planning more separate reads than this.
_MOST_LOCAL_READS = 64


@dataclass(frozen=True, eq=False)
class Occupancy:
    """The stored cells of a grid, from one listing. Boxes and ranges are in the coordinates of the view."""

    source: StoredSource
    lines: tuple[Line, ...]  # the view, along each axis of the array
    grid: ChunkGrid  # of shards or chunks
    numbers: Table  # of the stored cells in C order, sorted

    @property
    def _counts(self) -> Shape:
        return self.grid.counts(self.source.context.metadata.shape)

    def touches(self, ranges: Sequence[Ranges]) -> Flags:
        """For each combination of one range of each axis, whether a stored cell reaches into that box."""
        numbers, stride, found = np.zeros((), np.int64), math.prod(self._counts), []
        for line, axis, count in zip(self.lines, self.grid.axes, self._counts, strict=True):
            starts, stops = (np.zeros(1, np.int64), np.ones(1, np.int64)) if line.dim is None else ranges[line.dim]
            first, last = (axis.chunk_at(line.start + line.step * each) for each in (starts, stops - 1))
            stride //= count
            numbers = np.add.outer(numbers, np.arange(first.min(), last.max() + 1) * stride)
            found.append((first - first.min(), last - first.min()))
        flags = self.numbers.searchsorted(numbers, "right") > self.numbers.searchsorted(numbers)
        for index, (first, last) in enumerate(found):
            through = flags.cumsum(index)
            flags = through.take(last, index) > (through - flags).take(first, index)
        shape, dims = [len(starts) for starts, _ in ranges], [line.dim for line in self.lines]
        return np.broadcast_to(flags.reshape([n if dim in dims else 1 for dim, n in enumerate(shape)]), shape)

    def edges_in(self, box: Box) -> tuple[Table, ...]:
        """Along each axis, the ends of `box` and the edges of the cells between them."""
        edges = [np.array([part.start, part.stop]) for part in box]
        for line, axis in zip(self.lines, self.grid.axes, strict=True):
            if line.dim is not None:
                start, stop = edges[line.dim]
                first, last = axis.chunk_at(line.start + line.step * np.array([start, stop - 1]))
                inner = _positions(line, axis.start_of(np.arange(first + 1, last + 1)))
                edges[line.dim] = np.unique(np.r_[start, inner, stop])
        return tuple(edges)

    def cells_in(self, box: Box) -> tuple[Flags, tuple[Table, ...]]:
        """Which of the cells that reach into `box` are stored, and their edges."""
        edges = self.edges_in(box)
        return self.touches([(each[:-1], each[1:]) for each in edges]), edges

    def trimmed(self, box: Box) -> Box:
        """The smallest part of `box` that holds all that is stored in it, which must be something."""
        flags, edges = self.cells_in(box)
        return tuple(
            slice(int(each[at.min()]), int(each[at.max() + 1])) for each, at in zip(edges, flags.nonzero(), strict=True)
        )

    def extents(self) -> Iterator[tuple[Table, Table]]:
        """The starts and the stops of the stored cells that the view shows, in batches."""
        shape = np.array(self.source.shape, np.int64)
        for begin in range(0, len(self.numbers), tuning.listed_chunks):
            cells = np.unravel_index(self.numbers[begin : begin + tuning.listed_chunks], self._counts)
            starts, stops = (np.tile(corner, (len(cells[0]), 1)) for corner in (0 * shape, shape))
            is_shown = np.ones(len(starts), bool)
            for line, axis, cell in zip(self.lines, self.grid.axes, cells, strict=True):
                start, stop = axis.start_of(cell), axis.start_of(cell) + axis.length_of(cell)
                if line.dim is None:
                    is_shown &= (start <= line.start) & (line.start < stop)
                else:
                    starts[:, line.dim] = _positions(line, start).clip(0)
                    stops[:, line.dim] = _positions(line, stop).clip(None, shape[line.dim])
            is_shown &= (starts < stops).all(axis=1)
            yield starts[is_shown], stops[is_shown]

    def read(self, box: Box, out: Any) -> None:
        """As the source's `read`, but the store is asked only for the cells that it holds."""
        source, parts = self.source, list(boxes_where(*self.cells_in(box)))
        if parts == [box] or (len(parts) > _MOST_LOCAL_READS and source.context.store.holds_files):
            return source.read(box, out)
        fill = source.context.metadata.fill
        out[...] = gpu_of(out).upload(fill) if is_device_array(out) else fill
        selections = (source.selection.then(numpy_index(part, source.shape)) for part in parts)
        reads = [
            prepare_selection(source.context, selection, None, out[within(part, box)])
            for part, selection in zip(parts, selections, strict=True)
        ]
        read_jobs([each.job for each in reads])
        for each in reads:
            each.result()
        return None


def _positions(line: Line, coordinates: Table) -> Table:
    """The first position of the view at or after each coordinate of the array."""
    return -((line.start - coordinates) // line.step)


@dataclass(frozen=True, eq=False)
class SparseSource(StoredSource):
    """A source that has been listed, and lacks some of its chunks."""

    occupancy: Occupancy

    def read(self, box: Box, out: Any) -> None:
        self.occupancy.read(box, out)


def listed(source: Source, by_chunk: bool = False) -> Source:
    """`source` as a `SparseSource`, if its store can tell that some of it is missing.

    With `by_chunk` the indexes of all shards are read too. Otherwise a stored shard counts as full.
    """
    if not isinstance(source, StoredSource) or source.field is not None or source.context.options.missing == "raise":
        return source
    context, shape = source.context, source.context.metadata.shape
    grid = context.layout.grid if by_chunk else context.metadata.grid
    lines, counts = tuple(line for line in source.selection.maps if isinstance(line, Line)), grid.counts(shape)
    if len(lines) < len(shape) or not (source.shape and all(source.shape) and shape and math.prod(counts) < 1 << 63):
        return source
    if any(line.dim is not None and not 0 < line.step <= n for line, n in zip(lines, grid.largest_shape, strict=True)):
        return source
    if not by_chunk and math.prod(source.shape) < _LEAST_LISTED_SHARE * math.prod(shape):
        return source
    try:
        numbers = [np.ravel_multi_index(tuple(cells.T), counts) for cells in _stored_cells(context, by_chunk)]
        if context.has_document and check_in_place(context) != shape:  # there may be no read to notice a new array
            return source
    except _LISTING_ERRORS:
        return source
    occupancy = Occupancy(source, lines, grid, np.unique(np.concatenate(numbers)))
    is_full = len(occupancy.numbers) == math.prod(counts)
    return source if is_full else SparseSource(context, source.selection, None, occupancy)


def _stored_cells(context: ArrayContext, by_chunk: bool) -> Iterator[Table]:
    reads_indexes = by_chunk and bool(context.layout.levels)
    yield np.empty((0, len(context.metadata.shape)), np.int64)
    for objects in all_objects(context, with_sizes=reads_indexes):
        if reads_indexes:
            yield from (context.layout.grid.chunks_at(chunks.origins) for chunks in _chunks_in(context, objects))
        else:
            yield objects.coordinates


def _chunks_in(context: ArrayContext, shards: Objects) -> Iterator[StoredRanges]:
    ranges = StoredRanges.of(context, shards)
    with context.store.snapshot() as reader:
        for found in stored_chunks(context, reader, ranges):
            if isinstance(found, BadIndex):
                raise CorruptChunkError(found.cause)
            yield found
    if ranges.changed.any():
        raise StoreError(f"{context.name}: a shard has just been replaced")


def boxes_where(flags: Flags, edges: Sequence[Table]) -> Iterator[Box]:
    """A few boxes that together cover just the flagged cells of a grid with these edges."""
    if flags.all():
        yield tuple(slice(int(each[0]), int(each[-1])) for each in edges)
    elif flags.any():
        others = [tuple(other for other in range(flags.ndim) if other != axis) for axis in range(flags.ndim)]
        changes = [np.diff(flags, axis=axis).any(others[axis]) for axis in range(flags.ndim)]
        axis = next(axis for axis in range(flags.ndim) if changes[axis].any())
        for begin, end in itertools.pairwise([0, *(np.flatnonzero(changes[axis]) + 1), flags.shape[axis]]):
            part = flags[(slice(None),) * axis + (slice(begin, end),)]
            yield from boxes_where(part, [*edges[:axis], edges[axis][begin : end + 1], *edges[axis + 1 :]])


def blocks_near(extents: Iterator[tuple[Table, Table]], tiling: Tiling, reach: Shape) -> list[tuple[int, Box]]:
    """The numbers and boxes of the blocks that lie within `reach` of any of the extents, by rising number."""
    blocks, shape, steps = set[Shape](), np.array(tiling.shape, np.int64), np.array(tiling.steps, np.int64)
    margin = np.array(reach, np.int64)
    for starts, stops in extents:
        first = tiling.grid.chunks_at((starts - margin).clip(0)) // steps
        end = tiling.grid.chunks_at(np.minimum(stops + margin, shape) - 1) // steps + 1
        for row in np.unique(np.hstack([first, end]), axis=0).tolist():
            blocks.update(itertools.product(*map(range, row[: len(shape)], row[len(shape) :])))
    return [(tiling.number_of(block), tiling.box_of(block)) for block in sorted(blocks)]


def occupied_boxes(source: ArrayContext, tiling: Tiling, cells: ChunkGrid) -> list[tuple[int, Box]] | None:
    """The blocks to copy by rising number, each cut down to whole `cells` around what is stored.

    Unlike an `Occupancy`, this keeps nothing for each stored object. It is None if there is no telling.
    """
    bounds: dict[Shape, tuple[Shape, Shape]] = {}
    shape, steps = np.array(tiling.shape), np.array(tiling.steps)
    try:
        for origins, lengths in _stored_extents(source):
            last = cells.chunks_at(origins + np.minimum(lengths, shape - origins) - 1)
            starts = cells.starts_of(cells.chunks_at(origins))
            stops = cells.starts_of(last) + np.minimum(cells.shapes_of(last), shape - cells.starts_of(last))
            tables = (
                tiling.grid.chunks_at(starts) // steps,
                tiling.grid.chunks_at(stops - 1) // steps + 1,
                starts,
                stops,
            )
            for first, end, start, stop in zip(*(table.tolist() for table in tables), strict=True):
                for block in itertools.product(*map(range, first, end)):
                    known_start, known_stop = bounds.get(block, (start, stop))
                    bounds[block] = tuple(map(min, start, known_start)), tuple(map(max, stop, known_stop))
    except _LISTING_ERRORS:
        return None
    return [(tiling.number_of(block), _clipped(tiling.box_of(block), *bounds[block])) for block in sorted(bounds)]


def _clipped(box: Box, starts: Shape, stops: Shape) -> Box:
    return tuple(
        slice(max(a.start, start), min(a.stop, stop)) for a, start, stop in zip(box, starts, stops, strict=True)
    )


def _stored_extents(source: ArrayContext) -> Iterator[tuple[Table, Table]]:
    """The origins and shapes of boxes that hold all that is stored: a shard, or a box around its few chunks."""
    grid, is_sharded = source.metadata.grid, bool(source.layout.levels)
    for objects in all_objects(source, with_sizes=is_sharded):
        shapes = grid.shapes_of(objects.coordinates)
        is_sparse = is_sharded & (objects.sizes < shapes.prod(axis=1) * source.metadata.dtype.itemsize / _SPARSE_RATIO)
        for chunks in _chunks_in(source, objects.take(is_sparse)):
            runs = np.flatnonzero(run_starts(chunks.object))
            origins = np.minimum.reduceat(chunks.origins, runs)
            yield origins, np.maximum.reduceat(chunks.origins, runs) - origins + source.layout.grid.largest_shape
        yield grid.starts_of(objects.coordinates[~is_sparse]), shapes[~is_sparse]
