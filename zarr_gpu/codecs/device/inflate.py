"""Our decoder of gzip and zlib: the launch of kernels/inflate.

It is safe on damaged input, and verifies the checksums. It declines a stream with more than a block per 256 bytes, a
gzip header with a checksum of its own, and padding after the last member.
"""

import ctypes

from zarr_gpu.codecs.base import Size
from zarr_gpu.codecs.device.steps import ALLOCATION_BYTES, WARP, words
from zarr_gpu.codecs.device.streams import Load, Outcome, Streams
from zarr_gpu.cuda.program import Program
from zarr_gpu.cuda.workspace import Workspace

# A block's codes take as long to build as a few KiB take to decode, so a stream may have only so many.
_LIMITS = {"BYTES_PER_BLOCK": 256, "SPARE_BLOCKS": 16}
_OUTCOME_BYTES = 12


class _Inflating(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("written", "failures"))


_PROGRAM = Program(["stream_table.cu", *(f"inflate/{name}.cu" for name in ("codes", "blocks", "members"))], _LIMITS)
_INFLATE_STREAMS = _PROGRAM.kernel("inflate_streams", _Inflating)


class Inflate:
    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        return 0 * total + streams * _OUTCOME_BYTES + ALLOCATION_BYTES

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        written = work.allocate(_OUTCOME_BYTES * streams.count)
        outcome = Outcome(written, written + 8 * streams.count)
        work.launch(_INFLATE_STREAMS, streams.count, WARP, streams=streams, **outcome._asdict())
        return outcome
