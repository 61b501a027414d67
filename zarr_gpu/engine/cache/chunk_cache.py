"""What `Array.cached` attaches to an array, and how this process's writes reach it."""

import math
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.cache.shelf import Shelf
from zarr_gpu.engine.deletions import names_of
from zarr_gpu.limits import byte_count
from zarr_gpu.tables import Shape, Table
from zarr_gpu.threads import PerProcess


class _Filled:
    """The caches that this process has put chunks in, and the nodes that it is changing."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.caches: WeakSet[ChunkCache] = WeakSet()
        self.changing: list[str] = []


_filled = PerProcess(_Filled)


class ChunkCache:
    """Starts empty in each process, and when it is unpickled."""

    def __init__(self, array_name: str, max_bytes: int, on: str) -> None:
        if on not in ("device", "host"):
            raise ValueError(f'on must be "device" or "host", not {on!r}')
        self.array_name, self.max_bytes, self.on = array_name, byte_count(max_bytes, 0, "max_bytes"), on
        self.generation = 0  # moves on when chunks have been forgotten
        self._names = names_of(array_name)
        # By process too: a forked child must neither use nor free its parent's device memory.
        self._shelves: dict[tuple[int, Gpu | None], Shelf] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.array_name, self.max_bytes, self.on)

    def shelf(self, decoding_gpu: Gpu | None, grid_counts: Shape) -> Shelf | None:
        """Bytes that the host decodes stay on the host. None for a grid whose chunks cannot be numbered."""
        if math.prod(grid_counts) >= 1 << 63:
            return None
        gpu, filled = decoding_gpu if self.on == "device" else None, _filled()
        with filled.lock:
            filled.caches.add(self)
            shelf = self._shelves.get((os.getpid(), gpu))
            if shelf is None or any(map(operator.gt, grid_counts[1:], shelf.grid_counts[1:])):
                if shelf is not None:
                    shelf.forget(None)  # changes no longer reach it, and a read may still be at it
                shelf = self._shelves[os.getpid(), gpu] = Shelf(gpu, self.max_bytes, grid_counts)
            return shelf

    def lies_in(self, node_names: tuple[str, ...]) -> bool:
        return any(name.startswith(node_names) for name in self._names)

    def is_changing(self) -> bool:
        return any(self.lies_in(names_of(name)) for name in _filled().changing.copy())

    def forget(self, chunks: Table | None = None) -> None:
        """These chunks, or all."""
        with _filled().lock:
            for key, shelf in list(self._shelves.items()):
                if key[0] != os.getpid():
                    continue
                is_partial = chunks is not None and chunks.shape[1] == len(shelf.grid_counts)
                shelf.forget(chunks if is_partial else None)
                if not is_partial or shelf.is_mostly_waste():
                    del self._shelves[key]
            self.generation += 1


@contextmanager
def changing(node_name: str, chunks: Table | None = None) -> Iterator[None]:
    """Around a change to these chunks of an array, or to anything in or under a node, through any handle.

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
