"""Arrays and hierarchies behind servers. Every client is given a local endpoint and dummy keys."""

import json
import pickle
import uuid
from functools import partial

import fsspec
import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.stores.bucket_server import serve_bucket
from tests.stores.http_server import serve
from zarr_gpu.errors import CorruptChunkError, NodeNotFoundError, ReadOnlyError, StoreError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


@pytest.fixture
def server(tmp_path):
    with serve_bucket(tmp_path) as server:
        yield server


def consolidated_hierarchy(store, zarr_format=3):
    zarr.create_group(store, zarr_format=zarr_format).create_group("g").create_array("x", data=np.arange(4))
    zarr.consolidate_metadata(store)


def copy_of(store):
    return {path: getattr(node, "shape", None) for path, node in zarr.open_consolidated(store, mode="r").members(None)}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("root", ["bucket", "bucket/deep/root.zarr"])
def test_a_change_deep_in_a_bucket_refreshes_the_copies_above(server, root, zarr_format):
    consolidated_hierarchy(folder := server.folder / root, zarr_format)
    options = {"storage_options": server.s3_options}
    zarr_gpu.open_array(f"s3://{root}/g/x", mode="r+", **options).resize((9,))
    zarr_gpu.create_array(f"s3://{root}/g/y", shape=2, dtype="u1", **options)
    assert copy_of(folder) == {"g": None, "g/x": (9,), "g/y": (2,)}
    assert all(request.path.startswith("/bucket/") for request in server.requests)


@pytest.mark.parametrize("way", ["url", "chain", "mapper", "zarr-python"])
def test_a_change_deep_in_another_librarys_store_refreshes_the_copies_above(way, tmp_path):
    root = f"memory://{uuid.uuid4().hex}"
    top = zarr.storage.MemoryStore() if way == "zarr-python" else root
    consolidated_hierarchy(top)
    store, options = {
        "url": (f"{root}/g/x/", None),
        "chain": (f"simplecache::{root}/g/x", {"simplecache": {"cache_storage": str(tmp_path)}}),
        "mapper": (fsspec.get_mapper(f"{root}/g/x"), None),
        "zarr-python": (zarr.open_array(top, path="g/x").store_path, None),
    }[way]
    zarr_gpu.open_array(store, mode="r+", storage_options=options).resize((9,))
    assert copy_of(top)["g/x"] == (9,)


def test_a_change_is_refused_if_a_copy_above_can_be_read_but_not_written(server):
    consolidated_hierarchy(folder := server.folder / "bucket/root")
    array = zarr_gpu.open_array("s3://bucket/root/g/x", mode="r+", storage_options=server.s3_options)
    server.denies = lambda method, path: method == "PUT" and "/g/x/" not in path
    with pytest.raises(ReadOnlyError, match="consolidated metadata of s3://bucket/root"):
        array.resize((9,))
    assert zarr.open_array(folder / "g/x").shape == (4,)
    server.denies = lambda method, path: "g/x" not in path.replace("%2F", "/")  # credentials for this prefix alone
    array.resize((9,))
    assert zarr.open_array(folder / "g/x").shape == (9,)


def test_a_failure_above_is_not_taken_for_the_top(server):
    consolidated_hierarchy(server.folder / "bucket/root")
    server.denies = lambda method, path: path.endswith("/g/zarr.json") and 1 / 0  # the server hangs up
    array = zarr_gpu.open_array(
        "s3://bucket/root/g/x", mode="r+", storage_options=server.s3_options | {"retry_seconds": 0}
    )
    with pytest.raises(StoreError, match=r"g/zarr\.json"):
        array.resize((9,))


@pytest.mark.parametrize("separator", "./")
def test_undeclared_separators_are_found_without_a_listing_or_a_first_chunk(tmp_path, device, separator):
    keys = {"name": "v2", "separator": separator}
    theirs = zarr.create_array(
        tmp_path / "a.b", shape=(8, 8), chunks=(2, 2), dtype="i2", zarr_format=2, chunk_key_encoding=keys
    )
    theirs[5:, 3:] = 7
    values, document = theirs[:], json.loads((tmp_path / "a.b/.zarray").read_text())
    del document["dimension_separator"]
    (tmp_path / "a.b/.zarray").write_text(json.dumps(document))
    with serve(tmp_path) as server:
        opened = partial(zarr_gpu.open_array, server.url, path="a.b", device=device)
        for array in pickle.loads(pickle.dumps(opened())), opened().cached(1 << 20, on="host"):
            assert array[:2].tolist() == values[:2].tolist()
            assert array[:].tolist() == values.tolist()
        (array := opened())[7, 7]
        server.requests.clear()
        assert array[:].tolist() == values.tolist()
        assert len(server.requests) == 16


def sharded(folder, **layout):
    values = np.arange(1, 1 + 22 * 30, dtype="i4").reshape(22, 30)
    values[:8, :12] = values[8:12, :4] = 0  # a shard and a chunk are absent
    zarr.create_array(folder, data=values, **{"chunks": (4, 4), "shards": (8, 12)} | layout)
    return values


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_small_shards_that_are_wanted_whole_take_one_request(tmp_path, device, index_location):
    values = sharded(tmp_path, shards={"shape": (8, 12), "index_location": index_location})
    with serve(tmp_path) as server:
        array = zarr_gpu.open_array(server.url, device=device, decode="host")
        assert array[::-1].tolist() == values[::-1].tolist()
        assert ["Range" in request.headers for request in server.requests[1:]] == [False] * 9
        server.requests.clear()
        assert array[5:].tolist() == values[5:].tolist()
        assert {request.path[:4] for request in server.requests if "Range" in request.headers} == {"/c/0"}
        overlapping = zarr_gpu.read_many([array.lazy[:16], array.lazy[6:, 1:]])
        assert [part.tolist() for part in overlapping] == [values[:16].tolist(), values[6:, 1:].tolist()]
        with pytest.raises(NodeNotFoundError, match=r"c/1/0, chunk \(0, 0\)"):
            zarr_gpu.open_array(server.url, missing="raise")[8:]


def test_a_small_shard_that_is_padded_is_read_and_one_that_is_damaged_is_named(tmp_path, device):
    values, shard = sharded(tmp_path), tmp_path / "c/1/1"
    data, index_bytes = shard.read_bytes(), 6 * 16 + 4
    with serve(tmp_path) as server:
        array = zarr_gpu.open_array(server.url, device=device, decode="host")
        shard.write_bytes(data[:-index_bytes] + bytes(100_000) + data[-index_bytes:])
        assert array[:].tolist() == values.tolist()
        for damaged in b"", data[:-1], data[10:], bytes(4) + data[4:]:
            shard.write_bytes(damaged)
            with pytest.raises(CorruptChunkError, match="shard c/1/1"):
                array[:]


def test_a_long_read_takes_a_few_requests_for_each_core(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    zarr.create_array(tmp_path, shape=(128, 1 << 20), dtype="u1", chunks=(1, 1 << 18), shards=(64, 1 << 20))[:] = 1
    with serve(tmp_path) as server:
        array = zarr_gpu.open_array(server.url, device="cpu")
        server.requests.clear()
        assert array[:].all()
    assert len(server.requests) <= 10  # with the two indexes
