"""Plans a batch of equal boxes, or of runs of rows, so that a chunk is decoded once however many of them it serves.

A box may reach outside its array. That part is either left to `plan_padding`, or folded back into the array.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.planner import (
    ChunkPlan,
    Indexed,
    Segments,
    Strand,
    Strided,
    empty_plan,
    line_segments,
    point_segments,
    still_segments,
    strand_coordinates,
    strands_of,
)
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Flags, Shape, Table, expand, offsets_of, run_starts, sort_rows

# Further out, the sum of an origin and a length could overflow.
_FARTHEST = 1 << 62
# The modes of `numpy.pad` that take the values outside an array from inside it.
_FOLDING_MODES = ("reflect", "edge")


def folding_mode(pad: Any, dtype: np.dtype[Any]) -> str | None:
    """Return `pad` if it names a way to fold, and None if it is a value. For an array of strings it is a value."""
    return pad if isinstance(pad, str) and pad in _FOLDING_MODES and dtype.kind not in "SUTO" else None


class Folding(NamedTuple):
    """How positions outside an array map into it. The tables have a row for each box."""

    mode: str
    corners: Table  # of the box within its own array
    extents: Table  # of that array; none is zero

    def moves(self, box: Table, dim: int, within: Table) -> Table:
        """Return how far each of these positions within a box is from the one whose value it takes."""
        position, last = self.corners[box, dim] + within, self.extents[box, dim] - 1
        if self.mode == "edge":
            return np.clip(position, 0, last) - position
        return last - abs(position % np.maximum(2 * last, 1) - last) - position


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes in the result of a selection. `low` and `high` bound the part of each that lies inside it."""

    selection: Selection
    shape: Shape
    origins: Table
    low: Table
    high: Table
    folding: Folding | None = None

    @classmethod
    def within(cls, selection: Selection, origins: Any, shape: Iterable[int], may_overhang: bool) -> "Boxes":
        """Check a user's boxes. A shape shorter than the rank means the trailing axes; the others are whole."""
        shape = tuple(map(operator.index, shape))
        whole = len(selection.shape) - len(shape)
        if whole < 0 or min(shape, default=0) < 0:
            raise ValueError(f"boxes of shape {shape} do not suit an array of shape {selection.shape}")
        given = _origins(origins, len(shape))
        corners = np.concatenate([np.zeros((len(given), whole), np.int64), given], axis=1)
        shape = selection.shape[:whole] + shape
        lengths, extent = np.array(shape, np.int64), np.array(selection.shape, np.int64)
        low, high = np.clip(-corners, 0, lengths), np.clip(extent - np.maximum(corners, -lengths), 0, lengths)
        if not may_overhang and (outside := (high - low != lengths).any(axis=1)).any():
            box = int(outside.argmax())
            raise IndexError(
                f"box {box} at {tuple(given[box].tolist())} of shape {shape} reaches outside the shape "
                f"{selection.shape}; pass pad= to fill what lies outside"
            )
        return cls(selection, shape, corners, low, high)

    @property
    def result_shape(self) -> Shape:
        return len(self.origins), *self.shape

    def take(self, chosen: Table | slice) -> "Boxes":
        return Boxes(self.selection, self.shape, self.origins[chosen], self.low[chosen], self.high[chosen])

    def overhanging(self) -> Flags:
        """Return which boxes reach outside the selection."""
        return (self.high - self.low != self.shape).any(axis=1)

    def folded(self, mode: str) -> "Boxes":
        """Return the same boxes, with their outer parts folded into the selection."""
        if not self.selection.size and all(self.result_shape):
            raise ValueError(f"pad={mode!r} needs values to repeat, and the shape is {self.selection.shape}")
        extents = np.broadcast_to(np.array(self.selection.shape, np.int64), self.origins.shape)
        return replace(self, folding=Folding(mode, self.origins, extents))


