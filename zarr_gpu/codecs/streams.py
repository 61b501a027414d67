"""Compressors whose streams do not declare their size: gzip, zlib, bz2 and lzma.

Decompression stops at the size that the chunk may have. gzip and zlib also decode on the device.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import deflate
import numpy as np
from isal import igzip_lib

from zarr_gpu.codecs.base import Codec, Form, Rates, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import Load, Outcome, StageDecoder, StreamDecoder, Streams
from zarr_gpu.codecs.partial import Access, Wanted
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.cuda.program import WARP, Program, words
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, Workspace
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Bytes, Values

GZIP_FIRST_BYTE = 0x1F  # no zlib header starts with it
# A decoder copies the input that it did not use, so members after the first are fed in growing segments.
FIRST_SEGMENT_BYTES = KiB
# The dictionary of lzma's highest preset takes 64 MiB, however small the chunk.
LZMA_PRESET_BYTES = 80 * MiB
DEFLATE_RATES = Rates(0.15e9, 10e9, 25e6)
# On the device, a block's codes take as long to build as a few KiB take to decode, so a stream may have few blocks.
_LIMITS = {"BYTES_PER_BLOCK": 256, "SPARE_BLOCKS": 16}
_OUTCOME_BYTES = 12


class _Inflating(ctypes.Structure):
    _fields_ = (("streams", Streams), *words("written", "failures"))


_PROGRAM = Program(["stream_table.cu", *(f"inflate/{name}.cu" for name in ("codes", "blocks", "members"))], _LIMITS)
_INFLATE_STREAMS = _PROGRAM.kernel("inflate_streams", _Inflating)


def inflate(data: Bytes, form: Form, new_decoder: Callable[[], Any]) -> Bytes:
    """Decompress all the members of a stream. `new_decoder` makes an object like `bz2.BZ2Decompressor`."""
    end = len(data)
    parts = []
    position, room, segment_bytes = 0, form.limit, end
    while position < end:
        decoder = new_decoder()
        while not decoder.eof:
            if position == end:
                raise CorruptChunkError("ends within its stream")
            segment = data[position : position + segment_bytes]
            parts.append(wrap(decoder.decompress(segment, room + 1)))
            position, room, segment_bytes = position + len(segment), room - len(parts[-1]), 2 * segment_bytes
            if room < 0:
                raise CorruptChunkError(f"holds more than {form.limit} bytes")
        position, segment_bytes = position - len(decoder.unused_data), FIRST_SEGMENT_BYTES
        if position < end and not data[position] and not data[position:].any():
            break  # gzip and xz allow zeros as padding
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Deflate(Codec):
    """gzip and zlib. Either reads both, because z5py labelled zlib streams as gzip.

    libdeflate writes faster than zlib at the same ratio. ISA-L reads, because it tells where a member ends.
    """

    def configure(self, settings: Settings, source: Source) -> None:
        settings.ignore_unknown()
        # GDAL passes on libdeflate's higher levels.
        self._level = settings.integer("level", -1, 12, 1) if settings.legacy else settings.integer("level", 0, 9, 5)

    def encode(self, values: Values) -> Values:
        compress = deflate.gzip_compress if self.name == "gzip" else deflate.zlib_compress
        return wrap(compress(as_bytes(values).data, self._level))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        return inflate(data, form, partial(_deflate_decoder, data[0]))

    def access(self, is_verified: bool) -> Access:
        """Allow an early stop only in gzip, and only after a checksum of the stored bytes.

        Every stream ends in a checksum of the decoded bytes, which an early stop never reaches.
        """
        return Access.PREFIX if is_verified and self.name == "gzip" else Access.WHOLE

    def decode_part(self, values: Values, form: Form, out: Bytes, wanted: Wanted) -> Values:
        data, stop = as_bytes(values), wanted.spans[-1][1]
        # Only gzip declares a size: that of the last member, in its last four bytes.
        if stop < len(out) and data[0] == GZIP_FIRST_BYTE and int.from_bytes(data[-4:].data, "little") == len(out):
            decoder = _deflate_decoder(data[0])
            if len(start := decoder.decompress(data, stop)) == stop and not decoder.eof:
                out[:stop] = wrap(start)
                return out
        return self.decode(values, form, out)

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        def inflate_one_member(data: memoryview) -> bytes:
            decoder = _deflate_decoder(data[0])
            decoded = decoder.decompress(data, form.limit + 1)
            return decoded if decoder.eof and not decoder.unused_data else b""

        return None if form.size is None else batch.mapped(inflate_one_member, out)

    def device_decoder(self, trusted: bool) -> StageDecoder:
        return StreamDecoder(DeflateDecompressor())

    def decoding_rates(self) -> Rates:
        return DEFLATE_RATES


def _deflate_decoder(first_byte: int) -> Any:
    is_gzip = first_byte == GZIP_FIRST_BYTE
    return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP if is_gzip else igzip_lib.DECOMP_ZLIB)


class DeflateDecompressor:
    """Our device decoder of gzip and zlib (`kernels/inflate`). It is safe on damaged input, and verifies checksums.

    It leaves to the host a stream with more than a block per 256 bytes, a gzip header with a checksum of its own, and
    padding after the last member.
    """

    programs = (_PROGRAM,)

    def scratch_bound(self, streams: Size | int, total: Size, largest: Size) -> Size:
        return 0 * total + streams * _OUTCOME_BYTES + ALLOCATION_BYTES

    def decompress(self, work: Workspace, streams: Streams, load: Load) -> Outcome:
        written = work.allocate(_OUTCOME_BYTES * streams.count)
        outcome = Outcome(written, written + 8 * streams.count)
        work.launch(_INFLATE_STREAMS, streams.count, WARP, streams=streams, **outcome._asdict())
        return outcome


class Bz2(Codec):
    def configure(self, settings: Settings, source: Source) -> None:
        settings.ignore_unknown()
        self._bz2 = require("bz2")
        self._level = settings.integer("level", 1, 9, 1)

    def encode(self, values: Values) -> Values:
        return wrap(self._bz2.compress(as_bytes(values), self._level))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return inflate(as_bytes(values), form, self._bz2.BZ2Decompressor)


class Lzma(Codec):
    def configure(self, settings: Settings, source: Source) -> None:
        settings.ignore_unknown()  # GDAL adds `delta`, which the stream records too
        self._lzma = lzma = require("lzma")
        self._format = settings.integer("format", lzma.FORMAT_AUTO, lzma.FORMAT_RAW, lzma.FORMAT_XZ)
        self._check = settings.integer("check", -1, lzma.CHECK_ID_MAX, -1)
        self._preset = settings.get("preset", None)
        if self._preset is not None:
            self._preset = settings.integer("preset", 0, 9 | lzma.PRESET_EXTREME)
        self._filters = settings.get("filters", None)
        try:
            self._dictionary_bytes = max((int(entry.get("dict_size", 0)) for entry in self._filters or ()), default=0)
            if self._format == lzma.FORMAT_RAW:
                self._new_decoder(source.form)
        except (AttributeError, TypeError, ValueError, OverflowError, MemoryError, lzma.LZMAError) as error:
            raise MetadataError(f"filters are invalid: {error}") from error

    def _new_decoder(self, form: Form) -> Any:
        if self._format == self._lzma.FORMAT_RAW:
            return self._lzma.LZMADecompressor(self._format, filters=self._filters)
        return self._lzma.LZMADecompressor(memlimit=LZMA_PRESET_BYTES + 2 * max(form.limit, self._dictionary_bytes))

    def encode(self, values: Values) -> Values:
        return wrap(self._lzma.compress(as_bytes(values), self._format, self._check, self._preset, self._filters))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return inflate(as_bytes(values), form, partial(self._new_decoder, form))
