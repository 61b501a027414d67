import errno
import os
import pickle
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.stores.bucket_server import serve_bucket
from tests.stores.contract import Contract, ReadContract, Subject
from tests.stores.helpers import expected, fetch, finish, forked, noise, put, whole
from tests.stores.http_server import serve
from zarr_gpu.stores import disk_cache
from zarr_gpu.stores.local.locks import locked
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import CHANGED, MISSING

BLOCK, ROOM = 4000, 1 << 26
VALUES = np.random.default_rng(0).integers(0, 1 << 16, (64, 256), "u2")
DATA = noise(10 * BLOCK + 7)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(disk_cache, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(disk_cache, "_BATCH_BYTES", 6 * BLOCK)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    store = zg.LocalStore(tmp_path / "served")
    put(store, {"key": DATA})
    return store


@pytest.fixture
def server(source):
    with serve(source.root) as server:
        yield server


def kept(folder):
    return sorted(folder.glob("*/??/*"))


def kept_bytes(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in kept(folder))


def ranges_asked(server):
    """Since the last call."""
    asked, server.requests[:] = [request.headers.get("Range", "whole") for request in server.requests], []
    return asked


def read(store, key="key"):
    return fetch(store, [whole(key)])[0][0]


class TestOverABucket(Contract):
    @pytest.fixture
    def subject(self, tmp_path, folder):
        (served := tmp_path / "served").mkdir()
        with serve_bucket(served) as server:
            store = zg.DiskCache("gs://bucket/root", folder, ROOM, storage_options=server.gs_options)
            yield Subject(store, orders_processes=True)


class TestOverLocalStores(Contract):
    @pytest.fixture(params=["memory", "folder", "zip", "tiny"])
    def subject(self, request, tmp_path, folder):
        origin = {"folder": tmp_path / "origin", "zip": tmp_path / "origin.zip"}.get(request.param)
        store = zg.DiskCache(origin, folder, 5 * BLOCK if request.param == "tiny" else ROOM)
        return Subject(store, orders_processes=origin is not None)


@pytest.mark.filterwarnings("ignore:DiskCache keeps nothing")
class TestOverTheWeb(ReadContract):
    @pytest.fixture(params=[{"ranges": False}, {"etags": False}, {"gzip": True}], ids=str)
    def subject(self, request, source, folder):
        with serve(source.root, **request.param) as server:
            yield Subject(zg.DiskCache(server.url, folder, ROOM), source, has_versions=server.etags, can_list=False)


class TestImmutable(ReadContract):
    test_a_replaced_or_deleted_object_is_noticed = None  # the caller has promised that there is none

    @pytest.fixture
    def subject(self, folder):
        origin = open_store(zarr.storage.MemoryStore())
        return Subject(zg.DiskCache(origin, folder, ROOM, immutable=True), origin, has_versions=False)


@pytest.mark.parametrize("immutable", [False, True])
def test_fuzz_rows_against_the_objects_while_entries_are_evicted(folder, immutable):
    random, origin = np.random.default_rng(1), zg.MemoryStore()
    objects = {str(size): noise(size) for size in (0, 1, BLOCK, 3 * BLOCK - 1, 20 * BLOCK + 1)}
    put(origin, objects)
    store = zg.DiskCache(origin, folder, 20 * 4096, immutable=immutable)
    for case in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 100))):
        rows = []
        for key in map(str, random.permutation(list(objects))[:3]):
            if not immutable and random.random() < 0.2:
                objects[key] = noise(int(key), case + 1)
                put(origin, {key: objects[key]})
            spans = random.integers(1, int(key) + 9, (random.integers(1, 4), 2)).tolist()
            ranged = [(key, -size if start % 4 == 0 else start - 1, size) for start, size in spans]
            rows += [whole(key)] if random.random() < 0.2 else ranged
        assert fetch(store, rows)[0] == expected(objects, rows)
        assert kept_bytes(folder) <= 20 * 4096


@pytest.mark.parametrize("shards", [None, (32, 256)])
@pytest.mark.parametrize("immutable", [False, True])
def test_other_crops_in_a_later_epoch_download_nothing(source, server, folder, device, shards, immutable):
    zarr.create_array(source.root / "x", data=VALUES, chunks=(16, 64), shards=shards)

    def opened():
        return zg.open_array(zg.DiskCache(server.url, folder, ROOM, immutable=immutable), path="x", device=device)

    for key in np.s_[:, :100], np.s_[:, 100:]:
        assert opened()[key].tolist() == VALUES[key].tolist()
    ranges_asked(server)
    origins = np.random.default_rng(0).integers(0, [44, 200], (4, 2))
    boxes = opened().read_boxes(origins, (20, 50))
    assert boxes.tolist() == [VALUES[y : y + 20, x : x + 50].tolist() for y, x in origins]
    paths = [request.path for request in server.requests]
    assert len(paths) == len(set(paths))
    assert set(ranges_asked(server)) == (set() if immutable else {"whole", "bytes=0-0"})


