"""The host route: threads encode stretches of chunks and hand them to the sink."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.encoded import Encoded
from zarr_gpu.engine.write.job import Job, fitting_in_memory
from zarr_gpu.engine.write.painters import Painter
from zarr_gpu.engine.write.sink import Sink, Task
from zarr_gpu.engine.write.small_objects import SmallObjects, has_small_objects
from zarr_gpu.limits import KiB
from zarr_gpu.threads import check_cancelled, core_count

# A stretch of a shard is one write call. Small ones spread a small write over the cores; large ones save calls.
_LEAST_STRETCH_BYTES, _STRETCHES_PER_THREAD = 128 * KiB, 4
# Storing fewer small files than this, without fsync, takes no longer than sharing them with another thread.
_OBJECTS_WORTH_A_THREAD = 8
# A thread that waits for fsync leaves its core to another, and a journal commits those that wait together at once.
_DURABLE_THREADS = 16
# Objects of this size spend most of their time being encoded, and that many encoders would crowd the caches.
_LARGE_OBJECT_BYTES, _LARGE_DURABLE_THREADS = 512 * KiB, 6


def thread_count(stored: StoredArray) -> int:
    """Without fsync, only a few threads wait for their turn in a shard; more would crowd the caches."""
    cores = core_count()
    object_bytes = math.prod(stored.metadata.grid.largest_shape) * stored.metadata.dtype.itemsize
    waiting = _DURABLE_THREADS if object_bytes < _LARGE_OBJECT_BYTES else _LARGE_DURABLE_THREADS
    threads = max(2 * cores, waiting) if stored.options.durable else cores + cores // 4
    return max(threads, stored.store.concurrency)


def write_on_host(job: Job, sink: Sink, painter: Painter, begin: int, end: int) -> None:
    """Encodes and stores these rows."""

    def put(first: int, chunks: Encoded) -> None:
        for number, low, high in job.units(0, first, first + len(chunks.sizes)):
            check_cancelled()
            sink.put(number, low, chunks.rows(low - first, high - first), painter)

    def write(first: int, last: int) -> None:
        chunks = _covered_chunks(job, sink, painter, first, last)
        (small.put if small and last - first > 1 else put)(first, chunks)

    small = SmallObjects(job, sink, painter) if has_small_objects(job) else None
    run_tasks(job, sink, (partial(write, *stretch) for stretch in _stretches(job, begin, end)))


def run_tasks(job: Job, sink: Sink, tasks: Iterator[Task]) -> None:
    first_tasks = list(islice(tasks, min(thread_count(job.stored), fitting_in_memory(job.stored, -1))))
    sink.run(chain(first_tasks, tasks), len(first_tasks))


def _stretches(job: Job, begin: int, end: int) -> Iterator[tuple[int, int]]:
    """Each is a few small objects or a part of a large one, so that no shard waits for another to be stored."""
    share_bytes = int(job.chunk_bytes[begin:end].sum()) // (_STRETCHES_PER_THREAD * core_count())
    rows = job.stack_rows(max(share_bytes, _LEAST_STRETCH_BYTES))
    most_objects = _objects_per_stretch(job.stored, len(job.keys) * (end - begin) // len(job.shapes))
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


def _objects_per_stretch(stored: StoredArray, objects: int) -> int:
    """Few enough that every thread has some to wait for."""
    share = objects // thread_count(stored)
    if stored.store.concurrency:
        return share // _STRETCHES_PER_THREAD
    return share if stored.options.durable else max(share, _OBJECTS_WORTH_A_THREAD)


def _covered_chunks(job: Job, sink: Sink, painter: Painter, begin: int, end: int) -> Encoded:
    covered = job.covered[-1][begin:end]
    rows = begin + np.flatnonzero(covered)
    chunks = painter.encode_covered(rows, sink.editor) if len(rows) else Encoded.of([])
    return chunks if len(rows) == len(covered) else chunks.spread(covered)
