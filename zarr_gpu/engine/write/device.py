"""The device route of a write, in waves under the memory budget. One is stored while the next is encoded.

`WaveMaker` does a wave's work on the GPU, and `WaveWriter` brings the results to the sink. Unlike a read's, these waves
must end in order: a shard may span several, and takes its chunks in order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_encoding import DeviceEncoder
from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import ROW_ALIGNMENT, Workspace
from zarr_gpu.engine.device_gather import differ_from_fill, fill_chunks, scatter
from zarr_gpu.engine.waves import Costs, WaveScheduler
from zarr_gpu.engine.write.chunks import (
    ArraySource,
    ChunkSource,
    ScatterSource,
    keeps_empty_chunks,
    packed,
    parts_of,
    rows_of,
    spread,
)
from zarr_gpu.engine.write.host import run_tasks, write_on_host
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.engine.write.sink import ObjectSink
from zarr_gpu.engine.write.values import whole_on_host
from zarr_gpu.limits import KiB
from zarr_gpu.plan.planner import Indexed
from zarr_gpu.tables import Bytes, Table, Values, cut_by_weight, rows_where, run_starts
from zarr_gpu.threads import Task, parallel_map, serialized

# A chunk's rows in the scatter's tables and ours, for each dimension and beyond.
_TABLE_BYTES = 128
# Encoded chunks come to the host through pinned memory for half their worst case, in two steps if need be.
# Chunks larger than this share of the pinned budget get their worst case, since a wave may have only one.
_SMALL_CHUNK_SHARE = 32
# One warp takes tens of milliseconds for a stream this long, however many others run. Such waves are twice as large.
_LONG_STREAM_BYTES = 512 * KiB


@dataclass(frozen=True, eq=False)
class WaveResult:
    chunks: ChunkBatch  # those that the device encoded, in `DeviceBytes`
    source: ScatterSource  # of the other rows
    staging: Bytes  # pinned, with room for any one of the chunks


@dataclass(frozen=True, eq=False)
class WaveMaker:
    """Does the GPU's part of a write's waves.

    The device encodes the covered chunks, if there is an encoder. The others come to the host to be merged.
    """

    job: WriteJob
    values: Any  # of the plan's shape; NumPy only with an encoder
    encoder: DeviceEncoder | None

    @cached_property
    def _from_host(self) -> ArraySource | None:
        return ArraySource(self.job, self.values) if isinstance(self.values, np.ndarray) else None

    @property
    def is_direct(self) -> bool:
        """Whether encoded chunks stay on the device for the store. Nested shards are put together on the host."""
        return self.job.context.store.takes_device_bytes and len(self.job.context.layout.levels) <= 1

    @cached_property
    def _fill(self) -> Values:
        return self.job.context.metadata.fill.astype(self.job.context.layout.chain.stored_dtype)

    @property
    def has_long_streams(self) -> bool:
        stages = self.encoder and self.job.context.layout.chain.encoding_rates
        longest = max((rates.longest_stream_bytes for rates in stages or () if rates.stream < np.inf), default=0)
        return min(longest, self.job.largest_bytes()) >= _LONG_STREAM_BYTES

    @cached_property
    def _staging_bytes(self) -> int:
        """The pinned memory for each encoded chunk. Values from the host go up through the same."""
        assert self.encoder is not None
        bound = max(self.encoder.stored_bound, self.job.largest_bytes()) + ROW_ALIGNMENT
        return bound if self._from_host or bound * _SMALL_CHUNK_SHARE > budget.pinned_limit() else bound // 2

    @cached_property
    def costs(self) -> Costs:
        job, plan, encoder = self.job, self.job.plan, self.encoder
        tables = np.full(len(plan.chunks), _TABLE_BYTES * (1 + len(plan.dims)))
        if self._from_host:
            device = pinned = tables
        else:
            for dim, kind in enumerate(plan.dims):
                if isinstance(kind, Indexed):
                    tables += 8 * (len(kind.axes) + 2) * plan.count[:, dim]
            device = pinned = tables + job.shapes.prod(axis=1) * self.values.dtype.itemsize
        if encoder is not None:
            ranges = encoder.scratch_bytes // 64  # the tables of its ranges are a small part of the scratch
            device = np.where(job.covered[-1], tables + job.decoded_bytes + encoder.scratch_bytes, device)
            pinned = np.where(job.covered[-1], tables + self._staging_bytes + ranges, pinned)
        return Costs(job.decoded_bytes, device, pinned)

    def make(self, work: Workspace, begin: int, end: int) -> WaveResult:
        """Do the GPU's part of a wave. The result is valid until the workspace is reset."""
        rows, encoded = np.arange(begin, end), self.job.covered[-1][begin:end] & (self.encoder is not None)
        source = self._from_host or self._download_scattered(work, rows[~encoded])
        chunks, staging = None, np.empty(0, np.uint8)
        if self.encoder is not None and (count := int(encoded.sum())):
            staging = work.pinned(max(count * self._staging_bytes, self.encoder.stored_bound))
            chunks = self._encode(work, self.encoder, rows[encoded], staging)
        work.wait()
        return WaveResult(spread(chunks, encoded), source, staging)

    def _encode(self, work: Workspace, encoder: DeviceEncoder, rows: Table, staging: Bytes) -> ChunkBatch | None:
        job, sizes = self.job, self.job.decoded_bytes[rows]
        addresses = work.allocate_rows(sizes + encoder.spare_bytes)
        if self._from_host:
            self._upload_chunks(work, self._from_host, rows, addresses, staging)
        else:
            padded = job.needs_fill[rows]
            fill_chunks(work, addresses[padded], sizes[padded], self._fill)
            self._scatter(work, rows, addresses, job.context.layout.chain)
        kept = np.ones(len(rows), bool)
        if not keeps_empty_chunks(job.context):
            kept = differ_from_fill(work, addresses, sizes, self._fill)
        if not kept.any():
            return None
        stored_sizes = np.full(len(rows), ABSENT)
        address, stored_sizes[kept] = encoder.encode(work, addresses[kept], sizes[kept])
        return packed(cast(Bytes, DeviceBytes(work.gpu, address, int(stored_sizes[kept].sum()))), stored_sizes)

    def _scatter(self, work: Workspace, rows: Table, addresses: Table, chain: CodecChain) -> None:
        scatter(work, self.job.plan.take(rows), self.values, addresses, self.job.shapes[rows], chain)

    def _upload_chunks(
        self, work: Workspace, source: ScatterSource, rows: Table, addresses: Table, staging: Bytes
    ) -> None:
        job, sizes, offsets = self.job, self.job.decoded_bytes[rows], addresses - addresses[0]
        staged = staging[: offsets[-1] + sizes[-1]]
        step, pitch = job.stack_rows(), offsets.item(min(1, len(rows) - 1))

        def scatter(at: int) -> None:
            own = rows[at : at + step]
            memory = as_strided(staged[offsets[at] :], (len(own), sizes[at]), (pitch, 1))
            source.scatter_covered(own, self._stack_in(memory, own[0], self._fill.dtype))

        parallel_map(scatter, range(0, len(rows), step))
        work.copy_in(addresses[0], staged)

    def _download_scattered(self, work: Workspace, rows: Table) -> ChunkSource:
        """Scatter the values into chunks, and bring those to the host.

        The chunks keep the values' type, so that the host can make casts that the device cannot.
        """
        if not len(rows):
            return ChunkSource(self.job, {})
        dtype, sizes = self.values.dtype, self.job.shapes[rows].prod(axis=1) * self.values.dtype.itemsize
        addresses = work.allocate_rows(sizes)
        self._scatter(work, rows, addresses, CodecChain(self.job.context.layout.chain.axes, dtype, ()))
        offsets = addresses - addresses[0]
        data = work.download(addresses[0], offsets[-1] + sizes[-1], np.uint8)
        places = zip(rows.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        chunks = {row: self._stack_in(data[None, low:high], row, dtype) for row, low, high in places}
        return ChunkSource(self.job, chunks)

    def _stack_in(self, memory: Bytes, row: int, dtype: np.dtype[Any]) -> Values:
        return self.job.context.layout.chain.stacked(memory.view(dtype), self.job.shape_of(row))


class WaveWriter:
    """Runs the waves of a write. Make it on the caller's thread, whose current stream it waits for."""

    def __init__(self, gpu: Gpu, maker: WaveMaker, sink: ObjectSink) -> None:
        self._gpu, self._maker, self._sink, self._job = gpu, maker, sink, maker.job
        self._ready = gpu.record_event()

    def run(self) -> None:
        scale = 2 if self._maker.has_long_streams else 1
        waves = WaveScheduler(self._gpu, self._maker.costs, self._run_wave, self._write_without_device, scale)
        self._sink.run(waves.tasks(), waves.lanes)

    def _run_wave(self, work: Workspace, begin: int, end: int) -> Task:
        """Encode a wave, and return the step that stores it."""
        work.wait_for(self._ready)
        with serialized():
            result = self._maker.make(work, begin, end)
        if self._maker.encoder is None:
            return partial(write_on_host, self._job, self._sink, result.source, begin, end)
        return partial(self._store, work, result, begin)

    def _store(self, work: Workspace, result: WaveResult, begin: int) -> None:
        for low, high, is_direct in self._steps(result, begin):
            chunks = rows_of(result.chunks, low, high)
            chunks = chunks if is_direct else _downloaded(work, chunks, result.staging)
            run_tasks(self._job, self._sink, self._puts(begin + low, chunks, result.source))

    def _steps(self, result: WaveResult, begin: int) -> Iterator[tuple[int, int, bool]]:
        """Cut a wave's rows into runs that the store takes from the device, or that fit the pinned memory."""
        sizes = np.maximum(result.chunks.sizes, 0)
        # A shard that is not covered is merged with its old chunks, on the host.
        is_direct = self._job.covered[0][begin : begin + len(sizes)] & self._maker.is_direct
        for low, high in pairwise([*rows_where(run_starts(is_direct)).tolist(), len(sizes)]):
            runs = [(0, high - low)] if is_direct[low] else cut_by_weight(sizes[low:high], len(result.staging))
            yield from ((low + first, low + last, bool(is_direct[low])) for first, last in runs)

    def _puts(self, begin: int, chunks: ChunkBatch, source: ScatterSource) -> Iterator[Task]:
        done = self._sink.put_new_chunks(begin, chunks)
        for number, low, high in () if done.all() else self._job.units(0, begin, begin + len(done)):
            if not done[low - begin]:
                yield partial(self._sink.put, number, low, rows_of(chunks, low - begin, high - begin), source)

    def _write_without_device(self, begin: int, end: int) -> None:
        write_on_host(self._job, self._sink, self._last_resort, begin, end)

    @cached_property
    def _last_resort(self) -> ArraySource:
        """The values on the host, for when the GPU has no room for even one chunk."""
        self._ready.synchronize()
        return ArraySource(self._job, whole_on_host(self._maker.values))


def _downloaded(work: Workspace, chunks: ChunkBatch, staging: Bytes) -> ChunkBatch:
    for part in parts_of(chunks) or ():
        work.copy_out(staging[: len(part)], cast(DeviceBytes, part).address)
        work.wait()
    return packed(staging, chunks.sizes)
