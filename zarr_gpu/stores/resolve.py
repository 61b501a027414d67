"""From whatever a user passes as `store` to a `Store`."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import unquote

from zarr_gpu.errors import ReadOnlyError
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.stores.zip import ZipStore

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+_-]*(://|::)")
_IN_ZIP = re.compile(r"zip(?:://(.*?))?::(.+)", re.DOTALL)
# OME-Zarr names its zip files .ozx.
_ZIP_PART = re.compile(r"(.*/)([^/]+?\.(?:zip|ozx))(/.*)?", re.DOTALL | re.IGNORECASE)
# Some servers unpack a .zip file as they serve it, so only an .ozx file may be followed by a folder in it.
_ZIP_AT_URL = re.compile(r"(.*[.]zip)|(.*?://(?:.*/)?[^/]+?[.]ozx)(/.*)?", re.DOTALL | re.IGNORECASE)
# fsspec's file systems that we have our own client for.
_SCHEMES = {"S3FileSystem": "s3://", "GCSFileSystem": "gs://", "AzureBlobFileSystem": "az://", "HTTPFileSystem": ""}


def open_store(store: Any, *, writable: bool = False, storage_options: Mapping[str, Any] | None = None) -> Store:
    """Reads and writes no object. None gives a new store in memory."""
    if isinstance(store, str) and _URL.match(store):
        return _open_url(store, storage_options or {})
    if storage_options:
        raise TypeError("storage_options are for a store that is given as a URL")
    if isinstance(store, Store):
        return store
    if _is_instance(store, "zarr.storage", "StorePath"):
        return _open_zarr_store(store.store, store.path, writable)
    if _is_instance(store, "zarr.abc.store", "Store"):
        return _open_zarr_store(store, "", writable)
    if _is_instance(store, "fsspec.mapping", "FSMap"):
        return _open_filesystem(store.fs, store.root)
    if _is_instance(store, "upath", "UPath") and store.protocol:
        return _open_url(str(store), store.storage_options)
    if isinstance(store, str | os.PathLike):
        return _open_path(os.fsdecode(store))
    if store is None or isinstance(store, Mapping):
        return MemoryStore(cast(Any, store))
    raise TypeError(f"a store is a path, a URL, a mapping or a store object, not {type(store).__name__}")


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: nothing is an instance of a class that has not been loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _open_path(path: str) -> Store:
    """A zip file may be named by itself, or on the way to a folder in it."""
    expanded = os.path.expanduser(path)
    if os.path.isdir(expanded):
        return LocalStore(path)
    parts = _ZIP_PART.fullmatch(f"./{expanded}" if not os.path.isabs(expanded) else expanded)
    if parts and not os.path.isdir(parts[1] + parts[2]):
        return ZipStore(parts[1] + parts[2], root=parts[3] or "")
    return ZipStore(path) if _starts_as_zip(expanded) else LocalStore(path)


def _starts_as_zip(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PK\3\4"


def _local_path(url: str) -> str | None:
    if not _URL.match(url):
        return url
    scheme, _, path = url.partition("://")
    if scheme not in ("file", "local"):
        return None
    # Path.as_uri() encodes a name, and fsspec takes one as it is.
    return path if os.path.lexists(path) else unquote(path)


def _open_url(url: str, options: Mapping[str, Any]) -> Store:
    if chain := _IN_ZIP.fullmatch(url):
        root, url = chain[1] or "", chain[2]
        if (path := _local_path(url)) is not None:
            return ZipStore(path, root=root)
        if not _is_chain(url):
            options = options.get(
                url.partition("://")[0], {name: value for name, value in options.items() if name != "zip"}
            )
        return _open_remote_zip(url, root, options)
    if (path := _local_path(url)) is not None:
        return _open_path(path)
    path, query = _split_query(url)
    if not _is_chain(url) and (parts := _ZIP_AT_URL.fullmatch(path)):
        root = unquote(parts[3] or "") if re.match(r"https?://", path) else parts[3] or ""
        return _open_remote_zip((parts[1] or parts[2]) + query, root, options)
    return _open_remote(url, options)


def _is_chain(url: str) -> bool:
    return "::" in re.sub(r"\[[0-9a-fA-F:.]+\]", "", url.partition("?")[0])  # an IPv6 address is none


def _split_query(url: str) -> tuple[str, str]:
    path, mark, query = url.partition("?")
    return path, mark + query


def _open_remote_zip(url: str, root: str, options: Mapping[str, Any]) -> Store:
    path, query = _split_query(url)
    folder, _, key = path.rpartition("/")
    folder += "/" if folder.endswith(":/") else ""
    key = unquote(key) if re.search(r"https?://", path) else key
    return ZipStore(key, within=_open_remote(folder + query, options), root=root)


def _open_remote(url: str, options: Mapping[str, Any]) -> Store:
    from zarr_gpu.stores.remote.filesystem import FileSystemStore
    from zarr_gpu.stores.remote.urls import own_store

    return (None if _is_chain(url) else own_store(url, options)) or FileSystemStore(url, options)


def _own_store_for(filesystem: Any, path: str) -> Store | None:
    from zarr_gpu.stores.remote.urls import own_store

    filesystem = getattr(filesystem, "sync_fs", filesystem)  # zarr-python wraps those that are not asynchronous
    kind = type(filesystem).__name__
    if kind == "LocalFileSystem":
        return LocalStore(filesystem._strip_protocol(path))
    if kind not in _SCHEMES or filesystem.storage_args:
        return None
    return own_store(path if "://" in path else _SCHEMES[kind] + path, filesystem.storage_options)


def _open_filesystem(filesystem: Any, path: str) -> Store:
    from zarr_gpu.stores.remote.filesystem import FileSystemStore

    return _own_store_for(filesystem, path) or FileSystemStore(path, filesystem.storage_options, filesystem)


def _open_zarr_store(store: Any, path: str, writable: bool) -> Store:
    """zarr-python's stores of files and URLs are swapped for ours, which are faster and lose no concurrent write."""
    from zarr import storage

    from zarr_gpu.stores.remote.zarr_adapter import ZarrAdapter

    adapter = ZarrAdapter(store, path)
    if writable and store.read_only:
        raise ReadOnlyError(f"{adapter.name} was opened read-only")
    if type(store) is storage.LocalStore:
        return LocalStore(store.root / path)
    if type(store).__name__ == "ObjectStore" and _is_instance(store.store, "obstore.store", "LocalStore"):
        return LocalStore(os.path.join(store.store.prefix or "/", path))
    if type(store) is storage.ZipStore and store.read_only and store.path and store._zmode == "r":
        return ZipStore(store.path, root=path)
    if type(store) is storage.FsspecStore:
        return _own_store_for(store.fs, f"{store.path.rstrip('/')}/{path}" if path else store.path) or adapter
    return adapter
