"""Opening an array in each kind of store, and reading or filling it. zarrs has none of these stores."""

import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import zarr_gpu
from benchmarks.bench import Bench, stored_files
from benchmarks.harness import Row, Trial
from benchmarks.memory import Source
from benchmarks.peers import Location
from benchmarks.results import OURS
from zarr_gpu.limits import MiB


class Medium(ABC):
    """One kind of store, for each library, that starts with a folder's objects."""

    tensorstore_modes: tuple[str, ...] = ()

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    @abstractmethod
    def fill(self, objects: dict[str, bytes]) -> None: ...

    @abstractmethod
    def objects(self) -> dict[str, bytes]: ...

    @abstractmethod
    def for_us(self) -> Any: ...

    @abstractmethod
    def for_zarr(self, writable: bool) -> Any: ...

    def for_tensorstore(self) -> Any:
        raise NotImplementedError


class InMemory(Medium):
    tensorstore_modes = ("r", "r+")

    def fill(self, objects: dict[str, bytes]) -> None:
        self._objects: dict[str, Any] = dict(objects)
        self._kvstore: Any = None

    def objects(self) -> dict[str, bytes]:
        if self._kvstore is not None:
            return {key.decode(): self._kvstore[key] for key in self._kvstore.list().result()}
        return {key: value if isinstance(value, bytes) else value.to_bytes() for key, value in self._objects.items()}

    def for_us(self) -> Any:
        return self._objects

    def for_zarr(self, writable: bool) -> Any:
        from zarr.buffer.cpu import Buffer
        from zarr.storage import MemoryStore

        self._objects |= {key: Buffer.from_bytes(value) for key, value in self._objects.items()}
        return MemoryStore(self._objects)

    def for_tensorstore(self) -> Any:
        from tensorstore import KvStore

        self._kvstore = KvStore.open("memory://").result()
        for key, value in self._objects.items():
            self._kvstore[key] = value
        return self._kvstore


class Zipped(Medium):
    tensorstore_modes = ("r",)

    def fill(self, objects: dict[str, bytes]) -> None:
        with zipfile.ZipFile(self.scratch / "array.zip", "w") as archive:
            for key, value in objects.items():
                archive.writestr(key, value)

    def objects(self) -> dict[str, bytes]:
        with zipfile.ZipFile(self.scratch / "array.zip") as archive:
            return {key: archive.read(key) for key in archive.namelist()}

    def for_us(self) -> Any:
        return self.scratch / "array.zip"

    def for_zarr(self, writable: bool) -> Any:
        from zarr.storage import ZipStore

        return ZipStore(self.scratch / "array.zip", mode="a" if writable else "r")

    def for_tensorstore(self) -> Any:
        from tensorstore import KvStore

        return KvStore.Spec({"driver": "zip", "base": (self.scratch / "array.zip").as_uri()})


class Fsspec(Medium):
    """fsspec's file system in memory, so that the adapters are what is timed."""

    URL = "memory://zarr-gpu-bench"

    def fill(self, objects: dict[str, bytes]) -> None:
        mapper = fsspec.get_mapper(self.URL)
        mapper.clear()
        mapper.update(objects)

    def objects(self) -> dict[str, bytes]:
        return dict(fsspec.get_mapper(self.URL))

    def for_us(self) -> Any:
        return self.URL

    def for_zarr(self, writable: bool) -> Any:
        from zarr.storage import FsspecStore

        return FsspecStore.from_url(self.URL)


def _read_row(kind: type[Medium], bench: Bench, layout: str) -> Row:
    memory, dataset, medium = bench.memory, bench.dataset(layout), kind(Path(bench.target.url))

    def theirs(array: Any) -> Any:
        return memory.from_host(np.asarray(array[...]))

    trials = _trials(bench, medium, _objects(dataset.location), False, lambda array: memory.wait(array[...]), theirs)
    return Row(trials, partial(memory.equal, expected=dataset.values))


