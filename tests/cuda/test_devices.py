import asyncio
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zarr_gpu as zg
from tests.cuda.probes import add
from tests.project.processes import CHECKOUT, SIMULATE, run_python
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.arrays import gpu_of
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.errors import DeviceError
from zarr_gpu.testing import is_simulated

PRELUDE = """
import os, sys, warnings
import numpy as np
from zarr_gpu.cuda import budget, startup
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.errors import DeviceError
del os.environ["ZARR_GPU_DEVICE"]

def refusal(device):
    try:
        resolve(device)
    except DeviceError as error:
        return str(error)

def in_child(function):
    sys.stdout.flush()
    if not (child := os.fork()):
        print(function(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


def run(script, with_gpu=True, **settings):
    """The lines that a new process prints. It must print no complaint. `settings` go into its environment."""
    install = SIMULATE * (with_gpu and is_simulated())
    arguments = ["-W", "ignore::DeprecationWarning", "-c", PRELUDE + install + textwrap.dedent(script)]
    result = run_python(*arguments, cwd=CHECKOUT, env=os.environ | settings)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_auto_follows_the_environment(gpu, monkeypatch):
    assert resolve("auto") is None
    for name in ("cuda", "cuda:0", "auto", ""):
        monkeypatch.setenv("ZARR_GPU_DEVICE", name)
        assert resolve("auto") is gpu
        assert resolve("cpu") is None
    monkeypatch.setenv("ZARR_GPU_DEVICE", "gpu")
    with pytest.raises(DeviceError, match=r"ZARR_GPU_DEVICE must be .* not 'gpu'"):
        resolve("auto")


def test_a_gpu_that_is_not_there_is_refused(gpu):
    with pytest.raises(DeviceError, match="there is no cuda:99"):
        resolve("cuda:99")


def test_without_a_driver_auto_is_the_cpu_and_imports_nothing():
    script = """
        startup.driver_present = lambda: False
        print(resolve("auto"), "cupy" in sys.modules)
    """
    assert run(script, with_gpu=False) == ["None False"]


def test_a_gpu_without_the_extra_warns_once_and_cuda_never_falls_back():
    script = """
        startup.driver_present, sys.modules["cupy"] = lambda: True, None
        with warnings.catch_warnings(record=True, action="always") as seen:
            print(resolve("auto"), resolve("auto"), len(seen))
        print(seen[0].message)
        print(refusal("cuda"))
    """
    settled, warning, error = run(script, with_gpu=False)
    assert settled == "None None 1"
    assert "install the cuda12 or cuda13 extra" in warning
    assert "install the cuda12 or cuda13 extra" in error


def test_a_child_has_the_gpu_only_if_forked_before_cuda_started(gpu):
    script = """
        in_child(lambda: resolve("auto").upload(np.arange(3)).tolist())
        held = budget.lease(resolve("auto"), 1000, 1000)
        budget.lease(resolve("auto"), 1000, 1000).release()
        in_child(lambda: (resolve("auto"), budget.release_memory(), held.release(), refusal("cuda")))
        print(resolve("auto").upload(np.arange(2)).tolist())
    """
    before, after, parent = run(script)
    assert (before, parent) == ("[0, 1, 2]", "[0, 1]")
    assert after.startswith("(None, None, None, ")
    assert "spawn" in after


def test_a_child_forked_after_another_library_started_cuda_uses_the_cpu(gpu):
    script = """
        import cupy
        cupy.cuda.runtime.memGetInfo()
        in_child(lambda: (resolve("auto"), refusal("cuda")))
    """
    (line,) = run(script)
    assert line.startswith("(None, ")
    assert "spawn" in line


@pytest.fixture
def second(gpu):
    if gpu.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return resolve("cuda:1")


def test_bare_cuda_is_the_threads_current_device(gpu, second):
    with second.activate(), ThreadPoolExecutor(1) as pool:
        assert resolve("cuda") is second
        assert pool.submit(resolve, "cuda").result() is gpu
    assert resolve("cuda") is gpu


def test_work_on_another_device_leaves_the_current_one_alone(gpu, second):
    def use():
        array = second.upload(np.arange(6, dtype="u4"))
        with budget.lease(second, 1000, 1000) as lease:
            lease.work.wait_for(second.record_event())
            add(lease.work, array.data.ptr, 6, 10)
        return gpu_of(array), second.download(array[::-2]).tolist(), resolve("cuda")

    with ThreadPoolExecutor(1) as pool:
        assert use() == pool.submit(use).result() == (second, [15, 13, 11], gpu)


def test_using_another_device_makes_no_context_on_device_0(machine):
    script = """
        import asyncio, gc, zarr_gpu as zg
        async def read(array):
            await array.read_async()
        stored = zg.create_array(None, shape=(8, 64), chunks=(2, 64), dtype="u2", device="cpu")
        stored[...] = 7
        for side in "device", "host":
            array = zg.open_array(stored.store, mode="r+", device="cuda:1", decode=side, encode=side)
            array[...] = array[::-1]
            array.read_boxes([[-1, 0]], (3, 5), pad=0)
            array.cached(1 << 20)[...]
            asyncio.run(read(array))
            list(zg.Loader(zg.Rows({"x": array}), batch_size=4))
        zg.release_memory()
        gc.collect()
        print(sys.modules["cupy"].cuda.runtime.getDevice(), machine.contexts)
    """
    assert run(script) == ["0 {1}"]


def test_the_current_device_comes_back_though_cupy_chose_another_meanwhile(gpu, second):
    def use():
        with second.activate():
            gpu.xp.cuda.runtime.setDevice(1)  # as many of CuPy's functions do
        return resolve("cuda")

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use).result() is gpu


def test_read_async_follows_the_callers_per_thread_default_stream(gpu):
    array = zg.create_array(None, shape=(64,), dtype="u2", device="cuda")
    array[...] = 7

    async def main():
        with gpu.xp.cuda.Stream.ptds:
            out = gpu.empty(64, "u2")
            out.fill(1)
            return (await array.read_async(out=out)).tolist()

    assert asyncio.run(main()) == [7] * 64


def test_our_own_threads_make_no_context_on_device_0(machine):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1, "zarr_gpu") as pool:
            pool.submit(resolve("cuda:1").upload, np.arange(3)).result()
        print(machine.contexts)
    """
    assert run(script) == ["{1}"]
