"""Packs chunks into shards, for both routes: in the order of their index, without gaps."""

import math

import numpy as np

from zarr_gpu.codecs.layout import Layout
from zarr_gpu.codecs.shard_index import ABSENT, ShardLevel, check_entries
from zarr_gpu.engine.write.encoded import NOT_STORED, OldChunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB
from zarr_gpu.tables import Bytes, Shape, Table, offsets_of

# Writers that append to a shard leave dead bytes in it, so a sound one can be much larger than its chunks.
_DEAD_BYTES_FACTOR, _DEAD_BYTES = 4, GiB

Column = Table | int


class DamagedIndexError(CorruptChunkError):
    """Does not yet name the array and the key."""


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
    """For entries of these sizes that lie back to back."""
    table = np.column_stack([head_bytes(level, len(sizes)) + offsets_of(np.maximum(sizes, 0)), sizes])
    table[sizes == NOT_STORED] = ABSENT
    return level.encode_index(table, counts)


def joined(parts: list[Bytes] | None) -> Bytes | None:
    return None if parts is None else np.concatenate(parts)


class ShardEdit:
    """A shard of `counts` entries along each axis, each a range of the old shard or of a newer buffer."""

    def __init__(self, layout: Layout, depth: int, counts: Shape, old: Bytes | None) -> None:
        self._level, self._counts = layout.levels[depth], counts
        self._buffers = [np.empty(0, np.uint8) if old is None else old]
        self._buffer, self._offset = np.zeros((2, math.prod(counts)), np.int64)
        self._size = np.full_like(self._offset, NOT_STORED)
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
        return np.flatnonzero(self._size != NOT_STORED)

    def get(self, entry: int) -> Bytes | None:
        offset, size = self._offset[entry], self._size[entry]
        return None if size == NOT_STORED else self._buffers[self._buffer[entry]][offset : offset + size]

    def old_chunks(self, entries: Table) -> OldChunks:
        """Entries that have not been changed."""
        return OldChunks(self._buffers[0], self._offset[entries], self._size[entries])

    def put_ranges(self, entries: Column, buffers: list[Bytes], buffer: Column, offset: Column, size: Column) -> None:
        self._buffer[entries], self._offset[entries], self._size[entries] = len(self._buffers) + buffer, offset, size
        self._buffers += buffers

    def put(self, entry: int, data: Bytes | None) -> None:
        if data is None:
            self.remove(entry)
        else:
            self.put_ranges(entry, [data], 0, 0, len(data))

    def remove(self, entries: Column) -> None:
        self._size[entries] = NOT_STORED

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
