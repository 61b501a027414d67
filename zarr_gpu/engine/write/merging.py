"""Merges new chunks and values into what a store holds."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.chunks import ChunkEditor
from zarr_gpu.engine.write.encoded import Encoded, OldChunks
from zarr_gpu.engine.write.job import Job
from zarr_gpu.engine.write.painters import Painter
from zarr_gpu.engine.write.shards import DamagedIndexError, ShardEdit, joined, stored_limit
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Buffer, ObjectTooLargeError, Writer
from zarr_gpu.tables import Bytes, Shape, Table
from zarr_gpu.threads import core_count, parallel_map

# Decoding and encoding this much outweighs waking a thread.
_BYTES_PER_THREAD = 128 * KiB

Change = Callable[[Bytes | None], list[Bytes] | None]


class Merged(NamedTuple):
    """What a chunk becomes, if its stored bytes are still `old`."""

    old: bytes | None
    new: list[Bytes] | None


def update_object(stored: StoredArray, writer: Writer, key: str, shape: Shape, change: Change) -> None:
    """Replaces a chunk or shard of `shape` by `change(old)`, losing no other writer's change."""

    def change_buffer(old: Buffer | None) -> list[Bytes] | None:
        return change(None if old is None else np.frombuffer(old, np.uint8))

    limit = stored_limit(stored.layout, 0, shape)
    try:
        writer.update(key, change_buffer, limit)
    except (ObjectTooLargeError, DamagedIndexError) as error:
        cause = error if isinstance(error, DamagedIndexError) else f"is larger than {limit} bytes, the most it can need"
        kind = "shard" if stored.layout.levels else "chunk"
        raise CorruptChunkError(f"{stored.name}, {kind} {key.removeprefix(stored.prefix)}: {cause}") from error


def merged(job: Job, editor: ChunkEditor, painter: Painter, rows: Table, old: OldChunks) -> Encoded:
    stack = editor.opened(old, job.shape_of(rows[0]), job.plan.chunks[rows])
    painter.paint(rows, stack)
    return editor.encode(stack, job.inside[rows])


class Draft:
    """What is new in rows `begin` to `end`, which lie in one shard, kept in memory until it is whole."""

    def __init__(self, job: Job, editor: ChunkEditor, begin: int, end: int) -> None:
        self._job, self._editor, self._begin = job, editor, begin
        self._buffers: list[Bytes] = []
        self._ranges = np.empty((3, end - begin), np.int64)  # each row's buffer, offset and size
        self._uncovered: dict[Painter, list[Table]] = {}  # rows

    def add(self, begin: int, chunks: Encoded, painter: Painter) -> None:
        end = begin + len(chunks.sizes)
        ranges = self._ranges[:, begin - self._begin : end - self._begin]
        ranges[0], ranges[1], ranges[2] = len(self._buffers), chunks.offsets[:-1], chunks.sizes
        self._buffers.append(chunks.data.copy())  # a wave's memory is used again
        uncovered = begin + np.flatnonzero(~self._job.covered[-1][begin:end])
        if len(uncovered):
            self._uncovered.setdefault(painter.lasting(uncovered), []).append(uncovered)

    def shard(self, depth: int, begin: int, end: int, old: Bytes | None) -> list[Bytes] | None:
        """The shard of that depth which holds these rows. Entries that they do not touch keep their bytes."""
        job = self._job
        layout, entries = job.stored.layout, job.placement.entries[depth]
        edit = ShardEdit(layout, depth, job.index_shape(depth, begin), None if job.covered[depth][begin] else old)
        if depth + 1 == len(layout.levels):
            self._put_chunks(edit, begin, end)
        else:
            for _, first, last in job.units(depth + 1, begin, end):
                edit.put(entries[first], joined(self.shard(depth + 1, first, last, edit.get(entries[first]))))
        return edit.parts()

    def _put_chunks(self, edit: ShardEdit, begin: int, end: int) -> None:
        job, entries = self._job, self._job.placement.entries[-1]
        covered = begin + np.flatnonzero(job.covered[-1][begin:end])
        if len(covered):
            edit.put_ranges(entries[covered], self._buffers, *self._ranges[:, covered - self._begin])

        def merge(stack: tuple[Painter, Table]) -> Encoded:
            painter, rows = stack
            return merged(job, self._editor, painter, rows, edit.old_chunks(entries[rows]))

        work_bytes = (end - begin - len(covered)) * job.chunk_bytes.item(begin)
        threads = min(core_count(), work_bytes // _BYTES_PER_THREAD + 1)
        stacks = list(self._stacks(begin, end, job.stack_rows(-(-work_bytes // threads))))
        for (_, rows), chunks in zip(stacks, parallel_map(merge, stacks, threads), strict=True):
            edit.put_ranges(entries[rows], [chunks.data], 0, chunks.offsets[:-1], chunks.sizes)

    def _stacks(self, begin: int, end: int, step: int) -> Iterator[tuple[Painter, Table]]:
        """Of the rows from `begin` to `end` that are not covered."""
        for painter, tables in self._uncovered.items():
            if len(tables) > 1:
                tables[:] = [np.concatenate(tables)]
            rows = tables[0][slice(*tables[0].searchsorted([begin, end]))]
            yield from ((painter, rows[at : at + step]) for at in range(0, len(rows), step))
