"""An array is replaced, deleted or shrunk while it is being written or read."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.project.processes import CHECKOUT
from zarr_gpu.engine import coherence

OLD = {"shape": (8,), "chunks": (4,), "dtype": "int32", "durable": False, "device": "cpu"}
NEW = OLD | {"dtype": "float32", "overwrite": True}
# Long enough for what does not wait to get ahead.
HEAD_START = 0.3


class Pausing(dict):
    """Once armed, stops at the next use of a chunk."""

    def __init__(self):
        self.armed, self.reached, self.resume = False, threading.Event(), threading.Event()

    def _pause(self, key):
        if self.armed and "/c/" in key:
            self.armed = False
            self.reached.set()
            assert self.resume.wait(60)

    def __setitem__(self, key, value):
        self._pause(key)
        super().__setitem__(key, value)

    def get(self, key, default=None):
        self._pause(key)
        return super().get(key, default)

    def interrupt(self, first, second):
        """Starts `second` in the middle of `first`, and returns the future of `first`."""
        self.armed = True
        with ThreadPoolExecutor(2) as pool:
            under_way = pool.submit(first)
            assert self.reached.wait(60)
            wait([later := pool.submit(second)], HEAD_START)
            self.resume.set()
        later.result()
        return under_way


def test_no_chunk_of_a_write_under_way_lands_in_the_new_array():
    old = zg.create_array(objects := Pausing(), "g/a", **OLD)
    objects.interrupt(lambda: old.__setitem__(slice(4), 7), lambda: zg.create_array(objects, "g/a", **NEW)).result()
    assert zg.load(objects, "g/a", device="cpu").tolist() == [0] * 8


def test_a_write_under_way_leaves_nothing_in_a_deleted_group():
    old = zg.create_array(objects := Pausing(), "g/a", **OLD)
    objects.interrupt(lambda: old.__setitem__(slice(4), 7), lambda: zg.group(objects).__delitem__("g")).result()
    assert list(objects) == ["zarr.json"]


def test_a_shrink_under_way_does_not_bring_the_old_array_back():
    old = zg.create_array(objects := Pausing(), "g/a", data=np.ones(8), **OLD)
    objects.interrupt(lambda: old.resize(2), lambda: zg.create_array(objects, "g/a", data=np.ones(8), **NEW)).result()
    new = zg.load(objects, "g/a", device="cpu")
    assert (new.dtype, new.tolist()) == ("float32", [1] * 8)


def test_a_read_under_way_does_not_take_the_new_chunks_for_its_own():
    old = zg.create_array(objects := Pausing(), "g/a", data=np.ones(8), **OLD)
    read = objects.interrupt(lambda: old[:4], lambda: zg.create_array(objects, "g/a", data=np.ones(8), **NEW))
    with pytest.raises(zg.MetadataError, match="replaced"):
        read.result()


def test_a_write_reports_a_replacement_that_did_not_wait_for_it():
    old = zg.create_array(objects := Pausing(), "g/a", **OLD)
    zg.create_array(other := {}, **NEW)
    write = objects.interrupt(
        lambda: old.__setitem__(slice(4), 7), lambda: objects.update({"g/a/zarr.json": other["zarr.json"]})
    )
    with pytest.raises(zg.MetadataError, match="replaced"):
        write.result()


def test_a_write_that_waits_does_not_hold_up_the_deletion(monkeypatch):
    array = zg.create_array(None, **OLD)
    shown, show = [], coherence._NodeLock.set_flags
    with ThreadPoolExecutor(1) as pool, coherence.node_lock(array.store, "", to_delete=True):
        monkeypatch.setattr(coherence._NodeLock, "set_flags", lambda own: (shown.append(own), show(own)))
        wait([write := pool.submit(array.__setitem__, 0, 7)], HEAD_START)
        assert not write.done()
        assert len(shown) <= 1
    assert array[0] == 7


WRITER = """
import sys
import zarr_gpu as zg

class Waiting(zg.LocalStore):
    def writing(self, durable=True):
        print(flush=True)
        sys.stdin.readline()
        return super().writing(durable)

zg.open_array(Waiting(sys.argv[1]), mode="r+", device="cpu")[:] = 7
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the locks")
@pytest.mark.parametrize(("replaced", "killed"), [("g/a", False), ("g", False), ("g/a", True)])
def test_overwriting_waits_for_the_write_of_another_process(tmp_path, replaced, killed):
    zg.create_array(tmp_path, "g/a", **OLD)
    command = [sys.executable, "-c", WRITER, tmp_path / "g/a"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, cwd=CHECKOUT, **pipes) as writer:
        writer.stdout.readline()
        zg.create_array(tmp_path, "g/beside", **NEW)
        wait([new := pool.submit(zg.create_array, tmp_path, replaced, **NEW)], HEAD_START)
        assert not new.done()
        writer.kill() if killed else writer.stdin.close()
    assert killed or writer.returncode == 0
    assert new.result()[:].tolist() == [0] * 8
    assert [path.name for path in (tmp_path / replaced).iterdir()] == ["zarr.json"]


DELETER = """
import os, sys
import zarr_gpu as zg
from zarr_gpu.stores.local import writer

def rename(source, target, rename=os.rename):
    rename(source, target)
    if target.endswith(".old"):
        print(flush=True)
        sys.stdin.readline()

writer.exchange, os.rename = lambda *names: False, rename  # as on NFS
zg.create_array(sys.argv[1], sys.argv[2], shape=3, dtype="int8", overwrite=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the locks")
@pytest.mark.parametrize("path", ["g/a", "g"])
def test_overwriting_keeps_its_lock_while_the_folder_is_gone(tmp_path, path):
    zg.create_array(tmp_path, "g/a", **OLD)
    command = [sys.executable, "-c", DELETER, tmp_path, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, cwd=CHECKOUT, **pipes) as deleter:
        deleter.stdout.readline()
        assert not (tmp_path / path).exists()
        wait([new := pool.submit(zg.create_array, tmp_path, path, **NEW)], HEAD_START)
        assert not new.done()
        deleter.stdin.close()
    assert deleter.returncode == 0
    assert zarr.open_array(tmp_path / path).dtype == new.result().dtype


@pytest.mark.parametrize("target", [".", ".."])
def test_deleting_a_link_to_a_group_around_it_does_not_wait_for_itself(tmp_path, target):
    zg.create_array(tmp_path, "g/a", data=np.ones(8), **OLD)
    (tmp_path / "g/latest").symlink_to(target)
    group = zg.open_group(tmp_path / "g", mode="r+")
    (deleter := threading.Thread(target=group.__delitem__, args=["latest"], daemon=True)).start()
    deleter.join(60)
    assert sorted(path.name for path in (tmp_path / "g").iterdir()) == ["a", "zarr.json"]
    assert group["a"][:].tolist() == [1] * 8


@pytest.mark.parametrize("key", [slice(None), 5, slice(None, 2, -1), [0, 5], np.arange(8) == 6], ids=str)
def test_a_write_beyond_the_end_of_an_array_that_has_shrunk_is_refused(tmp_path, key):
    stale = zg.create_array(tmp_path, **OLD)
    zarr.open_array(tmp_path, mode="r+").resize((5,))
    with pytest.raises(IndexError, match=r"shrunk from \(8,\) to \(5,\)"):
        stale[key] = 7
    stale[4::-2] = 1
    assert zarr.open_array(tmp_path)[:].tolist() == [1, 0, 1, 0, 1]
