"""The other libraries, behind one interface, with each setting that may be their fastest."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from zarr_gpu.threads import core_count, parallel_map

# Requests that a peer may have in flight. The defaults are 10 in zarr-python and 32 in tensorstore.
REMOTE_CONCURRENCY = 128


@dataclass(frozen=True)
class Location:
    """An array or group: a local folder, or a URL. S3 has `storage_options`, in s3fs's spelling."""

    url: str
    zarr_format: int = 3
    storage_options: dict[str, Any] | None = None

    @property
    def is_remote(self) -> bool:
        return "://" in self.url


class Peer(ABC):
    """One library with one choice of settings. Nothing caches decoded data."""

    library: str
    setting: str
    #: Whether `read` can fill an array of another type.
    casts = True

    def can_open(self, location: Location) -> bool:
        return True

    @abstractmethod
    def open(self, location: Location) -> Any: ...

    @abstractmethod
    def read(self, array: Any, selections: Sequence[Any], outs: Sequence[np.ndarray]) -> None:
        """Reads all the selections at once, each into its own array."""

    @abstractmethod
    def index(self, array: Any, indexer: str, key: Any) -> np.ndarray:
        """`array.oindex[key]` or `array.vindex[key]`."""

    @abstractmethod
    def write(self, location: Location, values: np.ndarray, durable: bool) -> None:
        """Opens an array that has only its metadata, and fills it."""

    @abstractmethod
    def open_arrays(self, group: Location, names: Sequence[str], consolidated: bool) -> dict[str, Any]:
        """Every array under the group, by path. `names` is for a library that cannot list them."""


class ZarrPython(Peer):
    """zarr-python with one of its codec pipelines, or with that of zarrs."""

    def __init__(self, library: str, setting: str, pipeline: str) -> None:
        import zarr.buffer.cpu

        self.library, self.setting, self._pipeline, self._zarr = library, setting, pipeline, zarr
        self.casts = library != "zarrs"

    def can_open(self, location: Location) -> bool:
        return not location.is_remote or find_spec("obstore") is not None

    def _configured(self, remote: bool) -> AbstractContextManager[Any]:
        concurrency = REMOTE_CONCURRENCY if remote else max(10, 2 * core_count())
        return self._zarr.config.set({"codec_pipeline.path": self._pipeline, "async.concurrency": concurrency})

    def _store(self, location: Location) -> Any:
        if not location.is_remote:
            return location.url
        from obstore.store import from_url  # several times faster than fsspec's clients

        store = from_url(location.url, client_options={"allow_http": True}, **_s3_settings(location))
        return self._zarr.storage.ObjectStore(store, read_only=True)

    def open(self, location: Location) -> Any:
        # Some settings are read on opening and some on reading, so they stay until the next array is opened.
        self._configured(location.is_remote)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Successfully reconstructed a store")  # zarrs, of every obstore
            return self._zarr.open_array(self._store(location), mode="r", zarr_format=location.zarr_format)

    @cached_property
    def _callers(self) -> ThreadPoolExecutor:
        """Calls from these threads run together on zarr-python's event loop."""
        return ThreadPoolExecutor(REMOTE_CONCURRENCY)

    def read(self, array: Any, selections: Sequence[Any], outs: Sequence[np.ndarray]) -> None:
        def read_one(selection: Any, out: np.ndarray) -> None:
            array.get_basic_selection(selection, out=self._zarr.buffer.cpu.NDBuffer.from_numpy_array(out))

        each = map if len(selections) == 1 else self._callers.map
        list(each(read_one, selections, outs))

    def index(self, array: Any, indexer: str, key: Any) -> np.ndarray:
        return getattr(array, indexer)[key]

    def write(self, location: Location, values: np.ndarray, durable: bool) -> None:
        with self._configured(remote=False):
            self._zarr.open_array(location.url, mode="r+", zarr_format=location.zarr_format)[...] = values
        if durable:  # neither library has a setting for it
            paths = [Path(location.url), *Path(location.url).rglob("*")]
            parallel_map(_fsync, paths, threads=4 * core_count())

    def open_arrays(self, group: Location, names: Sequence[str], consolidated: bool) -> dict[str, Any]:
        with self._configured(remote=False):
            members = self._zarr.open_group(group.url, mode="r", use_consolidated=consolidated).members(max_depth=None)
        return {name: member for name, member in members if isinstance(member, self._zarr.Array)}


