"""From whatever a user passes as `store` to a `Store`."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from zarr_gpu.stores.base import Store
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.memory import MemoryStore


def open_store(store: Any, *, writable: bool = False, storage_options: Mapping[str, Any] | None = None) -> Store:
    """Touches no storage. None gives a new store in memory."""
    if isinstance(store, Store):
        return store
    if store is None or isinstance(store, MutableMapping):
        return MemoryStore(store)
    if isinstance(store, str | os.PathLike):
        return LocalStore(store)
    raise TypeError(f"a store is a path, a URL, a mapping or a store object, not {type(store).__name__}")
