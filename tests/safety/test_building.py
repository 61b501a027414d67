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
from zarr_gpu.hierarchy.overlap import inputs_of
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


class OwnSampler:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def select(self, samples, seed):
        return {"x": self.array.lazy[samples]}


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
    "from_dask": lambda array: zg.from_dask(dask.array.from_array(array) + 1, None),
    "dask's own reader": lambda array: zg.copy(dask.array.from_zarr(str(array.store.root), array.path).T, None),
    "dask assignment": lambda array: zg.zeros(array.shape).__setitem__(..., dask.array.from_array(array)),
    "own sampler": lambda array: list(zg.Loader(OwnSampler(array), 2)),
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


def test_an_unfinished_part_of_a_sparse_matrix_is_refused():
    matrix = zg.create_group(attributes={"encoding-type": "csr_matrix", "shape": [1, 8]})
    matrix["data"], matrix["indices"], matrix["indptr"] = VALUES, VALUES - 1, np.array([0, 8])
    with pytest.raises(Interruption):
        zg.copy(-VALUES, matrix["data"], memory_bytes=1, progress=stop_at(0.5))
    for take in zg.read_sparse, lambda group: zg.Rows({"x": group}):
        with pytest.raises(zg.UnfinishedError):
            take(matrix)


def in_hdf5(folder, values):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "source.h5", "w") as file:
        file["a"] = values
    os.utime(folder / "source.h5", (int(values.sum()),) * 2)  # as if a tick of the file system's clock had passed
    return h5py.File(folder / "source.h5")["a"]


LAZY_SOURCES = {
    "HDF5": in_hdf5,
    "dask": lambda folder, values: dask.array.from_array(values, 2) * 1,
    "dask of HDF5": lambda folder, values: dask.array.from_array(in_hdf5(folder, values), 2, name=False),
    "to_dask": lambda folder, values: zg.to_dask(zg.create_array(folder / "source", data=values, overwrite=True)) * 1,
}


@pytest.mark.parametrize("resume", [True, "named"])
@pytest.mark.parametrize("kind", LAZY_SOURCES)
def test_a_job_continues_only_while_its_lazy_source_is_unchanged(tmp_path, kind, resume):
    def run(source, **more):
        return zg.copy(source, tmp_path / "target", chunks=2, resume=resume, memory_bytes=1, **more)

    source = LAZY_SOURCES[kind](tmp_path, VALUES)
    for share in 0.5, 0.75:
        with pytest.raises(Interruption):
            run(source, progress=stop_at(share))
    for each in inputs_of(source):
        if hasattr(each, "file"):
            each.file.close()
    source = LAZY_SOURCES[kind](tmp_path, changed := np.r_[99, VALUES[1:]])
    with pytest.raises(zg.NodeExistsError, match="sources differ"):
        run(source)
    assert run(source, overwrite=True)[:].tolist() == changed.tolist()


def test_a_failed_save_to_an_older_group_can_be_repeated(store):
    zg.save_group(store, a=VALUES)
    with pytest.raises(ZeroDivisionError):
        zg.save_group(store, b=VALUES, c=dask.array.from_delayed(dask.delayed(divmod)(1, 0), (1,), int))
    zg.save_group(store, b=VALUES, c=VALUES)
    assert sorted(zg.load(store)) == ["a", "b", "c"]


def test_appenders_to_a_dataset_take_turns(store):
    def table(number):
        return xr.Dataset(dict.fromkeys("uv", ("t", [number] * 3)))

    zg.to_zarr(table(9), store, durable=False)
    together(lambda index: zg.to_zarr(table(index), store, append_dim="t", durable=False), 4)
    u, v = (zg.load(store, name).tolist() for name in "uv")
    assert (u, sorted(u[::3])) == (v, [0, 1, 2, 3, 9])


def test_a_dataset_on_a_rectilinear_grid_grows_only_after_its_values_are_written():
    def look(values):
        seen.append(zg.open_array(objects, "u").shape)
        return values

    zg.create_array(objects := {}, "u", data=VALUES, chunks=[[3, 5]], dimension_names=["t"])
    seen, more = [], dask.array.from_array(-VALUES).map_blocks(look, meta=VALUES[:0])
    zg.to_zarr(xr.Dataset({"u": ("t", more)}), objects, append_dim="t")
    assert (seen, zg.load(objects, "u").tolist()) == ([(8,)], [*VALUES, *-VALUES])
