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
    decodes_to_itself = True

    def configure(self, settings: Settings, source: Source) -> None:
        self._keep = settings.integer("keepbits", 0, (1 << 32) - 1)
        self._least_kept = 0 if settings.legacy else 1
        self._part = items.component(self.dtype)
        if not (items.is_float(self._part) and self._part.itemsize > 1) and self._part.kind not in "iumM":
            raise MetadataError(f"cannot round {self.dtype}")

    def check_writable(self, form: Form) -> None:
        if self._keep < self._least_kept:
            raise MetadataError("keepbits is 0, and its specification asks for at least 1")

    def encode(self, values: Values) -> Values:
        word = np.dtype(f"u{self._part.itemsize}")
        stored = word if self.dtype.isnative else word.newbyteorder()
        bits = as_bytes(values).view(stored).astype(word, copy=False)
        round_bits = self._round_floats if items.is_float(self._part) else self._round_integers
        return round_bits(bits).astype(stored, copy=False)

    def encoded_padding(self, padding: Values) -> Values:
        return self.encode(padding.astype(self.dtype)).view(self.dtype).reshape(())

    def _round_floats(self, bits: Values) -> Values:
        native = self._part.newbyteorder("=")
        dropped = items.float_info(native).nmant - self._keep
        if dropped <= 0:
            return bits
        rounded = _round(bits, bits.dtype.type(dropped))
        # Rounding could turn a NaN into infinity or zero, and the largest numbers, which mark gaps, into infinity.
        before, after = bits.view(native), rounded.view(native)
        odd = np.flatnonzero(~(np.isfinite(before) & np.isfinite(after)))
        rounded[odd] = np.where(np.isnan(before[odd]), bits[odd], bits[odd] >> dropped << dropped)
        return rounded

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
    rounded = bits >> dropped
    rounded &= 1
    rounded += bits
    rounded += (bits.dtype.type(1) << dropped >> 1) - 1
    rounded >>= dropped
    rounded <<= dropped
    return rounded
