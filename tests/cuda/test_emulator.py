"""The emulator shows the mistakes that a GPU shows only now and then."""

import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests import emulator
from tests.cuda.probes import ADD, LAST_WRITER, STALL, add
from tests.cuda.test_workspace import fetch, upload_blobs
from tests.values import assert_same
from zarr_gpu.cuda import nvcomp
from zarr_gpu.cuda.devices import resolve

pytestmark = pytest.mark.usefixtures("machine")
POISON = 0xA5A5A5A5


@contextmanager
def fault(match):
    with pytest.raises(emulator.Fault, match=match):
        yield
    emulator.machine.faults.clear()


def test_a_missing_event_gives_stale_values(gpu, work):
    array = gpu.upload(np.ones(2, "u4"))
    assert fetch(work, array.data.ptr, 2) == [POISON] * 2
    work.wait_for(gpu.mark())
    assert fetch(work, array.data.ptr, 2) == [1, 1]


def test_a_staging_buffer_reused_too_soon_gives_the_later_values(work):
    staged, address = work.pinned(4), work.allocate(4)
    staged[:] = 1
    work.copy_in(address, staged)
    staged[:] = 2
    assert fetch(work, address, 4, "u1") == [2] * 4


def test_a_download_is_not_there_before_the_wait(work):
    assert work.download(work.zeros(4), 1, "u4").tolist() != [0]


def test_memory_from_a_busy_streams_pool_is_overwritten_by_its_earlier_work(gpu, work):
    with gpu.xp.cuda.Stream(non_blocking=True):
        gpu.empty(4, "u4").fill(7)
        array = gpu.empty(4, "u4")
        work.copy_in(array.data.ptr, np.ones(4, "u4").view("u1"))
        work.wait()
        assert array.tolist() != [1] * 4


def test_the_default_stream_waits_for_blocking_streams_only(gpu):
    for non_blocking, expected in ((False, 1), (True, POISON)):
        with gpu.xp.cuda.Stream(non_blocking=non_blocking):
            array = gpu.upload(np.ones(1, "u4"))
        assert array.item() == expected


def test_pointers_must_be_live_memory_of_the_current_device(work):
    elsewhere, on_host, freed = resolve("cuda:1").empty(1, "u4"), np.zeros(1, "u4"), work.allocate(4)
    work.reset()
    for address, why in ((elsewhere.data.ptr, "of device 1"), (on_host.ctypes.data, "not device"), (freed, "freed")):
        with fault(why):
            add(work, address, 1, 1)
    with fault("overrun"):
        work.download(work.allocate(4), 1000, "u1")


def test_what_would_crash_or_hang_a_kernel_is_a_fault(work):
    with fault("cannot run 1 blocks of 128 threads"):
        work.launch(ADD, 1, 128)
    work.launch(STALL, 1, 64)
    with fault("deadlock"):
        work.wait()
    add(work, work.allocate(8) + 1, 1, 1)
    with fault("misaligned address"):
        work.wait()
    address = work.zeros(4)
    add(work, address, 1, 1)
    assert fetch(work, address, 1) == [1]


@pytest.mark.parametrize("codec", ["Zstd", "LZ4"])
def test_damaged_input_to_nvcomp_is_a_fault(work, codec):
    targets = work.upload(np.array([work.allocate(99)])), work.upload(np.array([99]))
    nvcomp.decompress(work, codec, 1, *upload_blobs(work, [b"\xf0\x01abc"]), *targets, 99, 99)
    with fault("damaged input"):
        work.wait()


def test_threads_can_run_in_reverse(work, machine):
    address = work.allocate(4)
    for machine.reverse, last in ((False, 3 * 40 - 1), (True, 0)):
        work.launch(LAST_WRITER, 3, 40, values=address)
        assert fetch(work, address, 1) == [last]


def test_the_sanitizer_sees_a_write_past_an_allocation():
    script = """
from tests import emulator; emulator.install()
from tests.cuda.probes import add
from zarr_gpu.cuda import budget, devices
gpu = devices.resolve("cuda")
array = gpu.empty(5, "u4")
for count in (5, 6):
    with budget.lease(gpu, 0, 0) as lease:
        add(lease.work, array.data.ptr, count, 1)
    print(count, flush=True)
"""
    options = {"env": emulator.sanitizer_environment(), "cwd": Path(__file__).parents[2], "timeout": 120}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **options)
    assert result.stdout == "5\n"
    assert "heap-buffer-overflow" in result.stderr


def test_arrays_do_not_mix_with_numpy(gpu):
    array = gpu.xp.arange(4)
    for mistake in (np.asarray, np.ones(4).__add__, np.ones(4).__getitem__, lambda x: np.concatenate([x, np.ones(4)])):
        with pytest.raises((TypeError, IndexError)):
            mistake(array)
    with pytest.raises(ValueError, match="Unsupported dtype"):
        gpu.xp.empty(1, "U1")


@pytest.mark.parametrize(
    "program",
    [
        lambda xp, x: x[1:, ::-2].T.reshape(-1)[[0, 3]],
        lambda xp, x: x[np.array([2, 0]), 1:],
        lambda xp, x: x[x > 5].astype("f4") / 2,
        lambda xp, x: xp.where(x % 2 == 0, x, -x).sum(axis=0) + x[1, 2],
        lambda xp, x: np.concatenate([x, np.sqrt(x)], axis=1).mean(),
        lambda xp, x: xp.pad(x, 1, mode="edge").view("u1"),
        lambda xp, x: (x[0].__iadd__(3), x.__setitem__((xp.asarray([1, 2]), 0), 9), x)[-1],
        lambda xp, x: pickle.loads(pickle.dumps(xp.from_dlpack(x))),
    ],
)
def test_arrays_compute_like_numpy(gpu, program):
    values = np.arange(12).reshape(3, 4)
    assert_same(program(gpu.xp, gpu.xp.asarray(values)), program(np, values), "cuda")
