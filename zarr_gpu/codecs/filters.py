"""numcodecs' filters of known output size. It does their arithmetic, and we refuse what that would spoil."""

from abc import abstractmethod
from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs.base import ElementCodec, Form, Source, as_bytes
from zarr_gpu.codecs.batch import Batch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError, UnsupportedError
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
        padding = source.fill if source.padding is None else source.padding
        is_comparable = padding.dtype.kind in NUMBERS or padding.dtype.kind == self.dtype.kind
        self._fill = padding if is_comparable else np.zeros((), self.dtype)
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

    def encoded_padding(self, padding: Values) -> Values:
        if not self.is_itemwise or not {padding.dtype.kind, self.dtype.kind} <= set("iuf"):
            return self.encoded_fill(padding)
        with np.errstate(all="ignore"):
            return self._encode(padding.astype(self.dtype).reshape(1))[0].reshape(())

    def encode(self, values: Values) -> Values:
        values = values.ravel().astype(self.dtype) if self.dtype.hasobject else as_bytes(values).view(self.dtype)
        with np.errstate(all="ignore"):
            encoded, lost = self._encode(values)
            if lost is not None and (lost := lost & ~self._is_padding(values)).any():
                raise ValueError(f"{self.name} cannot store {values[lost.argmax()]} {self._circumstance()}")
        return encoded

    @property
    def may_refuse_values(self) -> bool:
        return not np.can_cast(self.dtype, self.encoded_dtype)

    def _circumstance(self) -> str:
        return f"as {self.encoded_dtype}"

    def _is_padding(self, values: Values) -> Flags:
        """Edge chunks are padded with the fill value, which need not fit."""
        return values != values if self._fill != self._fill else values == self._fill

    @abstractmethod
    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        """The encoded values, and which of them, if any, would read back as something else altogether."""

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

    @property
    def may_refuse_values(self) -> bool:
        """Differences of integers wrap around and back, unless they are narrowed."""
        are_integers = self.dtype.kind in "iu" and self.encoded_dtype.kind in "iu"
        return not are_integers or self.encoded_dtype.itemsize < self.dtype.itemsize

    def check_writable(self, form: Form) -> None:
        if self.dtype.kind in "bM":
            raise UnsupportedError(f"cannot add up differences of {self.dtype}; give an integer type as its dtype")

    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        self.check_writable(Form.array(self.dtype, values.shape))
        encoded = self._codec.encode(values)
        if self.dtype.kind in "fc":
            # A running sum never recovers from NaN or infinity, nor from a difference that wrapped around.
            if self.encoded_dtype.kind not in "fc":
                differences = np.diff(values.real, prepend=values.real.dtype.type(0))
                return encoded, np.logical_or.accumulate(encoded != np.trunc(differences))
            return encoded, self._drowned(values, self._codec.decode(encoded))
        return encoded, _differ(self._codec.decode(encoded), values) if self.may_refuse_values else None

    def _drowned(self, values: Values, sums: Values) -> Flags:
        """Rounding is allowed, but a huge fill value leaves no digit of the values that follow it."""
        is_data = np.isfinite(values) & ~self._is_padding(values)
        return is_data & ~(np.abs(sums - values) <= np.abs(values).max(initial=0, where=is_data) / 2)

    def _circumstance(self) -> str:
        if self.dtype.kind in "fc" and self.encoded_dtype.kind in "fc":
            return "after a value or a difference in its chunk that is huge or not finite; the fill value counts too"
        return super()._circumstance()


class FixedScaleOffset(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", NUMBERS, self.dtype)
        self.encoded_dtype = settings.dtype("astype", NUMBERS, self.dtype)
        self._offset, self._scale = settings.number("offset"), settings.number("scale")
        if not self._scale:
            raise settings.invalid("scale", "a number other than 0")
        self._bind(numcodecs.FixedScaleOffset, source, self._offset, self._scale, self.dtype, self.encoded_dtype)

    @property
    def may_refuse_values(self) -> bool:
        return True

    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        # numcodecs works in the array's type, where small integers wrap around.
        wide = values.astype(np.int64) if values.dtype.kind in "iu" and values.itemsize < 8 else values
        scaled = np.around((wide - self._offset) * self._scale)
        encoded = scaled.astype(self.encoded_dtype, copy=False)
        return encoded, _became_infinite(values, encoded) if encoded.dtype.kind in "fc" else encoded != scaled


class Quantize(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", "f", self.dtype)
        self.encoded_dtype = settings.dtype("astype", "f", self.dtype)
        self._bind(numcodecs.Quantize, source, settings.integer("digits", -300, 300), self.dtype, self.encoded_dtype)

    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        encoded = self._codec.encode(values)
        # What overflows when numcodecs scales it has no digits to lose.
        if (overflowed := _became_infinite(values, encoded)) is not None:
            encoded[overflowed] = values[overflowed]
        return encoded, _became_infinite(values, encoded)


class AsType(Filter):
    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("decode_dtype", NUMBERS + TIMES + "SUOT", self.dtype)
        self.encoded_dtype = settings.dtype("encode_dtype", NUMBERS + TIMES + "SU")
        self._bind(numcodecs.AsType, source, self.encoded_dtype, self.dtype)

    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        encoded = self._codec.encode(values)
        if not self.may_refuse_values:
            return encoded, None
        source, target = self.dtype.kind, self.encoded_dtype.kind
        if target in "SU":  # cut short, if one more character would differ
            return encoded, encoded != values.astype(f"{target}{encoded.itemsize // (4 if target == 'U' else 1) + 1}")
        if source in "iu" + TIMES and target in "iu":  # a change of sign alone is undone
            return encoded, _differ(self._codec.decode(encoded), values)
        if source in "iuf" and target in "iufc":
            return encoded, _became_infinite(values, encoded) if target in "fc" else encoded != np.trunc(values)
        return encoded, None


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

    @property
    def may_refuse_values(self) -> bool:
        return False

    def _encode(self, values: Values) -> tuple[Values, Flags | None]:
        return self._codec.encode(values), None  # the format makes "" of a string that is no label


def _became_infinite(values: Values, encoded: Values) -> Flags | None:
    finite = np.isfinite(encoded)
    return None if finite.all() else np.isfinite(values) & ~finite


def _differ(first: Values, second: Values) -> Flags:
    """For integers and times, whose NaT equals nothing."""
    word = np.dtype(f"u{first.itemsize}")
    return first.view(word) != second.view(word)
