"""What every codec's device form shares: its place in a chain, and its tables of rows in and out."""

import ctypes
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.cuda.workspace import PADDING_BYTES, BatchArgument, DeviceBatch, Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table, offsets_of

WARP = 32
ROW_THREADS, PART_THREADS = 128, 256
# A thread block's share of a row: small enough that one chunk of 8 MiB fills an H100.
PART_BYTES = 16 * KiB
# Kernels move 16 bytes at a time to and from rows that allow it.
ROW_ALIGNMENT = 16
# The most that an allocation takes beyond what was asked for.
ALLOCATION_BYTES = 512 + PADDING_BYTES
# The most that `open_step` takes for a row beyond its room.
STEP_BYTES = 2 * ALLOCATION_BYTES + ROW_ALIGNMENT + 16


class StageDecoder(Protocol):
    """`capacities` bounds each row's decoded size. Rows that fail or outgrow it are refused."""

    def scratch_bytes(self, capacities: Table) -> Table:
        """The device memory that each row needs, its output included."""

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch: ...


def words(*names: str) -> list[tuple[str, Any]]:
    """Fields of 64 bits: addresses and sizes."""
    return [(name, ctypes.c_uint64) for name in names]


class Step(ctypes.Structure):
    _fields_ = (("rows", BatchArgument), *words("targets", "target_sizes"), ("parts", ctypes.c_uint32))

    def results(self, bounds: Table) -> DeviceBatch:
        return DeviceBatch(self.rows.count, self.targets, self.target_sizes, self.rows.statuses, bounds)


class Resizing(ctypes.Structure):
    _fields_ = (("step", Step), *words("source_unit", "target_unit"))


def step_program(*files: str, constants: Mapping[str, int] | None = None) -> Program:
    """A program whose kernels may use `Step`."""
    return Program(["step.cu", *files], {"ROW_THREADS": ROW_THREADS, "PART_THREADS": PART_THREADS, **(constants or {})})


_SIZE_TARGETS = step_program("step_sizes.cu").kernel("size_targets", Resizing)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def count_parts(count: int, largest: int, total: int) -> int:
    """Thread blocks for each of `count` rows. One large row among many small ones must not swell the grid."""
    return max(1, ceil_div(min(largest, 8 * total // count), PART_BYTES))


def allocate_rows(work: Workspace, capacities: Table) -> Table:
    """The address of each row's room."""
    padded = (capacities + (ROW_ALIGNMENT - 1)) & -ROW_ALIGNMENT
    return work.allocate(int(padded.sum())) + offsets_of(padded)


def open_step(work: Workspace, rows: DeviceBatch, capacities: Table, targets: Table | None = None) -> Step:
    """A step from `rows` to `targets`, which are allocated unless given."""
    table = work.upload(np.stack([allocate_rows(work, capacities) if targets is None else targets, capacities]))
    parts = count_parts(rows.count, int(capacities.max()), int(capacities.sum()))
    return Step(rows.argument, table, table + 8 * rows.count, parts)


def open_view(work: Workspace, rows: DeviceBatch, sizes: Table) -> Step:
    """A step whose kernel points the targets into the sources."""
    return open_step(work, rows, sizes, np.zeros_like(sizes))


def launch_threads(work: Workspace, kernel: Kernel, threads: int, /, **fields: Any) -> None:
    """For a kernel that takes a thread, or a warp, for each row."""
    work.launch(kernel, ceil_div(threads, ROW_THREADS), ROW_THREADS, **fields)


def launch_parts(work: Workspace, kernel: Kernel, step: Step, **fields: Any) -> None:
    """For a kernel that spreads each row over `step.parts` thread blocks."""
    work.launch(kernel, step.rows.count * step.parts, PART_THREADS, step=step, **fields)


def size_targets(work: Workspace, step: Step, source_unit: int = 1, target_unit: int = 1) -> None:
    """Sets the sizes that a codec of fixed ratio gives. Refuses rows that end in part of a unit, or do not fit."""
    launch_threads(work, _SIZE_TARGETS, step.rows.count, step=step, source_unit=source_unit, target_unit=target_unit)
