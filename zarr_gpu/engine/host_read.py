"""The host route: each thread fetches a few chunks, decodes them and hands them on."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.fetch import fetch_part
from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Located, Part
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.sharing import SharedJob
from zarr_gpu.engine.whole_shards import find_chunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.stores.base import FOUND, MISSING, NO_ROOM
from zarr_gpu.tables import Bytes, Shape, Table, Values, cut_by_weight
from zarr_gpu.threads import check_cancelled, core_count, parallel_map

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
# Below this a chunk's time is Python's, and a second thread only fights for the interpreter.
LEAST_PARALLEL_CHUNK_BYTES = 8 * KiB
# Fewer threads work on chunks so large that all of them together would hold more.
SCRATCH_BYTES = 2 * GiB
# Memory for a larger chunk is taken only once the store has said that it exists, and how large it is.
UNASKED_BYTES = 64 * MiB


class Sink(Protocol):
    """Where a job's chunks go."""

    def decode(self, row: int, data: Bytes, shape: Shape, scratch: Bytes) -> None: ...

    def absent(self, row: int) -> None: ...


class ResultSink:
    """Gathers into a NumPy result, or decodes straight into it where a chunk lies there whole."""

    def __init__(self, job: Job) -> None:
        self._chain, self._field = job.stored.layout.chain, job.field
        self._fill = job.stored.metadata.fill if job.field is None else job.stored.metadata.fill[job.field]
        self._copier = PieceCopier(job.plan, job.target.values, job.target)
        self._may_be_direct = job.field is None and self._copier.may_hold_chunks(self._chain.stored_dtype)

    def decode(self, row: int, data: Bytes, shape: Shape, scratch: Bytes) -> None:
        if self._may_be_direct and (place := self._copier.place_of(row, shape, self._chain.axes)) is not None:
            self._chain.decode_into(data, shape, place)
        else:
            self.gather(row, self._chain.decode(data, shape, scratch))

    def gather(self, row: int, chunk: Values) -> None:
        self._copier.gather(row, chunk if self._field is None else chunk[self._field])

    def absent(self, row: int) -> None:
        self._copier.fill(row, self._fill)


class SharedSink:
    """Gathers each chunk into all the results that want it."""

    def __init__(self, job: SharedJob) -> None:
        self._chain = job.stored.layout.chain
        self._takers: list[list[tuple[ResultSink, int]]] = [[] for _ in job.plan.chunks]
        for outlet, rows in job.outlets:
            sink = ResultSink(outlet)
            for own_row, row in enumerate(rows.tolist()):
                self._takers[row].append((sink, own_row))

    def decode(self, row: int, data: Bytes, shape: Shape, scratch: Bytes) -> None:
        chunk = self._chain.decode(data, shape, scratch)
        for sink, own_row in self._takers[row]:
            sink.gather(own_row, chunk)

    def absent(self, row: int) -> None:
        for sink, own_row in self._takers[row]:
            sink.absent(own_row)


def read_into_results(jobs: Sequence[Located]) -> None:
    decode_on_host([(Part(located, 0, len(located.object)), _sink_for(located.job)) for located in jobs])


def _sink_for(job: Job) -> Sink:
    return SharedSink(job) if isinstance(job, SharedJob) else ResultSink(job)


def decode_on_host(parts: Sequence[tuple[Part, Sink]]) -> None:
    sizes = [part.located.job.decoded_bytes[part.rows] for part, _ in parts]
    part_bytes, largest_bytes = [int(size.sum()) for size in sizes], max(int(size.max()) for size in sizes)
    left_bytes, in_flight = sum(part_bytes), max(part.located.job.stored.store.concurrency for part, _ in parts)
    cores = max(1, min(core_count(), left_bytes // THREAD_BYTES)) if largest_bytes >= LEAST_PARALLEL_CHUNK_BYTES else 1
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
    decoded_bytes = job.decoded_bytes[part.rows].tolist()
    if room_bytes is None:
        asks_first = located.within is None and decoded_bytes[0] > UNASKED_BYTES
        room_bytes = 0 if asks_first else int(located.room_bytes[part.rows].sum())
    scratch_bytes = max(decoded_bytes) if room_bytes else 0
    with host_scratch(scratch_bytes + room_bytes) as memory:
        buffer = memory[scratch_bytes:] if room_bytes else memory[:0]
        fetched = fetch_part(part, buffer)
        if isinstance(located.within, Entries):
            fetched = find_chunks(part, located.within, fetched, buffer)
        answers = np.array(fetched).tolist()
        rows = zip(range(part.begin, part.end), job.shapes[part.rows].tolist(), decoded_bytes, *answers, strict=True)
        too_large = []
        with turn, clocked("decode"):
            check_cancelled()
            for row, shape, chunk_bytes, status, offset, size in rows:
                if status == FOUND:
                    try:
                        sink.decode(row, buffer[offset : offset + size], tuple(shape), memory[:chunk_bytes])
                    except CorruptChunkError as error:
                        raise located.damage(row, error) from None
                elif status == MISSING:
                    located.check_may_be_absent(row)
                    sink.absent(row)
                elif status == NO_ROOM:
                    located.check_stored_size(row, size)
                    too_large.append((row, size))
    for row, size in too_large:
        _decode_batch(Part(located, row, row + 1), sink, turn, size)
