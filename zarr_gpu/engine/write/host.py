"""The host route: threads encode segments of chunks and hand them to the sink."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.chunks import Encoded, ScatterSource, batch_of
from zarr_gpu.engine.write.job import WriteJob, fitting_in_memory
from zarr_gpu.engine.write.shards import Merged, merged
from zarr_gpu.engine.write.sink import ObjectSink
from zarr_gpu.errors import ZarrError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table
from zarr_gpu.threads import Task, check_cancelled, core_count, serialized

# Each takes several system calls of microseconds. Threads that make those side by side spend their time handing each
# other the interpreter's lock, so one at a time stores chunks while the others encode theirs.

_MOST_CHUNK_BYTES = 64 * KiB
# Longer puts wait for a disk or a network, which threads do better side by side.
_QUICK_PUT_SECONDS = 300e-6


def has_small_objects(job: WriteJob) -> bool:
    is_local = not (job.context.layout.levels or job.context.store.concurrency)
    return is_local and job.decoded_bytes.item(0) <= _MOST_CHUNK_BYTES


class SmallObjects:
    def __init__(self, job: WriteJob, sink: ObjectSink, source: ScatterSource) -> None:
        self._job, self._sink, self._source = job, sink, source

    def put(self, begin: int, chunks: Encoded) -> None:
        """The rows from `begin` on, of which `chunks` has those that are covered."""
        count = len(chunks.sizes)
        ahead = self._merged_ahead(begin + np.flatnonzero(~self._job.covered[0][begin : begin + count]))
        with nullcontext() if self._job.context.options.durable else serialized(count * _QUICK_PUT_SECONDS):
            for row in range(begin, begin + count):
                check_cancelled()
                self._sink.put_chunk(row, chunks.parts_of(row - begin), self._source, ahead.get(row))

    def _merged_ahead(self, rows: Table) -> dict[int, Merged]:
        """All at once, and so without their locks."""
        job, context = self._job, self._job.context
        if len(rows) > 1:
            with suppress(ZarrError, ValueError):  # it comes again under the lock, unless another writer mends it
                keys = [job.keys[row] for row in rows.tolist()]
                olds = context.store.uncached.read(keys, context.layout.chain.stored_limit(job.shape_of(0)))
                new = merged(job, self._sink.editor, self._source, rows, batch_of(olds))
                return {row: Merged(olds[at], new.parts_of(at)) for at, row in enumerate(rows.tolist())}
        return {}


# A segment of a shard is one write call. Small ones spread a small write over the cores; large ones save calls.
_LEAST_SEGMENT_BYTES, _SEGMENTS_PER_THREAD = 128 * KiB, 4
# Storing fewer small files than this, without fsync, takes no longer than sharing them with another thread.
_OBJECTS_WORTH_A_THREAD = 8
# A thread that waits for fsync leaves its core to another, and a journal commits those that wait together at once.
_DURABLE_THREADS = 16
# Objects of this size spend most of their time being encoded, and that many encoders would crowd the caches.
_LARGE_OBJECT_BYTES, _LARGE_DURABLE_THREADS = 512 * KiB, 6


def thread_count(context: ArrayContext) -> int:
    """Without fsync, only a few threads wait for their turn in a shard; more would crowd the caches."""
    cores = core_count()
    object_bytes = math.prod(context.metadata.grid.largest_shape) * context.metadata.dtype.itemsize
    waiting = _DURABLE_THREADS if object_bytes < _LARGE_OBJECT_BYTES else _LARGE_DURABLE_THREADS
    threads = max(2 * cores, waiting) if context.options.durable else cores + cores // 4
    return max(threads, context.store.concurrency)


def write_on_host(job: WriteJob, sink: ObjectSink, source: ScatterSource, begin: int, end: int) -> None:
    """Encodes and stores these rows."""

    def put(first: int, chunks: Encoded) -> None:
        for number, low, high in job.units(0, first, first + len(chunks.sizes)):
            check_cancelled()
            sink.put(number, low, chunks.rows(low - first, high - first), source)

    def write(first: int, last: int) -> None:
        chunks = _covered_chunks(job, sink, source, first, last)
        (small.put if small and last - first > 1 else put)(first, chunks)

    small = SmallObjects(job, sink, source) if has_small_objects(job) else None
    run_tasks(job, sink, (partial(write, *segment) for segment in _segments(job, begin, end)))


def run_tasks(job: WriteJob, sink: ObjectSink, tasks: Iterator[Task]) -> None:
    first_tasks = list(islice(tasks, min(thread_count(job.context), fitting_in_memory(job.context, -1))))
    sink.run(chain(first_tasks, tasks), len(first_tasks))


def _segments(job: WriteJob, begin: int, end: int) -> Iterator[tuple[int, int]]:
    """Each is a few small objects or a part of a large one, so that no shard waits for another to be stored."""
    share_bytes = int(job.decoded_bytes[begin:end].sum()) // (_SEGMENTS_PER_THREAD * core_count())
    rows = job.stack_rows(max(share_bytes, _LEAST_SEGMENT_BYTES))
    most_objects = _objects_per_segment(job.context, len(job.keys) * (end - begin) // len(job.shapes))
    low, objects = begin, 0
    for _, first, last in job.units(0, begin, end):
        if objects and (objects >= most_objects or last - low > rows):
            yield low, first
            low, objects = first, 0
        objects += 1
        if last - first > rows:
            step = rows if job.covered[-1][first:last].any() else last - first  # merging has threads of its own
            yield from pairwise([*range(first, last, step), last])
            low, objects = last, 0
    if objects:
        yield low, end


def _objects_per_segment(context: ArrayContext, objects: int) -> int:
    """Few enough that every thread has some to wait for."""
    share = objects // thread_count(context)
    if context.store.concurrency:
        return share // _SEGMENTS_PER_THREAD
    return share if context.options.durable else max(share, _OBJECTS_WORTH_A_THREAD)


def _covered_chunks(job: WriteJob, sink: ObjectSink, source: ScatterSource, begin: int, end: int) -> Encoded:
    covered = job.covered[-1][begin:end]
    rows = begin + np.flatnonzero(covered)
    chunks = source.encode_covered(rows, sink.editor) if len(rows) else Encoded.of([])
    return chunks if len(rows) == len(covered) else chunks.spread(covered)
