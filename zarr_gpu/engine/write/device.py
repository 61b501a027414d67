"""Writes in waves under the memory budget. Each has a thread, so one is stored while the next is encoded.

Unlike a read's, these waves must end in order: a shard may span several, and takes its chunks in turn.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_encoding import DeviceEncoder
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine.device_gather import differ_from_fill, fill_chunks, scatter
from zarr_gpu.engine.waves import Costs, WaveScheduler
from zarr_gpu.engine.write.chunks import (
    NOT_STORED,
    ArraySource,
    ChunkSource,
    Encoded,
    ScatterSource,
    keeps_empty_chunks,
)
from zarr_gpu.engine.write.host import run_tasks, write_on_host
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.engine.write.sink import ObjectSink
from zarr_gpu.engine.write.values import whole_on_host
from zarr_gpu.plan.planner import Indexed
from zarr_gpu.tables import Bytes, Table, Values
from zarr_gpu.threads import Task, parallel_map, serialized

# A chunk's rows in the scatter's tables and ours, for each dimension and beyond.
_TABLE_BYTES = 128


@dataclass(frozen=True, eq=False)
class WaveResult:
    chunks: Encoded  # those that the device encoded
    source: ScatterSource  # of the other rows


@dataclass(frozen=True, eq=False)
class WaveMaker:
    """The device encodes the covered chunks, if there is an encoder. The others come to the host as images."""

    job: WriteJob
    values: Any  # of the plan's shape; NumPy only with an encoder
    encoder: DeviceEncoder | None

    @cached_property
    def _from_host(self) -> ArraySource | None:
        return ArraySource(self.job, self.values) if isinstance(self.values, np.ndarray) else None

    @property
    def is_direct(self) -> bool:
        """Encoded chunks stay on the device, as `DeviceBytes`. Nested shards are put together on the host."""
        return self.job.context.store.takes_device_bytes and len(self.job.context.layout.levels) <= 1

    @cached_property
    def _fill(self) -> Values:
        return self.job.context.metadata.fill.astype(self.job.context.layout.chain.stored_dtype)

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
            staged = job.decoded_bytes if self._from_host else 0
            ranges = encoder.scratch_bytes // 64  # the tables of its ranges are a small part of the scratch
            device = np.where(job.covered[-1], tables + job.decoded_bytes + encoder.scratch_bytes, device)
            pinned = np.where(job.covered[-1], tables + staged + encoder.stored_bound + ranges, pinned)
        return Costs(job.decoded_bytes, device, pinned)

    def make(self, work: Workspace, begin: int, end: int) -> WaveResult:
        """Valid until the workspace is reset."""
        rows, sizes = np.arange(begin, end), np.full(end - begin, NOT_STORED)
        encoded = self.job.covered[-1][begin:end] & (self.encoder is not None)
        source = self._from_host or self._download_images(work, rows[~encoded])
        data = np.empty(0, np.uint8)
        if self.encoder is not None and encoded.any():
            data, sizes[encoded] = self._encode(work, self.encoder, rows[encoded])
        work.wait()
        return WaveResult(Encoded(data, sizes), source)

    def _encode(self, work: Workspace, encoder: DeviceEncoder, rows: Table) -> tuple[Bytes, Table]:
        job, sizes, stored_sizes = self.job, self.job.decoded_bytes[rows], np.full(len(rows), NOT_STORED)
        addresses = work.allocate_rows(sizes)
        if self._from_host:
            self._upload_chunks(work, self._from_host, rows, addresses)
        else:
            padded = job.needs_fill[rows]
            fill_chunks(work, addresses[padded], sizes[padded], self._fill)
            self._scatter(work, rows, addresses, job.context.layout.chain)
        kept = np.ones(len(rows), bool)
        if not keeps_empty_chunks(job.context):
            kept = differ_from_fill(work, addresses, sizes, self._fill)
        if not kept.any():
            return np.empty(0, np.uint8), stored_sizes
        address, stored_sizes[kept] = encoder.encode(work, addresses[kept], sizes[kept])
        total_bytes = int(stored_sizes[kept].sum())
        if self.is_direct:
            return cast(Bytes, DeviceBytes(work.gpu, int(address), total_bytes)), stored_sizes
        return work.download(address, total_bytes, np.uint8), stored_sizes

    def _scatter(self, work: Workspace, rows: Table, addresses: Table, chain: CodecChain) -> None:
        scatter(work, self.job.plan.take(rows), self.values, addresses, self.job.shapes[rows], chain)

    def _upload_chunks(self, work: Workspace, source: ScatterSource, rows: Table, addresses: Table) -> None:
        job, sizes, offsets = self.job, self.job.decoded_bytes[rows], addresses - addresses[0]
        staged = work.pinned(offsets[-1] + sizes[-1])
        step, pitch = job.stack_rows(), offsets.item(min(1, len(rows) - 1))

        def scatter(at: int) -> None:
            own = rows[at : at + step]
            memory = as_strided(staged[offsets[at] :], (len(own), sizes[at]), (pitch, 1))
            source.scatter_covered(own, self._stack_in(memory, own[0], self._fill.dtype))

        parallel_map(scatter, range(0, len(rows), step))
        work.copy_in(addresses[0], staged)

    def _download_images(self, work: Workspace, rows: Table) -> ChunkSource:
        """They keep the values' type, so that the host can make casts that the device cannot."""
        if not len(rows):
            return ChunkSource(self.job, {})
        dtype, sizes = self.values.dtype, self.job.shapes[rows].prod(axis=1) * self.values.dtype.itemsize
        addresses = work.allocate_rows(sizes)
        self._scatter(work, rows, addresses, CodecChain(self.job.context.layout.chain.axes, dtype, ()))
        offsets = addresses - addresses[0]
        data = work.download(addresses[0], offsets[-1] + sizes[-1], np.uint8)
        places = zip(rows.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        images = {row: self._stack_in(data[None, low:high], row, dtype) for row, low, high in places}
        return ChunkSource(self.job, images)

    def _stack_in(self, memory: Bytes, row: int, dtype: np.dtype[Any]) -> Values:
        return self.job.context.layout.chain.stacked(memory.view(dtype), self.job.shape_of(row))


class WaveWriter:
    """Make it on the caller's thread, whose current stream it waits for."""

    def __init__(self, gpu: Gpu, maker: WaveMaker, sink: ObjectSink) -> None:
        self._gpu, self._maker, self._sink, self._job = gpu, maker, sink, maker.job
        self._ready = gpu.record_event()

    def run(self) -> None:
        waves = WaveScheduler(self._gpu, self._maker.costs, self._run_wave, self._write_without_device)
        self._sink.run(waves.tasks(), waves.lanes)

    def _run_wave(self, work: Workspace, begin: int, end: int) -> Task:
        """Returns the step that stores the wave."""
        work.wait_for(self._ready)
        with serialized():
            result = self._maker.make(work, begin, end)
        if self._maker.encoder is None:
            return partial(write_on_host, self._job, self._sink, result.source, begin, end)
        return lambda: run_tasks(self._job, self._sink, self._puts(work, result, begin, end))

    def _puts(self, work: Workspace, result: WaveResult, begin: int, end: int) -> Iterator[Task]:
        done = self._sink.put_new_chunks(begin, result.chunks)
        units = (unit for unit in self._job.units(0, begin, end) if not done[unit[1] - begin])
        objects: Iterable[tuple[int, int, Encoded]]
        objects = ((number, low, result.chunks.rows(low - begin, high - begin)) for number, low, high in units)
        if self._maker.is_direct:
            covered = self._job.covered[0]  # other shards are merged with their old chunks, on the host
            objects = [(number, low, new if covered[low] else _downloaded(work, new)) for number, low, new in objects]
            work.wait()
        return (partial(self._sink.put, *each, result.source) for each in objects)

    def _write_without_device(self, begin: int, end: int) -> None:
        write_on_host(self._job, self._sink, self._last_resort, begin, end)

    @cached_property
    def _last_resort(self) -> ArraySource:
        """For when the GPU has no room for even one chunk."""
        self._ready.synchronize()
        return ArraySource(self._job, whole_on_host(self._maker.values))


def _downloaded(work: Workspace, chunks: Encoded) -> Encoded:
    if not chunks.parts:
        return chunks
    return Encoded(work.download(cast(DeviceBytes, chunks.data).address, len(chunks.data), np.uint8), chunks.sizes)
