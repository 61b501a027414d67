"""Copies the values of one array into another."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, blocks_of, room_bytes, stream_blocks, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, StoredSource, block_source
from zarr_gpu.engine.blocks.tiling import Box, Tiling, choose_tiling
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import BadIndex, Objects, Spans, all_objects, stored_chunks
from zarr_gpu.engine.write.chunks import has_null_fill
from zarr_gpu.errors import CorruptChunkError, StoreError, UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape, Table, run_starts
from zarr_gpu.tuning import tuning

# A shard that takes this many times less than its values may be mostly empty, which is worth reading its index for.
_SPARSE_RATIO = 16


def occupied_boxes(source: ArrayContext, tiling: Tiling, cells: ChunkGrid) -> list[tuple[int, Box]] | None:
    """By rising number, each cut down to whole `cells` around what is stored; None if there is no telling."""
    spans: dict[Shape, tuple[Shape, Shape]] = {}
    shape, steps = np.array(tiling.shape), np.array(tiling.steps)
    try:
        for origins, lengths in _stored_extents(source):
            last = cells.chunks_at(origins + np.minimum(lengths, shape - origins) - 1)
            starts = cells.starts_of(cells.chunks_at(origins))
            stops = cells.starts_of(last) + np.minimum(cells.shapes_of(last), shape - cells.starts_of(last))
            tables = (
                tiling.grid.chunks_at(starts) // steps,
                tiling.grid.chunks_at(stops - 1) // steps + 1,
                starts,
                stops,
            )
            for first, end, start, stop in zip(*(table.tolist() for table in tables), strict=True):
                for block in itertools.product(*map(range, first, end)):
                    known_start, known_stop = spans.get(block, (start, stop))
                    spans[block] = tuple(map(min, start, known_start)), tuple(map(max, stop, known_stop))
    except (UnsupportedError, StoreError, CorruptChunkError):  # a read may get by, or will say what is wrong
        return None
    return [(tiling.number_of(block), _clipped(tiling.box_of(block), *spans[block])) for block in sorted(spans)]


def _clipped(box: Box, starts: Shape, stops: Shape) -> Box:
    return tuple(
        slice(max(a.start, start), min(a.stop, stop)) for a, start, stop in zip(box, starts, stops, strict=True)
    )


def _stored_extents(source: ArrayContext) -> Iterator[tuple[Table, Table]]:
    """The origins and shapes of boxes that hold all that is stored."""
    grid, is_sharded = source.metadata.grid, bool(source.layout.levels)
    for objects in all_objects(source, with_sizes=is_sharded):
        shapes = grid.shapes_of(objects.coordinates)
        is_sparse = is_sharded & (objects.sizes < shapes.prod(axis=1) * source.metadata.dtype.itemsize / _SPARSE_RATIO)
        yield from _chunk_extents(source, objects.take(is_sparse))
        yield grid.starts_of(objects.coordinates[~is_sparse]), shapes[~is_sparse]


def _chunk_extents(source: ArrayContext, shards: Objects) -> Iterator[tuple[Table, Table]]:
    """Around the chunks of each shard."""
    spans = Spans.of(source, shards)
    with source.store.snapshot() as reader:
        for found in stored_chunks(source, reader, spans):
            if isinstance(found, BadIndex):
                raise CorruptChunkError(found.cause)
            runs = np.flatnonzero(run_starts(found.object))
            origins = np.minimum.reduceat(found.origins, runs)
            yield origins, np.maximum.reduceat(found.origins, runs) - origins + source.layout.grid.largest_shape
    if spans.changed.any():
        raise StoreError(f"{source.name}: a shard has just been replaced")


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
        """Known where what is absent from the source may be left absent, and there is enough of it to matter."""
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
    """From something that is not in memory."""
    device = context.options.device
    jobs = [CopyJob(block_source(data), context, True, device, room_bytes(None, resolve(device)))]
    stream_blocks(jobs, blocks_of(jobs))
