import _thread
import gc
import os
import pkgutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import as_lists, joined, numbered, stored
from tests.project.processes import run_python
from tests.values import assert_same
from zarr_gpu.loader.pipeline import Stats
from zarr_gpu.loader.requests import Destination
from zarr_gpu.threads import check_cancelled


class Own:
    """A sampler of the user's."""

    def __init__(self, count, select):
        self.count, self.select = count, select

    def __len__(self):
        return self.count


def unchanged(batch):
    return batch


def loader_threads():
    return [thread for thread in threading.enumerate() if "-loader" in thread.name]


def test_a_sampler_may_give_views_lists_of_views_and_values(device):
    values = numbered(12, 3, 2, dtype="uint8")
    array, scale = stored(values, (5, 2, 2), device), np.array([1, 2], "float32")[:, None, None]

    def select(samples, seed):
        pairs = samples[:, None] + [0, 2]
        return {
            "pair": zg.Cast(array.lazy[pairs], scale=scale),
            "stack": zg.Cast([array.lazy[sample, 1] for sample in samples], "int64"),
            "item": [zg.Cast(array.lazy[sample, 0, 0], offset=sample) for sample in samples],
            "sample": samples,
        }

    for batch in zg.Loader(Own(10, select), 6):
        samples = np.array(batch["sample"].tolist())
        assert_same(batch["pair"], values[samples[:, None] + [0, 2]] * scale, device)
        assert_same(batch["stack"], values[samples, 1].astype("int64"), device)
        assert_same(batch["item"], (values[samples, 0, 0] + samples).astype("float32"), device)


@pytest.mark.parametrize("shuffle", [True, False, "exact"])
def test_a_read_error_comes_at_its_batch_and_the_state_stays_before_it(device, shuffle, tmp_path):
    loader = zg.Loader(zg.Rows({"x": stored(numbered(24), (3,), device, tmp_path)}), 2, shuffle=shuffle, prefetch=3)
    expected, chunk, found = as_lists(loader), tmp_path / "c" / "5", []
    valid = next(number for number, batch in enumerate(expected) if {15, 16, 17} & set(batch["x"]))
    data = chunk.read_bytes()
    chunk.write_bytes(b"damaged")
    loader.set_epoch(0)
    with pytest.raises(zg.CorruptChunkError, match="c/5"):
        found.extend(as_lists([batch])[0] for batch in loader)
    assert found == expected[:valid]
    assert not loader_threads()
    chunk.write_bytes(data)
    loader.load_state_dict(loader.state_dict())
    assert as_lists(loader) == expected[valid:]


def test_a_transforms_error_comes_at_its_batch():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(zg.Loader(zg.Rows({"x": [1, 2, 0, 4]}), shuffle=False, transform=lambda b: 2 / b["x"].item()))
    assert found == [2, 1]


def test_batches_are_read_together_and_no_further_ahead_than_asked():
    together, asked = threading.Barrier(3, timeout=60), set()

    def select(samples, seed):
        asked.update(samples.tolist())
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        return {"x": samples}

    assert next(iter(zg.Loader(Own(99, select), shuffle=False, prefetch=2)))["x"].tolist() == [0]
    assert asked == {0, 1, 2}


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_a_break_leaves_no_thread_and_no_batch(shuffle):
    made = []

    def note(batch):
        made.append(weakref.ref(batch["x"]))
        return batch

    loader = zg.Loader(zg.Rows({"x": stored(numbered(99), (4,))}), 2, shuffle=shuffle, transform=note)
    for _ in loader:
        assert loader_threads()
        break
    del _
    assert not loader_threads()
    assert not any(batch() is not None for batch in made)


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_a_read_error_leaves_nothing_for_the_garbage_collector(shuffle, tmp_path, monkeypatch):
    made, empty = [], Destination.empty

    def noted(*args):
        made.append(weakref.ref(values := empty(*args)))
        return values

    monkeypatch.setattr(Destination, "empty", noted)
    loader = zg.Loader(zg.Rows({"x": stored(numbered(8), (4,), path=tmp_path)}), 8, shuffle=shuffle)
    (tmp_path / "c" / "1").write_bytes(b"damaged")
    gc.disable()
    try:
        with suppress(zg.CorruptChunkError):
            list(loader)
        assert made
        assert all(values() is None for values in made)
    finally:
        gc.enable()


def test_ctrl_c_stops_a_read_that_would_never_end():
    def select(samples, seed):
        if samples[0] == 1:
            waiting.wait(60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while samples[0]:
            check_cancelled()
        return {"x": samples}

    waiting = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        [waiting.set() for _ in zg.Loader(Own(9, select), shuffle=False)]
    gc.collect()
    assert not loader_threads()


def test_ctrl_c_is_seen_though_it_does_not_end_the_consumers_wait():
    """Python's handler is then due, as it is after a signal that arrives just before the wait begins."""

    def select(samples, seed):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.02)
            _thread.interrupt_main()
            while True:
                check_cancelled()
        return {"x": samples}

    with pytest.raises(KeyboardInterrupt):
        list(zg.Loader(Own(1, select)))
    assert not loader_threads()


