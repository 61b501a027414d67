"""Takes a job's encoded chunks from many threads, and stores its objects."""

import threading
from collections.abc import Iterator
from functools import partial

import numpy as np

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.engine.coherence import ShapeWatch
from zarr_gpu.engine.write.chunks import ChunkEditor, ScatterSource, batch_of, parts_of
from zarr_gpu.engine.write.job import WriteJob, fitting_in_memory
from zarr_gpu.engine.write.shards import Change, Draft, Merged, ShardStream, merged, update_object
from zarr_gpu.stores.base import Guard, Writer
from zarr_gpu.tables import Bytes, Flags
from zarr_gpu.threads import Task, run_in_order


class ObjectSink:
    """Stores the objects of one job.

    A shard takes its rows in order. A thread that is early waits, which also bounds what is held in memory.
    """

    def __init__(self, job: WriteJob, writer: Writer, watch: ShapeWatch, editor: ChunkEditor) -> None:
        self.editor = editor
        self._job, self._writer, self._watch = job, writer, watch
        self._firsts: list[int] = job.firsts[0].tolist()
        self._overhangs = np.logical_or.reduceat(job.overhangs, job.firsts[0][:-1])
        self._is_guarded = np.logical_or.reduce(self._overhangs, axis=1)
        self._merges = threading.Semaphore(fitting_in_memory(job.context, 0))
        self._progress = threading.Condition()
        self._open: dict[int, ShardStream | Draft] = {}
        self._next_row: dict[int, int] = {}
        self._abandoned = False

    def run(self, tasks: Iterator[Task], threads: int) -> None:
        """Start the tasks in order. They call `put` or `run`; an error in one ends every wait for a shard."""
        if not self._abandoned:
            run_in_order(tasks, threads, self._abandon)

    def _abandon(self) -> None:
        with self._progress:
            self._abandoned = True
            self._progress.notify_all()

    def close(self) -> None:
        """Discard the shards that an error left incomplete, so that they stay old."""
        for shard in self._open.values():
            if isinstance(shard, ShardStream):
                shard.abort()

    def put(self, number: int, begin: int, chunks: ChunkBatch, source: ScatterSource) -> None:
        """Store rows of object `number` from `begin` on. `source` has the values of those that are not covered."""
        if self._job.context.layout.levels:
            self._put_in_shard(number, begin, chunks, source)
        else:
            self.put_chunk(begin, parts_of(chunks), source)

    def put_new_chunks(self, begin: int, chunks: ChunkBatch) -> Flags:
        """Store at once those of the rows from `begin` on that need no lock, if the store can. Returns which."""
        job, rows = self._job, slice(begin, begin + len(chunks.sizes))
        done = np.zeros(len(chunks.sizes), bool)
        if not job.context.layout.levels:
            new = np.flatnonzero(job.covered[0][rows] & ~self._is_guarded[rows] & (chunks.sizes > 0))
            if len(new) > 1:
                keys = [job.keys[row] for row in (begin + new).tolist()]
                done[new] = self._writer.create_many(keys, chunks.buffer, chunks.offsets[new], chunks.sizes[new])
        return done

    def put_chunk(
        self, row: int, parts: list[Bytes] | None, source: ScatterSource, ahead: Merged | None = None
    ) -> None:
        """Store a chunk that is in no shard. `ahead` saves merging it under the lock, if it has not changed since."""
        job = self._job

        def merge(old: Bytes | None) -> list[Bytes] | None:
            if ahead is not None and ahead.old == (None if old is None else old.tobytes()):
                return ahead.new
            return parts_of(merged(job, self.editor, source, np.array([row]), batch_of([old])))

        if job.covered[0][row]:
            self._writer.replace(job.keys[row], parts, self._guard(row))
        else:
            self._update(row, merge)

    def _put_in_shard(self, number: int, begin: int, chunks: ChunkBatch, source: ScatterSource) -> None:
        job, (first, end) = self._job, self._firsts[number : number + 2]
        with self._progress:
            self._progress.wait_for(lambda: self._abandoned or self._next_row.get(number, first) == begin)
            if self._abandoned:
                return
        if begin == first and job.covered[0][first]:
            self._open[number] = ShardStream(job, self.editor, self._writer, number)
        elif begin == first:
            self._open[number] = Draft(job, self.editor, first, end)
        shard = self._open[number]
        shard.add(begin, chunks, source)
        if begin + len(chunks.sizes) < end:
            with self._progress:
                self._next_row[number] = begin + len(chunks.sizes)
                self._progress.notify_all()
            return
        if isinstance(shard, ShardStream):
            shard.commit(self._guard(number))
        else:
            self._update(number, partial(shard.shard, 0, first, end))
        del self._open[number]

    def _update(self, number: int, change: Change) -> None:
        job, guard = self._job, self._guard(number)

        def guarded(old: Bytes | None) -> list[Bytes] | None:
            if guard is not None and old is not None:
                guard()
            return change(old)

        with self._merges:
            update_object(job.context, self._writer, job.keys[number], job.object_shape(self._firsts[number]), guarded)

    def _guard(self, number: int) -> Guard | None:
        """The check that nobody has appended, if the object is covered only thanks to the array's edge."""
        if not self._is_guarded[number]:
            return None
        return partial(self._watch.check, self._job.bounds, self._overhangs[number])
