"""The codecs of numcodecs that store a chunk as text or as a document: json2, msgpack2 and base64."""

import json
import math
from abc import abstractmethod
from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs.base import Codec, Form, Size, Source, as_bytes, require, wrap
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.limits import MAX_RANK, MAX_VARIABLE_CHUNK_BYTES, KiB
from zarr_gpu.tables import Bytes, Values

# A one-byte number with its brackets, indents and a wide text encoding.
MAX_TEXT_PER_BYTE = 256


class Document(Codec):
    """A chunk that is stored as nested lists of its items, followed by its type and its shape.

    numcodecs would allocate whatever type and shape a chunk declares, so only its encoder is used.
    """

    kind = "serializer"
    takes_objects = True
    _encoder: Any

    @abstractmethod
    def _parse(self, data: bytes) -> Any: ...

    def encoded_form(self, form: Form) -> Form:
        bound = MAX_TEXT_PER_BYTE * form.count * form.dtype.itemsize + KiB
        return Form.stream(form.bound if form.size is None else min(bound, MAX_VARIABLE_CHUNK_BYTES))

    def encode(self, values: Values) -> Values:
        return wrap(self._encoder.encode(np.atleast_1d(values.astype(object) if values.dtype.hasobject else values)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        *items, _, shape = self._parse(as_bytes(values).tobytes())
        if len(shape) > MAX_RANK or any(type(length) is not int for length in shape) or math.prod(shape) != form.count:
            raise CorruptChunkError(f"has shape {shape!r:.80}, expected {form.count} items")
        items = [items]
        for length in shape or [1]:
            if any(type(row) is not list or len(row) != length for row in items):
                raise CorruptChunkError(f"has items that do not match its shape {shape}")
            items = [item for row in items for item in row]
        with np.errstate(all="ignore"):
            return np.fromiter(items, object if form.dtype.hasobject else form.dtype, len(items))


class Json(Document):
    def configure(self, settings: Settings, source: Source) -> None:
        keys = ("skipkeys", "ensure_ascii", "check_circular", "allow_nan", "sort_keys", "indent", "separators")
        options = {key: value for key in keys if (value := settings.get(key, None)) is not None}
        self._encoding, self._strict = settings.get("encoding", "utf-8"), settings.choice("strict", (True, False), True)
        try:
            "".encode(self._encoding)
            self._encoder = numcodecs.JSON(self._encoding, **options)
        except (LookupError, TypeError, ValueError) as error:
            raise MetadataError(str(error)) from error

    def _parse(self, data: bytes) -> Any:
        return json.loads(data.decode(self._encoding), strict=self._strict)


class MsgPack(Document):
    def configure(self, settings: Settings, source: Source) -> None:
        self._msgpack = require("msgpack")
        defaults = {"use_single_float": False, "use_bin_type": True, "raw": False}
        options = {key: settings.choice(key, (True, False), default) for key, default in defaults.items()}
        self._encoder = numcodecs.MsgPack(**options)

    def _parse(self, data: bytes) -> Any:
        return self._msgpack.unpackb(data, raw=self._encoder.raw)


class Base64(Codec):
    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return (decoded_bytes + 2) // 3 * 4

    def encode(self, values: Values) -> Values:
        return wrap(numcodecs.Base64().encode(as_bytes(values)))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return wrap(numcodecs.Base64().decode(as_bytes(values)))
