"""The host route: threads encode stretches of chunks and hand them to the sink."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.chunks import NOT_STORED, Encoded
from zarr_gpu.engine.write.job import Job, fitting_in_memory
from zarr_gpu.engine.write.painters import Painter
from zarr_gpu.engine.write.sink import Sink, Task
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.threads import core_count

# A stretch of a shard is one write call. Small ones spread a small write over the cores; large ones save calls.
MIN_STRETCH_BYTES, MAX_STRETCH_BYTES = 128 * KiB, 2 * MiB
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
    work_bytes = int(job.chunk_bytes[begin:end].sum())
    stretch_bytes = min(max(work_bytes // (4 * core_count()), MIN_STRETCH_BYTES), MAX_STRETCH_BYTES)
    run_tasks(job, sink, _tasks(job, sink, painter, begin, end, stretch_bytes))


def run_tasks(job: Job, sink: Sink, tasks: Iterator[Task]) -> None:
    first_tasks = list(islice(tasks, min(thread_count(job.stored), fitting_in_memory(job.stored, -1))))
    sink.run(chain(first_tasks, tasks), len(first_tasks))


def _tasks(job: Job, sink: Sink, painter: Painter, begin: int, end: int, stretch_bytes: int) -> Iterator[Task]:
    rows = max(1, stretch_bytes // int(job.chunk_bytes[begin]))  # the chunks in shards have one shape
    for number, first, last in job.units(0, begin, end):
        step = rows if last - first <= rows or job.covered[-1][first:last].any() else last - first
        for low in range(first, last, step):
            yield partial(_write_stretch, job, sink, painter, number, low, min(low + step, last))


def _write_stretch(job: Job, sink: Sink, painter: Painter, number: int, begin: int, end: int) -> None:
    parts, sizes = [], []
    for row, covered in enumerate(job.covered[-1][begin:end].tolist(), begin):
        data = sink.editor.encode(painter.covered_chunk(row, sink.editor)) if covered else None
        sizes.append(NOT_STORED if data is None else len(data))
        if data is not None:
            parts.append(data)
    sink.put(number, begin, Encoded(parts, np.array(sizes)), painter)
