"""The two formats called `packbits`."""

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes, first_lost, join, require
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.tables import Bytes, Flags, Values

# Unpacked, a bit takes a byte, so numbers go in slabs. A multiple of 8, so that each slab starts on a byte.
SLAB_NUMBERS = 1 << 15


class PackBits(Codec):
    """The v3 extension: a run of bits from each number, lowest bit first."""

    kind = "serializer"

    def configure(self, settings: Settings, source: Source) -> None:
        part = items.component(self.dtype)
        if not (items.is_integer(part) or items.is_float(part) or part.kind in "bmM"):
            raise MetadataError(f"cannot pack {self.dtype}")
        self._word = np.dtype(f"<u{part.itemsize}")
        self._width = 1 if part.kind == "b" else items.used_bits(part)
        self._signed = part.kind in "mM" or (items.is_integer(part) and items.integer_info(part).min < 0)
        self._first = settings.integer("first_bit", 0, self._width - 1, 0)
        self._stop = settings.integer("last_bit", self._first, self._width - 1, self._width - 1) + 1
        self._bits = self._stop - self._first
        self._padding = settings.choice("padding_encoding", ("none", "first_byte", "last_byte"), "none")

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return (decoded_bytes // self._word.itemsize * self._bits + 7) // 8 + (self._padding != "none")

    @property
    def is_checked(self) -> bool:
        """To drop low bits is to round. To drop high ones may make another number."""
        return self._stop < self._width

    @property
    def may_refuse_values(self) -> bool:
        return self.is_checked

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:
        kept = (1 << self._width) - (1 << self._first)
        given, got = (as_bytes(each).view(self._word) & self._word.type(kept) for each in (values, decoded))
        parts = len(given) // values.size  # of a complex number
        if (at := first_lost(given, got, 0, None if is_padding is None else is_padding.repeat(parts))) is not None:
            raise ValueError(f"packbits cannot store {values.flat[at // parts]} in bits up to {self._stop - 1}")

    def encode(self, values: Values) -> Values:
        numbers = as_bytes(values).reshape(-1, self._word.itemsize)
        slabs = (numbers[start : start + SLAB_NUMBERS] for start in range(0, len(numbers), SLAB_NUMBERS))
        kept = (np.unpackbits(slab, 1, bitorder="little")[:, self._first : self._stop] for slab in slabs)
        padding = bytes([-len(numbers) * self._bits % 8])
        return join(
            padding * (self._padding == "first_byte"),
            *(np.packbits(bits, bitorder="little") for bits in kept),
            padding * (self._padding == "last_byte"),
        )

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data, count = as_bytes(values), form.bound // self._word.itemsize
        if self._padding != "none":
            padding, data = (data[0], data[1:]) if self._padding == "first_byte" else (data[-1], data[:-1])
            if padding != -count * self._bits % 8:
                raise CorruptChunkError(f"declares {padding} bits of padding, expected {-count * self._bits % 8}")
        numbers = np.empty((count, self._word.itemsize), BYTE)
        for start in range(0, count, SLAB_NUMBERS):
            slab = numbers[start : start + SLAB_NUMBERS]
            packed = data[start * self._bits // 8 : (start + SLAB_NUMBERS) * self._bits // 8]
            kept = np.unpackbits(packed, count=len(slab) * self._bits, bitorder="little").reshape(-1, self._bits)
            bits = np.zeros((len(slab), 8 * self._word.itemsize), BYTE)
            bits[:, self._first : self._stop] = kept
            if self._signed:
                bits[:, self._stop : self._width] = kept[:, -1:]
            slab[...] = np.packbits(bits, bitorder="little").reshape(slab.shape)
        return numbers


class PackBools(Codec):
    """numcodecs' packbits: a byte that counts the bits of padding, then the values, highest bit first."""

    kind = "array"

    def configure(self, settings: Settings, source: Source) -> None:
        if self.dtype.itemsize != 1:
            raise MetadataError(f"packs bool, not {self.dtype}")
        self._codec = require("numcodecs").PackBits()

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return 1 + (decoded_bytes + 7) // 8

    def encoded_fill(self, fill: Values) -> Values:
        return fill.astype(BYTE)

    @property
    def may_refuse_values(self) -> bool:
        return self.dtype.kind != "b"

    def encode(self, values: Values) -> Values:
        if self.may_refuse_values and (largest := as_bytes(values).max()) > 1:
            raise ValueError(f"packbits cannot store the byte {largest}: it holds only 0 and 1")
        return self._codec.encode(as_bytes(values))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return self._codec.decode(as_bytes(values))
