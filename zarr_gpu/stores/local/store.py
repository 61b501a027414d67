"""A store that is a folder of files, and its variant for GPUDirect Storage."""

import copy
import errno
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Self, cast

from zarr_gpu.cuda.storage import DeviceBytes, read_ranges, write_range
from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import (
    DOCUMENT_NAMES,
    HIDDEN_SUFFIX,
    Answers,
    ByteRanges,
    Parts,
    Reader,
    Store,
    Writer,
    check_keys,
    check_prefix,
)
from zarr_gpu.stores.filling import Copy, Filling
from zarr_gpu.stores.local import files, mounts
from zarr_gpu.stores.local.reader import LocalReader
from zarr_gpu.stores.local.writer import LocalWriter, SequentialWriter, remove_if_empty, reporting, sync_folders
from zarr_gpu.tables import Bytes
from zarr_gpu.threads import core_count, parallel_map


class LocalStore(Store):
    """A folder of files. Passing a path as `store` gives one of these.

    Parameters
    ----------
    path : str or path-like
        The folder, which is made at the first write. A relative path, `~` and links are resolved now.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> store = zg.LocalStore("data.zarr")
    >>> zg.create_array(store, data=[1, 2, 3])[1:].tolist()
    [2, 3]
    """

    # The kernel copies about this much in the time that one more read takes.
    gap_bytes = 4 * KiB

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._move_to(os.path.realpath(os.path.expanduser(path)))

    def _move_to(self, folder: str) -> None:
        self._root = folder
        # With no rename and no link, nodes are built there as in an object store.
        self.holds_files = mounts.kind_at(folder) != "mountpoint-s3"

    @property
    def root(self) -> Path:
        """The folder's absolute path."""
        return Path(self._root)

    @property
    def name(self) -> str:
        return self._root

    @property
    def identity(self) -> Hashable:
        return self._root

    def address(self) -> Hashable | None:
        return self._root

    def at(self, folder: str) -> Self:
        """Return a store of the same kind in another folder, which has an absolute path."""
        other = copy.copy(self)
        other._move_to(folder)
        return other

    def stamp(self, key: str) -> Hashable | None:
        return files.stamp(f"{self._root}/{key}")

    def snapshot(self) -> AbstractContextManager[Reader]:
        return LocalReader(self._root)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        return LocalReader(self._root).fetch(requests, buffer, threads)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        check_keys(keys)
        known_folders: set[str] = set()
        return [self._read(key, limit_bytes, known_folders) for key in keys]

    def _read(self, key: str, limit_bytes: int, known_folders: set[str]) -> bytes | None:
        """Unlike a chunk, metadata is looked for where there may be no store, or under a stray file."""
        path = f"{self._root}/{key}"
        try:
            if (descriptor := files.open_descriptor(path)) is None:
                files.absent_folder_of(path, "", known_folders)
                return None
            try:
                return files.read_whole(descriptor, key, limit_bytes)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG):
                return None
            raise files.failure(path, error) from None

    def _folder(self, prefix: str) -> str:
        check_prefix(prefix)
        return f"{self._root}/{prefix.removesuffix('/')}" if prefix else self._root

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        folder = self._folder(prefix)
        objects, folders = list[str](), list[str]()
        with reporting(folder):
            for entry in _entries(folder):
                if not entry.name.endswith(HIDDEN_SUFFIX):
                    (folders if entry.is_dir() else objects).append(entry.name)
        return sorted(objects), sorted(folders)

    def _list_statuses(self, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
        folder = self._folder(prefix)
        with reporting(folder):
            for key, entry in _walk(folder, prefix, frozenset()):
                try:
                    yield key, entry.stat(follow_symlinks=entry.is_file())
                except FileNotFoundError:  # deleted since
                    continue

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((key, status.st_size) for key, status in self._list_statuses(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((key, (status.st_size, status.st_mtime_ns)) for key, status in self._list_statuses(prefix))

    def list_keys(self, prefix: str) -> Iterator[str]:
        folder = self._folder(prefix)
        with reporting(folder):
            for key, _ in _walk(folder, prefix, frozenset()):
                yield key

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return LocalWriter(self._root, durable) if self.holds_files else nullcontext(SequentialWriter(self))

    def delete_tree(self, prefix: str, durable: bool = True) -> None:
        """Delete every file under `prefix`. Links are removed and not followed. The store's own folder stays."""
        folder = self._folder(prefix)
        if not self.holds_files:  # a folder there goes with its last file
            super().delete_tree(prefix, durable)
            for parent, _, _ in os.walk(folder, topdown=False) if prefix else ():
                remove_if_empty(parent)
            return
        with reporting(folder):
            if os.path.islink(folder):
                os.unlink(folder)
            elif os.path.isdir(folder):
                _empty(folder, core_count())
                if prefix:
                    os.rmdir(folder)
        if durable:
            sync_folders({os.path.dirname(folder) if prefix else folder})


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _walk(folder: str, prefix: str, links: frozenset[int]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each file's key and entry. Links to folders are followed, as reads do, but none twice on one path."""
    for entry in _entries(folder):
        if entry.name.endswith(HIDDEN_SUFFIX):
            continue
        if not entry.is_dir():
            yield prefix + entry.name, entry
        elif not entry.is_symlink():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", links)
        elif entry.inode() not in links:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", links | {entry.inode()})


def _empty(folder: str, threads: int) -> None:
    """Delete all in a folder. Metadata goes first, so that what an interruption leaves passes for no node."""
    entries = _entries(folder)
    each = threads // max(1, sum(entry.is_dir(follow_symlinks=False) for entry in entries))

    def remove(entry: os.DirEntry[str]) -> None:
        with suppress(FileNotFoundError):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry)
            else:
                _empty(entry.path, max(1, each))
                os.rmdir(entry)

    parallel_map(remove, [entry for entry in entries if entry.name in DOCUMENT_NAMES], 1)
    parallel_map(remove, [entry for entry in entries if entry.name not in DOCUMENT_NAMES], threads)


class GpuDirectStore(LocalStore):
    """A folder whose files move to and from GPU memory by GPUDirect Storage, through kvikio.

    Only what the GPU decodes or encodes takes that way. In all else it is a `LocalStore`.

    Parameters
    ----------
    path : str or path-like
        The folder, as for `LocalStore`.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> store = zg.GpuDirectStore("scan.zarr")
    >>> zg.create_array(store, data=[1, 2, 3])[1:].tolist()
    [2, 3]
    """

    def _move_to(self, folder: str) -> None:
        super()._move_to(folder)
        self.takes_device_bytes = self.holds_files

    def snapshot(self) -> AbstractContextManager[Reader]:
        return _DirectReader(self._root)

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        return _DirectReader(self._root).fetch(requests, buffer, threads)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return _DirectWriter(self._root, durable) if self.holds_files else super().writing(durable)


class _DirectReader(LocalReader):
    def fetch(self, requests: ByteRanges, buffer: Bytes | DeviceBytes, threads: int = 1) -> Answers:
        if not isinstance(buffer, DeviceBytes):
            return super().fetch(requests, buffer, threads)
        keys = requests.keys
        check_keys(keys)
        filling, each = Filling(requests, cast(Bytes, buffer)), -(-threads // max(len(keys), 1))
        parallel_map(lambda index: self._fetch_key(keys[index], index, filling, each), range(len(keys)), threads)
        return filling.answers()

    def _copy(self, descriptor: int, copies: Sequence[tuple[int, Any]], threads: int) -> None:
        if isinstance(copies[0][1], DeviceBytes):
            read_ranges(descriptor, copies, threads)
        else:
            super()._copy(descriptor, cast(Sequence[Copy], copies), threads)


class _DirectWriter(LocalWriter):
    def write_at(self, descriptor: int, parts: Parts, position: int) -> int:
        for on_device, run in groupby(parts, lambda part: isinstance(part, DeviceBytes)):
            if not on_device:
                position = super().write_at(descriptor, list(run), position)
                continue
            for part in run:
                write_range(descriptor, position, cast(DeviceBytes, part))
                position += len(part)
        return position
