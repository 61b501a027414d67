"""The codecs of N5, whose blocks have a header with their own shape. An edge block may be cut to the array."""

import math
import struct

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Source, as_bytes, join, require
from zarr_gpu.codecs.chain import CodecChain, bind_chain
from zarr_gpu.codecs.lz4 import decode_block
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, UnsupportedError
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.tables import Bytes, Shape, Values

DEFAULT_MODE, VARLENGTH_MODE = 0, 1
# numcodecs' name for each of N5's compressions whose stream describes itself.
COMPRESSIONS = {"gzip": "gzip", "zlib": "zlib", "bzip2": "bz2", "xz": "lzma", "blosc": "blosc", "zstd": "zstd"}

JAVA_LZ4_MAGIC = b"LZ4Block"
JAVA_LZ4_HEADER = struct.Struct("<8sBIII")
JAVA_LZ4_RAW, JAVA_LZ4_COMPRESSED = 0x10, 0x20
JAVA_LZ4_SEED, JAVA_LZ4_CHECKSUM_MASK = 0x9747B28C, 0x0FFFFFFF


class N5Default(Codec):
    """The v3 extension, for arrays that are N5 and Zarr at once. Its axes are in the header's order."""

    kind = "serializer"
    _header_order = 1

    def configure(self, settings: Settings, source: Source) -> None:
        self._chain = self._bind(settings, source)
        self._fill = source.fill
        settings.keep("fill", source.fill.tobytes())

    def _bind(self, settings: Settings, source: Source) -> CodecChain:
        return bind_chain(settings.codecs("codecs"), source)

    def encoded_form(self, form: Form) -> Form:
        return Form.stream(8 + 4 * len(form.array_shape) + self._chain.forms(form.array_shape)[-1].bound)

    @property
    def may_refuse_values(self) -> bool:
        return self._chain.may_refuse_values

    def check_writable(self, form: Form) -> None:
        self._chain.check_writable(form.array_shape)

    def encode(self, values: Values) -> Values:
        return join(
            struct.pack(f">HH{values.ndim}I", DEFAULT_MODE, values.ndim, *values.shape), self._chain.encode(values)
        )

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        shape, payload = self._split(as_bytes(values), form.array_shape)
        block = self._chain.decode(payload, shape)
        if shape == form.shape:
            return block.astype(form.dtype, order="C", copy=False)
        chunk = np.full(form.array_shape, self._fill, form.dtype)
        chunk[tuple(map(slice, shape))] = block
        return chunk

    def _split(self, data: Bytes, largest: Shape) -> tuple[Shape, Bytes]:
        mode, rank = struct.unpack_from(">HH", data.data)
        if mode not in (DEFAULT_MODE, VARLENGTH_MODE) or rank != len(largest):
            raise CorruptChunkError(f"has mode {mode} and {rank} axes, expected a block of {len(largest)} axes")
        fields = struct.unpack_from(f">{rank + mode}I", data.data, 4)
        shape = fields[:rank][:: self._header_order]
        if not all(0 < length <= most for length, most in zip(shape, largest, strict=True)):
            raise CorruptChunkError(f"has shape {shape}, expected at most {largest}")
        if mode == VARLENGTH_MODE and fields[-1] != math.prod(shape):
            raise CorruptChunkError(f"holds {fields[-1]} items in a block of shape {shape}")
        return shape, data[4 + 4 * len(fields) :]


class N5(N5Default):
    """The blocks of an N5 dataset, configured by its `compression` object. The array's axes are N5's, reversed."""

    _header_order = -1

    def _bind(self, settings: Settings, source: Source) -> CodecChain:
        for key in settings.given:
            settings.get(key, None)
        kind = settings.get("type")
        if kind == "raw":
            return bind_chain([], source)
        if isinstance(kind, str) and kind in COMPRESSIONS:
            return bind_chain([CodecSpec(f"numcodecs.{COMPRESSIONS[kind]}")], source)
        # zarr-python 2 writes the configuration of any other codec of numcodecs, and leaves the framing to that codec.
        is_numcodecs = settings.given.get("id") == kind or kind == "lzma" or "acceleration" in settings.given
        if is_numcodecs and isinstance(kind, str):
            configuration = {key: value for key, value in settings.given.items() if key not in ("type", "id")}
            return bind_chain([CodecSpec(f"numcodecs.{kind}", configuration)], source)
        if kind != "lz4":
            raise UnsupportedError(f"compression {kind!r:.80} is unknown")
        axes = tuple(range(len(source.form.array_shape)))
        return CodecChain(axes, self.dtype, [N5Lz4("lz4", Settings({}), source)])

    def check_writable(self, form: Form) -> None:
        raise UnsupportedError("N5 is read-only")

    def encode(self, values: Values) -> Values:
        raise UnsupportedError("N5 is read-only")


class N5Lz4(Codec):
    """The stream of lz4-java, or one bare LZ4 block as z5 writes it. No valid block starts as the stream does."""

    def encode(self, values: Values) -> Values:
        raise UnsupportedError("N5 is read-only")

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        if data[: len(JAVA_LZ4_MAGIC)].tobytes() == JAVA_LZ4_MAGIC:
            return self._decode_stream(data, form)
        return decode_block(data, form.bound)

    def _decode_stream(self, data: Bytes, form: Form) -> Bytes:
        """Decode LZ4 blocks that have a header each, up to an empty one."""
        xxh32, decoded = require("xxhash").xxh32_intdigest, np.empty(form.bound, BYTE)
        position = filled = 0
        while position < len(data):
            magic, token, stored_bytes, size, checksum = JAVA_LZ4_HEADER.unpack_from(data.data, position)
            position += JAVA_LZ4_HEADER.size + stored_bytes
            method = token & 0xF0
            if magic != JAVA_LZ4_MAGIC or method not in (JAVA_LZ4_RAW, JAVA_LZ4_COMPRESSED):
                raise CorruptChunkError("has an invalid block header")
            if (
                position > len(data)
                or filled + size > len(decoded)
                or (method == JAVA_LZ4_RAW and stored_bytes != size)
            ):
                raise CorruptChunkError("has a block of the wrong length")
            stored, block = data[position - stored_bytes : position], decoded[filled : filled + size]
            block[:] = stored if method == JAVA_LZ4_RAW else decode_block(stored, size)
            if size and xxh32(block.data, JAVA_LZ4_SEED) & JAVA_LZ4_CHECKSUM_MASK != checksum:
                raise CorruptChunkError("has a block that fails its checksum")
            filled += size
        return decoded[:filled]
