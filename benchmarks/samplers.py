"""The loader suite's rows for weights, foreground, padding and xarray, beside a DataLoader that does the same job.

The DataLoader is handed the positions that the loader has drawn, so its own drawing and its search of a mask are free.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.markdown import byte_size
from benchmarks.memory import to_host
from benchmarks.peers import Location, ZarrPython, installed_peers
from benchmarks.reading import opening_trial
from benchmarks.results import OURS
from benchmarks.workers import dataloader_trial

TABLE, VOLUME, PLANES, FIELDS = "zstd-64K-table", "zstd-256K-sharded", "zstd-32K-sharded", "zstd-1M"
PACKING = {"dtype": "int16", "scale_factor": 2.0**-8, "add_offset": 280.0, "_FillValue": -32768}
# Of each sample, about this many values are kept to be checked.
CHECKED_VALUES = 7
# A DataLoader reads this many batches, and its time is scaled up.
PEER_BATCHES = 8


@dataclass(frozen=True)
class Job:
    """An epoch of `count` samples, as float32."""

    sampler: Callable[[int], Any]  # for a count; its batches have "position"
    count: int
    batch_size: int
    locations: dict[str, Location]
    values: dict[str, np.ndarray]
    read: Callable[[Any, Any], np.ndarray]  # one sample of an array, at a position
    through_xarray: bool = False


@dataclass
class PeerSamples:
    """The map-style dataset that a user of zarr-python would write."""

    peer: tuple[str, str]  # library and setting
    locations: dict[str, Location]
    read: Callable[[Any, Any], np.ndarray]
    through_xarray: bool
    positions: list[Any]

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        peer = next(peer for peer in installed_peers() if (peer.library, peer.setting) == self.peer)
        if not self.through_xarray:
            return {name: peer.open(location) for name, location in self.locations.items()}
        import xarray

        peer.configure(remote=False)
        return {name: xarray.open_zarr(each.url, chunks=None)[name].variable for name, each in self.locations.items()}

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        position = self.positions[number]
        return {name: np.asarray(self.read(array, position), "float32") for name, array in self._arrays.items()}


def cases(bench: Bench) -> Iterator[Case]:
    jobs = {
        "weighted rows": _weighted_rows,
        "weighted windows": _weighted_windows,
        "foreground patches": _foreground_patches,
        "reflected patches": _reflected_patches,
    }
    if find_spec("xarray"):
        jobs["xarray patches"] = _xarray_patches
    for name, job in jobs.items():
        yield Case(name, "", partial(_row, bench, job))


def _row(bench: Bench, make_job: Callable[[Bench], Job]) -> Row:
    job = make_job(bench)

    def loader(count: int = job.count) -> zarr_gpu.Loader:
        return zarr_gpu.Loader(job.sampler(count), job.batch_size, world_size=1)

    def excerpt(batch: dict[str, Any]) -> list[Any]:
        flat = [batch[name].reshape(len(batch[name]), -1) for name in job.values]
        return [each[:, :: each.shape[1] // CHECKED_VALUES | 1] + 0 for each in flat]

    checked = [position for batch in loader() for position in batch["position"].tolist()]
    checked = checked[: PEER_BATCHES * job.batch_size]
    samples = ({name: job.read(values, at)[None] for name, values in job.values.items()} for at in checked)
    expected = np.concatenate([np.hstack(excerpt(sample)) for sample in samples])

    def is_right(excerpts: list[list[Any]]) -> bool:
        rows = [np.hstack([each.cpu() if hasattr(each, "cpu") else to_host(each) for each in own]) for own in excerpts]
        found = np.concatenate(rows)
        is_whole = found.dtype == "float32" and len(found) in (job.count, len(checked))
        return is_whole and np.array_equal(found[: len(checked)], expected, equal_nan=True)

    remark = cache(
        lambda: f"{_start_up(loader, job.count)}; at ten times the samples {_start_up(loader, 10 * job.count)}"
    )
    ours = opening_trial(OURS, "", loader, lambda opened: bench.memory.wait([excerpt(batch) for batch in opened]))
    trials: list[Trial | None] = [replace(ours, remark=remark)]
    for peer in bench.peers_for(job.locations["x"]) if bench.size.dataloaders and find_spec("torch") else ():
        if isinstance(peer, ZarrPython):
            dataset = PeerSamples((peer.library, peer.setting), job.locations, job.read, job.through_xarray, checked)
            trial = dataloader_trial(peer, "", dataset, job.batch_size, None, bench.memory.device, excerpt)
            trials.append(trial and replace(trial, share=len(checked) / job.count))
    return Row([trial for trial in trials if trial], is_right, "samples/s", job.count)


def _start_up(loader: Callable[[int], zarr_gpu.Loader], count: int) -> str:
    """The time and the most host memory that it takes to make the sampler and get its first batch."""
    start = time.perf_counter()
    batches = iter(loader(count))
    next(batches)
    seconds = time.perf_counter() - start
    del batches
    tracemalloc.start()
    try:
        next(iter(loader(count)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return f"starts in {seconds * 1000:.0f} ms and {byte_size(peak_bytes)}"


def _as_float(bench: Bench, location: Location) -> zarr_gpu.Cast:
    return zarr_gpu.Cast(bench.open(location), "float32")


def _class_weights(rows: int) -> np.ndarray:
    """Those that balance ten classes, of which each is half as common as the last."""
    labels = np.minimum(np.random.default_rng(0).geometric(0.5, rows), 10)
    return 1 / np.bincount(labels)[labels]


def _read_row(array: Any, row: int) -> Any:
    return array[row]


def _read_window(length: int, array: Any, row: int) -> Any:
    return array[row : row + length]


def _read_box(shape: tuple[int, ...], array: Any, origin: list[int]) -> Any:
    return array[tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))]


def _read_reflected(shape: tuple[int, ...], array: Any, origin: list[int]) -> Any:
    low, high = np.maximum(origin, 0), np.minimum(np.add(origin, shape), array.shape)
    inside = _read_box(tuple((high - low).tolist()), array, low.tolist())
    return np.pad(inside, np.column_stack([low - origin, np.add(origin, shape) - high]), "reflect")


def _weighted_rows(bench: Bench) -> Job:
    dataset = bench.dataset(TABLE)
    weights = _class_weights(len(dataset.values))

    def sampler(count: int) -> zarr_gpu.Rows:
        arrays, buffer_bytes = {"x": _as_float(bench, dataset.location)}, dataset.values.nbytes // 4
        return zarr_gpu.Rows(arrays, weights=weights, count=count, positions=True, buffer_bytes=buffer_bytes)

    return Job(sampler, len(weights), 256, {"x": dataset.location}, {"x": dataset.values}, _read_row)


def _weighted_windows(bench: Bench) -> Job:
    dataset = bench.dataset(TABLE)
    weights, length = _class_weights(len(dataset.values)), min(8, len(dataset.values))

    def sampler(count: int) -> zarr_gpu.Windows:
        arrays = {"x": _as_float(bench, dataset.location)}
        return zarr_gpu.Windows(arrays, range(length), weights=weights, count=count, positions=True)

    read = partial(_read_window, length)
    return Job(sampler, 64 * bench.size.batches, 64, {"x": dataset.location}, {"x": dataset.values}, read)


def _foreground_patches(bench: Bench) -> Job:
    """The foreground is the brightest hundredth, and has half of the patches."""
    dataset, layout = bench.dataset(VOLUME), bench.size.layouts[VOLUME]
    mask = (dataset.values >= np.percentile(dataset.values[::8], 99)).astype("uint8")
    locations = {"x": dataset.location, "mask": Location(str(bench.folder / "mask"))}
    stored = {"chunks": layout.chunks, "shards": layout.shards, "device": "cpu", "durable": False, "overwrite": True}
    zarr_gpu.create_array(locations["mask"].url, data=mask, **stored)
    shape = tuple(min(64, size // 2) for size in mask.shape)

    def sampler(count: int) -> zarr_gpu.Patches:
        arrays = {name: _as_float(bench, location) for name, location in locations.items()}
        return zarr_gpu.Patches(arrays, shape, count=count, foreground="mask", foreground_share=0.5, positions=True)

    values = {"x": dataset.values, "mask": mask}
    return Job(sampler, 4 * bench.size.batches, 4, locations, values, partial(_read_box, shape))


def _reflected_patches(bench: Bench) -> Job:
    """Crops around cells, each with its class. Those near an edge overhang it."""
    dataset, rng = bench.dataset(PLANES), np.random.default_rng(0)
    shape = (1, *(min(128, size // 2) for size in dataset.values.shape[1:]))
    origins = rng.integers(1, np.subtract(dataset.values.shape, 1), (10_000, 3)) - np.array(shape) // 2
    classes = {"class": rng.integers(0, 10, len(origins))}

    def sampler(count: int) -> zarr_gpu.Patches:
        arrays = {"x": _as_float(bench, dataset.location)}
        return zarr_gpu.Patches(
            arrays, shape, origins=origins, values=classes, count=count, pad="reflect", positions=True
        )

    read = partial(_read_reflected, shape)
    return Job(sampler, 64 * bench.size.batches, 64, {"x": dataset.location}, {"x": dataset.values}, read)


def _xarray_patches(bench: Bench) -> Job:
    """Two dates of a region of a field that is packed into 16 bits, and has missing values."""
    import xarray

    values = np.round(bench.values(FIELDS) * 256) / 256
    values[:, ::7, ::5] = np.nan
    location, shape = Location(str(bench.folder / "packed")), (2, *(min(128, size // 2) for size in values.shape[1:]))
    encoding = {"x": PACKING | {"chunks": (1, *shape[1:])}}
    zarr_gpu.to_zarr(xarray.Dataset({"x": (("time", "lat", "lon"), values)}), location.url, mode="w", encoding=encoding)

    def sampler(count: int) -> zarr_gpu.Patches:
        variable = xarray.open_dataset(location.url, engine="zarr_gpu", device=bench.memory.device)["x"]
        return zarr_gpu.Patches({"x": zarr_gpu.Cast(variable, "float32")}, shape, count=count, positions=True)

    read = partial(_read_box, shape)
    return Job(sampler, 16 * bench.size.batches, 16, {"x": location}, {"x": values}, read, through_xarray=True)
