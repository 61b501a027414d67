"""Another library changes an array or a hierarchy behind the back of an open handle or a consolidated copy."""

import base64
import os
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.stores.http_server import serve
from zarr_gpu.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

VALUES = np.arange(1, 9, dtype="int32")
CHANGES = {
    "replaced": lambda path: zarr.create_array(path, data=VALUES.astype("float32"), chunks=(4,), overwrite=True),
    "cut anew": lambda path: zarr.create_array(path, data=VALUES, chunks=(2,), overwrite=True),
    "renamed": lambda path: path.rename(path.with_name("other")),
    "deleted": shutil.rmtree,
    "shrunk": lambda path: zarr.open_array(path, mode="r+").resize((3,)),
}


def consolidated_group(folder, zarr_format=3):
    zg.create_array(folder, "a", data=VALUES, chunks=4, zarr_format=zarr_format, durable=False)
    zg.consolidate_metadata(folder, durable=False)


@pytest.mark.parametrize("change", CHANGES)
def test_a_read_raises_however_the_array_was_opened(tmp_path, device, change, monkeypatch):
    monkeypatch.setattr("zarr_gpu.stores.local.files._TICK_NS", 0)  # so that a `stat` is relied on at once
    monkeypatch.setattr("zarr_gpu.stores.remote.store.RemoteStore.recheck_seconds", 1e-9)
    consolidated_group(tmp_path)
    with serve(tmp_path) as server:
        used = [zg.open_array(store, "a", device=device) for store in (tmp_path, server.url)]
        assert [array[:].tolist() for array in used] == [VALUES.tolist()] * 2
        CHANGES[change](tmp_path / "a")
        copied = [zg.open_consolidated(store, device=device)["a"] for store in (tmp_path, server.url)]
        for array in *used, *copied, pickle.loads(pickle.dumps(used[0])):
            with pytest.raises((zg.MetadataError, zg.NodeNotFoundError, IndexError), match="since it was opened"):
                array[2:]


@pytest.mark.parametrize("key", [np.s_[:3], np.s_[2::-2], [2, 0], 2])
def test_a_read_within_what_is_left_of_an_array_that_has_shrunk_is_served(tmp_path, key):
    array = zg.create_array(tmp_path, data=VALUES, chunks=4)
    CHANGES["shrunk"](tmp_path)
    np.testing.assert_array_equal(array[key], VALUES[key])
    for outside in np.s_[3::-2], [0, 3], 3:
        with pytest.raises(IndexError, match="shrunk"):
            array[outside]


def test_a_read_of_a_folder_pays_one_stat(tmp_path, monkeypatch):
    monkeypatch.setattr("zarr_gpu.stores.local.files._TICK_NS", 0)
    monkeypatch.setattr("zarr_gpu.stores.local.files._COARSE_TICK_NS", 0)
    array, paths, stat = zg.create_array(tmp_path, data=VALUES), [], os.stat
    array[0]
    monkeypatch.setattr(zg.LocalStore, "read", None)
    monkeypatch.setattr(os, "stat", lambda path, **keywords: paths.append(path) or stat(path, **keywords))
    assert array[1] == 2
    assert paths == [f"{tmp_path}/zarr.json"]


def test_reads_over_a_network_share_one_look(tmp_path, monkeypatch):
    monkeypatch.setattr("zarr_gpu.stores.remote.store.RemoteStore.recheck_seconds", 3600)
    consolidated_group(tmp_path)
    with serve(tmp_path) as server:
        array = zg.open_group(server.url)["a"]
        server.requests.clear()
        assert [array[index] for index in range(4)] == [1, 2, 3, 4]
        assert len(server.requests) == 4 + 1


def test_a_store_with_only_the_consolidated_copy_of_the_documents_is_read(tmp_path):
    consolidated_group(tmp_path, 2)
    (tmp_path / "a/.zarray").unlink()
    with serve(tmp_path) as server:
        for store in tmp_path, server.url:
            assert zg.open_group(store)["a"][:].tolist() == zg.copy(store, None)["a"][:].tolist() == VALUES.tolist()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_stale_consolidated_copy_hides_nothing(tmp_path, zarr_format):
    consolidated_group(tmp_path, zarr_format)
    zarr.open_array(tmp_path / "a", mode="r+").append(VALUES)
    zarr.create_array(tmp_path / "b", data=VALUES, zarr_format=zarr_format)
    stale = zg.open_consolidated(tmp_path)
    for group in zg.open_group(tmp_path), zg.copy(stale, None):
        assert {name: array.shape for name, array in group.arrays()} == {"a": (16,), "b": (8,)}
    assert {name: len(values) for name, values in zg.load(tmp_path, use_consolidated=True).items()} == {"a": 16, "b": 8}
    with pytest.raises(zg.MetadataError, match=r"has shape \(16,\)"):
        zg.copy(stale["a"], None)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_variable_is_not_unpacked_by_the_scale_that_it_once_had(tmp_path, zarr_format):
    def write(scale):
        encoding = {"v": {"dtype": "int16", "scale_factor": scale, "_FillValue": -1}}
        zg.to_zarr(xr.Dataset({"v": ("x", VALUES * 1.0)}), tmp_path, "w", encoding=encoding, zarr_format=zarr_format)

    write(0.5)
    dataset = xr.open_dataset(tmp_path, engine="zarr_gpu", device="cpu")
    write(0.25)
    with pytest.raises(zg.MetadataError, match=r"scale_factor 0\.5"):
        dataset.load()


def test_arrays_that_are_no_members_are_copied_and_verified(tmp_path, capsys):
    zarr.create_group(tmp_path)
    zarr.create_array(tmp_path / "2024/01/raw", data=VALUES)
    zarr.create_array(tmp_path / "old", data=VALUES, zarr_format=2)
    zg.consolidate_metadata(tmp_path)
    zg.copy(tmp_path, objects := {})
    for path in "2024/01/raw", "old":
        assert zg.open_group(objects)[path][:].tolist() == VALUES.tolist()
    assert main(["verify", str(tmp_path)]) == 0
    (tmp_path / "2024/01/raw/c/0").write_bytes(b"damaged")
    assert main(["verify", str(tmp_path)]) != 0
    assert "2024/01/raw/c/0" in capsys.readouterr().out
    zarr.create_array(tmp_path / "old/mask", data=VALUES)
    with pytest.raises(zg.UnsupportedError, match="old/mask lies within an array"):
        zg.copy(tmp_path, None)


def test_a_cache_takes_in_no_chunk_of_the_array_that_has_replaced_its_own(tmp_path, device):
    array = zg.create_array(tmp_path, data=VALUES, chunks=4, device=device).cached(1 << 20)
    assert array[0] == 1
    zarr.create_array(
        tmp_path, data=VALUES.astype("float32"), chunks=(4,), compressors=array.compressors, overwrite=True
    )
    for _ in range(2):
        with pytest.raises(zg.MetadataError, match="replaced"):
            array[4:]


def test_a_copy_of_references_behind_zarr_pythons_store_has_their_members():
    zg.create_array(objects := {}, "g/a", data=VALUES, zarr_format=2)
    references = {key: f"base64:{base64.b64encode(data).decode()}" for key, data in objects.items()}
    store = zarr.storage.FsspecStore.from_url("reference://", storage_options={"fo": references}, read_only=True)
    assert zg.copy(store, None)["g/a"][:].tolist() == VALUES.tolist()
