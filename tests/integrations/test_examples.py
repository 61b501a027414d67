import runpy

import pytest
import zarr

from tests.project.processes import CHECKOUT


def output_of(name, capsys):
    runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_climate_mean(device, monkeypatch, capsys):
    pytest.importorskip("xarray")
    monkeypatch.setenv("ZARR_GPU_DEVICE", device)
    module = "numpy" if device == "cpu" else "cupy"
    assert output_of("climate_mean.py", capsys) == f"60 days as {module} arrays: 300 K at the equator\n"


def test_zarr_python_pipeline(device, monkeypatch, capsys):
    monkeypatch.setenv("ZARR_GPU_DEVICE", device)
    with zarr.config.set({"codec_pipeline.path": zarr.config.get("codec_pipeline.path")}):
        assert output_of("zarr_python_pipeline.py", capsys) == "read (40, 80, 64); equal to what was written: True\n"
