"""numcodecs' filters of known output size. It does the arithmetic, so that lossy ones decode exactly alike."""

from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, ElementCodec, Form, Size, Source, as_bytes, wrap
from zarr_gpu.codecs.batch import Batch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.tables import Bytes, Flags, Values

NUMBERS = "biufc"
TIMES = "mM"


class Filter(ElementCodec):
    """Reads its input's bytes as `dtype`, whatever the array's type is."""

    is_itemwise = True
    _codec: Any

    def _bind(self, codec: Any, source: Source, *arguments: Any) -> None:
        if self.dtype.hasobject != source.form.dtype.hasobject:
            raise MetadataError(f"cannot read {source.form.dtype} as {self.dtype}")
        self._fill = source.fill if source.fill.dtype.kind in NUMBERS else np.zeros(())
        try:
            self._codec = codec(*arguments)
        except (TypeError, ValueError) as error:
            raise MetadataError(str(error)) from error

    def encoded_form(self, form: Form) -> Form:
        if form.shape is None:
            return Form.stream((form.bound // self.dtype.itemsize + 1) * self.encoded_dtype.itemsize)
        if form.size is None or form.dtype.itemsize == self.dtype.itemsize:
            return super().encoded_form(form)
        if form.size % self.dtype.itemsize:
            raise MetadataError(f"a chunk of {form.size} bytes is no whole number of {self.dtype}")
        return Form.array(self.encoded_dtype, (form.size // self.dtype.itemsize,))

    def encoded_fill(self, fill: Values) -> Values:
        """Only cast, as zarr-python does."""
        if fill.dtype.kind not in "biuf" or self.encoded_dtype.kind not in NUMBERS:
            return np.zeros((), self.encoded_dtype)
        with np.errstate(all="ignore"):
            return fill.astype(self.encoded_dtype)

    def encode(self, values: Values) -> Values:
        values = values.ravel().astype(self.dtype) if self.dtype.hasobject else as_bytes(values).view(self.dtype)
        with np.errstate(all="ignore"):
            encoded = self._codec.encode(values)
            lost = self._overflows(values, encoded)
            if lost is not None and (lost := lost & ~self._is_padding(values)).any():
                raise ValueError(f"{self.name} cannot store {values[lost.argmax()]} {self._circumstance()}")
        return encoded

    def _circumstance(self) -> str:
        return f"as {self.encoded_dtype}"

    def _is_padding(self, values: Values) -> Flags:
        """Edge chunks are padded with the fill value, which need not fit."""
        return np.isnan(values) if np.isnan(self._fill) else values == self._fill

    def _overflows(self, values: Values, encoded: Values) -> Flags | None:
        """Which values wrapped around, and would read back as something else altogether."""
        return None

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        with np.errstate(all="ignore"):
            return self._codec.decode(as_bytes(values).view(self.encoded_dtype))


class Delta(Filter):
    is_itemwise = False

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", NUMBERS + TIMES, self.dtype)
        self.encoded_dtype = settings.dtype("astype", NUMBERS + TIMES, self.dtype)
        self._bind(numcodecs.Delta, source, self.dtype, self.encoded_dtype)

    def decode_many(self, batch: Batch, encoded: Form, form: Form, out: Bytes) -> Batch | None:
        if form.size is None:
            return None
        with np.errstate(all="ignore"):
            np.cumsum(batch.rows().view(self.encoded_dtype), axis=1, out=out.view(self.dtype))
        return Batch.split(out, len(out))

    def _overflows(self, values: Values, encoded: Values) -> Flags | None:
        if self.dtype.kind in "fc":  # a running sum never recovers from NaN or infinity
            return np.isfinite(values) & ~np.isfinite(self._codec.decode(encoded))
        narrows = self.dtype.kind in "iu" and self.encoded_dtype.itemsize < self.dtype.itemsize
        return self._codec.decode(encoded) != values if narrows else None

    def _circumstance(self) -> str:
        if self.dtype.kind in "fc":
            return "after a value or a difference in its chunk that is not finite; the fill value counts too"
        return super()._circumstance()


class FixedScaleOffset(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", NUMBERS, self.dtype)
        self.encoded_dtype = settings.dtype("astype", NUMBERS, self.dtype)
        self._offset, self._scale = settings.number("offset"), settings.number("scale")
        if not self._scale:
            raise settings.invalid("scale", "a number other than 0")
        self._bind(numcodecs.FixedScaleOffset, source, self._offset, self._scale, self.dtype, self.encoded_dtype)

    def _overflows(self, values: Values, encoded: Values) -> Flags | None:
        if self.encoded_dtype.kind not in "iu":
            return None
        return encoded != np.around((values - self._offset) * self._scale)


class Quantize(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", "f", self.dtype)
        self.encoded_dtype = settings.dtype("astype", "f", self.dtype)
        self._bind(numcodecs.Quantize, source, settings.integer("digits", -300, 300), self.dtype, self.encoded_dtype)


class AsType(Filter):
    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("decode_dtype", NUMBERS + TIMES + "SUOT", self.dtype)
        self.encoded_dtype = settings.dtype("encode_dtype", NUMBERS + TIMES + "SU")
        self._bind(numcodecs.AsType, source, self.encoded_dtype, self.dtype)


class Categorize(Filter):
    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", "UO", np.dtype(object) if self.dtype.hasobject else self.dtype)
        self.encoded_dtype = settings.dtype("astype", "iu", "u1")
        labels = settings.get("labels")
        most = np.iinfo(self.encoded_dtype).max
        if not isinstance(labels, list | tuple) or len(labels) > most or not all(isinstance(x, str) for x in labels):
            raise settings.invalid("labels", f"a list of at most {most} strings")
        self._bind(numcodecs.Categorize, source, labels, self.dtype, self.encoded_dtype)


class PackBools(Codec):
    """A byte that counts the bits of padding, then the values, highest bit first."""

    kind = "array"

    def configure(self, settings: Settings, source: Source) -> None:
        if self.dtype.itemsize != 1:
            raise MetadataError(f"packs bool, not {self.dtype}")

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return 1 + (decoded_bytes + 7) // 8

    def encoded_fill(self, fill: Values) -> Values:
        return fill.astype(BYTE)

    def encode(self, values: Values) -> Values:
        return numcodecs.PackBits().encode(as_bytes(values))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return numcodecs.PackBits().decode(as_bytes(values))


class Base64(Codec):
    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return (decoded_bytes + 2) // 3 * 4

    def encode(self, values: Values) -> Values:
        return wrap(numcodecs.Base64().encode(as_bytes(values)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return wrap(numcodecs.Base64().decode(as_bytes(values)))


class Hdf5Checksum(Codec):
    """fletcher32 and jenkins_lookup3."""

    def configure(self, settings: Settings, source: Source) -> None:
        if self.name == "fletcher32":
            self._codec = numcodecs.Fletcher32()
        else:
            settings.choice("prefix", (), None)  # bytes, which JSON cannot hold
            self._codec = numcodecs.JenkinsLookup3(settings.integer("initval", 0, (1 << 32) - 1, 0))

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return decoded_bytes + 4

    def encode(self, values: Values) -> Values:
        return wrap(self._codec.encode(as_bytes(values)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        if values.nbytes <= self.encoded_bytes(0):
            raise CorruptChunkError(f"has {values.nbytes} bytes, too few for data and a checksum")
        return wrap(self._codec.decode(as_bytes(values)))
