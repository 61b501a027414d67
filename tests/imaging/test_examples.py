import runpy
import sys

import numpy as np
from scipy import ndimage

import zarr_gpu
from tests.imaging.support import PLAIN, noise, stored
from tests.project.processes import CHECKOUT


def run_example(name, monkeypatch, device, *arguments):
    monkeypatch.setenv("ZARR_GPU_DEVICE", device)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")


def test_filtering_a_volume_and_saving_its_pyramid(device, tmp_path, monkeypatch):
    values = noise((4, 6, 300), "float32")
    zarr_gpu.ome.write(tmp_path / "raw", values, scale=(2, 1, 1), unit="micrometer")
    run_example("filter_and_pyramid.py", monkeypatch, device, tmp_path / "raw", tmp_path / "smooth")
    image = zarr_gpu.ome.open(tmp_path / "smooth")
    np.testing.assert_allclose(np.asarray(image[0]), ndimage.gaussian_filter(values, 2), rtol=1e-5)
    assert (image[1].shape, image.levels[1].scale, image.axes[0].unit) == ((4, 3, 150), (2, 2, 2), "micrometer")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["raw", "smooth"]


def test_blended_predictions_have_no_seams(device, tmp_path, monkeypatch):
    values = noise((40, 150), "uint8")
    source = stored(tmp_path / "image", values, 64, device=device)
    example = run_example("blend_predictions.py", monkeypatch, device, tmp_path / "image", tmp_path / "whole")
    expected = example["blend"](values, (slice(0, 40), slice(0, 150)), values.shape, np)
    np.testing.assert_allclose(expected.sum(axis=0), 1, rtol=1e-5)
    in_blocks = example["predict"](source, None, chunks=(1, 40, 23), memory_bytes=1, **PLAIN)
    for result in (in_blocks, zarr_gpu.open_array(tmp_path / "whole")):
        np.testing.assert_allclose(np.asarray(result), expected, atol=1e-5)
