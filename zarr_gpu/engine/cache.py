"""The chunks that `Array.cached` keeps on a GPU or on the host, and how this process's writes reach them."""

import math
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.workspace import PADDING_BYTES
from zarr_gpu.limits import MiB, byte_count
from zarr_gpu.stores.base import ANY_VERSION, Answers, ByteRanges, Reader
from zarr_gpu.stores.filling import Filling, copy_from_memory
from zarr_gpu.tables import Bytes, Flags, Shape, Table, offsets_of
from zarr_gpu.threads import PerProcess
from zarr_gpu.tuning import tuning

NUMBER, SLAB, START, SIZE = range(4)
ENTRY_BYTES = 32

# New entries join the older ones when they are this share of them, so adding does not cost the whole table.
_MERGE_SHARE = 16
# Slabs double up to this size.
_MOST_SLAB_BYTES = 256 * MiB


def _no_entries() -> Table:
    return np.empty((4, 0), np.int64)


@dataclass(frozen=True, eq=False)
class ChunkTable:
    """Says where each cached chunk lies in the slabs.

    Entries are columns, sorted by chunk number. A change gives a new table, so readers need no lock.
    """

    older: Table = field(default_factory=_no_entries)
    newer: Table = field(default_factory=_no_entries)

    def find(self, numbers: Table) -> tuple[Flags, Table]:
        """Which of the chunks are here, and an entry for each, which means nothing for the others."""
        known, entries = np.zeros(len(numbers), bool), np.empty((4, len(numbers)), np.int64)
        for level in (self.older, self.newer):
            if level.size:
                nearest = level.take(level[NUMBER].searchsorted(numbers), axis=1, mode="clip")
                here = nearest[NUMBER] == numbers
                np.copyto(entries, nearest, where=here)
                known |= here
        return known, entries

    def with_entries(self, entries: Table) -> "ChunkTable":
        newer = _merged(self.newer, entries)
        if newer.size * _MERGE_SHARE < self.older.size:
            return ChunkTable(self.older, newer)
        return ChunkTable(_merged(self.older, newer))

    def without(self, numbers: Table) -> "ChunkTable":
        if not self.find(numbers)[0].any():
            return self
        return ChunkTable(*(level[:, ~np.isin(level[NUMBER], numbers)] for level in (self.older, self.newer)))

    def live_bytes(self) -> int:
        return sum(int(level[SIZE].sum()) + level.nbytes for level in (self.older, self.newer))


def _merged(first: Table, second: Table) -> Table:
    both = np.concatenate([first, second], axis=1)
    return both.take(both[NUMBER].argsort(kind="stable"), axis=1)


class SlabCache(Reader):
    """Holds stored chunks in a few large buffers, called slabs, on the host or on one GPU.

    Bytes are only ever added, so reads in flight need no lock; they keep a discarded cache alive. As a reader, its keys
    are the numbers of its slabs.
    """

    serves_parts = True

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
        """Number the chunks in C order, which stays right as the first axis grows."""
        strides = [math.prod(self.grid_counts[axis + 1 :]) for axis in range(len(self.grid_counts))]
        return chunks @ np.array(strides, np.int64)

    def addresses_of(self, keys: list[str]) -> Table:
        return np.array([address_of(self._slabs[int(key)]) for key in keys], np.int64)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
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
        size = min(left_bytes, max(min(self._taken_bytes, _MOST_SLAB_BYTES), tuning.least_slab_bytes, 8 * chunk_bytes))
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
        """Forget these chunks, or all."""
        with self._lock:
            self.generation += 1
            if chunks is None:
                self.table = ChunkTable()
            else:
                in_grid = (chunks[:, 1:] < self.grid_counts[1:]).all(axis=1)
                self.table = self.table.without(self.numbers_of(chunks[in_grid]))

    def is_mostly_waste(self) -> bool:
        """Whether it is full, and mostly of forgotten chunks, which keep their room."""
        return self.is_full and self.generation > 0 and self.table.live_bytes() < self._taken_bytes // 2


