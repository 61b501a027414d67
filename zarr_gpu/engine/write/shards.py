"""Packs chunks into shards, and merges new chunks and values into the objects that a store holds.

A shard that the write covers is a `ShardStream`, which goes to the store as its chunks come. Any other is a `Draft`,
which is kept until all its new chunks are there, and then merged with the old shard under that one's lock.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.layout import Layout
from zarr_gpu.codecs.shard_index import ABSENT, ShardLevel, check_entries
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write.chunks import ChunkEditor, ScatterSource, parts_of, rows_of
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB
from zarr_gpu.stores.base import Buffer, Guard, ObjectTooLargeError, Upload, Writer
from zarr_gpu.tables import Bytes, Shape, Table, offsets_of, rows_where
from zarr_gpu.threads import core_count, parallel_map
from zarr_gpu.tuning import tuning

# Writers that append to a shard leave dead bytes in it, so a valid one can be much larger than its chunks.
_DEAD_BYTES_FACTOR, _DEAD_BYTES = 4, GiB

Column = Table | int
#: From an object's old bytes to the parts of its new ones. None stands for an absent object.
Change = Callable[[Bytes | None], list[Bytes] | None]


class DamagedIndexError(CorruptChunkError):
    """A damaged shard index, in a message that does not yet name the array and the key."""


def stored_limit(layout: Layout, depth: int, shape: Shape) -> int:
    """The size past which a shard or chunk of `shape` at that depth is damaged."""
    if depth == len(layout.levels):
        return layout.chain.stored_limit(shape)
    inner = layout.grids[depth + 1].largest_shape
    entries = math.prod(shape) // math.prod(inner)
    full = layout.levels[depth].index_bytes(entries) + entries * stored_limit(layout, depth + 1, inner)
    return min(_DEAD_BYTES_FACTOR * full + _DEAD_BYTES, 1 << 62)


def head_bytes(level: ShardLevel, entries: int) -> int:
    return level.index_bytes(entries) if level.index_at_start else 0


def packed_index(level: ShardLevel, counts: Shape, sizes: Table) -> Bytes:
    """Encode the index for entries of these sizes that lie back to back."""
    table = np.column_stack([head_bytes(level, len(sizes)) + offsets_of(np.maximum(sizes, 0)), sizes])
    table[sizes == ABSENT] = ABSENT
    return level.encode_index(table, counts)


def joined(parts: list[Bytes] | None) -> Bytes | None:
    return None if parts is None else np.concatenate(parts)


class ShardEdit:
    """A shard of `counts` entries along each axis, each a range of the old shard or of a newer buffer."""

    def __init__(self, layout: Layout, depth: int, counts: Shape, old: Bytes | None) -> None:
        self._level, self._counts = layout.levels[depth], counts
        self._buffers = [np.empty(0, np.uint8) if old is None else old]
        self._buffer, self._offset = np.zeros((2, math.prod(counts)), np.int64)
        self._size = np.full_like(self._offset, ABSENT)
        if old is not None:
            table = self._index_of(old, stored_limit(layout, depth + 1, layout.grids[depth + 1].largest_shape))
            self._offset[:], self._size[:] = table.T

    def _index_of(self, shard: Bytes, entry_limit: int) -> Table:
        level, size = self._level, self._level.index_bytes(len(self._size))
        if len(shard) < size:
            raise DamagedIndexError(f"has {len(shard)} bytes, fewer than the {size} of its index")
        try:
            table = level.decode_index(shard[:size] if level.index_at_start else shard[-size:], self._counts)
            check_entries(table, len(shard), size, level.index_at_start)
        except CorruptChunkError as error:
            raise DamagedIndexError(str(error)) from error
        if table[:, 1].max() > entry_limit:
            raise DamagedIndexError(f"shard index gives a chunk {table[:, 1].max()} bytes, past {entry_limit}")
        return table

    def present(self) -> Table:
        return rows_where(self._size != ABSENT)

    def get(self, entry: int) -> Bytes | None:
        offset, size = self._offset[entry], self._size[entry]
        return None if size == ABSENT else self._buffers[self._buffer[entry]][offset : offset + size]

    def old_chunks(self, entries: Table) -> ChunkBatch:
        """The stored bytes of entries that have not been changed."""
        return ChunkBatch(self._buffers[0], self._offset[entries], self._size[entries])

    def put_ranges(self, entries: Column, buffers: list[Bytes], buffer: Column, offset: Column, size: Column) -> None:
        self._buffer[entries], self._offset[entries], self._size[entries] = len(self._buffers) + buffer, offset, size
        self._buffers += buffers

    def put(self, entry: int, data: Bytes | None) -> None:
        if data is None:
            self.remove(entry)
        else:
            self.put_ranges(entry, [data], 0, 0, len(data))

    def remove(self, entries: Column) -> None:
        self._size[entries] = ABSENT

    def parts(self) -> list[Bytes] | None:
        """The new shard, with neighbouring ranges as one part; None if it is empty."""
        present = self.present()
        if not len(present):
            return None
        buffer, start = self._buffer[present], self._offset[present]
        stop = start + self._size[present]
        apart = (buffer[1:] != buffer[:-1]) | (start[1:] != stop[:-1])
        first, last = np.append(True, apart), np.append(apart, True)
        ranges = zip(buffer[first].tolist(), start[first].tolist(), stop[last].tolist(), strict=True)
        parts = [self._buffers[number][begin:end] for number, begin, end in ranges]
        index = packed_index(self._level, self._counts, self._size)
        return [index, *parts] if self._level.index_at_start else [*parts, index]


class Merged(NamedTuple):
    """What a chunk becomes, if its stored bytes are still `old`."""

    old: bytes | None
    new: list[Bytes] | None


def update_object(context: ArrayContext, writer: Writer, key: str, shape: Shape, change: Change) -> None:
    """Replace a chunk or shard of `shape` by `change(old)`, losing no other writer's change."""

    def change_buffer(old: Buffer | None) -> list[Bytes] | None:
        return change(None if old is None else np.frombuffer(old, np.uint8))

    limit = stored_limit(context.layout, 0, shape)
    try:
        writer.update(key, change_buffer, limit)
    except (ObjectTooLargeError, DamagedIndexError) as error:
        cause = error if isinstance(error, DamagedIndexError) else f"is larger than {limit} bytes, the most it can need"
        kind = "shard" if context.layout.levels else "chunk"
        raise CorruptChunkError(f"{context.name}, {kind} {key.removeprefix(context.prefix)}: {cause}") from error


