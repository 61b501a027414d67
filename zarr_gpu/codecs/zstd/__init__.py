"""Zstandard (RFC 8878). A chunk may hold several frames, skippable ones, and frames that omit their size.

This is the host form. `device.py` has the device forms, and loads when a GPU first needs them.
"""

import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import zstandard

from zarr_gpu.codecs.base import BYTE, Codec, Form, Rates, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import StageDecoder, StreamDecoder
from zarr_gpu.codecs.device_encoding import MAX_STREAM_BYTES, StageEncoder
from zarr_gpu.codecs.partial import Access, Wanted
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.tables import Bytes, Flags, Values

MAGIC = 0xFD2FB528
SKIPPABLE_MAGIC = 0x184D2A50  # with any lowest four bits
BLOCK_BYTES = 128 * KiB
SINGLE_SEGMENT, HAS_CHECKSUM = 0x20, 0x04  # in a frame's descriptor; the latter is also the checksum's size
RLE_BLOCK, COMPRESSED_BLOCK = 1, 2
MIN_LEVEL, MAX_LEVEL = -131072, 22
# Stopping early takes a copy through the library's window, which past this share costs more than it saves.
MOST_PARTIAL_SHARE = 0.9
# A context grows with the level and the window, to hundreds of MiB. A thread keeps only a small one.
KEPT_CONTEXT_BYTES = 8 * MiB
# The most that `zstd --long` writes. Only as much of a window is touched as the chunk decodes to.
MAX_WINDOW_BYTES = 2 * GiB
# The device's encoder has no levels. Its frames are about as large as those of level 3.
HIGHEST_DEVICE_LEVEL = 5
DECODING_RATES = Rates(0.44e9, 45e9, 110e6, 256 * KiB)
ENCODING_RATES = Rates(0.11e9, 9e9, 9.4e6, BLOCK_BYTES)
# One lane hashes a whole frame, 32 bytes in some 35 cycles. This is an estimate, and has not been measured.
CHECKSUM_RATE = 1.5e9

_frame_start = struct.Struct("<IB").unpack_from
_block_header = struct.Struct("<HB").unpack_from
_contexts = threading.local()


class Zstd(Codec):
    """Writes one frame for each chunk, with its size. Each thread keeps its own contexts of the library."""

    def configure(self, settings: Settings, source: Source) -> None:
        settings.ignore_unknown()
        level = settings.integer("level", MIN_LEVEL, 1 << 31 if settings.legacy else MAX_LEVEL, 0)
        # GDAL writes its option's text.
        checksum = settings.choice("checksum", (False, True, "NO", "YES", 0, 1)[: 6 if settings.legacy else 2], False)
        self._level = settings.keep("level", min(level, MAX_LEVEL))
        self._has_checksum = settings.keep("checksum", checksum in (True, "YES"))

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + decoded_bytes // 128 + 128

    def encode(self, values: Values) -> Values:
        return wrap(self._with_encoder(lambda context: context.compress(as_bytes(values))))

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        # Builds against the system's libzstd lack the call that keeps off the GIL for a whole batch.
        if "multi_compress_to_buffer" not in zstandard.backend_features:
            return super().encode_many(batch, form)
        chunks = zstandard.BufferWithSegments(batch.buffer.data, np.stack([batch.offsets, batch.sizes], axis=1).data)
        return ChunkBatch.join(self._with_encoder(lambda context: context.multi_compress_to_buffer(chunks)))

    def _with_encoder(self, use: Callable[[Any], Any]) -> Any:
        """Call `use` with this thread's context. A context that has failed, or grown large, is not kept."""
        parameters, context = vars(_contexts).pop("encoder", (None, None))
        if parameters != (self._level, self._has_checksum):
            context = zstandard.ZstdCompressor(self._level, write_checksum=self._has_checksum)
        encoded = use(context)
        if context.memory_size() <= KEPT_CONTEXT_BYTES:
            _contexts.encoder = (self._level, self._has_checksum), context
        return encoded

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values).data
        least, most = measure(data)
        if least == most or least > form.limit:
            form.check_size(least)
        if out is None:
            out = np.empty(min(most, form.limit), BYTE)
        return out[: _decompress(data, out, to_end=True)]

    def access(self, is_verified: bool) -> Access:
        return Access.PREFIX if is_verified or not self._has_checksum else Access.WHOLE

    def decode_part(self, values: Values, form: Form, out: Bytes, wanted: Wanted) -> Values:
        """Stop early in a chunk that is one whole frame, declares the right size, and has no checksum left to test."""
        data, stop = as_bytes(values).data, wanted.spans[-1][1]
        with suppress(struct.error, CorruptChunkError):  # the whole chunk has the last word
            magic, descriptor = _frame_start(data)
            may_stop = magic == MAGIC and (wanted.is_verified or not descriptor & HAS_CHECKSUM)
            if (
                may_stop
                and stop < MOST_PARTIAL_SHARE * len(out)
                and _measure_frame(data, 5, descriptor) == (len(data), len(out), len(out))
                and _decompress(data, out[:stop], to_end=False) == stop
            ):
                return out
        return self.decode(values, form, out)

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        """Decode small chunks as one run of frames, in which the library holds each frame to the size it declares."""
        if form.size is None or form.size > BLOCK_BYTES:
            return super().decode_many(batch, encoded, form, out)
        others = batch.take(~_is_one_block(batch, form.size))
        if any(measure(data) != (form.size, form.size) for data in others.views()):
            return super().decode_many(batch, encoded, form, out)
        # zstandard takes the GIL back after each frame.
        require("numcodecs.zstd").decompress(batch.joined(), out)
        return ChunkBatch.split(out, len(out))

    def device_decoder(self, trusted: bool) -> StageDecoder:
        from zarr_gpu.codecs.zstd.device import decompressor

        return StreamDecoder(decompressor(trusted))

    def device_encoder(self, form: Form) -> StageEncoder | None:
        from zarr_gpu.codecs.zstd.device import ZstdEncoder

        return None if self._has_checksum or form.bound > MAX_STREAM_BYTES else ZstdEncoder()

    def decoding_rates(self) -> Rates:
        return DECODING_RATES._replace(checksum=CHECKSUM_RATE) if self._has_checksum else DECODING_RATES

    def encoding_rates(self) -> Rates | None:
        return ENCODING_RATES if self._level <= HIGHEST_DEVICE_LEVEL else None