def test_only_the_blocks_that_are_not_kept_are_asked_for(server, folder):
    store = zg.DiskCache(server.url, folder, ROOM)
    assert fetch(store, [("key", 10, BLOCK)])[0] == [DATA[10 : 10 + BLOCK]]
    assert ranges_asked(server) == [f"bytes=0-{2 * BLOCK - 1}"]
    assert fetch(store, [("key", BLOCK, BLOCK + 1), ("key", 4 * BLOCK, 1)])[0][0] == DATA[BLOCK : 2 * BLOCK + 1]
    assert ranges_asked(server) == [f"bytes={2 * BLOCK}-{5 * BLOCK - 1}"]


@pytest.mark.parametrize("replaced", [False, True])
def test_the_threads_of_a_read_share_one_check(source, server, folder, replaced):
    store, data = zg.DiskCache(server.url, folder, ROOM), noise(len(DATA), int(replaced))
    read(store)
    ranges_asked(server)
    if replaced:
        put(source, {"key": data})
    server.latency = 0.02
    with store.snapshot() as snapshot, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda start: fetch(snapshot, [("key", start, 9)])[0][0], range(4)))
    assert found == [data[start : start + 9] for start in range(4)]
    assert replaced or ranges_asked(server) == ["bytes=0-0"]


def test_another_process_hits(server, folder):
    store = zg.DiskCache(server.url, folder, ROOM, immutable=True)
    finish(forked(fetch, zg.DiskCache(server.url, folder, ROOM, immutable=True), [whole("absent"), whole("key")]))
    ranges_asked(server)
    assert fetch(pickle.loads(pickle.dumps(store)), [whole("absent"), whole("key")])[0] == [MISSING, DATA]
    assert ranges_asked(server) == []


@pytest.mark.parametrize("shards", [None, (32, 256)])
def test_sees_its_own_writes_and_other_writers(tmp_path, folder, device, shards):
    (served := tmp_path / "served").mkdir()
    with serve_bucket(served) as server:
        origin = open_store("gs://bucket/root", storage_options=server.gs_options)
        layout = {"shape": VALUES.shape, "dtype": "u2", "chunks": (16, 128), "shards": shards, "compressors": None}
        ours = zg.create_array(zg.DiskCache(origin, folder, ROOM), device=device, **layout)
        theirs, values = zg.open_array(origin, mode="r+"), np.zeros_like(VALUES)
        for writer, key, new in (theirs, ..., VALUES), (ours, 3, 7), (theirs, 40, 9), (theirs, np.s_[:32], 0):
            writer[key] = values[key] = new
            assert ours[:].tolist() == values.tolist()
    assert kept(folder)


@pytest.mark.parametrize("immutable", [False, True])
def test_blocks_of_two_versions_are_never_joined(source, server, folder, immutable):
    store, new = zg.DiskCache(server.url, folder, ROOM, immutable=immutable), noise(len(DATA), 1)
    for versions_known in True, False:
        store.clear()
        put(source, {"key": DATA})
        version = fetch(store, [("key", 0, 8)])[1].version
        put(source, {"key": new})
        found, _ = fetch(store, [("key", 0, 3 * BLOCK)], versions=version if versions_known else None)
        assert found == [CHANGED if versions_known else new[: 3 * BLOCK]]
        assert read(store) == new


def test_a_version_that_a_later_change_could_share_is_not_kept(source, server, folder):
    server.last_modified = True
    store = zg.DiskCache(server.url, folder, ROOM)
    os.utime(source.root / "key", (4e9, 4e9))
    assert (read(store), kept(folder)) == (DATA, [])
    os.utime(source.root / "key", (1e9, 1e9))
    assert read(store) == DATA
    assert kept(folder)


def test_a_store_without_reliable_versions_is_not_kept_and_says_so(source, server, folder):
    server.etags = False
    memory = fsspec.filesystem("memory").get_mapper(f"/{folder.parent.name}")
    memory["key"] = DATA
    for origin in server.url, memory:
        with pytest.warns(RuntimeWarning, match="immutable=True"):
            assert read(zg.DiskCache(origin, folder, ROOM)) == DATA
    memory.clear()
    assert kept(folder) == []


