"""S3, against a real server."""

import numpy as np
import pytest
import s3fs
import zarr
from obstore.store import HTTPStore, S3Store

import zarr_gpu
from tests.remote.seaweed import KEY, SECRET
from tests.stores.contract import Contract, Subject
from tests.stores.helpers import LIMIT, everything_said, fetch, finish, forked, noise, put, whole
from tests.stores.http_server import serve
from zarr_gpu.errors import StoreError
from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.remote.filesystem import FileSystemStore
from zarr_gpu.stores.resolve import open_store

SMALLEST_PART_BYTES = 5 << 20


@pytest.fixture
def store(seaweed, url):
    return open_store(url, storage_options=seaweed.storage_options)


@pytest.fixture
def filesystem(seaweed):
    return s3fs.S3FileSystem(**seaweed.storage_options, use_listings_cache=False)


class TestS3(Contract):
    @pytest.fixture
    def subject(self, seaweed, url):
        return Subject(open_store(url, storage_options=seaweed.storage_options), orders_processes=True)


class TestThroughS3fs(Contract):
    @pytest.fixture
    def subject(self, seaweed, url):
        store = open_store(url, storage_options={**seaweed.storage_options, "s3_additional_kwargs": {}})
        assert isinstance(store, FileSystemStore)
        return Subject(store)


class TestThroughObstore(Contract):
    @pytest.fixture
    def subject(self, seaweed, url):
        login = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        theirs = S3Store.from_url(url, endpoint=seaweed.endpoint, client_options={"allow_http": True}, **login)
        return Subject(open_store(zarr.storage.ObjectStore(theirs)), has_versions=False, survives_fork=False)


def test_an_update_through_obstore_keeps_the_change_of_another_process(seaweed, url, store):
    login = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    theirs = S3Store.from_url(url, endpoint=seaweed.endpoint, client_options={"allow_http": True}, **login)
    rivals = [b"1", b"2"]

    def change(old):
        if rivals:
            put(store, {"a": rivals.pop(0)})  # it shares no lock with the other store
        return [old or b"", b"!"]

    with open_store(zarr.storage.ObjectStore(theirs)).writing() as writer:
        writer.update("a", change, LIMIT)
    assert store.read(["a"], LIMIT) == [b"2!"]


def test_the_server_copies_a_replacement(store, monkeypatch):
    zarr_gpu.create_array(store, "é a", data=[1, 2, 3], chunks=2)
    monkeypatch.setattr("zarr_gpu.stores.base.Writer.copy", None)
    assert zarr_gpu.create_array(store, "é a", data=[4.0], overwrite=True)[:].tolist() == [4]
    assert sorted(store.list_keys("é a/")) == ["é a/c/0", "é a/zarr.json"]


def test_a_whole_object_costs_obstore_one_request(tmp_path):
    (tmp_path / "a").write_bytes(b"12345")
    with serve(tmp_path) as server:
        theirs = HTTPStore.from_url(server.url, client_options={"allow_http": True})
        assert fetch(open_store(zarr.storage.ObjectStore(theirs)), [whole("a")])[0] == [b"12345"]
        assert len(server.requests) == 1


@pytest.mark.parametrize("server_settings", [{"ranges": False}, {"longest_range": 64}])
def test_obstore_reads_whole_objects_from_a_server_that_lacks_ranges(tmp_path, server_settings):
    values = zarr.create_array(tmp_path, data=np.arange(400), chunks=(100,))[...]
    with serve(tmp_path, **server_settings) as server:
        theirs = zarr.storage.ObjectStore(HTTPStore.from_url(server.url, client_options={"allow_http": True}))
        np.testing.assert_array_equal(zarr_gpu.open_array(theirs)[...], values)


def test_mappers_and_zarr_python_stores_get_our_client(seaweed, url, store, filesystem):
    theirs = zarr.storage.FsspecStore.from_url(url, storage_options=seaweed.storage_options)
    assert open_store(filesystem.get_mapper(url)) == open_store(theirs) == store


def test_large_objects_go_in_parts(store, url, filesystem, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", SMALLEST_PART_BYTES)
    monkeypatch.setattr(bucket, "_PARTS_IN_FLIGHT", 2)
    data = noise(18 << 20)
    with store.writing() as writer:
        writer.replace("whole", [data[:5], data[5:]])
        upload = writer.begin("steps", head_bytes=100)
        for start in range(100, len(data), 3 << 20):
            upload.append([data[start : start + (3 << 20)]])
        upload.commit(data[:100], guard=lambda: None)
        writer.begin("abandoned").append([data])
    for key in "whole", "steps":
        assert filesystem.info(f"{url}/{key}")["ETag"].endswith('-4"')
        assert filesystem.cat_file(f"{url}/{key}") == fetch(store, [whole(key)], room=len(data))[0][0] == data
    assert store.list_dir("") == (["steps", "whole"], [])
    assert not filesystem.list_multipart_uploads(url.split("/")[2])


def test_a_delete_that_loses_a_race_starts_again(seaweed, url, store, filesystem):
    put(store, {"a": b"empty"})

    def change(old):
        if old != b"empty":
            return [old, b"!"]
        filesystem.pipe_file(f"{url}/a", b"theirs")
        return None

    with store.writing() as writer:
        writer.update("a", change, LIMIT)
    assert store.read(["a"], LIMIT) == [b"theirs!"]


def test_listings_and_deletions_of_several_pages(store, monkeypatch):
    objects = {f"c/{number} <+%41": b"x" for number in range(1100)}
    put(store, objects)
    assert dict(store.list_sizes("")) == dict.fromkeys(objects, 1)
    assert len(store.list_dir("c/")[0]) == 1100
    put(store, {"a\r": b"", "a\n": b""})
    monkeypatch.delattr(bucket.BucketWriter, "put")
    store.delete([*objects, "a\r"])
    assert list(store.list_keys("")) == ["a\n"]


def test_a_wrong_secret_or_bucket_is_an_error(seaweed, url):
    wrong = open_store(url, storage_options={**seaweed.storage_options, "secret": "SECRET", "missing_on_403": True})
    with pytest.raises(StoreError, match="403") as caught:
        fetch(wrong, [whole("a")])
    assert "SECRET" not in everything_said(caught.value)
    with pytest.raises(StoreError, match="NoSuchBucket"):
        fetch(open_store("s3://absent", storage_options=seaweed.storage_options), [whole("a")])


def test_processes_that_share_a_shard_lose_nothing(seaweed, url):
    options = {"storage_options": seaweed.storage_options}
    array = zarr_gpu.create_array(url, shape=(4, 6), dtype="i4", chunks=(1, 2), shards=(4, 6), **options)
    values = np.arange(1, 25).reshape(4, 6)

    def write(row):
        for column in range(6):
            array[row, column] = values[row, column]

    finish(*(forked(write, row) for row in range(4)))
    assert zarr.open_array(url, mode="r", **options)[:].tolist() == values.tolist()


def test_a_zip_file_in_a_bucket(seaweed, url, store, tmp_path, device):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as archive:
        zarr.create_array(archive, data=np.arange(64), chunks=(4,), shards=(32,))
    put(store, {"a.zip": (tmp_path / "a.zip").read_bytes()})
    array = zarr_gpu.open_array(f"{url}/a.zip", storage_options=seaweed.storage_options, device=device)
    assert array[3:40].tolist() == list(range(3, 40))
