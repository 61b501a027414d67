"""Runs each behavioural test on the CPU, and on a GPU if there is one or else on the emulator."""

import os
import subprocess
import sys

import pytest

from tests import emulator
from zarr_gpu.cuda import devices, startup

# Small enough that the tests' arrays take several waves.
TINY_WAVE_BYTES = 64 << 10

# A test that is not about devices gives the same result on every machine.
os.environ["ZARR_GPU_DEVICE"] = "cpu"


def _has_gpu():
    """Asked in another process, so that this one may still fork."""
    probe = [sys.executable, "-c", "from zarr_gpu.cuda.devices import resolve; resolve('cuda')"]
    return startup.driver_present() and subprocess.run(probe, capture_output=True, check=False).returncode == 0


GPU_ID = "cuda" if _has_gpu() else "emulator"
if GPU_ID == "emulator":
    emulator.install()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail unless there is a real GPU to test on")


def pytest_configure(config):
    config.addinivalue_line("markers", "host_fallback: the device may refuse a chunk that the host then decodes")
    if config.getoption("--gpu", False) and GPU_ID != "cuda":
        raise pytest.UsageError(
            "--gpu: no GPU can be used here; it takes an NVIDIA driver, and the cuda12 or cuda13 extra"
        )


def pytest_report_header():
    return f"GPU tests run on: {GPU_ID}"


@pytest.fixture(autouse=True)
def _no_emulator_faults():
    yield
    faults, emulator.machine.faults = emulator.machine.faults, []
    assert not faults, f"on a real GPU this is undefined: {faults}"


@pytest.fixture(params=[GPU_ID])
def gpu():
    """The Gpu, real or emulated."""
    return devices.resolve("cuda")


@pytest.fixture
def machine(monkeypatch):
    """The emulator's settings, restored afterwards, and its counters, from zero. Skips on a real GPU."""
    if not emulator.installed():
        pytest.skip("needs the emulator")
    for name in ("memory_bytes", "reverse"):
        monkeypatch.setattr(emulator.machine, name, getattr(emulator.machine, name))
    emulator.machine.reset_counters()
    return emulator.machine


@pytest.fixture(params=["cpu", GPU_ID])
def device(request, monkeypatch):
    """Either "cpu" or "cuda", which takes the device route in tiny waves, and no sound chunk may leave it."""
    if request.param == "cpu":
        yield "cpu"
        return
    monkeypatch.setattr("zarr_gpu.engine.routes.prefers_device", lambda *args, **kwargs: True)
    monkeypatch.setattr("zarr_gpu.engine.write.routes.prefers_device", lambda *args, **kwargs: True)
    monkeypatch.setattr("zarr_gpu.engine.waves.WAVE_BYTES", TINY_WAVE_BYTES)
    rescues = _watch_host_rescues(monkeypatch)
    yield "cuda"
    if rescues and not request.node.get_closest_marker("host_fallback"):
        pytest.fail("the device refused a chunk that the host decodes")


def _watch_host_rescues(monkeypatch):
    from zarr_gpu.engine import gpu_read

    rescues, decode_refused = [], gpu_read.decode_refused

    def watched(*args, **kwargs):
        result = decode_refused(*args, **kwargs)
        rescues.append(True)
        return result

    monkeypatch.setattr(gpu_read, "decode_refused", watched)
    return rescues
