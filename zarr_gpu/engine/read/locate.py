"""Turns a job's chunks into byte ranges in its store or its cache, in stored order, and fetches those."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT, check_entries
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.cache import SIZE, SLAB, START, SlabCache
from zarr_gpu.engine.job import ReadJob, describe_chunk
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.shard_indexes import IndexWalk, Trust
from zarr_gpu.errors import CorruptChunkError, NodeNotFoundError
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, COLD_CONCURRENCY, WHOLE, ByteRanges, Medium, Reader
from zarr_gpu.tables import (
    CHANGED,
    MISSING,
    NO_ROOM,
    VALID,
    Bytes,
    Flags,
    Table,
    cut_by_weight,
    rows_where,
    run_starts,
    sort_rows,
)
from zarr_gpu.threads import check_cancelled, clocked, core_count
from zarr_gpu.tuning import tuning

# Decoded. Past this, one connection and one core take longer than the round trip for the index that is saved.
WHOLE_SHARD_BYTES = 8 * MiB


class ChunkRanges(NamedTuple):
    """Chunks within shards whose indexes the host has read, or within the slabs of a cache."""

    start: Table  # or ABSENT
    size: Table
    version: Table  # per key
    gap_bytes: int  # neighbours no further apart share a request


class ShardEntries(NamedTuple):
    """Chunks within shards that are fetched whole, index and all."""

    entry: Table
    entry_count: Table


@dataclass(eq=False)
class Located:
    """A job's chunks, and where a reader finds their bytes.

    Tables have a row per chunk of the job, unless they say per key. Without `within`, a chunk is a whole object. `job`
    is the caller's with its chunks in stored order. Fetching and decoding report back in `changed` and `rejected`.
    """

    job: ReadJob
    reader: Reader
    keys: list[str]
    object: Table  # index into `keys`; sorted
    changed: Flags  # per key: replaced during the read, so all its chunks must be read again
    within: ChunkRanges | ShardEntries | None = None
    rejected: Flags = field(init=False)  # per key: the device left a chunk of it to the host

    def __post_init__(self) -> None:
        self.rejected = np.zeros(len(self.keys), bool)

    @cached_property
    def opens_request(self) -> Flags:
        """Whether each chunk starts a request, or can share that of the one before it."""
        opens = run_starts(self.object)
        if isinstance(self.within, ChunkRanges) and len(opens) > 1:
            opens |= (self._gaps < 0) | (self._gaps > self.within.gap_bytes)
            opens[1:] |= self.within.start[:-1] == ABSENT
        return opens

    @cached_property
    def _gaps(self) -> Table:
        assert isinstance(self.within, ChunkRanges)
        start, size = self.within.start, self.within.size
        gaps = start.copy()
        gaps[1:] -= (start + size)[:-1]
        return gaps

    @cached_property
    def room_bytes(self) -> Table:
        """What each chunk takes of a buffer. For whole objects it is a guess."""
        if isinstance(self.within, ChunkRanges):
            size = self.within.size
            return size + np.where(self.opens_request, 0, self._gaps) if len(size) > 1 else size
        room = self.job.likely_stored_bytes
        if self.within is not None:
            index_bytes = self.job.context.layout.levels[0].index_bytes(self.within.entry_count)
            room += np.where(self.opens_request, index_bytes, 0)
        return room

    @cached_property
    def limit_bytes(self) -> int:
        """The size past which a stored chunk is damaged."""
        layout = self.job.context.layout
        return layout.chain.stored_limit(layout.grid.largest_shape)

    @cached_property
    def medium(self) -> Medium:
        """Where the chunks of a store of files are, judged by two of them."""
        count = len(self.object)
        if count < 2 or count * self.job.largest_bytes() < tuning.cold_read_bytes:
            return Medium.MEMORY
        for row in {count // 3, count - 1}:
            start = self.within.start.item(row) if isinstance(self.within, ChunkRanges) else 0
            medium = Medium.MEMORY if start == ABSENT else self.reader.medium_of(self.keys[self.object[row]], start)
            if medium is not Medium.MEMORY:
                break
        return medium

    @property
    def concurrency(self) -> int:
        """The fetches that are worth keeping in flight, or 0 if the cores bound the rate."""
        return self.job.context.store.concurrency or COLD_CONCURRENCY * (self.medium is Medium.NETWORK)

    def job_for(self, objects: Flags) -> ReadJob | None:
        """What is left to do for the flagged keys."""
        return self.job.take(rows_where(objects[self.object])) if np.count_nonzero(objects) else None

    def damage(self, row: int, cause: str | Exception) -> CorruptChunkError:
        return CorruptChunkError(f"{describe_chunk(self.job.context, self.job.plan.chunks[row])}: {cause}")

    def check_stored_size(self, row: int, size: int) -> None:
        if size > self.limit_bytes:
            raise self.damage(row, f"{size} bytes are stored, and such a chunk takes at most {self.limit_bytes}")

    def check_may_be_absent(self, row: int) -> None:
        if self.job.context.options.missing == "raise":
            where = describe_chunk(self.job.context, self.job.plan.chunks[row])
            raise NodeNotFoundError(f'{where}: it is not stored, and missing="raise"')


class Part(NamedTuple):
    """A run of located chunks, such as a batch or one job's share of a wave."""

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
        asks_first = located.within is None and located.job.largest_bytes(self.rows) > tuning.unasked_bytes
        return 0 if asks_first else self.room_bytes()


