"""Fetches only the wanted parts of chunks: byte ranges of uncompressed ones, and the blocks of Blosc's frames.

Nothing here reports damage. A chunk with anything odd about it is left to be fetched whole, which names the cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.partial import HEAD_BYTES, Access, StoredPart, Wanted
from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.read.locate import ChunkRanges, Fetched, Located, Part, requests_for
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.stores.base import ANY_VERSION
from zarr_gpu.tables import MISSING, REJECTED, VALID, Bytes, Table, rows_where
from zarr_gpu.tuning import tuning


def may_fetch_parts(located: Located) -> bool:
    """Whether the codecs and the store allow it. Over a network, asking for a frame's header first would cost more."""
    context = located.job.context
    if not (context.layout.chain.has_stored_parts and located.reader.serves_parts) or located.job.spans is None:
        return False
    if not (located.within is None or isinstance(located.within, ChunkRanges)):
        return False
    return context.layout.chain.access is Access.BYTES or not context.store.concurrency


def fetches_parts(part: Part) -> bool:
    """Whether that saves enough to repay the further requests."""
    job, count = part.located.job, part.end - part.begin
    if not may_fetch_parts(part.located):
        return False
    chunk_bytes, needed_bytes = job.largest_bytes(), int(job.needed_bytes[part.rows].sum()) // count
    if job.context.layout.chain.access is Access.BYTES:
        return chunk_bytes - needed_bytes >= max(needed_bytes, job.context.store.gap_bytes)
    return chunk_bytes - needed_bytes >= 2 * tuning.codec_block_bytes


class PartialChunks(NamedTuple):
    """What a fetch has found. The numbers are rows of the job."""

    found: dict[int, list[tuple[StoredPart, Bytes]]]  # each part with its stored bytes
    absent: list[int]
    left: list[int]  # to be fetched whole, unless their shard has changed


@contextmanager
def fetched_parts(part: Part, threads: int) -> Iterator[PartialChunks]:
    """The stored bytes are valid within the context. The parts of each chunk are cut for so many threads."""
    located, chunks = part.located, PartialChunks({}, [], [])
    chain, rows = located.job.context.layout.chain, _stored_rows(part, chunks)
    if chain.access is Access.BYTES:
        versions, sizes = None, [located.job.largest_bytes()] * len(rows)
        heads = [np.empty(0, np.uint8)] * len(rows)
    else:
        rows, heads, sizes, versions = _fetch_heads(located, rows, chunks)
    assert located.job.spans is not None
    shape, listed = located.job.context.layout.grid.largest_shape, list[tuple[int, int, StoredPart]]()
    for row, head, size in zip(rows, heads, sizes, strict=True):
        try:
            parts = chain.stored_parts(head, size, shape, Wanted(located.job.spans.of_chunk(row), threads))
        except CorruptChunkError:
            chunks.left.append(row)
        else:
            listed += [(row, size, each) for each in parts]
    if not listed:
        yield chunks
        return
    row_of, size_of, start, stop = np.array([(row, size, *each[:2]) for row, size, each in listed]).T
    with host_scratch(int((stop - start).sum())) as buffer:
        answers = _fetch(located, row_of, start, stop - start, buffer, versions)
        status = np.where((answers.status == VALID) & (answers.chunk_bytes != size_of), REJECTED, answers.status)
        others = {listed[at][0]: status.item(at) for at in rows_where(status != VALID).tolist()}
        for (row, _, each), offset in zip(listed, answers.offset.tolist(), strict=True):
            if row not in others:
                chunks.found.setdefault(row, []).append((each, buffer[offset : offset + each.stop - each.start]))
        for row, cause in others.items():
            (chunks.absent if cause == MISSING else chunks.left).append(row)
        yield chunks


def _stored_rows(part: Part, chunks: PartialChunks) -> list[int]:
    """The rows that no shard's index shows to be absent. The others are noted in `chunks`."""
    located = part.located
    if not isinstance(located.within, ChunkRanges):
        return list(range(part.begin, part.end))
    is_absent = located.within.start[part.rows] == ABSENT
    if np.count_nonzero(is_absent):
        chunks.absent.extend((part.begin + rows_where(is_absent > located.changed[located.object[part.rows]])).tolist())
    return (part.begin + rows_where(~is_absent)).tolist()


def _fetch_heads(
    located: Located, rows: list[int], chunks: PartialChunks
) -> tuple[list[int], list[Bytes], list[int], Table | None]:
    """The rows that were found, their first bytes and their sizes; and for each key the version that they are of."""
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
        chunks.absent.extend(table[status == MISSING].tolist())
        chunks.left.extend(table[status > MISSING].tolist())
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
    """Fetch of each uncompressed chunk the one range around all that is wanted."""
    located, chunks = part.located, PartialChunks({}, [], [])
    assert located.job.spans is not None
    start, stop = located.job.spans.hulls(part.rows)
    fetched = Fetched(np.full_like(start, REJECTED), np.zeros_like(start), stop - start)
    if len(own := np.array(_stored_rows(part, chunks), np.int64) - part.begin):
        answers = _fetch(located, own + part.begin, start[own], fetched.size[own], buffer, threads=threads)
        has_other_size = (answers.status == VALID) & (answers.chunk_bytes != located.job.largest_bytes())
        fetched.status[own], fetched.offset[own] = np.where(has_other_size, REJECTED, answers.status), answers.offset
    fetched.status[np.array(chunks.absent, np.int64) - part.begin] = MISSING
    return fetched
