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

from benchmarks.results import ZARR_BEST, ZARR_DEFAULT
from zarr_gpu.threads import core_count, parallel_map

LIBRARIES = ("zarr-python", "zarrs", "tensorstore")
# Requests that a peer may have in flight. tensorstore's default is 32.
REMOTE_CONCURRENCY = 128
# zarr-python's defaults.
ZARR_CONCURRENCY = 10
ZARR_PIPELINE = "zarr.core.codec_pipeline.BatchedCodecPipeline"


@dataclass(frozen=True)
class Location:
    """An array or group: a local folder, or a URL. S3 has `storage_options`, in s3fs's spelling."""

    url: str
    zarr_format: int = 3
    storage_options: dict[str, Any] | None = None

    @property
    def is_remote(self) -> bool:
        return "://" in self.url


def indexed(array: Any, indexer: str) -> Any:
    """`array.oindex`, `array.vindex`, or with no name the array."""
    return getattr(array, indexer) if indexer else array


class Peer(ABC):
    """One library with one choice of settings. Nothing caches decoded data."""

    library: str
    setting: str
    #: Whether `read` can fill an array of another type.
    casts = True

    def suits(self, location: Location) -> bool:
        return True

    @abstractmethod
    def open(self, location: Location, writable: bool = False, durable: bool = False) -> Any: ...

    @abstractmethod
    def read(self, array: Any, selections: Sequence[Any], outs: Sequence[np.ndarray]) -> None:
        """Reads all the selections at once, each into its own array."""

    @abstractmethod
    def index(self, array: Any, indexer: str, key: Any) -> np.ndarray:
        """`indexed(array, indexer)[key]`."""

    @abstractmethod
    def assign(self, array: Any, indexer: str, key: Any, values: np.ndarray) -> None: ...

    @abstractmethod
    def append(self, array: Any, values: np.ndarray) -> None: ...

    @abstractmethod
    def flush(self, location: Location) -> None:
        """Makes writes durable, for a library that has no setting for it."""

    @abstractmethod
    def open_arrays(self, group: Location, names: Sequence[str], consolidated: bool) -> dict[str, Any]:
        """Every array under the group, by path. `names` is for a library that cannot list them."""


class ZarrPython(Peer):
    """zarr-python with one of its codec pipelines, or with that of zarrs."""

    def __init__(self, library: str, setting: str, pipeline: str) -> None:
        import zarr.buffer.cpu

        self.library, self.setting, self._pipeline, self._zarr = library, setting, pipeline, zarr
        self.casts = library != "zarrs"

    def suits(self, location: Location) -> bool:
        if location.is_remote:
            return find_spec("obstore") is not None
        is_default = (self._pipeline, self._concurrency(remote=False)) == (ZARR_PIPELINE, ZARR_CONCURRENCY)
        return self.library == ZARR_DEFAULT or not is_default  # or the same would be timed twice

    def _concurrency(self, remote: bool) -> int:
        if self.library == ZARR_DEFAULT:
            return ZARR_CONCURRENCY
        return REMOTE_CONCURRENCY if remote else max(ZARR_CONCURRENCY, 2 * core_count())

    def configure(self, remote: bool) -> None:
        """For the whole process: some settings are read on opening, some on reading, and on any thread."""
        self._zarr.config.set({"codec_pipeline.path": self._pipeline, "async.concurrency": self._concurrency(remote)})

    def _store(self, location: Location) -> Any:
        if not location.is_remote:
            return location.url
        from obstore.store import from_url  # several times faster than fsspec's clients

        store = from_url(location.url, client_options={"allow_http": True}, **_s3_settings(location))
        return self._zarr.storage.ObjectStore(store, read_only=True)

    def open(self, location: Location, writable: bool = False, durable: bool = False) -> Any:
        self.configure(location.is_remote)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Successfully reconstructed a store")  # zarrs, of every obstore
            mode = "r+" if writable else "r"
            return self._zarr.open_array(self._store(location), mode=mode, zarr_format=location.zarr_format)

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
        if self.library == "zarrs" and array.order == "F":  # it refuses the result that zarr-python would make
            out = np.empty_like(np.broadcast_to(0, array.shape)[key], array.dtype, order="C")
            self.read(array, [key], [out])
            return out
        return indexed(array, indexer)[key]

    def assign(self, array: Any, indexer: str, key: Any, values: np.ndarray) -> None:
        indexed(array, indexer)[key] = values

    def append(self, array: Any, values: np.ndarray) -> None:
        array.append(values)

    def flush(self, location: Location) -> None:
        parallel_map(_fsync, [Path(location.url), *Path(location.url).rglob("*")], threads=4 * core_count())

    def open_arrays(self, group: Location, names: Sequence[str], consolidated: bool) -> dict[str, Any]:
        self.configure(remote=False)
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

    def _context(self, durable: bool = False) -> Any:
        limit = {"limit": REMOTE_CONCURRENCY}
        return self._ts.Context(
            {"file_io_sync": durable, "http_request_concurrency": limit, "s3_request_concurrency": limit}
        )

    def _batch(self) -> AbstractContextManager[Any]:
        return self._ts.Batch() if self._batched else nullcontext()

    def open(self, location: Location, writable: bool = False, durable: bool = False) -> Any:
        return self._open(location, self._context(durable)).result()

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
            values = indexed(array, indexer)[key].read(batch=batch)
        return values.result()

    def assign(self, array: Any, indexer: str, key: Any, values: Any) -> None:
        with self._ts.Transaction() if self._batched else nullcontext() as transaction:
            part = indexed(array.with_transaction(transaction), indexer)[key]
            part.write(values, can_reference_source_data_indefinitely=True).result()

    def append(self, array: Any, values: np.ndarray) -> None:
        length, *others = array.shape
        longer = array.resize(exclusive_max=[length + len(values), *others], expand_only=True).result()
        self.assign(longer, "", slice(length, None), values)

    def flush(self, location: Location) -> None:
        """`open` has seen to it."""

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


def installed_peers(libraries: Sequence[str] = LIBRARIES) -> list[Peer]:
    peers: list[Peer] = []
    if find_spec("zarr"):
        from zarr.core import codec_pipeline

        peers += [ZarrPython(ZARR_DEFAULT, "", ZARR_PIPELINE), ZarrPython(ZARR_BEST, "more requests", ZARR_PIPELINE)]
        if hasattr(codec_pipeline, "FusedCodecPipeline"):  # not in older releases
            peers.append(ZarrPython(ZARR_BEST, "fused", f"{codec_pipeline.__name__}.FusedCodecPipeline"))
    if find_spec("zarrs"):
        peers.append(ZarrPython("zarrs", "", "zarrs.ZarrsCodecPipeline"))
    if find_spec("tensorstore"):
        peers += [Tensorstore(batched=False), Tensorstore(batched=True)]
    return [peer for peer in peers if peer.library.partition(",")[0] in libraries]


def strongest(peers: Sequence[Peer]) -> list[Peer]:
    """Leaves zarr-python only its last setting, the fused pipeline where it has one."""
    weaker = [peer for peer in peers if peer.library in (ZARR_DEFAULT, ZARR_BEST)][:-1]
    return [peer for peer in peers if peer not in weaker]
