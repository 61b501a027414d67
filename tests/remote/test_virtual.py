"""Icechunk, VirtualiZarr and kerchunk: their stores, and our codecs."""

import json
import pickle

import h5py
import icechunk
import netCDF4
import numpy as np
import pytest
import zarr
from kerchunk.hdf import SingleHdf5ToZarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from virtualizarr.parsers import HDFParser

import zarr_gpu
from tests.stores.helpers import finish, forked
from tests.stores.http_server import serve

VALUES = np.random.default_rng(0).integers(1, 1000, (40, 30)).astype("f4")


@pytest.fixture
def repository(tmp_path):
    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "repository")))


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_icechunk_keeps_each_commit(repository, device, shards):
    session = repository.writable_session("main")
    group = zarr_gpu.create_group(session.store, device=device)
    group.create_array("in/x", shape=VALUES.shape, dtype="f4", chunks=(16, 16), shards=shards)[:30] = VALUES[:30]
    first = session.commit("first")
    session = repository.writable_session("main")
    array = zarr_gpu.open_array(session.store, path="in/x", mode="r+", device=device)
    array[30:] = VALUES[30:]
    array.attrs["done"] = True
    session.commit("second")

    theirs = zarr.open_array(repository.readonly_session("main").store, path="in/x", mode="r")
    assert (theirs[:].tolist(), dict(theirs.attrs)) == (VALUES.tolist(), {"done": True})
    old = zarr_gpu.open_group(repository.readonly_session(snapshot_id=first).store, mode="r", device=device)
    assert (list(old), list(old["in"]), "absent" in old) == (["in"], ["x"], False)
    for array in old["in/x"], pickle.loads(pickle.dumps(old["in/x"])):
        assert array[:].tolist() == [*VALUES[:30].tolist(), *[[0] * 30] * 10]
        assert array[3:5, 17].tolist() == VALUES[3:5, 17].tolist()


def test_icechunk_arrays_are_resized_overwritten_and_deleted(repository):
    store = repository.writable_session("main").store
    group = zarr_gpu.create_group(store)
    array = group.create_array("x", data=VALUES, chunks=(16, 16))
    array.resize((10, 30))
    array.resize((40, 30))
    assert zarr.open_array(store, path="x")[:].tolist() == [*VALUES[:10].tolist(), *[[0] * 30] * 30]
    assert not group.create_array("x", shape=(40, 30), dtype="f4", chunks=(16, 16), overwrite=True)[:].any()
    del group["x"]
    assert list(zarr.open_group(store)) == []
    with pytest.raises(zarr_gpu.ReadOnlyError):
        zarr_gpu.open_group(repository.readonly_session("main").store, mode="r+")


def check(array):
    assert array[:].tolist() == VALUES.tolist()


def test_icechunk_in_a_forked_child_is_an_error_and_no_hang(repository):
    store = repository.writable_session("main").store
    check(array := zarr_gpu.create_array(store, data=VALUES, chunks=(16, 16)))

    def read():
        with pytest.raises(zarr_gpu.StoreError, match="spawn"):
            array[:]

    finish(forked(read))


@pytest.fixture(params=["hdf5", "netcdf4"])
def source(request, tmp_path):
    path = tmp_path / "source.nc"
    if request.param == "hdf5":
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=VALUES, chunks=(16, 16), compression="gzip", shuffle=True)
            file.create_dataset("plain", data=VALUES.astype(">i2"))
    else:
        with netCDF4.Dataset(path, "w") as file:
            axes = [file.createDimension(*axis) for axis in zip(("row", "column"), VALUES.shape, strict=True)]
            file.createVariable("x", "f4", axes, zlib=True, shuffle=True, chunksizes=(16, 16))[:] = VALUES
            file.createVariable("plain", "i2", axes, contiguous=True)[:] = VALUES
    return path


def check_group(group):
    assert sorted(group) == ["plain", "x"]
    for name in group:
        check(group[name])
        assert group[name][17:, 5].tolist() == VALUES[17:, 5].tolist()


def manifest_store(source):
    return HDFParser()(source.as_uri(), ObjectStoreRegistry({"file://": LocalStore()}))


def test_virtualizarr_manifests(source, device):
    check_group(zarr_gpu.open_group(manifest_store(source), mode="r", device=device))


def test_virtual_chunks_in_icechunk(source, device):
    prefix, config = source.parent.as_uri() + "/", icechunk.RepositoryConfig.default()
    container = icechunk.VirtualChunkContainer(prefix, icechunk.local_filesystem_store(str(source.parent)))
    config.set_virtual_chunk_container(container)
    storage = icechunk.in_memory_storage()
    repository = icechunk.Repository.create(storage, config, authorize_virtual_chunk_access={prefix: None})
    session = repository.writable_session("main")
    manifest_store(source).to_virtual_dataset().vz.to_icechunk(session.store)
    check_group(zarr_gpu.open_group(session.store, mode="r", device=device))
    source.unlink()
    with pytest.raises(zarr_gpu.StoreError):
        zarr_gpu.open_array(session.store, path="x")[:]


def test_kerchunk_references(source, device):
    references = SingleHdf5ToZarr(str(source), inline_threshold=300).translate()
    (file := source.with_suffix(".json")).write_text(json.dumps(references))
    check_group(zarr_gpu.open_group("reference://", mode="r", storage_options={"fo": str(file)}, device=device))
    theirs = zarr.storage.FsspecStore.from_url("reference://", storage_options={"fo": references}, read_only=True)
    check_group(zarr_gpu.open_group(theirs, mode="r", device=device))


def test_kerchunk_references_to_a_faulty_web_server(source):
    with serve(source.parent) as server, source.open("rb") as file:
        references = SingleHdf5ToZarr(file, f"{server.url}/{source.name}", inline_threshold=0).translate()
        group = zarr_gpu.open_group("reference://", mode="r", storage_options={"fo": references})
        server.faults.extend([503, "short", "reset"])
        check_group(group)
        finish(forked(check_group, group))
        server.ranges = False
        with pytest.raises(zarr_gpu.StoreError, match="ignores byte ranges"):
            group["x"][:]


def test_a_cached_web_server_is_retried(tmp_path):
    zarr.create_array(tmp_path / "x", data=VALUES, chunks=(16, 16))
    with serve(tmp_path) as server:
        options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
        array = zarr_gpu.open_array(f"simplecache::{server.url}/x", storage_options=options)
        server.faults.extend([503, 503, "reset", "short"])
        check(array)
        server.requests.clear()
        check(array)
        assert not server.requests
