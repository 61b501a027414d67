"""The parts of a block that the user's function is given, one at a time."""

import itertools
import math
from typing import NamedTuple

from zarr_gpu.engine.blocks.tiling import Box, shape_of
from zarr_gpu.tables import Shape

# A smaller tile is not worth a call and a thread.
_LEAST_ITEMS = 1 << 16


class Tile(NamedTuple):
    core: Box  # what is kept of the result
    window: Box  # what the function sees; within the array


def _tiles(spans: list[list[tuple[slice, slice]]]) -> list[Tile]:
    return [
        Tile(tuple(core for core, _ in parts), tuple(window for _, window in parts))
        for parts in itertools.product(*spans)
    ]


def even_tiles(box: Box, shape: Shape, halo: Shape, wanted: int) -> list[Tile]:
    """About `wanted` tiles, cut where that adds least halo. A window ends where the array does."""
    lengths, counts = shape_of(box), [1] * len(box)
    while math.prod(counts) < wanted and math.prod(lengths) >= 2 * _LEAST_ITEMS * math.prod(counts):
        axis = min(range(len(box)), key=lambda axis: (halo[axis] + 0.5) * counts[axis] / lengths[axis])
        if lengths[axis] < 2 * counts[axis] * max(2 * halo[axis], 1):
            break
        counts[axis] *= 2
    return _tiles(list(map(_even_spans, box, shape, halo, counts)))


def _even_spans(part: slice, size: int, halo: int, count: int) -> list[tuple[slice, slice]]:
    cuts = [part.start + (part.stop - part.start) * index // count for index in range(count + 1)]
    return [(slice(a, b), slice(max(a - halo, 0), min(b + halo, size))) for a, b in itertools.pairwise(cuts)]


def fixed_tiles(box: Box, shape: Shape, halo: Shape, window_shape: Shape) -> list[Tile]:
    """Those that reach into `box`, of one grid over the whole array, so that results do not depend on the blocks.

    At the array's edge a window moves inwards. It is short only along an axis that is shorter than it.
    """
    return _tiles(list(map(_fixed_spans, box, shape, halo, window_shape)))


def _fixed_spans(part: slice, size: int, halo: int, length: int) -> list[tuple[slice, slice]]:
    if size <= length:
        return [(part, slice(0, size))]
    step, spans = length - 2 * halo, []
    for start in range(part.start // step * step, part.stop, step):
        first = min(max(start - halo, 0), size - length)
        spans.append((slice(max(start, part.start), min(start + step, part.stop)), slice(first, first + length)))
    return spans


def around(tiles: list[Tile]) -> Box:
    """The box that holds all their windows."""
    return tuple(slice(a.start, b.stop) for a, b in zip(tiles[0].window, tiles[-1].window, strict=True))
