"""Chunks on the host: filled or decoded, and encoded. A stack is chunks of one shape along a further first axis."""

import math
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.engine.placement import describe_chunk
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.encoded import NOT_STORED, Encoded, OldChunks
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Flags, Shape, Table, Values

# Ordinary chunks differ from the fill within their first items; the rest is compared in steps that stay in the cache.
_GLANCE_ITEMS, _COMPARE_BYTES = 64, 256 * KiB


def has_null_fill(stored: StoredArray) -> bool:
    """Other readers then leave the content of a missing chunk undefined."""
    return stored.metadata.document.get("fill_value") is None


def keeps_empty_chunks(stored: StoredArray) -> bool:
    return stored.options.write_empty_chunks or has_null_fill(stored)


class ChunkEditor:
    """Each thread has one stack at a time, whose memory is used again for its next."""

    def __init__(self, stored: StoredArray, encoder: Chain | None = None, checks: bool = True) -> None:
        """`encoder` stands in for the array's codecs in `encode`. Without `checks`, the chunks have been tried."""
        self._stored, self._chain, self._fill = stored, stored.layout.chain, stored.metadata.fill
        self._encoder, self._checks = encoder or self._chain, checks
        self._keeps_empty = keeps_empty_chunks(stored)
        self._glance = np.frombuffer(b"" if self._fill.dtype.hasobject else self._fill.tobytes() * _GLANCE_ITEMS, "u1")
        self._local = threading.local()

    def blank(self, count: int, shape: Shape) -> Values:
        """A stack whose items are undefined."""
        stack: Values | None = getattr(self._local, "stack", None)
        if stack is None or stack.shape[1:] != shape or len(stack) < count:
            flat = np.empty((count, math.prod(shape)), self._fill.dtype)
            stack = self._local.stack = self._chain.stacked(flat, shape)
        return stack[:count]

    def opened(self, old: OldChunks, shape: Shape, coordinates: Table) -> Values:
        stack, present = self.blank(len(old.sizes), shape), np.flatnonzero(old.sizes != NOT_STORED)
        if len(present) < len(stack):
            stack[...] = self._fill
        if len(present) > 1:
            with suppress(CorruptChunkError):  # it comes again below, where its chunk is known
                return self._decode_together(old, present, stack)
        for at in present.tolist():
            data, chunk = old.buffer[old.offsets[at] :][: old.sizes[at]], stack[at : at + 1]
            try:
                chunk[...] = self._chain.decode(data, shape, None if stack.dtype.hasobject else _memory_of(chunk)[0])
            except CorruptChunkError as error:
                raise CorruptChunkError(f"{describe_chunk(self._stored, coordinates[at])}: {error}") from error
        return stack

    def _decode_together(self, old: OldChunks, present: Table, stack: Values) -> Values:
        is_whole = len(present) == len(stack)
        scratch = _memory_of(stack) if is_whole else np.empty((len(present), stack[0].nbytes), np.uint8)
        chunks = self._chain.decode_many(old.buffer, old.offsets[present], old.sizes[present], stack.shape[1:], scratch)
        stack[... if is_whole else present] = chunks
        return stack

    def encode(self, stack: Values, inside: Table | None) -> Encoded:
        """Leaves out the chunks that need not be stored. `inside` has each one's extent within the array, if known."""
        if self._keeps_empty or not (empty := self.is_fill(stack)).any():
            return self._encode_all(stack, inside)
        kept = np.flatnonzero(~empty)
        extents = None if inside is None else inside[kept]
        return (self._encode_all(stack[kept], extents) if len(kept) else Encoded.of([])).spread(~empty)

    def _encode_all(self, stack: Values, inside: Table | None) -> Encoded:
        if len(stack) == 1:
            encoded = Encoded.of([self._encoder.encode(stack[0, ...], inside, self._checks)])
        else:
            encoded = Encoded(*self._encoder.encode_many(stack, inside, self._checks))
        if np.may_share_memory(encoded.data, stack):
            self._local.stack = None  # uncompressed: the caller keeps the memory
        return encoded

    def is_fill(self, stack: Values) -> Flags:
        """By bit pattern, which tells -0.0 from 0.0 and one NaN from another."""
        if stack.dtype.hasobject:
            return np.array([_all_items_are(stack[at, ...], self._fill[()]) for at in range(len(stack))])
        memory, size = _memory_of(stack), stack.itemsize
        glance = self._glance[: memory.shape[1]]
        alike = (memory[:, : len(glance)] == glance).all(axis=1)
        for at in range(len(glance), memory.shape[1], _COMPARE_BYTES):
            if not alike.any():
                break
            later = memory[:, at : at + _COMPARE_BYTES]  # each item must equal the one before
            alike &= (later == memory[:, at - size : at - size + later.shape[1]]).all(axis=1)
        return alike


def _memory_of(stack: Values) -> Bytes:
    """A row for each chunk."""
    return stack.ravel("K").view(np.uint8).reshape(len(stack), -1)


def _all_items_are(chunk: Values, fill: Any) -> bool:
    return isinstance(fill, str | bytes) and all(type(item) is type(fill) and item == fill for item in chunk.flat)
