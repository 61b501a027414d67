"""Servers with habits of their own, each as a local stand-in that behaves as its documentation or a report says."""

import base64
import hashlib
import itertools
import json
import pickle
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.stores.bucket_server import BucketHandler, serve_bucket
from tests.stores.helpers import LIMIT, fetch, increment, noise, put, whole
from tests.stores.http_server import Handler, serve
from zarr_gpu.errors import StoreError
from zarr_gpu.stores import LocalStore, ZipStore
from zarr_gpu.stores.remote import bucket
from zarr_gpu.stores.remote.store import RemoteStore
from zarr_gpu.stores.remote.zarr_adapter import ZarrAdapter
from zarr_gpu.stores.resolve import format_named_by, open_store

pytestmark = pytest.mark.usefixtures("home")

ROW_BYTES = 300_000  # so that ranges with a row between them are not merged
VALUES = np.frombuffer(noise(8 * ROW_BYTES), "u1").reshape(8, ROW_BYTES)


def one_shard(folder, values=VALUES):
    zarr.create_array(folder, data=values, chunks=(1, ROW_BYTES), shards=values.shape, compressors=None, overwrite=True)


def is_read_right(array, values=VALUES):
    return array[::2, :50].tolist() == values[::2, :50].tolist()


def chunk_requests(server):
    return [request for request in server.requests if "/c/" in request.path]


class IgnoresSuffixes(Handler):
    def tags(self, status):
        return {**super().tags(status), **self.server.own_headers}

    def respond(self):
        if self.headers.get("Range", "").startswith("bytes=-"):
            del self.headers["Range"]
        super().respond()


@pytest.mark.parametrize(("own_headers", "suffixes"), [({"x-ms-request-id": "1"}, 0), ({}, 1)], ids=["Azure", "other"])
def test_a_server_that_ignores_suffix_ranges_is_asked_for_ordinary_ones(tmp_path, own_headers, suffixes):
    for name in "ab":
        one_shard(tmp_path / name)
    with serve(tmp_path, handler=IgnoresSuffixes, own_headers=own_headers) as server:
        store = open_store(server.url)
        assert all(is_read_right(zg.open_array(store, path=name)) for name in "ab")
    ranges = [request.headers["Range"] for request in chunk_requests(server)]
    assert (sum("=-" in each for each in ranges), len(ranges)) == (suffixes, suffixes + 2 * (2 + 4))


class Mirrors(Handler):
    def tags(self, status):
        return {"ETag": f'"{next(self.server.mirrors)}"'}


@pytest.mark.parametrize("count", [2, 3])
def test_mirrors_with_their_own_etags_serve_a_shard_by_ranges(tmp_path, device, count):
    one_shard(tmp_path)
    with serve(tmp_path, handler=Mirrors, mirrors=itertools.cycle(range(count))) as server:
        array = zg.open_array(server.url, device=device)
        assert all(is_read_right(array) for _ in range(2))
    assert all("Range" in request.headers for request in chunk_requests(server))


def test_a_server_that_never_repeats_an_etag_is_asked_once_for_the_whole_shard(tmp_path):
    one_shard(tmp_path)
    with serve(tmp_path, handler=Mirrors, mirrors=itertools.count()) as server:
        assert is_read_right(zg.open_array(server.url))
    assert sum("Range" not in request.headers for request in chunk_requests(server)) == 1


def test_mirrors_that_hold_different_contents_are_never_mixed(tmp_path):
    class OutOfStep(Handler):
        def respond(self):
            self.file = tmp_path / next(self.server.mirrors)
            super().respond()

    put(LocalStore(tmp_path), {"old": b"0" * 100, "new": b"1" * 100})
    with serve(tmp_path, handler=OutOfStep, mirrors=itertools.cycle(["old", "new"])) as server:
        found, _ = fetch(open_store(server.url), [("a", start, 1) for start in range(20)])
    assert set(found) in ({b"0"}, {b"1"})


class Redirects(Handler):
    def respond(self):
        path = self.path.rpartition("/resolve/")[2].partition("/")[2] or self.path[1:]
        self.answer(302, {"Location": f"{self.server.target}/{path}?signature={len(self.server.requests)}"})


def test_the_ranges_of_a_read_follow_one_redirect_and_the_next_read_sees_a_change(tmp_path):
    one_shard(tmp_path / "first")
    one_shard(tmp_path / "second", VALUES[::-1])
    with serve(tmp_path) as cdn, serve(tmp_path, handler=Redirects, target=f"{cdn.url}/first") as server:
        array = zg.open_array(server.url, storage_options={"headers": {"X-Key": "1"}})
        assert is_read_right(array)
        assert (len(chunk_requests(server)), len(chunk_requests(cdn))) == (1, 5)
        assert is_read_right(array)  # now with the index at hand
        assert len(chunk_requests(server)) == 2
        server.target = f"{cdn.url}/second"
        assert is_read_right(array, VALUES[::-1])
    assert not any("X-Key" in request.headers for request in cdn.requests)


