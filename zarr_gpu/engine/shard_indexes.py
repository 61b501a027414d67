"""Looks chunks up in their shards' indexes, which are kept between reads."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT, ShardLevel, check_entries
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, COLD_CONCURRENCY, WHOLE, ByteRanges, Reader
from zarr_gpu.tables import MISSING, VALID, Bytes, Flags, Shape, Table, cut_by_weight, rows_where, run_starts
from zarr_gpu.threads import PerProcess, clocked
from zarr_gpu.tuning import tuning

# At 16 bytes an entry, the indexes of 2 TiB in chunks of 256 KiB.
CACHE_BYTES = 128 * MiB
# What the key and the Python objects of a cached index take.
_ENTRY_OVERHEAD_BYTES = 500
# For more, the store may use threads, as it does where opening a file is slow.
_FEW_SHARDS = 4


class Trust(Enum):
    """When a cached index may stand in for the stored one. Only a fetch of a chunk tests its version."""

    NEVER = auto()
    #: For callers who act on an absent chunk before they know whether its shard has changed.
    IF_ALL_PRESENT = auto()
    IF_ANY_PRESENT = auto()


class _Index(NamedTuple):
    version: int
    entries: Table


class IndexCache:
    """Keeps shard indexes between reads. The least recently used go first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._indexes: OrderedDict[Hashable, _Index] = OrderedDict()
        self._held_bytes = 0

    def get(self, name: Hashable) -> _Index | None:
        with self._lock:
            if (index := self._indexes.get(name)) is not None:
                self._indexes.move_to_end(name)
            return index

    def replace(self, name: Hashable, index: _Index | None) -> None:
        with self._lock:
            self._drop(name)
            if index is not None:
                self._indexes[name] = index
                self._held_bytes += index.entries.nbytes + _ENTRY_OVERHEAD_BYTES
            while self._held_bytes > CACHE_BYTES:
                self._drop(next(iter(self._indexes)))

    def clear(self) -> None:
        with self._lock:
            self._indexes.clear()
            self._held_bytes = 0

    def _drop(self, name: Hashable) -> None:
        if (index := self._indexes.pop(name, None)) is not None:
            self._held_bytes -= index.entries.nbytes + _ENTRY_OVERHEAD_BYTES


_cache = PerProcess(IndexCache)


def release_indexes() -> None:
    _cache().clear()


class _Shard(NamedTuple):
    """A shard, or a shard within one, and the rows of the chunks that are wanted from it."""

    object: int
    start: int
    size: int
    rows: slice
    index_shape: Shape


