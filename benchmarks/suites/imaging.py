"""From store to store, without fsync: a Gaussian filter, a pyramid of means, and a copy into other chunks.

All write zstd at level 3. With a GPU, dask moves each block there and back for the same filter as ours; ome-zarr-py
and tensorstore stay on the CPU. Each peer is tried with several sizes of block.
"""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.fields import Shape
from benchmarks.harness import OURS, Row, Trial, comparison

VOLUME, PLANES = "zstd-256K-sharded", "zstd-32K-sharded"
SIGMA, HALO, LEVELS = 2, 8, 4
ZSTD = {"name": "zstd", "configuration": {"level": 3, "checksum": False}}
# The side of the cubes in which results are checked.
SAMPLE = 48
# Each library, and the packages that it needs.
PEERS = {"dask": ("dask", "zarr"), "ome-zarr-py": ("ome_zarr",), "tensorstore": ("tensorstore",)}


def report(bench: Bench) -> Iterator[str]:
    peers = [peer for peer, packages in PEERS.items() if bench.peers and all(map(find_spec, packages))]
    rows = {"gaussian filter": _gaussian, "pyramid": _pyramid, "rechunking copy": _rechunking}
    return comparison((row(bench, name, peers) for name, row in rows.items() if bench.wants(name)), peers, bench.size)


def _row(bench: Bench, name: str, runs: list[tuple[str, str, Callable[[], Any]]], is_right: Callable[[], bool]) -> Row:
    clear = partial(shutil.rmtree, _target(bench), ignore_errors=True)
    trials = [Trial(library, setting, run, clear) for library, setting, run in runs]
    return Row(name, "GB/s", bench.values(VOLUME).nbytes / 1e9, trials, lambda _: is_right())


def _target(bench: Bench) -> str:
    return str(bench.folder / "imaging")


def _grids(bench: Bench) -> dict[str, Any]:
    layout = bench.size.layouts[VOLUME]
    return {"chunks": layout.chunks, "shards": layout.shards, "compressors": ZSTD}


def _dask_blocks(bench: Bench) -> dict[str, Shape]:
    shards = bench.size.layouts[VOLUME].shards
    assert shards is not None
    return {"shards": shards, "eighths of shards": tuple(length // 2 for length in shards)}


def _samples(shape: Shape) -> list[tuple[slice, ...]]:
    """Both corners, and the middle, where blocks meet."""
    starts = [[max(size - SAMPLE, 0) * share // 2 for size in shape] for share in range(3)]
    return [tuple(slice(start, start + SAMPLE) for start in origin) for origin in starts]


def _gaussian(bench: Bench, name: str, peers: list[str]) -> Row:
    from scipy import ndimage

    memory, source = bench.memory, bench.dataset(VOLUME)
    filters = import_module("cupyx.scipy.ndimage") if memory.gpu else ndimage

    def blur(block: Any) -> Any:
        return filters.gaussian_filter(block.astype("float32"), SIGMA)

    def ours() -> None:
        layout = _grids(bench) | {"dtype": "float32", "durable": False}
        zarr_gpu.map_blocks(blur, bench.open(source.location), _target(bench), HALO, **layout)

    def with_dask(blocks: Shape) -> None:
        import dask.array
        import zarr

        values = dask.array.from_zarr(source.location.url, chunks=blocks).map_overlap(
            lambda block: memory.to_host(blur(memory.xp.asarray(block))),
            depth=HALO,
            boundary="none",
            meta=np.empty((0, 0, 0), "float32"),
        )
        target = zarr.create_array(_target(bench), shape=values.shape, dtype="float32", **_grids(bench))
        dask.array.store(values.rechunk(target.shards), target, lock=False)

    def is_right() -> bool:
        found = zarr_gpu.open_array(_target(bench), device="cpu")
        for box in _samples(found.shape):
            wide = tuple(slice(max(part.start - HALO, 0), part.stop + HALO) for part in box)
            inner = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, wide, strict=True))
            expected = ndimage.gaussian_filter(source.values[wide].astype("float32"), SIGMA)[inner]
            if not np.allclose(found[box], expected, rtol=1e-4):
                return False
        return True

    theirs = [
        ("dask", key, partial(with_dask, blocks)) for key, blocks in _dask_blocks(bench).items() if "dask" in peers
    ]
    return _row(bench, name, [(OURS, "", ours), *theirs], is_right)


def _pyramid(bench: Bench, name: str, peers: list[str]) -> Row:
    source = bench.dataset(VOLUME)

    def ours() -> None:
        zarr_gpu.ome.write(_target(bench), bench.open(source.location), levels=LEVELS, durable=False, **_grids(bench))

    def with_ome_zarr(blocks: Shape) -> None:
        import dask.array
        from ome_zarr.scale import Methods
        from ome_zarr.writer import write_image

        factors = [dict.fromkeys("zyx", 2**level) for level in range(1, LEVELS)]
        values = dask.array.from_zarr(source.location.url, chunks=blocks)
        write_image(
            values, _target(bench), factors, method=Methods.LOCAL_MEAN, axes="zyx", storage_options=_grids(bench)
        )

    def is_right() -> bool:
        image = zarr_gpu.ome.open(_target(bench), device="cpu")
        for box in _samples(image[1].shape):
            covered = source.values[tuple(slice(2 * part.start, 2 * part.stop) for part in box)]
            means = covered.reshape([length for size in covered.shape for length in (size // 2, 2)]).mean(
                axis=(1, 3, 5)
            )
            if not np.allclose(image[1][box], means, rtol=0, atol=1):
                return False
        return len(image) == LEVELS and np.array_equal(image[0][...], source.values)

    blocks = _dask_blocks(bench) if "ome-zarr-py" in peers else {}
    theirs = [("ome-zarr-py", key, partial(with_ome_zarr, shape)) for key, shape in blocks.items()]
    return _row(bench, name, [(OURS, "", ours), *theirs], is_right)


def _rechunking(bench: Bench, name: str, peers: list[str]) -> Row:
    """From planes to cubes."""
    source = bench.dataset(PLANES)
    shape, dtype, grids = source.values.shape, source.values.dtype, _grids(bench)

    def ours() -> None:
        zarr_gpu.copy(bench.open(source.location), _target(bench), durable=False, **grids)

    def with_tensorstore(batched: bool) -> None:
        import tensorstore as ts

        zarr_gpu.create_array(_target(bench), shape=shape, dtype=dtype, durable=False, **grids)
        old, new = (
            ts.open(
                {"driver": "zarr3", "kvstore": f"file://{folder}"}, context=ts.Context({"file_io_sync": False})
            ).result()
            for folder in (source.location.url, _target(bench))
        )
        if not batched:
            return new.write(old).result()
        with ts.Transaction() as transaction:
            return new.with_transaction(transaction).write(old).result()

    def is_right() -> bool:
        return np.array_equal(zarr_gpu.open_array(_target(bench), device="cpu")[...], source.values)

    settings = {"": False, "one transaction": True} if "tensorstore" in peers else {}
    theirs = [("tensorstore", key, partial(with_tensorstore, batched)) for key, batched in settings.items()]
    return _row(bench, name, [(OURS, "", ours), *theirs], is_right)
