"""Safe decoding of zfp streams. The library reads on without looking at where its input ends."""

import math
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs.base import require
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Shape, Values

MAGIC = int.from_bytes(b"zfp\x05", "little")
TYPES: tuple[np.dtype[Any], ...] = tuple(map(np.dtype, (np.int32, np.int64, np.float32, np.float64)))
# The header: magic, type and rank, the lengths, and the mode in its short or long form.
FIELD_END, SHORT_HEADER_BITS, LONG_HEADER_BITS = 84, 96, 148
LENGTH_BITS = 48  # shared by the axes
LONG_MODE = 0xFFF
MAX_BITS, MAX_PRECISION, MIN_EXPONENT, EXPONENT_BIAS = 16658, 64, -1074, 16495
WORD_BYTES = 8


class Mode(NamedTuple):
    min_bits: int = 1  # per block of 4 values an axis
    max_bits: int = MAX_BITS
    max_precision: int = MAX_PRECISION
    min_exponent: int = MIN_EXPONENT  # one less means reversible


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    min_bits: int
    max_bits: int
    bits: int  # its own length


def add_header(payload: Bytes, dtype: np.dtype[Any], shape: Shape, mode: Mode) -> bytes:
    width = LENGTH_BITS // len(shape)
    fields = [(MAGIC, 32), (TYPES.index(dtype), 2), (len(shape) - 1, 2), *((n - 1, width) for n in shape[::-1])]
    fields += [(LONG_MODE, 12), (mode.min_bits - 1, 15), (mode.max_bits - 1, 15), (mode.max_precision - 1, 7)]
    fields += [(mode.min_exponent + EXPONENT_BIAS, 15)]
    header = 0
    for value, bits in reversed(fields):
        header = header << bits | value
    stream = int.from_bytes(payload.data, "little") << LONG_HEADER_BITS | header
    return stream.to_bytes(len(payload) + -(-LONG_HEADER_BITS // 8), "little")


def read_header(stream: bytes) -> Header:
    word = int.from_bytes(stream[: -(-LONG_HEADER_BITS // 8)], "little")

    def field(start: int, bits: int) -> int:
        return word >> start & (1 << bits) - 1

    if field(0, 32) != MAGIC:
        raise CorruptChunkError("has no zfp header")
    dtype, rank = TYPES[field(32, 2)], field(34, 2) + 1
    width = LENGTH_BITS // rank
    shape = tuple(field(36 + axis * width, width) + 1 for axis in reversed(range(rank)))
    mode = field(FIELD_END, 12)
    if mode == LONG_MODE:
        return Header(dtype, shape, field(96, 15) + 1, field(111, 15) + 1, LONG_HEADER_BITS)
    fixed_rate = mode < 2048
    return Header(dtype, shape, *((mode + 1, mode + 1) if fixed_rate else (1, MAX_BITS)), SHORT_HEADER_BITS)


def decompress(stream: bytes, header: Header) -> Values:
    """The caller has checked `header.shape`."""
    blocks = math.prod(-(-length // 4) for length in header.shape)
    least = -(-(header.bits + blocks * header.min_bits) // 8)
    fixed_rate = header.min_bits == header.max_bits
    if len(stream) < least or (fixed_rate and len(stream) > least + WORD_BYTES):
        raise CorruptChunkError(f"does not have the length that {blocks} blocks take")
    # A block takes at most its exponent, and each value's bits plus one.
    block_bits = max(header.min_bits, 64 + 4 ** len(header.shape) * (8 * header.dtype.itemsize + 2))
    padded_bytes = (header.bits + blocks * block_bits) // 8 + 2 * WORD_BYTES
    zfpy = require("zfpy")
    values = zfpy.decompress_numpy(stream.ljust(padded_bytes, b"\0"))
    # Nothing tells where the decoder stopped, but values that depend on the padding were cut off.
    if not fixed_rate and values.tobytes() != zfpy.decompress_numpy(stream.ljust(padded_bytes, b"\xff")).tobytes():
        raise CorruptChunkError("ends within its stream")
    return values
