"""The host route: each thread fetches a batch of a few chunks, decodes them, and hands them to a `ChunkSink`."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.partial import Access, StoredPart, Wanted
from zarr_gpu.engine.host_gather import ProjectionCopier
from zarr_gpu.engine.job import ReadJob, SharedJob
from zarr_gpu.engine.read.locate import ChunkRanges, Located, Part, ShardEntries, fetch_part, find_chunks, prefetch_part
from zarr_gpu.engine.read.partial import FoundParts, fetch_parts, fetches_parts, may_fetch_parts
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB
from zarr_gpu.stores.base import Medium
from zarr_gpu.tables import MISSING, NO_ROOM, VALID, Bytes, Shape, Table, Values, cut_by_weight, rows_where
from zarr_gpu.threads import Semaphore, clocked, core_count, core_share, parallel_map
from zarr_gpu.tuning import tuning

# Batches shrink to this share of their usual size as the work runs out, so that the cores finish together.
LAST_BATCH_SHARE = 4
# In a long read of a slow store's shards they grow this many times, since each request costs both sides time.
LONG_BATCH_FACTOR = 4
# A core decodes about as much as this many connections to an object store carry.
BATCHES_PER_CORE = 4
# A core copies at least this many bytes in the time that it decodes one.
COPIES_PER_DECODING = 4
# Fewer threads work on chunks so large that all of them together would hold more.
SCRATCH_BYTES = 2 * GiB


class ChunkSink:
    """Takes the chunks of one job, from several threads. Their memory is reused when a call returns."""

    def place_of(self, row: int, shape: Shape) -> Bytes | None:
        """Memory that the chunk is to be decoded straight into, instead of being handed to `take`."""
        return None

    def take(self, row: int, chunk: Values) -> None:
        """Take one decoded chunk."""

    def take_many(self, rows: Table, chunks: Values) -> None:
        """Take decoded chunks that lie along a first axis."""
        for slot, row in enumerate(rows.tolist()):
            self.take(row, chunks[slot, ...])

    def absent(self, rows: Table) -> None:
        """Note that these chunks are not stored."""

    def tolerates(self, row: int, damage: CorruptChunkError) -> bool:
        """Whether the read goes on past this damaged chunk."""
        return False


class ResultSink(ChunkSink):
    """Gathers into a NumPy result."""

    def __init__(self, job: ReadJob) -> None:
        self._chain, self._field = job.context.layout.chain, job.field
        self._fill = self._selected(job.context.metadata.fill)
        self._copier = ProjectionCopier(job.plan, job.target.values, job.target)
        takes_all = job.field is None and job.spans is None
        self._may_be_direct = takes_all and self._copier.may_hold_chunks(self._chain.stored_dtype)

    def _selected(self, values: Values) -> Values:
        return values if self._field is None else values[self._field]

    def place_of(self, row: int, shape: Shape) -> Bytes | None:
        return self._copier.place_of(row, shape, self._chain.axes) if self._may_be_direct else None

    def take(self, row: int, chunk: Values) -> None:
        self._copier.gather(row, self._selected(chunk))

    def take_many(self, rows: Table, chunks: Values) -> None:
        self._copier.gather_many(rows, self._selected(chunks))

    def absent(self, rows: Table) -> None:
        self._copier.fill(rows, self._fill)


class SharedSink(ChunkSink):
    """Gathers each chunk into all the results that want it."""

    def __init__(self, job: SharedJob) -> None:
        self._takers: list[list[tuple[ResultSink, int]]] = [[] for _ in job.plan.chunks]
        for output, rows in job.outputs:
            sink = ResultSink(output)
            for own_row, row in enumerate(rows.tolist()):
                self._takers[row].append((sink, own_row))

    def take(self, row: int, chunk: Values) -> None:
        for sink, own_row in self._takers[row]:
            sink.take(own_row, chunk)

    def absent(self, rows: Table) -> None:
        for row in rows.tolist():
            for sink, own_row in self._takers[row]:
                sink.absent(np.array([own_row]))


def sink_for(job: ReadJob) -> ChunkSink:
    return SharedSink(job) if isinstance(job, SharedJob) else ResultSink(job)


class Pace(NamedTuple):
    """The bounds of a batch's decoded bytes, how many batches are under way at once, and how many cores decode them."""

    least_bytes: int
    most_bytes: int
    threads: int
    cores: int

    def batch_bytes(self, left_bytes: int, done_bytes: float) -> float:
        return max(self.least_bytes, min(self.most_bytes, (left_bytes - done_bytes) / (2 * self.threads - 1)))


