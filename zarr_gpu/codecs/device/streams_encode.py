"""zstd, LZ4 and crc32c on the device, by nvCOMP."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from zarr_gpu.codecs.device.ranges_encode import RANGE_TABLE_BYTES, Ranges, back_to_back, contiguous, join_ranges
from zarr_gpu.codecs.device.steps import allocate_rows
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.errors import DeviceError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Table

# nvCOMP's headers give this limit for the batched calls of both encoders.
MAX_STREAM_BYTES = 16 * MiB
# nvCOMP's scratch: a hash table for each LZ4 stream, and 3.7 times the input for zstd.
_LZ4_TABLE_BYTES, _ZSTD_SCRATCH_FACTOR = 32 * KiB, 4
# A zstd frame starts with its magic number, a descriptor of the header, the window and, if described, the size.
_DESCRIPTOR_AT, _WINDOW_AT, _FOUR_BYTE_SIZE = 4, 5, 0x80


@dataclass(frozen=True)
class Streams:
    """What a chunk asks of nvCOMP."""

    codec: nvcomp.Codec
    count: int
    largest: int

    @property
    def scratch_bytes(self) -> int:
        temp = _LZ4_TABLE_BYTES if self.codec == "LZ4" else _ZSTD_SCRATCH_FACTOR * self.largest
        room = self.largest + self.largest // 128 + 64
        return self.count * (temp + room + 2 * RANGE_TABLE_BYTES)


class StageEncoder(Protocol):
    """`size` is the most bytes in a chunk that it is given."""

    def streams(self, size: int) -> Streams | None: ...

    def scratch_bytes(self, size: int) -> int:
        """The device memory for each chunk beyond that of its streams, if it comes as one aligned range."""

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges: ...


def compress(work: Workspace, codec: nvcomp.Codec, streams: Ranges) -> Ranges:
    """Compresses each range, which must be aligned for nvCOMP. Waits, to learn their sizes."""
    count, largest = len(streams.sizes), int(streams.sizes.max())
    targets = allocate_rows(work, np.full(count, nvcomp.max_compressed_bytes(codec, largest)))
    table = work.upload(np.stack([streams.addresses, streams.sizes, targets]))
    tables = table, table + 8 * count, table + 16 * count
    written, statuses = nvcomp.compress(work, codec, count, *tables, largest, int(streams.sizes.sum()))
    sizes, failures = work.download(written, count, np.int64), work.download(statuses, count, np.int32)
    work.wait()
    if failures.any():
        raise DeviceError(f'nvCOMP\'s {codec} encoder gave status {failures.max()}; encode="host" does without it')
    return Ranges(streams.chunk, targets, sizes.copy())


class ZstdEncoder:
    """One frame for each chunk, with its size and without a checksum."""

    def streams(self, size: int) -> Streams:
        return Streams("Zstd", 1, size)

    def scratch_bytes(self, size: int) -> int:
        return 5 * RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges:
        frames = compress(work, "Zstd", contiguous(work, chunks, nvcomp.COMPRESS_ALIGNMENT))
        first_descriptor = back_to_back(work, _part(frames, _DESCRIPTOR_AT, 1))
        descriptors = work.download(first_descriptor, len(frames.sizes), np.uint8)
        work.wait()
        sizeless = descriptors == 0
        if not sizeless.any():
            return frames
        # nvCOMP's bound on its output has no room for the size of a chunk under 256 bytes, and some readers need it.
        descriptor = Ranges.uploaded(work, np.full(len(sizeless), _FOUR_BYTE_SIZE, np.uint8))
        size = Ranges.uploaded(work, chunks.chunk_sizes.astype("<u4"))
        header = _part(frames, 0, _DESCRIPTOR_AT), descriptor, _part(frames, _WINDOW_AT, 1), size
        mended = join_ranges(*header, _part(frames, _WINDOW_AT + 1, frames.sizes - (_WINDOW_AT + 1)))
        return join_ranges(frames.where(~sizeless), mended.where(sizeless[mended.chunk]))


def _part(frames: Ranges, start: int, size: Table | int) -> Ranges:
    return Ranges.whole(frames.addresses + start, np.broadcast_to(size, len(frames.sizes)))


class Lz4Encoder:
    """As numcodecs frames it: the decoded size, then one block."""

    def streams(self, size: int) -> Streams:
        return Streams("LZ4", 1, size)

    def scratch_bytes(self, size: int) -> int:
        return RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: Ranges) -> Ranges:
        blocks = compress(work, "LZ4", contiguous(work, chunks, nvcomp.COMPRESS_ALIGNMENT))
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
