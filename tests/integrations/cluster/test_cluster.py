"""On a real cluster of worker processes, which listens on loopback only."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import ndimage

import zarr_gpu
from tests.imaging.support import Interruption, noise, stop_at, stored

VALUES = noise((48, 40), "float32")
SMALL = {"chunks": 4, "shards": 8, "memory_bytes": 4000}
blur = partial(ndimage.gaussian_filter, sigma=1)


@pytest.fixture(scope="module")
def client():
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def source(tmp_path):
    return stored(tmp_path / "source", VALUES, 7)


def assert_finished(folder, expected):
    array = zarr.open_array(folder)
    np.testing.assert_array_equal(array[...], expected)
    assert dict(array.attrs) == {}


def test_blocks_run_in_the_workers(client, source, tmp_path):
    client.wait_for_workers(2)
    result = zarr_gpu.map_blocks(
        lambda block: np.full(block.shape, os.getpid()),
        source,
        tmp_path / "pids",
        client=client,
        dtype="int64",
        **SMALL,
    )
    assert set(result[...].flat) <= set(client.run(os.getpid).values())


def test_a_killed_worker_costs_no_block(client, source, tmp_path):
    def fatal_once(block, region):
        if region[0].start > 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return blur(block)

    before = set(client.run(os.getpid).values())
    zarr_gpu.map_blocks(fatal_once, source, tmp_path / "target", 4, pass_region=True, client=client, **SMALL)
    assert_finished(tmp_path / "target", blur(VALUES))
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != before


def test_an_error_comes_back_and_the_job_resumes_past_what_was_done(client, source, tmp_path):
    def failing(block, region):
        if region[0].start >= 20 and not (tmp_path / "repaired").exists():
            raise ZeroDivisionError("no light")
        return blur(block)

    run = partial(zarr_gpu.map_blocks, failing, source, tmp_path / "target", 4, pass_region=True, resume=True, **SMALL)
    with pytest.raises(ZeroDivisionError, match="no light"):
        run(client=client)
    (tmp_path / "repaired").touch()
    reports = []
    run(client=client, progress=lambda done, total: reports.append(done / total))
    assert 0.25 < reports[0] <= 0.5
    assert reports[-1] == 1
    assert_finished(tmp_path / "target", blur(VALUES))


def test_a_hierarchy_is_copied_partly_there_and_partly_here(client, tmp_path):
    root = zarr_gpu.create_group(tmp_path / "a", zarr_format=2)
    for name in "xy":
        root.create_array(name, data=VALUES, chunks=(1, 40))
    with pytest.raises(Interruption):
        zarr_gpu.copy(root, tmp_path / "b", client=client, resume=True, progress=stop_at(0.6), **SMALL)
    zarr_gpu.copy(root, tmp_path / "b", resume=True, **SMALL)
    zarr_gpu.copy(root, tmp_path / "c", client=client, **SMALL)
    for path in ("b/x", "b/y", "c/x", "c/y"):
        assert_finished(tmp_path / path, VALUES)


def test_dask_arrays_go_from_store_to_store(client, source, tmp_path):
    values = zarr_gpu.to_dask(source, 14).map_overlap(blur, depth=4, boundary="none")
    zarr_gpu.from_dask(values, tmp_path / "target", client=client, chunks=4, shards=16)
    assert_finished(tmp_path / "target", blur(VALUES))


def test_a_target_in_memory_is_refused_rather_than_left_empty(client, source):
    with pytest.raises(ValueError, match="workers cannot write"):
        zarr_gpu.copy(source, None, client=client)
    with pytest.raises(ValueError, match="workers cannot write"):
        zarr_gpu.from_dask(zarr_gpu.to_dask(source), None, client=client)


@pytest.mark.parametrize("keywords", [{"mode": "w"}, {"mode": "a"}, {"region": "auto"}, {"append_dim": "y"}], ids=str)
def test_a_delayed_dataset_is_written_by_the_workers(client, tmp_path, keywords):
    xr = pytest.importorskip("xarray")
    old = xr.Dataset(dict.fromkeys("uv", (("y", "x"), VALUES)))
    zarr_gpu.to_zarr(old.chunk(y=16), tmp_path, compute=False).compute(scheduler=client)
    new = -xr.open_dataset(tmp_path, engine="zarr_gpu", chunks={"y": 10})
    zarr_gpu.to_zarr(new, tmp_path, compute=False, **keywords).compute(scheduler=client)
    xr.testing.assert_identical(
        xr.open_zarr(tmp_path), xr.concat([old, -old], "y") if "append_dim" in keywords else -old
    )


def test_a_model_with_two_outputs_gives_what_it_gives_here(client, source, tmp_path):
    def model(windows):
        return windows[:, 1:-1, 1:-1] - windows.mean(axis=(1, 2), keepdims=True), windows * 2

    run = partial(zarr_gpu.map_blocks, model, source, halo=2, block_shape=12, batch_size=3, blend=True, **SMALL)
    run([tmp_path / "a", tmp_path / "b"], client=client)
    for name, expected in zip("ab", run([None, None]), strict=True):
        assert_finished(tmp_path / name, expected[...])


def test_reductions_come_back_in_order(client, source):
    run = partial(zarr_gpu.reduce_blocks, lambda block: [block.sum()], source, list.__add__, memory_bytes=4000)
    assert run(client=client) == run()
    found = zarr_gpu.statistics(source, 0, (5, 50), client=client, memory_bytes=4000)
    np.testing.assert_allclose(found.mean, VALUES.mean(0, "float64"))
    np.testing.assert_allclose(found.percentiles, np.percentile(VALUES.astype("float64"), (5, 50), 0))


@pytest.mark.parametrize("resume", [False, True])
def test_labels_do_not_depend_on_the_workers(client, tmp_path, resume):
    mask = stored(tmp_path / "mask", VALUES > 45, 7)
    expected, count = zarr_gpu.label(mask, None, **SMALL)
    assert zarr_gpu.label(mask, tmp_path / "a", client=client, resume=resume, **SMALL)[1] == count
    assert count == ndimage.label(VALUES > 45)[1]
    assert_finished(tmp_path / "a", expected[...])