class IndexWalk:
    """Narrows each chunk's byte range from its whole object, one level of sharding at a time."""

    def __init__(self, context: ArrayContext, reader: Reader, keys: list[str], object_of: Table, trust: Trust) -> None:
        self._context, self._reader, self._trust = context, reader, trust
        self._keys, self._object = keys, object_of
        self.start, self.size = np.zeros(len(object_of), np.int64), np.full(len(object_of), WHOLE)
        self.version = np.full(len(keys), ANY_VERSION)
        self.changed = np.zeros(len(keys), bool)

    def descend(self, level: ShardLevel, opens_shard: Flags, entries: Table, index_shapes: Table) -> None:
        """Narrow each range by one level's indexes.

        Chunks of one shard are neighbours, and `opens_shard` marks the first of each. Shapes are per shard.
        """
        first = rows_where(opens_shard)
        bounds = [*first.tolist(), len(entries)]
        columns = self._object[first].tolist(), self.start[first].tolist(), self.size[first].tolist()
        shards = map(_Shard, *columns, map(slice, bounds, bounds[1:]), map(tuple, index_shapes.tolist()))
        unknown = [shard for shard in shards if shard.start != ABSENT and not self._from_cache(shard, entries)]
        if not unknown:
            return
        index_bytes = np.array([level.index_bytes(math.prod(shard.index_shape)) for shard in unknown])
        for begin, end in cut_by_weight(index_bytes, tuning.index_batch_bytes):
            with clocked("fetch"):
                self._from_store(level, unknown[begin:end], index_bytes[begin:end], entries)

    def _name(self, shard: _Shard) -> Hashable:
        return self._context.identity, self._keys[shard.object], shard.start, shard.size, shard.index_shape

    def _from_cache(self, shard: _Shard, entries: Table) -> bool:
        index = None if self._trust is Trust.NEVER else _cache().get(self._name(shard))
        if index is None or (shard.size != WHOLE and index.version != self.version[shard.object]):
            return False
        found = index.entries.take(entries[shard.rows], axis=0)
        present = np.count_nonzero(found[:, 0] != ABSENT)
        if present < (len(found) if self._trust is Trust.IF_ALL_PRESENT else 1):
            return False
        self._narrow(shard, index.version, found)
        return True

    def _from_store(self, level: ShardLevel, shards: list[_Shard], index_bytes: Table, entries: Table) -> None:
        object_of, start, size = np.array([shard[:3] for shard in shards]).T
        asked = np.where(size == WHOLE, index_bytes, np.minimum(index_bytes, size))
        if not level.index_at_start:
            start = start + np.maximum(size, 0) - asked
        opens = run_starts(object_of)
        objects, key_of = object_of[opens], opens.cumsum() - 1
        requests = ByteRanges([self._keys[i] for i in objects.tolist()], key_of, start, asked, self.version[objects])
        buffer = np.empty(asked.sum(), np.uint8)
        answers = self._reader.fetch(requests, buffer, COLD_CONCURRENCY if len(objects) > _FEW_SHARDS else 1)
        columns = answers.status.tolist(), answers.offset.tolist(), answers.size.tolist(), key_of.tolist()
        for shard, status, offset, length, key in zip(shards, *columns, strict=True):
            index = None
            if status == VALID:
                shard_bytes = int(answers.object_size[key]) if shard.size == WHOLE else shard.size
                table = self._parse(level, shard, buffer[offset : offset + length], shard_bytes)
                version = int(answers.version[key])
                self._narrow(shard, version, table[entries[shard.rows]])
                index = _Index(version, table) if version != ANY_VERSION and answers.settled[key] else None
            else:
                self.start[shard.rows] = ABSENT
                self.changed[shard.object] |= status != MISSING or shard.size != WHOLE
            self._remember(shard, index)

    def _remember(self, shard: _Shard, index: _Index | None) -> None:
        _cache().replace(self._name(shard), index)

    def _parse(self, level: ShardLevel, shard: _Shard, data: Bytes, shard_bytes: int) -> Table:
        try:
            return _checked_index(level, shard, data, shard_bytes)
        except CorruptChunkError as error:
            key = self._keys[shard.object].removeprefix(self._context.prefix)
            raise CorruptChunkError(f"{self._context.name}, shard {key}: {error}") from None

    def _narrow(self, shard: _Shard, version: int, found: Table) -> None:
        self.version[shard.object] = version
        start, self.size[shard.rows] = found[:, 0], found[:, 1]
        self.start[shard.rows] = np.where(start == ABSENT, ABSENT, start + shard.start) if shard.start else start


class WholeIndexWalk(IndexWalk):
    """Has a row per shard and keeps all of its index, or what is wrong with it. The cache is left alone."""

    def __init__(self, context: ArrayContext, reader: Reader, keys: list[str], object_of: Table) -> None:
        super().__init__(context, reader, keys, object_of, Trust.NEVER)
        self.tables: dict[int, Table] = {}
        self.damage: dict[int, str] = {}

    def _parse(self, level: ShardLevel, shard: _Shard, data: Bytes, shard_bytes: int) -> Table:
        try:
            table = self.tables[shard.rows.start] = _checked_index(level, shard, data, shard_bytes)
        except CorruptChunkError as error:
            self.damage[shard.rows.start] = str(error)
            return np.full((1, 2), ABSENT)
        return table

    def _remember(self, shard: _Shard, index: _Index | None) -> None:
        pass


def _checked_index(level: ShardLevel, shard: _Shard, data: Bytes, shard_bytes: int) -> Table:
    table = level.decode_index(data, shard.index_shape)
    check_entries(table, shard_bytes, len(data), level.index_at_start)
    return table
