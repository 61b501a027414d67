"""numcodecs' LZ4, on the host and on the device. A chunk is its decoded size in four bytes, then one LZ4 block."""

import ctypes

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Rates, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import (
    NVCOMP_FIXED_BYTES,
    NVCOMP_STREAM_BYTES,
    Load,
    Outcome,
    StageDecoder,
    StreamDecoder,
    Streams,
    decompress_with_nvcomp,
)
from zarr_gpu.codecs.device_encoding import (
    MAX_STREAM_BYTES,
    RANGE_TABLE_BYTES,
    Compressor,
    DeviceRanges,
    Segments,
    StageEncoder,
    contiguous,
    join_ranges,
)
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.cuda.program import Program
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Values

HEADER_BYTES = 4
# Each further byte of a match's length adds at most this.
MAX_RATIO = 255
DECODING_RATES = Rates(0.75e9, 45e9, 25e6)
ENCODING_RATES = Rates(0.29e9, 34e9, 8e6)
# A token and a literal, which decode to one zero byte.
STAND_IN = bytes.fromhex("10 00")
# An encoding warp's history is in shared memory. A larger one finds more matches, and leaves room for fewer warps.
_HISTORY = {"SHORT_HASH_LOG": 11, "LONG_HASH_LOG": 10}


class _Check(ctypes.Structure):
    _fields_ = (("streams", Streams),)


_CHECK_LZ4 = Program(["stream_table.cu", "lz4_format.cu", "lz4_check.cu"]).kernel("check_lz4", _Check)
_ENCODE_LZ4 = Program(["lz4_format.cu", "encode/matches.cu", "encode/lz4.cu"], _HISTORY).kernel(
    "encode_lz4", Segments, prefer_shared=True
)
LZ4 = Compressor("lz4", _ENCODE_LZ4, MAX_STREAM_BYTES, scratch_factor=0)


class Lz4(Codec):
    max_bytes = 0x7E000000

    def configure(self, settings: Settings, source: Source) -> None:
        self._lz4 = require("numcodecs.lz4")
        settings.ignore_unknown()
        self._acceleration = settings.integer("acceleration", -(1 << 31), (1 << 31) - 1, 1)

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return HEADER_BYTES + decoded_bytes + decoded_bytes // 255 + 16

    def encode(self, values: Values) -> Values:
        return wrap(self._lz4.compress(as_bytes(values), self._acceleration))

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        return ChunkBatch.join(self._lz4.compress(chunk, self._acceleration) for chunk in batch.views())

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        size = int.from_bytes(data[:HEADER_BYTES].data, "little")
        if not 0 < size <= MAX_RATIO * (len(data) - HEADER_BYTES):
            raise CorruptChunkError(f"declares {size} bytes, which a chunk of {len(data)} cannot hold")
        form.check_size(size)
        out = np.empty(size, BYTE) if out is None else out
        self._lz4.decompress(data, out)
        return out

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        if batch.sizes.min() <= HEADER_BYTES or (batch.words(batch.offsets) != form.size).any():
            return None
        return batch.mapped(self._lz4.decompress, out)

    def device_decoder(self, trusted: bool) -> StageDecoder:
        return StreamDecoder(Lz4Decompressor(), prefixed=True)

    def device_encoder(self, form: Form) -> StageEncoder | None:
        return Lz4Encoder() if form.bound <= MAX_STREAM_BYTES else None

    def decoding_rates(self) -> Rates:
        return DECODING_RATES

    def encoding_rates(self) -> Rates:
        return ENCODING_RATES


def decode_block(block: Bytes, size: int) -> Bytes:
    """Decode a bare block, from inside another format. The caller has checked `size`."""
    return wrap(require("numcodecs.lz4").decompress(size.to_bytes(HEADER_BYTES, "little") + block.tobytes()))


class Lz4Decompressor:
    """nvCOMP's decoder, behind our check that a block is valid and fills its capacity exactly.

    Without the check, nvCOMP writes past its output on damaged input.
    """

    programs = (_CHECK_LZ4.program,)

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        return 0 * total + streams * NVCOMP_STREAM_BYTES + NVCOMP_FIXED_BYTES  # nvCOMP itself asks for none

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        work.launch(_CHECK_LZ4, streams.count, 1, streams=streams)
        return decompress_with_nvcomp(work, "LZ4", streams, load, STAND_IN)


class Lz4Encoder:
    programs, frees_input = (_ENCODE_LZ4.program,), True

    def scratch_bytes(self, size: int) -> int:
        return LZ4.scratch_bytes(size) + RANGE_TABLE_BYTES

    def encode(self, work: Workspace, chunks: DeviceRanges) -> DeviceRanges:
        blocks = LZ4.compress(work, contiguous(work, chunks, 1))
        return join_ranges(DeviceRanges.uploaded(work, chunks.chunk_sizes.astype("<u4")), blocks)
