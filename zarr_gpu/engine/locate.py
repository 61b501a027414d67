"""Turns a job's chunks into byte ranges, in the order in which they are stored."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.placement import describe_chunk
from zarr_gpu.engine.shard_indexes import IndexWalk, Trust
from zarr_gpu.errors import CorruptChunkError, NodeNotFoundError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import Reader
from zarr_gpu.tables import Flags, Table, rows_where, run_starts, sort_rows

# Memory for a larger chunk is taken only once the store has said that it exists, and how large it is.
UNASKED_BYTES = 64 * MiB


class Ranges(NamedTuple):
    """Chunks within shards whose indexes the host has read, or within the slabs of a cache."""

    start: Table  # or ABSENT
    size: Table
    version: Table  # per key
    gap_bytes: int  # neighbours no further apart share a request


class Entries(NamedTuple):
    """Chunks within shards that are fetched whole, index and all."""

    entry: Table
    entry_count: Table


@dataclass(eq=False)
class Located:
    """Tables have a row per chunk of the job, unless they say per key. Without `within`, a chunk is a whole object.

    `job` is the caller's with its chunks in stored order. Fetching and decoding report back in `changed` and `refused`.
    """

    job: Job
    reader: Reader
    keys: list[str]
    object: Table  # index into `keys`; sorted
    changed: Flags  # per key: replaced during the read, so all its chunks must be read again
    within: Ranges | Entries | None = None
    refused: Flags = field(init=False)  # per key: the device left a chunk of it to the host

    def __post_init__(self) -> None:
        self.refused = np.zeros(len(self.keys), bool)

    @cached_property
    def opens_request(self) -> Flags:
        """False where a chunk can share the request of the one before it."""
        opens = run_starts(self.object)
        if isinstance(self.within, Ranges) and len(opens) > 1:
            opens |= (self._gaps < 0) | (self._gaps > self.within.gap_bytes)
            opens[1:] |= self.within.start[:-1] == ABSENT
        return opens

    @cached_property
    def _gaps(self) -> Table:
        assert isinstance(self.within, Ranges)
        start, size = self.within.start, self.within.size
        gaps = start.copy()
        gaps[1:] -= (start + size)[:-1]
        return gaps

    @cached_property
    def room_bytes(self) -> Table:
        """What each chunk takes of a buffer. For whole objects it is a guess."""
        if isinstance(self.within, Ranges):
            size = self.within.size
            return size + np.where(self.opens_request, 0, self._gaps) if len(size) > 1 else size
        room = self.job.likely_stored_bytes
        if self.within is not None:
            room += np.where(
                self.opens_request, self.job.stored.layout.levels[0].index_bytes(self.within.entry_count), 0
            )
        return room

    @cached_property
    def limit_bytes(self) -> int:
        """No valid stored chunk is larger."""
        layout = self.job.stored.layout
        return layout.chain.stored_limit(layout.grid.largest_shape)

    def job_for(self, objects: Flags) -> Job | None:
        """What is left to do for the flagged keys."""
        return self.job.take(rows_where(objects[self.object])) if np.count_nonzero(objects) else None

    def damage(self, row: int, cause: str | Exception) -> CorruptChunkError:
        return CorruptChunkError(f"{describe_chunk(self.job.stored, self.job.plan.chunks[row])}: {cause}")

    def check_stored_size(self, row: int, size: int) -> None:
        if size > self.limit_bytes:
            raise self.damage(row, f"{size} bytes are stored, and such a chunk takes at most {self.limit_bytes}")

    def check_may_be_absent(self, row: int) -> None:
        if self.job.stored.options.missing == "raise":
            where = describe_chunk(self.job.stored, self.job.plan.chunks[row])
            raise NodeNotFoundError(f'{where}: it is not stored, and missing="raise"')


class Part(NamedTuple):
    """A stretch of located chunks."""

    located: Located
    begin: int
    end: int

    @property
    def rows(self) -> slice:
        return slice(self.begin, self.end)

    def room_bytes(self) -> int:
        return int(self.located.room_bytes[self.rows].sum())

    def first_room_bytes(self) -> int:
        """The host buffer for its first fetch. A whole object that finds no room there is fetched again."""
        located = self.located
        asks_first = located.within is None and located.job.largest_bytes(self.rows) > UNASKED_BYTES
        return 0 if asks_first else self.room_bytes()


def locate(job: Job, reader: Reader, trust: Trust, whole_shards: bool = False) -> Located:
    stored, count = job.stored, len(job.plan.chunks)
    if not stored.layout.levels:
        return Located(job, reader, stored.keys(job.plan.chunks), np.arange(count), np.zeros(count, bool))
    placement = job.placement
    order, opens = placement.by_object
    keys, object_of = stored.keys(placement.objects[order[opens]]), opens.cumsum() - 1
    if whole_shards:
        entries = Entries(placement.entries[0][order], placement.entry_counts[0][order])
        return Located(job.take(order), reader, keys, object_of, np.zeros(len(keys), bool), entries)
    walk = IndexWalk(stored, reader, keys, object_of, trust)
    order = _walk_levels(walk, job)
    start, size = walk.start, walk.size
    if np.count_nonzero((start[1:] < start[:-1]) > opens[1:]):
        by_start = np.lexsort((start, object_of))
        start, size, order = start[by_start], size[by_start], order[by_start]
    ranges = Ranges(start, np.where(start == ABSENT, 0, size), walk.version, stored.store.gap_bytes)
    located = Located(job.take(order), reader, keys, object_of, walk.changed, ranges)
    largest = int(ranges.size.argmax())
    if (largest_bytes := ranges.size.item(largest)) > located.limit_bytes and trust is not Trust.NEVER:
        return locate(job, reader, Trust.NEVER)  # a cached index may be that of a shard that has been repaired
    located.check_stored_size(largest, largest_bytes)
    return located


def _walk_levels(walk: IndexWalk, job: Job) -> Table:
    """Returns the order of the chunks in the walk's tables."""
    levels, placement = job.stored.layout.levels, job.placement
    order, opens = placement.by_object
    if len(levels) > 1:
        order, _ = sort_rows([*placement.objects.T, *placement.entries[:-1]], len(order))
    for level, entries, shapes in zip(levels, placement.entries, placement.index_shapes, strict=True):
        walk.descend(level, opens, entries[order], shapes[order[opens]])
        if level is not levels[-1]:
            opens = opens | run_starts(entries[order])
    return order
