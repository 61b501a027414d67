"""The device's encoders of zstd, LZ4 and crc32c, which take each chunk as one stream."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from zarr_gpu.codecs.device.compressors import LZ4, ZSTD, Compressor
from zarr_gpu.codecs.device.ranges_encode import RANGE_TABLE_BYTES, Ranges, contiguous, join_ranges
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.workspace import Workspace


@dataclass(frozen=True)
class Streams:
    """What a chunk asks of a compressor."""

    compressor: Compressor
    count: int
    largest: int

    @property
    def scratch_bytes(self) -> int:
        return self.count * self.compressor.scratch_bytes(self.largest)


class StageEncoder(Protocol):
    """`size` is the most bytes in a chunk that it is given."""

    def streams(self, size: int) -> Streams | None: ...

    def scratch_bytes(self, size: int) -> int:
        """The device memory for each chunk beyond that of its streams, if it comes as one aligned range."""

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges: ...


class ZstdEncoder:
    """One frame for each chunk, with its size and without a checksum."""

    def streams(self, size: int) -> Streams:
        return Streams(ZSTD, 1, size)

    def scratch_bytes(self, size: int) -> int:
        return 0

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges:
        return ZSTD.compress(work, contiguous(work, chunks, 1))


class Lz4Encoder:
    """As numcodecs frames it: the decoded size, then one block."""

    def streams(self, size: int) -> Streams:
        return Streams(LZ4, 1, size)

    def scratch_bytes(self, size: int) -> int:
        return RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges:
        blocks = LZ4.compress(work, contiguous(work, chunks, 1))
        return join_ranges(Ranges.uploaded(work, chunks.chunk_sizes.astype("<u4")), blocks)


class Crc32cEncoder:
    def __init__(self, at_start: bool) -> None:
        self._at_start = at_start

    def streams(self, size: int) -> None:
        return None

    def scratch_bytes(self, size: int) -> int:
        return 2 * RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges:
        chunks = contiguous(work, chunks, 1)
        count, table = len(chunks.sizes), work.upload(np.stack([chunks.addresses, chunks.sizes]))
        found = nvcomp.crc32c(work, count, table, table + 8 * count, int(chunks.sizes.max()))
        checksums = Ranges.whole(found + 4 * np.arange(count), np.full(count, 4))
        return join_ranges(checksums, chunks) if self._at_start else join_ranges(chunks, checksums)