def _decompress(data: memoryview, out: Bytes, to_end: bool) -> int:
    """Fill `out` as far as the frames reach, and return that size. With `to_end`, they may hold no more."""
    context = vars(_contexts).pop("decoder", None) or zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
    reader = context.stream_reader(data, read_size=len(data), read_across_frames=True)
    size = reader.readinto(out) if len(out) else 0
    if to_end and reader.read(1):
        raise CorruptChunkError(f"holds more than {len(out)} bytes")
    if context.memory_size() <= KEPT_CONTEXT_BYTES:
        _contexts.decoder = context
    return size


def _is_one_block(batch: ChunkBatch, decoded_bytes: int) -> Flags:
    """Which chunks are what libzstd makes of so few bytes: one frame that declares them, with one block."""
    code = (decoded_bytes >= 256) + (decoded_bytes >= 256 + (1 << 16))
    size_field = (decoded_bytes - 256 * (code == 1)).to_bytes(1 << code, "little")
    header = wrap(struct.pack("<IB", MAGIC, code << 6 | SINGLE_SEGMENT) + size_field)
    found = batch.peek(batch.offsets, len(header) + 3)
    checksum_bytes = found[:, 4] & HAS_CHECKSUM
    found[:, 4] ^= checksum_bytes
    block = found[:, -3:] @ (1, 1 << 8, 1 << 16)
    is_last_and_no_run = block & 3 == 1
    ends_chunk = found.shape[1] + (block >> 3) + checksum_bytes == batch.sizes
    return (found[:, :-3] == header).all(axis=1) & is_last_and_no_run & ends_chunk


def measure(data: memoryview) -> tuple[int, int]:
    """Find the least and the most bytes that `data` decodes to, from its headers.

    Raises `CorruptChunkError` unless it is whole frames, since the library takes a cut frame for one still to come.
    """
    position = least = most = 0
    try:
        while position < len(data):
            magic, descriptor = _frame_start(data, position)
            if magic == MAGIC:
                position, low, high = _measure_frame(data, position + 5, descriptor)
                least, most = least + low, most + high
            elif magic & ~15 == SKIPPABLE_MAGIC:
                position += 8 + struct.unpack_from("<I", data, position + 4)[0]
            else:
                raise CorruptChunkError(f"has no frame at byte {position}")
    except struct.error:
        position = -1
    if position != len(data):
        raise CorruptChunkError("ends within a frame")
    return least, most


def _measure_frame(data: memoryview, position: int, descriptor: int) -> tuple[int, int, int]:
    """Walk a frame from just after its descriptor. Returns its end, and the least and most bytes that it holds."""
    single_segment = bool(descriptor & SINGLE_SEGMENT)
    position += 1 - single_segment + (0, 1, 2, 4)[descriptor & 3]
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    declared = int.from_bytes(data[position : position + width], "little") + 256 * (width == 2)
    position += width
    least = most = header = 0
    while not header & 1:
        header, high = _block_header(data, position)
        kind, size = header >> 1 & 3, header >> 3 | high << 13
        position += 4 if kind == RLE_BLOCK else 3 + size
        if kind == COMPRESSED_BLOCK:
            most += BLOCK_BYTES
        else:
            least, most = least + size, most + size
    if width:
        if not least <= declared <= most:
            raise CorruptChunkError(f"frame declares {declared} bytes, which its blocks cannot hold")
        least = most = declared
    return position + (descriptor & HAS_CHECKSUM), least, most
