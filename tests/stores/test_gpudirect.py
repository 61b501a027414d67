import os
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from zarr.codecs import ShardingCodec

import zarr_gpu as zg
from tests.stores.contract import OBJECTS, Contract, Subject
from tests.stores.helpers import expected, finish, forked, noise, put, requests_for, whole
from zarr_gpu.cuda import budget, storage
from zarr_gpu.cuda.storage import DeviceBytes
from zarr_gpu.engine.read import device as device_load
from zarr_gpu.tables import CHANGED, MISSING, NO_ROOM, VALID

VALUES = np.random.default_rng(0).integers(0, 1 << 12, (96, 256), "u2")
LAYOUTS = {
    "chunks": {"chunks": (16, 128), "shards": None},
    "shards": {"chunks": (16, 64), "shards": (48, 256)},
    "index first": {"chunks": (16, 64), "shards": {"shape": (32, 128), "index_location": "start"}},
    "nested": {
        "chunks": (32, 128),
        "shards": None,
        "compressors": None,
        "serializer": ShardingCodec(chunk_shape=(16, 64), codecs=[ShardingCodec(chunk_shape=(8, 64))]),
    },
}
on_gpu = pytest.mark.parametrize("device", ["gpu"], indirect=True)
kvikio = pytest.importorskip("kvikio")
# cuFile may move less than it was asked to. The counted calls always stop here.
LONGEST_CALL_BYTES = 50_000


@pytest.fixture
def store(tmp_path):
    return zg.GpuDirectStore(tmp_path / "store")


@pytest.fixture
def counts(machine, monkeypatch):
    """The bytes that kvikio has "read" and "written". Every file that it opens must be closed."""
    counts, files, lock = Counter(), [], threading.Lock()

    def counted(name, count):
        with lock:
            counts[name] += count
        return count

    class CountingFile(kvikio.CuFile):
        def __init__(self, *given):
            super().__init__(*given)
            files.append(self)

        def raw_read(self, memory, **named):
            return counted("read", super().raw_read(memory[:LONGEST_CALL_BYTES], **named))

        def raw_write(self, memory, **named):
            return counted("written", super().raw_write(memory[:LONGEST_CALL_BYTES], **named))

    monkeypatch.setattr(kvikio, "CuFile", CountingFile)
    yield counts
    assert all(file.closed for file in files)


def made(store, device, layout="shards", **options):
    zarr.create_array(store.root, data=VALUES, **LAYOUTS[layout])
    return zg.open_array(store, mode="r+", device=device, **options)


def stored(store):
    return zarr.open_array(store.root)[:]


def stored_bytes(store):
    return sum(size for _, size in store.list_sizes("c/"))


def fetch_to_device(gpu, reader, rows, room=1 << 17, **options):
    with budget.lease(gpu, room, room) as lease:
        buffer = DeviceBytes(gpu, lease.work.allocate(room), room)
        answers = reader.fetch(requests_for(rows, **options), buffer, 3)
        data = lease.work.download(buffer.address, room, np.uint8)
        lease.work.wait()
        table = zip(answers.status, answers.offset, answers.size, strict=True)
        return [data[at : at + size].tobytes() if status == VALID else status for status, at, size in table], answers


class TestOnTheHost(Contract):
    @pytest.fixture
    def subject(self, tmp_path):
        return Subject(zg.GpuDirectStore(tmp_path / "store"), orders_processes=True)


def test_rows_of_every_kind_arrive_in_device_memory(store, gpu, monkeypatch):
    monkeypatch.setattr(storage, "SEGMENT_BYTES", 60_000)
    put(store, OBJECTS)
    rows = [("a/c/0", 4990, 100), ("a/c/0", -16, 16), *[("a/c/1", 59_990 + i, 20) for i in range(30)], whole("a/empty")]
    assert fetch_to_device(gpu, store, rows)[0] == expected(OBJECTS, rows)
    assert fetch_to_device(gpu, store, [whole("a/c/1"), whole("none")])[0] == [OBJECTS["a/c/1"], MISSING]
    assert fetch_to_device(gpu, store, [whole("a/c/1")], room=69_999)[0] == [NO_ROOM]


def test_a_snapshot_reads_the_file_that_it_opened_after_it_is_replaced(store, gpu):
    put(store, {"shard": noise(9000)})
    with store.snapshot() as reader:
        versions = fetch_to_device(gpu, reader, [("shard", -8, 8)])[1].version
        put(store, {"shard": noise(9000, 1)})
        assert fetch_to_device(gpu, reader, [("shard", 0, 9000)], versions=versions)[0] == [noise(9000)]
    assert fetch_to_device(gpu, store, [("shard", 0, 9000)], versions=versions)[0] == [CHANGED]


