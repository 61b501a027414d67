"""Our LZ4 and zstd encoders: scratch and launches for kernels/encode. They have no levels.

A warp compresses a segment: a whole LZ4 stream, or one block of a zstd frame.
"""

import ctypes
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.base import Size
from zarr_gpu.codecs.device.ranges_encode import RANGE_TABLE_BYTES, Ranges
from zarr_gpu.codecs.device.steps import ROW_ALIGNMENT, WARP, allocate_rows, ceil_div, words
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import GiB, KiB
from zarr_gpu.tables import expand

# The kernels count in 32 bits, and some decoders in 31.
MAX_STREAM_BYTES = 1 * GiB
_ZSTD_SEGMENT_BYTES, _ZSTD_HEADER_BYTES = 128 * KiB, 13


class _Segments(ctypes.Structure):
    _fields_ = words("streams", "stream_sizes", "begins", "targets", "scratches", "written")


@dataclass(frozen=True)
class Compressor:
    name: str
    kernel: Kernel
    segment_bytes: int
    scratch_factor: int  # of a segment's size

    def room(self, size: Size) -> Size:
        """For a segment that does not compress. It is LZ4's bound, and zstd needs less."""
        return size + size // 255 + 16

    def scratch_bytes(self, size: int) -> int:
        """All the device memory for one stream, its output included."""
        segments = ceil_div(size, self.segment_bytes)
        return self.room(size) + self.scratch_factor * size + segments * (2 * RANGE_TABLE_BYTES + 4 * ROW_ALIGNMENT)

    def compress(self, work: Workspace, streams: Ranges) -> Ranges:
        """Each range becomes a chunk, of a range for each segment. Waits, to learn their sizes."""
        stream, number = expand(np.maximum(-(-streams.sizes // self.segment_bytes), 1))
        begins, stream_sizes, count = number * self.segment_bytes, streams.sizes[stream], len(stream)
        sizes = np.minimum(stream_sizes - begins, self.segment_bytes)
        targets, scratches = allocate_rows(work, self.room(sizes)), allocate_rows(work, self.scratch_factor * sizes)
        table = work.upload(np.stack([streams.addresses[stream], stream_sizes, begins, targets, scratches]))
        written = work.allocate(8 * count)
        segments = _Segments(*(table + 8 * count * column for column in range(5)), written)
        work.launch_packed(self.kernel, count, WARP, 0, segments)
        compressed_sizes = work.download(written, count, np.int64)
        work.wait()
        return Ranges(stream, targets, compressed_sizes.copy())


# A warp's history is in shared memory. A larger one finds more matches, and leaves room for fewer warps.
_LZ4_HISTORY = {"SHORT_HASH_LOG": 11, "LONG_HASH_LOG": 10}
_ZSTD_HISTORY = {"SHORT_HASH_LOG": 13, "LONG_HASH_LOG": 11}

_LZ4_PROGRAM = Program(["lz4_format.cu", "encode/matches.cu", "encode/lz4.cu"], _LZ4_HISTORY)
_ZSTD_PROGRAM = Program(
    ["zstd/format.cu", *(f"encode/{name}.cu" for name in ("matches", "fse", "huffman", "sequences", "zstd"))],
    {**_ZSTD_HISTORY, "SEGMENT_BYTES": _ZSTD_SEGMENT_BYTES, "SEGMENT_HEADER_BYTES": _ZSTD_HEADER_BYTES},
)

LZ4 = Compressor("lz4", _LZ4_PROGRAM.kernel("encode_lz4", _Segments, prefer_shared=True), MAX_STREAM_BYTES, 0)
ZSTD = Compressor("zstd", _ZSTD_PROGRAM.kernel("encode_zstd", _Segments, prefer_shared=True), _ZSTD_SEGMENT_BYTES, 2)
