"""What the device's encoders take and give: chunks as lists of ranges of device memory.

An encoder frames a stream by putting a range of header bytes before it. One kernel then copies all ranges into place.
"""

import ctypes
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.codecs.device.steps import words
from zarr_gpu.cuda.program import Program
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Flags, Table, Values, expand, offsets_of

_THREADS = 128
# A thread block's share: a wave then has thousands of blocks, whatever its chunks' size.
_TILE_BYTES = 16 * KiB
# The most that a range takes in tables, on the device or pinned, through one stage and the packing after it.
RANGE_TABLE_BYTES = 128


class _Packing(ctypes.Structure):
    _fields_ = words("sources", "targets", "sizes")


_COPY_RANGES = Program(["pack.cu"], {"THREADS": _THREADS}).kernel("copy_ranges", _Packing)


@dataclass(frozen=True, eq=False)
class Ranges:
    """The tables are on the host. A chunk is its ranges, joined in order."""

    chunk: Table  # each range's chunk; sorted
    addresses: Table
    sizes: Table

    @classmethod
    def whole(cls, addresses: Table, sizes: Table) -> "Ranges":
        """One range for each chunk."""
        return cls(np.arange(len(sizes)), addresses, sizes)

    @classmethod
    def uploaded(cls, work: Workspace, table: Values, lengths: Table | int = 1) -> "Ranges":
        """For each chunk, the next `lengths` items of a flat table."""
        sizes = np.full(len(table) // lengths, lengths) if isinstance(lengths, int) else lengths
        return cls.whole(work.upload(table) + table.itemsize * offsets_of(sizes), table.itemsize * sizes)

    @cached_property
    def chunk_sizes(self) -> Table:
        """Every chunk must have a range."""
        return np.add.reduceat(self.sizes, np.flatnonzero(np.diff(self.chunk, prepend=-1)))

    def where(self, kept: Flags) -> "Ranges":
        return Ranges(self.chunk[kept], self.addresses[kept], self.sizes[kept])


def join_ranges(*lists: Ranges) -> Ranges:
    """Each chunk's ranges of the first list, then those of the second, and so on."""
    chunk, addresses, sizes = np.concatenate([(each.chunk, each.addresses, each.sizes) for each in lists], axis=1)
    order = chunk.argsort(kind="stable")
    return Ranges(chunk[order], addresses[order], sizes[order])


def contiguous(work: Workspace, chunks: Ranges, alignment: int) -> Ranges:
    """The chunks as one range each, at multiples of `alignment`."""
    if len(chunks.sizes) == len(chunks.chunk_sizes) and not (chunks.addresses % alignment).any():
        return chunks
    return _packed(work, chunks, (chunks.chunk_sizes + alignment - 1) & -alignment)


def back_to_back(work: Workspace, chunks: Ranges) -> int:
    """The address from which the chunks follow each other without gaps."""
    if (chunks.addresses[1:] == chunks.addresses[:-1] + chunks.sizes[:-1]).all():
        return int(chunks.addresses[0])
    return int(_packed(work, chunks, chunks.chunk_sizes).addresses[0])


def _packed(work: Workspace, chunks: Ranges, rooms: Table) -> Ranges:
    starts = work.allocate(int(rooms.sum())) + offsets_of(rooms)
    targets = offsets_of(chunks.sizes) + (starts - offsets_of(chunks.chunk_sizes))[chunks.chunk]
    owner, tile = expand(-(-chunks.sizes // _TILE_BYTES))
    skip, count = tile * _TILE_BYTES, len(tile)
    sizes = np.minimum(chunks.sizes[owner] - skip, _TILE_BYTES)
    table = work.upload(np.stack([chunks.addresses[owner] + skip, targets[owner] + skip, sizes]))
    work.launch(_COPY_RANGES, count, _THREADS, sources=table, targets=table + 8 * count, sizes=table + 16 * count)
    return Ranges.whole(starts, chunks.chunk_sizes)
