"""The parts of a block that the user's function is given, one at a time."""

import itertools
import math
from typing import NamedTuple

from zarr_gpu.engine.blocks.tiling import Box, shape_of
from zarr_gpu.tables import Shape

# A smaller tile is not worth a call and a thread.
_LEAST_ITEMS = 1 << 16
# SciPy's filters slow down on larger tiles, and a halo is still a small part of this.
_MOST_ITEMS = 1 << 24
# They are quicker still on tiles of this size, which pays while those with their halos hold this many times the block.
_BEST_ITEMS, _MOST_OVERLAP = 1 << 21, 1.3
# Rows this much longer than the halo are cut first, so that their length is not round.
_LEAST_HALOS_TO_CUT_ROWS = 16


class Tile(NamedTuple):
    core: Box  # what is kept of the result
    window: Box  # what the function sees; within the array


def _tiles(spans: list[list[tuple[slice, slice]]]) -> list[Tile]:
    return [
        Tile(tuple(core for core, _ in parts), tuple(window for _, window in parts))
        for parts in itertools.product(*spans)
    ]


def whole_tile(box: Box, shape: Shape, halo: Shape) -> list[Tile]:
    """A window ends where the array does."""
    return _tiles([_even_spans(*axis, count=1) for axis in zip(box, shape, halo, strict=True)])


def host_tiles(box: Box, shape: Shape, halo: Shape, threads: int) -> list[Tile]:
    """Enough for the threads, and small enough for the processor's caches; cut where that adds least halo."""
    lengths, counts = shape_of(box), [1] * len(box)
    items = math.prod(lengths)
    while math.prod(counts) < max(threads, items / _BEST_ITEMS) and items >= 2 * _LEAST_ITEMS * math.prod(counts):
        axis = min(range(len(box)), key=lambda axis: (halo[axis] + 0.5) * counts[axis] / lengths[axis])
        if counts[-1] == 1 and 0 < halo[-1] * _LEAST_HALOS_TO_CUT_ROWS <= lengths[-1]:
            axis = -1
        if lengths[axis] < 2 * counts[axis] * max(2 * halo[axis], 1):
            break
        more = list(counts)
        more[axis] *= 2
        overlap = math.prod(1 + 2 * reach * (n - 1) / size for reach, n, size in zip(halo, more, lengths, strict=True))
        if overlap > _MOST_OVERLAP and math.prod(counts) >= max(threads, items / _MOST_ITEMS):
            break
        counts = more
    return _tiles(list(map(_even_spans, box, shape, halo, counts)))


def _even_spans(part: slice, size: int, halo: int, count: int) -> list[tuple[slice, slice]]:
    """A filter steps across rows, which is up to three times as slow if their length is round. So cuts are uneven."""
    inner = [part.start + (part.stop - part.start) * index // count for index in range(1, count)]
    cuts = [part.start, *(cut - (halo > 0 and index % 2 == 0) for index, cut in enumerate(inner)), part.stop]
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