def cut_batches(parts: Sequence[Part]) -> tuple[Pace, list[list[Part]]]:
    """Cut each part into batches, and say how many threads should run them."""
    weights = list(map(_weights, parts))
    part_bytes = [int(own.sum()) for own in weights]
    left_bytes = sum(part_bytes)
    pace, batches = _pace(parts, left_bytes), []
    for part, own, own_bytes in zip(parts, weights, part_bytes, strict=True):
        is_one_batch = own_bytes <= pace.least_bytes
        batches.append([part] if is_one_batch else _cut(part, own, partial(pace.batch_bytes, left_bytes)))
        left_bytes -= own_bytes
    return pace, batches


def _weights(part: Part) -> Table:
    """The bytes that each chunk counts for. With text, or the gap before it, it can take more stored than decoded."""
    located, job = part.located, part.located.job
    # On a network file system a batch opens its files one by one, so it must be as short as one of whole chunks.
    if job.spans is not None and located.medium is not Medium.NETWORK:
        needed_bytes = job.needed_bytes[part.rows]
        if not may_fetch_parts(located):
            return np.maximum(needed_bytes, located.room_bytes[part.rows] // COPIES_PER_DECODING)
        is_copied = job.context.layout.chain.access is Access.BYTES
        return needed_bytes // COPIES_PER_DECODING + 1 if is_copied else needed_bytes
    if isinstance(located.within, ChunkRanges) and part.end - part.begin > 1:
        return np.maximum(job.decoded_bytes[part.rows], located.room_bytes[part.rows])
    return job.decoded_bytes[part.rows]


def _pace(parts: Sequence[Part], total_bytes: int) -> Pace:
    largest_bytes = max(part.located.job.largest_bytes(part.rows) for part in parts)
    in_flight = max(part.located.concurrency for part in parts)
    cores = max(1, min(core_count() if in_flight else core_share(), total_bytes // tuning.thread_bytes))
    if total_bytes < tuning.thread_bytes * len(parts):
        cores = 1  # the time is Python's, and threads would only fight for the interpreter
    core_bytes = total_bytes // cores + largest_bytes - 1
    if in_flight:
        # A slow store keeps the requests of one fetch in flight together, so only the cores need batches enough.
        enough = BATCHES_PER_CORE * cores
        may_merge = any(isinstance(part.located.within, ChunkRanges) for part in parts)
        long_bytes = min(total_bytes // enough, tuning.host_batch_bytes * LONG_BATCH_FACTOR) if may_merge else 0
        least = most = max(min(tuning.host_batch_bytes, core_bytes), long_bytes)
        # Fewer long batches keep as many bytes in flight.
        as_many_bytes = in_flight * tuning.host_batch_bytes // max(most, tuning.host_batch_bytes)
        threads = max(cores, min(in_flight, max(as_many_bytes, enough)))
    elif len(parts) == 1 and total_bytes <= _lone_batch_bytes(parts[0]):
        # Threads that each make a few short reads hand the interpreter to and fro, for longer than one takes for all.
        least, most, threads = total_bytes, total_bytes, 1
    else:
        most, threads = tuning.host_batch_bytes, cores
        least = min(most // LAST_BATCH_SHARE, core_bytes)
    affordable = SCRATCH_BYTES // (max(largest_bytes, most) + largest_bytes)
    return Pace(least, most, max(1, min(threads, affordable)), max(1, min(cores, affordable)))


def _lone_batch_bytes(part: Part) -> int:
    """The size up to which a read is one batch, which one thread fetches and all decode."""
    if not _is_read_in_parts(part):
        return tuning.host_batch_bytes // LAST_BATCH_SHARE
    return tuning.host_batch_bytes * (LONG_BATCH_FACTOR if part.located.medium is Medium.MEMORY else 1)


def _cut(part: Part, weights: Table, limit: Callable[[float], float]) -> list[Part]:
    """Cut a part into batches by weight, never within a shard that is fetched whole."""
    bounds: Sequence[int] = range(part.begin, part.end + 1)
    if isinstance(part.located.within, ShardEntries):
        firsts = np.flatnonzero(part.located.opens_request[part.rows])
        bounds, weights = [*(part.begin + firsts).tolist(), part.end], np.add.reduceat(weights, firsts)
    return [Part(part.located, bounds[begin], bounds[end]) for begin, end in cut_by_weight(weights, limit)]


def pad_on_host(jobs: Sequence[ReadJob]) -> None:
    """Fill the parts of boxes that lie outside their arrays."""
    for job in jobs:
        if job.padding is not None and len(job.padding.plan.chunks):
            ProjectionCopier(job.padding.plan, job.target.values).fill(np.zeros(1, np.int64), job.padding.value)


def read_on_host(jobs: Sequence[Located]) -> None:
    """Fetch, decode and gather the chunks into their jobs' NumPy arrays."""
    decode_on_host([(Part(located, 0, len(located.object)), sink_for(located.job)) for located in jobs])


def decode_on_host(parts: Sequence[tuple[Part, ChunkSink]]) -> None:
    """Fetch and decode each part in batches, on several threads, and hand its chunks to its sink."""
    pace, cuts = cut_batches([part for part, _ in parts])
    batches = [(batch, sink) for own, (_, sink) in zip(cuts, parts, strict=True) for batch in own]
    # A slow store's many threads take turns at the cores, or they would push each other out of the caches.
    core_permits = Semaphore(pace.cores) if pace.threads > pace.cores else nullcontext()
    cores = max(1, pace.cores // min(pace.threads, len(batches)))
    # The disk works on the batches to come while the cores decode.
    cold = deque((number, part) for number, (part, _) in enumerate(batches) if _is_prefetched(part))
    lead = tuning.prefetch_bytes // tuning.host_batch_bytes + pace.threads

    def read(number: int) -> None:
        with suppress(IndexError):
            while cold[0][0] <= number + lead:
                prefetch_part(cold.popleft()[1])
        part, sink = batches[number]
        (_read_in_parts if _is_read_in_parts(part) else _read_whole)(part, sink, core_permits, cores)

    parallel_map(read, range(len(batches)), pace.threads)


def _is_read_in_parts(part: Part) -> bool:
    return part.located.job.spans is not None and fetches_parts(part)


def _is_prefetched(part: Part) -> bool:
    return part.located.medium is Medium.DISK and not fetches_parts(part)


def _read_in_parts(part: Part, sink: ChunkSink, core_permits: AbstractContextManager[object], cores: int) -> None:
    """Fetch and decode only the wanted parts of each chunk. A chunk for which that fails is read whole."""
    located, layout = part.located, part.located.job.context.layout
    shape, threads = layout.grid.largest_shape, max(1, cores // (part.end - part.begin))

    def decode_group(found: FoundParts) -> list[int]:
        rows, failed = list(found), list[int]()

        def decode_share(first: int) -> None:
            with host_scratch(chunk_bytes := located.job.largest_bytes()) as scratch:
                for row in rows[first::cores]:
                    place = sink.place_of(row, shape)
                    try:
                        _decode_parts(found[row], scratch[:chunk_bytes] if place is None else place, threads)
                    except CorruptChunkError:
                        failed.append(row)
                        continue
                    if place is None:
                        sink.take(row, layout.chain.as_chunk(scratch[:chunk_bytes], shape))

        with core_permits, clocked("decode"):
            parallel_map(decode_share, range(min(cores, len(rows))), cores)
        return failed

    def read_whole(row: int) -> None:
        if not located.changed[located.object[row]]:
            _read_whole(Part(located, row, row + 1), sink, core_permits, threads)

    absent, left = fetch_parts(part, cores, decode_group)
    if absent:
        located.check_may_be_absent(absent[0])
        sink.absent(np.array(absent))
    if left:
        parallel_map(read_whole, left, cores)


def _decode_parts(parts: list[tuple[StoredPart, Bytes]], out: Bytes, threads: int) -> None:
    if threads > 1:
        parallel_map(lambda pair: pair[0].decode(pair[1], out), parts, threads)
        return
    for part, data in parts:
        part.decode(data, out)


def _read_whole(
    part: Part, sink: ChunkSink, core_permits: AbstractContextManager[object], cores: int, room_bytes: int | None = None
) -> None:
    """Fetch whole chunks, and decode what is wanted of them. Cores that have no chunk of their own help with one."""
    located, count = part.located, part.end - part.begin
    room_bytes = part.first_room_bytes() if room_bytes is None else room_bytes
    cores, threads = min(cores, count), max(1, cores // count)
    group = min(_group_size(located.job), -(-count // cores))
    group = group if room_bytes and group >= tuning.least_group_chunks else 1
    chunk_bytes = located.job.largest_bytes(part.rows) if room_bytes else 0
    with host_scratch(cores * group * chunk_bytes + room_bytes) as memory:
        scratch = memory[: cores * group * chunk_bytes].reshape(cores, group, chunk_bytes)
        buffer = memory[scratch.size :] if room_bytes else memory[:0]
        fetched = fetch_part(part, buffer, threads if count == 1 and room_bytes > tuning.host_batch_bytes else 1)
        if isinstance(located.within, ShardEntries):
            fetched = find_chunks(part, located.within, fetched, buffer)
        found = rows_where(fetched.status == VALID)
        chunks = _Chunks(found + part.begin, fetched.offset[found], fetched.size[found], buffer, threads)
        with core_permits, clocked("decode"):
            parallel_map(lambda i: _decode(located, chunks.share(i, cores), sink, scratch[i]), range(cores), cores)
            if len(found) < count and len(absent := part.begin + rows_where(fetched.status == MISSING)):
                located.check_may_be_absent(absent[0])
                sink.absent(absent)
    if len(found) < count:
        for row in (part.begin + rows_where(fetched.status == NO_ROOM)).tolist():
            located.check_stored_size(row, size := int(fetched.size[row - part.begin]))
            _read_whole(Part(located, row, row + 1), sink, core_permits, threads, size)


class _Chunks(NamedTuple):
    """Rows of a job, and their stored bytes."""

    rows: Table
    offsets: Table
    sizes: Table
    buffer: Bytes
    threads: int  # for each chunk

    def part(self, begin: int, end: int) -> "_Chunks":
        return _Chunks(self.rows[begin:end], self.offsets[begin:end], self.sizes[begin:end], self.buffer, self.threads)

    def share(self, number: int, count: int) -> "_Chunks":
        return self.part(len(self.rows) * number // count, len(self.rows) * (number + 1) // count)


def _group_size(job: ReadJob) -> int:
    """How many of the job's chunks are decoded together."""
    is_grouped = job.context.can_stack_chunks and job.largest_bytes() <= tuning.small_chunk_bytes
    return tuning.group_bytes // job.largest_bytes() if is_grouped else 1


def _decode(located: Located, chunks: _Chunks, sink: ChunkSink, scratch: Bytes) -> None:
    """Decode chunks in groups, or else one by one. `scratch` has a row for each chunk of a group."""
    if min(len(chunks.rows), len(scratch)) < tuning.least_group_chunks:
        _decode_each(located, chunks, sink, scratch[0])
        return
    layout = located.job.context.layout
    for begin in range(0, len(chunks.rows), len(scratch)):
        rows, offsets, sizes, buffer, _ = group = chunks.part(begin, begin + len(scratch))
        try:
            decoded = layout.chain.decode_many(buffer, offsets, sizes, layout.grid.largest_shape, scratch[: len(rows)])
        except CorruptChunkError:
            _decode_each(located, group, sink, scratch[0])
        else:
            sink.take_many(rows, decoded)


def _decode_each(located: Located, chunks: _Chunks, sink: ChunkSink, scratch: Bytes) -> None:
    chain, item_bytes = located.job.context.layout.chain, located.job.context.metadata.dtype.itemsize
    columns = chunks.rows.tolist(), chunks.offsets.tolist(), chunks.sizes.tolist(), located.job.shapes_at(chunks.rows)
    spans, wanted = located.job.spans, None
    for row, offset, size, shape in zip(*columns, strict=False):
        data, chunk_bytes = chunks.buffer[offset : offset + size], math.prod(shape) * item_bytes
        if spans is not None or (chunks.threads > 1 and chain.access is Access.BLOCKS):
            wanted = Wanted([(0, chunk_bytes)] if spans is None else spans.of_chunk(row), chunks.threads)
        try:
            if (place := sink.place_of(row, shape)) is not None:
                chain.decode_into(data, shape, place, wanted)
            else:
                sink.take(row, chain.decode(data, shape, scratch[:chunk_bytes], wanted))
        except CorruptChunkError as error:
            if not sink.tolerates(row, error):
                raise located.damage(row, error) from None
