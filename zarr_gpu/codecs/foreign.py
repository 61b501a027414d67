"""Adapters for the codecs that a program or a package has registered with numcodecs or with zarr-python.

They run on the host. We check the size of what they decode, and that what they encode comes back, but we cannot bound
the memory that they take.
"""

import re
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any, ClassVar

import numcodecs
import numpy as np
from numcodecs.compat import ensure_ndarray
from numcodecs.errors import UnknownCodecError

from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes
from zarr_gpu.codecs.registry import LEGACY_PREFIX, find_codec
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_VARIABLE_CHUNK_BYTES, MiB
from zarr_gpu.metadata.dtypes import is_small_type, native
from zarr_gpu.tables import Bytes, Flags, Values
from zarr_gpu.zarr_compat import chunk_spec, codec_kind, registered_codec, run_codec

# Nothing is known of its output. Image formats have large headers, and text takes several bytes for one.
MAX_GROWTH, MAX_OVERHEAD_BYTES = 16, MiB
# None states its precision in a way that we could know. These formats may lose all the detail of a chunk.
_LOSSY_FORMATS = re.compile(r"jpeg|j2k|webp|avif|heif|lerc|sperr|sz3?\b|zfp|quantize|bitround|lossy", re.IGNORECASE)
# Any other may round: by this much of the values' root mean square.
_ROUNDING = 1 / 16
_NO_PICKLE = "is refused, because unpickling stored bytes would run whatever code they hold"


class ForeignCodec(Codec):
    """A codec of which we know neither how much it enlarges a chunk nor how precise it is."""

    takes_objects = True

    def _take_settings(self, settings: Settings) -> dict[str, Any]:
        """Return the whole configuration, which is for the other library to check."""
        configuration = {key: settings.keep(key, value) for key, value in settings.given.items()}
        if _mentions_pickle([self.name, configuration]):
            raise UnsupportedError(_NO_PICKLE)
        self._is_exact = any(configuration.get(key) is True for key in ("lossless", "reversible"))
        # One of its settings may be a bound on the error.
        self._slack = max((abs(value) for value in configuration.values() if type(value) in (int, float)), default=0)
        return configuration

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return MAX_GROWTH * decoded_bytes + MAX_OVERHEAD_BYTES

    def encoded_form(self, form: Form) -> Form:
        if self.kind == "array":
            return form
        return Form.stream(min(self.encoded_bound(form.bound), max(2 * form.bound, MAX_VARIABLE_CHUNK_BYTES)))

    @property
    def is_checked(self) -> bool:
        return self.dtype.kind != "O"

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:
        """Compare as a reader would, who takes the decoded bytes for items of the array's type."""
        if values.dtype.hasobject:
            is_same = values.ravel().tolist() == decoded.ravel().tolist()
        else:
            is_same = np.array_equal(as_bytes(values), as_bytes(decoded))
        is_swapped = decoded.dtype != values.dtype and decoded.dtype == values.dtype.newbyteorder()
        if not is_same and (self._is_exact or is_swapped or not self._is_near(values.ravel(), decoded)):
            hint = "" if values.dtype.isnative else "; it may take only this machine's byte order"
            raise ValueError(f"{self.name} cannot store these values of {values.dtype}: they read back as others{hint}")

    def _is_near(self, values: Values, decoded: Values) -> bool:
        if values.dtype.kind not in "iufc":
            return False
        wide = np.complex128 if values.dtype.kind == "c" else np.float64
        given, got = values.astype(wide), as_bytes(decoded).view(values.dtype).astype(wide)
        is_finite = np.isfinite(given)
        if not np.array_equal(given[~is_finite], got[~is_finite], equal_nan=True):
            return False
        with np.errstate(all="ignore"):
            error, size = (np.sqrt(np.mean(np.abs(each[is_finite]) ** 2)) for each in (got - given, given))
        is_lossy = values.dtype.isnative and _LOSSY_FORMATS.search(self.name)
        slack = self._slack + (16 if is_lossy and values.dtype.kind in "iu" else 0)  # JPEG's steps, in a dark chunk
        return not is_finite.any() or bool(error <= size * (1 if is_lossy else _ROUNDING) + slack)


