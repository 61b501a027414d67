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
    assert_runs_without((*GPU_PACKAGES, *NEIGHBOURS, "numcodecs", "fsspec", "ml_dtypes", "zarr_gpu.codecs.device"), "")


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