def _origins(origins: Any, rank: int) -> Table:
    table = np.asarray(origins)
    if table.shape == (0,):
        return np.empty((0, rank), np.int64)
    if table.dtype.kind not in "iu" or table.shape[1:] != (rank,):
        raise ValueError(f"origins must be integers of shape (n, {rank}), not {table.dtype} of shape {table.shape}")
    if table.size and max(int(table.max()), -int(table.min())) > _FARTHEST:
        raise IndexError(f"origins must lie within {_FARTHEST} of zero")
    return table.astype(np.int64)


def check_boxes_possible(selection: Selection, name: str = "this view") -> list[Strand]:
    """Return the selection's strands, or raise if boxes cannot be planned in it."""
    strands = strands_of(selection)
    if any(len(strand.dims) > 1 for strand in strands):
        raise UnsupportedError(f"boxes cannot be read from {name}, whose index arrays have several dimensions")
    return strands


def plan_boxes(boxes: Boxes, grid: ChunkGrid) -> ChunkPlan:
    """Plan the parts that take values from the array. The plan's first dimensions are those of the result."""
    strands = check_boxes_possible(boxes.selection)
    shape = boxes.result_shape + (1,) * (len(strands) - len(boxes.shape))
    if boxes.folding is None:
        inside = np.flatnonzero((boxes.high > boxes.low).all(axis=1))
    else:
        inside = np.arange(len(boxes.origins) if all(shape) else 0)
    if not len(inside):
        return empty_plan(shape, len(grid.axes))
    columns = [replace(still_segments(np.ones_like(inside)), target=inside)]
    columns += [_segments(boxes, inside, strand, grid) for strand in strands]
    chosen = _product(columns, len(inside))
    chunks = np.empty((len(chosen[0]), len(grid.axes)), np.int64)
    for column, rows in zip(columns, chosen, strict=True):
        for axis, coordinates in column.chunks.items():
            chunks[:, axis] = coordinates[rows]
    order, starts = sort_rows(list(chunks.T), len(chunks))
    projections = np.empty((3, len(order), len(columns)), np.int64)
    for dim, (column, rows) in enumerate(zip(columns, chosen, strict=True)):
        projections[..., dim] = np.array((column.start, column.count, column.target)).take(rows[order], axis=1)
    return ChunkPlan(
        shape, tuple(column.dim for column in columns), chunks[order[starts]], starts.cumsum() - 1, *projections
    )


def _segments(boxes: Boxes, inside: Table, strand: Strand, grid: ChunkGrid) -> Segments:
    """Cut one dimension of each box at the chunk boundaries."""
    low, length, first, folding = np.zeros_like(inside), np.ones_like(inside), np.zeros_like(inside), None
    for dim in strand.dims:
        low = boxes.low[inside, dim]
        length = boxes.high[inside, dim] - low
        if boxes.folding is not None and (length < boxes.shape[dim]).any():
            low, length, folding = np.zeros_like(inside), np.full_like(inside, boxes.shape[dim]), boxes.folding
        first = boxes.origins[inside, dim] + low
    if strand.line is not None and folding is None:
        (axis,), (start, step, _) = strand.axes, strand.line
        found = line_segments(grid.axes[axis], axis, start + step * first, step, length)
    elif strand.axes:
        box, within = expand(length)
        index = first[box] + within
        if folding is not None:
            index += folding.moves(box, strand.dims[0], within)
        if strand.line is None:
            coordinates = [column[index] for column in strand_coordinates(boxes.selection, strand)]
        else:
            coordinates = [strand.line.start + strand.line.step * index]
        return point_segments(grid, strand.axes, coordinates, (box, low[box] + within))
    else:
        found = still_segments(length)
    return replace(found, target=found.target + low[found.owner])


def _product(columns: list[Segments], box_count: int) -> list[Table]:
    """List every combination of one segment of each dimension within a box, as rows of those segments."""
    counts = [np.bincount(column.owner, minlength=box_count) for column in columns]
    box, rest = expand(np.prod(counts, axis=0))
    chosen = []
    for count in counts[::-1]:
        rest, within = np.divmod(rest, count[box])
        chosen.append(offsets_of(count)[box] + within)
    return chosen[::-1]


