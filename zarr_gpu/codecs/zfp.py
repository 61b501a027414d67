"""zfp: the v3 extension, whose streams have no header, and numcodecs' zfpy, whose streams have one.

The library reads on without looking at where its input ends. So the functions at the end of this module check a
stream's header, and pad the stream, before the library sees it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import Codec, Form, Source, as_bytes, distance, first_lost, require, wrap
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, UnsupportedError
from zarr_gpu.tables import Bytes, Flags, Shape, Values

LEGACY_MODES = {2: "fixed_rate", 3: "fixed_precision", 4: "fixed_accuracy", 5: "reversible"}
PARAMETERS = {"fixed_rate": "rate", "fixed_precision": "precision", "fixed_accuracy": "tolerance"}
# A block of floats starts with a flag and an exponent; with fewer bits the library overruns its buffer.
MIN_BLOCK_BITS = {np.dtype(np.float32): 9, np.dtype(np.float64): 12}
# zarrs, whose codec this is, counts a rate over a block of three axes, whatever the rank.
EXTENSION_BLOCK_VALUES = 64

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


class Zfp(Codec):
    kind = "serializer"

    def configure(self, settings: Settings, source: Source) -> None:
        self._zfpy = require("zfpy")
        self._has_header = settings.legacy
        self._block_values = 4 ** max(len(source.form.array_shape), 1)
        is_integer = items.is_integer(self.dtype) or self.dtype.kind in "mM"
        if not (is_integer or items.is_float(self.dtype)) or not self.dtype.isnative:
            raise UnsupportedError(f"takes real numbers in native byte order, not {self.dtype}")
        self._wide = np.dtype(f"{'i' if is_integer else 'f'}{max(self.dtype.itemsize, 4)}")
        # Narrow integers are centred on zero and moved to the top of 31 bits.
        bits = items.used_bits(self.dtype)
        self._shift = 31 - bits if is_integer and bits < 32 else 0
        self._centre = 1 << bits - 1 if self._shift and not items.integer_info(self.dtype).min else 0
        self._arguments: dict[str, float] | None = {}
        self._mode = self._read_mode(settings)

    def _read_mode(self, settings: Settings) -> Mode:
        if settings.legacy:
            settings.ignore_unknown()
            name = LEGACY_MODES[settings.choice("mode", tuple(LEGACY_MODES), 4)]
        else:
            name = settings.choice("mode", (*LEGACY_MODES.values(), "expert"))
        if name == "expert":
            self._arguments = None
            min_bits = max(settings.integer("minbits", 0, 1 << 15), 1)
            return Mode(
                min_bits,
                min(settings.integer("maxbits", min_bits, (1 << 32) - 1), 1 << 15),
                settings.integer("maxprec", 1, MAX_PRECISION),
                max(settings.integer("minexp", -(1 << 31), (1 << 15) - 1 - EXPONENT_BIAS), -EXPONENT_BIAS),
            )
        if name == "reversible" or (settings.legacy and settings.number(PARAMETERS[name], -1) < 0):
            return Mode(min_exponent=MIN_EXPONENT - 1)
        if name == "fixed_precision":
            precision = min(settings.integer("precision", 0, (1 << 32) - 1), MAX_PRECISION) or MAX_PRECISION
            self._arguments = {"precision": precision}
            return Mode(max_precision=precision)
        value = settings.number(PARAMETERS[name])
        if value < 0:
            raise settings.invalid(PARAMETERS[name], "a number that is not negative")
        if name == "fixed_accuracy":
            self._arguments = {"tolerance": value}
            return Mode(min_exponent=math.frexp(value)[1] - 1 if value else MIN_EXPONENT)
        bits = value * (self._block_values if settings.legacy else EXTENSION_BLOCK_VALUES)
        if bits > MAX_BITS:
            raise settings.invalid("rate", f"at most {MAX_BITS} bits a block")
        bits = max(math.floor(bits + 0.5), MIN_BLOCK_BITS.get(self._wide, 1))
        self._arguments = {"rate": bits / self._block_values}
        return Mode(bits, bits)

    def encoded_form(self, form: Form) -> Form:
        shape = form.array_shape or (1,)
        if len(shape) > 4 or max(shape) > 1 << LENGTH_BITS // len(shape):
            raise UnsupportedError(f"cannot hold a chunk of shape {shape}")
        blocks = math.prod(-(-length // 4) for length in shape)
        block_bits = max(self._mode.min_bits, 64 + self._block_values * (8 * self._wide.itemsize + 2))
        return Form.stream(blocks * block_bits // 8 + 32)

    @property
    def may_refuse_values(self) -> bool:
        return True

    @property
    def is_checked(self) -> bool:
        """It misses a tolerance that is too fine for a block's largest value, and large integers overflow in it."""
        return bool(self._arguments and (self._wide.kind == "i" or self._arguments.get("tolerance")))

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:
        values, decoded = values.ravel().astype(self._wide), decoded.ravel().astype(self._wide)
        if self._wide.kind == "f":
            tolerance = (self._arguments or {})["tolerance"] + 4 * np.spacing(np.abs(values))
            at = first_lost(values, decoded, tolerance, is_padding)
        else:  # its transform needs two spare bits
            is_large = distance(values, np.zeros_like(values)) >> np.uint64(8 * self._wide.itemsize - 2) > 0
            at = first_lost(values, decoded, np.where(is_large, np.abs(values / 4), np.inf), is_padding)
        if at is not None:
            raise ValueError(f"zfp cannot store {values[at]} in this mode: it would read back as {decoded[at]}")

    def check_writable(self, form: Form) -> None:
        self.encode(np.zeros(1, self.dtype))
        if self._has_header and self._wide != self.dtype:
            raise UnsupportedError(
                f"other readers take only signed integers and floats of 32 or 64 bits, not {self.dtype}"
            )

    def encode(self, values: Values) -> Values:
        if self._arguments is None:
            raise UnsupportedError("zfp's expert mode can be read, but not written")
        wide = np.atleast_1d(values).astype(self._wide)
        if self._shift:
            wide = (wide - self._centre) << self._shift
        elif self.dtype.kind == "u" and wide.min() < 0:
            raise ValueError(f"zfp cannot store {values.max()}: it holds {self.dtype} as {self._wide}")
        elif self._wide.kind == "f" and self._arguments and not np.isfinite(wide).all():
            raise ValueError("zfp stores NaN and infinity only in reversible mode; they would spoil their neighbours")
        return wrap(self._zfpy.compress_numpy(wide, write_header=self._has_header, **self._arguments))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        if self._has_header:
            stream = as_bytes(values).tobytes()
        else:
            stream = add_header(as_bytes(values), self._wide, form.shape or (1,), self._mode)
        header = read_header(stream)
        # numcodecs' bitround hands on the bits of floats as integers.
        if math.prod(header.shape) != form.count or header.dtype not in (self._wide, f"i{self._wide.itemsize}"):
            raise CorruptChunkError(f"holds {header.shape} of {header.dtype}, expected {form.shape} of {self._wide}")
        wide = decompress(stream, header).view(self._wide)
        if self._shift:
            limits = items.integer_info(self.dtype)
            wide = np.clip((wide >> self._shift) + self._centre, limits.min, limits.max)
        elif self.dtype.kind == "u":
            wide = np.maximum(wide, 0)
        with np.errstate(all="ignore"):
            return wide.astype(self.dtype, copy=False)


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