def _packed(buffer: Bytes, starts: Table, sizes: Table) -> Bytes:
    """The chunks back to back, by one copy for each run of neighbours."""
    if not len(starts):
        return buffer[:0]
    stops = starts + sizes
    apart = starts[1:] != stops[:-1]
    runs = map(slice, starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist())
    return np.concatenate([buffer[run] for run in runs]) if apart.any() else buffer[next(runs)]


class _Filled:
    """The caches that this process has put chunks in, and the nodes that it is changing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.caches: WeakSet[ChunkCache] = WeakSet()
        self.changing: list[str] = []


_filled = PerProcess(_Filled)


def names_of(node_name: str) -> tuple[str, str]:
    """A node's names as prefixes: its own, and where it leads if a folder within its store is a link."""
    return f"{node_name}/", f"{os.path.realpath(node_name) if os.path.isabs(node_name) else node_name}/"


class ChunkCache:
    """The cache of one `Array.cached`, with a `SlabCache` for each device. It starts empty in each process."""

    def __init__(self, array_name: str, max_bytes: int, on: str) -> None:
        if on not in ("device", "host"):
            raise ValueError(f'on must be "device" or "host", not {on!r}')
        self.array_name, self.max_bytes, self.on = array_name, byte_count(max_bytes, 0, "max_bytes"), on
        self.generation = 0  # moves on when chunks have been forgotten
        self._names = names_of(array_name)
        # By process too: a forked child must neither use nor free its parent's device memory.
        self._slab_caches: dict[tuple[int, Gpu | None], SlabCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.array_name, self.max_bytes, self.on)

    def slab_cache(self, decoding_gpu: Gpu | None, grid_counts: Shape) -> SlabCache | None:
        """Return the slabs for chunks that this GPU, or else the host, decodes.

        It is None for a grid whose chunks cannot be numbered.
        """
        if math.prod(grid_counts) >= 1 << 63:
            return None
        gpu, filled = decoding_gpu if self.on == "device" else None, _filled()
        with filled.lock:
            filled.caches.add(self)
            slab_cache = self._slab_caches.get((os.getpid(), gpu))
            if slab_cache is None or any(map(operator.gt, grid_counts[1:], slab_cache.grid_counts[1:])):
                if slab_cache is not None:
                    slab_cache.forget(None)  # changes no longer reach it, and a read may still be at it
                slab_cache = self._slab_caches[os.getpid(), gpu] = SlabCache(gpu, self.max_bytes, grid_counts)
            return slab_cache

    def lies_in(self, node_names: tuple[str, ...]) -> bool:
        return any(name.startswith(node_names) for name in self._names)

    def is_changing(self) -> bool:
        return any(self.lies_in(names_of(name)) for name in _filled().changing.copy())

    def forget(self, chunks: Table | None = None) -> None:
        """Forget these chunks, or all."""
        with _filled().lock:
            for key, slab_cache in list(self._slab_caches.items()):
                if key[0] != os.getpid():
                    continue
                is_partial = chunks is not None and chunks.shape[1] == len(slab_cache.grid_counts)
                slab_cache.forget(chunks if is_partial else None)
                if not is_partial or slab_cache.is_mostly_waste():
                    del self._slab_caches[key]
            self.generation += 1


@contextmanager
def changing(node_name: str, chunks: Table | None = None) -> Iterator[None]:
    """Keep the caches right around a change to these chunks of an array, or to anything in or under a node.

    Caches forget them first and take in nothing until the end, so they never hold part of a shard that is gone.
    """
    filled = _filled()
    with filled.lock:
        filled.changing.append(node_name)
        caches = list(filled.caches)
    try:
        node_names = names_of(node_name) if caches else ()
        for cache in caches:
            if cache.lies_in(node_names):
                cache.forget(chunks)
        yield
    finally:
        with filled.lock:
            filled.changing.remove(node_name)