def test_a_failing_origin_is_not_hidden(server, folder):
    store = zg.DiskCache(server.url, folder, ROOM)
    read(store)
    server.faults.append(403)
    with pytest.raises(zg.StoreError, match="403"):
        read(store)


def test_immutable_data_cannot_be_written(source, folder):
    zg.save_array(source.root / "x", VALUES)
    store = zg.DiskCache(source, folder, ROOM, immutable=True)
    for change in lambda: put(store, {"key": b""}), lambda: store.delete_tree(""):
        with pytest.raises(zg.ReadOnlyError, match="immutable"):
            change()
    with pytest.raises(zg.ReadOnlyError, match="immutable"):
        zg.open_array(store, path="x", mode="r+")[0] = 1
    assert (zg.open_array(store, path="x")[:] == VALUES).all()


def test_a_change_through_the_cache_refreshes_consolidated_metadata_above_it(tmp_path, folder):
    zg.create_group(tmp_path / "top").create_array("x", shape=(2,), dtype="u1")
    zg.consolidate_metadata(tmp_path / "top")
    zg.open_array(zg.DiskCache(tmp_path / "top/x", folder, ROOM), mode="r+").resize((5,))
    assert zarr.open_consolidated(tmp_path / "top")["x"].shape == (5,)


def test_a_cache_does_not_hide_that_a_copy_would_replace_its_source(source, server, folder):
    zg.save_array(source.root / "x", VALUES)
    array = zg.open_array(zg.DiskCache(server.url, folder, ROOM, immutable=True), path="x")
    with pytest.raises(ValueError, match="both source and target"):
        zg.copy(array.lazy[::-1], zg.open_array(source, "x", "r+"))


def test_a_new_signature_hits_and_any_other_difference_misses(source, server, folder):
    def asks(query, **options):
        assert read(zg.DiskCache(server.url + query, folder, ROOM, immutable=True, **options)) == DATA
        return bool(ranges_asked(server))

    assert asks("?v=1&X-Amz-Date=1&X-Amz-Signature=SECRET")
    assert not asks("?v=1&X-Amz-Date=2&X-Amz-Signature=OTHER")
    assert not asks("?sv=2&sig=SECRET&v=1")
    assert all(map(asks, ["?v=2&X-Amz-Signature=SECRET", "?sv=1", "?sv=2", "?sig=1", "?sig=2", ""]))
    assert asks("", storage_options={"headers": {"Authorization": "SECRET"}})
    assert asks("?token=SECRET", label="data")
    assert not asks("?token=OTHER", label="data")
    assert not any(b"SECRET" in bytes(path) + path.read_bytes() for path in kept(folder))
    assert "SECRET" not in repr(zg.DiskCache(f"{server.url}?token=SECRET", folder, ROOM))


def test_buckets_of_one_name_at_two_endpoints_differ(server):
    def address(endpoint):
        return open_store(
            "s3://bucket", storage_options={"endpoint_url": endpoint, "key": "a", "secret": "b"}
        ).address()

    assert address(server.url) == address(server.url) != address(f"{server.url}/other")


@pytest.mark.parametrize("immutable", [False, True])
def test_stores_without_an_address_never_collide(folder, immutable):
    for number in range(4):
        assert read(zg.DiskCache({"key": b"%d" % number}, folder, ROOM, immutable=immutable)) == b"%d" % number


def test_a_forked_copy_of_a_store_in_memory_is_another_store(folder):
    store = zg.DiskCache(None, folder, ROOM)

    def change(data):
        put(store, {"key": data})
        assert read(store) == data

    finish(forked(change, b"child"))
    change(b"other")


def test_is_private_and_deletes_only_its_own_files(server, folder):
    store = zg.DiskCache(server.url, folder, 4 * 4096)
    read(store)
    (own,) = folder.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (own, *own.rglob("*"))} == {0o600, 0o700}
    foreign = [folder / ("0" * 32), *(place / "notes" for place in (own, *own.glob("??")))]
    for path in foreign:
        path.write_bytes(b"mine")
    read(store)
    store.clear()
    assert {path for path in folder.rglob("*") if path.is_file()} == {own / "ledger", *foreign}


