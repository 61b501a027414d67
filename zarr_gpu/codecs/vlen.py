"""Codecs for strings, bytes and arrays of variable length."""

from itertools import pairwise
from typing import Any

import numcodecs
import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Source, as_bytes, join, wrap
from zarr_gpu.codecs.chain import bind_chain
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.limits import MAX_VARIABLE_CHUNK_BYTES
from zarr_gpu.metadata.fields import naming
from zarr_gpu.tables import Bytes, Values

LENGTH_BYTES = 4
INDEX_LENGTH_BYTES = 8


class Variable(Codec):
    kind = "serializer"
    takes_objects = True

    def encoded_form(self, form: Form) -> Form:
        # Some writers put these codecs on fixed-length strings.
        if form.shape is None or form.dtype.kind not in "OTSU":
            raise MetadataError(f"takes strings or other items of variable length, not {form.dtype}")
        return Form.stream(MAX_VARIABLE_CHUNK_BYTES)

    def _as_form(self, items: Values, form: Form) -> Values:
        if not form.dtype.hasobject and max(map(len, items)) > form.dtype.itemsize // (1, 4)[form.dtype.kind == "U"]:
            raise CorruptChunkError(f"holds an item that is too long for {form.dtype}")
        return items.astype(form.dtype, copy=False)


class Interleaved(Variable):
    """vlen-utf8, vlen-bytes and vlen-array: the count, then each item after its length."""

    def configure(self, settings: Settings, source: Source) -> None:
        self._is_text = self.dtype.kind in "TU"  # zarrs puts any of these codecs on either type
        self._item_bytes = 1
        self._codec: Any = numcodecs.VLenUTF8() if self._is_text else numcodecs.VLenBytes()
        if self.name == "vlen-array" and "dtype" in settings.given:
            item_dtype = settings.dtype("dtype", "biufcmMSU")
            if self.dtype.kind != "O":
                raise MetadataError(f"gives arrays, not {self.dtype}")
            try:
                self._codec, self._item_bytes = numcodecs.VLenArray(item_dtype), item_dtype.itemsize
            except ValueError as error:
                raise MetadataError(f"dtype is {item_dtype}: {error}") from None

    def encode(self, values: Values) -> Values:
        items = values.astype(object).ravel()
        if isinstance(self._codec, numcodecs.VLenBytes) and set(map(type, items)) != {bytes}:
            if any(item is None for item in items):  # numcodecs would store it as empty
                raise ValueError(f"{self.name} cannot store None: Zarr has no missing byte string")
            items[:] = [bytes(item) if isinstance(item, bytes | bytearray | memoryview) else item for item in items]
        return wrap(self._codec.encode(items))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        count = int.from_bytes(data[:LENGTH_BYTES].data, "little")
        if count != form.count:
            raise CorruptChunkError(f"holds {count} items, expected {form.count}")
        payload_bytes = len(data) - LENGTH_BYTES * (count + 1)
        if payload_bytes < 0:
            raise CorruptChunkError(f"has {len(data)} bytes, too few for {count} items")
        items = self._codec.decode(data.copy())  # items may be views, and `data` is the caller's
        used = len("".join(items).encode()) if self._is_text else sum(map(len, items)) * self._item_bytes
        if used != payload_bytes:
            raise CorruptChunkError(f"has {payload_bytes - used} bytes after its last item")
        return self._as_form(items, form)


class Indexed(Variable):
    """zarrs' vlen: all the items' bytes, and their offsets apart, each with codecs of its own."""

    def configure(self, settings: Settings, source: Source) -> None:
        self._offset_dtype = np.dtype(settings.choice("index_data_type", ("uint32", "uint64")))
        self._at_start = settings.choice("index_location", ("start", "end"), "start") == "start"
        self._is_text = self.dtype.kind in "TU"
        index_form = Form.array(self._offset_dtype, (source.form.count + 1,))
        with naming("index_codecs"):
            self._index = bind_chain(
                settings.codecs("index_codecs"), Source(index_form, np.zeros((), index_form.dtype), 3)
            )
        with naming("data_codecs"):
            self._data = bind_chain(
                settings.codecs("data_codecs"), Source(Form.array(BYTE, (1,)), np.zeros((), BYTE), 3)
            )

    def encode(self, values: Values) -> Values:
        items = [item.encode() if self._is_text else item for item in values.ravel().tolist()]
        payload = wrap(b"".join(items))
        if len(payload) > MAX_VARIABLE_CHUNK_BYTES:
            raise ValueError(f"a chunk of {len(payload)} bytes is past the limit of {MAX_VARIABLE_CHUNK_BYTES}")
        index = self._index.encode(np.cumsum([0, *map(len, items)]).astype(self._offset_dtype))
        data = self._data.encode(payload) if len(payload) else payload
        length = len(index).to_bytes(INDEX_LENGTH_BYTES, "little")
        return join(length, index, data) if self._at_start else join(data, index, length)

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        index, data = self._split(as_bytes(values))
        offsets = self._index.decode(index, (form.count + 1,))
        total = int(offsets[-1])
        if total > MAX_VARIABLE_CHUNK_BYTES:
            raise CorruptChunkError(f"holds {total} bytes, past the limit of {MAX_VARIABLE_CHUNK_BYTES}")
        if (offsets[1:] < offsets[:-1]).any():
            raise CorruptChunkError("has offsets that fall")
        payload = self._data.decode(data, (total,)).tobytes() if total else b""
        items = (payload[start:stop] for start, stop in pairwise(offsets.tolist()))
        return self._as_form(
            np.fromiter(map(bytes.decode, items) if self._is_text else items, object, form.count), form
        )

    def _split(self, chunk: Bytes) -> tuple[Bytes, Bytes]:
        """The encoded index and data."""
        field = INDEX_LENGTH_BYTES
        length, rest = (chunk[:field], chunk[field:]) if self._at_start else (chunk[-field:], chunk[:-field])
        size = int.from_bytes(length.data, "little")
        if not 0 < size <= len(rest):
            raise CorruptChunkError(f"declares an index of {size} bytes in a chunk of {len(chunk)}")
        return (rest[:size], rest[size:]) if self._at_start else (rest[-size:], rest[:-size])
