"""The store itself."""

import copy
import os
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from zarr_gpu.errors import ReadOnlyError
from zarr_gpu.stores.base import Answers, Requests, Store, Writer
from zarr_gpu.stores.keys import HIDDEN_SUFFIX, check_prefix, children
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.zip.format import Entry
from zarr_gpu.stores.zip.reader import Directory, DirectoryCache, ZipReader
from zarr_gpu.stores.zip.writer import Archive, archive_at, written_directory, zip_writer
from zarr_gpu.tables import Bytes


class ZipStore(Store):
    """The zip file at `path`, or with that key in the store `within`; `root` is a folder inside it.

    The file is whole after every write, so closing is optional. Only a local one can be written.
    """

    def __init__(self, path: str | os.PathLike[str], *, within: Store | None = None, root: str = "") -> None:
        self._key = os.fspath(path)
        if isinstance(within, LocalStore):
            self._key, within = f"{within.root}/{self._key}", None
        if within is None:
            folder, self._key = os.path.split(os.path.realpath(os.path.expanduser(self._key)))
            within = LocalStore(folder)
        self._source: Store = within
        self._path = f"{within.name.removesuffix('/')}/{self._key}"
        self._prefix = f"{root.strip('/')}/" if root.strip("/") else ""
        check_prefix(self._prefix)
        self.concurrency, self.gap_bytes = within.concurrency, within.gap_bytes
        self.recheck_seconds = within.recheck_seconds
        self._cache = DirectoryCache()
        self._archive: Archive | None = None  # keeps the spare file while this store lives

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_archive": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deletes the spare file now, and not when the store is collected. The store can still be used."""
        if self._archive:
            archive_at(self._path).published = None

    def whole(self) -> tuple["ZipStore", str]:
        """The store at the top of the zip file, and this one's path in it."""
        top = copy.copy(self)
        top._prefix = ""
        return top, self._prefix.removesuffix("/")

    @property
    def name(self) -> str:
        return f"{self._path}/{self._prefix}".removesuffix("/")

    @property
    def identity(self) -> Hashable:
        return self._source.identity, self._key, self._prefix

    def address(self) -> Hashable | None:
        return (source := self._source.address()) and (source, self._key, self._prefix)

    @property
    def file(self) -> str:
        """The path or the URL of the zip file."""
        return self._path

    def hidden_name(self, prefix: str, purpose: str) -> str:
        """For a file or a folder beside the zip file that serves the node at `prefix`."""
        node = zlib.crc32(f"{self._key}/{self._prefix}{prefix}".encode(errors="replace"))
        return f".{self._key[:50]}.{node:08x}.{purpose}{HIDDEN_SUFFIX}"

    def stamp(self, key: str) -> Hashable | None:
        return self._source.stamp(self._key)

    def lease_key(self, prefix: str) -> tuple[Store, str]:
        """Beside the file, since each change of an entry rewrites the directory."""
        is_local = isinstance(self._source, LocalStore)
        return (self._source, self.hidden_name(prefix, "lease")) if is_local else super().lease_key(prefix)

    @contextmanager
    def snapshot(self) -> Iterator[ZipReader]:
        with self._source.snapshot() as reader:
            yield ZipReader(self._source, reader, self._key, self._prefix, self._cache, written_directory(self._path))

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        with self.snapshot() as reader:
            return reader.fetch(requests, buffer, threads)

    def _lacks_folder(self) -> bool:
        return isinstance(self._source, LocalStore) and not os.path.lexists(self._source.root)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        if self._lacks_folder():
            return [None] * len(keys)
        with self.snapshot() as reader:
            return reader.read(keys, limit_bytes)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return children(self._entries_under(prefix), self._prefix + prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((key, entry.size) for key, entry in self._files_under(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((key, (entry.size, entry.crc)) for key, entry in self._files_under(prefix))

    def _files_under(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        for name, entry in self._entries_under(prefix).items():
            if not name.endswith("/"):
                yield name[len(self._prefix) :], entry

    def _entries_under(self, prefix: str) -> dict[str, Entry]:
        def entries(directory: Directory) -> dict[str, Entry]:
            return {name: directory.entries[name] for name in directory.names_under(self._prefix + prefix)}

        if self._lacks_folder():
            return {}
        with self.snapshot() as reader:
            return reader.with_directory(entries) or {}

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        if not isinstance(self._source, LocalStore):
            raise ReadOnlyError(f"{self.name} cannot be written to: write a local zip file and upload it")
        self._archive = archive_at(self._path)
        return zip_writer(self, self._archive, self._prefix, durable)