def _write_row(kind: type[Medium], bench: Bench, layout: str) -> Row:
    values, medium = bench.values(layout), kind(Path(bench.target.url))
    source = Source(bench.memory, values)

    def ours(array: Any) -> None:
        array[...] = source.array

    def theirs(array: Any) -> None:
        array[...] = source.fetch()

    def is_right(_: None) -> bool:
        objects = medium.objects()
        bench.clear_target()
        fsspec.get_mapper(bench.target.url, auto_mkdir=True).update(objects)
        return bench.holds(bench.target, values)

    return Row(_trials(bench, medium, _objects(bench.empty_target(layout)), True, ours, theirs), is_right)


def _objects(location: Location) -> dict[str, bytes]:
    return {key: path.read_bytes() for key, path in stored_files(location).items()}


def _trials(
    bench: Bench,
    medium: Medium,
    objects: dict[str, bytes],
    writable: bool,
    ours: Callable[[Any], Any],
    theirs: Callable[[Any], Any],
) -> list[Trial]:
    mode, stores = "r+" if writable else "r", []

    def prepare(make_store: Callable[[], Any]) -> None:
        bench.clear_target()
        medium.scratch.mkdir()
        medium.fill(objects)
        stores.append(make_store())

    def run_ours() -> Any:
        return ours(zarr_gpu.open_array(stores.pop(), mode=mode, device=bench.memory.device, durable=False))

    def run_tensorstore() -> Any:
        import tensorstore

        return theirs(tensorstore.open({"driver": "zarr3"}, kvstore=stores.pop()).result())

    def run_zarr() -> Any:
        import zarr

        with closing(stores.pop()) as store:
            return theirs(zarr.open_array(store, mode=mode, zarr_format=3))

    trials = [Trial(OURS, "", run_ours, partial(prepare, medium.for_us))]
    trials += _zarr_python_trials(bench, run_zarr, partial(prepare, partial(medium.for_zarr, writable)))
    if mode in medium.tensorstore_modes and any(peer.library == "tensorstore" for peer in bench.peers):
        trials.append(Trial("tensorstore", "", run_tensorstore, partial(prepare, medium.for_tensorstore)))
    return trials


def _zarr_python_trials(bench: Bench, run: Callable[[], Any], prepare: Callable[[], Any]) -> list[Trial]:
    return [trial for trial in bench.through_zarr({"": run}, prepare) if trial.library != "zarrs"]


def _disk_cache_row(bench: Bench, layout: str, is_filled: bool) -> Row:
    """Beside zarr-python's `CacheStore`. The origin is a local folder, so this is the caches' own cost."""
    memory, dataset, folder = bench.memory, bench.dataset(layout), bench.folder / "disk-cache"

    def ours() -> Any:
        store = zarr_gpu.DiskCache(dataset.location.url, folder, 4 * dataset.values.nbytes + MiB, immutable=True)
        return memory.wait(zarr_gpu.open_array(store, device=memory.device)[...])

    def theirs() -> Any:
        import zarr
        from zarr.experimental.cache_store import CacheStore
        from zarr.storage import LocalStore

        store = CacheStore(LocalStore(dataset.location.url, read_only=True), cache_store=LocalStore(folder))
        return memory.from_host(zarr.open_array(store, mode="r", zarr_format=3)[...])

    def prepare(read: Callable[[], Any]) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if is_filled:
            read()

    trials = [Trial(OURS, "", ours, partial(prepare, ours))]
    if find_spec("zarr") and find_spec("zarr.experimental") and find_spec("zarr.experimental.cache_store"):
        trials += _zarr_python_trials(bench, theirs, partial(prepare, theirs))
    return Row(trials, partial(memory.equal, expected=dataset.values))


WAYS = {
    f"{name} {verb}": partial(make, kind)
    for name, kind in {"memory": InMemory, "zip": Zipped, "fsspec": Fsspec}.items()
    for verb, make in {"read": _read_row, "write": _write_row}.items()
} | {
    "DiskCache miss": partial(_disk_cache_row, is_filled=False),
    "DiskCache hit": partial(_disk_cache_row, is_filled=True),
}
