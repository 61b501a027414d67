"""Brings a wave's chunks onto the device as stored, or as the host decoded them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, groupby, pairwise
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zarr_gpu.codecs.device.shard_index import chunk_rows
from zarr_gpu.cuda.rows import ABSENT, REFUSED, SOUND, Rows
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine.cache.shelf import Shelf
from zarr_gpu.engine.fetch import Fetched, fetch_part
from zarr_gpu.engine.host_read import decode_on_host
from zarr_gpu.engine.host_sinks import Sink
from zarr_gpu.engine.locate import Entries, Located, Part, Ranges
from zarr_gpu.stores.base import FOUND, MISSING
from zarr_gpu.tables import Bytes, Shape, Table, Values, offsets_of
from zarr_gpu.threads import blocking, core_count, parallel_map

# The gather kernel moves 16 bytes at a time where it can.
_ALIGNMENT = 16


def load_stored(work: Workspace, parts: Sequence[Part]) -> Rows:
    """Chunks that changed or did not fit come as refused."""
    tables = [table for load, run in groupby(parts, _way_of) for table in load(work, list(run))]
    fetched = Fetched(*np.concatenate(tables, axis=1))
    statuses = np.where(fetched.status == FOUND, SOUND, np.where(fetched.status == MISSING, ABSENT, REFUSED))
    rows = _upload_rows(work, fetched.offset, fetched.size, statuses)
    within = parts[0].located.within
    return _chunks_of_shards(work, parts[0], within, rows) if isinstance(within, Entries) else rows


def is_on_device(located: Located) -> bool:
    return isinstance(located.reader, Shelf) and located.reader.gpu is not None


def is_direct(located: Located) -> bool:
    """The store itself fills device memory."""
    return located.job.stored.store.takes_device_bytes and not isinstance(located.reader, Shelf)


def _way_of(part: Part) -> Callable[[Workspace, Sequence[Part]], list[Fetched]]:
    if is_on_device(part.located):
        return _from_cache
    return _directly if is_direct(part.located) else _through_pinned


def _from_cache(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    return [_in_cache(part) for part in parts]


def _in_cache(part: Part) -> Fetched:
    """Offsets are device addresses."""
    located = part.located
    assert isinstance(located.reader, Shelf)
    assert isinstance(located.within, Ranges)
    start, slab = located.within.start[part.rows], located.object[part.rows]
    addresses = located.reader.addresses_of(located.keys[slab[0] : slab[-1] + 1])[slab - slab[0]]
    return Fetched(np.where(start < 0, MISSING, FOUND), addresses + start, located.within.size[part.rows])


def _directly(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    """Offsets are device addresses."""
    buffers = [DeviceBytes(work.gpu, work.allocate(room), room) for room in map(Part.room_bytes, parts)]
    work.wait()  # the store's transfers are not ordered with the stream
    answers = _fetch(parts, cast(list[Bytes], buffers))
    return [each._replace(offset=buffer.address + each.offset) for buffer, each in zip(buffers, answers, strict=True)]


def _through_pinned(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    """Offsets are device addresses."""
    bounds = [0, *accumulate(map(Part.room_bytes, parts))]
    address, pinned = work.allocate(bounds[-1]), work.pinned(bounds[-1])
    answers, tables = _fetch(parts, [pinned[start:stop] for start, stop in pairwise(bounds)]), []
    for start, (status, offset, size) in zip(bounds, answers, strict=False):
        used_bytes = int((offset + size).max(where=size > 0, initial=0))
        work.copy_in(address + start, pinned[start : start + used_bytes])
        tables.append(Fetched(status, address + start + offset, size))
    return tables


def _fetch(parts: Sequence[Part], buffers: Sequence[Bytes]) -> list[Fetched]:
    """Only chunks that were found have a size."""
    threads = max(1, core_count() // len(parts))
    in_flight = max(part.located.job.stored.store.concurrency for part in parts)
    with blocking():
        answers = parallel_map(lambda i: fetch_part(parts[i], buffers[i], threads), range(len(parts)), in_flight)
    return [Fetched(status, offset, size * (status == FOUND)) for status, offset, size in answers]


def _chunks_of_shards(work: Workspace, part: Part, entries: Entries, shards: Rows) -> Rows:
    located = part.located
    shard, opens = located.object[part.rows] - located.object[part.begin], located.opens_request[part.rows]
    level, entry_counts = located.job.stored.layout.levels[0], entries.entry_count[part.rows][opens]
    return chunk_rows(work, level, shards, entry_counts, shard, entries.entry[part.rows], located.room_bytes[part.rows])


class _PinnedSink(Sink):
    def __init__(self, part: Part, pinned: Bytes, starts: Table, statuses: Values) -> None:
        self._chain, self._begin = part.located.job.stored.layout.chain, part.begin
        self._pinned, self._starts, self._statuses = pinned, starts, statuses

    def place_of(self, row: int, shape: Shape) -> Bytes:
        self._statuses[row - self._begin] = SOUND
        start = self._starts[row - self._begin]
        return self._pinned[start : start + math.prod(shape) * self._chain.stored_dtype.itemsize]

    def take_many(self, rows: Table, chunks: Values) -> None:
        self._statuses[rows - self._begin] = SOUND
        decoded = self._chain.in_memory_axes(chunks).reshape(len(rows), -1).view(np.uint8)
        sliding_window_view(self._pinned, decoded.shape[1], writeable=True)[self._starts[rows - self._begin]] = decoded

    def absent(self, rows: Table) -> None:
        self._statuses[rows - self._begin] = ABSENT


def load_decoded(work: Workspace, parts: Sequence[Part], turn: AbstractContextManager[object]) -> Rows:
    """Decodes within `turn`, which gives it all the cores. Chunks that changed come as refused."""
    sizes = np.concatenate([part.located.job.decoded_bytes[part.rows] for part in parts])
    starts, statuses = offsets_of(-(-sizes // _ALIGNMENT) * _ALIGNMENT), np.full(len(sizes), REFUSED)
    total_bytes = int(starts[-1] + sizes[-1])
    address, pinned = work.allocate(total_bytes), work.pinned(total_bytes)
    firsts = offsets_of(np.array([part.end - part.begin for part in parts])).tolist()
    sinks = [_PinnedSink(part, pinned, starts[i:], statuses[i:]) for part, i in zip(parts, firsts, strict=True)]
    with turn:
        decode_on_host(list(zip(parts, sinks, strict=True)))
    if len(sound := np.flatnonzero(statuses == SOUND)):
        low, high = int(starts[sound[0]]), int(starts[sound[-1]] + sizes[sound[-1]])
        work.copy_in(address + low, pinned[low:high])
    return _upload_rows(work, address + starts, np.where(statuses == SOUND, sizes, 0), statuses)


def _upload_rows(work: Workspace, addresses: Table, sizes: Table, statuses: Values) -> Rows:
    count, columns = len(sizes), (addresses, sizes, statuses.astype(np.int32))
    table = work.upload(np.concatenate([column.view(np.uint8) for column in columns]))
    return Rows(count, table, table + 8 * count, table + 16 * count, sizes)
