"""Peak memory is the same for an array of ten times the size."""

import gc
import tracemalloc

import numpy as np
import pytest

import zarr_gpu
from tests.imaging.support import PLAIN, smear
from zarr_gpu.engine.blocks.tiling import choose_tiling
from zarr_gpu.metadata.grid import ChunkGrid

MEMORY_BYTES = 1 << 20
LAYOUT = {"chunks": (128, 128), "memory_bytes": MEMORY_BYTES, "overwrite": True, **PLAIN}
JOBS = {
    "map_blocks": lambda source, target: zarr_gpu.map_blocks(smear, source, target, 1, threads=1, **LAYOUT),
    "copy": lambda source, target: zarr_gpu.copy(source, target, **LAYOUT),
    "pyramid": lambda source, target: zarr_gpu.ome.write(target, source, levels=3, **LAYOUT),
}
# On the simulator these take seconds each, so there they run with its long tests.
ANALYSES = {
    "model": lambda source, target: zarr_gpu.map_blocks(abs, source, target, 8, block_shape=112, blend=True, **LAYOUT),
    "label": lambda source, target: zarr_gpu.label(source, target, **LAYOUT),
    "reduce": lambda source, _: zarr_gpu.reduce_blocks(np.sum, source, np.add, memory_bytes=LAYOUT["memory_bytes"]),
    "statistics": lambda source, _: zarr_gpu.statistics(source, percentiles=50, memory_bytes=LAYOUT["memory_bytes"]),
}


def source_of(folder, rows, device):
    array = zarr_gpu.create_array(folder / str(rows), shape=(rows, 256), dtype="int32", chunks=(64, 256), **PLAIN)
    array[...] = 1
    return array.with_device(device)


@pytest.mark.parametrize("name", JOBS | ANALYSES)
def test_host_memory_does_not_grow(tmp_path, name):
    job = (JOBS | ANALYSES)[name]
    job(source_of(tmp_path, 256, "cpu"), tmp_path / "warm")
    source = source_of(tmp_path, 10 * 1280, "cpu")
    tracemalloc.start()
    try:
        job(source, tmp_path / "target")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * MEMORY_BYTES < source.nbytes / 4  # with the function's temporaries and the engine's scratch


@pytest.mark.parametrize("job", JOBS)
def test_device_memory_does_not_grow(tmp_path, machine, monkeypatch, job):
    assert_within_device_budget(JOBS[job], tmp_path, machine, monkeypatch)


def assert_within_device_budget(job, tmp_path, machine, monkeypatch):
    monkeypatch.setitem(LAYOUT, "memory_bytes", None)
    monkeypatch.setattr("zarr_gpu.cuda.budget._limit", (MEMORY_BYTES, MEMORY_BYTES))
    source = source_of(tmp_path, 10 * 768, "cuda")
    gc.collect()
    zarr_gpu.release_memory()
    source.xp.get_default_memory_pool().free_all_blocks()
    machine.reset_counters()
    before = machine.peak_device_bytes
    job(source, tmp_path / "target")
    assert 0 < machine.peak_device_bytes - before < 2 * MEMORY_BYTES < source.nbytes / 3


def test_blocks_are_never_listed():
    tiling = choose_tiling((10**12,) * 3, ChunkGrid.regular((1, 1, 1)), (8, 8, 8), (2, 2, 2), 1 << 24, 1 << 24)
    number, box = next(tiling.boxes())
    assert (number, tiling.count > 10**28) == (0, True)
    assert 1 << 22 < np.prod([part.stop + 4 for part in box]) <= 1 << 24
