"""What the codecs' device encoders share.

Encoders take and give chunks as `DeviceRanges`: lists of ranges of device memory. So an encoder frames a stream by
putting a range of header bytes before it, and one kernel copies all ranges into place at the end. A `StageEncoder` is
one codec's, a `DeviceEncoder` runs those of a chain, and a `Compressor` launches a compression kernel.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from zarr_gpu.codecs.batch import Size
from zarr_gpu.cuda.program import WARP, Kernel, Program, ceil_div, words
from zarr_gpu.cuda.workspace import ROW_ALIGNMENT, Workspace
from zarr_gpu.limits import GiB, KiB
from zarr_gpu.tables import Flags, Table, Values, expand, offsets_of

# The compression kernels count in 32 bits, and some decoders in 31.
MAX_STREAM_BYTES = 1 * GiB
# The most that a range takes in tables, on the device or pinned, through one stage and the packing after it.
RANGE_TABLE_BYTES = 128
_THREADS = 128
# A thread block's share of a copy: a wave then has thousands of blocks, whatever its chunks' size.
_TILE_BYTES = 16 * KiB


class _Packing(ctypes.Structure):
    _fields_ = words("sources", "targets", "sizes")


class Segments(ctypes.Structure):
    """The argument of a compression kernel."""

    _fields_ = words("streams", "stream_sizes", "begins", "targets", "scratches", "written")


_COPY_RANGES = Program(["pack.cu"], {"THREADS": _THREADS}).kernel("copy_ranges", _Packing)


@dataclass(frozen=True, eq=False)
class DeviceRanges:
    """Chunks in device memory, each the concatenation of its ranges. The tables are on the host."""

    chunk: Table  # each range's chunk; sorted
    addresses: Table
    sizes: Table

    @classmethod
    def whole(cls, addresses: Table, sizes: Table) -> "DeviceRanges":
        """One range for each chunk."""
        return cls(np.arange(len(sizes)), addresses, sizes)

    @classmethod
    def uploaded(cls, work: Workspace, table: Values, lengths: Table | int = 1) -> "DeviceRanges":
        """For each chunk, the next `lengths` items of a flat table."""
        sizes = np.full(len(table) // lengths, lengths) if isinstance(lengths, int) else lengths
        return cls.whole(work.upload(table) + table.itemsize * offsets_of(sizes), table.itemsize * sizes)

    @cached_property
    def chunk_sizes(self) -> Table:
        """Every chunk must have a range."""
        return np.add.reduceat(self.sizes, np.flatnonzero(np.diff(self.chunk, prepend=-1)))

    def where(self, kept: Flags) -> "DeviceRanges":
        return DeviceRanges(self.chunk[kept], self.addresses[kept], self.sizes[kept])


class StageEncoder(Protocol):
    """One codec's encoder."""

    @property
    def programs(self) -> Sequence[Program]:
        """The programs that it launches, so that they can be compiled ahead."""

    @property
    def frees_input(self) -> bool:
        """Whether no range that it returns lies in the memory that it was given."""

    def scratch_bytes(self, size: int) -> int:
        """The device memory for a chunk of at most this size that comes as one aligned range, its output included."""

    def encode(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        """Queue the encoding on the workspace's stream. It may wait for the stream, to learn the results' sizes."""


class DeviceEncoder:
    """A chain's encoders, in order. `bounds` has the most bytes of a chunk before each, and then after the last."""

    def __init__(self, stages: Sequence[StageEncoder], bounds: Sequence[int]) -> None:
        self._stages = stages
        self.programs = [_COPY_RANGES.program, *(program for stage in stages for program in stage.programs)]
        self.stored_bound = bounds[-1]
        # The results then overwrite the decoded chunks, which lets a wave hold more.
        self._packs_in_place = any(stage.frees_input for stage in stages)
        #: The room that `encode` needs after each decoded chunk.
        self.spare_bytes = max(bounds[-1] - bounds[0], 0) if self._packs_in_place else 0
        joined = list(bounds[1:] or bounds)  # what a stage gives in several ranges may have to be copied together
        #: The device memory for the largest chunk, beyond its decoded bytes.
        self.scratch_bytes = sum(stage.scratch_bytes(size) for stage, size in zip(stages, bounds, strict=False))
        self.scratch_bytes += sum(size + size // 512 + RANGE_TABLE_BYTES for size in joined)
        self.scratch_bytes += self.spare_bytes - joined[-1] * self._packs_in_place

    def encode(self, work: Workspace, addresses: Table, sizes: Table) -> tuple[int, Table]:
        """Encode at least one chunk. Returns the address from which they will lie back to back, and their sizes.

        The chunks lie in order in one allocation, each followed by `spare_bytes`. They may be overwritten.
        """
        chunks = DeviceRanges.whole(addresses, sizes)
        for stage in self._stages:
            chunks = stage.encode(work, chunks)
        room = addresses.item(-1) + sizes.item(-1) + self.spare_bytes - addresses.item(0)
        fits = self._packs_in_place and chunks.sizes.sum() <= room
        return back_to_back(work, chunks, addresses.item(0) if fits else None), chunks.chunk_sizes


@dataclass(frozen=True)
class Compressor:
    """A compression kernel, which has no levels. One warp takes a segment: an LZ4 stream or a zstd block."""

    name: str
    kernel: Kernel
    segment_bytes: int
    scratch_factor: int  # of a segment's size

    def room(self, size: Size) -> Size:
        """The output of a segment that does not compress. It is LZ4's bound, and zstd needs less."""
        return size + size // 255 + 16

    def scratch_bytes(self, size: int) -> int:
        """All the device memory for one stream, its output included."""
        segments = ceil_div(size, self.segment_bytes)
        return self.room(size) + self.scratch_factor * size + segments * (2 * RANGE_TABLE_BYTES + 4 * ROW_ALIGNMENT)

    def compress(self, work: Workspace, streams: DeviceRanges) -> DeviceRanges:
        """Compress each range to a chunk with a range for each segment. This waits, to learn their sizes."""
        stream, number = expand(np.maximum(-(-streams.sizes // self.segment_bytes), 1))
        begins, stream_sizes, count = number * self.segment_bytes, streams.sizes[stream], len(stream)
        sizes = np.minimum(stream_sizes - begins, self.segment_bytes)
        targets, scratches = work.allocate_rows(self.room(sizes)), work.allocate_rows(self.scratch_factor * sizes)
        table = work.upload(np.array([streams.addresses[stream], stream_sizes, begins, targets, scratches]))
        written = work.allocate(8 * count)
        segments = Segments(*(table + 8 * count * column for column in range(5)), written)
        work.launch_packed(self.kernel, count, WARP, 0, segments)
        compressed_sizes = work.download(written, count, np.int64)
        work.wait()
        return DeviceRanges(stream, targets, compressed_sizes.copy())


def join_ranges(*lists: DeviceRanges) -> DeviceRanges:
    """Each chunk's ranges of the first list, then those of the second, and so on."""
    chunk, addresses, sizes = np.concatenate([(each.chunk, each.addresses, each.sizes) for each in lists], axis=1)
    order = chunk.argsort(kind="stable")
    return DeviceRanges(chunk[order], addresses[order], sizes[order])


def contiguous(work: Workspace, chunks: DeviceRanges, alignment: int) -> DeviceRanges:
    """The chunks as one range each, at multiples of `alignment`."""
    if len(chunks.sizes) == len(chunks.chunk_sizes) and not (chunks.addresses % alignment).any():
        return chunks
    return _packed(work, chunks, (chunks.chunk_sizes + alignment - 1) & -alignment)


def back_to_back(work: Workspace, chunks: DeviceRanges, target: int | None = None) -> int:
    """The address from which the chunks follow each other without gaps. If that takes a copy, it goes to `target`."""
    if (chunks.addresses[1:] == chunks.addresses[:-1] + chunks.sizes[:-1]).all():
        return int(chunks.addresses[0])
    return int(_packed(work, chunks, chunks.chunk_sizes, target).addresses[0])


def _packed(work: Workspace, chunks: DeviceRanges, rooms: Table, target: int | None = None) -> DeviceRanges:
    starts = (target or work.allocate(int(rooms.sum()))) + offsets_of(rooms)
    targets = offsets_of(chunks.sizes) + (starts - offsets_of(chunks.chunk_sizes))[chunks.chunk]
    owner, tile = expand(-(-chunks.sizes // _TILE_BYTES))
    skip, count = tile * _TILE_BYTES, len(tile)
    sizes = np.minimum(chunks.sizes[owner] - skip, _TILE_BYTES)
    table = work.upload(np.array([chunks.addresses[owner] + skip, targets[owner] + skip, sizes]))
    work.launch(_COPY_RANGES, count, _THREADS, sources=table, targets=table + 8 * count, sizes=table + 16 * count)
    return DeviceRanges.whole(starts, chunks.chunk_sizes)
