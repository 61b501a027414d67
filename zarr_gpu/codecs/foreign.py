"""Any other codec that numcodecs knows, such as one that the user or a package has registered."""

import re
from typing import Any

import numcodecs
import numpy as np
from numcodecs.compat import ensure_ndarray
from numcodecs.errors import UnknownCodecError

from zarr_gpu.codecs.base import Codec, Form, Size, Source, as_bytes
from zarr_gpu.codecs.registry import LEGACY_PREFIX, find_codec
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_VARIABLE_CHUNK_BYTES, MiB
from zarr_gpu.tables import Bytes, Flags, Values

# Nothing is known of its output. Image formats have large headers, and text takes several bytes for one.
MAX_GROWTH, MAX_OVERHEAD_BYTES = 16, MiB
# None states its precision in a way that we could know. These formats may lose all the detail of a chunk.
_LOSSY_FORMATS = re.compile(r"jpeg|j2k|webp|avif|heif|lerc|sperr|sz3?\b|zfp|quantize|bitround|lossy", re.IGNORECASE)
# Any other may round: by this much of the values' root mean square.
_ROUNDING = 1 / 16


class Foreign(Codec):
    """It is given the chunk as an array, so that an image codec sees its shape. Its memory is not ours to bound."""

    takes_objects = True

    def configure(self, settings: Settings, source: Source) -> None:
        configuration = {key: settings.keep(key, value) for key, value in settings.given.items()}
        configuration["id"] = self.name.removeprefix(LEGACY_PREFIX)
        self._codec = _get_codec(configuration)
        self._is_exact = any(configuration.get(key) is True for key in ("lossless", "reversible"))
        # One of its settings may be a bound on the error.
        self._slack = max((abs(value) for value in configuration.values() if type(value) in (int, float)), default=0)
        if source.format == 3 and not source.serialized:
            later = (find_codec(spec.name) for spec in source.later)
            self.kind = "array" if any(codec and codec.kind == "serializer" for codec in later) else "serializer"

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return MAX_GROWTH * decoded_bytes + MAX_OVERHEAD_BYTES

    def encoded_form(self, form: Form) -> Form:
        if self.kind == "array":
            return form
        return Form.stream(min(self.encoded_bound(form.bound), max(2 * form.bound, MAX_VARIABLE_CHUNK_BYTES)))

    def encode(self, values: Values) -> Values:
        # A copy, because it may work in place.
        return _as_array(self._codec.encode(values.astype(object if values.dtype.hasobject else values.dtype)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return _as_array(self._codec.decode(values.copy()))

    @property
    def is_checked(self) -> bool:
        return self.dtype.kind != "O"

    def check_round_trip(self, values: Values, decoded: Values, is_padding: Flags | None) -> None:
        """A reader takes the decoded bytes for items of the array's type, whatever the codec says they are."""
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


def _as_array(result: Any) -> Values:
    """In the order of its memory, which is how zarr-python flattens it."""
    values = result if isinstance(result, np.ndarray) else ensure_ndarray(result)
    return values.T if values.flags.f_contiguous and not values.flags.c_contiguous else values


def _get_codec(configuration: dict[str, Any]) -> Any:
    refusal = UnsupportedError("is refused, because unpickling stored bytes would run whatever code they hold")
    if _mentions_pickle(configuration):
        raise refusal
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
        raise refusal
    return codec


def _mentions_pickle(value: Any) -> bool:
    """Anywhere: a codec may build others from its configuration, or pass on `allow_pickle`."""
    if isinstance(value, dict):
        return any(_mentions_pickle(item) or (item and _mentions_pickle(key)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(map(_mentions_pickle, value))
    return isinstance(value, str) and "pickle" in value.lower()
