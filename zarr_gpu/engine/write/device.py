"""Writes in waves under the memory budget. Each has a thread, so one is stored while the next is encoded.

Unlike a read's, these waves must end in order: a shard may span several, and takes its chunks in turn.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import cast

import numpy as np

from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine import waves
from zarr_gpu.engine.write.encoded import Encoded
from zarr_gpu.engine.write.host import run_tasks, write_on_host
from zarr_gpu.engine.write.painters import ValuePainter
from zarr_gpu.engine.write.sink import Sink, Task
from zarr_gpu.engine.write.values import whole_on_host
from zarr_gpu.engine.write.wave import WaveMaker, WaveResult
from zarr_gpu.limits import KiB
from zarr_gpu.threads import check_cancelled, serialized

# A wave's two dozen small tables are each padded and aligned.
_FIXED_BYTES = 32 * KiB


class WaveWriter:
    """Make it on the caller's thread, whose current stream it waits for."""

    def __init__(self, gpu: Gpu, maker: WaveMaker, sink: Sink) -> None:
        self._gpu, self._maker, self._sink, self._job = gpu, maker, sink, maker.job
        self._ready = gpu.mark()
        self._weight_before = np.append(0, maker.costs.weights(gpu).cumsum())
        self._limit = 1.0  # a wave's weight; halved whenever memory is short

    def run(self) -> None:
        self._sink.run(self._waves(), min(waves.LANES, int(np.ceil(self._weight_before[-1]))))

    def _waves(self) -> Iterator[Task]:
        """Leases are taken in order, or a wave that waits for its turn could hold the memory of the one before it."""
        begin, rows = 0, len(self._job.shapes)
        needs = self._maker.costs.device_bytes, self._maker.costs.pinned_bytes
        running: list[threading.Event] = []
        while begin < rows:
            reach = self._weight_before.searchsorted(self._weight_before[begin] + self._limit, "right") - 1
            end = max(int(reach), begin + 1)
            device_bytes, pinned_bytes = (int(table[begin:end].sum()) + _FIXED_BYTES for table in needs)
            try:
                lease = budget.lease(self._gpu, device_bytes, pinned_bytes)
            except MemoryError:
                if _await_one(running) or self._shrink(begin, end):
                    continue
                yield partial(self._write_without_device, begin, rows)
                return
            assert lease is not None
            running = [*(done for done in running if not done.is_set()), threading.Event()]
            yield partial(self._write_leased, lease, begin, end, running[-1])
            begin = end

    def _shrink(self, begin: int, end: int) -> bool:
        self._limit = min(self._limit, (self._weight_before[end] - self._weight_before[begin]) / 2)
        return end - begin > 1

    def _write_leased(self, lease: budget.Lease, begin: int, end: int, done: threading.Event) -> None:
        try:
            with self._gpu.activate(), lease:
                lease.work.wait_for(self._ready)
                self._write(lease.work, begin, end)
        finally:
            done.set()

    def _write(self, work: Workspace, begin: int, end: int) -> None:
        try:
            with serialized():
                result = self._maker.make(work, begin, end)
        except MemoryError:
            result = None
        if result is not None and self._maker.encoder is None:
            write_on_host(self._job, self._sink, result.painter, begin, end)
        elif result is not None:
            run_tasks(self._job, self._sink, self._puts(work, result, begin, end))
        elif self._shrink(begin, end):
            for half in (begin, (begin + end) // 2), ((begin + end) // 2, end):
                work.reset()
                work.resize(0, 0)
                self._write(work, *half)
        else:
            self._write_without_device(begin, end)

    def _puts(self, work: Workspace, result: WaveResult, begin: int, end: int) -> Iterator[Task]:
        done = self._sink.put_new_chunks(begin, result.chunks)
        units = (unit for unit in self._job.units(0, begin, end) if not done[unit[1] - begin])
        objects: Iterable[tuple[int, int, Encoded]]
        objects = ((number, low, result.chunks.rows(low - begin, high - begin)) for number, low, high in units)
        if self._maker.is_direct:
            covered = self._job.covered[0]  # other shards are merged with their old chunks, on the host
            objects = [(number, low, new if covered[low] else _downloaded(work, new)) for number, low, new in objects]
            work.wait()
        return (partial(self._sink.put, *each, result.painter) for each in objects)

    def _write_without_device(self, begin: int, end: int) -> None:
        write_on_host(self._job, self._sink, self._last_resort, begin, end)

    @cached_property
    def _last_resort(self) -> ValuePainter:
        """For when the GPU has no room for even one chunk."""
        self._ready.synchronize()
        return ValuePainter(self._job, whole_on_host(self._maker.values))


def _downloaded(work: Workspace, chunks: Encoded) -> Encoded:
    if not chunks.parts:
        return chunks
    return Encoded(work.download(cast(DeviceBytes, chunks.data).address, len(chunks.data), np.uint8), chunks.sizes)


def _await_one(running: list[threading.Event]) -> bool:
    """Waits for the oldest of the earlier waves to give its memory back; False if there is none."""
    if not running:
        return False
    while not running[0].wait(0.1):
        check_cancelled()
    del running[0]
    return True
