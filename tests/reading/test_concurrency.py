"""Threads, streams, devices, pickles, forks, coroutines and Ctrl-C."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.reading.arrays import BZ2, ZSTD, GatedStore, by_zarr
from tests.values import assert_same, to_host
from zarr_gpu import threads
from zarr_gpu.threads import parallel_map, submit
from zarr_gpu.tuning import tuning


@pytest.fixture(params=[ZSTD, BZ2], ids=["zstd", "bz2"])
def case(request, device, tmp_path):
    values = by_zarr(tmp_path, shape=(96, 1024), chunks=(8, 512), shards=(32, 1024), compressors=[request.param])
    return zg.open_array(tmp_path, device=device), values


def test_threads_share_an_array(case, device):
    array, values = case
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda start: to_host(array[start : start + 40]), range(0, 60, 10)))
    for start, rows in zip(range(0, 60, 10), found, strict=True):
        assert_same(rows, values[start : start + 40], "cpu")


def test_a_pickled_array_reads(case, device):
    array, values = case
    array[0]
    assert_same(pickle.loads(pickle.dumps(array))[30:35], values[30:35], device)


@pytest.mark.parametrize("key", [..., np.s_[0, :9]], ids=["large", "small"])
def test_a_read_comes_after_what_the_callers_stream_holds(case, device, key):
    array, values = case
    if device == "cpu":
        pytest.skip("streams are the GPU's")
    with array.xp.cuda.Stream(non_blocking=True):
        out = array.xp.empty(values[key].shape, "uint16")
        out.fill(77)
        assert_same(array.read(key, out=out) + 1, values[key] + 1, device)


def test_a_stream_chosen_with_use_stays_current(case, device):
    array, values = case
    if device == "cpu":
        pytest.skip("streams are the GPU's")
    cuda = array.xp.cuda
    with cuda.Stream.null:
        stream = cuda.Stream(non_blocking=True).use()
        for key in (..., np.s_[0, :9]):
            assert_same(array[key], values[key], device)
            assert cuda.get_current_stream() is stream


def test_a_strided_output_on_another_device(case, device, machine):
    array, values = case
    if device == "cpu":
        pytest.skip("device numbers are the GPU's")
    rows = np.array([[0, 50], [7, 9]])
    with array.xp.cuda.Device(1):
        out = array.xp.empty((2, 3, 1024), "uint16")[:, :2]
    array.read(rows, out=out)
    with out.device:
        assert_same(out, values[rows], device)


def test_another_device_than_the_current_one(case, device, machine):
    array, values = case
    if device == "cpu":
        pytest.skip("device numbers are the GPU's")
    found = array.with_device("cuda:1")[...]
    assert (found.device.id, array.xp.cuda.runtime.getDevice()) == (1, 0)
    with found.device:
        assert_same(found, values, device)


def _read_in_child(array, results):
    try:
        results.put(to_host(array[...]))
    except zg.DeviceError as error:
        results.put((str(error), array.with_device("cpu")[...]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_on_the_cpu_after_its_parent_read(case, device):
    array, values = case
    array[...]
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_read_in_child, args=(array, results := context.Queue()))
    child.start()
    found = results.get(timeout=60)
    child.join()
    if device != "cpu":
        message, found = found
        assert "spawn" in message
    assert_same(found, values, "cpu")


def test_a_cached_index_is_not_used_with_a_newer_shard(device, tmp_path):
    values = by_zarr(tmp_path, np.arange(1, 401, dtype="uint16"), chunks=(50,), shards=(200,))
    array, writer = zg.open_array(tmp_path, device=device), zarr.open_array(tmp_path, mode="r+")
    for region, value in [(np.s_[:50], 0), (np.s_[:30], 5), (np.s_[:200], 0), (np.s_[60:70], 3)]:
        time.sleep(0.03)  # only the index of a file that has settled is cached
        for key in (np.s_[:150], np.s_[:50]):
            assert_same(array[key], values[key], device)
        writer[region] = values[region] = value
        for key in (np.s_[:50], np.s_[:150]):
            assert_same(array[key], values[key], device)


@pytest.fixture
def gated(device, monkeypatch):
    monkeypatch.setattr(tuning, "host_batch_bytes", 1)
    store, values = GatedStore(), np.arange(100 << 13, dtype="int64").reshape(100, -1)
    zg.create_array(store, data=values, chunks=(1, 1 << 13), compressors=None)
    return zg.open_array(store, device=device), store, values


def test_a_shard_that_changes_mid_read_is_read_again_whole(device, monkeypatch):
    monkeypatch.setattr(tuning, "host_batch_bytes", 1)
    store = GatedStore()
    writer = zg.create_array(store, data=np.ones((6, 1 << 12)), chunks=(1, 1 << 12), shards=(6, 1 << 12))
    store.fetches, store.on_fetch = 0, lambda: store.fetches == 3 and writer.__setitem__(..., 2)
    assert_same(zg.open_array(store, device=device)[1:], np.full((5, 1 << 12), 2.0), device)


def test_a_shard_that_never_holds_still_is_an_error(device):
    store = GatedStore()
    writer = zg.create_array(store, data=np.ones(8), chunks=(2,), shards=(8,))
    store.on_fetch = lambda: writer.__setitem__(..., store.fetches)
    with pytest.raises(zg.StoreError, match="c/0 was replaced during each"):
        zg.open_array(store, device=device)[2:]


def test_ctrl_c_stops_a_read_and_leaves_the_array_usable(gated, device):
    array, store, values = gated
    once = threading.Lock()

    def interrupt():
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.02)

    store.fetches, store.on_fetch = 0, interrupt
    with pytest.raises(KeyboardInterrupt):
        array[...]
    assert store.fetches < 50
    assert_same(array[:3], values[:3], device)


def test_read_async_leaves_the_loop_free(gated, device):
    array, store, values = gated
    loop_ran = threading.Event()
    store.on_fetch = lambda: loop_ran.wait(30) or pytest.fail("the loop was blocked")

    async def main():
        reads = asyncio.gather(array.read_async(np.s_[:2]), array.lazy[5].read_async(dtype="float32"))
        await asyncio.sleep(0.01)
        loop_ran.set()
        return *await reads, array[7]

    for found, expected in zip(asyncio.run(main()), (values[:2], values[5].astype("f"), values[7]), strict=True):
        assert_same(found, expected, device)


def test_read_async_can_be_cancelled(gated, device):
    array, store, values = gated
    store.fetches, store.on_fetch = 0, lambda: time.sleep(0.02)

    async def main():
        task = asyncio.create_task(array.read_async(out=array.xp.empty(values.shape, values.dtype)))
        while not store.fetches and not task.done():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        stopped_at = store.fetches
        await asyncio.sleep(0.1)
        assert store.fetches == stopped_at < 50
        return await array.read_async(3)

    assert_same(asyncio.run(main()), values[3], device)


def test_a_linked_member_notices_an_overwrite_through_the_links_path(tmp_path):
    zg.create_array(tmp_path / "elsewhere", data=np.ones(4, "int32"))
    group = zg.open_group(tmp_path / "group", mode="w")
    (tmp_path / "group/a").symlink_to(tmp_path / "elsewhere")
    member = group["a"]
    zg.create_array(tmp_path / "group/a", data=np.ones(4, "float32"), overwrite=True)
    with pytest.raises(zg.MetadataError, match="has been replaced"):
        member[...]


def test_jobs_that_follow_each_other_keep_to_a_few_threads():
    crowd = threading.Barrier(60)
    parallel_map(lambda _: crowd.wait(60), range(60), 60)
    used = {submit(threading.get_ident).result() for _ in range(300)}
    assert len(used) < 30


def test_a_queued_map_ends_though_another_holds_every_helper():
    release, started = threading.Event(), threading.Event()

    def hold(_):
        started.set()
        return release.wait(60)

    holding = submit(lambda: parallel_map(hold, range(256), 256, queued=True))
    assert started.wait(60)
    assert parallel_map(lambda number: -number, range(50), 8, queued=True) == [-number for number in range(50)]
    release.set()
    assert all(holding.result())


def test_serialized_sections_overlap_only_where_one_blocks():
    inside, seen, meeting = [], [], threading.Barrier(3, timeout=60)

    def work(number):
        with threads.serialized(60), threads.serialized():
            inside.append(number)
            os.sched_yield()
            seen.append(inside.copy())
            inside.clear()
            with threads.blocking():
                meeting.wait()

    threads.parallel_map(work, range(3), 3)
    assert sorted(seen) == [[0], [1], [2]]


def test_a_thread_that_stays_in_a_serialized_section_holds_up_only_the_next():
    def enter(timeout_seconds):
        with threads.serialized(timeout_seconds):
            return True

    with threads.serialized():
        assert threads.submit(lambda: enter(0) and enter(600)).result(60)
