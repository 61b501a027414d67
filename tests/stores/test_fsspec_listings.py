"""A copy and a deletion believe a listing, so a folder that could not be listed must not pass for an empty one."""

import numpy as np
import pytest
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import SimpleCacheFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import zarr_gpu
from zarr_gpu.stores.resolve import open_store

VALUES = np.arange(1, 65).reshape(8, 8)


class Share(LocalFileSystem):
    """Has real folders, as SFTP and SMB do."""

    cachable = False
    failing = "no folder"

    def ls(self, path, **keywords):
        if path.endswith(self.failing):
            raise OSError("the share did not answer")
        return super().ls(path, **keywords)


class ZarrShare(zarr.storage.FsspecStore):
    def __init__(self, share, folder):
        super().__init__(AsyncFileSystemWrapper(share, asynchronous=True), path=str(folder))


@pytest.fixture(params=["mapper", "folder", "cache", "zarr-python"])
def shared(request, tmp_path):
    share, folder = Share(), tmp_path / "store"
    zarr.create_array(folder, name="a", data=VALUES, chunks=(2, 2))
    if request.param == "folder":
        return share, DirFileSystem(str(tmp_path), share, skip_instance_cache=True).get_mapper("store")
    if request.param == "cache":
        cache = SimpleCacheFileSystem(fs=share, cache_storage=str(tmp_path / "cache"), skip_instance_cache=True)
        return share, cache.get_mapper(str(folder))
    return share, share.get_mapper(str(folder)) if request.param == "mapper" else ZarrShare(share, folder)


def test_all_folders_are_listed(shared, tmp_path):
    store, folder = open_store(shared[1]), tmp_path / "store"
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    assert dict(store.list_sizes("")) == sizes
    assert sorted(store.list_keys("a/c/1/")) == [f"a/c/1/{column}" for column in range(4)]
    assert list(store.list_keys("absent/")) == list(store.list_keys("a/zarr.json/")) == []


def test_a_copy_has_the_chunks_of_a_folder_that_was_not_listed(shared):
    shared[0].failing = "c/1"
    result = zarr_gpu.copy(zarr_gpu.open_array(shared[1], path="a"), None, memory_bytes=300)
    np.testing.assert_array_equal(result[...], VALUES)


def test_overwriting_leaves_no_old_chunks_in_a_folder_that_was_not_listed(shared, tmp_path):
    shared[0].failing = "c/1"
    with pytest.raises(zarr_gpu.StoreError, match="did not answer"):
        zarr_gpu.create_array(shared[1], name="a", shape=(8, 8), dtype="int64", chunks=2, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "store/a")[...], VALUES)
