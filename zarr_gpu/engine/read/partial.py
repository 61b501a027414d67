"""Fetches only the wanted parts of chunks: byte ranges of uncompressed ones, and the blocks of Blosc's frames.

The host route uses `fetch_parts`, and the device route `fetch_hulls`. Nothing here reports damage. A chunk with
anything odd about it is left to be fetched whole, which names the cause.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.codecs.partial import HEAD_BYTES, Access, StoredPart, Wanted
from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.read.locate import ChunkRanges, Fetched, Located, Part, ShardEntries, requests_for
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.stores.base import ANY_VERSION
from zarr_gpu.tables import MISSING, REJECTED, VALID, Bytes, Table, rows_where
from zarr_gpu.threads import clocked
from zarr_gpu.tuning import tuning

# The parts of a batch are fetched and decoded in groups of at most this many usual batches of stored bytes, and this
# many parts. The batch alone bounds neither: it was cut before its frames had said how large their blocks are.
_GROUP_BATCHES, _GROUP_PARTS = 4, 4096

#: For rows of a job: each wanted part of the chunk, with its stored bytes.
FoundParts: TypeAlias = dict[int, list[tuple[StoredPart, Bytes]]]


class NotFetched(NamedTuple):
    """The rows of a job of which no parts were fetched."""

    absent: list[int]
    left: list[int]  # to be fetched whole, unless their shard has changed


class _Listed(NamedTuple):
    """A part that is yet to be fetched, with the row and the stored size of its chunk."""

    row: int
    chunk_bytes: int
    part: StoredPart


def may_fetch_parts(located: Located) -> bool:
    """Whether the codecs and the store allow chunks to be fetched in part."""
    job, chain = located.job, located.job.context.layout.chain
    if not (chain.has_stored_parts and located.reader.serves_parts) or job.spans is None:
        return False
    if isinstance(located.within, ShardEntries):
        return False
    if chain.access is Access.BLOCKS:
        return not job.context.store.concurrency  # over a network, asking for a frame's header first costs more
    # Whole neighbours in a shard share a request, so a part of each must save more than a request costs.
    return located.within is None or job.largest_bytes() >= 2 * located.within.gap_bytes


def fetches_parts(part: Part) -> bool:
    """Whether these chunks are fetched in part: it is allowed, and saves enough to repay the further requests."""
    job, count = part.located.job, part.end - part.begin
    if job.spans is None or not may_fetch_parts(part.located):
        return False
    needed_bytes = int(job.needed_bytes[part.rows].sum()) // count
    is_copied = job.context.layout.chain.access is Access.BYTES
    return job.largest_bytes() - needed_bytes >= (needed_bytes if is_copied else 2 * tuning.codec_block_bytes)


def fetch_parts(part: Part, cores: int, decode: Callable[[FoundParts], list[int]]) -> NotFetched:
    """Fetch the wanted parts of these chunks, and hand them to `decode` in groups that keep so many cores busy.

    The bytes are valid only during that call. It returns the rows that it failed to decode.
    """
    located, others = part.located, NotFetched([], [])
    job, chain, rows = located.job, located.job.context.layout.chain, _stored_rows(part, others)
    if chain.access is Access.BYTES:
        heads, sizes, versions = [np.empty(0, np.uint8)] * len(rows), [job.largest_bytes()] * len(rows), None
    else:
        rows, heads, sizes, versions = _fetch_heads(located, rows, others)
    assert job.spans is not None
    shape, threads = job.context.layout.grid.largest_shape, max(1, cores // (part.end - part.begin))
    group, group_bytes, group_chunks = list[_Listed](), 0, 0
    for row, head, size in zip(rows, heads, sizes, strict=True):
        try:
            parts = chain.stored_parts(head, size, shape, Wanted(job.spans.of_chunk(row), threads))
        except CorruptChunkError:
            parts = []
        # The ranges overlap where blocks are stored out of order.
        if not 0 < (parts_bytes := sum(each.stop - each.start for each in parts)) <= size:
            others.left.append(row)
            continue
        group += [_Listed(row, size, each) for each in parts]
        group_bytes, group_chunks = group_bytes + parts_bytes, group_chunks + 1
        is_full = group_bytes >= _GROUP_BATCHES * tuning.host_batch_bytes or len(group) >= _GROUP_PARTS
        if is_full and group_chunks >= cores:
            _fetch_group(located, group, versions, decode, others)
            group, group_bytes, group_chunks = [], 0, 0
    if group:
        _fetch_group(located, group, versions, decode, others)
    return others


def _fetch_group(
    located: Located,
    group: list[_Listed],
    versions: Table | None,
    decode: Callable[[FoundParts], list[int]],
    others: NotFetched,
) -> None:
    """Fetch the parts into one buffer, and decode those of the chunks of which all came."""
    rows, chunk_bytes, start, stop = np.array([(row, size, part.start, part.stop) for row, size, part in group]).T
    with host_scratch(int((stop - start).sum())) as buffer:
        answers = _fetch(located, rows, start, stop - start, buffer, versions)
        status = np.where((answers.status == VALID) & (answers.chunk_bytes != chunk_bytes), REJECTED, answers.status)
        failed = {group[at].row: status.item(at) for at in rows_where(status != VALID).tolist()}
        found: FoundParts = {}
        for (row, _, part), offset in zip(group, answers.offset.tolist(), strict=True):
            if row not in failed:
                found.setdefault(row, []).append((part, buffer[offset : offset + part.stop - part.start]))
        for row, cause in failed.items():
            (others.absent if cause == MISSING else others.left).append(row)
        others.left.extend(decode(found))


def _stored_rows(part: Part, others: NotFetched) -> list[int]:
    """List the rows that no shard's index shows to be absent, and note the absent ones in `others`."""
    located = part.located
    if not isinstance(located.within, ChunkRanges):
        return list(range(part.begin, part.end))
    is_absent = located.within.start[part.rows] == ABSENT
    if np.count_nonzero(is_absent):
        has_changed = located.changed[located.object[part.rows]]
        others.absent.extend((part.begin + rows_where(is_absent & ~has_changed)).tolist())
    return (part.begin + rows_where(~is_absent)).tolist()


