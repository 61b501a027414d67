"""`"auto"` learns which route is the quicker from a simulated clock, and does not wait for the compiler."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import zarr_gpu as zg
from tests.cuda.test_devices import run
from zarr_gpu.cuda import program
from zarr_gpu.engine import route, timings
from zarr_gpu.engine.job import ReadJob, Target
from zarr_gpu.engine.timings import Forecast, History, Seconds
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import numpy_index

VALUES = np.arange(4096, dtype="u2").reshape(4, -1) // 9


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timings, "perf_counter", lambda: clock.now)
    return clock


def routes_taken(clock, guess, truth, count, history=None):
    """Whether each of `count` like reads took the device, and their total time. `truth` maps a read's number."""
    history, start, taken = history or History(), clock.now, []
    for number in range(count):
        forecast = Forecast(guess, history)
        with forecast.timed():
            clock.now += float(truth(number)[int(forecast.on_device)])
        taken.append(forecast.on_device)
    return np.array(taken), clock.now - start


@pytest.mark.parametrize("guess", [Seconds(0.02, 0.01), Seconds(0.01, 0.02), Seconds(0.01, 0.1), Seconds(0.1, 0.01)])
@pytest.mark.parametrize(
    "truth", [Seconds(0.08, 0.03), Seconds(0.03, 0.08), Seconds(0.004, 0.01), Seconds(0.01, 0.004)]
)
def test_any_first_guess_ends_on_the_quicker_route(clock, guess, truth):
    rng, history = np.random.default_rng(0), History()

    def noisy(_):
        return np.array(truth) * rng.uniform(1, 1.3, 2) * (10 if rng.random() < 0.02 else 1)

    routes_taken(clock, guess, noisy, 250, history)
    taken, _ = routes_taken(clock, guess, noisy, 500, history)
    assert (taken == truth.prefers_device).mean() > 0.97


@pytest.mark.parametrize("truth", [Seconds(0.001, 0.003), Seconds(0.5, 0.03), Seconds(0.01, 0.0101), Seconds(0.01, 1)])
def test_trials_cost_a_right_guess_little(clock, truth):
    taken, seconds = routes_taken(clock, truth, lambda _: truth, 3000)
    assert 0 < (taken != truth.prefers_device).sum() < 60
    assert seconds < 1.07 * 3000 * min(truth)


def test_a_cold_first_timing_does_not_condemn_the_device(clock):
    device_seconds = iter([1.0] + [0.01] * 99)

    class Truth:
        def __getitem__(self, on_device):
            return next(device_seconds) if on_device else 0.05

    taken, _ = routes_taken(clock, Seconds(0.02, 0.03), lambda _: Truth(), 12)
    assert taken[-6:].all()


def test_the_choice_follows_a_machine_that_changes(clock):
    """As when other work takes the cores, and later gives them back."""
    guess, history = Seconds(0.01, 0.02), History()
    for truth in (guess, Seconds(0.05, 0.02), guess):
        taken, _ = routes_taken(clock, guess, lambda _, truth=truth: truth, 400, history)
        assert (taken[-50:] == truth.prefers_device).mean() > 0.9


def test_work_that_fails_teaches_nothing(clock):
    history = History()
    with pytest.raises(KeyError), Forecast(Seconds(1, 2), history).timed():
        raise KeyError
    assert not any(history.ratios)


@pytest.mark.parametrize(
    ("processors", "cores", "checksum", "chunk_bytes", "count", "on_device"),
    [
        (40, 4, False, 256 * KiB, 32, True),
        (132, 64, False, 256 * KiB, 32, False),
        (40, 64, False, MiB, 2048, False),
        (132, 64, False, MiB, 2048, True),
        (132, 16, False, 16 * MiB, 1, True),
        (132, 16, True, 16 * MiB, 1, True),
    ],
)
def test_the_first_guess_knows_the_machine(monkeypatch, processors, cores, checksum, chunk_bytes, count, on_device):
    monkeypatch.setattr(route, "core_count", lambda: cores)
    zstd = {"name": "zstd", "configuration": {"level": 3, "checksum": checksum}}
    chain = zg.create_array(shape=9, dtype="u1", compressors=zstd)._context.layout.chain
    estimate = route.estimate_decoding(chain, np.full(count, chunk_bytes), SimpleNamespace(processors=processors))
    assert estimate.prefers_device == on_device
    assert (estimate.device > 0.01) == (checksum or count > 1000)


def write(array):
    array[...] = array.xp.asarray(VALUES)


def read(array):
    assert array[...].tolist() == VALUES.tolist()


# An operation, and a kernel that only its device route launches.
OPERATIONS = [(read, "scan_chunks"), (write, "encode_zstd")]


@pytest.fixture
def array(gpu, monkeypatch):
    """One for which the first guess is the device."""
    for name in ("estimate_decoding", "estimate_encoding"):
        monkeypatch.setattr(route, name, lambda *_: Seconds(host=0.02, device=0.01))
    stored = zg.create_array(data=VALUES, chunks=(1, 1024), device="cpu")
    return zg.open_array(stored.store, mode="r+", device="cuda")


