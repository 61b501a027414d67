"""Opening an array in each kind of store, and reading or filling it. zarrs has none of these stores."""

import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

import zarr_gpu
from benchmarks.bench import Bench, stored_files
from benchmarks.harness import Row, Trial
from benchmarks.memory import Source
from benchmarks.peers import Location
from benchmarks.results import OURS
from zarr_gpu.limits import MiB


class Medium(ABC):
    """One kind of store, for each library, that starts with a folder's objects."""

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


class InMemory(Medium):
    def fill(self, objects: dict[str, bytes]) -> None:
        self._objects: dict[str, Any] = dict(objects)

    def objects(self) -> dict[str, bytes]:
        return {key: value if isinstance(value, bytes) else value.to_bytes() for key, value in self._objects.items()}

    def for_us(self) -> Any:
        return self._objects

    def for_zarr(self, writable: bool) -> Any:
        from zarr.buffer.cpu import Buffer
        from zarr.storage import MemoryStore

        self._objects |= {key: Buffer.from_bytes(value) for key, value in self._objects.items()}
        return MemoryStore(self._objects)


class Zipped(Medium):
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
        return memory.from_host(array[...])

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

    def run_theirs() -> Any:
        import zarr

        with closing(stores.pop()) as store:
            return theirs(zarr.open_array(store, mode=mode, zarr_format=3))

    peers = bench.through_zarr({"": run_theirs}, partial(prepare, partial(medium.for_zarr, writable)))
    return [Trial(OURS, "", run_ours, partial(prepare, medium.for_us)), *(t for t in peers if t.library != "zarrs")]


def _disk_cache_row(bench: Bench, layout: str, is_filled: bool) -> Row:
    """In front of a local folder, so there is no download to save: this is the cache's own cost."""
    memory, dataset, folder = bench.memory, bench.dataset(layout), bench.folder / "disk-cache"

    def read() -> Any:
        store = zarr_gpu.DiskCache(dataset.location.url, folder, 4 * dataset.values.nbytes + MiB, immutable=True)
        return memory.wait(zarr_gpu.open_array(store, device=memory.device)[...])

    def prepare() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if is_filled:
            read()

    return Row([Trial(OURS, "", read, prepare)], partial(memory.equal, expected=dataset.values))


WAYS = {
    f"{name} {verb}": partial(make, kind)
    for name, kind in {"memory": InMemory, "zip": Zipped, "fsspec": Fsspec}.items()
    for verb, make in {"read": _read_row, "write": _write_row}.items()
} | {
    "DiskCache miss": partial(_disk_cache_row, is_filled=False),
    "DiskCache hit": partial(_disk_cache_row, is_filled=True),
}
