"""Installing this library changes nothing for zarr-python, xarray and pytest, whatever the system and their release."""

import os
import tomllib

import pytest

from tests.project.processes import CHECKOUT, run_python

GROUPS = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
WITHOUT_POSIX = """
import os, sys, warnings
import xarray, zarr
sys.modules["fcntl"] = None
del os.register_at_fork
warnings.simplefilter("error")
"""
OURS = 'zarr.config.set({"codec_pipeline.path": "zarr_gpu.ZarrGpuCodecPipeline"})\n'
ROUND_TRIP = """
array = zarr.create_array({}, shape=(4,), chunks=(1,), shards=(2,), dtype="u1")
array[1:] = 7
assert array[:].tolist() == [0, 7, 7, 7]
"""


@pytest.fixture
def run(tmp_path):
    """Runs Python with the entry points of pyproject.toml, in place of those of the installed copy."""
    pytest.importorskip("xarray")
    (folder := tmp_path / "zarr_gpu-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: zarr_gpu\nVersion: 0\n")
    lines = (line for group, names in GROUPS.items() for line in (f"[{group}]", *map(" = ".join, names.items())))
    (folder / "entry_points.txt").write_text("\n".join(lines))

    def run(code):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{CHECKOUT}"}
        result = run_python("-c", code, cwd=tmp_path, env=environment)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_the_hosts_do_not_import_the_library_and_run_where_it_cannot(run):
    checks = """
assert "zarr_gpu" in xarray.backends.list_engines()
assert "zarr_gpu_plugins.for_zarr" in sys.modules and "zarr_gpu" not in sys.modules
"""
    with_ours = f"""
{OURS}
with warnings.catch_warnings(record=True, action="always") as caught:
    exec({ROUND_TRIP!r})
assert "leaves the chunks to zarr-python" in str(caught[0].message)
"""
    run(WITHOUT_POSIX + ROUND_TRIP + checks + with_ours)


def test_another_projects_tests_import_neither_the_library_nor_numpy(run, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_nothing_else():\n    assert 1 + 1 == 2\n")
    run("""
import os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
assert pytest.main(["-p", "zarr_gpu.testing.plugin", "test_other.py"]) == 0
assert "zarr_gpu_plugins.for_pytest" in sys.modules and not {"zarr_gpu", "numpy"} & sys.modules.keys()
""")


def test_a_zarr_python_without_the_pipeline_that_ours_extends(run):
    renamed = """
import zarr, zarr.core.codec_pipeline as module
module.Renamed = vars(module).pop("BatchedCodecPipeline")
zarr.config.defaults[0]["codec_pipeline"]["path"] = "zarr.core.codec_pipeline.Renamed"
"""
    run(renamed + ROUND_TRIP + OURS + ROUND_TRIP)


def test_an_old_xarray_is_refused_only_by_those_who_use_the_engine(run):
    run("""
import warnings, pytest, xarray, xarray.backends.zarr
xarray.__version__ = "2023.1.0"
del xarray.backends.zarr.FillValueCoder
warnings.simplefilter("error")
engine = xarray.backends.list_engines()["zarr_gpu"]
import zarr_gpu
for call in (lambda: engine.open_dataset({}), lambda: zarr_gpu.to_zarr, lambda: zarr_gpu.to_device):
    with pytest.raises(zarr_gpu.UnsupportedError, match="needs xarray 2026.9"):
        call()
""")
