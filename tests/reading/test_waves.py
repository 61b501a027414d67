"""Routes, and memory on the device."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.cuda.probes import launches_of_cupy
from tests.reading.arrays import BLOSC, BZ2, GZIP, ZSTD, by_zarr
from tests.values import assert_same
from zarr_gpu.cuda import budget
from zarr_gpu.engine import route as routes
from zarr_gpu.tuning import tuning

on_gpu = pytest.mark.usefixtures("gpu_only")


@pytest.fixture
def gpu_only(device, monkeypatch):
    if device == "cpu":
        pytest.skip("waves are the GPU's")
    monkeypatch.setattr(budget, "_limit", budget._limit)
    zg.release_memory()


def runs(shape):
    """Values that the simulator decodes quickly."""
    return (np.arange(np.prod(shape)) // 1000).astype("uint16").reshape(shape)


@on_gpu
@pytest.mark.parametrize("decode", ["auto", "device", "nvcomp", "host"])
@pytest.mark.parametrize("compressor", [ZSTD, BLOSC, GZIP, BZ2], ids=lambda codec: codec["name"])
def test_every_route_reads_chunks_larger_than_a_wave(device, tmp_path, decode, compressor):
    values = by_zarr(tmp_path, runs((3, 40_000)), chunks=(1, 40_000), compressors=[compressor])
    array = zg.open_array(tmp_path, device=device, decode=decode)
    assert array.explain().route == ("host" if decode == "host" or compressor is BZ2 else "device")
    assert_same(array[:, 5:], values[:, 5:], device)


@on_gpu
@pytest.mark.parametrize("shards", [None, (2, 4096), (16, 4096)], ids=["chunks", "small shards", "large shards"])
def test_only_stored_bytes_cross_and_calls_follow_waves_not_chunks(device, machine, tmp_path, shards):
    values = by_zarr(tmp_path, runs((16, 4096)), chunks=(1, 2048), shards=shards)
    assert_same(zg.open_array(tmp_path, device=device)[...], values, device)
    assert machine.bytes_to_device < values.nbytes // 8
    assert max(machine.launches.values()) <= 3
    assert not launches_of_cupy(machine)


@on_gpu
def test_scratch_stays_within_the_budget_and_is_reused(device, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "wave_bytes", 1 << 30)
    zg.set_memory_budget(device_bytes=2 << 20, pinned_bytes=1 << 20)
    values = by_zarr(tmp_path, runs((64, 8192)), chunks=(1, 8192))
    array = zg.open_array(tmp_path, device=device)
    out = array.xp.empty(values.shape, values.dtype)
    machine.reset_counters()
    before = machine.peak_device_bytes
    assert_same(array.read(out=out), values, device)
    assert machine.peak_device_bytes - before <= 2 << 20
    assert machine.peak_pinned_bytes <= 1 << 20


@on_gpu
@pytest.mark.parametrize(("chunk", "route"), [(150_000, "host"), (600_000, "host"), (30_000, "device")])
def test_a_chunk_past_the_budget_takes_the_host_route(device, tmp_path, chunk, route):
    zg.set_memory_budget(device_bytes=1 << 20, pinned_bytes=1 << 20)
    values = by_zarr(tmp_path, runs((chunk + 9,)), chunks=(chunk,))
    array = zg.open_array(tmp_path, device=device)
    assert array.explain().route == route
    assert_same(array.read_boxes([[-4], [20]], (chunk,), pad=0)[0, 4:], values[: chunk - 4], device)


@on_gpu
@pytest.mark.parametrize("free_bytes", [600_000, 130_000, 0])
def test_waves_shrink_when_memory_runs_out_mid_read(device, machine, tmp_path, monkeypatch, free_bytes):
    monkeypatch.setattr(tuning, "wave_bytes", 1 << 30)
    monkeypatch.setattr(budget, "limits", lambda *_: (1 << 30, 1 << 30))  # as if it were taken after the plan
    values = by_zarr(tmp_path, runs((16, 8192)), chunks=(1, 8192))
    array = zg.open_array(tmp_path, device=device)
    out = array.xp.empty(values.shape, values.dtype)
    array.xp.get_default_memory_pool().free_all_blocks()
    machine.reset_counters()
    machine.memory_bytes = machine.peak_device_bytes + free_bytes
    assert_same(array.read(out=out), values, device)
    assert (machine.bytes_to_device < values.nbytes) == (free_bytes == 600_000)


@pytest.mark.parametrize(
    ("compressor", "chunk_bytes", "count", "on_device"),
    [(ZSTD, 64 << 10, 9, False), (ZSTD, 64 << 10, 4096, True), (ZSTD, 16 << 20, 1, True), (BLOSC, 2 << 20, 1, False)],
)
def test_the_cost_model_keeps_small_reads_on_the_host(monkeypatch, compressor, chunk_bytes, count, on_device):
    monkeypatch.setattr(routes, "core_count", lambda: 16)
    array = zg.create_array(None, shape=(9,), dtype="uint16", compressors=[compressor])
    estimate = routes.estimate_decoding(array._context.layout.chain, np.full(count, chunk_bytes))
    assert estimate.prefers_device == on_device
