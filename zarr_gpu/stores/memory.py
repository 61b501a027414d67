"""A store in host memory."""

import itertools
import zlib
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from zarr_gpu.stores.base import Answers, ByteRanges, Parts, Reader, Store, Writer, check_size, children
from zarr_gpu.stores.filling import Copy, Filling, copy_from_memory
from zarr_gpu.stores.writers import LockingWriter
from zarr_gpu.tables import Bytes

_versions = itertools.count(1)


class MemoryStore(Store):
    """A store in host memory. Passing `None` or a dict as `store` gives one of these.

    Parameters
    ----------
    objects : mutable mapping, optional
        Keys and their bytes. It is used in place. By default the store has a new dict.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> objects = {}
    >>> _ = zg.create_array(zg.MemoryStore(objects), data=[1, 2, 3])
    >>> sorted(objects)
    ['c/0', 'zarr.json']
    """

    def __init__(self, objects: MutableMapping[str, Any] | None = None) -> None:
        self.objects: MutableMapping[str, Any] = {} if objects is None else objects
        # Holding a value keeps its identity from being reused, so a change behind our back is noticed.
        self._seen: dict[str, tuple[bytes, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.objects,)

    @property
    def name(self) -> str:
        return f"memory:{id(self.objects):x}"

    @property
    def identity(self) -> Hashable:
        return id(self.objects)

    def _versioned(self, key: str) -> tuple[bytes, int] | None:
        value = self.objects.get(key)
        if value is None:
            self._seen.pop(key, None)
            return None
        if not (isinstance(value, bytes) and isinstance(self.objects, dict)):
            data = _as_bytes(value)  # may change in place, or be made anew for each look-up
            return data, hash(data) or 1
        seen = self._seen.get(key)
        if seen is None or seen[0] is not value:
            seen = self._seen[key] = value, next(_versions)
        return seen

    def stamp(self, key: str) -> Hashable | None:
        """Return the bytes themselves, which compare at once while they are the same object."""
        value = dict.get(self.objects, key) if isinstance(self.objects, dict) else None
        return value if isinstance(value, bytes) else None

    def snapshot(self) -> AbstractContextManager[Reader]:
        return nullcontext(_Snapshot(self))

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        return _Snapshot(self).fetch(requests, buffer, threads)

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        values = [None if (value := self.objects.get(key)) is None else _as_bytes(value) for key in keys]
        for key, value in zip(keys, values, strict=True):
            check_size(key, len(value or b""), limit_bytes)
        return values

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return children(list(self.objects), prefix)

    def _list_contents(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        for key in self.list_keys(prefix):
            if (value := self.objects.get(key)) is not None:
                yield key, _as_bytes(value)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((key, len(data)) for key, data in self._list_contents(prefix))

    def list_versions(self, prefix: str) -> Iterator[tuple[str, object]]:
        return ((key, zlib.crc32(data)) for key, data in self._list_contents(prefix))

    def list_keys(self, prefix: str) -> Iterator[str]:
        return iter([key for key in list(self.objects) if key.startswith(prefix)])

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        writable = isinstance(self.objects, MutableMapping)
        return nullcontext(_MemoryWriter(self)) if writable else super().writing(durable)


def _as_bytes(value: Any) -> bytes:
    """A dict that zarr-python filled holds its Buffer objects."""
    if isinstance(value, bytes):
        return value
    return value.to_bytes() if hasattr(value, "as_numpy_array") else memoryview(value).tobytes()


class _Snapshot(Reader):
    serves_parts = True

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._held: dict[str, tuple[bytes, int]] = {}

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        filling = Filling(requests, buffer)
        copies: list[tuple[Bytes, list[Copy]]] = []
        for index, key in enumerate(requests.keys):
            found = self._held.get(key) or self._store._versioned(key)
            if found is None:
                filling.missing(index)
                continue
            data, version = self._held.setdefault(key, found) if filling.is_ranged(index) else found
            copies.append((np.frombuffer(data, np.uint8), filling.found(index, len(data), version, settled=True)))
        copy_from_memory(copies, threads)
        return filling.answers()


class _MemoryWriter(LockingWriter):
    _store: MemoryStore

    def _put(self, key: str, parts: Parts | None) -> None:
        if parts is None:
            self._store.objects.pop(key, None)
        else:
            self._store.objects[key] = b"".join(parts)
        self._store._seen.pop(key, None)
