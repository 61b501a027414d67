"""Many chunks in one buffer, for codecs that handle them together."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from zarr_gpu.tables import Bytes, Table, Values, offsets_of, run_starts

#: The size of one chunk, or a table with the sizes of many.
Size = TypeVar("Size", int, Table)


class ChunkBatch(NamedTuple):
    """One or more chunks that lie anywhere within the contiguous `buffer`. `DeviceBatch` is its twin on the GPU."""

    buffer: Bytes
    offsets: Table
    sizes: Table

    @classmethod
    def split(cls, values: Values, count: int) -> "ChunkBatch":
        """Cut an array into `count` chunks of one size."""
        buffer = values.ravel().view(np.uint8)
        size = len(buffer) // count
        return cls(buffer, np.arange(count) * size, np.full(count, size))

    @classmethod
    def join(cls, chunks: Iterable[Any]) -> "ChunkBatch":
        """Copy objects that each hold a chunk's bytes into one buffer, back to back."""
        chunks = list(chunks)
        sizes = np.fromiter(map(len, chunks), np.int64, len(chunks))
        return cls(np.frombuffer(b"".join(chunks), np.uint8), offsets_of(sizes), sizes)

    def trimmed(self, front: int, back: int = 0) -> "ChunkBatch":
        """The chunks without their first `front` and last `back` bytes."""
        return ChunkBatch(self.buffer, self.offsets + front, self.sizes - (front + back))

    def take(self, rows: Values) -> "ChunkBatch":
        """The chunks that an index or a mask selects."""
        return ChunkBatch(self.buffer, self.offsets[rows], self.sizes[rows])

    def chunks(self) -> list[Bytes]:
        """A NumPy view of each chunk."""
        return _slices(self.buffer, self.offsets, self.offsets + self.sizes)

    def views(self) -> list[memoryview]:
        """A memoryview of each chunk, which is quicker to make and to pass to a library than a NumPy view."""
        return _slices(self.buffer.data, self.offsets, self.offsets + self.sizes)

    def peek(self, positions: Table, size: int) -> Bytes:
        """`size` bytes from each position in the buffer, along a new last axis. Those outside it are arbitrary."""
        return self.buffer.take(positions[..., None] + np.arange(size), mode="clip")

    def words(self, positions: Table) -> Table:
        """The little-endian uint32 at each position."""
        return self.peek(positions, 4).view("<u4")[:, 0].astype(np.int64)

    def runs(self) -> list[memoryview]:
        """A memoryview of each run of chunks that follow each other without a gap."""
        stops = self.offsets + self.sizes
        opens = run_starts(stops - self.sizes.cumsum())
        return _slices(self.buffer.data, self.offsets[opens], stops[np.append(opens[1:], True)])

    def joined(self) -> Bytes:
        """The chunks back to back, which takes no copy if they lie so."""
        runs = self.runs()
        return np.frombuffer(runs[0] if len(runs) == 1 else b"".join(runs), np.uint8)

    def mapped(self, decode: Callable[[memoryview], bytes], out: Bytes) -> "ChunkBatch":
        """Fill a row of `out` from each chunk. A result of another length raises ValueError."""
        target, size = out.ravel().data, out.shape[1]
        for start, data in zip(range(0, out.size, size), self.views(), strict=True):
            target[start : start + size] = decode(data)
        return ChunkBatch.split(out, len(out))

    def rows(self) -> Bytes:
        """Chunks of one size as a matrix, which takes no copy if they are evenly spaced."""
        steps, size = self.offsets[1:] - self.offsets[:-1], int(self.sizes[0])
        if len(steps) and steps[0] >= size and (steps == steps[0]).all():
            return np.ndarray((len(self.sizes), size), np.uint8, self.buffer, self.offsets[0], (steps[0], 1))
        return np.ndarray((len(self.buffer) - size + 1, size), np.uint8, self.buffer, 0, (1, 1))[self.offsets]


def _slices(buffer: Any, starts: Table, stops: Table) -> list[Any]:
    return [buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
