"""One write as tables: its chunks in the order in which they are stored, and what of the old data it covers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.job import Job
from zarr_gpu.limits import GiB
from zarr_gpu.plan.planner import ChunkPlan, Indexed
from zarr_gpu.tables import Flags, Shape, Table, expand, run_starts, sort_rows
from zarr_gpu.tuning import tuning

# Decoded size of the chunks being encoded, or the shards being merged, at one time. Each is in memory about twice.
HOST_BYTES = 2 * GiB


@dataclass(frozen=True, eq=False)
class WriteJob(Job):
    """The chunks of one write, in stored order, and which of them it covers.

    A row is a chunk. Lists have an item per depth: stored objects first, then inner shards, chunks last. A chunk or
    shard is covered if the write gives every item of it that lies within `bounds`.
    """

    bounds: Shape
    inside: Table  # each chunk's extent within `bounds`
    firsts: list[Table]  # the first row of each unit of that depth, and the number of rows
    covered: list[Flags]  # per row: whether its unit of that depth is covered
    overhangs: Flags  # (rows, rank): something around the row is covered only because `bounds` cuts it on that axis

    @cached_property
    def keys(self) -> list[str]:
        return self.context.keys(self.placement.objects[self.firsts[0][:-1]])

    @cached_property
    def needs_fill(self) -> Flags:
        """Whether the write leaves some of the chunk's items out, if only those past the array's edge."""
        return ~self.covered[-1] | (self.inside < self.shapes).any(axis=1)

    def stack_rows(self, most_bytes: int = HOST_BYTES) -> int:
        """How many chunks may share a stack."""
        if not self.context.can_stack_chunks:
            return 1
        return max(1, min(most_bytes, tuning.stack_bytes) // self.decoded_bytes.item(0))

    def shape_of(self, row: int) -> Shape:
        return tuple(self.shapes[row].tolist())

    def object_shape(self, row: int) -> Shape:
        grid = self.context.metadata.grid
        if grid.is_regular:
            return grid.largest_shape
        return tuple(grid.shapes_of(self.placement.objects[row : row + 1])[0].tolist())

    def index_shape(self, depth: int, row: int) -> Shape:
        """The entries along each axis of the row's shard of that depth."""
        return tuple(self.placement.index_shapes[depth][row].tolist())

    def units(self, depth: int, begin: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The number of each unit that has rows from `begin` to `end`, and those rows."""
        firsts = self.firsts[depth]
        low, high = int(firsts.searchsorted(begin, "right")), int(firsts.searchsorted(end))
        for number, (first, last) in enumerate(pairwise([begin, *firsts[low:high].tolist(), end]), low - 1):
            yield number, first, last


def fitting_in_memory(context: ArrayContext, depth: int) -> int:
    """How many chunks or shards of that depth the host may work on at once."""
    unit_bytes = math.prod(context.layout.grids[depth].largest_shape) * context.metadata.dtype.itemsize
    return max(1, HOST_BYTES // unit_bytes)


def make_write_job(context: ArrayContext, plan: ChunkPlan, bounds: Shape, whole_items: bool) -> WriteJob:
    """Put a plan's chunks in stored order, and find what it covers.

    `plan` has one projection in each chunk. Without `whole_items` only some record fields are written.
    """
    layout, limit = context.layout, np.array(bounds, np.int64)
    job = _in_stored_order(Job(context, plan))
    plan, placement = job.plan, job.placement
    origins, shapes = layout.grid.starts_of(plan.chunks), job.shapes
    inside = np.minimum(shapes, limit - origins)
    chunk_covered = _covers(plan, inside) & whole_items
    overhangs = (inside < shapes) & chunk_covered[:, None]
    firsts, covered = [], []
    for depth, grid in enumerate(layout.grids[:-1]):
        objects = list(placement.objects.T) or [np.zeros(1, np.int64)]  # a 0-d array has no coordinates
        first = np.flatnonzero(run_starts(*objects, *placement.entries[:depth]))
        shards, counts = grid.chunks_at(origins[first]), np.diff(first, append=len(origins))
        room, lengths = limit - grid.starts_of(shards), grid.shapes_of(shards)
        written = np.add.reduceat(inside.prod(axis=1) * chunk_covered, first)
        whole = written == np.minimum(room, lengths).prod(axis=1)
        overhangs |= ((room < lengths) & whole[:, None]).repeat(counts, axis=0)
        firsts.append(np.append(first, len(origins)))
        covered.append(whole.repeat(counts))
    firsts.append(np.arange(len(origins) + 1))
    write = WriteJob(context, plan, bounds, inside, firsts, [*covered, chunk_covered], overhangs)
    vars(write).update(placement=placement, shapes=shapes)  # the cached properties that are known already
    return write


def _in_stored_order(job: Job) -> Job:
    placement, count = job.placement, len(job.plan.chunks)
    if not placement.entries or count == 1:
        return job
    order, _ = sort_rows([*placement.objects.T, *placement.entries], count)
    return Job(job.context, job.plan.take(order))


def _covers(plan: ChunkPlan, inside: Table) -> Flags:
    """Whether each projection has as many distinct items as its chunk has `inside` the array."""
    covered = np.ones(len(inside), bool)
    picked = []
    for dim, kind in enumerate(plan.dims):
        if isinstance(kind, Indexed):
            picked.append((dim, kind, inside[:, list(kind.axes)].prod(axis=1)))
            covered &= plan.count[:, dim] >= picked[-1][2]
        elif kind.axis is not None:
            covered &= (plan.count[:, dim] if kind.step else 1) == inside[:, kind.axis]
    for dim, kind, needed in picked:
        rows = np.flatnonzero(covered)
        covered[rows] = _distinct_points(kind, plan.start[rows, dim], plan.count[rows, dim]) == needed[rows]
    return covered


def _distinct_points(picks: Indexed, start: Table, count: Table) -> Table:
    """How many different items each projection picks."""
    starts, leaders, segment_of_projection = np.unique(start, return_index=True, return_inverse=True)
    segment, within = expand(count[leaders])
    points = starts[segment] + within
    order, is_new = sort_rows([segment, *(column[points] for column in picks.local)], len(points))
    return np.bincount(segment[order[is_new]], minlength=len(starts))[segment_of_projection]
