"""Stores many small chunks that are each an object of a local store.

Each takes several system calls of microseconds. Threads that make those side by side spend their time handing each
other the interpreter's lock, so one at a time stores chunks while the others encode theirs.
"""

import threading
import time
from contextlib import suppress

import numpy as np

from zarr_gpu.engine.write.encoded import Encoded, OldChunks
from zarr_gpu.engine.write.job import Job
from zarr_gpu.engine.write.merging import Merged, merged
from zarr_gpu.engine.write.painters import Painter
from zarr_gpu.engine.write.sink import Sink
from zarr_gpu.errors import ZarrError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table
from zarr_gpu.threads import check_cancelled

_MOST_CHUNK_BYTES = 64 * KiB
# Longer puts wait for a disk or a network, which threads do better side by side. This much more is tolerated in all.
_QUICK_PUT_SECONDS, _SPARE_SECONDS = 300e-6, 2e-3


def has_small_objects(job: Job) -> bool:
    is_local = not (job.stored.layout.levels or job.stored.store.concurrency)
    return is_local and job.chunk_bytes.item(0) <= _MOST_CHUNK_BYTES


class SmallObjects:
    def __init__(self, job: Job, sink: Sink, painter: Painter) -> None:
        self._job, self._sink, self._painter = job, sink, painter
        self._turn, self._spare_seconds = threading.Lock(), 0 if job.stored.options.durable else _SPARE_SECONDS

    def put(self, begin: int, chunks: Encoded) -> None:
        """The rows from `begin` on, of which `chunks` has those that are covered."""
        row, end = begin, begin + len(chunks.sizes)
        ahead = self._merged_ahead(begin + np.flatnonzero(~self._job.covered[0][begin:end]))

        def put_one(row: int) -> None:
            check_cancelled()
            self._sink.put_chunk(row, chunks.parts_of(row - begin), self._painter, ahead.get(row))

        with self._turn:
            while row < end and self._spare_seconds > 0:
                start = time.perf_counter()
                put_one(row)
                self._spare_seconds += _QUICK_PUT_SECONDS - (time.perf_counter() - start)
                row += 1
        for rest in range(row, end):
            put_one(rest)

    def _merged_ahead(self, rows: Table) -> dict[int, Merged]:
        """All at once, and so without their locks."""
        job, stored = self._job, self._job.stored
        if len(rows) > 1:
            with suppress(ZarrError, ValueError):  # it comes again under the lock, unless another writer mends it
                keys = [job.keys[row] for row in rows.tolist()]
                olds = stored.store.uncached.read(keys, stored.layout.chain.stored_limit(job.shape_of(0)))
                new = merged(job, self._sink.editor, self._painter, rows, OldChunks.of(olds))
                return {row: Merged(olds[at], new.parts_of(at)) for at, row in enumerate(rows.tolist())}
        return {}
