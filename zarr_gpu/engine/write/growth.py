"""Notices that an array has grown since it was opened.

A write that covers an edge chunk replaces it unread. If another writer has meanwhile appended to the array, that
chunk holds their data too. They store the new shape before their data, so a look at the shape while the chunk is
locked settles it.
"""

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.json_text import load_document
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.tables import Flags, Shape


class ArrayGrewError(Exception):
    """The write must be planned again for the larger shape. Never reaches the user."""


class ShapeWatch:
    def __init__(self, stored: StoredArray) -> None:
        self._stored = stored
        self._key = stored.prefix + file_of(stored.metadata.format, "array")
        self._seen: tuple[bytes | None, Shape] = (None, stored.metadata.shape)

    def bounds(self) -> Shape:
        """On each axis, the larger of the handle's length and the one that is stored now."""
        (text,) = self._stored.store.uncached.read([self._key], MAX_METADATA_BYTES)
        seen_text, bounds = self._seen
        if text is not None and text != seen_text:
            bounds = self._bounds_by(text)
            self._seen = (text, bounds)
        return bounds

    def check(self, assumed: Shape, axes: Flags) -> None:
        if (np.greater(self.bounds(), assumed) & axes).any():
            raise ArrayGrewError

    def _bounds_by(self, text: bytes) -> Shape:
        own = self._stored.metadata.shape
        shape = load_document(text, f"{self._stored.store.name}/{self._key}").get("shape")
        if not isinstance(shape, list) or [type(length) for length in shape] != [int] * len(own):
            raise MetadataError(f"{self._stored.name} was replaced by another node since it was opened")
        return tuple(min(max(pair), np.iinfo(np.int64).max) for pair in zip(own, shape, strict=True))
