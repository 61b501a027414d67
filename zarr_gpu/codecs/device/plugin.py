"""Runs a plugin's device form, which needs nothing but CuPy.

`device(encoded, sizes, decoded)` is called once for all chunks of one size, with the right device and stream
current. `encoded` is a uint8 matrix whose row `i` holds `sizes[i]` bytes and then zeros; a chunk that is not to
be decoded has size 0. It fills the uint8 matrix `decoded`, and returns None if every row is full, or else the
bytes written to each. A negative or wrong count sends the chunk to the host form. The arrays are
valid only during the call.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.codecs.base import Codec
from zarr_gpu.codecs.device.steps import (
    ALLOCATION_BYTES,
    PART_THREADS,
    STEP_BYTES,
    Step,
    launch_threads,
    open_view,
    step_program,
    words,
)
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import Table, sort_rows


class Matrix(ctypes.Structure):
    _fields_ = (("step", Step), *words("chosen", "bytes", "lines", "width", "sizes", "exact"))


_PROGRAM = step_program("plugin.cu")
_PACK_ROWS = _PROGRAM.kernel("pack_rows", Matrix)
_ADOPT_ROWS = _PROGRAM.kernel("adopt_rows", Matrix)


@dataclass(frozen=True)
class PluginDecoder:
    codec: Codec

    def scratch_bytes(self, capacities: Table) -> Table:
        return self.codec.encoded_bound(capacities) + capacities + (STEP_BYTES + 4 * ALLOCATION_BYTES + 16)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_view(work, rows, capacities)
        order, starts = sort_rows([capacities], rows.count)
        chosen, firsts = work.upload(order), np.flatnonzero(starts).tolist()
        with work.gpu.using(work.stream):
            for first, stop in zip(firsts, [*firsts[1:], rows.count], strict=True):
                self._decode_alike(work, step, chosen + 8 * first, stop - first, int(capacities[order[first]]))
        return step.results(capacities)

    def _decode_alike(self, work: Workspace, step: Step, chosen: int, count: int, capacity: int) -> None:
        width, exact = int(self.codec.encoded_bound(capacity)), self.codec.encoded_bytes(capacity) is not None
        encoded, decoded = (work.array(count * size).reshape(count, size) for size in (width, capacity))
        sizes = work.array(8 * count).view(np.uint64)
        shared: dict[str, Any] = {"step": step, "chosen": chosen, "lines": count}
        packing = {"bytes": address_of(encoded), "width": width, "sizes": address_of(sizes), "exact": exact}
        work.launch(_PACK_ROWS, count * step.parts, PART_THREADS, **shared, **packing)
        written = self.codec.device(encoded, sizes, decoded)
        if written is not None:
            sizes[...] = written.astype(np.uint64)
            shared["sizes"] = address_of(sizes)
        launch_threads(work, _ADOPT_ROWS, count, bytes=address_of(decoded), width=capacity, **shared)
