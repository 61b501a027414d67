"""Faults of servers, of other tools and of a process's life, and input that would take too much memory."""

import json
import threading
import zipfile

import numpy as np
import pytest
import zarr
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import zarr_gpu as zg
from tests.project.processes import run_python
from tests.stores.http_server import serve
from zarr_gpu.engine import shard_indexes
from zarr_gpu.plan import planner
from zarr_gpu.threads import Semaphore, parallel_map
from zarr_gpu.tuning import tuning

VALUES = np.arange(1, 9)


@pytest.mark.parametrize("key", ["zarr.json", "c/0"])
def test_an_immutable_cache_does_not_keep_a_maintenance_page(tmp_path, key):
    zg.create_array(tmp_path / "a", data=VALUES)
    file, sound = tmp_path / "a" / key, (tmp_path / "a" / key).read_bytes()
    with serve(tmp_path / "a", etags=False) as server:
        store = zg.DiskCache(server.url, tmp_path / "cache", 1 << 20, immutable=True)
        file.write_bytes(b"<html>Back soon".ljust(len(sound)))
        with pytest.raises((zg.MetadataError, zg.CorruptChunkError)):
            zg.open_array(store)[:]
        file.write_bytes(sound)
        assert zg.open_array(store)[:].tolist() == VALUES.tolist()


def test_a_redirect_to_a_login_page_is_no_missing_chunk(tmp_path):
    zg.create_array(tmp_path, data=VALUES)
    with serve(tmp_path) as server:
        array = zg.open_array(server.url)
        server.faults.append((302, {"Location": "/login?next=/c/0"}, b""))
        with pytest.raises(zg.StoreError, match="c/0: redirected"):
            array[:]
        server.faults.append((302, {"Location": "/mirror/c/0?signature=1"}, b""))
        assert not array[:].any()


def test_a_zip_file_whose_names_have_backslashes(tmp_path):
    zg.create_array(objects := {}, data=VALUES, chunks=4)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for key, data in objects.items():
            archive.writestr(key.replace("/", "\\"), data)
    array = zg.open_array(path, mode="r+")
    assert array[:].tolist() == VALUES.tolist()
    array[0] = 9
    assert zarr.open_array(zarr.storage.ZipStore(path), mode="r")[:].tolist() == [9, *VALUES[1:]]


def test_overwriting_through_fsspec_leaves_no_chunk_behind_a_link(tmp_path):
    zg.create_array(tmp_path / "a", data=VALUES, chunks=4)
    (tmp_path / "a/c").rename(tmp_path / "chunks")
    (tmp_path / "a/c").symlink_to(tmp_path / "chunks")
    store = DirFileSystem(str(tmp_path), LocalFileSystem()).get_mapper("a")
    assert not zg.create_array(store, shape=8, dtype=VALUES.dtype, chunks=4, overwrite=True)[:].any()
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["zarr.json"]


LATE = """
import atexit, os, sys, threading, time
import numpy as np
import zarr_gpu as zg

class Slow:
    def find_spec(self, name, *_):
        if name == "zarr_gpu.codecs.zstd" and not importing.is_set():
            importing.set()
            time.sleep(0.1)

importing = threading.Event()
sys.meta_path.insert(0, Slow())
threading.Thread(target=lambda: zg.create_array(data=[1])).start()
importing.wait()
if not os.fork():
    __import__("signal").alarm(30)
    os._exit(int(zg.create_array(data=[7])[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
atexit.register(lambda: print(zg.copy(np.arange(8), None, chunks=2, memory_bytes=1)[:].sum()))
"""


def test_a_fork_during_the_first_write_and_a_copy_at_exit(tmp_path):
    result = run_python("-c", LATE, cwd=tmp_path)
    assert result.stdout.split() == ["7", "28"], result.stderr


KEYS = [..., np.s_[3:, ::-2], np.s_[::-1, 5], np.s_[None, 1:, [20, 3, 3, 7]], np.ix_(range(19, 2, -1), range(1, 20))]


@pytest.mark.parametrize("layout", [{"chunks": (2, 3)}, {"chunks": (1, 2), "shards": (3, 4)}], ids=str)
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_a_selection_of_many_chunks_is_planned_in_parts(device, monkeypatch, layout, key):
    values = np.arange(1, 421, dtype="int32").reshape(20, 21)
    array = zg.create_array(data=values, compressors=None, device=device, **layout)
    whole = array.explain(key)
    monkeypatch.setattr(tuning, "plan_chunks", 8)
    assert array[key].tolist() == zg.read_many([(array, key)])[0].tolist() == values[key].tolist()
    assert array.explain(key).wanted_bytes == whole.wanted_bytes
    for new in -values[key], 0:
        array[key] = values[key] = new
        assert array[...].tolist() == values.tolist()


def test_parts_are_small_and_share_no_shard(monkeypatch):
    monkeypatch.setattr(tuning, "plan_chunks", 50)
    array = zg.create_array(data=np.ones((40, 40), "int8"), chunks=(1, 1), shards=(3, 7))
    view = array.lazy[::-1, 2:]
    explained = [view.explain(box) for box, _ in planner.split_selection(view._selection, array._context.layout.grids)]
    assert max(each.chunks for each in explained) <= 3 * 38
    assert sum(each.chunks for each in explained) == view.size


def test_a_hundred_million_chunks_are_cleared_and_copied_without_a_plan_of_them_all():
    array = zg.create_array(objects := {}, shape=(10**4, 10**4), chunks=(1, 1), shards=None, dtype="int8")
    array[:] = 0
    zg.copy(array, copied := {})
    assert list(objects) == list(copied) == ["zarr.json"]


def test_a_permit_that_ctrl_c_has_lost_leaves_no_thread_waiting():
    semaphore, both = Semaphore(1), threading.Barrier(2)
    semaphore.__enter__()

    def work(index):
        both.wait(60)
        if index:
            raise KeyboardInterrupt
        with semaphore:
            pytest.fail("there is no permit")

    with pytest.raises(KeyboardInterrupt):
        parallel_map(work, [0, 1], threads=2)


def test_a_document_of_too_many_values_is_refused_before_it_is_parsed(monkeypatch):
    text = b'{"attributes": {"a": [' + b"[]," * (1 << 23) + b"0]}}"
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(zg.MetadataError, match=r"zarr\.json: has more values than the limit"):
        zg.open_array({"zarr.json": text})


def test_a_lack_of_memory_names_the_array_and_its_chunks(monkeypatch):
    def fail(*_):
        raise MemoryError

    array = zg.create_array(name="a", data=VALUES)
    monkeypatch.setattr("zarr_gpu.engine.read.loop.read_on_host", fail)
    monkeypatch.setattr("zarr_gpu.engine.write.assign._write", lambda *_, **__: fail())
    for use in lambda: array[0], lambda: array.__setitem__(0, 1):
        with pytest.raises(
            MemoryError, match=r"/a: there is too little memory; a chunk of shape \(8,\) takes 64 bytes"
        ):
            use()


def test_release_memory_frees_the_shard_indexes():
    assert zg.create_array(data=VALUES, chunks=2, shards=8)[0] == 1
    assert shard_indexes._cache()._held_bytes
    zg.release_memory()
    assert not shard_indexes._cache()._held_bytes
