"""Tables of compressed streams, and the decoder of codecs whose every row is one stream."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from zarr_gpu.codecs.base import Size
from zarr_gpu.codecs.device.steps import (
    ALLOCATION_BYTES,
    STEP_BYTES,
    Step,
    launch_threads,
    open_step,
    step_program,
    words,
)
from zarr_gpu.cuda.workspace import BatchArgument, DeviceBatch, Workspace
from zarr_gpu.tables import Table

# Every decompressor counts in 31 bits.
MAX_STREAM_BYTES = (1 << 31) - 1
TABLE_BYTES = 36  # per stream


class Streams(ctypes.Structure):
    _fields_ = (*words("sources", "sizes", "targets", "capacities", "owners", "count"), ("rows", BatchArgument))

    @classmethod
    def allocate(cls, work: Workspace, count: int, owners: DeviceBatch) -> "Streams":
        table = work.allocate(TABLE_BYTES * count) if count else 0
        return cls(*(table + 8 * count * column for column in range(5)), count, owners.argument)


class Load(NamedTuple):
    """Bounds on the decoded bytes of some streams."""

    streams: int
    total: int
    largest: int


class Outcome(NamedTuple):
    """Where a decompressor reports on each stream."""

    written: int  # u64
    failures: int  # i32, zero for success


class Decompressor(Protocol):
    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        """The most that `decompress` allocates. For many streams, the sum of their own bounds is enough too."""

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        """Streams of size zero are not read, and fail or are refused."""


class Listing(ctypes.Structure):
    _fields_ = (("step", Step), ("streams", Streams), *words("prefixed"))


class StandIns(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("stream", "size", "sinks"))


class Verdicts(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("written", "failures", "exact"))


_PROGRAM = step_program("stream_table.cu", "streams.cu", constants={"MAX_STREAM_BYTES": MAX_STREAM_BYTES})
_LIST_ROWS = _PROGRAM.kernel("list_rows", Listing)
_SETTLE_STREAMS = _PROGRAM.kernel("settle_streams", Verdicts)
_STAND_IN = _PROGRAM.kernel("stand_in", StandIns)


def stand_in(work: Workspace, streams: Streams, stream: bytes) -> None:
    """Refuses the streams of size zero, and puts in their place `stream`, which decodes to one byte."""
    source, sinks = work.upload(np.frombuffer(stream, np.uint8)), work.allocate(streams.count)
    launch_threads(work, _STAND_IN, streams.count, streams=streams, stream=source, size=len(stream), sinks=sinks)


def decode_streams(work: Workspace, decompressor: Decompressor, streams: Streams, load: Load, exact: bool) -> None:
    """Refuses the owners of streams that fail. Capacities become decoded sizes; if `exact`, they must be already."""
    outcome = decompressor.decompress(work, streams, load)
    launch_threads(work, _SETTLE_STREAMS, streams.count, streams=streams, exact=exact, **outcome._asdict())


@dataclass(frozen=True)
class StreamDecoder:
    decompressor: Decompressor
    prefixed: bool = False  # each row starts with its decoded size, in four bytes

    def scratch_bytes(self, capacities: Table) -> Table:
        tables = STEP_BYTES + ALLOCATION_BYTES + TABLE_BYTES
        return capacities + tables + self.decompressor.scratch_bound(1, capacities, capacities)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        streams = Streams.allocate(work, rows.count, rows)
        launch_threads(work, _LIST_ROWS, rows.count, step=step, streams=streams, prefixed=self.prefixed)
        load = Load(rows.count, int(capacities.sum()), min(int(capacities.max()), MAX_STREAM_BYTES))
        decode_streams(work, self.decompressor, streams, load, exact=False)
        return DeviceBatch(rows.count, step.targets, streams.capacities, rows.statuses, capacities)
