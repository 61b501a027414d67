"""Applies the user's function to each block. Boxes and shapes here leave out the channel axis, unless they say so."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, new_block
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling, items_with_halo, shape_of, within
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.unreadable import unreadable
from zarr_gpu.engine.write.casts import assign
from zarr_gpu.imaging.tiles import Tile, around, fixed_tiles, host_tiles, whole_tile
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape
from zarr_gpu.threads import core_count, parallel_map

T = TypeVar("T")


@dataclass(frozen=True)
class Channels:
    """The axis that is never cut, in those arrays that have all `rank` axes."""

    axis: int | None
    rank: int

    def without(self, per_axis: tuple[T, ...]) -> tuple[T, ...]:
        if self.axis is None or len(per_axis) < self.rank:
            return per_axis
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]

    def count(self, shape: Shape) -> int:
        return 1 if self.axis is None or len(shape) < self.rank else shape[self.axis]

    def whole(self, box: Box, shape: Shape) -> Box:
        """`box` with all the channels of an array of `shape`."""
        if self.axis is None or len(shape) < self.rank:
            return box
        return (*box[: self.axis], slice(0, shape[self.axis]), *box[self.axis :])


@dataclass(frozen=True)
class Call:
    """How the function is called."""

    function: Callable[..., Any]
    channels: Channels
    halo: Shape
    block_shape: Shape | None
    pad: Any
    pass_region: bool
    framework: str | None
    threads: int | None
    may_cast: bool  # False: the user has not chosen the target's type, so the results must fit it


class MapJob(BlockJob):
    def __init__(self, call: Call, sources: Sequence[Source], target: StoredArray, device: str, room: int) -> None:
        self._call, self._sources, self.targets = call, sources, [target]
        self.device, self.framework = device, call.framework
        self.identity = call.channels, call.halo, call.block_shape, call.pad
        channels, metadata = call.channels, target.metadata
        self._shape = channels.without(metadata.shape)
        self.item_bytes = channels.count(metadata.shape) * metadata.dtype.itemsize
        self._input_bytes = sum(channels.count(source.shape) * source.dtype.itemsize for source in sources)
        self._reach = call.halo if call.block_shape is None else tuple(map(int.__sub__, call.block_shape, call.halo))
        item_bytes = max(self.item_bytes, self._input_bytes, 1)
        # Without any overlap, a block is held three times: as read, in tiles, and as the result.
        limits = usual_block_bytes(room) // item_bytes, room // 3 // item_bytes
        grid, chunks = ChunkGrid(channels.without(metadata.grid.axes)), channels.without(sources[0].chunks)
        self.tiling = choose_tiling(self._shape, grid, chunks, self._reach, *limits)

    @property
    def _target(self) -> StoredArray:
        return self.targets[0]

    def written_box(self, box: Box) -> Box:
        return self._call.channels.whole(box, self._target.metadata.shape)

    def held_bytes(self, depth: int) -> int:
        lengths = self.tiling.largest_shape
        input_bytes = items_with_halo(lengths, self._reach, self._shape) * self._input_bytes
        return (depth + 2) * input_bytes + (depth + 1) * math.prod(lengths) * self.item_bytes

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        outer = around(self._tiles(box, None))
        return [(source, self._call.channels.whole(outer, source.shape)) for source in self._sources]

    def _tiles(self, box: Box, host_threads: int | None) -> list[Tile]:
        if self._call.block_shape is not None:
            return fixed_tiles(box, self._shape, self._call.halo, self._call.block_shape)
        if host_threads is None:
            return whole_tile(box, self._shape, self._call.halo)
        return host_tiles(box, self._shape, self._call.halo, host_threads)

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        """Results are copied out at once, so the function may reuse the array that it returns."""
        channels, metadata = self._call.channels, self._target.metadata
        threads = None if gpu is not None else self._call.threads or core_count()
        tiles, whole = self._tiles(box, threads), self.written_box(box)
        outer, block = around(tiles), new_block(shape_of(whole), metadata.dtype, gpu)

        def apply(tile: Tile) -> None:
            windows = [each[(*channels.whole(within(tile.window, outer), each.shape), ...)] for each in values]
            # Windows overlap, and the function may change its arguments.
            arguments = [self._padded(each if len(tiles) == 1 else each.copy(), gpu) for each in windows]
            out = block[(*channels.whole(within(tile.core, box), metadata.shape), ...)]
            self._apply(arguments, tile, out)

        parallel_map(apply, tiles, threads or 1)
        return [Write(self._target, whole, block)]

    def _padded(self, window: Any, gpu: Gpu | None) -> Any:
        shape = self._seen_shape(self._call.channels.without(window.shape), window.shape)
        if shape == window.shape:
            return window
        xp, pad = gpu.xp if gpu is not None and is_device_array(window) else np, self._call.pad
        widths = [(0, wanted - length) for wanted, length in zip(shape, window.shape, strict=True)]
        return xp.pad(window, widths, pad) if isinstance(pad, str) else xp.pad(window, widths, constant_values=pad)

    def _seen_shape(self, window_shape: Shape, like: Shape) -> Shape:
        """With the channels of an array of shape `like`."""
        box = tuple(slice(0, length) for length in self._call.block_shape or window_shape)
        return shape_of(self._call.channels.whole(box, like))

    def _apply(self, arguments: list[Any], tile: Tile, out: Any) -> None:
        call = self._call
        try:
            keywords = {"region": tile.window} if call.pass_region else {}
            with unreadable(self._target):
                returned = call.function(*(export(argument, call.framework) for argument in arguments), **keywords)
            result = self._checked(returned, tile)
        except Exception as error:
            where = ", ".join(f"{part.start}:{part.stop}" for part in tile.window)
            error.add_note(f"while computing [{where}] of {self._target.name}")
            raise
        assign(out, result[(*call.channels.whole(within(tile.core, tile.window), result.shape), ...)])
        if result is not returned and is_device_array(result) and call.framework != "torch":
            gpu_of(result).synchronize()  # its owner may reuse the memory on a stream that we do not know

    def _checked(self, returned: Any, tile: Tile) -> Any:
        if not hasattr(returned, "shape"):
            raise TypeError(f"the function must return an array, not {type(returned).__name__}")
        result, metadata = as_array(returned), self._target.metadata
        if result.shape != (wanted := self._seen_shape(shape_of(tile.window), metadata.shape)):
            raise ValueError(
                f"the function returned shape {result.shape}, and with the halo it must be {wanted}; "
                "for other channels, give channel_axis and the target's shape"
            )
        if not (self._call.may_cast or np.can_cast(result.dtype, metadata.dtype)):
            raise TypeError(
                f"the function returned {result.dtype}, which does not fit the source's {metadata.dtype}; "
                "give the target's dtype"
            )
        return result