def locate(job: ReadJob, reader: Reader, trust: Trust, whole_shards: bool = False) -> Located:
    """Sort a job's chunks into stored order, and find their keys and ranges.

    The shards' indexes are read for that, unless the shards are to be fetched whole.
    """
    context, count = job.context, len(job.plan.chunks)
    if not context.layout.levels:
        return Located(job, reader, context.keys(job.plan.chunks), np.arange(count), np.zeros(count, bool))
    placement = job.placement
    order, opens = placement.by_object
    keys, object_of = context.keys(placement.objects[order[opens]]), opens.cumsum() - 1
    if whole_shards:
        entries = ShardEntries(placement.entries[0][order], placement.entry_counts[0][order])
        return Located(job.take(order), reader, keys, object_of, np.zeros(len(keys), bool), entries)
    walk = IndexWalk(context, reader, keys, object_of, trust)
    order = _walk_levels(walk, job)
    start, size = walk.start, walk.size
    if np.count_nonzero((start[1:] < start[:-1]) > opens[1:]):
        by_start = np.lexsort((start, object_of))
        start, size, order = start[by_start], size[by_start], order[by_start]
    ranges = ChunkRanges(start, np.where(start == ABSENT, 0, size), walk.version, context.store.gap_bytes)
    located = Located(job.take(order), reader, keys, object_of, walk.changed, ranges)
    largest = int(ranges.size.argmax())
    if (largest_bytes := ranges.size.item(largest)) > located.limit_bytes and trust is not Trust.NEVER:
        return locate(job, reader, Trust.NEVER)  # a cached index may be that of a shard that has been repaired
    located.check_stored_size(largest, largest_bytes)
    return located


def _walk_levels(walk: IndexWalk, job: ReadJob) -> Table:
    """Descend through the indexes of nested shards. Returns the order of the chunks in the walk's tables."""
    levels, placement = job.context.layout.levels, job.placement
    order, opens = placement.by_object
    if len(levels) > 1:
        order, _ = sort_rows([*placement.objects.T, *placement.entries[:-1]], len(order))
    for level, entries, shapes in zip(levels, placement.entries, placement.index_shapes, strict=True):
        walk.descend(level, opens, entries[order], shapes[order[opens]])
        if level is not levels[-1]:
            opens = opens | run_starts(entries[order])
    return order


class Fetched(NamedTuple):
    """What a fetch has found, with a row per chunk, or per shard where those are fetched whole."""

    status: Table
    offset: Table
    size: Table


def fetch_part(part: Part, buffer: Bytes, threads: int = 1) -> Fetched:
    """Fetch the chunks' stored bytes into `buffer`, and flag in `part.located` the objects that have changed."""
    located = part.located
    with clocked("fetch"):
        if isinstance(located.within, ChunkRanges):
            return _fetch_ranges(part, located.within, buffer, threads)
        answers = located.reader.fetch(_whole_objects(part), buffer, threads)
    return Fetched(answers.status, answers.offset, answers.size)


def _fetch_ranges(part: Part, ranges: ChunkRanges, buffer: Bytes, threads: int) -> Fetched:
    located, rows, size = part.located, part.rows, ranges.size[part.rows]
    present = rows_where(ranges.start[rows] != ABSENT)
    if len(present) == len(size):
        return Fetched(*_fetch_present(located, ranges, rows, buffer, threads), size)
    status, offset = np.where(located.changed[located.object[rows]], CHANGED, MISSING), np.zeros_like(size)
    if len(present):
        status[present], offset[present] = _fetch_present(located, ranges, part.begin + present, buffer, threads)
    return Fetched(status, offset, size)


