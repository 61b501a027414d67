"""numcodecs' filters of known output size: delta, fixedscaleoffset, quantize, astype and categorize.

numcodecs does their arithmetic on the host, and a write of values that would not read back raises `ValueError`. All but
categorize also decode on the device, in the type that NumPy would work in.
"""

from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs.base import ElementCodec, Form, Source, as_bytes, distance, first_lost
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.device_decoding import (
    FIXED_SCALE_OFFSET,
    PART_BYTES,
    PART_THREADS,
    ElementDecoder,
    FilterArgument,
    StageDecoder,
    Step,
    launch_parts,
    step_program,
)
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, Workspace
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.tables import Bytes, Flags, Table, Values

NUMBERS = "biufc"
TIMES = "mM"
# Of a value, or of the lower quartile of the sizes in its chunk. Sums of a million float32 stay ten times within it.
_DELTA_PRECISION = 0.01
# A leap year, against the first year of the epoch.
_LONGEST_UNIT = 366 / 365
# On the device, each part of a running sum adds up the sums of all parts before it.
MAX_SUM_PARTS = 1024

_SUMS = step_program("numbers.cu", "elements.cu", "delta.cu")
_SUM_PARTS = _SUMS.kernel("sum_parts", FilterArgument)
_INTEGER_DELTA = _SUMS.kernel("decode_integer_delta", FilterArgument)
_FLOAT_DELTA = _SUMS.kernel("decode_float_delta", FilterArgument)


class Filter(ElementCodec):
    """A filter that numcodecs computes. It reads its input's bytes as `dtype`, whatever the array's type is."""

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
        """The fill value is only cast, as in zarr-python."""
        if fill.dtype.kind not in "biuf" or self.encoded_dtype.kind not in NUMBERS:
            return np.zeros((), self.encoded_dtype)
        with np.errstate(all="ignore"):
            return fill.astype(self.encoded_dtype)

    def encoded_padding(self, padding: Values) -> Values:
        if not self.is_itemwise or not {padding.dtype.kind, self.dtype.kind} <= set("iuf"):
            return self.encoded_fill(padding)
        with np.errstate(all="ignore"):
            return self._encode(padding.astype(self.dtype).reshape(1)).reshape(())

    def _items(self, values: Values) -> Values:
        return values.ravel().astype(self.dtype) if self.dtype.hasobject else as_bytes(values).view(self.dtype)

    def encode(self, values: Values) -> Values:
        try:
            with np.errstate(all="ignore"):
                return self._encode(self._items(values))
        except OverflowError as error:  # recent versions of NumPy check conversions between units of time
            raise ValueError(f"{self.name} cannot store these values: {error}") from error

    def _encode(self, values: Values) -> Values:
        return self._codec.encode(values)

    @property
    def is_checked(self) -> bool:
        return True

    @property
    def may_refuse_values(self) -> bool:
        return self.is_checked

    def surely_keeps(self, values: Values) -> bool:
        """Scaling, rounding and casting keep the order of real numbers, so only the extremes can be out of range."""
        source, target = self.dtype.kind, self.encoded_dtype.kind
        is_narrow = source in "iu" and target in "iu" and self.dtype.itemsize < 8  # which a float64 holds exactly
        if not (self.is_itemwise and ((source == "f" and target in "iuf") or is_narrow)):
            return False
        values = self._items(values)
        ends = np.array([values.min(), values.max()], self.dtype)
        with np.errstate(all="ignore"):
            decoded = self._items(self._codec.decode(self._encode(ends)))
            return (
                bool(np.isfinite(ends).all())
                and first_lost(ends, decoded, self._tolerance(ends, ends != ends), None) is None
            )

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:
        """Edge chunks are padded with the fill value, which need not fit there."""
        values, decoded = self._items(values), self._items(decoded)
        is_fill = values != values if self._fill != self._fill else values == self._fill
        if is_padding is None or len(is_padding) != len(values):
            is_padding = is_fill
        with np.errstate(all="ignore"):
            at = first_lost(values, decoded, self._tolerance(values, is_fill), is_padding)
        if at is not None:
            hint = "; that is the fill value, which unwritten items of a chunk hold too" if is_fill[at] else ""
            given, got = (repr(str(each[at])) if each.dtype.kind in "OSTU" else each[at] for each in (values, decoded))
            raise ValueError(f"{self.name} cannot store {given} {self._circumstance()}: it reads back as {got}{hint}")

    def _tolerance(self, values: Values, is_fill: Flags) -> Any:
        """By how much each value may change."""
        return 0

    def _circumstance(self) -> str:
        return f"as {self.encoded_dtype}"

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        with np.errstate(all="ignore"):
            return self._codec.decode(as_bytes(values).view(self.encoded_dtype))


