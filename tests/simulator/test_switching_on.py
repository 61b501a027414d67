"""`simulate_gpu` and `pytest --simulate-gpu`, as another project would use them."""

import os

import pytest

from benchmarks.memory import Memory
from tests.project.processes import SIMULATE, run_on_gpu, run_python
from zarr_gpu.testing import simulator

pytestmark = pytest.mark.usefixtures("machine")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("ZARR_GPU_DEVICE", "PYTEST"))}
THEIR_TESTS = """
import contextlib, numpy as np, zarr_gpu as zg

def test_auto():
    print("arrays of", zg.zeros(3).xp.__name__)

def test_counters(simulated_gpu):
    zg.zeros(3).xp.asarray(np.zeros(100, "u1"))
    assert simulated_gpu.bytes_to_device == 100

def test_swallowed(simulated_gpu):
    with contextlib.suppress(RuntimeError):
        zg.zeros(3).xp.cuda.runtime.streamSynchronize(0xBAD)
"""


def their_pytest(folder, *options):
    """zarr-python's plugin is on there, and imports CuPy before ours has a say."""
    (folder / "test_theirs.py").write_text(THEIR_TESTS)
    hidden = {} if options else {"CUDA_VISIBLE_DEVICES": ""}  # where the simulator was chosen over a real GPU
    return run_python("-m", "pytest", "-s", *options, cwd=folder, env=ENVIRONMENT | hidden).stdout


def test_the_option_gives_tests_cupy_and_fails_one_that_swallows_a_fault(tmp_path):
    output = their_pytest(tmp_path, "--simulate-gpu")
    assert "GPU: simulated on the CPU" in output
    assert "arrays of cupy" in output
    assert "The simulated GPU found faults:\n0xbad is no stream" in output
    assert "1 failed, 2 passed" in output


def test_without_the_option_nothing_is_simulated(tmp_path):
    output = their_pytest(tmp_path)
    assert "arrays of numpy" in output
    assert "1 passed, 2 skipped" in output


def test_it_works_after_cupy_found_no_gpu_and_new_processes_do_not_inherit_it():
    ask = "import cupy; print(cupy.cuda.is_available(), flush=True)\n"
    again = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ask!r}])"
    result = run_python("-c", f"{ask}{SIMULATE}print(cupy.arange(3).tolist())\n{ask}{again}")
    if result.stdout.startswith("True"):
        pytest.skip("this machine has a real GPU")
    assert (result.stdout.splitlines(), result.stderr) == (["False", "[0, 1, 2]", "True", "False"], "")


def test_auto_takes_it_though_it_has_found_no_gpu_before():
    ask = "import zarr_gpu; print(zarr_gpu.zeros(3).device, flush=True)\n"
    result = run_python("-c", ask + SIMULATE + ask, env=os.environ | {"ZARR_GPU_DEVICE": "auto"})
    if result.stdout.startswith("cuda"):
        pytest.skip("this machine has a real GPU")
    assert result.stdout.split() == ["cpu", "cuda:0"], result.stderr


def test_a_process_ends_quietly_with_work_queued():
    result = run_python("-c", SIMULATE + "import cupy; kept = cupy.sort(cupy.arange(3)), cupy.cuda.Event()")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("setting", "advice"), [("PATH", "needs gcc"), ("ZARR_GPU_SIMULATOR_CACHE", "set ZARR_GPU_SIMULATOR_CACHE")]
)
def test_what_is_missing_is_named(setting, advice):
    result = run_python("-c", SIMULATE, env=os.environ | {setting: "/proc"})
    assert "DeviceError" in result.stderr
    assert advice in result.stderr


def test_another_release_of_cupy_is_refused(monkeypatch):
    monkeypatch.setattr(simulator, "version", lambda package: "14.30.0")
    assert "needs cupy-cuda13x 14.3.*, and finds 14.30.0; install the simulator extra" in simulator.why_unavailable()


def test_a_driver_that_is_loaded_is_not_replaced(monkeypatch):
    monkeypatch.setattr(simulator, "_machine", None)
    with pytest.raises(simulator.DeviceError, match="driver is loaded already"):
        simulator.simulate_gpu()


def test_doctor_and_the_benchmarks_say_that_the_gpu_is_simulated():
    result = run_on_gpu("-m", "zarr_gpu.cli", "doctor", env=ENVIRONMENT)
    assert result.returncode == 0, result.stdout
    assert "Simulated GPU (compute capability 9.0)" in result.stdout
    assert "The GPU route works on a simulated GPU" in result.stdout
    assert "a simulated GPU" in Memory("cuda").description
