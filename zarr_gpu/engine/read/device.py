"""Reads into GPU memory. Each wave is loaded, stored or decoded, then gathered and checked."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zarr_gpu.codecs.device_decoding import DeviceDecoder
from zarr_gpu.codecs.partial import Access
from zarr_gpu.codecs.shard_index import chunk_rows
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.engine.cache import SlabCache
from zarr_gpu.engine.device_gather import Column, fill_projections, prepare_gather
from zarr_gpu.engine.job import ReadJob, SharedJob, Target
from zarr_gpu.engine.read.host import ChunkSink, decode_on_host
from zarr_gpu.engine.read.locate import ChunkRanges, Fetched, Located, Part, ShardEntries, fetch_part
from zarr_gpu.engine.read.partial import fetch_hulls, fetches_parts
from zarr_gpu.engine.waves import Costs, WaveScheduler
from zarr_gpu.plan.planner import ChunkPlan, Indexed
from zarr_gpu.tables import MISSING, REJECTED, VALID, Bytes, Flags, Shape, Table, Values, offsets_of
from zarr_gpu.threads import blocking, clocked, core_count, parallel_map, run_in_order, serialized

# The gather kernel moves 16 bytes at a time where it can.
_ALIGNMENT = 16
# A chunk's rows in the tables of the stages, and its alignment.
_ROW_BYTES = 256


def load_stored(work: Workspace, parts: Sequence[Part]) -> DeviceBatch:
    """Bring the parts' stored bytes to the device. Chunks that changed or did not fit come as REJECTED."""
    tables = [table for load, run in groupby(parts, _way_of) for table in load(work, list(run))]
    fetched = Fetched(*np.concatenate(tables, axis=1))
    rows = _upload_rows(work, fetched.offset, fetched.size, np.minimum(fetched.status, REJECTED))
    within = parts[0].located.within
    return _chunks_of_shards(work, parts[0], within, rows) if isinstance(within, ShardEntries) else rows


def is_on_device(located: Located) -> bool:
    """Whether the chunks come from a cache in device memory."""
    return isinstance(located.reader, SlabCache) and located.reader.gpu is not None


def is_direct(located: Located) -> bool:
    """Whether the store itself fills device memory."""
    return located.job.context.store.takes_device_bytes and not isinstance(located.reader, SlabCache)


def _way_of(part: Part) -> Callable[[Workspace, Sequence[Part]], list[Fetched]]:
    """Choose the function that loads a part. Each gives device addresses as its offsets."""
    if is_on_device(part.located):
        return _from_cache
    return _directly if is_direct(part.located) else _through_pinned


