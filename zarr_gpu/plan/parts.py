"""Cuts a selection of very many chunks into parts, since a plan takes some hundred bytes for each."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid, GridAxis
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.plan.selection import Line, Selection
from zarr_gpu.plan.stretches import strands_of
from zarr_gpu.tables import Table

# About 100 MiB of tables and keys, and still tens of waves of the smallest chunks.
PART_CHUNKS = 1 << 18

#: A box of the selection's result, and what it selects.
Part = tuple[tuple[slice, ...], Selection]


def split_selection(selection: Selection, grids: Sequence[ChunkGrid]) -> Iterator[Part] | None:
    """None for a selection that needs no parts. `grids` are the array's, from stored objects down to chunks.

    Slices are cut between stored objects, so that each is still read from one version, and written once.
    """
    if selection.size <= PART_CHUNKS:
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
    if math.prod(counts) <= PART_CHUNKS + tables:
        return None
    room, steps = PART_CHUNKS, list[int]()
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