def merged(job: WriteJob, editor: ChunkEditor, source: ScatterSource, rows: Table, old: ChunkBatch) -> ChunkBatch:
    """Decode the rows' old chunks, give them their new values, and encode them."""
    stack = editor.opened(old, job.shape_of(rows[0]), job.plan.chunks[rows])
    source.scatter(rows, stack)
    return editor.encode(stack, job.inside[rows])


class Draft:
    """What is new in rows `begin` to `end`, which lie in one shard, kept in memory until it is whole."""

    def __init__(self, job: WriteJob, editor: ChunkEditor, begin: int, end: int) -> None:
        self._job, self._editor, self._begin = job, editor, begin
        self._buffers: list[Bytes] = []
        self._ranges = np.empty((3, end - begin), np.int64)  # each row's buffer, offset and size
        self._uncovered: dict[ScatterSource, list[Table]] = {}  # rows

    def add(self, begin: int, chunks: ChunkBatch, source: ScatterSource) -> None:
        end = begin + len(chunks.sizes)
        ranges = self._ranges[:, begin - self._begin : end - self._begin]
        ranges[0], ranges[1], ranges[2] = len(self._buffers), chunks.offsets - chunks.offsets[0], chunks.sizes
        (data,) = parts_of(chunks) or [np.empty(0, np.uint8)]
        self._buffers.append(data.copy())  # a wave's memory is used again
        uncovered = begin + rows_where(~self._job.covered[-1][begin:end])
        if len(uncovered):
            self._uncovered.setdefault(source.lasting(uncovered), []).append(uncovered)

    def shard(self, depth: int, begin: int, end: int, old: Bytes | None) -> list[Bytes] | None:
        """The shard of that depth which holds these rows. Entries that they do not touch keep their bytes."""
        job = self._job
        layout, entries = job.context.layout, job.placement.entries[depth]
        edit = ShardEdit(layout, depth, job.index_shape(depth, begin), None if job.covered[depth][begin] else old)
        if depth + 1 == len(layout.levels):
            self._put_chunks(edit, begin, end)
        else:
            for _, first, last in job.units(depth + 1, begin, end):
                edit.put(entries[first], joined(self.shard(depth + 1, first, last, edit.get(entries[first]))))
        return edit.parts()

    def _put_chunks(self, edit: ShardEdit, begin: int, end: int) -> None:
        job, entries = self._job, self._job.placement.entries[-1]
        covered = begin + rows_where(job.covered[-1][begin:end])
        if len(covered):
            edit.put_ranges(entries[covered], self._buffers, *self._ranges[:, covered - self._begin])

        def merge(stack: tuple[ScatterSource, Table]) -> ChunkBatch:
            source, rows = stack
            return merged(job, self._editor, source, rows, edit.old_chunks(entries[rows]))

        work_bytes = (end - begin - len(covered)) * job.decoded_bytes.item(begin)
        threads = min(core_count(), work_bytes // tuning.thread_bytes + 1)
        stacks = list(self._stacks(begin, end, job.stack_rows(-(-work_bytes // threads))))
        for (_, rows), chunks in zip(stacks, parallel_map(merge, stacks, threads), strict=True):
            edit.put_ranges(entries[rows], [chunks.buffer], 0, chunks.offsets, chunks.sizes)

    def _stacks(self, begin: int, end: int, step: int) -> Iterator[tuple[ScatterSource, Table]]:
        """Cut the rows from `begin` to `end` that are not covered into stacks of `step` rows."""
        for source, tables in self._uncovered.items():
            if len(tables) > 1:
                tables[:] = [np.concatenate(tables)]
            rows = tables[0][slice(*tables[0].searchsorted([begin, end]))]
            yield from ((source, rows[at : at + step]) for at in range(0, len(rows), step))


class ShardStream:
    """Stores a covered shard as its rows come, in order. Of nested shards, it holds one inner shard at a time."""

    def __init__(self, job: WriteJob, editor: ChunkEditor, writer: Writer, number: int) -> None:
        first = int(job.firsts[0][number])
        self._job, self._editor, self._writer, self._key = job, editor, writer, job.keys[number]
        self._level, self._counts = job.context.layout.levels[0], job.index_shape(0, first)
        self._sizes = np.full(job.placement.entry_counts[0][first], ABSENT)
        self._upload: Upload | None = None
        self._inner: Draft | None = None

    def add(self, begin: int, chunks: ChunkBatch, source: ScatterSource) -> None:
        if len(self._job.placement.entries) > 1:
            self._add_nested(begin, chunks, source)
        else:
            self._sizes[self._job.placement.entries[0][begin : begin + len(chunks.sizes)]] = chunks.sizes
            self._append(parts_of(chunks))

    def _add_nested(self, begin: int, chunks: ChunkBatch, source: ScatterSource) -> None:
        job = self._job
        for number, low, high in job.units(1, begin, begin + len(chunks.sizes)):
            first, end = job.firsts[1][number : number + 2].tolist()
            inner = self._inner = self._inner or Draft(job, self._editor, first, end)
            inner.add(low, rows_of(chunks, low - begin, high - begin), source)
            if high == end:
                self._inner = None
                if parts := inner.shard(1, first, end, None):
                    self._sizes[job.placement.entries[0][first]] = sum(map(len, parts))
                    self._append(parts)

    def _append(self, parts: list[Bytes] | None) -> None:
        if parts:
            self._upload = self._upload or self._writer.begin(self._key, head_bytes(self._level, len(self._sizes)))
            self._upload.append(parts)

    def commit(self, guard: Guard | None) -> None:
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
