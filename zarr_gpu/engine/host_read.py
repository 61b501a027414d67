"""The host route: each thread fetches a few chunks, decodes them and hands them on."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.fetch import fetch_part
from zarr_gpu.engine.host_sinks import Sink, sink_for
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Located, Part, Ranges
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.whole_shards import find_chunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.stores.base import FOUND, MISSING, NO_ROOM
from zarr_gpu.tables import Bytes, Table, cut_by_weight, rows_where
from zarr_gpu.threads import check_cancelled, core_count, core_share, parallel_map

# The most decoded bytes in a thread's turn, which costs some 0.1 ms to start.
BATCH_BYTES = 16 * MiB
# Batches shrink to this share of that as the work runs out, so that the cores finish together.
LAST_BATCH_SHARE = 8
# Those of a slow store are this share of it, so that decoding starts with the first answers. In a long read they
# grow to all of it, since each request costs the client and the server time.
SLOW_BATCH_SHARE = 4
# A core decodes about as much as this many connections to an object store carry.
BATCHES_PER_CORE = 4
# Waking a thread takes about as long as decoding this much.
THREAD_BYTES = 128 * KiB
# Chunks up to this size are decoded and gathered in groups, with no Python for each. Larger ones gain nothing.
SMALL_CHUNK_BYTES = 128 * KiB
# A group stays in the processor's caches, and costs about as much to start as this many single chunks.
GROUP_BYTES, LEAST_GROUP_CHUNKS = 2 * MiB, 8
# Fewer threads work on chunks so large that all of them together would hold more.
SCRATCH_BYTES = 2 * GiB


def read_into_results(jobs: Sequence[Located]) -> None:
    decode_on_host([(Part(located, 0, len(located.object)), sink_for(located.job)) for located in jobs])


def decode_on_host(parts: Sequence[tuple[Part, Sink]]) -> None:
    sizes = [_weights(part) for part, _ in parts]
    part_bytes, largest_bytes = (
        [int(size.sum()) for size in sizes],
        max(p.located.job.largest_bytes(p.rows) for p, _ in parts),
    )
    left_bytes, in_flight = sum(part_bytes), max(part.located.job.stored.store.concurrency for part, _ in parts)
    cores = max(1, min(core_count() if in_flight else core_share(), left_bytes // THREAD_BYTES))
    pace = _pace(left_bytes, largest_bytes, cores, in_flight)
    # A slow store's many threads take turns at the cores, or they would push each other out of the caches.
    turn = threading.Semaphore(cores) if in_flight else nullcontext()
    batches = []
    for (part, sink), size, own_bytes in zip(parts, sizes, part_bytes, strict=True):
        is_one_batch = own_bytes <= pace.least_bytes
        cuts = [(0, len(size))] if is_one_batch else _cut(part, size, partial(pace.batch_bytes, left_bytes))
        batches += [(Part(part.located, part.begin + begin, part.begin + end), sink) for begin, end in cuts]
        left_bytes -= own_bytes
    affordable = SCRATCH_BYTES // (max(largest_bytes, pace.most_bytes) + largest_bytes)
    parallel_map(lambda batch: _decode_batch(*batch, turn), batches, max(1, min(pace.threads, affordable)))


def _weights(part: Part) -> Table:
    """The bytes that each chunk counts for. With text, or the gap before it, it can take more stored than decoded."""
    located, decoded_bytes = part.located, part.located.job.decoded_bytes[part.rows]
    if isinstance(located.within, Ranges) and len(decoded_bytes) > 1:
        return np.maximum(decoded_bytes, located.room_bytes[part.rows])
    return decoded_bytes


class _Pace(NamedTuple):
    """The bounds of a batch's decoded bytes, and how many batches are under way at once."""

    least_bytes: int
    most_bytes: int
    threads: int

    def batch_bytes(self, left_bytes: int, done_bytes: float) -> float:
        return max(self.least_bytes, min(self.most_bytes, (left_bytes - done_bytes) / (2 * self.threads - 1)))