def test_only_a_missing_file_is_missing(store, gpu):
    put(store, {"folder/file": b"1"})
    (store.root / "link").symlink_to("nothing")
    for key in "folder", "link":
        with pytest.raises(zg.StoreError, match=key):
            fetch_to_device(gpu, store, [whole(key)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_and_writes_agree_with_zarr_python(store, device, layout):
    array, values = pickle.loads(pickle.dumps(made(store, device, layout))), VALUES.copy()
    for key in np.s_[:], np.s_[5:70, 60:200], np.s_[[3, 90, 3]]:
        assert array[key].tolist() == values[key].tolist()
    for step, key in enumerate([np.s_[:], np.s_[16:, :], np.s_[7:90, 3:250]], 1):
        values[key] += step
        array[key] = array.xp.asarray(values[key]) if step % 2 else values[key]
        assert (stored(store) == values).all()
    array[:48] = values[:48] = 0
    assert array[:].tolist() == stored(store).tolist() == values.tolist()


@on_gpu
@pytest.mark.parametrize("layout", ["chunks", "shards", "index first"])
def test_stored_bytes_cross_the_bus_only_through_kvikio(store, device, machine, counts, layout):
    array = made(store, device, layout)
    values = array[:]
    assert counts["read"] == stored_bytes(store)
    assert machine.bytes_to_device - counts["read"] < stored_bytes(store) // 4
    machine.reset_counters()
    array[:] = values
    assert 0.9 * stored_bytes(store) < counts["written"] <= stored_bytes(store)
    assert machine.bytes_to_host - counts["written"] < stored_bytes(store) // 4
    assert (stored(store) == VALUES).all()


@on_gpu
def test_whole_shards_have_their_index_parsed_on_the_device_if_they_fit(store, device, monkeypatch):
    array, parsed, chunk_rows = made(store, device), [], device_load.chunk_rows
    monkeypatch.setattr(device_load, "chunk_rows", lambda *given: parsed.append(1) or chunk_rows(*given))
    assert array[:40].tolist() == VALUES[:40].tolist()
    assert parsed
    parsed.clear()
    assert array[:20].tolist() == VALUES[:20].tolist()
    monkeypatch.setattr(budget, "limits", lambda *_: (150_000, 150_000))
    assert array[:].tolist() == VALUES.tolist()
    assert not parsed


@on_gpu
def test_only_the_partly_written_shard_of_a_wave_goes_through_the_host(store, device, counts):
    array = made(store, device)
    array[16:] = array.xp.asarray(VALUES[16:] + 1)
    assert 0 < (store.root / "c/1/0").stat().st_size - counts["written"] < 500
    assert (stored(store) == np.concatenate([VALUES[:16], VALUES[16:] + 1])).all()


@on_gpu
def test_shares_a_wave_with_other_stores_and_caches(store, device, counts):
    direct = made(store, device)
    others = zg.open_array(store.root, device=device), *(direct.cached(1 << 20, on=on) for on in ("device", "host"))
    results = zg.read_many([array.lazy[20:30] for array in (direct, *others, direct)])
    assert [result.tolist() for result in results] == [VALUES[20:30].tolist()] * 5
    assert counts["read"]


@on_gpu
def test_works_on_a_device_that_is_not_current_and_on_any_stream(store, device, counts):
    array = made(store, "cuda:1")

    def round_trip():
        values = array[:]
        with values.device, array.xp.cuda.Stream(non_blocking=True):
            array[:] = values + 1
        return values.device.id

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(round_trip).result() == 1
    assert (stored(store) == VALUES + 1).all()
    assert counts["read"] > 0 < counts["written"]


@on_gpu
def test_a_forked_child_can_still_use_the_cpu(store, device):
    made(store, device)[:]

    def check():
        assert (zg.open_array(store, device="cpu")[:] == VALUES).all()

    finish(forked(check))


@on_gpu
def test_without_kvikio_only_the_device_route_fails(store, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvikio", None)
    array = made(store, device)
    with pytest.raises(zg.DeviceError, match="gds extra"):
        array[:]
    with pytest.raises(zg.DeviceError, match="gds extra"):
        array[:] = VALUES + 1
    on_host = array.with_config({"decode": "host", "encode": "host"})
    assert on_host[:].tolist() == VALUES.tolist()
    on_host[:] = VALUES + 2
    assert (stored(store) == VALUES + 2).all()


@on_gpu
@pytest.mark.parametrize("layout", ["chunks", "shards"])
def test_a_failed_write_names_the_file_and_leaves_the_old_ones(store, device, counts, monkeypatch, layout):
    array = made(store, device, layout)
    before = sorted(store.root.rglob("*"))

    def fail(*_, **__):
        raise RuntimeError("POSIX error on pwrite: No space left on device")

    monkeypatch.setattr(kvikio.CuFile, "raw_write", fail)
    with pytest.raises(zg.StoreError, match=r"store/c/\d/\d: kvikio: .*No space"):
        array[:] = VALUES + 1
    assert sorted(store.root.rglob("*")) == before
    assert (stored(store) == VALUES).all()


@on_gpu
def test_a_file_that_is_cut_short_during_a_read_is_an_error(store, device, counts, monkeypatch):
    array, raw_read = made(store, device), kvikio.CuFile.raw_read

    def cut_first(*given, **named):
        os.truncate(store.root / "c/0/0", 100)
        return raw_read(*given, **named)

    monkeypatch.setattr(kvikio.CuFile, "raw_read", cut_first)
    # cuFile gives a short count, and kvikio's compatibility mode an error of its own.
    with pytest.raises(zg.StoreError, match=r"c/0/0: kvikio.*(cut short|pread: EOF)"):
        array[:48]


@on_gpu
def test_a_damaged_index_is_named(store, device):
    array, path = made(store, device), store.root / "c/1/0"
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    with pytest.raises(zg.CorruptChunkError, match="c/1/0"):
        array[:]


@on_gpu
def test_a_file_is_synced_with_its_device_bytes_before_it_has_its_name(store, device, monkeypatch):
    array, synced, fsync = made(store, device, durable=True), [], os.fsync

    def noting(descriptor):
        if not os.fstat(descriptor).st_nlink:
            synced.append(os.pread(descriptor, 1 << 20, 0))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    array[:48] = VALUES[:48] + 1
    assert synced == [(store.root / "c/0/0").read_bytes()]


def test_the_simulator_shows_a_stream_that_was_not_waited_for(store, gpu, machine):
    put(store, {"key": b"1234"})
    with budget.lease(gpu, 4, 0) as lease:
        address = lease.work.zeros(4)
        store.fetch(requests_for([whole("key")]), DeviceBytes(gpu, address, 4))
        found = lease.work.download(address, 4, np.uint8)
        lease.work.wait()
        assert found.tobytes() == bytes(4)