def plan_padding(boxes: Boxes, plan: ChunkPlan) -> ChunkPlan:
    """Plan the rest of `plan`'s result, as projections of one chunk that is never read."""
    count, rank = len(boxes.origins), len(plan.shape)
    if not math.prod(plan.shape):
        return empty_plan(plan.shape, 0)
    begin, end = np.zeros((count, rank), np.int64), np.tile(plan.shape, (count, 1))
    begin[:, 0] = np.arange(count)
    end[:, 0] = begin[:, 0] + 1
    slabs = [np.empty((2, 0, rank), np.int64)]
    for dim, (low, high) in enumerate(zip(boxes.low.T, boxes.high.T, strict=True), 1):
        below, above = np.array((begin, end)), np.array((begin, end))
        below[1, :, dim], above[0, :, dim] = low, high
        slabs += below, above
        begin[:, dim], end[:, dim] = low, high
    corners = np.concatenate(slabs, axis=1)
    target, stop = corners[:, (corners[1] > corners[0]).all(axis=1)]
    chunks, start = np.empty((min(len(target), 1), 0), np.int64), np.zeros_like(target)
    return ChunkPlan(plan.shape, (Strided(None),) * rank, chunks, start[:, 0], start, stop - target, target)


def place_boxes(plan: ChunkPlan, places: Table, count: int) -> ChunkPlan:
    """Move box `i` of a plan to `places[i]` in a result of `count` boxes."""
    target = plan.target.copy()
    target[:, 0] = places[target[:, 0]]
    return replace(plan, shape=(count, *plan.shape[1:]), target=target)


@dataclass(frozen=True, eq=False)
class Runs:
    """Each run copies `length` rows from `start` in an array to `target` in the result."""

    start: Table
    length: Table
    target: Table

    def take(self, chosen: Table) -> "Runs":
        return Runs(self.start[chosen], self.length[chosen], self.target[chosen])


def plan_runs(selection: Selection, grid: ChunkGrid, runs: Runs, shape: Shape) -> ChunkPlan:
    """Plan runs of the selection's rows into a result of `shape`, which has rows like them."""
    origins = np.zeros((len(runs.start), len(selection.shape)), np.int64)
    high = origins + selection.shape
    origins[:, 0], high[:, 0] = runs.start, runs.length
    return _end_to_end(plan_boxes(Boxes(selection, shape, origins, np.zeros_like(origins), high), grid), runs.target)


def _end_to_end(plan: ChunkPlan, targets: Table) -> ChunkPlan:
    """Drop a plan's dimension of boxes: along the next one, box `i` starts at `targets[i]`."""
    shift, rows, target = targets[plan.target[:, 0]], plan.dims[1], plan.target[:, 1:].copy()
    if isinstance(rows, Indexed):
        _, first = np.unique(plan.start[:, 1], return_index=True)  # projections side by side share their points
        segment, within = expand(plan.count[first, 1])
        position = rows.position.copy()
        position[plan.start[first, 1][segment] + within] += shift[first][segment]
        rows = replace(rows, position=position)
    else:
        target[:, 0] += shift
    start, count = plan.start[:, 1:], plan.count[:, 1:]
    return ChunkPlan(plan.shape[1:], (rows, *plan.dims[2:]), plan.chunks, plan.row, start, count, target)


def split_stacked(plan: ChunkPlan, pitch: int) -> Iterator[tuple[int, ChunkPlan]]:
    """Divide the plan for arrays that were taken to lie `pitch` chunks apart along the first axis.

    Yields the number of each array that it touches, and that array's own plan. The chunks of `plan` are sorted.
    """
    chunks = plan.chunks.copy()
    levels, chunks[:, 0] = np.divmod(chunks[:, 0], pitch)
    plan, begins = replace(plan, chunks=chunks), np.flatnonzero(run_starts(levels)).tolist()
    for begin, end in zip(begins, [*begins[1:], len(levels)], strict=True):
        yield int(levels[begin]), plan.part(begin, end)
