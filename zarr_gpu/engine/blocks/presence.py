"""Which blocks have anything stored under them, from one listing of the source."""

import itertools
from collections.abc import Iterator

import numpy as np

from zarr_gpu.engine.blocks.tiling import Box, Tiling
from zarr_gpu.engine.inventory import BadIndex, Objects, Spans, all_objects, stored_chunks
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import CorruptChunkError, StoreError, UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape, Table, run_starts

# A shard that takes this many times less than its values may be mostly empty, which is worth reading its index for.
_SPARSE_RATIO = 16


def occupied_boxes(source: StoredArray, tiling: Tiling, cells: ChunkGrid) -> list[tuple[int, Box]] | None:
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


def _stored_extents(source: StoredArray) -> Iterator[tuple[Table, Table]]:
    """The origins and shapes of boxes that hold all that is stored."""
    grid, is_sharded = source.metadata.grid, bool(source.layout.levels)
    for objects in all_objects(source, with_sizes=is_sharded):
        shapes = grid.shapes_of(objects.coordinates)
        is_sparse = is_sharded & (objects.sizes < shapes.prod(axis=1) * source.metadata.dtype.itemsize / _SPARSE_RATIO)
        yield from _chunk_extents(source, objects.take(is_sparse))
        yield grid.starts_of(objects.coordinates[~is_sparse]), shapes[~is_sparse]


def _chunk_extents(source: StoredArray, shards: Objects) -> Iterator[tuple[Table, Table]]:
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
