"""Writes every level of a pyramid in one pass over the source.

Each block of a level covers whole blocks of the level below, and those are visited depth first. So one block of
each level is being filled at a time, and every stored object is written once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, new_block
from zarr_gpu.engine.blocks.tiling import Box, Tiling, choose_tiling, shape_of, within
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.imaging.ome.downsample import downsample, reduced
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape


class PyramidJob(BlockJob):
    """Its blocks depend on each other, so they must all run here, in order."""

    def __init__(
        self, source: Source, levels: Sequence[StoredArray], factors: Sequence[Shape], labels: bool, room: int
    ) -> None:
        """`factors[k]` lead from level k to the next."""
        self._source, self.targets, self._factors, self._labels = source, levels, factors, labels
        self._shapes = [level.metadata.shape for level in levels]
        self.device, self.item_bytes = levels[0].options.device, source.dtype.itemsize
        # Even a block that grows for the source's chunks leaves most of the room to the other levels.
        rank, limits = len(source.shape), (usual_block_bytes(room) // self.item_bytes, room // 3 // self.item_bytes)
        grid = ChunkGrid.regular(self._aligned(0, (1,) * rank))
        self.tiling = choose_tiling(source.shape, grid, source.chunks, (0,) * rank, *limits)
        self._block_shapes = [self.tiling.largest_shape]
        for level, factor in enumerate(factors, 1):
            self._block_shapes.append(self._aligned(level, reduced(self._block_shapes[-1], factor)))
        self._filling: dict[int, Any] = {}  # by level

    def _aligned(self, level: int, least: Shape) -> Shape:
        """The smallest multiple that holds whole objects and whole pairs, or else all of the axis."""
        stored = self.targets[level]
        if not stored.metadata.grid.is_regular:
            raise UnsupportedError(f"{stored.name}: the levels of a pyramid need chunks and shards of one shape")
        pairs = self._factors[level] if level < len(self._factors) else least
        lengths = map(math.lcm, least, stored.metadata.grid.largest_shape, pairs)
        return tuple(map(min, lengths, self._shapes[level]))

    def boxes(self) -> Iterator[tuple[int, Box]]:
        top = len(self.targets) - 1
        return enumerate(self._under(top, tuple(slice(0, size) for size in self._shapes[top])))

    def _under(self, level: int, region: Box) -> Iterator[Box]:
        """The blocks of level 0 that make up a region of whole blocks of this level."""
        grid = ChunkGrid.regular(self._block_shapes[level])
        for _, part in Tiling(shape_of(region), grid, (1,) * len(region)).boxes():
            box = tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(part, region, strict=True))
            if level == 0:
                yield box
            else:
                axes = zip(box, self._factors[level - 1], self._shapes[level], self._shapes[level - 1], strict=True)
                below = tuple(slice(a.start * f, a.stop * f if a.stop < end else n) for a, f, end, n in axes)
                yield from self._under(level - 1, below)

    def held_bytes(self, depth: int) -> int:
        first, *others = (math.prod(shape) * self.item_bytes for shape in self._block_shapes)
        return (2 * depth + 1) * first + (depth + 1) * max(others, default=0) + sum(others)

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return [(self._source, box)]

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        writes = [Write(self.targets[0], box, values[0].astype(self.targets[0].metadata.dtype, copy=False))]
        for level, factors in enumerate(self._factors, 1):
            _, below, block = writes[-1]
            axes = zip(below, factors, self._shapes[level], strict=True)
            part = tuple(slice(a.start // f, min(-(-a.stop // f), size)) for a, f, size in axes)
            if not all(shape_of(part)):  # an odd edge that this level leaves out
                break
            whole = self._block_around(level, part)
            if level not in self._filling:
                self._filling[level] = new_block(shape_of(whole), block.dtype, gpu)
            block = block[tuple(slice(length * f) for length, f in zip(shape_of(part), factors, strict=True))]
            downsample(block, self._filling[level][within(part, whole)], factors, self._labels)
            if any(a.stop != b.stop for a, b in zip(part, whole, strict=True)):
                break
            writes.append(Write(self.targets[level], whole, self._filling.pop(level)))
        return writes

    def _block_around(self, level: int, part: Box) -> Box:
        axes = zip(part, self._block_shapes[level], self._shapes[level], strict=True)
        return tuple(slice(a.start // n * n, min((a.start // n + 1) * n, size)) for a, n, size in axes)
