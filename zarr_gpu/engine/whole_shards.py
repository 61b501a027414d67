"""Small shards that the host wants all of come from a slow store by one request, index and all."""

import math

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT, check_entries
from zarr_gpu.engine.fetch import Fetched
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Part
from zarr_gpu.engine.placement import place_chunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import CHANGED, FOUND, MISSING
from zarr_gpu.tables import Bytes, Table, sort_rows

# Decoded. Past this, one connection and one core take longer than the round trip for the index that is saved.
WHOLE_SHARD_BYTES = 8 * MiB


def split_whole_shards(job: Job) -> tuple[Job | None, Job | None]:
    """The chunks of shards that are best fetched whole, and the others."""
    stored, layout = job.stored, job.stored.layout
    shard_bytes = math.prod(layout.grids[0].largest_shape) * stored.metadata.dtype.itemsize
    is_plain = len(layout.levels) == 1 and layout.grids[0].is_regular and stored.metadata.dtype.kind not in "OT"
    if not (stored.store.concurrency and is_plain and shard_bytes <= WHOLE_SHARD_BYTES):
        return None, job
    placement = place_chunks(layout, job.plan.chunks)
    order, opens = sort_rows(list(placement.objects.T), len(placement.objects))
    shard_of, per_shard = opens.cumsum() - 1, placement.index_shapes[0][0]
    to_the_edge = (
        np.array(layout.grid.counts(stored.metadata.shape), np.int64) - placement.objects[order[opens]] * per_shard
    )
    is_whole = (np.minimum(to_the_edge, per_shard).prod(axis=1) == np.bincount(shard_of))[shard_of]
    whole, others = (job.take(rows) if len(rows) else None for rows in (order[is_whole], order[~is_whole]))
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
