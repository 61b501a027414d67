"""`bitround`: rounds to fewer significant bits, ties to even. Decoding changes nothing."""

from typing import Any

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import ElementCodec, Form, Source, as_bytes
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError
from zarr_gpu.tables import Bytes, Values


class BitRound(ElementCodec):
    is_itemwise = True

    def configure(self, settings: Settings, source: Source) -> None:
        self._keep = settings.integer("keepbits", 0, (1 << 32) - 1)
        self._part = items.component(self.dtype)
        if not (items.is_float(self._part) and self._part.itemsize > 1) and self._part.kind not in "iumM":
            raise MetadataError(f"cannot round {self.dtype}")

    def encode(self, values: Values) -> Values:
        word = np.dtype(f"u{self._part.itemsize}")
        stored = word if self.dtype.isnative else word.newbyteorder()
        bits = as_bytes(values).view(stored).astype(word, copy=False)
        round_bits = self._round_floats if items.is_float(self._part) else self._round_integers
        return round_bits(bits).astype(stored, copy=False)

    def _round_floats(self, bits: Values) -> Values:
        dropped = items.float_info(self._part.newbyteorder("=")).nmant - self._keep
        if dropped <= 0:
            return bits
        # Rounding could turn a NaN into infinity or zero.
        is_nan = np.isnan(bits.view(self._part.newbyteorder("=")))
        return np.where(is_nan, bits, _round(bits, bits.dtype.type(dropped)))

    def _round_integers(self, bits: Values) -> Values:
        width = 8 * bits.itemsize
        signed = self._part.kind != "u"
        negative = (bits >> (width - 1)).astype(bool) & signed
        magnitude = np.where(negative, -bits, bits)
        smeared = magnitude.copy()
        for shift in (1, 2, 4, 8, 16, 32):
            smeared |= smeared >> shift
        keep = min(max(self._keep, 1), width)
        dropped = (np.maximum(np.bitwise_count(smeared), keep) - keep).astype(bits.dtype)
        rounded = _round(magnitude, dropped)
        # What would leave the type's range is rounded down. The lowest integer is NaT in a time.
        overflows = (rounded < magnitude >> 1) | (rounded > np.iinfo(bits.dtype).max >> signed)
        rounded = np.where(dropped == 0, magnitude, np.where(overflows, magnitude >> dropped << dropped, rounded))
        return np.where(negative, -rounded, rounded)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return values


def _round(bits: Values, dropped: Any) -> Values:
    half = bits.dtype.type(1) << dropped >> 1
    return (bits + (bits >> dropped & 1) + (half - 1)) >> dropped << dropped
