"""Notices that an array has grown since it was opened.

A write that covers an edge chunk replaces it unread. If another writer has meanwhile appended to the array, that
chunk holds their data too. They hold the array's lease until they have stored the new shape, so a look at the lease
and then at the shape, while the chunk is locked, settles it.
"""

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.json_text import load_document
from zarr_gpu.stores.lease import parse_lease
from zarr_gpu.tables import Flags, Shape


class ArrayGrewError(Exception):
    """The write must be planned again for the larger shape. Never reaches the user."""


class ShapeWatch:
    def __init__(self, stored: StoredArray) -> None:
        self._stored = stored
        self._key = stored.document_key
        self._lease = stored.store.uncached.lease_key(stored.prefix)
        self._seen: tuple[bytes | None, Shape] = (None, stored.metadata.shape)

    def bounds(self) -> Shape:
        """On each axis, the larger of the handle's length and the one that is stored now or is about to be."""
        store, key = self._lease
        if self._stored.has_document and (note := parse_lease(*store.read([key], MAX_METADATA_BYTES))[1]):
            return tuple(map(max, self._stored_bounds(), self._within_reach(note.get("shape"))))
        return self._stored_bounds()

    def _within_reach(self, shape: object) -> Shape:
        own = self._stored.metadata.shape
        if not isinstance(shape, list) or [type(length) for length in shape] != [int] * len(own):
            return own
        return tuple(min(max(pair), np.iinfo(np.int64).max) for pair in zip(own, shape, strict=True))

    def _stored_bounds(self) -> Shape:
        (text,) = self._stored.store.uncached.read([self._key], MAX_METADATA_BYTES)
        seen_text, bounds = self._seen
        if text is not None and text != seen_text:
            bounds = self._within_reach(load_document(text, f"{self._stored.store.name}/{self._key}").get("shape"))
            self._seen = (text, bounds)
        return bounds

    def check(self, assumed: Shape, axes: Flags) -> None:
        if (np.greater(self.bounds(), assumed) & axes).any():
            raise ArrayGrewError
