"""Rates an array's layout: whether a GPU decodes it, what a crop costs in it, and which would be better."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.job import ReadJob, Target
from zarr_gpu.engine.route import Route, choose_route
from zarr_gpu.hierarchy.new_layout import CHUNK_BYTES
from zarr_gpu.limits import GiB, KiB
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import numpy_index
from zarr_gpu.tables import Shape

# The read whose route stands for an array's: enough to fill a GPU, and quick to plan.
_LARGE_READ_CHUNKS, _LARGE_READ_BYTES = 4096, 1 * GiB
# A chunk costs as much as decoding this many more bytes would, and much smaller ones also compress worse.
CHUNK_OVERHEAD_BYTES = 32 * KiB


def doublings(start: Shape, *limits: Shape) -> Iterator[Shape]:
    """Yield `start`, and then shapes with one axis after another doubled, the last first, up to each limit."""
    lengths = list(map(min, start, limits[-1]))
    yield tuple(lengths)
    for limit in limits:
        ends = list(map(min, limit, limits[-1]))
        while short := [axis for axis in reversed(range(len(ends))) if lengths[axis] < ends[axis]]:
            for axis in short:
                lengths[axis] = min(2 * lengths[axis], ends[axis])
                yield tuple(lengths)


def large_read_route(context: ArrayContext, decode: str) -> Route:
    """Return the route that a large read would take on a machine with a GPU. The array must not be empty."""
    grid, shape, dtype = context.layout.grid, context.metadata.shape, context.metadata.dtype

    def is_small(block: Shape) -> bool:
        chunks = math.prod(grid.counts(block))
        return chunks <= _LARGE_READ_CHUNKS and math.prod(block) * dtype.itemsize <= _LARGE_READ_BYTES

    blocks = doublings(tuple(grid.shapes_of(np.zeros((1, len(shape)), np.int64))[0].tolist()), shape)
    block = [next(blocks), *takewhile(is_small, blocks)][-1]
    plan = plan_selection(numpy_index(tuple(map(slice, block)), shape), grid)
    if decode != context.options.decode:
        context = replace(context, options=replace(context.options, decode=decode))
    return choose_route(None, [ReadJob(context, plan, Target(np.broadcast_to(np.empty((), dtype), plan.shape)))])


class CropCost(NamedTuple):
    """The cost of reading one crop, averaged over all the positions where it fits."""

    chunks: float
    decoded_bytes: float

    @property
    def total(self) -> float:
        return self.decoded_bytes + self.chunks * CHUNK_OVERHEAD_BYTES


def crop_cost(shape: Shape, chunk_shape: Sequence[int], crop: Shape, item_bytes: int) -> CropCost:
    chunks = math.prod(map(_chunks_touched, shape, chunk_shape, crop))
    return CropCost(chunks, chunks * math.prod(chunk_shape) * item_bytes)


def _chunks_touched(size: int, length: int, crop: int) -> float:
    """Return the mean number of chunks of `length` that a crop touches, along an axis of `size`."""

    def chunk_numbers_below(stop: int) -> int:
        """Return the sum of `position // length` over `range(stop)`."""
        whole, rest = divmod(stop, length)
        return length * whole * (whole - 1) // 2 + whole * rest

    origins = size - crop + 1
    last = chunk_numbers_below(size) - chunk_numbers_below(crop - 1)
    return 1 + (last - chunk_numbers_below(origins)) / origins


def best_chunks(shape: Shape, crop: Shape, item_bytes: int) -> Shape:
    """Choose chunks for a crop, by doubling the axis that saves most while a chunk stays of a size for a GPU."""

    def cost(lengths: Shape) -> float:
        return crop_cost(shape, lengths, crop, item_bytes).total

    best = (1,) * len(shape)
    while True:
        longer = [
            (*best[:axis], _longer(best[axis], size, crop[axis]), *best[axis + 1 :]) for axis, size in enumerate(shape)
        ]
        fitting = [lengths for lengths in reversed(longer) if math.prod(lengths) * item_bytes <= CHUNK_BYTES]
        if (choice := min([best, *fitting], key=cost)) == best:
            return best
        best = choice


def _longer(length: int, size: int, crop: int) -> int:
    """Return the next length to try. An axis that every crop spans is cut evenly, which leaves little padding."""
    if crop < size:
        return min(2 * length, size)
    return min((part for shift in range(size.bit_length()) if (part := -(-size >> shift)) > length), default=size)