@pytest.mark.parametrize("fault", [403, 404, 503, "reset"])
def test_a_redirect_to_a_commits_file_lasts_until_it_fails(tmp_path, fault):
    one_shard(tmp_path)
    with serve(tmp_path) as cdn, serve(tmp_path, handler=Redirects, target=cdn.url) as server:
        array = zg.open_array(f"{server.url}/datasets/me/data/resolve/{'a' * 40}")
        assert all(is_read_right(array) for _ in range(3))
        assert len(chunk_requests(server)) == 1
        cdn.faults.append(fault)
        assert is_read_right(array)
        assert len(chunk_requests(server)) == 2


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"RateLimit": '"api";r=12;t=9, "resolvers";r=0;t=280'}, 280),
        ({"RateLimit": "limit=100, remaining=0, reset=50"}, 50),
        ({"RateLimit-Reset": "40"}, 40),
    ],
)
def test_a_quota_is_waited_out(tmp_path, headers, seconds):
    pauses = []
    with serve(tmp_path) as server:
        server.faults.extend([(429, headers)] * 2)
        assert open_store(server.url)._client.read("a", LIMIT, pauses.append) is None
    assert pauses == [seconds] * 2


def test_a_wait_that_is_too_long_is_an_error_at_once(tmp_path):
    with serve(tmp_path) as server:
        for seconds, options in ("86400", {}), ("60", {"retry_seconds": 1}):
            server.faults.append((429, {"Retry-After": seconds}))
            with pytest.raises(StoreError, match=f"HTTP 429.*a wait of {seconds} s"):
                open_store(server.url, storage_options=options).read(["a"], LIMIT)


class Hub(Redirects):
    def respond(self):
        path = unquote(urlsplit(self.path).path)
        if self.headers["Authorization"] != "Bearer hf_test":
            return self.answer(401)
        if "/resolve/" in path:
            exists = (self.server.folder / path.partition("/resolve/main/")[2]).is_file()
            return super().respond() if exists else self.answer(404, {"X-Error-Code": "EntryNotFound"})
        answer = {"id": "me/data", "sha": "a" * 40}
        if "/tree/" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            answer = [
                {"type": "directory" if each.is_dir() else "file", "path": f"{folder}/{each.name}".lstrip("/")}
                | {"oid": "1", "size": each.stat().st_size}
                for each in (self.server.folder / folder).iterdir()
            ]
        self.answer(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())


def test_hugging_face_costs_one_api_call_and_one_redirect_for_each_object(tmp_path, home, monkeypatch):
    for name in "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET":
        monkeypatch.setenv(name, "1")
    with serve(tmp_path) as cdn, serve(tmp_path, handler=Hub, target=cdn.url) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "ENDPOINT", hub.url)
        group = zarr.create_group(tmp_path / "é g")
        group.create_array("small", shape=(20,), chunks=(1,), dtype="u1")[:15] = 1
        one_shard(tmp_path / "é g/sharded")
        url, options = "hf://datasets/me/data/é g", {"endpoint": hub.url, "token": "hf_test"}
        ours = zg.open_group(url, storage_options=options)
        small = pickle.loads(pickle.dumps(ours["small"]))
        assert (small[:].sum(), is_read_right(ours["sharded"])) == (15, True)
        assert (len(chunk_requests(hub)), sum("/api/datasets" in each.path for each in hub.requests)) == (21, 1)
        assert not any("Authorization" in request.headers for request in cdn.requests)
        assert sorted(ours) == ["sharded", "small"]
        assert open_store(fsspec.get_mapper(url, **options)).read(["zarr.json"], LIMIT) != [None]
        assert isinstance(open_store(zarr.storage.FsspecStore.from_url(url, options)), RemoteStore)
        hub.faults.append((404, {"X-Error-Code": "RevisionNotFound"}))
        with pytest.raises(StoreError, match="RevisionNotFound"):
            fetch(open_store(url, storage_options=options), [whole("small/c/0")])


@pytest.fixture
def s3_server(tmp_path):
    with serve_bucket(tmp_path) as server:
        server.open = lambda: open_store("s3://bucket", storage_options=server.s3_options)
        yield server


def puts(server):
    return [request for request in server.requests if request.method == "PUT"]


