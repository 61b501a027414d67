"""The `bytes` codec."""

from typing import Any

import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import ElementCodec, Form, Source, as_bytes
from zarr_gpu.codecs.device_decoding import ElementDecoder, StageDecoder
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError
from zarr_gpu.tables import Bytes, Values


class Raw(ElementCodec):
    """Sets the byte order. Where `is_cast`, that is a plain cast, which a chain folds into its stored type."""

    kind = "serializer"
    is_itemwise = True

    @staticmethod
    def has_unused_bits(dtype: np.dtype[Any]) -> bool:
        return any(items.used_bits(leaf) < 8 * leaf.itemsize for leaf in items.leaves(dtype))

    def configure(self, settings: Settings, source: Source) -> None:
        endian = settings.choice("endian", ("little", "big"), None)
        self._plain = items.plain(self.dtype)
        # Records from before their type was registered have no endian, and are little.
        if endian is None and source.format == 3 and self.dtype.names is None and self._plain.byteorder != "|":
            raise MetadataError(f"endian is missing, and {self.dtype} has a byte order")
        keeps_order = source.format != 3
        self._swapped = self._plain if keeps_order else self._plain.newbyteorder(">" if endian == "big" else "<")
        self._masks = self.has_unused_bits(self.dtype)
        is_plain = self._plain == self.dtype
        self.is_cast = not self._masks and (is_plain or self._swapped == self._plain)
        self.encoded_dtype = self._swapped if is_plain else self.dtype

    def encode(self, values: Values) -> Values:
        return values.view(self._plain).astype(self._swapped, copy=False)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        values = as_bytes(values).view(self._swapped).astype(self._plain)
        if self._masks:
            _clear_unused_bits(values.view(self.dtype))
        return values

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        return ElementDecoder.cast(self.encoded_dtype, self.dtype)  # for its types, only the byte order changes


def _clear_unused_bits(values: Values) -> None:
    """The upper bits of a type narrower than a byte are arbitrary on disk, and ml_dtypes would read them."""
    for name in values.dtype.names or ():
        _clear_unused_bits(values[name])
    if (bits := items.used_bits(values.dtype)) < 8:
        values.view(np.uint8)[...] &= (1 << bits) - 1