def test_bad_settings_are_refused(source, folder):
    for error, settings in (ValueError, {"max_bytes": 0}), (TypeError, {"max_bytes": "1G"}):
        with pytest.raises(error):
            zg.DiskCache(source, folder, **settings)
    for name in "immutable", "label":
        with pytest.raises(TypeError, match=name):
            zg.DiskCache(source, folder, ROOM, **{name: ""})
    with pytest.raises(zg.StoreError, match="Not a directory"):
        zg.DiskCache(source, source.root / "key", ROOM)
    zg.DiskCache(source, folder, ROOM)
    next(folder.iterdir()).chmod(0o777)
    with pytest.raises(zg.StoreError, match="no other can open"):
        zg.DiskCache(source, folder, ROOM)


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "zeros", "swap", "grow"])
def test_damaged_entries_are_fetched_again(server, folder, damage):
    store = zg.DiskCache(server.url, folder, ROOM, immutable=True)
    read(store)
    head, *blocks = sorted(kept(folder), key=lambda path: path.stat().st_size)
    for paths in blocks, [head, *blocks, *folder.glob("*/ledger")]:
        contents = [path.read_bytes() for path in paths]
        for path, old, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
            new = {"flip": bytes([old[0] ^ 1]) + old[1:], "cut": old[:-1], "zeros": bytes(len(old)), "swap": other}
            path.write_bytes({**new, "empty": b"", "grow": old * 2}[damage])
        assert read(store) == DATA
        ranges_asked(server)
        assert (read(store), ranges_asked(server)) == (DATA, [])


def test_a_full_disk_or_a_lost_folder_fails_no_read(server, folder, monkeypatch):
    store, write_at = zg.DiskCache(server.url, folder, ROOM), disk_cache.write_at

    def fill_up(descriptor, parts, position):
        write_at(descriptor, parts[:1], position)
        if len(parts) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "write_at", fill_up)
        assert (read(store), kept(folder)) == (DATA, [])
    folder.rename(folder.with_name("moved"))
    folder.write_bytes(b"")
    assert read(store) == DATA
    folder.unlink()
    assert read(store) == DATA
    assert kept(folder)


def test_a_killed_writer_leaves_a_cache_that_works_and_keeps_its_bound(server, folder):
    store, write_at = zg.DiskCache(server.url, folder, 13 * 4096, immutable=True), disk_cache.write_at

    def die(descriptor, parts, position):
        write_at(descriptor, parts[:1], position)
        if len(parts) > 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        disk_cache.write_at = die
        read(store)

    (child := forked(doomed)).join(60)
    assert (child.exitcode, len(kept(folder))) == (-signal.SIGKILL, 1)
    assert read(store) == DATA
    ranges_asked(server)
    assert (read(store), ranges_asked(server), kept_bytes(folder)) == (DATA, [], 12 * 4096)


def test_a_writer_that_never_lets_go_stops_no_read(server, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOCK_SECONDS", 0.01)
    store = zg.DiskCache(server.url, folder, ROOM)
    store.clear()
    with locked(str(next(folder.glob("*/ledger")))):
        assert (read(store), kept(folder)) == (DATA, [])
    assert read(store) == DATA
    assert kept(folder)


def test_processes_and_threads_share_the_bound(folder):
    objects = {str(number): noise(3 * BLOCK, number) for number in range(12)}
    store, done = zg.DiskCache(objects, folder, 16 * 4096, immutable=True), threading.Event()

    def work(seed):
        for key in map(str, np.random.default_rng(seed).integers(12, size=25)):
            assert read(store, key) == objects[key]

    def watch():
        sizes = [0]
        while not done.wait(0.01):
            with locked(str(next(folder.glob("*/ledger")))):
                sizes.append(kept_bytes(folder))
        return max(sizes)

    store.clear()
    children = [forked(work, seed) for seed in range(2)]
    with ThreadPoolExecutor(3) as pool:
        watching = pool.submit(watch)
        try:
            list(pool.map(work, [2, 3]))
            finish(*children)
        finally:
            done.set()
    assert 8 * 4096 < max(watching.result(), kept_bytes(folder)) <= 16 * 4096


def test_the_entry_that_was_used_longest_ago_goes_first(folder):
    cache = disk_cache.Folder(str(folder), 3 * 4096)
    names = [bytes(15) + bytes([number]) for number in range(4)]
    cache.put([(name, b"data") for name in names[:3]])
    for age, path in enumerate(kept(folder)):
        os.utime(path, (age, age))
    cache.get(names[0], 4)
    cache.put([(names[3], b"data")])
    assert [cache.get(name, 4) is not None for name in names] == [True, False, True, True]
