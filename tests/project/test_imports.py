import pytest
import zarr

from tests.project.processes import run_python

# Refusing the import also catches an attempt whose failure would be swallowed, and works where they are not installed.
REFUSE = """
import sys

class Refuser:
    def find_spec(self, name, path=None, target=None):
        if name in sys.argv[2:]:
            sys.exit(f"{name} was imported")

sys.meta_path.insert(0, Refuser())
import zarr_gpu
"""
GPU_PACKAGES = ("cupy", "nvidia", "cuda", "kvikio")
NEIGHBOURS = ("zarr", "tensorstore", "torch", "jax", "xarray", "dask", "obstore")


def assert_runs_without(packages, code, store=""):
    result = run_python("-c", REFUSE + code, store, *packages)
    assert result.returncode == 0, result.stderr


def make_group(folder):
    zarr.create_group(folder).create_array("a", shape=(8, 8), chunks=(2, 2), shards=(4, 4), dtype="uint8")[:] = 7


def test_importing_loads_no_large_package():
    assert_runs_without((*GPU_PACKAGES, *NEIGHBOURS, "numcodecs", "fsspec", "ml_dtypes", "zarr_gpu.codecs.zstd"), "")


def test_the_names_of_small_types_need_no_import(tmp_path):
    make_group(tmp_path)
    code = 'assert zarr_gpu.open_array(sys.argv[1], "a", device="cpu").read(dtype="bfloat16")[0, 0] == 7'
    assert_runs_without((), code, tmp_path)


def test_opening_imports_neither_cupy_nor_zarr(tmp_path):
    make_group(tmp_path)
    code = """
for device in ("auto", "cuda"):
    assert zarr_gpu.open_array(sys.argv[1], path="a", device=device).shape == (8, 8)
    assert zarr_gpu.open_group(sys.argv[1], device=device)["a"].chunks == (2, 2)
"""
    assert_runs_without((*GPU_PACKAGES, *NEIGHBOURS), code, tmp_path)


def test_reading_and_writing_on_the_cpu_import_neither_cupy_nor_zarr(tmp_path):
    make_group(tmp_path)
    code = """
array = zarr_gpu.open_array(sys.argv[1], path="a", mode="r+", device="cpu")
array[0, 0] = 8
assert array[0, :2].tolist() == [8, 7]
"""
    assert_runs_without((*GPU_PACKAGES, *NEIGHBOURS), code, tmp_path)


def test_the_cpu_loads_no_device_form_of_the_large_codecs():
    code = """
for name in ("zstd", "blosc"):
    assert zarr_gpu.create_array(data=[1, 2, 3], compressors=name, device="cpu")[:].tolist() == [1, 2, 3]
"""
    forms = "zstd.device", "blosc.decoder", "blosc.encoder"
    assert_runs_without([f"zarr_gpu.codecs.{form}" for form in forms], code)


# Python refuses a thread that holds a module and waits for its package, while another thread runs the package's
# `__init__`. The first thread stops as it finds the package, until the second has got as far as it can.
TWO_THREADS = """
import importlib._bootstrap as machinery, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import zarr_gpu as zg

def create(codec):
    zg.create_array(shape=1, dtype="u1", compressors={"id": codec}, zarr_format=2)[0] = 1

package, first, second = sys.argv[1:]
arrived, find = threading.Event(), machinery._find_spec

def find_slowly(name, *arguments):
    if name == package:
        arrived.set()
        time.sleep(0.3)
    return find(name, *arguments)

machinery._find_spec = find_slowly
with ThreadPoolExecutor(1) as pool:
    other = pool.submit(exec, first, globals())
    assert arrived.wait(20)
    exec(second)
    other.result()
"""


@pytest.mark.parametrize(
    "case",
    [
        ("zarr_gpu.imaging.ome", "zg.ome.open", "zg.map_blocks"),
        ("numcodecs", "create('lz4')", "create('blosc')"),
        ("numcodecs", "zg.array(['text'], dtype=str)", "create('lz4')"),
        ("zarr", "zg.codecs.ZstdCodec", "zg.storage.MemoryStore"),
    ],
    ids=lambda case: case[2],
)
def test_two_threads_may_be_the_first_to_need_a_package(case):
    result = run_python("-c", TWO_THREADS, *case)
    assert result.returncode == 0, result.stderr
