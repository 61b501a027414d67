"""The chunks that one cache holds in one kind of memory, back to back in slabs."""

import math
import threading
from typing import Any

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.workspace import PADDING_BYTES
from zarr_gpu.engine.cache.table import ENTRY_BYTES, ChunkTable
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, Answers, Reader, Requests
from zarr_gpu.stores.filling import Filling, copy_from_memory
from zarr_gpu.tables import Bytes, Shape, Table, offsets_of

# Slabs double from the least to the most, so a small array takes little and a large one few allocations.
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 1 * MiB, 256 * MiB


class Shelf(Reader):
    """Bytes are only ever added, so reads in flight need no lock; they keep a shelf alive that is thrown away.

    As a reader, its keys are the numbers of its slabs.
    """

    def __init__(self, gpu: Gpu | None, max_bytes: int, grid_counts: Shape) -> None:
        self.gpu, self.grid_counts = gpu, grid_counts
        self.table = ChunkTable()
        self.is_full = False
        self.generation = 0  # bytes that were fetched before it moved on may be out of date
        self._max_bytes, self._taken_bytes = max_bytes, 0
        self._slabs: list[Any] = []
        self._used_bytes = self._free_bytes = 0  # of the last slab
        self._lock = threading.Lock()

    def numbers_of(self, chunks: Table) -> Table:
        """Stays right as the first axis grows."""
        strides = [math.prod(self.grid_counts[axis + 1 :]) for axis in range(len(self.grid_counts))]
        return chunks @ np.array(strides, np.int64)

    def addresses_of(self, keys: list[str]) -> Table:
        return np.array([address_of(self._slabs[int(key)]) for key in keys], np.int64)

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        filling, slabs = Filling(requests, buffer), [self._slabs[int(key)] for key in requests.keys]
        found = [(slab, filling.found(index, len(slab), ANY_VERSION, False)) for index, slab in enumerate(slabs)]
        copy_from_memory(found, threads)
        return filling.answers()

    def add(self, generation: int, numbers: Table, buffer: Bytes, starts: Table, sizes: Table) -> None:
        """Takes as many of the chunks in `buffer` as there is room for. One that is not stored starts at ABSENT."""
        with self._lock:
            new = np.flatnonzero(~self.table.find(numbers)[0])
            while len(new) and generation == self.generation and not self.is_full:
                spare_entries = (self._max_bytes - self._taken_bytes) // ENTRY_BYTES
                count = min(int(sizes[new].cumsum().searchsorted(self._free_bytes, "right")), spare_entries)
                if count and self._slabs:
                    taken, new = new[:count], new[count:]
                    self._append(numbers[taken], buffer, starts[taken], sizes[taken])
                else:
                    self.is_full = not (spare_entries and self._open_slab(int(sizes[new[0]])))

    def _open_slab(self, chunk_bytes: int) -> bool:
        # What is left is shared with the entries of the chunks that will fill it.
        left_bytes = (self._max_bytes - self._taken_bytes - PADDING_BYTES) * chunk_bytes // (chunk_bytes + ENTRY_BYTES)
        size = min(left_bytes, max(min(self._taken_bytes, _MOST_SLAB_BYTES), _LEAST_SLAB_BYTES, 8 * chunk_bytes))
        if size < chunk_bytes or self._taken_bytes + PADDING_BYTES > self._max_bytes:
            return False
        try:
            self._slabs.append((self.gpu or np).empty(size + PADDING_BYTES, np.uint8))
        except MemoryError:
            return False
        self._used_bytes, self._free_bytes = 0, size
        self._taken_bytes += size + PADDING_BYTES
        return True

    def _append(self, numbers: Table, buffer: Bytes, starts: Table, sizes: Table) -> None:
        packed = _packed(buffer, starts[sizes > 0], sizes[sizes > 0])
        place = self._slabs[-1][self._used_bytes : self._used_bytes + len(packed)]
        if self.gpu is None:
            place[:] = packed
        else:
            self.gpu.upload(packed, out=place)
            self.gpu.synchronize()  # other threads read it on other streams
        within = np.where(starts == ABSENT, ABSENT, self._used_bytes + offsets_of(sizes))
        entries = np.array([numbers, np.full_like(numbers, len(self._slabs) - 1), within, sizes])
        self.table = self.table.with_entries(entries)
        self._used_bytes, self._free_bytes = self._used_bytes + len(packed), self._free_bytes - len(packed)
        self._taken_bytes += entries.nbytes

    def forget(self, chunks: Table | None) -> None:
        """These chunks, or all."""
        with self._lock:
            self.generation += 1
            if chunks is None:
                self.table = ChunkTable()
            else:
                in_grid = (chunks[:, 1:] < self.grid_counts[1:]).all(axis=1)
                self.table = self.table.without(self.numbers_of(chunks[in_grid]))

    def is_mostly_waste(self) -> bool:
        """Forgotten chunks keep their room."""
        return self.is_full and self.generation > 0 and self.table.live_bytes() < self._taken_bytes // 2


def _packed(buffer: Bytes, starts: Table, sizes: Table) -> Bytes:
    """The chunks back to back, by one copy for each run of neighbours."""
    if not len(starts):
        return buffer[:0]
    stops = starts + sizes
    apart = starts[1:] != stops[:-1]
    runs = map(slice, starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist())
    return np.concatenate([buffer[run] for run in runs]) if apart.any() else buffer[next(runs)]
