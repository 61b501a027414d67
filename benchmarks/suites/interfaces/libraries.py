"""zarr_gpu under xarray, dask and zarr-python, beside what they do by themselves."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.harness import Row, Trial
from benchmarks.memory import Source, to_host
from benchmarks.peers import Location, ZarrPython
from benchmarks.reading import opening_trial, selection_row
from benchmarks.results import OURS
from benchmarks.selections import everything
from benchmarks.workloads import ZSTD
from benchmarks.writing import write_row

AXES = ("z", "y", "x")


def _encoding(bench: Bench, layout: str) -> dict[str, Any]:
    grids = bench.size.layouts[layout]
    return {"v": {"chunks": grids.chunks, "shards": grids.shards, "compressors": [ZSTD]}}


def _xarray_read_row(bench: Bench, layout: str) -> Row:
    """Opening is included."""
    import xarray as xr

    memory, values, store = bench.memory, bench.values(layout), bench.folder / f"xarray-{layout}"
    xr.Dataset({"v": (AXES, values)}).to_zarr(store, mode="w", encoding=_encoding(bench, layout), consolidated=False)

    def ours() -> Any:
        return memory.wait(xr.open_dataset(store, engine="zarr_gpu", device=memory.device).v.load().data)

    def theirs() -> Any:
        return memory.from_host(xr.open_zarr(store, chunks=None, consolidated=False).v.to_numpy())

    return Row([Trial(OURS, "", ours), *bench.through_zarr({"": theirs})], partial(memory.equal, expected=values))


def _xarray_write_row(bench: Bench, layout: str) -> Row:
    import xarray as xr

    values, store = bench.values(layout), bench.target.url
    source, options = Source(bench.memory, values), {"encoding": _encoding(bench, layout), "consolidated": False}

    def ours() -> None:
        dataset = xr.Dataset({"v": (AXES, source.array)})
        zarr_gpu.to_zarr(dataset, store, device=bench.memory.device, durable=False, **options)

    def theirs() -> None:
        xr.Dataset({"v": (AXES, source.fetch())}).to_zarr(store, **options)

    trials = [Trial(OURS, "", ours, bench.clear_target), *bench.through_zarr({"": theirs}, bench.clear_target)]
    return Row(trials, lambda _: bench.holds(Location(f"{store}/v"), values))


def _dask_read_row(bench: Bench, layout: str) -> Row:
    """The maximum along the first axis, which ends on the host."""
    import dask.array

    dataset = bench.dataset(layout)

    def ours() -> np.ndarray:
        return to_host(zarr_gpu.to_dask(bench.open(dataset.location)).max(axis=0).compute())

    def theirs(chunks: str | None) -> np.ndarray:
        return dask.array.from_zarr(dataset.location.url, chunks=chunks).max(axis=0).compute()

    runs = {f"chunks={chunks!r}": partial(theirs, chunks) for chunks in (None, "auto")}
    return Row([Trial(OURS, "", ours), *bench.through_zarr(runs)], partial(np.array_equal, dataset.values.max(axis=0)))


def _dask_write_row(bench: Bench, layout: str) -> Row:
    """A block is a layer of chunks or shards."""
    import dask.array
    import zarr

    values, grids, create = bench.values(layout), bench.size.layouts[layout], partial(bench.empty_target, layout)
    on_device = bench.memory.from_host(values)
    blocks = dask.array.from_array(on_device, ((grids.shards or grids.chunks)[0], -1, -1), name=False, asarray=False)
    on_host = blocks.map_blocks(to_host, meta=values[:0]) if bench.memory.gpu else blocks

    def ours() -> None:
        zarr_gpu.from_dask(blocks, bench.open(bench.target, mode="r+", durable=False))

    def theirs() -> None:
        dask.array.store(on_host, zarr.open_array(bench.target.url, mode="r+"), lock=False)

    trials = [Trial(OURS, "", ours, create), *bench.through_zarr({"": theirs}, create)]
    return Row(trials, lambda _: bench.holds(bench.target, values))


def _pipeline_read_row(bench: Bench, layout: str) -> Row:
    location, row = bench.dataset(layout).location, selection_row(everything, bench, layout)
    return _through_the_pipeline(bench, row, location, lambda array: bench.memory.wait(array[...]))


def _pipeline_write_row(bench: Bench, layout: str) -> Row:
    source, row = Source(bench.memory, bench.values(layout)), write_row(bench, layout)

    def write(array: Any) -> None:
        array[...] = source.array

    return _through_the_pipeline(bench, row, bench.target, write, partial(bench.empty_target, layout))


def _through_the_pipeline(
    bench: Bench, row: Row, location: Location, run: Callable[[Any], Any], prepare: Callable[[], Any] = lambda: None
) -> Row:
    """Sets our pipeline against zarr-python's own and that of zarrs. tensorstore is none."""
    import zarr

    def with_buffers(array: Any) -> Any:
        with zarr.config.enable_gpu() if bench.memory.gpu else nullcontext():
            return run(array)

    pipeline = ZarrPython(OURS, "", "zarr_gpu.ZarrGpuCodecPipeline")
    ours = opening_trial(OURS, "", partial(pipeline.open, location, writable=True), with_buffers, prepare)
    return Row([ours, *(trial for trial in row.trials if trial.library not in (OURS, "tensorstore"))], row.is_right)


def installed_ways() -> dict[str, Callable[[Bench, str], Row]]:
    ways = {
        "xarray": {"xarray read": _xarray_read_row, "xarray write": _xarray_write_row},
        "dask": {"dask read": _dask_read_row, "dask write": _dask_write_row},
        "zarr": {"pipeline read": _pipeline_read_row, "pipeline write": _pipeline_write_row},
    }
    installed = [package for package in ways if find_spec(package) and find_spec("zarr")]
    return {name: make for package in installed for name, make in ways[package].items()}
