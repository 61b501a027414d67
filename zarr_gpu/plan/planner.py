"""Plans a selection."""

import math
from itertools import product

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.pieces import Plan, Run
from zarr_gpu.plan.selection import Selection
from zarr_gpu.plan.stretches import (
    Strand,
    Stretches,
    line_stretches,
    point_stretches,
    still_stretches,
    strand_coordinates,
    strands_of,
)
from zarr_gpu.tables import Shape

# A box that touches no more is planned with Python's integers, in less time than NumPy's calls take to start.
FEW_CHUNKS = 32


def plan_selection(selection: Selection, grid: ChunkGrid) -> Plan:
    """Each chunk has one piece. The cost follows the chunks touched and the index arrays, never the grid."""
    if not selection.size:
        return empty_plan((0,), len(grid.axes))
    # A plan has at least one dimension, so that indexing its result always gives a view.
    strands = strands_of(selection) or [Strand(range(0), (), None)]
    shape = tuple(math.prod(selection.shape[strand.dims.start : strand.dims.stop]) for strand in strands)
    if (plan := _plan_small_box(strands, shape, grid)) is not None:
        return plan
    columns = [_stretches(selection, strand, length, grid) for strand, length in zip(strands, shape, strict=True)]
    total = math.prod(len(column.start) for column in columns)
    chunks, pieces = np.empty((total, len(grid.axes)), np.int64), np.empty((3, total, len(columns)), np.int64)
    before = 1
    for dim, column in enumerate(columns):
        split = (before, len(column.start), total // before // len(column.start), -1)
        pieces.reshape(3, *split)[..., dim] = np.array((column.start, column.count, column.target))[:, None, :, None]
        for axis, coordinates in column.chunks.items():
            chunks.reshape(split)[..., axis] = coordinates[:, None]
        before *= len(column.start)
    return Plan(shape, tuple(column.dim for column in columns), chunks, np.arange(total), *pieces)


def _plan_small_box(strands: list[Strand], shape: Shape, grid: ChunkGrid) -> Plan | None:
    if not grid.is_regular:
        return None
    runs, cuts, total = [], [], 1
    for (_, axes, line), size in zip(strands, shape, strict=True):
        if line is None or line.step <= 0:
            return None
        own: list[Shape] = []
        (axis,), done = axes, 0
        length = grid.largest_shape[axis]
        while done < size and total * len(own) <= FEW_CHUNKS:
            chunk, start = divmod(line.start + done * line.step, length)
            count = min(-((start - length) // line.step), size - done)
            own.append((chunk, start, count, done))
            done += count
        if (total := total * len(own)) > FEW_CHUNKS:
            return None
        runs.append(Run(axis, line.step))
        cuts.append(own)
    cells, *pieces = np.array([*product(*cuts)], np.int64).transpose(2, 0, 1).copy()
    chunks = cells.take(sorted(range(len(shape)), key=lambda dim: strands[dim].axes), axis=1)
    return Plan(shape, tuple(runs), chunks, np.arange(total), *pieces)


def empty_plan(shape: Shape, rank: int) -> Plan:
    pieces = np.empty((0, len(shape)), np.int64)
    dims = (Run(None),) * len(shape)
    return Plan(shape, dims, np.empty((0, rank), np.int64), np.empty(0, np.int64), pieces, pieces, pieces)


def _stretches(selection: Selection, strand: Strand, length: int, grid: ChunkGrid) -> Stretches:
    if strand.line is not None:
        (axis,), (start, step, _) = strand.axes, strand.line
        return line_stretches(grid.axes[axis], axis, np.array([start]), step, np.array([length]))
    if strand.axes:
        return point_stretches(grid, strand.axes, strand_coordinates(selection, strand))
    return still_stretches(np.array([length]))
