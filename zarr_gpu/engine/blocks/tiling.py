"""Cuts an array into numbered blocks of whole stored objects, without ever listing them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid, GridAxis, RegularAxis, VaryingAxis
from zarr_gpu.tables import Shape

Box: TypeAlias = tuple[slice, ...]

# Decoding each source chunk this often on average is not worth a larger block to avoid.
_TOLERATED_DECODES = 1.5


def shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def within(box: Box, outer: Box) -> Box:
    """`box` in the coordinates of an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def whole_box(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def overlap(first: Box, second: Box) -> Box:
    """What lies in both. Along an axis on which they are apart, it is empty."""
    starts = [max(a.start, b.start) for a, b in zip(first, second, strict=True)]
    return tuple(slice(at, max(at, min(a.stop, b.stop))) for at, a, b in zip(starts, first, second, strict=True))


def box_text(box: Box) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in box)}]"


@dataclass(frozen=True)
class Tiling:
    """Blocks of whole cells of a grid, numbered in C order."""

    shape: Shape
    grid: ChunkGrid
    steps: Shape  # objects of the grid along each axis of a block

    @cached_property
    def objects(self) -> Shape:
        return self.grid.counts(self.shape)

    @cached_property
    def counts(self) -> Shape:
        return tuple(-(-objects // step) for objects, step in zip(self.objects, self.steps, strict=True))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def largest_shape(self) -> Shape:
        return _lengths(self.shape, self.grid, self.steps)

    def boxes(self) -> Iterator[tuple[int, Box]]:
        """Each block's number and box, in C order."""
        return ((number, self.box_at(number)) for number in range(self.count))

    def numbers_in(self, box: Box) -> Iterator[int]:
        """Of the blocks that reach into `box`, which is not empty."""
        corners = np.array([[part.start for part in box], [part.stop - 1 for part in box]], np.int64)
        first, last = self.grid.chunks_at(corners) // np.array(self.steps, np.int64)
        return map(self.number_of, itertools.product(*map(range, first.tolist(), (last + 1).tolist())))

    def box_at(self, number: int) -> Box:
        block = list[int]()
        for count in reversed(self.counts):
            number, index = divmod(number, count)
            block.insert(0, index)
        return self.box_of(tuple(block))

    def as_grid(self) -> ChunkGrid:
        """The grid whose cells are the blocks."""
        return ChunkGrid(tuple(map(_joined, self.grid.axes, self.steps, self.objects)))

    def number_of(self, block: Shape) -> int:
        number = 0
        for index, count in zip(block, self.counts, strict=True):
            number = number * count + index
        return number

    def box_of(self, block: Shape) -> Box:
        ends = tuple(index + 1 for index in block)
        return tuple(map(slice, self._corner(block), self._corner(ends)))

    def _corner(self, block: Shape) -> Iterator[int]:
        axes = zip(self.grid.axes, self.shape, self.counts, self.steps, block, strict=True)
        for axis, size, count, step, index in axes:
            yield size if index >= count else int(axis.start_of(np.array(index * step)))


def _joined(axis: GridAxis, step: int, count: int) -> GridAxis:
    if isinstance(axis, RegularAxis) or not count:
        return RegularAxis(axis.longest * step)
    lengths = np.add.reduceat(axis.length_of(np.arange(count)), np.arange(0, count, step))
    return VaryingAxis(tuple((length, 1) for length in lengths.tolist()))


def _lengths(shape: Shape, grid: ChunkGrid, steps: Shape) -> Shape:
    return tuple(min(step * unit, size) for step, unit, size in zip(steps, grid.largest_shape, shape, strict=True))


def items_with_halo(lengths: Shape, halo: Shape, shape: Shape) -> int:
    return math.prod(min(length + 2 * reach, size) for length, reach, size in zip(lengths, halo, shape, strict=True))


def choose_tiling(
    shape: Shape, grid: ChunkGrid, source_chunks: Shape, halo: Shape, usual_items: int, most_items: int
) -> Tiling:
    """Grows a block from one object of `grid`, along whichever axis saves most decoding of the source.

    With its halo it has up to `usual_items`, or up to `most_items` while it still cuts through many source chunks.
    """
    steps, objects, no_halo = (1,) * len(shape), grid.counts(shape), (0,) * len(shape)

    def items(steps: Shape) -> int:
        return items_with_halo(_lengths(shape, grid, steps), halo, shape)

    def decodes(steps: Shape, halo: Shape = halo) -> float:
        return math.prod(map(_decodes, _lengths(shape, grid, steps), shape, source_chunks, halo))

    def is_affordable(longer: Shape) -> bool:
        saves_much = decodes(steps, no_halo) > max(_TOLERATED_DECODES, decodes(longer, no_halo))
        return items(longer) <= (max(most_items, usual_items) if saves_much else usual_items)

    def saving(longer: Shape) -> float:
        return math.log(decodes(steps) / decodes(longer)) / math.log(math.prod(longer) / math.prod(steps))

    while all(shape):
        options = [*filter(is_affordable, _longer(steps, objects, grid.largest_shape, source_chunks))]
        if not options:
            break
        steps = max(options, key=saving)
    return Tiling(shape, grid, steps)


def _longer(steps: Shape, objects: Shape, units: Shape, source_chunks: Shape) -> Iterator[Shape]:
    """Along each axis, the fastest first: twice as long, and on to the next edge of a source chunk."""
    for axis in reversed(range(len(steps))):
        aligned = math.lcm(units[axis], source_chunks[axis]) // units[axis]
        for step in (2 * steps[axis], -(-steps[axis] // aligned) * aligned):
            if (step := min(step, objects[axis])) > steps[axis]:
                yield (*steps[:axis], step, *steps[axis + 1 :])


def _decodes(length: int, size: int, chunk: int, halo: int) -> float:
    """How often an item is decoded on average along one axis: the chunks around each cut are decoded again."""
    common = math.gcd(length, chunk)
    again = min(chunk, size) - common + 2 * -(-halo // common) * common
    return 1 + (-(-size // length) - 1) * min(again, size) / size
