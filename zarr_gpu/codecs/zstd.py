"""Zstandard (RFC 8878). A chunk may hold several frames, skippable ones, and frames that omit their size."""

import struct
import threading

import numpy as np
import zstandard

from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes, wrap
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.tables import Bytes, Values

MAGIC = 0xFD2FB528
SKIPPABLE_MAGIC = 0x184D2A50  # with any lowest four bits
BLOCK_BYTES = 128 * KiB
RLE_BLOCK, COMPRESSED_BLOCK = 1, 2
MIN_LEVEL, MAX_LEVEL = -131072, 22
# A context grows with the level and the window, to hundreds of MiB. A thread keeps only a small one.
KEPT_CONTEXT_BYTES = 8 * MiB
# The most that `zstd --long` writes. Only as much of a window is touched as the chunk decodes to.
MAX_WINDOW_BYTES = 2 * GiB

_frame_start = struct.Struct("<IB").unpack_from
_block_header = struct.Struct("<HB").unpack_from
_contexts = threading.local()


class Zstd(Codec):
    def configure(self, settings: Settings, source: Source) -> None:
        settings.ignore_unknown()
        level = settings.integer("level", MIN_LEVEL, 1 << 31 if settings.legacy else MAX_LEVEL, 0)
        # GDAL writes its option's text.
        checksum = settings.choice("checksum", (False, True, "NO", "YES", 0, 1)[: 6 if settings.legacy else 2], False)
        self._parameters = (
            settings.keep("level", min(level, MAX_LEVEL)),
            settings.keep("checksum", checksum in (True, "YES")),
        )

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + decoded_bytes // 128 + 128

    def encode(self, values: Values) -> Values:
        parameters, context = vars(_contexts).pop("encoder", (None, None))
        if parameters != self._parameters:
            level, checksum = self._parameters
            context = zstandard.ZstdCompressor(level, write_checksum=checksum)
        encoded = context.compress(as_bytes(values))
        if context.memory_size() <= KEPT_CONTEXT_BYTES:
            _contexts.encoder = self._parameters, context
        return wrap(encoded)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values).data
        least, most = measure(data)
        if least == most or least > form.limit:
            form.check_size(least)
        if out is None:
            out = np.empty(min(most, form.limit), BYTE)
        context = vars(_contexts).pop("decoder", None) or zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        reader = context.stream_reader(data, read_size=len(data), read_across_frames=True)
        size = reader.readinto(out) if len(out) else 0
        if reader.read(1):
            raise CorruptChunkError(f"holds more than {len(out)} bytes")
        if context.memory_size() <= KEPT_CONTEXT_BYTES:
            _contexts.decoder = context
        return out[:size]


def measure(data: memoryview) -> tuple[int, int]:
    """The least and the most bytes that `data` decodes to.

    Checks that it is whole frames: the library's reader takes a cut one for a stream that has not ended yet.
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
    """From just after the descriptor: the frame's end, and the bounds of its size."""
    single_segment = descriptor >> 5 & 1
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
    return position + (descriptor & 4), least, most
