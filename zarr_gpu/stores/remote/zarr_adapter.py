"""Any store of zarr-python 3, such as Icechunk's and VirtualiZarr's."""

import itertools
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from zarr.abc.store import RangeByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import cpu
from zarr.core.sync import sync

from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.stores.base import Buffer, Store, Writer
from zarr_gpu.stores.keys import DOCUMENT_NAMES, check_prefix
from zarr_gpu.stores.remote.flight import Flight
from zarr_gpu.stores.remote.foreign import ForeignStore, Stat
from zarr_gpu.stores.remote.secrets import public

T = TypeVar("T")

# Sizes are asked for this many keys at a time, since a listing is often given up after its first few.
_LISTING_BATCH = 256

# These stores run on a Rust runtime that never answers in a process forked after it started.
_RUNTIMES = {"IcechunkStore": "Icechunk", "ManifestStore": "obstore", "ObjectStore": "obstore"}
_started_in: dict[str, int] = {}


class ZarrAdapter(ForeignStore):
    """The keys under `path` in `store`. Calls run on zarr-python's own event loop, which its stores are bound to."""

    def __init__(self, store: Any, path: str = "") -> None:
        self._store, self._prefix = store, f"{path}/" if path else ""
        # The inherited getsize reads the whole object.
        self.measures_first = type(store).getsize is not ZarrStore.getsize
        self.hides_outside_shape = type(store).__name__ == "IcechunkStore"

    @property
    def name(self) -> str:
        text = public(str(self._store))
        return f"{text if text.isprintable() else type(self._store).__name__}/{self._prefix}".rstrip("/")

    @property
    def identity(self) -> Hashable:
        return id(self._store), self._prefix

    def lock_name(self, key: str) -> Hashable:
        return ZarrAdapter, self._prefix + key

    def parent(self) -> tuple[Store, str] | None:
        above, _, name = self._prefix[:-1].rpartition("/")
        return (ZarrAdapter(self._store, above), name) if name else None

    def _run(self, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            if not self._store._is_open:
                with suppress(ValueError):  # another call has just opened it
                    await self._store._open()
            return await call()

        runtime = _RUNTIMES.get(type(self._store).__name__)
        if runtime and _started_in.setdefault(runtime, os.getpid()) != os.getpid():
            raise StoreError(f'{self.name}: {runtime} cannot be used after a fork; start workers with "spawn"')
        return sync(run())

    def _is_inline(self, key: str) -> bool:
        """The size that fsspec gives for a value in a table of references is that of its base64."""
        if (references := getattr(getattr(self._store, "fs", None), "references", None)) is None:
            return False
        return isinstance(references.get(posixpath.join(self._store.path, self._prefix + key).lstrip("/")), str | bytes)

    def stat(self, key: str) -> Stat | None:
        # Each store has its own error for the size of an absent key, but all have the same answer to `get`.
        with suppress(Exception):
            if not self._is_inline(key) and (size := self._run(partial(self._store.getsize, self._prefix + key))):
                return Stat(size)
        data = self.get(key, None)
        return None if data is None else Stat(len(data))

    def get(self, key: str, span: tuple[int, int] | None) -> Buffer | None:
        wanted = RangeByteRequest(*span) if span else None
        found = self._run(partial(self._store.get, self._prefix + key, cpu.buffer_prototype, wanted))
        return None if found is None else found.as_numpy_array().view("u1")

    def put(self, key: str, data: bytes | None) -> None:
        if data is None:
            self._run(partial(self._store.delete, self._prefix + key))
        else:
            self._run(partial(self._store.set, self._prefix + key, cpu.Buffer.from_bytes(data)))

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        writable = self._store.supports_writes and not self._store.read_only
        return super().writing(durable) if writable else super(ForeignStore, self).writing(durable)

    def _names(self, listing: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
        async def collect() -> list[str]:
            return [name async for name in listing(prefix)]

        if not self._store.supports_listing:
            raise UnsupportedError(f"{self.name} cannot be listed")
        return self.call(prefix, partial(self._run, collect))

    def _is_object(self, key: str) -> bool:
        path, name = self._prefix + key, key.rpartition("/")[2]
        if name in DOCUMENT_NAMES:
            return True
        with suppress(Exception):  # Icechunk refuses a folder's name as a key, and VirtualiZarr every name
            # With fsspec a folder exists too, and an object lists itself.
            exists = self._run(partial(self._store.exists, path))
            return exists and set(self._names(self._store.list_dir, f"{path}/")) <= {name, path, ""}
        return False

    def _keys_from(self, path: str) -> list[str]:
        """At least those under `path` of the whole store. Icechunk lists only from a node that exists."""
        try:
            return self._names(self._store.list_prefix, path)
        except StoreError:
            if not path:
                raise
        if not self._names(self._store.list_dir, path):
            return []
        return self._keys_from(path[: path.rfind("/", 0, -1) + 1])

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        check_prefix(prefix)
        names = sorted({name.strip("/") for name in self._names(self._store.list_dir, self._prefix + prefix)} - {""})
        is_object = Flight(self.concurrency).map(lambda name: self._is_object(prefix + name), names)
        objects = list(itertools.compress(names, is_object))
        return objects, sorted(set(names).difference(objects))

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        check_prefix(prefix)
        start = self._prefix + prefix
        keys = [key[len(self._prefix) :] for key in self._keys_from(start) if key.startswith(start)]
        for first in range(0, len(keys), _LISTING_BATCH):
            batch = keys[first : first + _LISTING_BATCH]
            stats = Flight(self.concurrency).map(lambda key: self.call(key, partial(self.stat, key)), batch)
            yield from ((key, stat.size) for key, stat in zip(batch, stats, strict=True) if stat)
