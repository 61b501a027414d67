"""The decompressors that nvCOMP provides: LZ4 behind our check, and zstd for data that the user trusts."""

import ctypes

from zarr_gpu.codecs.base import Size
from zarr_gpu.codecs.device.steps import ALLOCATION_BYTES
from zarr_gpu.codecs.device.streams import Load, Outcome, Streams, stand_in
from zarr_gpu.codecs.device.zstd import Zstd
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.program import Program
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import KiB

# Each decodes to one zero byte: a token and a literal; a frame header and a raw block.
LZ4_STAND_IN = bytes.fromhex("10 00")
ZSTD_STAND_IN = bytes.fromhex("28b52ffd 20 01 090000 00")
# A size, a status and a sink for each stream; they, the stand-in and nvCOMP's scratch are five allocations.
STREAM_BYTES, FIXED_BYTES = 13, 5 * ALLOCATION_BYTES + len(ZSTD_STAND_IN)
# For zstd, nvCOMP 6.0 asks for 3.1 times the output and 7 KiB a stream: this much more than our own decoder.
NVCOMP_ZSTD_SIXTEENTHS, NVCOMP_ZSTD_STREAM_BYTES = 5, 5 * KiB


class Lz4Check(ctypes.Structure):
    _fields_ = (("streams", Streams),)


_CHECK_LZ4 = Program(["stream_table.cu", "lz4_format.cu", "lz4_check.cu"]).kernel("check_lz4", Lz4Check)


class Lz4:
    """Decodes only blocks that fill their capacity exactly."""

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        return 0 * total + streams * STREAM_BYTES + FIXED_BYTES  # nvCOMP itself asks for none

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        work.launch(_CHECK_LZ4, streams.count, 1, streams=streams)
        return _decompress(work, "LZ4", streams, load, LZ4_STAND_IN)


class TrustedZstd:
    """Unsafe on damaged frames, and blind to their checksums."""

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        more = total * NVCOMP_ZSTD_SIXTEENTHS // 16 + streams * NVCOMP_ZSTD_STREAM_BYTES
        return Zstd().scratch_bound(streams, total, largest) + more

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        asked = nvcomp.temp_bytes(work, "Zstd", load.streams, load.largest, load.total)
        if asked + load.streams * STREAM_BYTES + FIXED_BYTES > self.scratch_bound(load.streams, load.total, 0):
            return Zstd().decompress(work, streams, load)  # nvCOMP charges many small streams as the largest
        return _decompress(work, "Zstd", streams, load, ZSTD_STAND_IN)


def _decompress(work: Workspace, codec: nvcomp.Codec, streams: Streams, load: Load, sound_stream: bytes) -> Outcome:
    stand_in(work, streams, sound_stream)
    tables = streams.sources, streams.sizes, streams.targets, streams.capacities
    return Outcome(*nvcomp.decompress(work, codec, streams.count, *tables, load.largest, load.total))
