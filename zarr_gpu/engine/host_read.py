"""The host route: each thread fetches a few chunks, decodes them and hands them on."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.consistency import read_consistently
from zarr_gpu.engine.fetch import fetch_part
from zarr_gpu.engine.host_batches import cut_batches
from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.host_sinks import Sink, sink_for
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Located, Part
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.semaphore import Semaphore
from zarr_gpu.engine.whole_shards import find_chunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.stores.base import FOUND, MISSING, NO_ROOM
from zarr_gpu.tables import Bytes, Table, rows_where
from zarr_gpu.threads import parallel_map

# Chunks up to this size are decoded and gathered in groups, with no Python for each. Larger ones gain nothing.
SMALL_CHUNK_BYTES = 128 * KiB
# A group stays in the processor's caches, and costs about as much to start as this many single chunks.
GROUP_BYTES, LEAST_GROUP_CHUNKS = 2 * MiB, 8


def read_on_host(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.padding is not None and len(job.padding.plan.chunks):
            PieceCopier(job.padding.plan, job.target.values).fill(np.zeros(1, np.int64), job.padding.value)
    read_consistently(jobs, _read_into_results)


def _read_into_results(jobs: Sequence[Located]) -> None:
    decode_on_host([(Part(located, 0, len(located.object)), sink_for(located.job)) for located in jobs])


def decode_on_host(parts: Sequence[tuple[Part, Sink]]) -> None:
    pace, cuts = cut_batches([part for part, _ in parts])
    batches = [(batch, sink) for own, (_, sink) in zip(cuts, parts, strict=True) for batch in own]
    # A slow store's many threads take turns at the cores, or they would push each other out of the caches.
    turn = Semaphore(pace.cores) if pace.threads > pace.cores else nullcontext()
    cores = max(1, pace.cores // pace.threads)
    parallel_map(lambda batch: _read_batch(*batch, turn, cores), batches, pace.threads)


def _read_batch(
    part: Part, sink: Sink, turn: AbstractContextManager[object], cores: int, room_bytes: int | None = None
) -> None:
    located, count = part.located, part.end - part.begin
    room_bytes = part.first_room_bytes() if room_bytes is None else room_bytes
    cores = min(cores, count)
    group = min(_group_size(located.job), -(-count // cores))
    group = group if room_bytes and group >= LEAST_GROUP_CHUNKS else 1
    chunk_bytes = located.job.largest_bytes(part.rows) if room_bytes else 0
    with host_scratch(cores * group * chunk_bytes + room_bytes) as memory:
        scratch = memory[: cores * group * chunk_bytes].reshape(cores, group, chunk_bytes)
        buffer = memory[scratch.size :] if room_bytes else memory[:0]
        fetched = fetch_part(part, buffer)
        if isinstance(located.within, Entries):
            fetched = find_chunks(part, located.within, fetched, buffer)
        found = rows_where(fetched.status == FOUND)
        chunks = _Chunks(found + part.begin, fetched.offset[found], fetched.size[found], buffer)
        with turn, clocked("decode"):
            parallel_map(lambda i: _decode(located, chunks.share(i, cores), sink, scratch[i]), range(cores), cores)
            if len(found) < count and len(absent := part.begin + rows_where(fetched.status == MISSING)):
                located.check_may_be_absent(absent[0])
                sink.absent(absent)
    if len(found) < count:
        for row in (part.begin + rows_where(fetched.status == NO_ROOM)).tolist():
            located.check_stored_size(row, size := int(fetched.size[row - part.begin]))
            _read_batch(Part(located, row, row + 1), sink, turn, 1, size)


class _Chunks(NamedTuple):
    """Rows of a job, and their stored bytes."""

    rows: Table
    offsets: Table
    sizes: Table
    buffer: Bytes

    def part(self, begin: int, end: int) -> "_Chunks":
        return _Chunks(self.rows[begin:end], self.offsets[begin:end], self.sizes[begin:end], self.buffer)

    def share(self, number: int, count: int) -> "_Chunks":
        return self.part(len(self.rows) * number // count, len(self.rows) * (number + 1) // count)


def _group_size(job: Job) -> int:
    """How many of the job's chunks are decoded together."""
    is_grouped = job.stored.can_stack_chunks and job.largest_bytes() <= SMALL_CHUNK_BYTES
    return GROUP_BYTES // job.largest_bytes() if is_grouped else 1


def _decode(located: Located, chunks: _Chunks, sink: Sink, scratch: Bytes) -> None:
    """`scratch` has a row for each chunk of a group."""
    if min(len(chunks.rows), len(scratch)) < LEAST_GROUP_CHUNKS:
        _decode_each(located, chunks, sink, scratch[0])
        return
    layout = located.job.stored.layout
    for begin in range(0, len(chunks.rows), len(scratch)):
        rows, offsets, sizes, buffer = group = chunks.part(begin, begin + len(scratch))
        try:
            decoded = layout.chain.decode_many(buffer, offsets, sizes, layout.grid.largest_shape, scratch[: len(rows)])
        except CorruptChunkError:
            _decode_each(located, group, sink, scratch[0])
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
