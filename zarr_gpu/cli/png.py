"""Writes 8-bit PNG files: https://www.w3.org/TR/png-3/"""

import struct
import zlib

import deflate
import numpy as np

from zarr_gpu.tables import Bytes

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels: grey, RGB, RGBA


def encode_png(pixels: Bytes) -> bytes:
    """`pixels` has the shape (height, width, channels)."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter type, none
    sections = (b"IHDR", header), (b"IDAT", deflate.zlib_compress(rows.tobytes())), (b"IEND", b"")
    return _SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(name)))
        for name, data in sections
    )
