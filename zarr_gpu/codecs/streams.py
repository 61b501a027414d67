"""Compressors whose streams do not declare their size: gzip, zlib, bz2 and lzma. Inflation is bounded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import deflate
import numpy as np
from isal import igzip_lib

from zarr_gpu.codecs.base import Codec, Form, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Bytes, Values

GZIP_FIRST_BYTE = 0x1F  # no zlib header starts with it
# A decoder copies the input that it did not use, so members after the first are fed in growing pieces.
FIRST_PIECE_BYTES = KiB
# The dictionary of lzma's highest preset takes 64 MiB, however small the chunk.
LZMA_PRESET_BYTES = 80 * MiB


def inflate(data: Bytes, form: Form, new_decoder: Callable[[], Any]) -> Bytes:
    """All the members of a stream. `new_decoder` makes an object like `bz2.BZ2Decompressor`."""
    end = len(data)
    parts = []
    position, room, piece_bytes = 0, form.limit, end
    while position < end:
        decoder = new_decoder()
        while not decoder.eof:
            if position == end:
                raise CorruptChunkError("ends within its stream")
            piece = data[position : position + piece_bytes]
            parts.append(wrap(decoder.decompress(piece, room + 1)))
            position, room, piece_bytes = position + len(piece), room - len(parts[-1]), 2 * piece_bytes
            if room < 0:
                raise CorruptChunkError(f"holds more than {form.limit} bytes")
        position, piece_bytes = position - len(decoder.unused_data), FIRST_PIECE_BYTES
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

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        def inflate_one_member(data: memoryview) -> bytes:
            decoder = _deflate_decoder(data[0])
            decoded = decoder.decompress(data, form.limit + 1)
            return decoded if decoder.eof and not decoder.unused_data else b""

        return None if form.size is None else batch.mapped(inflate_one_member, out)


def _deflate_decoder(first_byte: int) -> Any:
    is_gzip = first_byte == GZIP_FIRST_BYTE
    return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP if is_gzip else igzip_lib.DECOMP_ZLIB)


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
