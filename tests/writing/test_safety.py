"""Real concurrent writers, killed writers and a full disk."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zarr_gpu as zg
from tests.writing.support import WatchedStore, assert_others_read, create, objects_in, put_on
from zarr_gpu.engine.write.sink import ObjectSink

SHARDS = pytest.mark.parametrize("shards", [None, (90, 8)], ids=["one chunk", "one shard"])

# Forks, since starting nine interpreters takes longer than all their writes.
NINE_PROCESSES = """
import os, sys
import zarr_gpu as zg
array = zg.open_array(sys.argv[1], mode="r+", durable=False)
start, go = os.pipe()
for writer in range(9):
    if not os.fork():
        os.close(go)
        os.read(start, 1)
        for row in range(writer, 90, 9):
            array[row] = row + 1
        os._exit(0)
os.close(go)
sys.exit(any([os.wait()[1] for _ in range(9)]))
"""

# Each child dies at a later call that writes or renames a file, until one gets through.
KILLED_WRITERS = """
import itertools, os, signal, sys
import zarr_gpu as zg
array = zg.open_array(sys.argv[1], mode="r+", durable=False)
key = slice(int(sys.argv[2]), None)
for fatal in itertools.count():
    if not os.fork():
        calls = itertools.count()
        def deadly(function):
            def call(*args, **kwargs):
                if next(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)
            return call
        for name in ("pwrite", "pwritev", "link", "rename", "replace"):
            setattr(os, name, deadly(getattr(os, name)))
        array[key] = 2
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    sys.stdin.readline() or sys.exit()
"""


def one_object(store, shards, device="cpu"):
    return create(store, device, shape=(90, 8), chunks=(2, 4) if shards else (90, 8), shards=shards)


ROWS = np.arange(1, 91, dtype="uint16")[:, None].repeat(8, axis=1)


@SHARDS
def test_nine_processes_on_one_object_lose_nothing(tmp_path, shards):
    one_object(tmp_path, shards)
    subprocess.run([sys.executable, "-c", NINE_PROCESSES, tmp_path], check=True, timeout=120)
    assert_others_read(tmp_path, ROWS)
    assert sorted(file.name for file in tmp_path.rglob("*") if file.is_file()) == ["0", "zarr.json"]


@SHARDS
@pytest.mark.parametrize("kind", ["folder", "memory"])
def test_nine_threads_on_one_object_lose_nothing(device, tmp_path, shards, kind):
    array = one_object(tmp_path if kind == "folder" else None, shards, device)

    def write(row):  # three rows cover some chunks of the shard, and share others
        array[row : row + 3] = put_on(device, ROWS[row : row + 3])

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(write, range(0, 90, 3)))
    np.testing.assert_array_equal(np.asarray(array), ROWS)


@pytest.mark.parametrize("shards", [None, (8,)])
def test_concurrent_appends_lose_nothing(tmp_path, shards):
    create(tmp_path, shape=0, chunks=4, shards=shards)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda item: zg.open_array(tmp_path, mode="r+", durable=False).append([item]), range(1, 49)))
    assert sorted(zg.open_array(tmp_path)[...].tolist()) == list(range(1, 49))


@pytest.mark.parametrize("first_row", [0, 1], ids=["covering", "merging"])
def test_a_killed_writer_leaves_the_shard_old_and_blocks_no_one(tmp_path, first_row):
    old = np.ones((4, 65536), "uint16")
    array = create(tmp_path, data=old, chunks=(1, 65536), shards=old.shape)
    command = [sys.executable, "-c", KILLED_WRITERS, tmp_path, str(first_row)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writers:
        deaths = 0
        while (status := int(writers.stdout.readline())) == -signal.SIGKILL:
            deaths += 1
            assert_others_read(tmp_path, old)
            array[0, 0] = 1
            print(file=writers.stdin, flush=True)
    assert (status, deaths >= 2) == (0, True)
    old[first_row:] = 2
    assert_others_read(tmp_path, old)


@pytest.mark.parametrize("first_row", [0, 1], ids=["covering", "merging"])
def test_a_reader_beside_a_writer_sees_each_shard_old_or_new(tmp_path, first_row):
    rng, reading = np.random.default_rng(0), threading.Event()
    versions = [rng.integers(0, 1 << bits, (8 - first_row, 64), "uint16") for bits in (1, 6, 16)]
    array = create(tmp_path, shape=(8, 64), chunks=(1, 32), shards=(8, 64))
    array[first_row:] = versions[0]

    def write():
        reading.wait()
        for turn in range(60):
            array[first_row:] = versions[turn % 3]

    reader = zg.open_array(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        reading.set()
        seen = [reader[first_row:, :32]]
        while not writing.done():
            seen.append(reader[first_row:, :32])
    writing.result()
    assert all(any((found == version[:, :32]).all() for version in versions) for found in seen)
    np.testing.assert_array_equal(reader[first_row:], versions[-1])


@pytest.mark.parametrize("first_row", [0, 1], ids=["covering", "merging"])
@pytest.mark.parametrize("shards", [None, (16, 8192)], ids=["chunk", "shard"])
def test_a_disk_without_room_leaves_the_old_object_and_nothing_else(device, tmp_path, shards, first_row):
    old, chunks = np.ones((16, 8192), "uint16"), (1, 8192) if shards else (16, 8192)
    array = create(tmp_path, device, data=old, chunks=chunks, shards=shards)
    noise = put_on(device, np.random.default_rng(0).integers(0, 1 << 16, (16 - first_row, 8192), "uint16"))
    array[first_row:] = noise  # compiling kernels needs the disk too
    array[...] = 1
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(zg.StoreError, match=os.strerror(errno.EFBIG)):
            array[first_row:] = noise
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.rglob("*")) == before
    assert_others_read(tmp_path, old)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_in_one_part_of_a_shard_ends_the_write_of_the_rest(device, tmp_path, monkeypatch, error):
    array = create(tmp_path, device, data=np.ones((32, 16384), "uint16"), chunks=(1, 16384), shards=(32, 16384))
    before, put = objects_in(tmp_path), ObjectSink.put

    def failing(self, number, begin, chunks, source):
        if begin <= 9 < begin + len(chunks.sizes):
            raise error
        put(self, number, begin, chunks, source)

    monkeypatch.setattr(ObjectSink, "put", failing)
    with pytest.raises(error):
        array[...] = 2
    assert objects_in(tmp_path) == before
    monkeypatch.setattr(ObjectSink, "put", put)
    array[...] = 3
    assert_others_read(tmp_path, 3)


def test_a_slow_store_has_as_many_puts_in_flight_as_it_asks_for():
    store = WatchedStore()
    store.concurrency, array = 70, create(store, shape=70, chunks=1)
    together = threading.Barrier(70, timeout=60)
    store.before_change = lambda key: together.wait()
    array[...] = 1
    assert len(store.objects) == 71
