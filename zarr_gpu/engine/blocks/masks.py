"""Masks that choose millions of items. A planned point takes about 100 bytes, so these go a box at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.sources import boxes_of
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.results import gpu_for, prepare_selection
from zarr_gpu.engine.write.assign import naming_target, write_selection
from zarr_gpu.engine.write.values import assignable, broadcast, whole_on_host
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.selection import Selection, numpy_index
from zarr_gpu.tables import Flags, Table
from zarr_gpu.tuning import tuning

# Each part of a large chunk or shard has it decoded or rewritten again.
_MOST_PARTS = 16
# Planning a point takes longer than reading this many bytes of its neighbours.
_BYTES_PER_POINT = 64


@dataclass(frozen=True, eq=False)
class LargeMask:
    """`mask` has the shape of `selection`, which names no item twice, and `count` true items."""

    context: ArrayContext
    selection: Selection
    mask: Flags
    count: int

    def read(self) -> Any:
        context, dtype = self.context, self.context.metadata.dtype
        values = np.empty(self.count, dtype)
        for box, chosen, positions in self._boxes(context.layout.grid):
            is_dense = len(positions) * _BYTES_PER_POINT >= chosen.size * dtype.itemsize
            if is_dense and context.options.missing == "fill":
                values[positions] = self._on_host(self._part(box))[chosen]
            else:
                values[positions] = self._on_host(self._part(box, chosen))
        gpu = gpu_for(context, dtype)
        return values if gpu is None else gpu.upload(values)

    def write(self, values: Any) -> None:
        context, shape = self.context, (self.count,)
        with naming_target(context):
            values = assignable(values, context.metadata.dtype, Selection.whole(shape))
            values = whole_on_host(broadcast(values, shape))
        for box, chosen, positions in self._boxes(context.metadata.grid):
            if len(positions) == chosen.size:
                write_selection(context, self._part(box), values[positions].reshape(chosen.shape))
            else:
                write_selection(context, self._part(box, chosen), values[positions])

    def _part(self, box: Box, chosen: Flags | None = None) -> Selection:
        part = self.selection.then(numpy_index(box, self.selection.shape))
        return part if chosen is None else part.then(numpy_index(chosen, part.shape))

    def _on_host(self, selection: Selection) -> Any:
        return prepare_selection(self.context, selection, to_host=True).run()

    def _boxes(self, grid: ChunkGrid) -> Iterator[tuple[Box, Flags, Table]]:
        """Each box that has points, its part of the mask, and where its points come among all."""
        counts = np.count_nonzero(self.mask, axis=-1, keepdims=True)
        following = counts.cumsum().reshape(counts.shape) - counts  # the position of each line's next point
        for box in boxes_of(self.selection, grid, tuning.mask_box_items, most_parts=_MOST_PARTS):
            chosen, starts = self.mask[box], following[box[:-1]]
            if chosen.any():
                counts = np.count_nonzero(chosen, axis=-1, keepdims=True)
                positions = (starts.ravel() - counts.cumsum() + counts.ravel()).repeat(counts.ravel())
                positions += np.arange(len(positions))
                starts += counts
                yield box, chosen, positions