def _fetch_present(
    located: Located, ranges: ChunkRanges, rows: slice | Table, buffer: Bytes, threads: int
) -> tuple[Table, Table]:
    """Fetch rows that their index shows to be stored. Returns the status and the offset of each."""
    requests, object_of, request = _merged_requests(located, ranges, rows)
    answers = located.reader.fetch(requests, buffer, threads)
    # The index promised these bytes, so anything less means another object, even where no version says so.
    lost = (answers.status != VALID) | (answers.size != requests.size)
    located.changed[object_of[lost]] = True
    return np.where(lost, CHANGED, VALID)[request], ranges.start[rows] + (answers.offset - requests.start)[request]


def _merged_requests(located: Located, ranges: ChunkRanges, rows: slice | Table) -> tuple[ByteRanges, Table, Table]:
    """Merge the ranges of neighbouring stored chunks. Returns the requests, their objects, and each row's request."""
    start, opens = ranges.start[rows], located.opens_request[rows].copy()
    opens[0] = True
    first = rows_where(opens)
    object_of, request_start = located.object[rows][first], start[first]
    lengths = np.maximum.reduceat(start + ranges.size[rows], first) - request_start
    return requests_for(located, object_of, request_start, lengths, ranges.version), object_of, opens.cumsum() - 1


def requests_for(located: Located, object_of: Table, start: Table, size: Table, version: Table | None) -> ByteRanges:
    """Make the requests for ranges of some objects.

    `object_of` is sorted, and it and `version` go by `located.keys`.
    """
    opens_key = run_starts(object_of)
    objects = object_of[opens_key]
    keys = [located.keys[number] for number in objects.tolist()]
    return ByteRanges(keys, opens_key.cumsum() - 1, start, size, None if version is None else version[objects])


def _whole_objects(part: Part) -> ByteRanges:
    located = part.located
    keys = located.keys[located.object[part.begin] : located.object[part.end - 1] + 1]
    limit_bytes = located.limit_bytes if located.within is None else None
    whole = np.full(len(keys), WHOLE)
    return ByteRanges(keys, np.arange(len(keys)), np.zeros(len(keys), np.int64), whole, limit_bytes=limit_bytes)


def prefetch_part(part: Part) -> None:
    """Have the disk start on the chunks, which are fetched later."""
    located = part.located
    if not isinstance(ranges := located.within, ChunkRanges):
        located.reader.prefetch(_whole_objects(part))
    elif len(present := rows_where(ranges.start[part.rows] != ABSENT)):
        located.reader.prefetch(_merged_requests(located, ranges, part.begin + present)[0])


def covers_its_shard(job: ReadJob) -> Flags:
    """Whether the job wants all that each chunk's shard has within the array. There is one level of shards."""
    (shards, grid), (order, opens) = job.context.layout.grids, job.placement.by_object
    shard_of, leaders = opens.cumsum() - 1, order[opens]
    first_chunks = grid.chunks_at(shards.starts_of(job.placement.objects[leaders]))
    to_the_edge = np.array(grid.counts(job.context.metadata.shape), np.int64) - first_chunks
    counts = np.minimum(to_the_edge, job.placement.index_shapes[0][leaders]).prod(axis=1)
    covers = np.empty(len(order), bool)
    covers[order] = (counts == np.bincount(shard_of))[shard_of]
    return covers


def split_whole_shards(job: ReadJob) -> tuple[ReadJob | None, ReadJob | None]:
    """Split a job of the host route into the chunks of shards that are best fetched whole, and the others."""
    layout, dtype = job.context.layout, job.context.metadata.dtype
    if not (job.context.store.concurrency and len(layout.levels) == 1 and layout.grids[0].is_regular):
        return None, job
    if dtype.hasobject or math.prod(layout.grids[0].largest_shape) * dtype.itemsize > WHOLE_SHARD_BYTES:
        return None, job
    covers = covers_its_shard(job)
    whole, others = (job.take(rows) if len(rows) else None for rows in map(rows_where, (covers, ~covers)))
    return whole, others


