"""Streams a covered shard to its store, so that it may be larger than memory."""

from collections.abc import Callable

import numpy as np

from zarr_gpu.engine.write.chunks import ChunkEditor
from zarr_gpu.engine.write.encoded import NOT_STORED, Encoded
from zarr_gpu.engine.write.job import Job
from zarr_gpu.engine.write.merging import Draft
from zarr_gpu.engine.write.painters import Painter
from zarr_gpu.engine.write.shards import head_bytes, packed_index
from zarr_gpu.stores.base import Upload, Writer
from zarr_gpu.tables import Bytes


class ShardStream:
    """Rows come in order. Of nested shards, one inner shard at a time is held in memory."""

    def __init__(self, job: Job, editor: ChunkEditor, writer: Writer, number: int) -> None:
        first = int(job.firsts[0][number])
        self._job, self._editor, self._writer, self._key = job, editor, writer, job.keys[number]
        self._level, self._counts = job.stored.layout.levels[0], job.index_shape(0, first)
        self._sizes = np.full(job.placement.entry_counts[0][first], NOT_STORED)
        self._upload: Upload | None = None
        self._inner: Draft | None = None

    def add(self, begin: int, chunks: Encoded, painter: Painter) -> None:
        if len(self._job.placement.entries) > 1:
            self._add_nested(begin, chunks, painter)
        else:
            self._sizes[self._job.placement.entries[0][begin : begin + len(chunks.sizes)]] = chunks.sizes
            self._append(chunks.parts)

    def _add_nested(self, begin: int, chunks: Encoded, painter: Painter) -> None:
        job = self._job
        for number, low, high in job.units(1, begin, begin + len(chunks.sizes)):
            first, end = job.firsts[1][number : number + 2].tolist()
            inner = self._inner = self._inner or Draft(job, self._editor, first, end)
            inner.add(low, chunks.rows(low - begin, high - begin), painter)
            if high == end:
                self._inner = None
                if parts := inner.shard(1, first, end, None):
                    self._sizes[job.placement.entries[0][first]] = sum(map(len, parts))
                    self._append(parts)

    def _append(self, parts: list[Bytes]) -> None:
        if parts:
            self._upload = self._upload or self._writer.begin(self._key, head_bytes(self._level, len(self._sizes)))
            self._upload.append(parts)

    def commit(self, guard: Callable[[], None] | None) -> None:
        if self._upload is None:
            return self._writer.replace(self._key, None, guard)
        index = packed_index(self._level, self._counts, self._sizes)
        if self._level.index_at_start:
            return self._upload.commit(index, guard)
        self._upload.append([index])
        self._upload.commit(b"", guard)

    def abort(self) -> None:
        if self._upload is not None:
            self._upload.abort()
