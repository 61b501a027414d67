"""Chunks on the host: filled or decoded, painted with new values, and encoded."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zarr_gpu.engine.placement import describe_chunk
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Shape, Table, Values, offsets_of

NOT_STORED = -1  # as a size
# Ordinary chunks differ from the fill within their first items; the rest is compared in steps that stay in the cache.
_GLANCE_ITEMS, _COMPARE_BYTES = 64, 256 * KiB


@dataclass(frozen=True, eq=False)
class Encoded:
    """Consecutive rows of a job. The stored bytes of its covered chunks lie back to back in `parts`."""

    parts: list[Bytes]
    sizes: Table  # per row; NOT_STORED for a chunk that is all fill, or not covered

    @cached_property
    def offsets(self) -> Table:
        """Where each row's bytes start, and where the last one's end."""
        return offsets_of(np.append(np.maximum(self.sizes, 0), 0))

    def copy_of_bytes(self) -> Bytes:
        return np.concatenate([np.empty(0, np.uint8), *self.parts])

    def rows(self, begin: int, end: int) -> "Encoded":
        """A view of some rows, if there is at most one part."""
        low, high = self.offsets[[begin, end]].tolist()
        return Encoded([part[low:high] for part in self.parts if low < high], self.sizes[begin:end])


def keeps_empty_chunks(stored: StoredArray) -> bool:
    """Under a null fill value, other readers leave the content of a missing chunk undefined."""
    return stored.options.write_empty_chunks or stored.metadata.document.get("fill_value") is None


def arranged(flat: Values, shape: Shape, memory_axes: Shape) -> Values:
    """`flat` as a chunk in array axes, of which `memory_axes` go from slowest to fastest."""
    inverse = sorted(range(len(shape)), key=memory_axes.__getitem__)
    return flat.reshape([shape[axis] for axis in memory_axes]).transpose(inverse)


class ChunkEditor:
    """Each thread has one chunk at a time, whose memory is used again for its next."""

    def __init__(self, stored: StoredArray) -> None:
        self._stored, self._chain, self._fill = stored, stored.layout.chain, stored.metadata.fill
        self._keeps_empty = keeps_empty_chunks(stored)
        self._glance = b"" if self._fill.dtype.hasobject else self._fill.tobytes() * _GLANCE_ITEMS
        self._local = threading.local()

    def blank(self, shape: Shape, filled: bool) -> Values:
        chunk: Values | None = getattr(self._local, "chunk", None)
        if chunk is None or chunk.shape != shape:
            flat = np.empty(np.prod(shape, dtype=np.int64), self._fill.dtype)
            chunk = self._local.chunk = arranged(flat, shape, self._chain.axes)
        if filled:
            chunk[...] = self._fill
        return chunk

    def opened(self, old: Bytes | None, shape: Shape, coordinates: Table) -> Values:
        chunk = self.blank(shape, filled=old is None)
        if old is not None:
            try:
                chunk[...] = self._chain.decode(old, shape, None if chunk.dtype.hasobject else _memory_of(chunk))
            except CorruptChunkError as error:
                raise CorruptChunkError(f"{describe_chunk(self._stored, coordinates)}: {error}") from error
        return chunk

    def encode(self, chunk: Values) -> Bytes | None:
        """The stored bytes, or None for a chunk that need not be stored."""
        if not self._keeps_empty and self.is_fill(chunk):
            return None
        data = np.frombuffer(self._chain.encode(chunk), np.uint8)
        if np.may_share_memory(data, chunk):
            self._local.chunk = None  # uncompressed: the caller keeps the memory
        return data

    def is_fill(self, chunk: Values) -> bool:
        """By bit pattern, which tells -0.0 from 0.0 and one NaN from another."""
        if chunk.dtype.hasobject:
            return _all_items_are(chunk, self._fill[()])
        memory, size = _memory_of(chunk), chunk.itemsize
        if not self._glance.startswith(memory[: len(self._glance)].tobytes()):
            return False
        later, earlier = memory[size:], memory[:-size]  # the first item is fill, so each must equal the one before
        steps = (slice(at, at + _COMPARE_BYTES) for at in range(0, len(later), _COMPARE_BYTES))
        return all((later[step] == earlier[step]).all() for step in steps)


def _memory_of(chunk: Values) -> Bytes:
    return chunk.ravel("K").view(np.uint8)


def _all_items_are(chunk: Values, fill: Any) -> bool:
    return isinstance(fill, str | bytes) and all(type(item) is type(fill) and item == fill for item in chunk.flat)