def test_ceph_gets_etags_without_quotes_and_still_orders_writers(s3_server):
    class Ceph(BucketHandler):
        def change(self):
            if tag := self.headers["If-Match"]:
                self.headers.replace_header("If-Match", f'"{tag}"')
            return super().change()

    s3_server.RequestHandlerClass = Ceph
    for _ in range(4):
        increment(s3_server.open(), "n", 1)
    assert len(puts(s3_server)) == 4 + 1
    s3_server.faults.extend([None, lambda: put(LocalStore(s3_server.folder), {"bucket/n": b"10"})])
    increment(s3_server.open(), "n", 1)
    assert (s3_server.open().read(["n"], LIMIT), len(puts(s3_server))) == ([b"11"], 5 + 2)


def test_a_server_that_rejects_every_etag_is_named_after_four_tries(s3_server):
    put(store := s3_server.open(), {"n": b"1"})
    s3_server.faults.extend([None, 412] * 4)
    with pytest.raises(StoreError, match=r"has not changed.*conditional_writes"):
        increment(store, "n", 1)
    assert len(puts(s3_server)) == 1 + 4


def test_a_bucket_with_object_lock_gets_checksums_once_it_asks(s3_server, monkeypatch):
    class Locked(BucketHandler):
        def respond(self):
            if self.command == "PUT" and "Content-MD5" not in self.headers:
                words = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests"
                return self.answer(400, {}, f"<Code>InvalidRequest</Code><Message>{words}</Message>".encode())
            return super().respond()

    s3_server.RequestHandlerClass = Locked
    put(s3_server.open(), {"a": b"1"})
    monkeypatch.setattr(bucket, "PART_BYTES", 2)
    started = b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
    s3_server.faults.extend([(200, {}, started), 200, 200, (200, {}, b"<CompleteMultipartUploadResult/>")])
    put(s3_server.open(), {"b": b"2222"})
    sums = [base64.b64encode(hashlib.md5(data).digest()).decode() for data in (b"1", b"22", b"22")]
    assert [request.headers.get("Content-MD5") for request in puts(s3_server)] == [None, *sums]


def file_system(names, module, **options):
    kind = fsspec.AbstractFileSystem
    for name in names:
        kind = type(name, (kind,), {"__module__": module, "cachable": False})
    return kind(**options)


def test_gcsfs_is_recognised_by_any_name_but_not_a_users_subclass(s3_server):
    cases = [("ExtendedGcsFileSystem", "gcsfs.extended_gcsfs"), ("Newer", "gcsfs.newer"), ("Decrypting", "mine")]
    systems = [file_system(["GCSFileSystem", name], module, **s3_server.gs_options) for name, module in cases]
    assert [isinstance(open_store(each.get_mapper("bucket")), RemoteStore) for each in systems] == [True, True, False]


def test_the_errors_that_a_zarr_python_store_allows_still_mean_missing(s3_server):
    aiohttp = pytest.importorskip("aiohttp")
    s3_server.missing_status = 403
    allowed = zarr.storage.FsspecStore.from_url(s3_server.url).allowed_exceptions
    web = zarr.storage.FsspecStore.from_url(s3_server.url, allowed_exceptions=(*allowed, aiohttp.ClientResponseError))
    s3 = file_system(["S3FileSystem"], "s3fs", **s3_server.s3_options)
    s3.async_impl = s3.asynchronous = True
    in_bucket = zarr.storage.FsspecStore(s3, path="bucket", allowed_exceptions=(*allowed, PermissionError))
    for theirs, kind in (web, ZarrAdapter), (in_bucket, RemoteStore):
        assert (type(store := open_store(theirs)), store.read(["absent"], LIMIT)) == (kind, [None])


def test_url_pipelines_open_folders_zip_files_and_zarr_pythons_own_roots(tmp_path):
    if not hasattr(zarr.storage, "URLPipeline"):
        pytest.skip("needs zarr-python 3.5")
    pipeline = zarr.storage.URLPipeline.from_url
    for store in LocalStore(tmp_path / "s"), ZipStore(tmp_path / "s.bin"):
        zg.create_array(store, name="g/a b", data=[1, 2])
    with serve(tmp_path) as server:
        for root in f"file:{tmp_path}", f"file://localhost{tmp_path}", server.url:
            for rest in "s|zarr3:g/a b", "s/g|zarr:a b", "s.bin|zip:g|zarr3:a b", "s.bin|zip:g/a b":
                assert zg.open_array(pipeline(f"{root}/{rest}"))[:].tolist() == [1, 2]
    theirs = zarr.create_array(in_memory := pipeline(f"memory:{tmp_path.name}"), data=np.arange(2))
    zg.open_array(in_memory, mode="r+")[0] = 5
    assert theirs[:].tolist() == [5, 1]
    assert format_named_by(pipeline("file:/a|zarr2:"), None) == 2
    zg.create_array(pipeline(f"file:{tmp_path}/old|zarr2:"), data=[1])
    assert (tmp_path / "old/.zarray").exists()
    with pytest.raises(ValueError, match="contradicts"):
        format_named_by(pipeline("file:/a|zarr2:"), 3)
