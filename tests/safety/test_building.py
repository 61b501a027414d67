"""What a change leaves alone, whom it waits for, and who refuses what it has not finished."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.hierarchy.helpers import together
from tests.imaging.support import Interruption, stop_at
from tests.stores.bucket_server import serve_bucket
from zarr_gpu.cli.main import main
from zarr_gpu.stores import lease
from zarr_gpu.stores.resolve import open_store

VALUES = np.arange(1, 9)


@pytest.fixture(params=["folder", "zip", "memory", "s3"])
def store(request, tmp_path):
    if request.param != "s3":
        yield {"folder": tmp_path / "a", "zip": tmp_path / "a.zip", "memory": {}}[request.param]
        return
    with serve_bucket(tmp_path) as server:
        yield open_store("s3://bucket/a", writable=True, storage_options=server.s3_options)


def test_one_of_several_who_create_an_array_with_values_wins(store):
    def create(index):
        try:
            zg.create_array(store, data=VALUES * 0 + index, chunks=2, attributes={"by": index}, durable=False)
        except zg.NodeExistsError:
            return False
        return True

    won, array = together(create, 4), zg.open_array(store)
    assert (sum(won), array.attrs["by"], set(array[:])) == (1, won.index(True), {won.index(True)})


def test_racing_overwrites_all_succeed_and_one_stays_whole(store):
    together(lambda index: zg.create_array(store, data=VALUES * 0 + index, chunks=2, overwrite=True, durable=False), 4)
    assert len(set(zg.load(store))) == 1


def test_appenders_take_turns(store):
    zg.create_array(store, shape=0, dtype="int8", chunks=4, durable=False)

    def append(index):
        array = zg.open_array(store, mode="r+", durable=False)
        array.append([index + 1] * 3)
        assert array[-1] == index + 1

    together(append, 4)
    assert sorted(zg.load(store).reshape(4, 3).tolist()) == [[index + 1] * 3 for index in range(4)]


def test_a_write_to_the_old_edge_keeps_the_values_of_an_append_that_has_yet_to_store_its_shape():
    reached, resume = threading.Event(), threading.Event()

    class Pausing(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            if key == "c/1" and not reached.is_set():
                reached.set()
                assert resume.wait(60)

    array = zg.create_array(objects := Pausing(), data=[1, 2], chunks=4)
    with ThreadPoolExecutor(1) as pool:
        appending = pool.submit(zg.open_array(objects, mode="r+").append, [3, 4, 5])
        assert reached.wait(60)
        array[:] = -1
        resume.set()
        appending.result()
    assert zg.load(objects).tolist() == [-1, -1, 3, 4, 5]


def test_the_lease_of_another_machine_is_taken_over_once_it_has_stopped_changing(monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.02)
    note = {"nodes": [""], "arrays": [""], "spared": []}
    objects = {".lease.__lock": json.dumps({"owner": "elsewhere", "note": note}).encode(), "c/9": b"left"}
    zg.create_array(objects, data=VALUES)
    assert sorted(objects) == ["c/0", "zarr.json"]


def test_a_bucket_copies_a_replacement_itself(tmp_path):
    with serve_bucket(tmp_path) as server:
        for sign in 1, -1:
            server.requests.clear()
            zg.create_array("s3://bucket/a", data=sign * VALUES, overwrite=True, storage_options=server.s3_options)
        assert not [request for request in server.requests if request[0] == "GET" and request[1].endswith("/c/0")]
    assert zarr.open_array(tmp_path / "bucket/a")[:].tolist() == (-VALUES).tolist()


def test_a_replaced_folder_keeps_its_permissions_and_the_working_directory_stays(tmp_path, monkeypatch):
    zg.create_array(tmp_path / "a", data=VALUES)
    (tmp_path / "a").chmod(0o2750)
    zg.create_array(tmp_path / "a", data=VALUES, overwrite=True)
    assert (tmp_path / "a").stat().st_mode & 0o7777 == 0o2750
    monkeypatch.chdir(tmp_path / "a")
    zg.create_array(".", data=-VALUES, overwrite=True)
    assert (sorted(os.listdir()), zarr.open_array(".")[0]) == (["c", "zarr.json"], -1)


def test_a_number_outside_the_grid_is_a_chunk_only_if_it_decodes(tmp_path):
    zg.create_array(tmp_path, data=VALUES, chunks=2, zarr_format=2)
    (tmp_path / "2024").write_text("notes")
    (tmp_path / "7").write_bytes((tmp_path / "0").read_bytes())
    zg.create_array(tmp_path, data=VALUES, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["2024", "c", "zarr.json"]


def test_a_region_from_dask_reaches_a_cached_array_and_spares_its_surroundings(store):
    array = zg.create_array(store, data=VALUES, chunks=2, durable=False).cached(1 << 20, "host")
    array[:]
    zg.from_dask(dask.array.from_array(np.array([-1, 0, 0, -1])), array, region=np.s_[1:5])
    assert array[:].tolist() == zg.load(store).tolist() == [1, -1, 0, 0, -1, 6, 7, 8]


@pytest.mark.filterwarnings("ignore:Object at")
def test_a_store_that_cannot_delete_shows_no_half_of_a_new_array(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        with pytest.raises(Interruption):
            zg.copy(VALUES, store, path="a", chunks=2, memory_bytes=1, progress=stop_at(0.5))
        zg.copy(VALUES, store, path="b")
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="r") as store:
        assert dict(zarr.open_group(store, mode="r").arrays()).keys() == {"b"}


TAKERS = {
    "copy": lambda array: zg.copy(array.lazy[1:], None),
    "map_blocks": lambda array: zg.map_blocks(abs, array, None),
    "zarr-python's array": lambda array: zg.copy(zarr.open_array(array.store.root / array.path), None),
    "create_array": lambda array: zg.create_array(data=array),
    "assignment": lambda array: zg.zeros(array.shape).__setitem__(..., array),
    "append": lambda array: zg.zeros(array.shape).append(array),
    "ome.write": lambda array: zg.ome.write(None, array),
    "load": lambda array: zg.load(array.store),
    "to_dask": zg.to_dask,
    "sampler": lambda array: zg.Rows({"x": array}),
    "xarray": lambda array: xr.open_dataset(array.store, engine="zarr_gpu"),
    "to_zarr": lambda array: zg.to_zarr(xr.open_zarr(array.store.root, consolidated=False), None),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_an_unfinished_array_is_refused_until_its_job_has_run_to_the_end(tmp_path, taker):
    values = np.ones((4, 4))
    array = zg.create_array(tmp_path, "a", data=values, chunks=2, dimension_names=["y", "x"], durable=False)
    with pytest.raises(Interruption):
        zg.copy(-values, zg.open_array(tmp_path, "a", "r+"), memory_bytes=1, progress=stop_at(0.5))
    with pytest.raises(zg.UnfinishedError):
        TAKERS[taker](array)
    zg.copy(-values, array)
    TAKERS[taker](array)


def test_verify_reports_a_member_of_an_unfinished_copy_and_a_write_that_was_never_computed(tmp_path):
    zg.create_array(source := {}, "a", data=VALUES, chunks=2)
    zg.copy(source, tmp_path / "half", rank=0, world_size=2, memory_bytes=1)
    writing = zg.from_dask(dask.array.ones(4), tmp_path / "later", compute=False)
    assert [main(["verify", str(tmp_path / path)]) != 0 for path in ("half/a", "later")] == [True, True]
    writing.compute()
    assert main(["verify", str(tmp_path / "later")]) == 0
