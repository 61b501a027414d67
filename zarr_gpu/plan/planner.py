"""Plans a selection: which chunks it touches, and the projection of each into the result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid, GridAxis
from zarr_gpu.plan.selection import Line, Selection, numpy_index
from zarr_gpu.tables import Shape, Table, expand, sort_rows
from zarr_gpu.tuning import tuning


@dataclass(frozen=True)
class Strided:
    """A dimension of a plan that steps evenly along one axis.

    Item `i` of a projection is at `start + i * step` along `axis` of its chunk, and at `target + i` in the result. With
    no axis (a new axis, or the number of a box) it does not move in the chunk.
    """

    axis: int | None
    step: int = 1


@dataclass(frozen=True, eq=False)
class Indexed:
    """A dimension of a plan whose items are picked by index arrays.

    Item `i` of a projection is at `local[k][start + i]` along `axes[k]`, and at `position[start + i]` in the result.
    Within a projection `position` rises, so the last of repeated points is the one that NumPy would assign.
    """

    axes: tuple[int, ...]
    local: tuple[Table, ...]
    position: Table


@dataclass(frozen=True, eq=False)
class ChunkPlan:
    """The chunks that a selection touches, and their projections into the result.

    A projection is the product of one segment of each dimension. Projections cover the result once, padding aside.
    Every axis of the array belongs to exactly one dimension. `shape` is the selection's shape with the dimensions of
    each `Indexed` flattened and ones for integers, so the result reshapes to it in C order.
    """

    shape: Shape
    dims: tuple[Strided | Indexed, ...]
    chunks: Table  # (chunks, rank): distinct coordinates in the grid of innermost chunks
    row: Table  # (projections,): each projection's row of `chunks`; sorted, and every chunk has a projection
    start: Table  # (projections, dims)
    count: Table  # (projections, dims); never zero
    target: Table  # (projections, dims); zero for `Indexed`

    @cached_property
    def first_projection(self) -> Table:
        """The projections of chunk `i` are `first_projection[i]` to `first_projection[i + 1]`."""
        if len(self.row) == len(self.chunks):
            return np.arange(len(self.chunks) + 1)
        return self.row.searchsorted(np.arange(len(self.chunks) + 1))

    def projections_of(self, rows: Table) -> tuple[Table, Table]:
        """List the projections of these chunks: each one's chunk as an index into `rows`, and its number."""
        if len(self.row) == len(self.chunks):
            return np.arange(len(rows)), rows
        first = self.first_projection[rows]
        owner, within = expand(self.first_projection[rows + 1] - first)
        return owner, first[owner] + within

    def take(self, rows: Table) -> "ChunkPlan":
        """The plan for these chunks alone, in this order."""
        if len(rows) == len(self.chunks) and not np.count_nonzero(rows - np.arange(len(rows))):
            return self
        row, projections = self.projections_of(rows)
        # `take` moves rows several times quicker than indexing does.
        start, count, target = (table.take(projections, axis=0) for table in (self.start, self.count, self.target))
        return ChunkPlan(self.shape, self.dims, self.chunks.take(rows, axis=0), row, start, count, target)

    def part(self, begin: int, end: int) -> "ChunkPlan":
        """The plan for a segment of the chunks."""
        if end - begin == len(self.chunks):
            return self
        projections = slice(self.first_projection[begin], self.first_projection[end])
        start, count, target = self.start[projections], self.count[projections], self.target[projections]
        return ChunkPlan(
            self.shape, self.dims, self.chunks[begin:end], self.row[projections] - begin, start, count, target
        )


class Strand(NamedTuple):
    """Dimensions of a result that can be planned apart from the others, and the array axes that vary with them."""

    dims: range
    axes: tuple[int, ...]
    line: Line | None  # where one axis follows a line


@dataclass(frozen=True, eq=False)
class Segments:
    """A row per part of a dimension that lies in one chunk, in the terms of `ChunkPlan`."""

    dim: Strided | Indexed
    owner: Table  # the box that it belongs to; sorted
    chunks: dict[int, Table]  # by array axis
    start: Table
    count: Table
    target: Table


def strands_of(selection: Selection) -> list[Strand]:
    """Divide a selection into strands, in the result's order, with the axes that an integer fixes last."""
    reach = list(range(1, len(selection.shape) + 1))  # the end of the span of dimensions that starts at each
    axes_from: list[list[int]] = [[] for _ in selection.shape]
    fixed = []
    for axis, found in enumerate(selection.maps):
        if isinstance(found, Line):
            dims = [] if found.dim is None else [found.dim]
        else:
            dims = [dim for dim, size in enumerate(found.shape) if size != 1]
        if dims:
            axes_from[dims[0]].append(axis)
            reach[dims[0]] = max(reach[dims[0]], dims[-1] + 1)
        else:
            fixed.append(Strand(range(0), (axis,), Line(found.start if isinstance(found, Line) else found.item(), 1)))
    strands, dim = [], 0
    while dim < len(reach):
        first, end, axes = dim, reach[dim], []
        while dim < end:
            axes += axes_from[dim]
            end, dim = max(end, reach[dim]), dim + 1
        only = selection.maps[axes[0]] if len(axes) == 1 else None
        strands.append(Strand(range(first, end), tuple(sorted(axes)), only if isinstance(only, Line) else None))
    return strands + fixed