def _s3_settings(location: Location) -> dict[str, str]:
    """In obstore's spelling."""
    if not (options := location.storage_options):
        return {}
    return {
        "endpoint": options["endpoint_url"],
        "region": options["client_kwargs"]["region_name"],
        "access_key_id": options["key"],
        "secret_access_key": options["secret"],
    }


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Tensorstore(Peer):
    """With `batched`, reads share a batch and writes a transaction."""

    library = "tensorstore"

    def __init__(self, batched: bool) -> None:
        import tensorstore

        self._ts, self._batched, self.setting = tensorstore, batched, "batched" if batched else ""

    def _open(self, location: Location, context: Any, batch: Any = None) -> Any:
        driver = "zarr" if location.zarr_format == 2 else "zarr3"
        return self._ts.open({"driver": driver, "kvstore": _kvstore(location)}, context=context, batch=batch)

    def _context(self, durable: bool = True) -> Any:
        limit = {"limit": REMOTE_CONCURRENCY}
        return self._ts.Context(
            {"file_io_sync": durable, "http_request_concurrency": limit, "s3_request_concurrency": limit}
        )

    def _batch(self) -> AbstractContextManager[Any]:
        return self._ts.Batch() if self._batched else nullcontext()

    def open(self, location: Location) -> Any:
        return self._open(location, self._context()).result()

    def read(self, array: Any, selections: Sequence[Any], outs: Sequence[np.ndarray]) -> None:
        with self._batch() as batch:
            copies = [
                self._ts.array(out, copy=False, write=True).write(array[selection].translate_to[0], batch=batch)
                for selection, out in zip(selections, outs, strict=True)
            ]
        for copy in copies:
            copy.result()

    def index(self, array: Any, indexer: str, key: Any) -> np.ndarray:
        with self._batch() as batch:
            values = getattr(array, indexer)[key].read(batch=batch)
        return values.result()

    def write(self, location: Location, values: np.ndarray, durable: bool) -> None:
        array = self._open(location, self._context(durable)).result()
        with self._ts.Transaction() if self._batched else nullcontext() as transaction:
            array.with_transaction(transaction).write(values, can_reference_source_data_indefinitely=True).result()

    def open_arrays(self, group: Location, names: Sequence[str], consolidated: bool) -> dict[str, Any]:
        context = self._context()
        with self._batch() as batch:
            opening = {name: self._open(Location(f"{group.url}/{name}"), context, batch) for name in names}
        return {name: array.result() for name, array in opening.items()}


def _kvstore(location: Location) -> Any:
    if not location.is_remote:
        return {"driver": "file", "path": location.url}
    if not location.url.startswith("s3://"):
        return location.url
    settings = _s3_settings(location)
    bucket, _, path = location.url.removeprefix("s3://").partition("/")
    return {
        "driver": "s3",
        "bucket": bucket,
        "path": path,
        "endpoint": settings["endpoint"],
        "aws_region": settings["region"],
        # Its default looks for credentials on the network.
        "context": {"aws_credentials": {"type": "environment"}},
    }


def installed_peers() -> list[Peer]:
    peers: list[Peer] = []
    if find_spec("zarr"):
        from zarr.core import codec_pipeline

        for setting in ("Batched", "Fused"):  # older releases have only the first
            if hasattr(codec_pipeline, name := f"{setting}CodecPipeline"):
                peers.append(ZarrPython("zarr-python", setting.lower(), f"{codec_pipeline.__name__}.{name}"))
    if find_spec("zarrs"):
        peers.append(ZarrPython("zarrs", "", "zarrs.ZarrsCodecPipeline"))
    if find_spec("tensorstore"):
        peers += [Tensorstore(batched=False), Tensorstore(batched=True)]
    return peers
