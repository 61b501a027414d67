"""Copies the values of one array into another."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.engine.blocks.occupancy import occupied_boxes
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, blocks_of, room_bytes, stream_blocks, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source
from zarr_gpu.engine.blocks.tiling import Box, choose_tiling
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.chunks import has_null_fill
from zarr_gpu.tuning import tuning


class CopyJob(BlockJob):
    def __init__(self, source: Source, target: ArrayContext, is_new: bool, device: str, room: int) -> None:
        """A target that `is_new` holds nothing but what this job has written."""
        self._source, self.targets, self._is_new, self.device = source, [target], is_new, device
        self.item_bytes = max(source.dtype.itemsize, 1)
        limits = usual_block_bytes(room) // self.item_bytes, room // self.item_bytes
        self.tiling = choose_tiling(
            source.shape, target.metadata.grid, source.chunks, (0,) * len(source.shape), *limits
        )

    def boxes(self) -> Iterator[tuple[int, Box]]:
        return self.tiling.boxes() if self._occupied is None else iter(self._occupied)

    @cached_property
    def _occupied(self) -> list[tuple[int, Box]] | None:
        """The blocks that have stored chunks, or None if all must be copied or a listing would not pay."""
        source, target = self._source, self.targets[0]
        if not (self._is_new and isinstance(source, StoredSource) and source.is_whole):
            return None
        if self.tiling.count <= 1 and math.prod(source.context.layout.grid.counts(source.shape)) <= tuning.plan_chunks:
            return None
        old, new = source.context.metadata.fill, target.metadata.fill
        if source.field is not None or source.context.options.missing == "raise" or target.options.write_empty_chunks:
            return None
        if has_null_fill(target) and not has_null_fill(source.context):
            return None
        return occupied_boxes(source.context, self.tiling, target.layout.grid) if _is_same_fill(old, new) else None

    def held_bytes(self, depth: int) -> int:
        return (2 * depth + 1) * math.prod(self.tiling.largest_shape) * self.item_bytes

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return [(self._source, box)]

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        return [Write(self.targets[0], box, values[0])]


def _is_same_fill(old: Any, new: Any) -> bool:
    if old.dtype == new.dtype and not old.dtype.hasobject:
        return bool(old.tobytes() == new.tobytes())
    if old.dtype.kind in "biuf" and new.dtype.kind in "biuf":
        return not any(old.tobytes() + new.tobytes()) or repr(old.item()) == repr(new.item())
    return bool(old.dtype == new.dtype and repr(old.item()) == repr(new.item()))


def fill_new_array(context: ArrayContext, data: Any) -> None:
    """Writes the values of an array that is being built, from something that is not in memory."""
    device = context.options.device
    jobs = [CopyJob(block_source(data), context, True, device, room_bytes(None, resolve(device)))]
    stream_blocks(jobs, blocks_of(jobs))
