"""What the writers of several stores share: locks among threads, and uploads."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Self

from zarr_gpu.errors import StoreError
from zarr_gpu.stores.base import Buffer, Guard, Parts, Store, Upload, Writer, check_keys
from zarr_gpu.threads import PerProcess


class NoLocksError(StoreError):
    """An existing object cannot be updated, since nothing would keep another process from changing it meanwhile."""


class _Locks:
    """A lock for each name, for as long as a thread holds it or waits for it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks = weakref.WeakValueDictionary[Hashable, threading.Lock]()

    def __getitem__(self, name: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(name, threading.Lock())


_locks = PerProcess(_Locks)


def key_lock(name: Hashable) -> AbstractContextManager[object]:
    """Return the lock with this name, which orders this process's threads."""
    return _locks()[name]


class UploadingWriter(Writer):
    """A writer whose uploads hold a file, or parts on a server. As a context, it aborts those that are left open."""

    def __init__(self) -> None:
        self.uploads: set[Upload] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for upload in list(self.uploads):
            upload.abort()


class BufferedUpload(Upload):
    """Keeps the parts in memory until they are put."""

    def __init__(self, writer: Writer, key: str) -> None:
        self._writer, self._key = writer, key
        self._parts: list[bytes] = []

    def append(self, parts: Parts) -> None:
        self._parts.append(b"".join(parts))

    def commit(self, head: Buffer = b"", guard: Guard | None = None) -> None:
        self._writer.replace(self._key, [head, *self._parts], guard)
        self.abort()

    def abort(self) -> None:
        self._parts.clear()


class LockingWriter(Writer):
    """Orders the changes of each key among this process's threads, and no further."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @abstractmethod
    def _put(self, key: str, parts: Parts | None) -> None:
        """Replace or delete the object, with the key's lock held."""

    def _lock_name(self, key: str) -> Hashable:
        return self._store.identity, key

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        check_keys([key])
        return BufferedUpload(self, key)

    def replace(self, key: str, parts: Parts | None, guard: Guard | None = None) -> None:
        check_keys([key])
        with key_lock(self._lock_name(key)):
            if guard:
                guard()
            self._put(key, parts)

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        check_keys([key])
        with key_lock(self._lock_name(key)):
            self._put(key, change(self._store.read([key], limit_bytes)[0]))
