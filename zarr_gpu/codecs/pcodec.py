"""Pcodec, a lossless compressor of numbers."""

from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs import items
from zarr_gpu.codecs.base import Codec, Form, Size, Source, as_bytes, require, wrap
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Values

OPTIONS = ("level", "mode_spec", "delta_spec", "paging_spec", "delta_encoding_order", "equal_pages_up_to")


class Pcodec(Codec):
    kind = "serializer"

    def configure(self, settings: Settings, source: Source) -> None:
        self._library = require("pcodec").standalone
        settings.ignore_unknown()
        self._options = {key: value for key in OPTIONS if (value := settings.get(key, None)) is not None}
        self._number = np.dtype(np.int64) if self.dtype.kind in "mM" else items.component(self.dtype)
        if self._number.kind not in "iuf" or not self.dtype.isnative or source.form.shape is None:
            raise UnsupportedError(f"takes an array of numbers in native byte order, not {self.dtype}")

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return 2 * decoded_bytes + 64 * KiB  # with its tables of bins

    def check_writable(self, form: Form) -> None:
        try:
            self.encode(np.zeros(1, self.dtype))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise MetadataError(str(error)) from error

    def encode(self, values: Values) -> Values:
        numbers = np.require(as_bytes(values).view(self._number), requirements="A")
        return wrap(numcodecs.PCodec(**self._options).encode(numbers))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values).tobytes()
        try:
            return self._decode_as(data, self._number, form)
        except RuntimeError as error:
            if self._number.kind != "f" or "does not match chunk's number type" not in str(error):
                raise
        # numcodecs' bitround hands on the bits of floats as integers.
        return self._decode_as(data, np.dtype(f"i{self._number.itemsize}"), form)

    def _decode_as(self, data: bytes, dtype: np.dtype[Any], form: Form) -> Values:
        numbers = np.empty(form.bound // dtype.itemsize, dtype)
        try:
            progress = self._library.simple_decompress_into(data, numbers)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which is no Exception
                raise
            raise CorruptChunkError(f"failed: {error}") from None
        if not progress.finished or progress.n_processed != len(numbers):
            raise CorruptChunkError(f"does not hold {len(numbers)} numbers")
        return numbers
