"""Runs each behavioural test on the CPU, and on a GPU if there is one or else on the simulator."""

import gc
import os
import signal
import subprocess
import sys

import pytest

from zarr_gpu.cuda import devices
from zarr_gpu.engine import route, timings
from zarr_gpu.limits import KiB
from zarr_gpu.testing import is_simulated, simulate_gpu
from zarr_gpu.testing.simulator import why_unavailable
from zarr_gpu.tuning import tuning

# Small enough that the tests' arrays take several waves.
TINY_WAVE_BYTES = 64 * KiB
# A T4's, the least of the GPUs that we support.
SHARED_BYTES = 64 * KiB

# A test that is not about devices gives the same result on every machine.
os.environ["ZARR_GPU_DEVICE"] = "cpu"
# A shell starts a background job with Ctrl-C ignored, and the tests that send it would then wait for ever.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

PROBE = """
from zarr_gpu.cuda import devices, startup
assert startup.driver_present() and devices.resolve("cuda")
"""


def _has_gpu():
    """Asked in another process, so that this one may still fork, or load the simulator in the driver's place."""
    return subprocess.run([sys.executable, "-c", PROBE], capture_output=True, check=False).returncode == 0


GPU_ID = "cuda" if not is_simulated() and _has_gpu() else "simulator"
WHY_NO_GPU = why_unavailable() if GPU_ID == "simulator" else None
if GPU_ID == "simulator" and not WHY_NO_GPU:
    simulate_gpu().shared_bytes = SHARED_BYTES


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail unless there is a real GPU to test on")


def pytest_configure(config):
    config.addinivalue_line("markers", "host_fallback: the device may reject a chunk that the host then decodes")
    if config.getoption("--gpu", False) and GPU_ID != "cuda":
        raise pytest.UsageError(
            "--gpu: no GPU can be used here; it takes an NVIDIA driver, and the cuda12 or cuda13 extra"
        )


def pytest_collection_finish():
    gc.freeze()  # CuPy collects twice whenever memory runs out, and need not walk every module and test each time


def pytest_report_header():
    return f"GPU tests run on: {'nothing' if WHY_NO_GPU else GPU_ID}"


def pytest_terminal_summary(terminalreporter):
    if WHY_NO_GPU:
        terminalreporter.write_line(f"Only the CPU half of the tests ran: {WHY_NO_GPU}", yellow=True, bold=True)


def _skip_without_gpu():
    if WHY_NO_GPU:
        pytest.skip(WHY_NO_GPU)


@pytest.fixture(autouse=True)
def _without_earlier_timings():
    """Otherwise the route that "auto" takes would depend on the tests before."""
    timings.history_of.cache_clear()


@pytest.fixture(params=[GPU_ID])
def gpu():
    """The Gpu, real or simulated."""
    _skip_without_gpu()
    return devices.resolve("cuda")


@pytest.fixture
def machine(simulated_gpu):
    """The simulator's settings, restored afterwards, and its counters, from zero. Skips on a real GPU."""
    return simulated_gpu


@pytest.fixture(params=["cpu", GPU_ID])
def device(request, monkeypatch):
    """Either "cpu" or "cuda", which takes the device route in tiny waves, and no valid chunk may leave it."""
    if request.param == "cpu":
        yield "cpu"
        return
    _skip_without_gpu()
    for name in ("estimate_decoding", "estimate_encoding"):
        monkeypatch.setattr(route, name, lambda *_: timings.Seconds(host=1e9, device=1))
    monkeypatch.setattr(tuning, "wave_bytes", TINY_WAVE_BYTES)
    rescues = _watch_host_rescues(monkeypatch)
    yield "cuda"
    if rescues and not request.node.get_closest_marker("host_fallback"):
        pytest.fail("the device rejected a chunk that the host decodes")


def _watch_host_rescues(monkeypatch):
    from zarr_gpu.engine.read import loop

    rescues, decode_rejected = [], loop.decode_rejected

    def watched(*args, **kwargs):
        result = decode_rejected(*args, **kwargs)
        rescues.append(True)
        return result

    monkeypatch.setattr(loop, "decode_rejected", watched)
    return rescues
