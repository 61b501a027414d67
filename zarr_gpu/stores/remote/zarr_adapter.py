"""Any store of zarr-python 3, such as Icechunk's and VirtualiZarr's.

The stores' other modules use none of zarr-python's private names.
"""

import asyncio
import itertools
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from zarr.abc.store import RangeByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.buffer import cpu
from zarr.storage import FsspecStore, MemoryStore, ZipStore

from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.stores import memory
from zarr_gpu.stores.base import DOCUMENT_NAMES, Buffer, Parts, Store, Writer, check_keys, check_prefix, check_size
from zarr_gpu.stores.remote.bucket import until_won
from zarr_gpu.stores.remote.filesystem import Listing, has_own_find, listing_under, walk
from zarr_gpu.stores.remote.foreign import ForeignStore, ForeignWriter, Pause, Span, Stat
from zarr_gpu.stores.remote.secrets import public
from zarr_gpu.stores.remote.tasks import TaskGroup
from zarr_gpu.threads import PerProcess
from zarr_gpu.zarr_compat import ensure_open, run_on_zarr_pythons_loop, zip_mode

T = TypeVar("T")

# Sizes are asked for this many keys at a time, since a listing is often given up after its first few.
_LISTING_BATCH = 256

# These stores run on a Rust runtime that never answers in a process forked after it started.
_RUNTIMES = {"IcechunkStore": "Icechunk", "ManifestStore": "obstore", "ObjectStore": "obstore"}
_started_in: dict[str, int] = {}
_leases = PerProcess(memory.MemoryStore)


def resolve_pipeline(pipeline: Any, writable: bool, storage_options: Mapping[str, Any] | None) -> Any:
    """Have zarr-python's adapters turn a `URLPipeline` into a `StorePath`."""
    from zarr.storage._common import make_store_path

    options = dict(storage_options) if storage_options else None
    return run_on_zarr_pythons_loop(make_store_path(pipeline, mode="a" if writable else "r", storage_options=options))


def zip_file_of(store: Any) -> os.PathLike[str] | None:
    """Return the path of a `ZipStore` that only reads a file on disk."""
    return store.path if type(store) is ZipStore and store.read_only and zip_mode(store) == "r" else None