def _pace(total_bytes: int, largest_bytes: int, cores: int, in_flight: int) -> _Pace:
    core_bytes = total_bytes // cores + largest_bytes - 1
    if not in_flight:
        return _Pace(min(BATCH_BYTES // LAST_BATCH_SHARE, core_bytes), BATCH_BYTES, cores)
    # A slow store keeps the requests of one fetch in flight together, so only the cores need batches enough.
    short_bytes, enough = max(BATCH_BYTES // SLOW_BATCH_SHARE, 1), BATCHES_PER_CORE * cores
    size = max(min(short_bytes, core_bytes), min(total_bytes // enough, BATCH_BYTES))
    # Fewer long batches keep as many bytes in flight.
    in_flight = min(in_flight, max(in_flight * short_bytes // max(size, short_bytes), enough))
    return _Pace(size, size, max(cores, in_flight))


def _cut(part: Part, sizes: Table, limit: Callable[[float], float]) -> list[tuple[int, int]]:
    """Never within a shard that is fetched whole."""
    if not isinstance(part.located.within, Entries):
        return cut_by_weight(sizes, limit)
    firsts = np.flatnonzero(part.located.opens_request[part.rows])
    bounds = [*firsts.tolist(), len(sizes)]
    return [(bounds[begin], bounds[end]) for begin, end in cut_by_weight(np.add.reduceat(sizes, firsts), limit)]


def _decode_batch(part: Part, sink: Sink, turn: AbstractContextManager[object], room_bytes: int | None = None) -> None:
    located, job = part.located, part.located.job
    room_bytes = part.first_room_bytes() if room_bytes is None else room_bytes
    group = min(_group_size(job), part.end - part.begin) if room_bytes else 0
    scratch_bytes = job.largest_bytes(part.rows) * group
    with host_scratch(scratch_bytes + room_bytes) as memory:
        buffer, scratch = memory[scratch_bytes:] if room_bytes else memory[:0], memory[:scratch_bytes]
        fetched = fetch_part(part, buffer)
        if isinstance(located.within, Entries):
            fetched = find_chunks(part, located.within, fetched, buffer)
        found = rows_where(fetched.status == FOUND)
        chunks = _Chunks(found + part.begin, fetched.offset[found], fetched.size[found], buffer)
        with turn, clocked("decode"):
            check_cancelled()
            decode = _decode_groups if min(group, len(found)) >= LEAST_GROUP_CHUNKS else _decode_each
            decode(located, chunks, sink, scratch)
            if len(found) < len(fetched.status) and len(absent := rows_where(fetched.status == MISSING)):
                located.check_may_be_absent(part.begin + absent[0])
                sink.absent(part.begin + absent)
    if len(found) < len(fetched.status):
        for row in (part.begin + rows_where(fetched.status == NO_ROOM)).tolist():
            located.check_stored_size(row, size := int(fetched.size[row - part.begin]))
            _decode_batch(Part(located, row, row + 1), sink, turn, size)


class _Chunks(NamedTuple):
    """Rows of a job, and their stored bytes."""

    rows: Table
    offsets: Table
    sizes: Table
    buffer: Bytes

    def part(self, begin: int, end: int) -> "_Chunks":
        return _Chunks(self.rows[begin:end], self.offsets[begin:end], self.sizes[begin:end], self.buffer)


def _group_size(job: Job) -> int:
    """How many of the job's chunks are decoded together."""
    are_alike = job.stored.layout.grid.is_regular and not job.stored.metadata.dtype.hasobject
    return GROUP_BYTES // job.largest_bytes() if are_alike and job.largest_bytes() <= SMALL_CHUNK_BYTES else 1


def _decode_groups(located: Located, chunks: _Chunks, sink: Sink, scratch: Bytes) -> None:
    layout, matrix = located.job.stored.layout, scratch.reshape(-1, located.job.largest_bytes())
    for begin in range(0, len(chunks.rows), len(matrix)):
        rows, offsets, sizes, buffer = group = chunks.part(begin, begin + len(matrix))
        try:
            decoded = layout.chain.decode_many(buffer, offsets, sizes, layout.grid.largest_shape, matrix[: len(rows)])
        except CorruptChunkError:
            _decode_each(located, group, sink, scratch)
        else:
            sink.take_many(rows, decoded)


def _decode_each(located: Located, chunks: _Chunks, sink: Sink, scratch: Bytes) -> None:
    chain, item_bytes = located.job.stored.layout.chain, located.job.stored.metadata.dtype.itemsize
    columns = chunks.rows.tolist(), chunks.offsets.tolist(), chunks.sizes.tolist(), located.job.shapes_at(chunks.rows)
    for row, offset, size, shape in zip(*columns, strict=False):
        data = chunks.buffer[offset : offset + size]
        try:
            if (place := sink.place_of(row, shape)) is not None:
                chain.decode_into(data, shape, place)
            else:
                sink.take(row, chain.decode(data, shape, scratch[: math.prod(shape) * item_bytes]))
        except CorruptChunkError as error:
            if not sink.tolerates(row, error):
                raise located.damage(row, error) from None