def find_chunks(part: Part, entries: ShardEntries, shards: Fetched, buffer: Bytes) -> Fetched:
    """Find the chunks within whole shards. A shard that is too large or damaged is left to the next try."""
    located = part.located
    firsts = np.flatnonzero(located.opens_request[part.rows]).tolist()
    wanted, first_key = entries.entry[part.rows], int(located.object[part.begin])
    chunks = Fetched(np.full_like(wanted, MISSING), np.zeros_like(wanted), np.zeros_like(wanted))
    columns = map(slice, firsts, [*firsts[1:], None]), *np.array(shards).tolist()
    for key, (rows, status, offset, size) in enumerate(zip(*columns, strict=True), first_key):
        if status == VALID and (index := _index_in(part, buffer[offset : offset + size])) is not None:
            start, chunks.size[rows] = index[wanted[rows]].T
            chunks.status[rows], chunks.offset[rows] = np.where(start == ABSENT, MISSING, VALID), offset + start
        elif status != MISSING:
            chunks.status[rows], located.changed[key] = CHANGED, True
    return chunks


def _index_in(part: Part, shard: Bytes) -> Table | None:
    layout = part.located.job.context.layout
    level = layout.levels[0]
    shape = layout.grid.counts(layout.grids[0].largest_shape)
    size = level.index_bytes(math.prod(shape))
    try:
        index = level.decode_index(shard[:size] if level.index_at_start else shard[-size:], shape)
        check_entries(index, len(shard), size, level.index_at_start)
    except CorruptChunkError:
        return None
    return index if index[:, 1].max() <= part.located.limit_bytes else None


def split_by_cache(job: ReadJob, decoding_gpu: Gpu | None) -> tuple[Located | None, ReadJob | None]:
    """Split a job into the chunks that its cache serves, loading those that fit, and the rest."""
    context = job.context
    if context.cache is None:
        return None, job
    slab_cache = context.cache.slab_cache(decoding_gpu, context.layout.grid.counts(context.metadata.shape))
    if slab_cache is None:
        return None, job
    numbers = slab_cache.numbers_of(job.plan.chunks)
    known, entries = slab_cache.table.find(numbers)
    context.last_check.fetches += not known.all()
    generation = slab_cache.generation  # a change that starts after the look below moves it on
    if not (known.all() or slab_cache.is_full or context.cache.is_changing()):
        _load(slab_cache, generation, job.take(np.flatnonzero(~known)))
        known, entries = slab_cache.table.find(numbers)
    hits = _in_slabs(slab_cache, job, np.flatnonzero(known), entries) if known.any() else None
    return hits, None if known.all() else job.take(np.flatnonzero(~known))


def _in_slabs(slab_cache: SlabCache, job: ReadJob, rows: Table, entries: Table) -> Located:
    rows = rows[np.lexsort((entries[START, rows], entries[SLAB, rows]))]
    slab, start, size = entries[SLAB, rows], entries[START, rows], entries[SIZE, rows]
    opens = run_starts(slab)
    keys = [str(number) for number in slab[opens].tolist()]
    ranges = ChunkRanges(start, size, np.full(len(keys), ANY_VERSION), gap_bytes=0)
    return Located(job.take(rows), slab_cache, keys, opens.cumsum() - 1, np.zeros(len(keys), bool), ranges)


def _load(slab_cache: SlabCache, generation: int, job: ReadJob) -> None:
    # A snapshot from before that generation could hold a shard that this process has replaced since.
    with job.context.store.snapshot() as reader:
        located = locate(job, reader, Trust.IF_ALL_PRESENT)
        for begin, end in cut_by_weight(located.room_bytes, tuning.cache_load_bytes):
            check_cancelled()
            if not slab_cache.is_full:
                part = Part(located, begin, end)
                _load_part(slab_cache, generation, part, part.first_room_bytes())


def _load_part(slab_cache: SlabCache, generation: int, part: Part, room_bytes: int) -> None:
    located = part.located
    with host_scratch(room_bytes) as buffer:
        status, offset, size = fetch_part(part, buffer, core_count())
        rows = np.flatnonzero((status == VALID) | (status == MISSING))
        rows = rows[offset[rows].argsort(kind="stable")]
        numbers, found = slab_cache.numbers_of(located.job.plan.chunks[part.begin + rows]), status[rows] == VALID
        slab_cache.add(generation, numbers, buffer, np.where(found, offset[rows], ABSENT), size[rows] * found)
    for row in np.flatnonzero((status == NO_ROOM) & (size <= located.limit_bytes)).tolist():
        _load_part(slab_cache, generation, Part(located, part.begin + row, part.begin + row + 1), int(size[row]))
