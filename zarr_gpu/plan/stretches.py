"""Cuts one dimension of a result at the chunk boundaries. A plan is the product of its dimensions' stretches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid, GridAxis
from zarr_gpu.plan.pieces import Picks, Run
from zarr_gpu.plan.selection import Line, Selection
from zarr_gpu.tables import Table, expand, sort_rows


class Strand(NamedTuple):
    """Dimensions of a result that can be planned apart from the others, and the array axes that vary with them."""

    dims: range
    axes: tuple[int, ...]
    line: Line | None  # where one axis follows a line


@dataclass(frozen=True, eq=False)
class Stretches:
    """A row per part of a dimension that lies in one chunk, in the terms of `Plan`."""

    dim: Run | Picks
    owner: Table  # the box that it belongs to; sorted
    chunks: dict[int, Table]  # by array axis
    start: Table
    count: Table
    target: Table


def strands_of(selection: Selection) -> list[Strand]:
    """In the result's order, with the axes that an integer fixes last."""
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


def line_stretches(grid_axis: GridAxis, axis: int, first: Table, step: int, length: Table) -> Stretches:
    """For lines of `length` (at least 1) items from each coordinate in `first`."""
    if step == 1:
        low, end = grid_axis.chunk_at(first), first + length
        owner, within = expand(grid_axis.chunk_at(end - 1) - low + 1)
        chunks, first = low[owner] + within, first[owner]
        origin = grid_axis.start_of(chunks)
        begin = np.maximum(origin, first)
        count = np.minimum(origin + grid_axis.length_of(chunks), end[owner]) - begin
        return Stretches(Run(axis), owner, {axis: chunks}, begin - origin, count, begin - first)
    owner, chunks = _chunks_crossed(grid_axis, first, step, length)
    first, origin = first[owner], grid_axis.start_of(chunks)
    near, far = (origin, origin + grid_axis.length_of(chunks) - 1)[:: 1 if step > 0 else -1]
    target = np.maximum(-((first - near) // step), 0)
    count = np.minimum((far - first) // step + 1, length[owner]) - target
    start, used = first + target * step - origin, count > 0
    return Stretches(Run(axis, step), owner[used], {axis: chunks[used]}, start[used], count[used], target[used])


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


def point_stretches(
    grid: ChunkGrid,
    axes: tuple[int, ...],
    coordinates: Sequence[Table],
    boxes: tuple[Table, Table] | None = None,
) -> Stretches:
    """`boxes` has each point's box and its position in it; otherwise there is one, and positions count up."""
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
    return Stretches(Picks(axes, local, position), owner, touched, start, count, zeros)


def still_stretches(length: Table) -> Stretches:
    """For a dimension along which no axis moves."""
    zeros = np.zeros_like(length)
    return Stretches(Run(None), np.arange(len(length)), {}, zeros, length, zeros)
