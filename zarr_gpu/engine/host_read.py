"""The host route: each thread fetches a few chunks, decodes them and hands them on."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.fetch import fetch_part
from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Located, Part
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.sharing import SharedJob
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.stores.base import FOUND, MISSING, NO_ROOM
from zarr_gpu.tables import Bytes, Shape, Values, cut_by_weight
from zarr_gpu.threads import core_count, parallel_map

# Decoded bytes per turn of a thread: enough to hide the cost of a fetch, and its stored bytes stay in the cache.
BATCH_BYTES = 4 * MiB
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
    total_bytes, largest_bytes = sum(int(size.sum()) for size in sizes), max(int(size.max()) for size in sizes)
    in_flight = max(part.located.job.stored.store.concurrency for part, _ in parts)
    cores = min(core_count(), total_bytes // THREAD_BYTES) if largest_bytes >= LEAST_PARALLEL_CHUNK_BYTES else 1
    threads = max(1, min(max(cores, in_flight), SCRATCH_BYTES // (2 * max(largest_bytes, BATCH_BYTES))))
    # A slow store keeps the requests of one fetch in flight together, so only the cores need batches enough.
    batch_bytes = min(BATCH_BYTES, total_bytes // max(cores, 1) + largest_bytes - 1)
    batches = [
        partial(_decode_batch, Part(part.located, part.begin + begin, part.begin + end), sink)
        for (part, sink), size in zip(parts, sizes, strict=True)
        for begin, end in cut_by_weight(size, batch_bytes)
    ]
    parallel_map(lambda batch: batch(), batches, threads)


def _decode_batch(part: Part, sink: Sink, room_bytes: int | None = None) -> None:
    located, job = part.located, part.located.job
    decoded_bytes = job.decoded_bytes[part.rows].tolist()
    if room_bytes is None:
        asks_first = located.within is None and decoded_bytes[0] > UNASKED_BYTES
        room_bytes = 0 if asks_first else int(located.room_bytes[part.rows].sum())
    scratch_bytes = max(decoded_bytes) if room_bytes else 0
    with host_scratch(scratch_bytes + room_bytes) as memory:
        buffer = memory[scratch_bytes:] if room_bytes else memory[:0]
        answers = np.array(fetch_part(part, buffer)).tolist()
        rows = zip(range(part.begin, part.end), job.shapes[part.rows].tolist(), decoded_bytes, *answers, strict=True)
        with clocked("decode"):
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
                    _decode_batch(Part(located, row, row + 1), sink, size)