@pytest.mark.parametrize(("operation", "kernel"), OPERATIONS)
def test_arrays_leave_a_device_that_proves_slow(array, machine, monkeypatch, operation, kernel):
    operation(zg.open_array(array.store, mode="r+", device="cuda", decode="device", encode="device"))
    monkeypatch.setattr(route, "load_in_background", lambda *_: True)
    ticks = iter(range(1000))
    monkeypatch.setattr(timings, "perf_counter", lambda: 0.02 * next(ticks) + machine.launches[kernel])
    launches = []
    for _ in range(12):
        machine.reset_counters()
        operation(array)
        launches.append(machine.launches[kernel])
    assert launches[0] == 1
    assert launches[-6:] == [0] * 6
    np.testing.assert_array_equal(np.asarray(array), VALUES)


@pytest.fixture
def compiler(gpu, monkeypatch):
    """No program is loaded, and the background compiler waits for `finish`."""
    may_go_on = threading.Event()
    for each in program.PROGRAMS:
        monkeypatch.setattr(each, "devices", set())
        for kernel in each.kernels.values():
            monkeypatch.setattr(kernel, "_loaded", {})
    loader, load_each = program._background_loader(), program._BackgroundLoader._load_each
    monkeypatch.setattr(loader, "_loading", {})
    monkeypatch.setattr(loader, "_load_each", lambda *args: (may_go_on.wait(), load_each(loader, *args)))
    yield SimpleNamespace(finish=lambda: (may_go_on.set(), loader._wait()))
    may_go_on.set()
    loader._wait()


@pytest.mark.parametrize(("operation", "kernel"), OPERATIONS)
def test_the_host_serves_until_the_kernels_are_compiled(array, machine, compiler, operation, kernel):
    operation(array)
    assert not machine.launches[kernel]
    compiler.finish()
    operation(array)
    assert machine.launches[kernel] == 1
    np.testing.assert_array_equal(np.asarray(array), VALUES)


@pytest.mark.parametrize(("operation", "kernel"), OPERATIONS)
def test_a_forced_route_and_a_large_job_wait_for_the_kernels(array, machine, compiler, monkeypatch, operation, kernel):
    with monkeypatch.context() as patch:
        patch.setattr(route, "_COMPILE_SECONDS", 0.001)
        operation(array)
    for each in program.PROGRAMS:
        each.devices.clear()
    operation(zg.open_array(array.store, mode="r+", device="cuda", decode="device", encode="device"))
    assert machine.launches[kernel] == 2


@pytest.mark.parametrize(("operation", "kernel"), OPERATIONS)
def test_a_failed_compilation_is_a_warning(array, machine, compiler, monkeypatch, operation, kernel):
    def fail(*_):
        raise zg.DeviceError("no NVRTC")

    operation(array)
    monkeypatch.setattr(program.Program, "load", fail)
    compiler.finish()
    with pytest.warns(RuntimeWarning, match="takes the host route: no NVRTC"):
        operation(array)
    assert not machine.launches[kernel]


# The compiler is slow, and says when it is entered and left.
SLOW_COMPILER = """
import os, sys, threading, time
from zarr_gpu.codecs.shuffle import SHUFFLE_PROGRAM
from zarr_gpu.cuda import program
entered, prepare = threading.Event(), program.Kernel.prepare

def slowly(*arguments):
    entered.set()
    time.sleep(0.1)
    prepare(*arguments)
    print("compiled", flush=True)

program.Kernel.prepare = slowly
assert not program.load_in_background(resolve("cuda"), [SHUFFLE_PROGRAM], 0)
entered.wait()
"""


def test_an_exit_waits_for_the_compiler_and_gives_it_no_more(gpu):
    assert run(SLOW_COMPILER) == ["compiled"]


def test_a_fork_waits_for_the_compiler(gpu):
    fork = """
if not os.fork():
    print("child", flush=True)
    os._exit(0)
os.wait()
"""
    assert run(SLOW_COMPILER + fork) == ["compiled", "compiled", "child"]


@pytest.mark.parametrize(
    ("compressor", "key", "device_gains"),
    [("zstd", np.s_[:, 0], False), ("blosc", np.s_[:, 0], True), ("blosc", np.s_[:, ::63], False)],
)
def test_the_first_guess_counts_only_what_each_route_must_decode(compressor, key, device_gains, monkeypatch):
    layout = {"shape": (512, 64, 1 << 17), "chunks": (1, 64, 1 << 17), "dtype": "u1"}
    context = zg.create_array(**layout, compressors=compressor)._context
    monkeypatch.setattr(route, "_forecast", lambda estimate, *_: timings.Forecast(estimate))

    def estimate(key):
        plan = plan_selection(numpy_index(key, layout["shape"]), context.layout.grid)
        job = ReadJob(context, plan, Target(np.broadcast_to(np.uint8(0), plan.shape)))
        return route.choose_route(None, [job]).forecast.expected

    whole, in_part = estimate(...), estimate(key)
    assert in_part.host < whole.host / 4
    assert (in_part.device < whole.device) == device_gains
