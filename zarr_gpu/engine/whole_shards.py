"""Small shards of which a read wants every chunk come by one request, index and all."""

import math

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT, check_entries
from zarr_gpu.engine.fetch import Fetched
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Part
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import CHANGED, FOUND, MISSING
from zarr_gpu.tables import Bytes, Flags, Table, rows_where

# Decoded. Past this, one connection and one core take longer than the round trip for the index that is saved.
WHOLE_SHARD_BYTES = 8 * MiB


def covers_its_shard(job: Job) -> Flags:
    """For each chunk, with one level of shards: whether the job wants all that its shard has within the array."""
    (shards, grid), (order, opens) = job.stored.layout.grids, job.placement.by_object
    shard_of, leaders = opens.cumsum() - 1, order[opens]
    first_chunks = grid.chunks_at(shards.starts_of(job.placement.objects[leaders]))
    to_the_edge = np.array(grid.counts(job.stored.metadata.shape), np.int64) - first_chunks
    counts = np.minimum(to_the_edge, job.placement.index_shapes[0][leaders]).prod(axis=1)
    covers = np.empty(len(order), bool)
    covers[order] = (counts == np.bincount(shard_of))[shard_of]
    return covers


def split_whole_shards(job: Job) -> tuple[Job | None, Job | None]:
    """For the host route: the chunks of shards that are best fetched whole, and the others."""
    layout, dtype = job.stored.layout, job.stored.metadata.dtype
    if not (job.stored.store.concurrency and len(layout.levels) == 1 and layout.grids[0].is_regular):
        return None, job
    if dtype.hasobject or math.prod(layout.grids[0].largest_shape) * dtype.itemsize > WHOLE_SHARD_BYTES:
        return None, job
    covers = covers_its_shard(job)
    whole, others = (job.take(rows) if len(rows) else None for rows in map(rows_where, (covers, ~covers)))
    return whole, others


def find_chunks(part: Part, entries: Entries, shards: Fetched, buffer: Bytes) -> Fetched:
    """From a row per shard to a row per chunk. A shard that is too large or damaged is left to the next try."""
    located = part.located
    firsts = np.flatnonzero(located.opens_request[part.rows]).tolist()
    wanted, first_key = entries.entry[part.rows], int(located.object[part.begin])
    chunks = Fetched(np.full_like(wanted, MISSING), np.zeros_like(wanted), np.zeros_like(wanted))
    columns = map(slice, firsts, [*firsts[1:], None]), *np.array(shards).tolist()
    for key, (rows, status, offset, size) in enumerate(zip(*columns, strict=True), first_key):
        if status == FOUND and (index := _index_in(part, buffer[offset : offset + size])) is not None:
            start, chunks.size[rows] = index[wanted[rows]].T
            chunks.status[rows], chunks.offset[rows] = np.where(start == ABSENT, MISSING, FOUND), offset + start
        elif status != MISSING:
            chunks.status[rows], located.changed[key] = CHANGED, True
    return chunks


def _index_in(part: Part, shard: Bytes) -> Table | None:
    layout = part.located.job.stored.layout
    level = layout.levels[0]
    shape = layout.grid.counts(layout.grids[0].largest_shape)
    size = level.index_bytes(math.prod(shape))
    try:
        index = level.decode_index(shard[:size] if level.index_at_start else shard[-size:], shape)
        check_entries(index, len(shard), size, level.index_at_start)
    except CorruptChunkError:
        return None
    return index if index[:, 1].max() <= part.located.limit_bytes else None
