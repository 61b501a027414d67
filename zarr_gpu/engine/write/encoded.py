"""The stored bytes of several chunks, as a buffer and tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.tables import Bytes, Flags, Table

NOT_STORED = -1  # as a size
_NOTHING = np.empty(0, np.uint8)


@dataclass(frozen=True, eq=False)
class Encoded:
    """The stored bytes of some chunks, back to back."""

    data: Bytes
    sizes: Table  # NOT_STORED for a chunk that has no bytes here

    @classmethod
    def of(cls, chunks: Sequence[Bytes | None]) -> "Encoded":
        parts = [chunk for chunk in chunks if chunk is not None]
        sizes = np.array([NOT_STORED if chunk is None else len(chunk) for chunk in chunks], np.int64)
        return cls(parts[0] if len(parts) == 1 else np.concatenate([_NOTHING, *parts]), sizes)

    @cached_property
    def offsets(self) -> Table:
        """Where each chunk starts, and where the last one ends."""
        offsets = np.zeros(len(self.sizes) + 1, np.int64)
        np.maximum(self.sizes, 0).cumsum(out=offsets[1:])
        return offsets

    @property
    def parts(self) -> list[Bytes]:
        return [self.data] if len(self.data) else []

    def parts_of(self, row: int) -> list[Bytes] | None:
        low, high = self.offsets.item(row), self.offsets.item(row + 1)
        return [self.data[low:high]] if low < high else None

    def rows(self, begin: int, end: int) -> "Encoded":
        if end - begin == len(self.sizes):
            return self
        low, high = self.offsets.item(begin), self.offsets.item(end)
        return Encoded(self.data[low:high] if low < high else _NOTHING, self.sizes[begin:end])

    def spread(self, present: Flags) -> "Encoded":
        """With these chunks in the places that are `present`."""
        sizes = np.full(len(present), NOT_STORED)
        sizes[present] = self.sizes
        return Encoded(self.data, sizes)


@dataclass(frozen=True, eq=False)
class OldChunks:
    """The stored bytes of chunks that are about to change, anywhere in one buffer."""

    buffer: Bytes
    offsets: Table
    sizes: Table  # NOT_STORED for one that is absent

    @classmethod
    def of(cls, chunks: Sequence[Bytes | bytes | None]) -> "OldChunks":
        joined = Encoded.of([None if chunk is None else np.frombuffer(chunk, np.uint8) for chunk in chunks])
        return cls(joined.data, joined.offsets[:-1], joined.sizes)
