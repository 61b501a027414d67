"""A store over any fsspec file system, and all that has to be known about fsspec's classes to use one safely."""

import copy
import os
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any, TypeAlias

from zarr_gpu.stores.base import ANY_VERSION, Buffer, Store, check_prefix, is_hidden
from zarr_gpu.stores.remote.foreign import ForeignStore, Pause, Span, Stat, causes
from zarr_gpu.stores.remote.secrets import digest, public
from zarr_gpu.stores.remote.tasks import LocalToProcess, TaskGroup
from zarr_gpu.stores.writers import key_lock

# What the file systems call the fields of `info` that change with an object's content.
_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "mtime", "LastModified", "created")
# Each with the attribute that holds the file system within it.
_WRAPPERS = {"AsyncFileSystemWrapper": "sync_fs", "CachingFileSystem": "fs", "DirFileSystem": "fs"}

#: The `info` of each name.
Listing: TypeAlias = dict[str, Mapping[str, Any]]


@cache
def _names_of(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_a(filesystem: object, class_name: str) -> bool:
    return class_name in _names_of(type(filesystem))  # type: ignore[arg-type]


@contextmanager
def unless_absent() -> Iterator[None]:
    """fsspec's HTTP turns every failure into FileNotFoundError; only one with no other cause is believed."""
    try:
        yield
    except FileNotFoundError as error:
        for cause in causes(error.__cause__):
            of_network = isinstance(cause, ConnectionError | TimeoutError) or "aiohttp" in type(cause).__module__
            if of_network and getattr(cause, "status", None) != 404:
                raise


def has_own_find(filesystem: Any) -> bool:
    """Whether `find` can be relied on. The inherited one leaves out the folders that it fails to list."""
    for wrapper, attribute in _WRAPPERS.items():
        if is_a(filesystem, wrapper):
            return has_own_find(getattr(filesystem, attribute))
    kinds = (kind for kind in type(filesystem).__mro__ if kind.__module__ not in ("fsspec.spec", "fsspec.asyn"))
    return any("find" in vars(kind) or "_find" in vars(kind) for kind in kinds)


def listing_under(path: str, ask: Callable[..., Iterable[Mapping[str, Any]]], filesystem: Any) -> Listing:
    """List a folder, by name from `path` on. `ask` takes what `ls` takes."""
    folder, start = path.rstrip("/") or path, path.lstrip("/")
    filesystem.invalidate_cache(folder)
    with unless_absent():
        names = ((info["name"].lstrip("/"), info) for info in ask(folder, detail=True))
        return {
            rest: info for name, info in names if name.startswith(start) and (rest := name[len(start) :].rstrip("/"))
        }
    return {}


def walk(list_folder: Callable[[str], Listing], prefix: str) -> Iterator[tuple[str, int]]:
    """Yield the key and size of each file that is listed for `prefix`, or for a folder in it."""
    for name, info in sorted(list_folder(prefix).items()):
        if info["type"] == "directory":
            yield from walk(list_folder, f"{prefix}{name}/")
        else:
            yield prefix + name, int(info.get("size") or 0)


def _takes_one_thread(filesystem: Any) -> bool:
    """Only asynchronous file systems can be trusted with threads; others may share one connection or file."""
    is_unsafe = not filesystem.async_impl or is_a(filesystem, "CachingFileSystem")
    return is_unsafe and not is_a(filesystem, "SimpleCacheFileSystem")


def _stat(filesystem: Any, path: str) -> Stat:
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    if info.get("type") == "directory":
        raise IsADirectoryError("it is a folder")
    stamps = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    size = len(filesystem.cat_file(path)) if info.get("size") is None else int(info["size"])
    return Stat(size, digest(size, stamps) if stamps else ANY_VERSION)


def _stat_reference(filesystem: Any, path: str) -> Stat | None:
    """Only the table says that a key is absent. `info` would count an inline value's base64."""
    if (reference := filesystem.references.get(path)) is None:
        return None
    if isinstance(reference, str | bytes):
        return Stat(len(filesystem.cat_file(path)))
    # The instance's own `info` may run on fsspec's event loop, where it cannot ask the target's file system.
    return Stat(int(type(filesystem).info(filesystem, path)["size"]))


def _stat_in_memory(filesystem: Any, path: str) -> Stat | None:
    """`info` would look at every other file first."""
    file = filesystem.store.get(filesystem._strip_protocol(path))
    return None if file is None else Stat(file.size, digest(file.size, file.created))


def _stat_cached(filesystem: Any, path: str) -> Stat:
    """Download a copy, and measure it. fsspec keeps a download that failed, and takes any failure for absence."""
    try:
        with filesystem.open(path, "rb") as file:
            return Stat(file.seek(0, os.SEEK_END))
    except FileNotFoundError:
        _evict(filesystem, path)
    except Exception:
        _evict(filesystem, path)
        raise
    _stat(filesystem.fs, path)
    raise ConnectionError("the object exists, but the cache did not get it")


def _find(filesystem: Any, folder: str, detail: bool) -> list[Mapping[str, Any]]:
    return [info for info in filesystem.find(folder, detail=detail).values() if info["type"] != "directory"]


def _evict(filesystem: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        if not is_a(filesystem, "SimpleCacheFileSystem"):
            filesystem.pop_from_cache(path)
        elif copy_path := filesystem._check_file(path):
            os.unlink(copy_path)


class FileSystemStore(ForeignStore):
    """A folder of a file system, given by a URL or chain with its options, or by the file system and a path."""

    def __init__(self, path: str, options: Mapping[str, Any], filesystem: Any = None) -> None:
        self._path, self._given = path, filesystem
        self._options: dict[str, Any] = dict(options)
        self._made_in = os.getpid()
        self._filesystems = LocalToProcess[tuple[Any, str]]()

    @property
    def name(self) -> str:
        return public(self._given.unstrip_protocol(self._path) if self._given else self._path).rstrip("/")

    @cached_property
    def identity(self) -> Hashable:
        return self.name, digest(self._path, self._options, self._given and self._given.storage_args)

    def lock_name(self, key: str) -> Hashable:
        return FileSystemStore, re.sub("/+", "/", f"{self.name}/{key}")

    def _open(self) -> tuple[Any, str]:
        if self._given is None:
            import fsspec

            filesystem, root = fsspec.core.url_to_fs(self._path, **self._options)
        else:  # a copy is built anew from its arguments, which a forked child needs
            filesystem, root = self._given if self._made_in == os.getpid() else copy.deepcopy(self._given), self._path
        return filesystem, f"{root.rstrip('/')}/" if root else ""

    def opened(self) -> tuple[Any, str]:
        """Return the file system and the root in it, with a failure to open reported as any other."""
        return self.call("", partial(self._filesystems.get, self._open))

    def parent(self) -> tuple[Store, str] | None:
        root = self.opened()[1]
        above, slash, name = root.removesuffix("/").rpartition("/")
        if not slash or "://" in root:  # a bucket, or a web server
            return None
        links = self._path.split("::")
        for number, link in enumerate(links):
            if (link := link.rstrip("/")).endswith(f"/{name}"):
                links[number] = link.removesuffix(f"/{name}" if above else name)
                store = copy.copy(self)
                store._path, store._filesystems = "::".join(links), LocalToProcess()
                vars(store).pop("identity", None)
                return store, name
        return None

    @contextmanager
    def _at(self, key: str) -> Iterator[tuple[Any, str]]:
        filesystem, root = self._filesystems.get(self._open)
        lock: AbstractContextManager[object] = nullcontext()
        if is_a(filesystem, "SimpleCacheFileSystem"):
            lock = key_lock((id(filesystem), root + key))
        elif _takes_one_thread(filesystem):
            lock = key_lock(id(filesystem))
        with lock:
            yield filesystem, root + key

    def task_group(self) -> TaskGroup:
        filesystem, _ = self.opened()
        return TaskGroup(1) if _takes_one_thread(filesystem) else super().task_group()

    def stats(self, keys: Sequence[str], pause: Pause) -> list[Stat | None]:
        return [self.call(key, partial(self._stat, key), pause) for key in keys]

    def gets(self, spans: Sequence[tuple[str, Span]], pause: Pause) -> list[Buffer | None]:
        return [self.call(key, partial(self._get, key, span), pause) for key, span in spans]

    def _stat(self, key: str) -> Stat | None:
        with self._at(key) as (filesystem, path):
            if is_a(filesystem, "ReferenceFileSystem"):
                return _stat_reference(filesystem, path)
            if type(filesystem).__name__ == "MemoryFileSystem":
                return _stat_in_memory(filesystem, path)
            with unless_absent():
                return (
                    _stat_cached(filesystem, path) if is_a(filesystem, "CachingFileSystem") else _stat(filesystem, path)
                )
        return None

    def _get(self, key: str, span: Span) -> Buffer | None:
        with self._at(key) as (filesystem, path), unless_absent():
            return filesystem.cat_file(path, start=span[0], end=span[1]) if span else filesystem.cat_file(path)
        return None

    def put(self, key: str, data: bytes | None) -> None:
        with self._at(key) as (filesystem, path):
            if data is None:
                with unless_absent():
                    filesystem.rm_file(path)
            else:
                try:
                    filesystem.pipe_file(path, data)
                except FileNotFoundError:  # it has real folders
                    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
                    filesystem.pipe_file(path, data)
            if is_a(filesystem, "CachingFileSystem"):
                _evict(filesystem, path)

    def delete_tree(self, prefix: str, durable: bool = True) -> None:
        """Where there are real folders, hidden ones go too."""
        super().delete_tree(prefix, durable)
        if is_hidden(prefix):
            with self._at(prefix[:-1]) as (filesystem, path), suppress(Exception):
                if filesystem.isdir(path):
                    filesystem.rm(path, recursive=True)
                filesystem.rmdir(posixpath.dirname(path))

    def _listing(self, prefix: str, finds: bool = False) -> Listing:
        def attempt() -> Listing:
            with self._at(prefix) as (filesystem, path):
                return listing_under(path, partial(_find, filesystem) if finds else filesystem.ls, filesystem)

        check_prefix(prefix)
        return self.call(prefix, attempt)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        listing = self._listing(prefix)
        folders = {name for name, info in listing.items() if info["type"] == "directory"}
        return sorted(listing.keys() - folders), sorted(folders)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        filesystem, _ = self.opened()
        yield from walk(partial(self._listing, finds=has_own_find(filesystem)), prefix)