class Delta(Filter):
    is_itemwise = False

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", NUMBERS + TIMES, self.dtype)
        self.encoded_dtype = settings.dtype("astype", NUMBERS + TIMES, self.dtype)
        self._bind(numcodecs.Delta, source, self.dtype, self.encoded_dtype)

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        if form.size is None:
            return None
        with np.errstate(all="ignore"):
            np.cumsum(batch.rows().view(self.encoded_dtype), axis=1, out=out.view(self.dtype))
        return ChunkBatch.split(out, len(out))

    @property
    def is_checked(self) -> bool:
        """Differences of integers wrap around and back, unless they are narrowed."""
        are_integers = self.dtype.kind in "iu" and self.encoded_dtype.kind in "iu"
        return not are_integers or self.encoded_dtype.itemsize < self.dtype.itemsize

    def check_writable(self, form: Form) -> None:
        if self.dtype.kind in "bM":
            raise UnsupportedError(f"cannot add up differences of {self.dtype}; give an integer type as its dtype")

    def _encode(self, values: Values) -> Values:
        self.check_writable(Form.array(self.dtype, values.shape))
        return self._codec.encode(values)

    def _tolerance(self, values: Values, is_fill: Flags) -> Any:
        """A running sum rounds, which shows most near zero. A huge value leaves no digit of those that follow it."""
        if self.dtype.kind not in "fc":
            return 0
        sizes = np.abs(values)
        others = sizes[(sizes > 0) & ~is_fill & np.isfinite(sizes)]
        small = np.partition(others, quarter := (len(others) - 1) // 4)[quarter] if len(others) else 0
        return _DELTA_PRECISION * np.maximum(sizes, small)

    def _circumstance(self) -> str:
        if self.dtype.kind in "fc" and self.encoded_dtype.kind in "fc":
            return "after a value or a difference in its chunk that is huge or not finite; the fill value counts too"
        return super()._circumstance()

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        source, target = self.encoded_dtype, self.dtype
        if not ElementDecoder.takes(source, target) or "b" in (source.kind, target.kind):
            return None
        working = np.result_type(source, target)  # a float also for uint64 with a signed type
        if working.kind == "f":
            return FloatDeltaDecoder(_FLOAT_DELTA, source, working, target)
        return IntegerDeltaDecoder(_INTEGER_DELTA, source, working, target)


class IntegerDeltaDecoder(ElementDecoder):
    def scratch_bytes(self, capacities: Table) -> Table:
        # A row has at most eight times the parts of an average one.
        return super().scratch_bytes(capacities) + ALLOCATION_BYTES + 8 * (8 * capacities // PART_BYTES + 2)

    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        step.parts = min(step.parts, MAX_SUM_PARTS)
        part_sums = work.allocate(8 * step.rows.count * step.parts)
        for kernel in (_SUM_PARTS, self.kernel):
            launch_parts(work, kernel, step, part_sums=part_sums, **fields)


class FloatDeltaDecoder(ElementDecoder):
    def _launch(self, work: Workspace, step: Step, fields: dict[str, Any]) -> None:
        work.launch(self.kernel, step.rows.count, PART_THREADS, step=step, **fields)


class FixedScaleOffset(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", NUMBERS, self.dtype)
        self.encoded_dtype = settings.dtype("astype", NUMBERS, self.dtype)
        self._offset, self._scale = settings.number("offset"), settings.number("scale")
        if not self._scale:
            raise settings.invalid("scale", "a number other than 0")
        self._bind(numcodecs.FixedScaleOffset, source, self._offset, self._scale, self.dtype, self.encoded_dtype)

    def _encode(self, values: Values) -> Values:
        # numcodecs works in the array's type, where small integers wrap around.
        wide = values.astype(np.int64) if values.dtype.kind in "iu" and values.itemsize < 8 else values
        return np.around((wide - self._offset) * self._scale).astype(self.encoded_dtype, copy=False)

    def _tolerance(self, values: Values, is_fill: Flags) -> Any:
        step = 1 / abs(self._scale)
        if self.dtype.kind not in "fc":  # decoding cuts a fraction off
            return step / 2 + (step > 1 or bool(self._scale % 1 or self._offset % 1))
        return step / 2 + _rounding(np.abs(values) + (abs(self._offset) + step), self.dtype, self.encoded_dtype)

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        if not ElementDecoder.takes(self.encoded_dtype, self.dtype):
            return None
        working = (np.empty(0, self.encoded_dtype) / 1.0).dtype
        return ElementDecoder(FIXED_SCALE_OFFSET, self.encoded_dtype, working, self.dtype, self._scale, self._offset)


class Quantize(Filter):
    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("dtype", "f", self.dtype)
        self.encoded_dtype = settings.dtype("astype", "f", self.dtype)
        self._digits = settings.integer("digits", -300, 300)
        self._bind(numcodecs.Quantize, source, self._digits, self.dtype, self.encoded_dtype)

    @property
    def is_checked(self) -> bool:
        """It only rounds to a power of two, unless it also narrows the type or its scale does not fit that."""
        return (
            self.encoded_dtype.itemsize < self.dtype.itemsize or abs(self._digits) >= np.finfo(self.dtype).maxexp // 4
        )

    def _encode(self, values: Values) -> Values:
        encoded = self._codec.encode(values)
        is_finite = np.isfinite(encoded)
        if not is_finite.all():  # what overflows when numcodecs scales it has no digits to lose
            encoded[~is_finite] = values[~is_finite]
        return encoded

    def _tolerance(self, values: Values, is_fill: Flags) -> Any:
        return np.float64(10.0**-self._digits) + _rounding(np.abs(values), self.encoded_dtype)

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        return ElementDecoder.cast(self.encoded_dtype, self.dtype)


class AsType(Filter):
    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        self.dtype = settings.dtype("decode_dtype", NUMBERS + TIMES + "SUOT", self.dtype)
        self.encoded_dtype = settings.dtype("encode_dtype", NUMBERS + TIMES + "SU")
        self._bind(numcodecs.AsType, source, self.encoded_dtype, self.dtype)

    @property
    def is_checked(self) -> bool:
        """NumPy takes some casts for safe that are not, such as from a number to text, or to a finer unit of time."""
        kinds = {self.dtype.kind, self.encoded_dtype.kind}
        return not (kinds <= set(NUMBERS) and np.can_cast(self.dtype, self.encoded_dtype))

    def _tolerance(self, values: Values, is_fill: Flags) -> Any:
        """The last place of the stored type."""
        source, target = self.dtype.kind, self.encoded_dtype.kind
        if source in "iufc" and target in "fc":
            return _rounding(np.abs(values.astype(np.float64) if source in "iu" else values), self.encoded_dtype)
        if source in TIMES and target in TIMES:
            zero, one = np.arange(2).astype(self.encoded_dtype).astype(self.dtype)[:, None]
            return max(int(distance(zero, one)[0] * _LONGEST_UNIT) - 1, 0)
        return 1 if source == "f" and target in "iu" else 0

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        return ElementDecoder.cast(self.encoded_dtype, self.dtype)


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


def _rounding(sizes: Values, *dtypes: np.dtype[Any]) -> Values:
    """What a few steps in the coarsest of these types may do to numbers of such sizes."""
    coarsest = max((np.finfo(dtype) for dtype in dtypes if dtype.kind in "fc"), key=lambda info: info.eps)
    return sizes * (2 * float(coarsest.eps)) + float(coarsest.smallest_subnormal)
