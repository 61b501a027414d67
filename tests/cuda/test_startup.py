"""What stops CUDA from starting, or a kernel from loading, is named or done without."""

import errno
import os
import sys

import pytest

from tests.cuda.probes import InlineProgram, Probe
from tests.cuda.test_devices import run
from zarr_gpu.cuda import devices, startup
from zarr_gpu.errors import DeviceError

SETUP = """
import shutil, zarr_gpu as zg
os.environ.pop("CUPY_CACHE_DIR", None), os.environ.pop("CUPY_CACHE_IN_MEMORY", None)
stored = zg.create_array(None, data=np.arange(4, dtype="u2"), compressors=None, device="cpu")
"""
# Runs a kernel of ours, and then one of CuPy's.
READ = """
with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
    values = zg.open_array(stored.store, decode="device").read(dtype="f4")
    print(type(values).__module__, (values + 1).tolist())
for warning in seen:
    print(warning.message)
"""
RIGHT = "cupy [1.0, 2.0, 3.0, 4.0]"


# Not even root can make a folder or a file under /proc.
@pytest.mark.parametrize(("name", "folder"), [("HOME", "/proc/.cupy/kernel_cache"), ("CUPY_CACHE_DIR", "/proc")])
def test_auto_uses_the_gpu_where_kernels_cannot_be_cached(gpu, name, folder):
    values, warning = run(f"{SETUP}os.environ[{name!r}] = '/proc'{READ}")
    assert values == RIGHT
    assert f"cannot keep compiled kernels in {folder} " in warning
    assert "set CUPY_CACHE_DIR" in warning


def test_a_cache_in_memory_needs_no_home_and_no_warning(gpu):
    assert run(f"{SETUP}os.environ.update(HOME='/proc', CUPY_CACHE_IN_MEMORY='1'){READ}") == [RIGHT]


def test_a_cache_that_can_be_written_is_left_alone(gpu, tmp_path):
    script = f"{SETUP}os.environ['HOME'] = {str(tmp_path)!r}\nresolve('cuda')\n"
    assert run(script + "print({'CUPY_CACHE_DIR', 'CUPY_CACHE_IN_MEMORY'} & {*os.environ})") == ["set()"]


def test_reads_go_on_when_the_cache_fails_later(gpu, tmp_path):
    cache = str(tmp_path / "cache")
    spoil = f"""
os.environ["CUPY_CACHE_DIR"] = {cache!r}
resolve("cuda")
shutil.rmtree({cache!r})
open({cache!r}, "x").close()"""
    values, warning = run(SETUP + spoil + READ, CUPY_CACHE_DIR=cache)  # the simulator imports CuPy at once
    assert values == RIGHT
    assert f"cannot keep compiled kernels in {cache} " in warning


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "lack of memory"),
        (ImportError("libnvrtc.so.13: failed to map segment from shared object"), "lack of memory"),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "lack of memory"),
        (OSError(errno.EIO, "Input/output error"), "did not load .*Input/output error"),
    ],
    ids=repr,
)
def test_a_failed_import_is_named_and_auto_takes_the_cpu(gpu, monkeypatch, error, cause):
    def fail(name):
        if name == "cupy":
            raise error

    monkeypatch.setattr(startup, "_started_in", None)
    monkeypatch.setattr(startup, "import_module", fail)
    assert_named_and_auto_takes_the_cpu(cause)


def test_a_full_gpu_is_named_and_auto_takes_the_cpu(gpu, monkeypatch):
    def fail():
        raise gpu.xp.cuda.runtime.CUDARuntimeError(startup.OUT_OF_MEMORY)

    monkeypatch.setattr(devices, "_gpus", {})
    monkeypatch.setattr(gpu.xp.cuda.runtime, "memGetInfo", fail)
    assert_named_and_auto_takes_the_cpu("lack of memory")


def assert_named_and_auto_takes_the_cpu(cause):
    with pytest.raises(DeviceError, match=cause) as caught:
        devices.resolve("cuda")
    assert "extra" not in str(caught.value)
    with pytest.warns(RuntimeWarning, match=f"uses the CPU.*{cause}"):
        assert not devices._gpu_is_usable()


def driver_error(status):
    return sys.modules["cupy"].cuda.driver.CUDADriverError(status)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: driver_error(startup.OUT_OF_MEMORY), "lack of memory"),
        (lambda: driver_error(222), "the driver cannot load"),  # CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        (lambda: RuntimeError("NVRTC_ERROR_OUT_OF_MEMORY (1)"), "lack of memory"),
        (lambda: OSError("libnvrtc.so.13: failed to map segment from shared object"), "lack of memory"),
        (lambda: OSError(errno.EMFILE, "Too many open files"), "a file cannot be read or written.*Too many"),
        (lambda: RuntimeError('Failure finding "libnvrtc.so"'), "needs NVRTC"),
    ],
)
def test_nvrtc_is_blamed_only_when_it_is_at_fault(gpu, monkeypatch, make, cause):
    error = make()

    class Failing:
        def __init__(self, **options):
            pass

        def get_function(self, name):
            raise error

    monkeypatch.setattr(gpu.xp, "RawModule", Failing)
    monkeypatch.setattr(os, "environ", {"CUPY_CACHE_IN_MEMORY": "1"})
    program = InlineProgram("")
    program.kernel("add", Probe)
    with pytest.raises(DeviceError, match=cause) as caught:
        program.load(gpu, "add")
    assert ("needs NVRTC" in str(caught.value)) == (cause == "needs NVRTC")