class NumcodecsCodec(ForeignCodec):
    """A codec of numcodecs' interface. It is given the chunk as an array, so that an image codec sees its shape."""

    def configure(self, settings: Settings, source: Source) -> None:
        self._codec = _numcodecs_codec(self._take_settings(settings) | {"id": self.name.removeprefix(LEGACY_PREFIX)})
        if source.format == 3 and not source.serialized:
            later = (find_codec(spec.name) for spec in source.later)
            self.kind = "array" if any(codec and codec.kind == "serializer" for codec in later) else "serializer"

    def encode(self, values: Values) -> Values:
        # A copy, because it may work in place.
        return _as_array(self._codec.encode(values.astype(object if values.dtype.hasobject else values.dtype)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return _as_array(self._codec.decode(values.copy()))


class ZarrPythonCodec(ForeignCodec):
    """A codec of zarr-python's interface. `adapter_for` makes a subclass for each, which has that codec's `kind`."""

    registered_name: ClassVar[str]
    registered_class: ClassVar[Any]

    def configure(self, settings: Settings, source: Source) -> None:
        document: dict[str, Any] = {"name": self.registered_name, "configuration": self._take_settings(settings)}
        self._fill = source.fill
        try:
            codec = self._create(deepcopy(document))
            self._codec = codec.evolve_from_array_spec(spec := self._spec(source.form))
            self._encoded = self._codec.resolve_metadata(spec) if self.kind == "array" else None
        except ImportError as error:
            raise UnsupportedError(f"needs a package: {error}") from error
        except Exception as error:  # the constructor is other people's code
            raise MetadataError(f"has an invalid configuration: {error}") from error

    def _create(self, document: dict[str, Any]) -> Any:
        """A codec without settings may demand an empty configuration, or none at all."""
        if not document["configuration"]:
            with suppress(Exception):
                return self.registered_class.from_dict({"name": document["name"]})
        return self.registered_class.from_dict(document)

    def _spec(self, form: Form) -> Any:
        """Describe a chunk to the codec. One from bytes to bytes is told of the items too, where they are known."""
        if self.kind == "bytes" and (form.shape is None or form.dtype.kind not in "biufc" or is_small_type(form.dtype)):
            return chunk_spec((form.bound,), BYTE, 0)
        dtype = native(form.dtype)
        return chunk_spec(form.array_shape, dtype, self._fill[()] if self._fill.dtype == dtype else dtype.type(0))

    def encoded_form(self, form: Form) -> Form:
        if self.kind != "array":
            return super().encoded_form(form)
        spec = self._codec.resolve_metadata(self._spec(form))
        return Form.array(spec.dtype.to_native_dtype(), spec.shape)

    def encoded_fill(self, fill: Values) -> Values:
        if self._encoded is None or fill.dtype.hasobject:
            return fill
        with np.errstate(all="ignore"):  # a codec that changes the type may leave the fill value as it was
            return np.array(self._encoded.fill_value).astype(self._encoded.dtype.to_native_dtype())

    def encode(self, values: Values) -> Values:
        # A copy, because it may work in place.
        given = as_bytes(values).copy() if self.kind == "bytes" else values.copy()
        form = Form.array(values.dtype, values.shape)
        encoded = run_codec(self._codec, "encode", given, self._spec(form), is_array=self.kind != "bytes")
        return _as_form(encoded, self.encoded_form(form)) if self.kind == "array" else as_bytes(encoded)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        given = values.copy() if self.kind == "array" else as_bytes(values).copy()
        decoded = run_codec(self._codec, "decode", given, self._spec(form), is_array=self.kind == "array")
        if self.kind != "bytes":
            return _as_form(decoded, form)
        form.check_size(decoded.nbytes)
        return form.conform(as_bytes(decoded))


def adapter_for(name: str) -> type[Codec] | None:
    """Return the class that runs the codec which zarr-python has under `name`, or None if it has none."""
    try:
        registered = registered_codec(name)
    except Exception as error:  # an entry point is other people's code
        raise UnsupportedError(f"its plugin for zarr-python failed to load: {error}") from error
    return registered and _adapter(name, registered)


@cache
def _adapter(name: str, registered: type) -> type[Codec]:
    members = {"registered_name": name, "registered_class": registered, "kind": codec_kind(registered)}
    return type(registered.__name__, (ZarrPythonCodec,), members)


def _as_form(values: Values, form: Form) -> Values:
    """Convert a result to the declared type, as zarr-python does. An image codec returns the type of its stream."""
    if values.size != form.count:
        raise CorruptChunkError(f"holds {values.size} items, expected {form.count}")
    return values.astype(form.dtype, order="C", copy=False).reshape(form.array_shape)


def _as_array(result: Any) -> Values:
    """Return a result of numcodecs in the order of its memory, which is how zarr-python flattens it."""
    values = result if isinstance(result, np.ndarray) else ensure_ndarray(result)
    return values.T if values.flags.f_contiguous and not values.flags.c_contiguous else values


def _numcodecs_codec(configuration: dict[str, Any]) -> Any:
    try:
        codec = numcodecs.get_codec(configuration)
    except UnknownCodecError:
        if configuration["id"].startswith("imagecodecs_"):
            remedy = "install imagecodecs and call imagecodecs.numcodecs.register_codecs()"
        else:
            remedy = "install the package that has it, or call numcodecs.register_codec"
        raise UnsupportedError(f"is unknown; {remedy}") from None
    except ImportError as error:
        raise UnsupportedError(f"needs a package: {error}") from error
    except Exception as error:  # the constructor is other people's code
        raise MetadataError(f"has an invalid configuration: {error}") from error
    if any(vars(base).get("codec_id") == "pickle" for base in type(codec).__mro__):
        raise UnsupportedError(_NO_PICKLE)
    return codec


def _mentions_pickle(value: Any) -> bool:
    """Look everywhere, since a codec may build others from its configuration, or pass on `allow_pickle`."""
    if isinstance(value, dict):
        return any(_mentions_pickle(item) or (item and _mentions_pickle(key)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(map(_mentions_pickle, value))
    return isinstance(value, str) and "pickle" in value.lower()
