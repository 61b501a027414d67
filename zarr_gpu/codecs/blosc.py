"""Blosc 1. Decoding follows the frame's header, never the metadata."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes, require, wrap
from zarr_gpu.codecs.lz4 import decode_block
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Values

COMPRESSORS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
# numcodecs' numbers, also as netCDF-C quotes them, and GDAL's words. -1 chooses by the item size.
LEGACY_SHUFFLES = {-1: -1, 0: 0, 1: 1, 2: 2, "-1": -1, "0": 0, "1": 1, "2": 2, "NONE": 0, "BYTE": 1, "BIT": 2}

HEADER = struct.Struct("<BBBBiii")
WORD = struct.Struct("<i")
COPIED, UNSPLIT = 0x02, 0x10  # flags; the top three bits name the compressor
LZ4_FORMAT, SNAPPY_FORMAT = 1, 2
MAX_TYPESIZE = 255
# A whole block is split into a stream per byte of the type, within these limits.
MAX_SPLITS, MIN_SPLIT_BYTES = 16, 128


class Header(NamedTuple):
    version: int
    compressor_version: int
    flags: int
    typesize: int
    decoded_bytes: int
    block_bytes: int
    frame_bytes: int

    @property
    def blocks(self) -> int:
        return -(-self.decoded_bytes // self.block_bytes)

    @property
    def splits(self) -> int:
        splittable = self.typesize <= MAX_SPLITS and self.block_bytes // self.typesize >= MIN_SPLIT_BYTES
        return self.typesize if splittable and not self.flags & UNSPLIT else 1


class Blosc(Codec):
    """Its `configuration` is in v3's terms under either name."""

    max_bytes = (1 << 31) - 1 - HEADER.size

    def configure(self, settings: Settings, source: Source) -> None:
        self._blosc = require("numcodecs.blosc")
        # Left to itself, numcodecs serves the main thread from a pool of its own, under a global lock.
        if self._blosc.use_threads is None:
            self._blosc.use_threads = False
        settings.ignore_unknown()
        self._compressor = settings.choice("cname", COMPRESSORS, "lz4")
        self._level = settings.integer("clevel", 0, 9, 5)
        self._block_bytes = settings.integer("blocksize", 0, (1 << 31) - 1, 0)
        typesize = settings.integer("typesize", 0, 1 << 62, 0) or self.dtype.itemsize
        self._typesize = settings.keep("typesize", typesize if typesize <= MAX_TYPESIZE else 1)
        if settings.legacy:
            shuffle = LEGACY_SHUFFLES[settings.choice("shuffle", tuple(LEGACY_SHUFFLES), 1)]
            self._shuffle = shuffle if shuffle >= 0 else 2 if typesize == 1 else 1
        else:
            self._shuffle = SHUFFLES.index(settings.choice("shuffle", SHUFFLES, "noshuffle"))
        settings.keep("shuffle", SHUFFLES[self._shuffle])

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + HEADER.size

    def encode(self, values: Values) -> Values:
        data = as_bytes(values)
        if self._compressor != "snappy":
            return self._compress(data, self._compressor, self._level)
        frame = self._compress(data, "lz4", self._level)
        if not frame[2] & COPIED:
            frame = _recode(frame, Header(*HEADER.unpack_from(frame.data)), SNAPPY_FORMAT, _lz4_to_snappy)
        return frame if len(frame) <= self.encoded_bound(len(data)) else self._compress(data, "lz4", 0)

    def _compress(self, data: Bytes, compressor: str, level: int) -> Bytes:
        frame = self._blosc.compress(data, compressor.encode(), level, self._shuffle, self._block_bytes, self._typesize)
        return wrap(frame)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        frame = as_bytes(values)
        header = _checked_header(frame, form)
        frame = frame[: header.frame_bytes]  # z5py leaves bytes after it
        out = np.empty(header.decoded_bytes, BYTE) if out is None else out
        if header.flags & COPIED:
            out[:] = frame[HEADER.size :]
            return out
        if header.flags >> 5 == SNAPPY_FORMAT:
            frame = _recode(frame, header, LZ4_FORMAT, _snappy_to_raw)
        self._blosc.decompress(frame, out)
        return out


def _checked_header(frame: Bytes, form: Form) -> Header:
    """The library trusts the header's sizes; it checks each stream against them."""
    if len(frame) < HEADER.size:
        raise CorruptChunkError(f"has {len(frame)} bytes, too few for its header")
    header = Header._make(HEADER.unpack_from(frame.data))
    version, _, flags, typesize, decoded_bytes, block_bytes, frame_bytes = header
    if version != 2 or not typesize or not 0 < block_bytes <= decoded_bytes:
        raise CorruptChunkError(f"has an invalid {header}")
    form.check_size(decoded_bytes)
    if frame_bytes > len(frame):
        raise CorruptChunkError(f"has {len(frame)} of its {frame_bytes} bytes")
    if flags & COPIED:
        if frame_bytes != HEADER.size + decoded_bytes:
            raise CorruptChunkError(f"has an invalid {header}")
        return header
    blocks = header.blocks
    first = HEADER.size + WORD.size * blocks
    # With an uneven split the library would leave the end of each block unwritten.
    if first > frame_bytes or block_bytes % header.splits:
        raise CorruptChunkError(f"has an invalid {header}")
    offsets = struct.unpack_from(f"<{blocks}i", frame.data, HEADER.size)
    if min(offsets) < first or max(offsets) > frame_bytes - WORD.size:
        raise CorruptChunkError("has a block offset outside its frame")
    return header


def _recode(frame: Bytes, header: Header, format: int, convert: Callable[[Bytes, int], Any]) -> Bytes:
    """The same frame with each compressed stream converted.

    numcodecs is built without snappy. This way it still does the blocking and the shuffles.
    """
    recoded = bytearray(HEADER.size + WORD.size * header.blocks)
    for block in range(header.blocks):
        (position,) = WORD.unpack_from(frame.data, HEADER.size + WORD.size * block)
        WORD.pack_into(recoded, HEADER.size + WORD.size * block, len(recoded))
        block_bytes = min(header.block_bytes, header.decoded_bytes - block * header.block_bytes)
        splits = header.splits if block_bytes == header.block_bytes else 1
        for _ in range(splits):
            (size,) = WORD.unpack_from(frame.data, position)
            position += WORD.size + size
            if size <= 0 or position > len(frame):
                raise CorruptChunkError("has a stream outside its frame")
            stream = frame[position - size : position]
            if size != block_bytes // splits:  # a stream of its decoded size is stored raw
                stream = convert(stream, block_bytes // splits)
            recoded += WORD.pack(len(stream))
            recoded += stream.data
    HEADER.pack_into(recoded, 0, *header._replace(flags=header.flags & 0x1F | format << 5, frame_bytes=len(recoded)))
    return wrap(recoded)


def _snappy_to_raw(stream: Bytes, size: int) -> Bytes:
    from cramjam import snappy

    if snappy.decompress_raw_len(stream.tobytes()) != size:
        raise CorruptChunkError(f"has a snappy stream that does not hold {size} bytes")
    return wrap(snappy.decompress_raw(stream.tobytes()))


def _lz4_to_snappy(stream: Bytes, size: int) -> Bytes:
    from cramjam import snappy

    raw = decode_block(stream, size)
    compressed = wrap(snappy.compress_raw(raw.tobytes()))
    return compressed if len(compressed) < size else raw
