"""Plans a batch of equal boxes, so that a chunk is decoded once however many of them it serves."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.planner import (
    ChunkPlan,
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
from zarr_gpu.tables import Shape, Table, expand, offsets_of, sort_rows

# Further out, the sum of an origin and a length could overflow.
_FARTHEST = 1 << 62


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes in the result of a selection. `low` and `high` bound the part of each that lies inside it."""

    selection: Selection
    shape: Shape
    origins: Table
    low: Table
    high: Table

    @classmethod
    def within(cls, selection: Selection, origins: Any, shape: Iterable[int], may_overhang: bool) -> "Boxes":
        """A shape shorter than the rank means the trailing axes; the others are taken whole."""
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


def _origins(origins: Any, rank: int) -> Table:
    table = np.asarray(origins)
    if table.shape == (0,):
        return np.empty((0, rank), np.int64)
    if table.dtype.kind not in "iu" or table.shape[1:] != (rank,):
        raise ValueError(f"origins must be integers of shape (n, {rank}), not {table.dtype} of shape {table.shape}")
    if table.size and max(int(table.max()), -int(table.min())) > _FARTHEST:
        raise IndexError(f"origins must lie within {_FARTHEST} of zero")
    return table.astype(np.int64)


def plan_boxes(boxes: Boxes, grid: ChunkGrid) -> ChunkPlan:
    """The parts inside the array. The plan's first dimensions are those of the result."""
    strands = strands_of(boxes.selection)
    if any(len(strand.dims) > 1 for strand in strands):
        raise UnsupportedError("boxes cannot be read from a view whose index arrays have several dimensions")
    shape = boxes.result_shape + (1,) * (len(strands) - len(boxes.shape))
    inside = np.flatnonzero((boxes.high > boxes.low).all(axis=1))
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
    low, length, first = np.zeros_like(inside), np.ones_like(inside), np.zeros_like(inside)
    for dim in strand.dims:
        low = boxes.low[inside, dim]
        length, first = boxes.high[inside, dim] - low, boxes.origins[inside, dim] + low
    if strand.line is not None:
        (axis,), (start, step, _) = strand.axes, strand.line
        found = line_segments(grid.axes[axis], axis, start + step * first, step, length)
    elif strand.axes:
        box, within = expand(length)
        coordinates = [column[first[box] + within] for column in strand_coordinates(boxes.selection, strand)]
        return point_segments(grid, strand.axes, coordinates, (box, low[box] + within))
    else:
        found = still_segments(length)
    return replace(found, target=found.target + low[found.owner])


def _product(columns: list[Segments], box_count: int) -> list[Table]:
    """Every combination of one segment of each dimension within a box, as rows of each dimension's segments."""
    counts = [np.bincount(column.owner, minlength=box_count) for column in columns]
    box, rest = expand(np.prod(counts, axis=0))
    chosen = []
    for count in counts[::-1]:
        rest, within = np.divmod(rest, count[box])
        chosen.append(offsets_of(count)[box] + within)
    return chosen[::-1]


def plan_padding(boxes: Boxes, plan: ChunkPlan) -> ChunkPlan:
    """The rest of `plan`'s result, as projections of one chunk that is never read."""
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