def _fetch_heads(
    located: Located, rows: list[int], others: NotFetched
) -> tuple[list[int], list[Bytes], list[int], Table | None]:
    """Fetch the first bytes of each chunk.

    Returns the rows that were found, those bytes and the chunks' sizes; and without shards, each key's version.
    """
    if not rows:
        return [], [], [], None
    table, within = np.array(rows), located.within
    asked = np.minimum(within.size[table], HEAD_BYTES) if isinstance(within, ChunkRanges) else table * 0 + HEAD_BYTES
    buffer = np.empty(len(rows) * HEAD_BYTES, np.uint8)
    status, offset, sizes, version = _fetch(located, table, np.zeros_like(table), asked, buffer)
    versions = None
    if within is None:  # without a version, the blocks could come from a later chunk than their offsets
        is_odd = (version == ANY_VERSION) | (sizes > located.limit_bytes)
        status = np.where((status == VALID) & is_odd, REJECTED, status)
        versions = np.empty(len(located.keys), np.int64)
        versions[table] = version
    found = status == VALID
    if not found.all():
        others.absent.extend(table[status == MISSING].tolist())
        others.left.extend(table[status > MISSING].tolist())
    starts, sizes = offset[found].tolist(), sizes[found].tolist()
    heads = [buffer[start : start + min(size, HEAD_BYTES)] for start, size in zip(starts, sizes, strict=True)]
    return table[found].tolist(), heads, sizes, versions


class _Answers(NamedTuple):
    """A row for each range that was asked for."""

    status: Table  # VALID, MISSING, or any other for a chunk that is left
    offset: Table
    chunk_bytes: Table  # of the whole stored chunk
    version: Table


def _fetch(
    located: Located,
    rows: Table,
    start: Table,
    size: Table,
    buffer: Bytes,
    versions: Table | None = None,
    threads: int = 1,
) -> _Answers:
    """Fetch ranges that count from the starts of the chunks in `rows`, which are sorted."""
    within, object_of = located.within, located.object[rows]
    if isinstance(within, ChunkRanges):
        requests = requests_for(located, object_of, within.start[rows] + start, size, within.version)
    else:
        requests = requests_for(located, object_of, start, size, versions)
    with clocked("fetch"):
        answers = located.reader.fetch(requests, buffer, threads)
    chunk_bytes = within.size[rows] if isinstance(within, ChunkRanges) else answers.object_size[requests.object]
    is_short = (answers.status == VALID) & (answers.size < np.minimum(size, chunk_bytes - start))
    is_lost = is_short | (answers.status == MISSING) & (within is not None)
    status = np.where(is_lost, REJECTED, answers.status)
    if within is not None:  # the index promised these bytes, so the shard is another one now
        located.changed[object_of[status != VALID]] = True
    return _Answers(status, answers.offset, chunk_bytes, answers.version[requests.object])


def fetch_hulls(part: Part, buffer: Bytes, threads: int) -> Fetched:
    """Fetch the hull of each uncompressed chunk. One of another size than it should have is REJECTED."""
    located, others, chunk_bytes = part.located, NotFetched([], []), part.located.job.largest_bytes()
    assert located.job.spans is not None
    start, stop = located.job.spans.hulls(part.rows)
    fetched = Fetched(np.full_like(start, REJECTED), np.zeros_like(start), stop - start)
    rows = np.array(_stored_rows(part, others), np.int64)
    if isinstance(located.within, ChunkRanges):  # the buffer has only as much room as the index gives each chunk
        rows = rows[located.within.size[rows] == chunk_bytes]
    if len(own := rows - part.begin):
        answers = _fetch(located, rows, start[own], fetched.size[own], buffer, threads=threads)
        has_other_size = (answers.status == VALID) & (answers.chunk_bytes != chunk_bytes)
        fetched.status[own], fetched.offset[own] = np.where(has_other_size, REJECTED, answers.status), answers.offset
    fetched.status[np.array(others.absent, np.int64) - part.begin] = MISSING
    return fetched