def _from_cache(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    return [_in_cache(part) for part in parts]


def _in_cache(part: Part) -> Fetched:
    """Look up chunks that a cache holds on the device."""
    located = part.located
    assert isinstance(located.reader, SlabCache)
    assert isinstance(located.within, ChunkRanges)
    start, slab = located.within.start[part.rows], located.object[part.rows]
    addresses = located.reader.addresses_of(located.keys[slab[0] : slab[-1] + 1])[slab - slab[0]]
    return Fetched(np.where(start < 0, MISSING, VALID), addresses + start, located.within.size[part.rows])


def _directly(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    """Have the store fill device memory."""
    buffers = [DeviceBytes(work.gpu, work.allocate(room), room) for room in map(Part.room_bytes, parts)]
    work.wait()  # the store's transfers are not ordered with the stream
    answers = _fetch(parts, cast(list[Bytes], buffers))
    return list(map(_at_address, parts, answers, [buffer.address for buffer in buffers]))


def _through_pinned(work: Workspace, parts: Sequence[Part]) -> list[Fetched]:
    """Fetch into pinned memory, and queue the copies to the device."""
    bounds = [0, *accumulate(map(Part.room_bytes, parts))]
    address, pinned = work.allocate(bounds[-1]), work.pinned(bounds[-1])
    answers, tables = _fetch(parts, [pinned[start:stop] for start, stop in pairwise(bounds)]), []
    for part, start, fetched in zip(parts, bounds, answers, strict=False):
        used_bytes = int((fetched.offset + fetched.size).max(where=fetched.size > 0, initial=0))
        work.copy_in(address + start, pinned[start : start + used_bytes])
        tables.append(_at_address(part, fetched, address + start))
    return tables


def _fetches_hulls(part: Part) -> bool:
    return part.located.job.context.layout.chain.access is Access.BYTES and fetches_parts(part)


def _at_address(part: Part, fetched: Fetched, address: int) -> Fetched:
    """Turn offsets in a buffer into device addresses.

    Of an uncompressed chunk only the hull may be there. The gather looks at no more, so it passes for the whole.
    """
    status, offset, size = fetched
    if _fetches_hulls(part) and (spans := part.located.job.spans) is not None:
        offset, size = offset - spans.hulls(part.rows)[0], (size > 0) * part.located.job.largest_bytes()
    return Fetched(status, address + offset, size)


def _fetch(parts: Sequence[Part], buffers: Sequence[Bytes]) -> list[Fetched]:
    """Fetch each part into its buffer. Only chunks that were found have a size."""
    threads = max(1, core_count() // len(parts))
    in_flight = 1 if len(parts) == 1 else max(part.located.concurrency for part in parts)

    def fetch(number: int) -> Fetched:
        return (fetch_hulls if _fetches_hulls(parts[number]) else fetch_part)(parts[number], buffers[number], threads)

    with blocking():
        answers = parallel_map(fetch, range(len(parts)), in_flight)
    return [Fetched(status, offset, size * (status == VALID)) for status, offset, size in answers]


def _chunks_of_shards(work: Workspace, part: Part, entries: ShardEntries, shards: DeviceBatch) -> DeviceBatch:
    """Turn a row for each whole shard into a row for each chunk, by a kernel that reads the indexes."""
    located = part.located
    shard, opens = located.object[part.rows] - located.object[part.begin], located.opens_request[part.rows]
    level, entry_counts = located.job.context.layout.levels[0], entries.entry_count[part.rows][opens]
    return chunk_rows(work, level, shards, entry_counts, shard, entries.entry[part.rows], located.room_bytes[part.rows])


class _PinnedSink(ChunkSink):
    """Lays decoded chunks out in pinned memory, and notes their statuses."""

    def __init__(self, part: Part, pinned: Bytes, starts: Table, statuses: Values) -> None:
        self._chain, self._begin = part.located.job.context.layout.chain, part.begin
        self._pinned, self._starts, self._statuses = pinned, starts, statuses

    def place_of(self, row: int, shape: Shape) -> Bytes:
        self._statuses[row - self._begin] = VALID
        start = self._starts[row - self._begin]
        return self._pinned[start : start + math.prod(shape) * self._chain.stored_dtype.itemsize]

    def take_many(self, rows: Table, chunks: Values) -> None:
        self._statuses[rows - self._begin] = VALID
        decoded = self._chain.in_memory_axes(chunks).reshape(len(rows), -1).view(np.uint8)
        sliding_window_view(self._pinned, decoded.shape[1], writeable=True)[self._starts[rows - self._begin]] = decoded

    def absent(self, rows: Table) -> None:
        self._statuses[rows - self._begin] = MISSING


def load_decoded(work: Workspace, parts: Sequence[Part], lock: AbstractContextManager[object]) -> DeviceBatch:
    """Decode the parts on the host, and bring the chunks to the device.

    It decodes within `lock`, which gives it all the cores. Chunks that changed come as REJECTED.
    """
    sizes = np.concatenate([part.located.job.decoded_bytes[part.rows] for part in parts])
    starts, statuses = offsets_of(-(-sizes // _ALIGNMENT) * _ALIGNMENT), np.full(len(sizes), REJECTED)
    total_bytes = int(starts[-1] + sizes[-1])
    address, pinned = work.allocate(total_bytes), work.pinned(total_bytes)
    firsts = offsets_of(np.array([part.end - part.begin for part in parts])).tolist()
    sinks = [_PinnedSink(part, pinned, starts[i:], statuses[i:]) for part, i in zip(parts, firsts, strict=True)]
    with lock:
        decode_on_host(list(zip(parts, sinks, strict=True)))
    if len(valid := np.flatnonzero(statuses == VALID)):
        low, high = int(starts[valid[0]]), int(starts[valid[-1]] + sizes[valid[-1]])
        work.copy_in(address + low, pinned[low:high])
    return _upload_rows(work, address + starts, np.where(statuses == VALID, sizes, 0), statuses)


def _upload_rows(work: Workspace, addresses: Table, sizes: Table, statuses: Values) -> DeviceBatch:
    count, columns = len(sizes), (addresses, sizes, statuses.astype(np.int32))
    table = work.upload(np.concatenate([column.view(np.uint8) for column in columns]))
    return DeviceBatch(count, table, table + 8 * count, table + 16 * count, sizes)


def _projection_bytes(plan: ChunkPlan) -> int:
    """A projection's row in the gather kernel's table."""
    return 64 + 32 * len(plan.dims)


def _table_bytes(plan: ChunkPlan) -> Column:
    """The bytes that each chunk takes in a wave's tables."""
    projection_bytes: Column = _projection_bytes(plan)
    for dim, kind in enumerate(plan.dims):
        if isinstance(kind, Indexed):
            projection_bytes = projection_bytes + plan.count[:, dim] * 8 * (len(kind.axes) + 1)
    if len(plan.row) > len(plan.chunks):
        projection_bytes = np.add.reduceat(np.broadcast_to(projection_bytes, len(plan.row)), plan.first_projection[:-1])
    return projection_bytes + _ROW_BYTES


def chunk_costs(job: ReadJob, decoder: DeviceDecoder | None, loaded_bytes: Table) -> Costs:
    """The memory that each chunk takes of a wave. `loaded_bytes` is what crosses the bus for it."""
    if isinstance(job, SharedJob):
        pinned_bytes = loaded_bytes.copy()
        for output, rows in job.outputs:
            pinned_bytes[rows] += _table_bytes(output.plan)
    else:
        pinned_bytes = loaded_bytes + _table_bytes(job.plan)
    distinct_bytes = job.decoded_bytes[:1] if job.context.layout.grid.is_regular else job.decoded_bytes
    scratch_bytes = 0 if decoder is None else decoder.scratch_bytes(distinct_bytes)
    return Costs(job.decoded_bytes, pinned_bytes + scratch_bytes, pinned_bytes)


class DeviceRead:
    """Reads jobs whose chunks decode alike, and so share waves. Without a decoder, the host decodes them."""

    def __init__(self, gpu: Gpu, decoder: DeviceDecoder | None, jobs: Sequence[Located]) -> None:
        jobs = sorted(jobs, key=is_on_device, reverse=True)
        self._gpu, self._decoder, self._jobs = gpu, decoder, jobs
        self._first_rows = offsets_of(np.array([len(located.object) for located in jobs]))
        # A pool may hand out the result's memory while the caller's stream still uses it.
        self._allocated = gpu.record_event()
        self._decoding_on_host = threading.Lock()  # one wave at a time, which staggers the lanes

    def run(self) -> None:
        costs = Costs.joined([self._costs(located) for located in self._jobs])
        bounds: Sequence[int] = range(len(costs.decoded_bytes) + 1)
        if any(isinstance(located.within, ShardEntries) for located in self._jobs):
            # No wave divides a shard that is fetched whole.
            firsts = np.flatnonzero(np.concatenate([_opens_unit(located) for located in self._jobs]))
            bounds, costs = [*firsts.tolist(), bounds[-1]], costs.summed(firsts)
        waves = WaveScheduler(self._gpu, costs, lambda work, a, b: self._run_wave(work, bounds[a], bounds[b]))
        run_in_order(waves.tasks(), waves.lanes)

    def _costs(self, located: Located) -> Costs:
        job = located.job
        if self._decoder is None:
            return chunk_costs(job, None, job.decoded_bytes)
        if is_on_device(located):
            return chunk_costs(job, self._decoder, np.zeros_like(job.decoded_bytes))
        costs = chunk_costs(job, self._decoder, located.room_bytes)
        return costs._replace(pinned_bytes=costs.pinned_bytes - located.room_bytes) if is_direct(located) else costs

    def _parts(self, begin: int, end: int) -> list[Part]:
        low, high = self._first_rows.searchsorted([begin + 1, end]).tolist()
        jobs = zip(self._jobs[low - 1 : high], self._first_rows[low - 1 : high].tolist(), strict=True)
        return [Part(located, max(begin - first, 0), min(end - first, len(located.object))) for located, first in jobs]

    def _run_wave(self, work: Workspace, begin: int, end: int) -> None:
        with nullcontext() if self._decoder is None else serialized():
            self._read_parts(work, self._parts(begin, end))

    def _read_parts(self, work: Workspace, parts: Sequence[Part]) -> None:
        rows = load_decoded(work, parts, self._decoding_on_host) if self._decoder is None else load_stored(work, parts)
        with clocked("decode"):
            first_rows = offsets_of(np.array([part.end - part.begin for part in parts])).tolist()
            # Their tables follow the chunks at once. After the decoder, they could wait for another wave's large copy.
            gathers = [each for pair in zip(parts, first_rows, strict=True) for each in _prepare_gathers(work, *pair)]
            if self._decoder is not None:
                decoded_bytes = np.concatenate([part.located.job.decoded_bytes[part.rows] for part in parts])
                rows = self._decoder.decode(work, rows, decoded_bytes, _block_hulls(parts))
            work.wait_for(self._allocated)
            for gather in gathers:
                gather(rows)
            statuses = work.download(rows.statuses, rows.count, np.int32)
            work.wait()
        if statuses.any():
            for part, first_row in zip(parts, first_rows, strict=True):
                _note_statuses(part, statuses[first_row : first_row + part.end - part.begin])


def _block_hulls(parts: Sequence[Part]) -> Table | None:
    """The start and stop of what is wanted of each chunk, if the codec can skip blocks."""
    jobs = [part.located.job for part in parts]
    if jobs[0].context.layout.chain.access is not Access.BLOCKS or all(job.spans is None for job in jobs):
        return None
    hulls = []
    for job, part in zip(jobs, parts, strict=True):
        sizes = job.decoded_bytes[part.rows]
        hulls.append((np.zeros_like(sizes), sizes) if job.spans is None else job.spans.hulls(part.rows))
    return np.concatenate(hulls, axis=1).T.copy()


def _opens_unit(located: Located) -> Flags:
    return located.opens_request if isinstance(located.within, ShardEntries) else np.ones(len(located.object), bool)


def _prepare_gathers(work: Workspace, part: Part, first_row: int) -> Iterator[Callable[[DeviceBatch], None]]:
    context, chunks = part.located.job.context, part.located.job.plan.chunks[part.rows]
    shapes = context.layout.grid.shapes_of(chunks[:1] if context.layout.grid.is_regular else chunks)
    for plan, target in _plans_of(part):
        yield prepare_gather(work, plan, shapes, context.layout.chain, context.metadata.fill, target, first_row)


def _plans_of(part: Part) -> Iterator[tuple[ChunkPlan, Target]]:
    """Give the part's share of each plan and target. Their rows count from the part's first."""
    job = part.located.job
    if not isinstance(job, SharedJob):
        yield job.plan.part(part.begin, part.end), job.target
        return
    for output, rows in job.outputs:
        begin, end = rows.searchsorted([part.begin, part.end]).tolist()
        plan = output.plan.part(begin, end)
        yield replace(plan, row=rows[begin:end][plan.row] - part.begin), output.target


def _note_statuses(part: Part, statuses: Values) -> None:
    located = part.located
    located.rejected[located.object[part.rows][statuses >= REJECTED]] = True
    for row in np.flatnonzero(statuses == MISSING)[:1].tolist():
        located.check_may_be_absent(part.begin + row)


def pad_on_device(gpu: Gpu, jobs: Sequence[ReadJob]) -> None:
    """Fill the parts of boxes that lie outside their arrays."""
    padded = [(job.padding, job.target) for job in jobs if job.padding is not None and len(job.padding.plan.chunks)]
    if not padded:
        return
    table_bytes = sum(len(padding.plan.row) * _projection_bytes(padding.plan) + _ROW_BYTES for padding, _ in padded)
    with budget.lease(gpu, table_bytes, table_bytes) as lease:
        lease.work.wait_for(gpu.record_event())
        for padding, target in padded:
            fill_projections(lease.work, padding.plan, padding.value, target)
        lease.work.wait()