class ZarrAdapter(ForeignStore):
    """The keys under `path` in `store`. Calls run on zarr-python's own event loop, which its stores are bound to."""

    # Handing a call to the loop takes longer than most stores take to answer it.
    group_size = 16

    def __init__(self, store: Any, path: str = "") -> None:
        self._store, self._prefix = store, f"{path}/" if path else ""
        # The inherited getsize reads the whole object.
        self.has_sizes = type(store).getsize is not ZarrStore.getsize
        self.clips_spans = type(store).__name__ == "ObjectStore"
        self.hides_outside_shape = type(store).__name__ == "IcechunkStore"
        self.recheck_seconds *= not isinstance(store, MemoryStore)
        self.takes_hidden_keys = store.supports_deletes and not self.hides_outside_shape

    @property
    def name(self) -> str:
        text = public(str(self._store))
        return f"{text if text.isprintable() else type(self._store).__name__}/{self._prefix}".rstrip("/")

    @property
    def identity(self) -> Hashable:
        return id(self._store), self._prefix

    def lock_name(self, key: str) -> Hashable:
        return ZarrAdapter, self._prefix + key

    def lease_key(self, prefix: str) -> tuple[Store, str]:
        """If the store cannot hold one, it orders only this process's threads."""
        key = super().lease_key(prefix)[1]
        return (self, key) if self.takes_hidden_keys else (_leases(), f"{id(self._store)}/{self._prefix}{key}")

    def parent(self) -> tuple[Store, str] | None:
        above, _, name = self._prefix[:-1].rpartition("/")
        return (ZarrAdapter(self._store, above), name) if name else None

    def _run(self, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            await ensure_open(self._store)
            return await call()

        runtime = _RUNTIMES.get(type(self._store).__name__)
        if runtime and _started_in.setdefault(runtime, os.getpid()) != os.getpid():
            raise StoreError(f'{self.name}: {runtime} cannot be used after a fork; start workers with "spawn"')
        return run_on_zarr_pythons_loop(run())

    def _run_each(
        self, function: Callable[..., Awaitable[T]], rows: Sequence[tuple[Any, ...]], pause: Pause
    ) -> list[T]:
        """A row is a key and any further arguments. What fails among the others is tried again by itself."""

        def alone(row: tuple[Any, ...]) -> T:
            return self.call(row[0], partial(self._run, partial(function, *row)), pause)

        async def together() -> list[T | BaseException]:
            return await asyncio.gather(*itertools.starmap(function, rows), return_exceptions=True)

        if len(rows) <= 1:
            return [alone(row) for row in rows]
        results = zip(rows, self.call(rows[0][0], partial(self._run, together), pause), strict=True)
        return [alone(row) if isinstance(result, BaseException) else result for row, result in results]

    def stats(self, keys: Sequence[str], pause: Pause) -> list[Stat | None]:
        return self._run_each(self._stat, [(key,) for key in keys], pause)

    def gets(self, spans: Sequence[tuple[str, Span]], pause: Pause) -> list[Buffer | None]:
        return self._run_each(self._get, spans, pause)

    def _is_inline(self, key: str) -> bool:
        """The size that fsspec gives for a value in a table of references is that of its base64."""
        if (references := getattr(getattr(self._store, "fs", None), "references", None)) is None:
            return False
        return isinstance(references.get(posixpath.join(self._store.path, self._prefix + key).lstrip("/")), str | bytes)

    async def _stat(self, key: str) -> Stat | None:
        # Each store has its own error for the size of an absent key, but all have the same answer to `get`.
        with suppress(Exception):
            if not self._is_inline(key) and (size := await self._store.getsize(self._prefix + key)):
                return Stat(size)
        data = await self._get(key, None)
        return None if data is None else Stat(len(data))

    async def _get(self, key: str, span: Span) -> Buffer | None:
        path = self._prefix + key
        try:
            found = await self._store.get(path, cpu.buffer_prototype, RangeByteRequest(*span) if span else None)
        except Exception:
            if not (span and self.clips_spans) or span[0] or await self._store.getsize(path) > span[1]:
                raise
            return await self._get(key, None)  # an empty object has no range, and some servers send none
        return None if found is None else found.as_numpy_array().view("u1")

    async def _put(self, key: str, data: bytes | None) -> None:
        if data is None:
            await self._store.delete(self._prefix + key)
        else:
            await self._store.set(self._prefix + key, cpu.Buffer.from_bytes(data))

    async def _get_tagged(self, key: str) -> tuple[bytes | None, Any]:
        """Return an `ObjectStore`'s object, and obstore's mode for a put that fails if it has changed."""
        try:
            result = await self._store.store.get_async(self._prefix + key)
        except FileNotFoundError:
            return None, "create"
        tags = {name: result.meta[name] for name in ("e_tag", "version") if result.meta[name]}
        return bytes(await result.bytes_async()), tags or "overwrite"

    async def _put_if(self, key: str, data: bytes, mode: Any) -> bool:
        """Return False if another writer was first. A store that has no conditions puts it regardless."""
        from obstore import exceptions

        try:
            await self._store.store.put_async(self._prefix + key, data, mode=mode, use_multipart=False)
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            return False
        except (NotImplementedError, exceptions.NotSupportedError):
            await self._put(key, data)
        return True

    def put(self, key: str, data: bytes | None) -> None:
        if data is not None and type(self._store) is MemoryStore and hasattr(MemoryStore, "set_sync"):
            self._store.set_sync(self._prefix + key, cpu.Buffer.from_bytes(data))  # with no need of the loop
        else:
            self._run(partial(self._put, key, data))

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        check_keys(keys)
        with self.writing(durable):
            self.map_groups(partial(self._run_each, self._put), [(key, None) for key in keys])

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        writable = self._store.supports_writes and not self._store.read_only
        if writable and type(self._store).__name__ == "ObjectStore":
            return nullcontext(_ConditionalWriter(self))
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
        with suppress(Exception):  # Icechunk rejects a folder's name as a key, and VirtualiZarr every name
            # With fsspec within another store a folder exists too, and an object lists itself.
            exists = self._run(partial(self._store.exists, path))
            return exists and set(self._names(self._store.list_dir, f"{path}/")) <= {name, path, ""}
        return False

    def _keys_from(self, path: str) -> list[str]:
        """List at least the keys under `path` of the whole store. Icechunk lists only from a node that exists."""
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
        if isinstance(self._store, FsspecStore):  # its own listing of a folder of references is empty
            listing = self._fsspec_folder(prefix)
            folders = {name for name, info in listing.items() if info["type"] == "directory"}
            return sorted(listing.keys() - folders), sorted(folders)
        names = sorted({name.strip("/") for name in self._names(self._store.list_dir, self._prefix + prefix)} - {""})
        is_object = TaskGroup(self.concurrency).map(lambda name: self._is_object(prefix + name), names)
        objects = list(itertools.compress(names, is_object))
        return objects, sorted(set(names).difference(objects))

    def _fsspec_folder(self, prefix: str) -> Listing:
        filesystem, path = self._store.fs, posixpath.join(self._store.path, self._prefix + prefix)

        def ls(folder: str, detail: bool) -> Any:
            return self._run(partial(filesystem._ls, folder, detail=detail))

        return self.call(prefix, partial(listing_under, path, ls, getattr(filesystem, "sync_fs", filesystem)))

    def list_keys(self, prefix: str) -> Iterator[str]:
        check_prefix(prefix)
        if isinstance(self._store, FsspecStore) and not has_own_find(self._store.fs):
            return (key for key, _ in walk(self._fsspec_folder, prefix))
        start = self._prefix + prefix
        return (key[len(self._prefix) :] for key in self._keys_from(start) if key.startswith(start))

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        keys = self.list_keys(prefix)
        while batch := list(itertools.islice(keys, _LISTING_BATCH)):
            stats = self.map_groups(self.stats, batch)
            yield from ((key, stat.size) for key, stat in zip(batch, stats, strict=True) if stat)


class _ConditionalWriter(ForeignWriter):
    """obstore puts on condition, so that writers in several processes lose nothing."""

    _store: ZarrAdapter

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        check_keys([key])
        store = self._store

        def race() -> bool:
            old, mode = store.call(key, partial(store._run, partial(store._get_tagged, key)))
            check_size(key, len(old or b""), limit_bytes)
            if (parts := change(old)) is None:
                self._put(key, None)
                return True
            return store.call(key, partial(store._run, partial(store._put_if, key, b"".join(parts), mode)))

        until_won(self._lock_name(key), f"{store.name}/{key}", race)
