"""The host route of a write: threads encode segments of chunks and hand them to the sink."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice, pairwise

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.chunks import ScatterSource, batch_of, parts_of, rows_of, spread
from zarr_gpu.engine.write.job import WriteJob, fitting_in_memory
from zarr_gpu.engine.write.shards import Merged, merged
from zarr_gpu.engine.write.sink import ObjectSink
from zarr_gpu.errors import ZarrError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table, rows_where
from zarr_gpu.threads import Task, check_cancelled, core_count, serialized
from zarr_gpu.tuning import tuning

# A segment of a shard is one write call. Small ones spread a small write over the cores; large ones save calls.
_SEGMENTS_PER_THREAD = 4
# Storing fewer small files than this, without fsync, takes no longer than sharing them with another thread.
_OBJECTS_WORTH_A_THREAD = 8
# A thread that waits for fsync leaves its core to another, and a journal commits those that wait together at once.
_DURABLE_THREADS = 16
# Objects of this size spend most of their time being encoded, and that many encoders would crowd the caches.
_LARGE_OBJECT_BYTES, _LARGE_DURABLE_THREADS = 512 * KiB, 6
# Storing a local chunk of up to this size is a few system calls of microseconds.
_SMALL_OBJECT_BYTES = 64 * KiB
# Longer puts wait for a disk or a network, which threads do better side by side.
_QUICK_PUT_SECONDS = 300e-6


def _waits_for_fsync(context: ArrayContext) -> bool:
    return context.options.durable and context.store.holds_files


def thread_count(context: ArrayContext) -> int:
    """How many threads a write keeps busy. Without fsync, only a few wait for their place in a shard."""
    cores = core_count()
    threads = cores + cores // 4
    if _waits_for_fsync(context):
        object_bytes = math.prod(context.metadata.grid.largest_shape) * context.metadata.dtype.itemsize
        threads = max(2 * cores, _DURABLE_THREADS if object_bytes < _LARGE_OBJECT_BYTES else _LARGE_DURABLE_THREADS)
    return max(threads, context.store.concurrency)


def write_on_host(job: WriteJob, sink: ObjectSink, source: ScatterSource, begin: int, end: int) -> None:
    """Encode and store the rows from `begin` to `end`."""
    is_local = not (job.context.layout.levels or job.context.store.concurrency)
    has_small_objects = is_local and job.decoded_bytes.item(0) <= _SMALL_OBJECT_BYTES

    def write(first: int, last: int) -> None:
        chunks = _covered_chunks(job, sink, source, first, last)
        if has_small_objects and last - first > 1:
            return _put_small_objects(job, sink, source, first, chunks)
        for number, low, high in job.units(0, first, last):
            check_cancelled()
            sink.put(number, low, rows_of(chunks, low - first, high - first), source)
        return None

    run_tasks(job, sink, (partial(write, *segment) for segment in _segments(job, begin, end)))


def run_tasks(job: WriteJob, sink: ObjectSink, tasks: Iterator[Task]) -> None:
    """Run tasks that store into the sink, in order, on no more threads than there are tasks."""
    first_tasks = list(islice(tasks, min(thread_count(job.context), fitting_in_memory(job.context, -1))))
    sink.run(chain(first_tasks, tasks), len(first_tasks))


def _segments(job: WriteJob, begin: int, end: int) -> Iterator[tuple[int, int]]:
    """Cut the rows into a few small objects or a part of a large one each, so that no shard waits for another."""
    share_bytes = int(job.decoded_bytes[begin:end].sum()) // (_SEGMENTS_PER_THREAD * core_count())
    rows = job.stack_rows(max(share_bytes, tuning.thread_bytes))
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
    """The most objects in a segment: few enough that every thread has some to wait for."""
    share = objects // thread_count(context)
    if context.store.concurrency:
        return share // _SEGMENTS_PER_THREAD
    return share if _waits_for_fsync(context) else max(share, _OBJECTS_WORTH_A_THREAD)


def _covered_chunks(job: WriteJob, sink: ObjectSink, source: ScatterSource, begin: int, end: int) -> ChunkBatch:
    """Encode the rows that the write covers. The others come as absent, and the sink merges them."""
    covered = job.covered[-1][begin:end]
    rows = begin + rows_where(covered)
    chunks = source.encode_covered(rows, sink.editor) if len(rows) else None
    return chunks if chunks is not None and len(rows) == len(covered) else spread(chunks, covered)


def _put_small_objects(job: WriteJob, sink: ObjectSink, source: ScatterSource, begin: int, chunks: ChunkBatch) -> None:
    """Store the rows from `begin` on, of which `chunks` has those that are covered.

    Threads that make many short system calls side by side spend their time handing each other the GIL. So one at a time
    stores its chunks, while the others encode theirs.
    """
    rows = range(begin, begin + len(chunks.sizes))
    ahead = _merged_ahead(job, sink, source, begin + rows_where(~job.covered[0][rows.start : rows.stop]))
    with nullcontext() if _waits_for_fsync(job.context) else serialized(len(rows) * _QUICK_PUT_SECONDS):
        for row in rows:
            check_cancelled()
            sink.put_chunk(row, parts_of(chunks, row - begin), source, ahead.get(row))


def _merged_ahead(job: WriteJob, sink: ObjectSink, source: ScatterSource, rows: Table) -> dict[int, Merged]:
    """Merge these rows with their old chunks all at once, and so without their locks."""
    if len(rows) > 1:
        with suppress(ZarrError, ValueError):  # it is raised again under the lock, unless another writer mends it
            keys = [job.keys[row] for row in rows.tolist()]
            olds = job.context.store.uncached.read(keys, job.context.layout.chain.stored_limit(job.shape_of(0)))
            new = merged(job, sink.editor, source, rows, batch_of(olds))
            return {row: Merged(olds[at], parts_of(new, at)) for at, row in enumerate(rows.tolist())}
    return {}
