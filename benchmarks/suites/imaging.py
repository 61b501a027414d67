"""From store to store, without fsync: a filter, a pyramid, a copy into other chunks, statistics, labels and a model.

All write zstd at level 3. Above zarr-python and zarrs, dask filters and reduces, ome-zarr-py makes the pyramid and
dask-image labels, each with two sizes of block. With a GPU, dask moves each block there and back for the same filter as
ours; the others stay on the CPU. The statistics are the limits, the mean and the deviation. The labels are of the
brightest tenth of 34 million voxels, which dask-image takes in 32 small blocks or in 2 or 8 large ones. The model
stands in for one that keeps a GPU busy for 50 ms a window: it sleeps, and its row is the time for one window.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.fields import Shape
from benchmarks.harness import Case, Row, Trial
from benchmarks.memory import to_host
from benchmarks.peers import Location, Tensorstore
from benchmarks.results import OURS
from benchmarks.workloads import ZSTD

VOLUME, PLANES, FLOATS = "zstd-256K-sharded", "zstd-32K-sharded", "zstd-1M"
SIGMA, HALO, LEVELS = 2, 8, 4
# The side of the cubes in which results are checked.
SAMPLE = 48
# dask-image takes minutes to label more planes than this.
LABELED_PLANES = 128
SMALL_BLOCKS = (64, 128, 128)
PERCENTILES = (1, 99)
# The model's windows, the part of the volume that it runs on, and its time for a window of that size.
WINDOW, WINDOW_HALO, MODEL_EXTENT, MODEL_SECONDS = 128, 16, (192, 384, 384), 0.05


def cases(bench: Bench) -> Iterator[Case]:
    rows = {
        "Gaussian filter": _gaussian,
        "pyramid": _pyramid,
        "rechunking copy": _rechunking,
        "statistics": partial(_statistics, layout_name=VOLUME),
        "statistics of floats": partial(_statistics, layout_name=FLOATS),
        "percentiles of floats": _percentiles,
        "tiled inference": _inference,
    }
    for name, row in rows.items():
        yield Case(name, "", partial(row, bench))
    yield Case("connected components", "dask in small blocks", partial(_components, bench, SMALL_BLOCKS))
    yield Case("connected components", "dask in large blocks", partial(_components, bench, None))


def _row(bench: Bench, ours: Callable[[], None], theirs: list[Trial], is_right: Callable[[], bool]) -> Row:
    trials = [Trial(OURS, "", ours, bench.clear_target), *theirs]
    return Row(trials, lambda _: is_right(), "GB/s", bench.values(VOLUME).nbytes / 1e9)


def _grids(bench: Bench) -> dict[str, Any]:
    layout = bench.size.layouts[VOLUME]
    return {"chunks": layout.chunks, "shards": layout.shards, "compressors": ZSTD}


def _dask_trials(bench: Bench, package: str, run: Callable[[Shape], Any], layout_name: str = VOLUME) -> list[Trial]:
    """`run` takes the shape of dask's blocks."""
    layout = bench.size.layouts[layout_name]
    if layout.shards:
        blocks = {"shards": layout.shards, "eighths of shards": tuple(length // 2 for length in layout.shards)}
    else:
        blocks = {"chunks": layout.chunks, "8 chunks": (8 * layout.chunks[0], *layout.chunks[1:])}
    runs = {f"{package}, {name}": partial(run, shape) for name, shape in blocks.items()}
    return bench.through_zarr(runs, bench.clear_target) if find_spec(package) else []


def _samples(shape: Shape) -> list[tuple[slice, ...]]:
    """Both corners, and the middle, where blocks meet."""
    starts = [[max(size - SAMPLE, 0) * share // 2 for size in shape] for share in range(3)]
    return [tuple(slice(start, start + SAMPLE) for start in origin) for origin in starts]


def _gaussian(bench: Bench) -> Row:
    from scipy import ndimage

    memory, source = bench.memory, bench.dataset(VOLUME)
    filters = import_module("cupyx.scipy.ndimage") if memory.gpu else ndimage

    def blur(block: Any) -> Any:
        return filters.gaussian_filter(block.astype("float32"), SIGMA)

    def ours() -> None:
        layout = _grids(bench) | {"dtype": "float32", "durable": False}
        zarr_gpu.map_blocks(blur, bench.open(source.location), bench.target.url, HALO, **layout)

    def with_dask(blocks: Shape) -> None:
        import dask.array
        import zarr

        values = dask.array.from_zarr(source.location.url, chunks=blocks).map_overlap(
            lambda block: to_host(blur(memory.xp.asarray(block))),
            depth=HALO,
            boundary="none",
            meta=np.empty((0, 0, 0), "float32"),
        )
        target = zarr.create_array(bench.target.url, shape=values.shape, dtype="float32", **_grids(bench))
        dask.array.store(values.rechunk(target.shards), target, lock=False)

    def is_right() -> bool:
        found = zarr_gpu.open_array(bench.target.url, device="cpu")
        for box in _samples(found.shape):
            wide = tuple(slice(max(part.start - HALO, 0), part.stop + HALO) for part in box)
            inner = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, wide, strict=True))
            expected = ndimage.gaussian_filter(source.values[wide].astype("float32"), SIGMA)[inner]
            if not np.allclose(found[box], expected, rtol=1e-4):
                return False
        return True

    return _row(bench, ours, _dask_trials(bench, "dask", with_dask), is_right)


def _pyramid(bench: Bench) -> Row:
    source = bench.dataset(VOLUME)

    def ours() -> None:
        zarr_gpu.ome.write(bench.target.url, bench.open(source.location), levels=LEVELS, durable=False, **_grids(bench))

    def with_ome_zarr(blocks: Shape) -> None:
        import dask.array
        from ome_zarr.scale import Methods
        from ome_zarr.writer import write_image

        factors = [dict.fromkeys("zyx", 2**level) for level in range(1, LEVELS)]
        values = dask.array.from_zarr(source.location.url, chunks=blocks)
        write_image(
            values, bench.target.url, factors, method=Methods.LOCAL_MEAN, axes="zyx", storage_options=_grids(bench)
        )

    def is_right() -> bool:
        image = zarr_gpu.ome.open(bench.target.url, device="cpu")
        for box in _samples(image[1].shape):
            covered = source.values[tuple(slice(2 * part.start, 2 * part.stop) for part in box)]
            means = covered.reshape([length for size in covered.shape for length in (size // 2, 2)]).mean(
                axis=(1, 3, 5)
            )
            if not np.allclose(image[1][box], means, rtol=0, atol=1):
                return False
        return len(image) == LEVELS and np.array_equal(image[0][...], source.values)

    return _row(bench, ours, _dask_trials(bench, "ome_zarr", with_ome_zarr), is_right)


def _rechunking(bench: Bench) -> Row:
    """From planes to cubes."""
    source = bench.dataset(PLANES)
    shape, dtype, grids = source.values.shape, source.values.dtype, _grids(bench)

    def ours() -> None:
        zarr_gpu.copy(bench.open(source.location), bench.target.url, durable=False, **grids)

    def create() -> None:
        bench.clear_target()
        zarr_gpu.create_array(bench.target.url, shape=shape, dtype=dtype, durable=False, **grids)

    def with_tensorstore(peer: Tensorstore) -> None:
        peer.assign(peer.open(bench.target, writable=True), "", ..., peer.open(source.location))

    def with_zarr() -> None:
        import zarr

        zarr.from_array(bench.target.url, data=zarr.open_array(source.location.url), **grids)

    theirs = bench.through_zarr({"": with_zarr}, bench.clear_target) + [
        Trial(peer.library, peer.setting, partial(with_tensorstore, peer), create)
        for peer in bench.peers
        if isinstance(peer, Tensorstore)
    ]
    return _row(bench, ours, theirs, partial(bench.holds, bench.target, source.values))


def _statistics(bench: Bench, layout_name: str) -> Row:
    source = bench.dataset(layout_name)
    values = source.values
    expected = values.min(), values.max(), values.mean(dtype="float64"), values.std(dtype="float64")

    def ours() -> Any:
        found = zarr_gpu.statistics(bench.open(source.location))
        return found.min, found.max, found.mean, found.std

    def with_dask(blocks: Shape) -> Any:
        import dask.array as da

        lazy, wide = da.from_zarr(source.location.url, chunks=blocks), {"dtype": "float64"}
        if values.dtype.kind == "f":
            return da.compute(da.nanmin(lazy), da.nanmax(lazy), da.nanmean(lazy, **wide), da.nanstd(lazy, **wide))
        return da.compute(lazy.min(), lazy.max(), lazy.mean(**wide), lazy.std(**wide))

    trials = [Trial(OURS, "", ours), *_dask_trials(bench, "dask", with_dask, layout_name)]
    return Row(trials, partial(np.allclose, expected), "GB/s", values.nbytes / 1e9)


def _percentiles(bench: Bench) -> Row:
    """dask states no error for its estimate, so any within the range of the values passes."""
    source = bench.dataset(FLOATS)
    expected = np.percentile(source.values, PERCENTILES)

    def ours() -> bool:
        found = zarr_gpu.statistics(bench.open(source.location), percentiles=PERCENTILES)
        return bool((abs(found.percentiles - expected) <= found.percentile_errors + 1e-6 * abs(expected)).all())

    def with_dask(blocks: Shape) -> bool:
        import dask.array as da

        flat = da.from_zarr(source.location.url, chunks=blocks).reshape(-1, merge_chunks=True)
        low, high = da.percentile(flat, PERCENTILES).compute()
        return bool(low <= high)

    trials = [Trial(OURS, "", ours), *_dask_trials(bench, "dask", with_dask, FLOATS)]
    return Row(trials, bool, "GB/s", source.values.nbytes / 1e9)


def _components(bench: Bench, dask_blocks: Shape | None) -> Row:
    """dask-image's time grows faster than its number of blocks, so it is timed with many and with few."""
    from scipy import ndimage

    values, location = bench.values(VOLUME)[:LABELED_PLANES, :512, :512], Location(str(bench.folder / "mask"))
    mask = values > np.percentile(values, 90)
    zarr_gpu.create_array(location.url, data=mask, device="cpu", overwrite=True, **_grids(bench))
    expected, count = ndimage.label(mask)

    def ours() -> None:
        zarr_gpu.label(bench.open(location), bench.target.url, durable=False, **_grids(bench))

    def with_dask_image(blocks: Shape) -> None:
        import dask.array
        import zarr
        from dask_image import ndmeasure

        labels, _ = ndmeasure.label(dask.array.from_zarr(location.url, chunks=blocks))
        target = zarr.create_array(bench.target.url, shape=mask.shape, dtype="int32", **_grids(bench))
        dask.array.store(labels.rechunk(target.shards), target, lock=False)

    def is_right(_: None) -> bool:
        found, renumbering = zarr_gpu.open_array(bench.target.url, device="cpu")[...], np.zeros(count + 1, "int32")
        renumbering[expected] = found
        return len(np.unique(renumbering[1:])) == count and np.array_equal(renumbering[expected], found)

    theirs = _dask_trials(bench, "dask_image", with_dask_image)
    if theirs and dask_blocks:
        theirs = bench.through_zarr({"dask_image": partial(with_dask_image, dask_blocks)}, bench.clear_target)
    return Row([Trial(OURS, "", ours, bench.clear_target), *theirs], is_right, "million voxels/s", mask.size / 1e6)


def _inference(bench: Bench) -> Row:
    source, box = bench.dataset(VOLUME), tuple(map(slice, MODEL_EXTENT))
    values = source.values[box]
    window = tuple(min(WINDOW, size) for size in values.shape)
    halo = tuple(length * WINDOW_HALO // WINDOW for length in window)
    count = math.prod(1 if size <= WINDOW else -(-size // (WINDOW - 2 * WINDOW_HALO)) for size in values.shape)

    def model(block: Any) -> Any:
        time.sleep(MODEL_SECONDS * block.size / WINDOW**3)
        return block

    def ours() -> None:
        image = bench.open(source.location).lazy[box]
        zarr_gpu.map_blocks(model, image, bench.target.url, halo, block_shape=window, compressors=ZSTD, durable=False)

    return Row([Trial(OURS, "", ours, bench.clear_target)], lambda _: bench.holds(bench.target, values), "s", count)
