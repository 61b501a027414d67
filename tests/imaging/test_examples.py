import csv
import runpy
import sys

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import zarr_gpu
from tests.imaging.support import noise, stored
from tests.project.processes import CHECKOUT
from zarr_gpu.tuning import tuning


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


def test_from_a_tiff_to_measured_objects_on_a_plate(device, tmp_path, monkeypatch):
    values, boxes = noise((6, 40, 70), "uint16"), [np.s_[1:5, 5:12, 50:69], np.s_[:3, 20:35, 10:60]]
    for box in boxes:
        values[box] += 3000
    tifffile.imwrite(tmp_path / "B2.tif", values, compression="zlib", photometric="minisblack")
    run_example("segment_plate.py", monkeypatch, device, tmp_path / "plate", f"B/2={tmp_path / 'B2.tif'}")
    image = zarr.open_group(tmp_path / "plate/B/2/0", mode="r")
    np.testing.assert_array_equal(image["0"][...], values)
    labels = image["labels/objects/0"][...]
    assert labels.max() == 2
    assert list(zarr_gpu.ome.open(tmp_path / "plate")["B/2"]["0"].labels) == ["objects"]
    with (tmp_path / "plate-B2.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["id"]) for row in rows] == [1, 2]
    for row, box in zip(rows, ndimage.find_objects(labels), strict=True):
        inside = labels == int(row["id"])
        assert tuple(slice(int(row[f"{axis}_start"]), int(row[f"{axis}_stop"])) for axis in "zyx") == box
        assert (int(row["size"]), float(row["mean"])) == (inside.sum(), pytest.approx(values[inside].mean()))
        assert values[inside].mean() > 2000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["B2.tif", "plate", "plate-B2.csv"]


def test_objects_are_measured_across_blocks(device, monkeypatch):
    monkeypatch.setattr(tuning, "block_bytes", 2000)
    values = noise((5, 20, 20))
    labels, count = ndimage.label(values > 60)
    measure = runpy.run_path(str(CHECKOUT / "examples" / "segment_plate.py"))["measure"]
    ids, sizes, means, starts, stops = measure(stored(None, labels, 10, device=device), values)
    assert ids.tolist() == list(range(1, count + 1))
    np.testing.assert_array_equal(sizes, np.bincount(labels.ravel())[1:])
    np.testing.assert_allclose(means, ndimage.mean(values, labels, ids))
    assert [tuple(map(slice, *ends)) for ends in zip(starts, stops, strict=True)] == ndimage.find_objects(labels)
