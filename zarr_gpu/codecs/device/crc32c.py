"""Verifies and removes a CRC32C. No bytes are copied."""

import ctypes
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.device.steps import STEP_BYTES, Step, launch_threads, open_view, step_program, words
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import Table


class Checksums(ctypes.Structure):
    _fields_ = (("step", Step), *words("computed", "at_start"))


_PROGRAM = step_program("crc32c.cu")
_TRIM_CHECKSUMS = _PROGRAM.kernel("trim_checksums", Checksums)
_COMPARE_CHECKSUMS = _PROGRAM.kernel("compare_checksums", Checksums)


@dataclass(frozen=True)
class Crc32cDecoder:
    """Rows keep their bounds: the stage after it, or the gather, refuses those that are too long."""

    at_start: bool = False

    def scratch_bytes(self, capacities: Table) -> Table:
        return np.full_like(capacities, STEP_BYTES)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_view(work, rows, capacities)
        launch_threads(work, _TRIM_CHECKSUMS, rows.count, step=step, at_start=self.at_start)
        computed = nvcomp.crc32c(work, rows.count, step.targets, step.target_sizes, int(rows.bounds.max()))
        launch_threads(work, _COMPARE_CHECKSUMS, rows.count, step=step, computed=computed, at_start=self.at_start)
        return step.results(rows.bounds)
