"""What one wave of a write does on the device: values to chunks, chunks to stored bytes that the store can take."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.codecs.device.encoding import DeviceEncoder
from zarr_gpu.codecs.device.steps import allocate_rows
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine.device_gather import scatter
from zarr_gpu.engine.waves import Costs
from zarr_gpu.engine.write.chunks import keeps_empty_chunks
from zarr_gpu.engine.write.device_fill import differ_from_fill, fill_chunks
from zarr_gpu.engine.write.encoded import NOT_STORED, Encoded
from zarr_gpu.engine.write.job import Job
from zarr_gpu.engine.write.painters import ImagePainter, Painter, ValuePainter
from zarr_gpu.plan.pieces import Picks
from zarr_gpu.tables import Bytes, Table, Values
from zarr_gpu.threads import parallel_map

# A chunk's rows in the scatter's tables and ours, for each dimension and beyond.
_TABLE_BYTES = 128


@dataclass(frozen=True, eq=False)
class WaveResult:
    chunks: Encoded  # those that the device encoded
    painter: Painter  # of the other rows


@dataclass(frozen=True, eq=False)
class WaveMaker:
    """The device encodes the covered chunks, if there is an encoder. The others come to the host as images."""

    job: Job
    values: Any  # of the plan's shape; NumPy only with an encoder
    encoder: DeviceEncoder | None

    @cached_property
    def _from_host(self) -> ValuePainter | None:
        return ValuePainter(self.job, self.values) if isinstance(self.values, np.ndarray) else None

    @property
    def is_direct(self) -> bool:
        """Encoded chunks stay on the device, as `DeviceBytes`. Nested shards are put together on the host."""
        return self.job.stored.store.takes_device_bytes and len(self.job.stored.layout.levels) <= 1

    @cached_property
    def _fill(self) -> Values:
        return self.job.stored.metadata.fill.astype(self.job.stored.layout.chain.stored_dtype)

    @cached_property
    def costs(self) -> Costs:
        job, plan, encoder = self.job, self.job.plan, self.encoder
        tables = np.full(len(plan.chunks), _TABLE_BYTES * (1 + len(plan.dims)))
        if self._from_host:
            device = pinned = tables
        else:
            for dim, kind in enumerate(plan.dims):
                if isinstance(kind, Picks):
                    tables += 8 * (len(kind.axes) + 2) * plan.count[:, dim]
            device = pinned = tables + job.shapes.prod(axis=1) * self.values.dtype.itemsize
        if encoder is not None:
            staged = job.chunk_bytes if self._from_host else 0
            ranges = encoder.scratch_bytes // 64  # the tables of its ranges are a small part of the scratch
            device = np.where(job.covered[-1], tables + job.chunk_bytes + encoder.scratch_bytes, device)
            pinned = np.where(job.covered[-1], tables + staged + encoder.stored_bound + ranges, pinned)
        return Costs(job.chunk_bytes, device, pinned)

    def make(self, work: Workspace, begin: int, end: int) -> WaveResult:
        """Valid until the workspace is reset."""
        rows, sizes = np.arange(begin, end), np.full(end - begin, NOT_STORED)
        encoded = self.job.covered[-1][begin:end] & (self.encoder is not None)
        painter = self._from_host or self._download_images(work, rows[~encoded])
        data = np.empty(0, np.uint8)
        if self.encoder is not None and encoded.any():
            data, sizes[encoded] = self._encode(work, self.encoder, rows[encoded])
        work.wait()
        return WaveResult(Encoded(data, sizes), painter)

    def _encode(self, work: Workspace, encoder: DeviceEncoder, rows: Table) -> tuple[Bytes, Table]:
        job, sizes, stored_sizes = self.job, self.job.chunk_bytes[rows], np.full(len(rows), NOT_STORED)
        addresses = allocate_rows(work, sizes)
        if self._from_host:
            self._upload_chunks(work, self._from_host, rows, addresses)
        else:
            padded = job.needs_fill[rows]
            fill_chunks(work, addresses[padded], sizes[padded], self._fill)
            self._scatter(work, rows, addresses, job.stored.layout.chain)
        kept = np.ones(len(rows), bool)
        if not keeps_empty_chunks(job.stored):
            kept = differ_from_fill(work, addresses, sizes, self._fill)
        if not kept.any():
            return np.empty(0, np.uint8), stored_sizes
        address, stored_sizes[kept] = encoder.encode(work, addresses[kept], sizes[kept])
        total_bytes = int(stored_sizes[kept].sum())
        if self.is_direct:
            return cast(Bytes, DeviceBytes(work.gpu, int(address), total_bytes)), stored_sizes
        return work.download(address, total_bytes, np.uint8), stored_sizes

    def _scatter(self, work: Workspace, rows: Table, addresses: Table, chain: Chain) -> None:
        scatter(work, self.job.plan.take(rows), self.values, addresses, self.job.shapes[rows], chain)

    def _upload_chunks(self, work: Workspace, painter: Painter, rows: Table, addresses: Table) -> None:
        job, sizes, offsets = self.job, self.job.chunk_bytes[rows], addresses - addresses[0]
        staged = work.pinned(offsets[-1] + sizes[-1])
        step, pitch = job.stack_rows(), offsets.item(min(1, len(rows) - 1))

        def paint(at: int) -> None:
            own = rows[at : at + step]
            memory = as_strided(staged[offsets[at] :], (len(own), sizes[at]), (pitch, 1))
            painter.paint_covered(own, self._stack_in(memory, own[0], self._fill.dtype))

        parallel_map(paint, range(0, len(rows), step))
        work.copy_in(addresses[0], staged)

    def _download_images(self, work: Workspace, rows: Table) -> ImagePainter:
        """They keep the values' type, so that the host can make casts that the device cannot."""
        if not len(rows):
            return ImagePainter(self.job, {})
        dtype, sizes = self.values.dtype, self.job.shapes[rows].prod(axis=1) * self.values.dtype.itemsize
        addresses = allocate_rows(work, sizes)
        self._scatter(work, rows, addresses, Chain(self.job.stored.layout.chain.axes, dtype, ()))
        offsets = addresses - addresses[0]
        data = work.download(addresses[0], offsets[-1] + sizes[-1], np.uint8)
        places = zip(rows.tolist(), offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        images = {row: self._stack_in(data[None, low:high], row, dtype) for row, low, high in places}
        return ImagePainter(self.job, images)

    def _stack_in(self, memory: Bytes, row: int, dtype: np.dtype[Any]) -> Values:
        return self.job.stored.layout.chain.stacked(memory.view(dtype), self.job.shape_of(row))
