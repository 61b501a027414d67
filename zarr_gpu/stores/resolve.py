"""Turns whatever a user passes as `store` into a `Store`."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote, unquote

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
_SCHEMES = {
    "S3FileSystem": "s3://",
    "GCSFileSystem": "gs://",
    "ExtendedGcsFileSystem": "gs://",
    "AzureBlobFileSystem": "az://",
    "HfFileSystem": "hf://",
    "HTTPFileSystem": "",
}
# A subclass in one of these packages is the same file system under a new name. Anyone else's may behave otherwise.
_FILESYSTEM_PACKAGES = ("s3fs", "gcsfs", "adlfs")
# What zarr-python's FsspecStore takes for a missing key by default.
_ABSENCE_ERRORS = frozenset({FileNotFoundError, IsADirectoryError, NotADirectoryError})
# The last segment of a URL pipeline may be one of these, with the path of a node.
_PIPELINE_FORMATS = {"zarr": None, "zarr2": 2, "zarr3": 3}


def open_store(store: Any, *, writable: bool = False, storage_options: Mapping[str, Any] | None = None) -> Store:
    """Return the store for a path, a URL, a mapping or another library's store. None gives a new one in memory."""
    if _is_instance(store, "zarr.storage", "URLPipeline"):
        return _open_pipeline(store, writable, storage_options)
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


def format_named_by(store: Any, zarr_format: Any) -> Any:
    """Return the format that a `URLPipeline` ends in, as `zarr2:`, or else `zarr_format`."""
    named = None
    if _is_instance(store, "zarr.storage", "URLPipeline"):
        named = _PIPELINE_FORMATS.get(store.segments[-1].scheme)
    if named and zarr_format not in (None, named):
        raise ValueError(f"zarr_format={zarr_format} contradicts the URL pipeline, which ends in zarr{named}:")
    return named or zarr_format


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test without importing the module: nothing is an instance of a class that has not been loaded."""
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
    path, separator, query = url.partition("?")
    return path, separator + query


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


def _open_pipeline(pipeline: Any, writable: bool, options: Mapping[str, Any] | None) -> Store:
    """Open a folder or a zip file at a URL directly. Any other pipeline is left to zarr-python's adapters."""
    from zarr_gpu.stores.remote.zarr_adapter import resolve_pipeline

    root, *rest = pipeline.segments
    node = rest.pop().body if rest and rest[-1].scheme in _PIPELINE_FORMATS else ""
    is_zip = [(segment.scheme, segment.query) for segment in rest] == [("zip", None)]
    url, query = _split_query(root.url)
    if root.scheme == "file" and not query:
        url = re.sub(r"^file:(//(localhost)?)?(?=/)", "", url)
    is_ours = url.startswith(("/", "http://", "https://", "hf://", "s3://", "gs://", "az://"))
    if not is_ours or (rest and not is_zip):
        return open_store(resolve_pipeline(pipeline, writable, options), writable=writable)
    folder = "/".join(name for name in f"{rest[0].body if is_zip else ''}/{node}".split("/") if name)
    if is_zip:
        is_local = url.startswith("/")
        return ZipStore(url, root=folder) if is_local else _open_remote_zip(url + query, folder, options or {})
    folder = quote(folder) if url.startswith("http") else folder
    return open_store((f"{url.rstrip('/')}/{folder}" if folder else url) + query, storage_options=options)


def _scheme_of(filesystem: Any) -> str | None:
    kind = type(filesystem)
    kinds = kind.__mro__ if kind.__module__.partition(".")[0] in _FILESYSTEM_PACKAGES else [kind]
    return next((_SCHEMES[each.__name__] for each in kinds if each.__name__ in _SCHEMES), None)


def _own_store_for(filesystem: Any, path: str, **more_options: bool) -> Store | None:
    from zarr_gpu.stores.remote.urls import own_store

    filesystem = getattr(filesystem, "sync_fs", filesystem)  # zarr-python wraps those that are not asynchronous
    if type(filesystem).__name__ == "LocalFileSystem":
        return LocalStore(filesystem._strip_protocol(path))
    if (scheme := _scheme_of(filesystem)) is None or filesystem.storage_args:
        return None
    return own_store(path if "://" in path else scheme + path, {**filesystem.storage_options, **more_options})


def _open_filesystem(filesystem: Any, path: str) -> Store:
    from zarr_gpu.stores.remote.filesystem import FileSystemStore

    return _own_store_for(filesystem, path) or FileSystemStore(path, filesystem.storage_options, filesystem)


def _open_zarr_store(store: Any, path: str, writable: bool) -> Store:
    """zarr-python's stores of files and URLs are swapped for ours, which are faster and lose no concurrent write."""
    from zarr import storage

    from zarr_gpu.stores.remote.zarr_adapter import ZarrAdapter, zip_file_of

    adapter = ZarrAdapter(store, path)
    if writable and store.read_only:
        raise ReadOnlyError(f"{adapter.name} was opened read-only")
    if type(store) is storage.LocalStore:
        return LocalStore(store.root / path)
    if type(store).__name__ == "ObjectStore" and _is_instance(store.store, "obstore.store", "LocalStore"):
        return LocalStore(os.path.join(store.store.prefix or "/", path))
    if file := zip_file_of(store):
        return ZipStore(file, root=path)
    if type(store) is storage.FsspecStore:
        folder = f"{store.path.rstrip('/')}/{path}" if path else store.path
        # Only the store itself can tell the other errors that its user takes for missing keys, or for errors.
        if not (differences := _ABSENCE_ERRORS.symmetric_difference(store.allowed_exceptions)):
            return _own_store_for(store.fs, folder) or adapter
        if differences == {PermissionError} and _scheme_of(store.fs) == "s3://":
            return _own_store_for(store.fs, folder, missing_on_403=True) or adapter
    return adapter