def strand_coordinates(selection: Selection, strand: Strand) -> list[Table]:
    """A flat table for each of the strand's axes."""
    shape = [size if dim in strand.dims else 1 for dim, size in enumerate(selection.shape)]
    return [np.broadcast_to(selection.coordinates(axis), shape).reshape(math.prod(shape)) for axis in strand.axes]


def line_segments(grid_axis: GridAxis, axis: int, first: Table, step: int, length: Table) -> Segments:
    """Cut lines at the chunk boundaries. Each has `length` (at least 1) items from its coordinate in `first`."""
    if step == 1:
        low, end = grid_axis.chunk_at(first), first + length
        owner, within = expand(grid_axis.chunk_at(end - 1) - low + 1)
        chunks, first = low[owner] + within, first[owner]
        origin = grid_axis.start_of(chunks)
        begin = np.maximum(origin, first)
        count = np.minimum(origin + grid_axis.length_of(chunks), end[owner]) - begin
        return Segments(Strided(axis), owner, {axis: chunks}, begin - origin, count, begin - first)
    owner, chunks = _chunks_crossed(grid_axis, first, step, length)
    first, origin = first[owner], grid_axis.start_of(chunks)
    near, far = (origin, origin + grid_axis.length_of(chunks) - 1)[:: 1 if step > 0 else -1]
    target = np.maximum(-((first - near) // step), 0)
    count = np.minimum((far - first) // step + 1, length[owner]) - target
    start, used = first + target * step - origin, count > 0
    return Segments(Strided(axis, step), owner[used], {axis: chunks[used]}, start[used], count[used], target[used])


def _chunks_crossed(grid_axis: GridAxis, first: Table, step: int, length: Table) -> tuple[Table, Table]:
    """Each line's chunks, from its items or from the chunks between its ends, whichever are fewer."""
    ends = grid_axis.chunk_at(first), grid_axis.chunk_at(first + step * (length - 1))
    low, between = np.minimum(*ends), abs(ends[1] - ends[0]) + 1
    if between.sum(dtype=float) <= length.sum():
        owner, within = expand(between)
        return owner, low[owner] + within
    owner, within = expand(length)
    chunks = grid_axis.chunk_at(first[owner] + step * within)
    order, starts = sort_rows([owner, chunks], len(owner))
    return owner[order[starts]], chunks[order[starts]]


def point_segments(
    grid: ChunkGrid,
    axes: tuple[int, ...],
    coordinates: Sequence[Table],
    boxes: tuple[Table, Table] | None = None,
) -> Segments:
    """Group points by their chunk.

    `boxes` has each point's box and its position in it; otherwise there is one, and positions count up.
    """
    chunks = [grid.axes[axis].chunk_at(column) for axis, column in zip(axes, coordinates, strict=True)]
    order, starts = sort_rows(chunks if boxes is None else [boxes[0], *chunks], len(chunks[0]))
    start = np.flatnonzero(starts)
    count, leaders = np.diff(start, append=len(order)), order[start]
    touched = {axis: column[leaders] for axis, column in zip(axes, chunks, strict=True)}
    local = tuple(column.take(order) for column in coordinates)
    for axis, column in zip(axes, local, strict=True):
        column -= grid.axes[axis].start_of(touched[axis]).repeat(count)
    zeros = np.zeros_like(start)
    owner, position = (zeros, order) if boxes is None else (boxes[0][leaders], boxes[1][order])
    return Segments(Indexed(axes, local, position), owner, touched, start, count, zeros)


def still_segments(length: Table) -> Segments:
    """Make one segment for each box, of a dimension along which no axis moves."""
    zeros = np.zeros_like(length)
    return Segments(Strided(None), np.arange(len(length)), {}, zeros, length, zeros)


def plan_selection(selection: Selection, grid: ChunkGrid) -> ChunkPlan:
    """Plan a selection, with one projection for each chunk.

    The cost follows the chunks touched and the index arrays, never the grid.
    """
    if not selection.size:
        return empty_plan((0,), len(grid.axes))
    # A plan has at least one dimension, so that indexing its result always gives a view.
    strands = strands_of(selection) or [Strand(range(0), (), None)]
    shape = tuple(math.prod(selection.shape[strand.dims.start : strand.dims.stop]) for strand in strands)
    if (plan := _plan_small_box(strands, shape, grid)) is not None:
        return plan
    columns = [_segments(selection, strand, length, grid) for strand, length in zip(strands, shape, strict=True)]
    total = math.prod(len(column.start) for column in columns)
    chunks, projections = np.empty((total, len(grid.axes)), np.int64), np.empty((3, total, len(columns)), np.int64)
    before = 1
    for dim, column in enumerate(columns):
        split = (before, len(column.start), total // before // len(column.start), -1)
        segments = np.array((column.start, column.count, column.target))
        projections.reshape(3, *split)[..., dim] = segments[:, None, :, None]
        for axis, coordinates in column.chunks.items():
            chunks.reshape(split)[..., axis] = coordinates[:, None]
        before *= len(column.start)
    return ChunkPlan(shape, tuple(column.dim for column in columns), chunks, np.arange(total), *projections)


def _plan_small_box(strands: list[Strand], shape: Shape, grid: ChunkGrid) -> ChunkPlan | None:
    if not grid.is_regular:
        return None
    runs, cuts, total = [], [], 1
    for (_, axes, line), size in zip(strands, shape, strict=True):
        if line is None or line.step <= 0:
            return None
        own: list[Shape] = []
        (axis,), done = axes, 0
        length = grid.largest_shape[axis]
        while done < size and total * len(own) <= tuning.few_chunks:
            chunk, start = divmod(line.start + done * line.step, length)
            count = min(-((start - length) // line.step), size - done)
            own.append((chunk, start, count, done))
            done += count
        if (total := total * len(own)) > tuning.few_chunks:
            return None
        runs.append(Strided(axis, line.step))
        cuts.append(own)
    cells, *projections = np.array([*product(*cuts)], np.int64).transpose(2, 0, 1).copy()
    chunks = cells.take(sorted(range(len(shape)), key=lambda dim: strands[dim].axes), axis=1)
    return ChunkPlan(shape, tuple(runs), chunks, np.arange(total), *projections)


def empty_plan(shape: Shape, rank: int) -> ChunkPlan:
    projections = np.empty((0, len(shape)), np.int64)
    dims = (Strided(None),) * len(shape)
    return ChunkPlan(
        shape, dims, np.empty((0, rank), np.int64), np.empty(0, np.int64), projections, projections, projections
    )


def _segments(selection: Selection, strand: Strand, length: int, grid: ChunkGrid) -> Segments:
    if strand.line is not None:
        (axis,), (start, step, _) = strand.axes, strand.line
        return line_segments(grid.axes[axis], axis, np.array([start]), step, np.array([length]))
    if strand.axes:
        return point_segments(grid, strand.axes, strand_coordinates(selection, strand))
    return still_segments(np.array([length]))


#: A box of the selection's result, and what it selects.
SelectionPart = tuple[tuple[slice, ...], Selection]


def split_selection(selection: Selection, grids: Sequence[ChunkGrid]) -> Iterator[SelectionPart] | None:
    """Cut a selection of very many chunks into parts that are planned one by one, or return None.

    `grids` are the array's, from stored objects down to chunks. Slices are cut between stored objects, so that each is
    still read from one version, and written once.
    """
    if selection.size <= tuning.plan_chunks:
        return None
    counts, lines = list(selection.shape), dict[int, tuple[int, Line]]()
    for dims, axes, line in strands_of(selection):
        if len(dims) > 1:  # points, whose own tables are as large as their plan
            return None
        if line is not None and dims:
            lines[dims[0]] = axes[0], line
            counts[dims[0]] = min(counts[dims[0]], _cells(grids[-1].axes[axes[0]], line, counts[dims[0]]))
        elif dims:
            counts[dims[0]] = min(counts[dims[0]], math.prod(_reach(selection, grids[-1], axis) for axis in axes))
    tables = sum(each.size for each in selection.maps if not isinstance(each, Line))
    if math.prod(counts) <= tuning.plan_chunks + tables:
        return None
    room, steps = tuning.plan_chunks, list[int]()
    for count, size in zip(reversed(counts), reversed(selection.shape), strict=True):
        steps.insert(0, size if count <= room else max(1, size * room // count))
        room = max(1, room // count)

    def cuts(dim: int) -> list[slice]:
        edges, size = np.arange(0, selection.shape[dim], steps[dim]), selection.shape[dim]
        if dim in lines:
            axis, line = lines[dim]
            edges = np.unique(_first_in_object(grids[0].axes[axis], line, edges))
        return [slice(start, stop) for start, stop in pairwise([*edges.tolist(), size])]

    boxes = product(*map(cuts, range(len(steps))))
    return ((box, selection.then(numpy_index(box, selection.shape))) for box in boxes)


def _cells(axis: GridAxis, line: Line, size: int) -> int:
    first, last = axis.chunk_at(np.array([line.start, line.start + line.step * (size - 1)])).tolist()
    return int(abs(last - first)) + 1


def _reach(selection: Selection, grid: ChunkGrid, axis: int) -> int:
    return int(grid.axes[axis].chunk_at(np.array(selection.end_along(axis) - 1))) + 1


def _first_in_object(axis: GridAxis, line: Line, positions: Table) -> Table:
    """For each position in the result, the first that comes from the same object."""
    if not line.step:
        return positions
    objects = axis.chunk_at(line.start + line.step * positions)
    edges = axis.start_of(objects) if line.step > 0 else axis.start_of(objects) + axis.length_of(objects) - 1
    return np.maximum(-((line.start - edges) // line.step), 0)
