"""Byte and bit shuffles in both directions, for Blosc and for numcodecs' shuffle filter."""

import ctypes
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.device.steps import (
    ALLOCATION_BYTES,
    STEP_BYTES,
    Step,
    launch_parts,
    open_step,
    size_targets,
    step_program,
    words,
)
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import Table

NO_SHUFFLE, BYTE_SHUFFLE, BIT_SHUFFLE = range(3)
# Each block is shuffled by itself. A `block_bytes` of zero makes the row one block.
LAYOUT = np.dtype([("block_bytes", "u8"), ("item_bytes", "u4"), ("kind", "u4")])
# One thread moves eight items, so larger ones are left to the host.
MAX_ITEM_BYTES = 4096


class Shuffling(ctypes.Structure):
    _fields_ = (("step", Step), *words("layouts", "layout_stride"))


_PROGRAM = step_program("shuffle_layout.cu", "shuffle.cu")
_SHUFFLE_ROWS = _PROGRAM.kernel("shuffle_rows", Shuffling)
_UNSHUFFLE_ROWS = _PROGRAM.kernel("unshuffle_rows", Shuffling)


def rearrange(work: Workspace, step: Step, layouts: int, *, forward: bool, per_row: bool = False) -> None:
    """Shuffles each sound row into its target, which has room for it, or undoes that.

    `layouts` is the device address of a `LAYOUT`, or of one `per_row`. Rows of NO_SHUFFLE are not written.
    """
    launch_parts(work, _SHUFFLE_ROWS if forward else _UNSHUFFLE_ROWS, step, layouts=layouts, layout_stride=per_row)


@dataclass(frozen=True)
class ShuffleDecoder:
    item_bytes: int

    def scratch_bytes(self, capacities: Table) -> Table:
        return capacities + (STEP_BYTES + ALLOCATION_BYTES + LAYOUT.itemsize)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        size_targets(work, step)
        rearrange(work, step, work.upload(np.array([(0, self.item_bytes, BYTE_SHUFFLE)], LAYOUT)), forward=False)
        return step.results(capacities)