def test_the_threads_stop_with_the_last_batch_though_nobody_asks_for_another():
    batches = iter(zg.Loader(zg.Rows({"x": stored(numbered(4), (2,))}), 2))
    assert sorted(joined([next(batches), next(batches)])["x"]) == [0, 1, 2, 3]
    assert not loader_threads()


def test_exit_stops_a_read_that_would_never_end():
    script = """
import zarr_gpu as zg
from zarr_gpu.threads import check_cancelled

class Endless:
    def __len__(self):
        return 9

    def select(self, samples, seed):
        while samples[0]:
            check_cancelled()
        return {"x": samples}

batches = iter(zg.Loader(Endless(), shuffle=False))
print(next(batches)["x"])
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[0]\n", "")


def test_a_thread_may_go_on_training_after_the_main_one_has_ended():
    script = """
import threading, zarr_gpu as zg

def train():
    threading.main_thread().join()
    print([batch["x"].item() for batch in batches])

batches = iter(zg.Loader(zg.Rows({"x": range(6)}), shuffle=False))
next(batches)
threading.Thread(target=train).start()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1, 2, 3, 4, 5]\n", "")


def test_an_epoch_may_be_collected_in_its_own_thread():
    holder, dropped, started = [], threading.Event(), threading.Event()

    def transform(batch):
        if batch["x"][0]:
            started.wait(60)
            holder.clear()
            dropped.set()
        return batch

    holder.append(iter(zg.Loader(zg.Rows({"x": numbered(9)}), shuffle=False, transform=transform)))
    next(holder[0])
    started.set()
    assert dropped.wait(60)
    for thread in loader_threads():
        thread.join(60)
    assert not loader_threads()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_epoch_and_cannot_go_on_with_the_parents():
    loader = zg.Loader(zg.Rows({"x": stored(numbered(8), (4,))}), 2, shuffle=False)
    batches = iter(loader)
    next(batches)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            with pytest.raises(RuntimeError, match="forked"):
                next(batches)
            status = int(joined(loader)["x"].tolist() != list(range(8)))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 3


def test_memory_is_flat_over_ten_thousand_batches():
    array, blocks = stored(numbered(20_000), (8,), compressors=None), []
    array[...]  # a store in memory keeps a version of each chunk that has been read
    rows = zg.Rows({"x": array}, buffer_bytes=256 * 200)
    for number, _ in enumerate(zg.Loader(rows, 2)):
        if number in (1000, 9999):
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 3000


def test_a_wait_is_shared_among_the_stages_that_caused_it():
    stats = Stats(working_seconds=12)
    assert (stats.cause, stats.waiting_share) == (None, 0)
    stats.count(9, {"decode": 1})
    stats.count(4, {"fetch": 6, "transform": 2})
    assert (stats.startup_seconds, stats.waiting_by_stage["fetch"], stats.waiting_share) == (9, 3, 0.25)
    assert str(stats).endswith("waited 4.000 s (25.0% of its time), most of all for fetch")


@pytest.mark.parametrize(
    ("stage", "slow"),
    [
        ("plan", "zarr_gpu.loader.columns.runs_of"),
        ("fetch", "zarr_gpu.engine.read.locate.ByteRanges"),
        ("decode", "zarr_gpu.engine.read.host._decode_each"),
        ("transform", "tests.loader.test_running.unchanged"),
    ],
)
def test_stats_name_the_slow_stage(stage, slow, monkeypatch):
    """On a false clock, which only that stage moves."""
    array, now = stored(numbered(4), (1,)), [0.0]
    real = pkgutil.resolve_name(slow)

    def slowly(*args, **kwargs):
        now[0] += 1
        return real(*args, **kwargs)

    # A read starts only once the finishing thread waits for it.
    waits, result = threading.Semaphore(0), Future.result

    def waiting(future):
        if "finish" in threading.current_thread().name:
            waits.release()
        return result(future)

    def select(samples, seed):
        assert threading.current_thread() is threading.main_thread() or waits.acquire(timeout=60)
        return zg.Rows({"x": array}).select(samples, seed)

    monkeypatch.setattr(Future, "result", waiting)
    monkeypatch.setattr(slow, slowly)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    loader = zg.Loader(Own(4, select), prefetch=0, transform=unchanged)
    list(loader)
    assert (loader.stats.batches, loader.stats.cause, loader.stats.waiting_seconds) == (4, stage, 3)
