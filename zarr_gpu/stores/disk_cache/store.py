"""The store itself: its settings, its origin's name, and all that it passes on."""

import errno
import math
import os
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from zarr_gpu.errors import ReadOnlyError
from zarr_gpu.limits import byte_count
from zarr_gpu.stores.base import ANY_VERSION, Answers, Reader, Requests, Store, Writer
from zarr_gpu.stores.disk_cache.entries import Entries
from zarr_gpu.stores.disk_cache.folder import Folder
from zarr_gpu.stores.disk_cache.reader import CachingReader
from zarr_gpu.stores.local.files import failure
from zarr_gpu.stores.local.store import LocalStore
from zarr_gpu.stores.local.writer import reporting
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import Bytes
from zarr_gpu.threads import PerProcess

_process_token = PerProcess(lambda: os.urandom(16))


class DiskCache(Store):
    """Keeps what is read from `store` in `folder`, up to `max_bytes`, for later reads and other processes.

    Each read checks the version of every object that it touches. With `immutable`, the caller promises that the data
    never changes: nothing is checked, and nothing can be written. `label` names the data in place of its address.
    """

    # Less than a block, so that merging ranges never asks for a block that none of them needs.
    gap_bytes = LocalStore.gap_bytes

    def __init__(
        self,
        store: Any,
        folder: str | os.PathLike[str],
        max_bytes: int,
        *,
        immutable: bool = False,
        label: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        max_bytes = byte_count(max_bytes, 1, "max_bytes")
        if not isinstance(immutable, bool):
            raise TypeError(f"immutable must be True or False, not {immutable!r}")
        if label is not None and not (isinstance(label, str) and label):
            raise TypeError(f"label must be a string that is not empty, not {label!r}")
        self.origin = open_store(store, storage_options=storage_options)
        self.concurrency, self.hides_outside_shape = self.origin.concurrency, self.origin.hides_outside_shape
        self.recheck_seconds = math.inf if immutable else self.origin.recheck_seconds
        self._immutable, self._label, self._token = immutable, label, os.urandom(16)
        self._address: Hashable | None = None
        self._has_warned = False
        self._folder = Folder(os.path.realpath(os.path.expanduser(folder)), max_bytes)
        try:
            self._folder.prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise failure(self._folder.path, error) from None

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def identity(self) -> Hashable:
        return self.origin, self._folder.path, self._immutable, self._label

    @property
    def uncached(self) -> Store:
        return self.origin.uncached

    def clear(self) -> None:
        """Deletes all that any cache of this user's has kept in the folder."""
        with reporting(self._folder.path):
            self._folder.clear()

    def _entries(self) -> Entries:
        """The versions of a store without an address mean nothing in another process."""
        address = self._address = self._address or self.origin.address()
        process = None if address or self._immutable else _process_token()
        return Entries(self._folder, (self._label or address or self._token, self._immutable, process))

    def forget(self, keys: Sequence[str]) -> None:
        entries = self._entries()
        for key in keys:
            entries.forget(key)

    def _note_unsettled(self, version: int) -> None:
        if not self._has_warned and (version == ANY_VERSION or not self.origin.settles_versions):
            self._has_warned = True
            advice = "pass immutable=True if its data never changes"
            text = f"DiskCache keeps nothing of {self.name}, which gives no versions to rely on; {advice}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        with self.origin.snapshot() as reader:
            yield CachingReader(self.origin, reader, self._entries(), self._immutable, self._note_unsettled)

    def fetch(self, requests: Requests, buffer: Bytes, threads: int = 1) -> Answers:
        with self.snapshot() as reader:
            return reader.fetch(requests, buffer, threads)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        """Checking a small object costs as much as reading it."""
        if not self._immutable:
            return self.origin.read(keys, limit_bytes)
        entries = self._entries()
        known = entries.documents(keys, limit_bytes)
        if unknown := [key for key in keys if key not in known]:
            new = dict(zip(unknown, self.origin.read(unknown, limit_bytes), strict=True))
            entries.keep_documents(new)
            known |= new
        return [known[key] for key in keys]

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return self.origin.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self.origin.list_sizes(prefix)

    def list_keys(self, prefix: str) -> Iterator[str]:
        return self.origin.list_keys(prefix)

    def _writable_origin(self) -> Store:
        """A write needs nothing of the cache, since it gives its object a new version."""
        if self._immutable:
            raise ReadOnlyError(f"{self.name} cannot be written to through a DiskCache with immutable=True")
        return self.origin

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        return self._writable_origin().writing(durable)

    def delete(self, keys: Sequence[str], durable: bool = True) -> None:
        self._writable_origin().delete(keys, durable)

    def delete_tree(self, prefix: str, durable: bool = True) -> None:
        self._writable_origin().delete_tree(prefix, durable)
