"""Codecs that move or regroup axes, and change no value."""

import math
from itertools import pairwise
from typing import Any

from zarr_gpu.codecs.base import Codec, Form, Source
from zarr_gpu.codecs.batch import Size
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_RANK
from zarr_gpu.tables import Bytes, Shape, Values


def permute(items: Shape, order: Shape) -> Shape:
    return tuple(items[axis] for axis in order)


def unpermute(items: Shape, order: Shape) -> Shape:
    return tuple(items[order.index(axis)] for axis in range(len(order)))


class Rearrangement(Codec):
    kind = "array"
    takes_objects = True
    is_itemwise = True
    decodes_to_itself = True

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return decoded_bytes

    def encode(self, values: Values) -> Values:
        return values  # the chain reshapes

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return values


class Transpose(Rearrangement):
    is_itemwise = False
    decodes_to_itself = False

    def configure(self, settings: Settings, source: Source) -> None:
        axes = tuple(range(len(source.form.array_shape)))
        draft = settings.get("order")  # a draft of the specification allowed "C" and "F"
        self.order = axes if draft == "C" else axes[::-1] if draft == "F" else settings.integers("order", len(axes))
        if tuple(sorted(self.order)) != axes:
            raise settings.invalid("order", f"a permutation of {list(axes)}")

    def encoded_form(self, form: Form) -> Form:
        return Form.array(form.dtype, permute(form.array_shape, self.order))

    def encode(self, values: Values) -> Values:
        return values.transpose(self.order).copy()

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        return values.transpose(unpermute(tuple(range(values.ndim)), self.order)).copy()


class Squeeze(Rearrangement):
    def encoded_form(self, form: Form) -> Form:
        return Form.array(form.dtype, tuple(length for length in form.array_shape if length != 1) or (1,))


class Reshape(Rearrangement):
    """Gives a chunk another shape, and leaves its items in their order.

    Each entry of `shape` is a length, -1 for what is left, or a list of the input axes that it merges.
    """

    def configure(self, settings: Settings, source: Source) -> None:
        self._entries = settings.get("shape")
        rank = len(source.form.array_shape)
        if not isinstance(self._entries, list | tuple) or len(self._entries) > MAX_RANK:
            raise settings.invalid("shape", f"a list of at most {MAX_RANK} entries")
        if not all(_is_entry(entry, rank) for entry in self._entries) or self._entries.count(-1) > 1:
            raise settings.invalid("shape", "lengths, lists of input axes and at most one -1")
        merged = [axis for entry in self._entries if not isinstance(entry, int) for axis in entry]
        if any(first >= second for first, second in pairwise(merged)):
            raise settings.invalid("shape", "input axes in rising order")

    def encoded_form(self, form: Form) -> Form:
        given = form.array_shape
        lengths = [entry if isinstance(entry, int) else math.prod(permute(given, entry)) for entry in self._entries]
        shape = tuple(form.count // -math.prod(lengths) if length == -1 else length for length in lengths)
        aligned = all(
            math.prod(shape[:axis]) == math.prod(given[: entry[0]])
            and math.prod(shape[axis + 1 :]) == math.prod(given[entry[-1] + 1 :])
            for axis, entry in enumerate(self._entries)
            if not isinstance(entry, int) and entry
        )
        if math.prod(shape) != form.count or not aligned:
            raise MetadataError(f"shape {self._entries} does not fit a chunk of {given}")
        return Form.array(form.dtype, shape)


def _is_entry(entry: Any, rank: int) -> bool:
    if isinstance(entry, list | tuple):
        return all(type(axis) is int and 0 <= axis < rank for axis in entry)
    return type(entry) is int and (entry > 0 or entry == -1)
