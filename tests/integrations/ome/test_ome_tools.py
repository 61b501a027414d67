"""ome-zarr-models validates what we write, ome-zarr-py and iohub read it, and we read what they write."""

import importlib

import iohub
import numpy as np
import pytest
import zarr
from ome_zarr import writer
from ome_zarr.format import format_from_version
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import zarr_gpu
from tests.imaging.support import noise
from zarr_gpu import ome

VOLUME = noise((2, 6, 21, 18), "uint16")
LABELS = noise(VOLUME.shape[1:], "uint32") % 4


@pytest.fixture(params=["0.4", "0.5"])
def version(request):
    return request.param


def every_version(test):
    return pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])(test)


def model(version, module, name):
    return getattr(importlib.import_module(f"ome_zarr_models.v{version.replace('.', '')}.{module}"), name)


def write_ours(folder, version, device="cpu"):
    about = {"axes": "czyx", "scale": (1, 2, 1, 1), "unit": "micrometer", "channels": ["DAPI", "GFP"], "levels": 3}
    image = ome.write(folder, VOLUME, version=version, device=device, **about)
    ome.write_labels(image, "cells", LABELS, colors={1: (255, 0, 0, 255)})
    return image


@every_version
def test_the_models_accept_an_image_with_labels(tmp_path, version):
    write_ours(tmp_path, version)
    root = zarr.open_group(tmp_path, mode="r")
    assert model(version, "image", "Image").from_zarr(root).labels is not None
    assert model(version, "image_label", "ImageLabel").from_zarr(root["labels/cells"]) is not None


def test_the_models_accept_a_copy_from_0_4_into_zarr_v3(tmp_path):
    zarr_gpu.copy(write_ours(tmp_path / "old", "0.4").group, tmp_path / "new")
    root = zarr.open_group(tmp_path / "new", mode="r")
    assert model("0.5", "image", "Image").from_zarr(root).labels is not None
    np.testing.assert_array_equal(next(Reader(parse_url(tmp_path / "new"))()).data[0].compute(), VOLUME)


@every_version
@pytest.mark.parametrize("rank", [2, 3, 5])
def test_the_models_accept_the_defaults(tmp_path, version, rank):
    ome.write(tmp_path, np.ones((2, 1, 3, 300, 5)[-rank:], "float32"), version=version)
    assert model(version, "image", "Image").from_zarr(zarr.open_group(tmp_path, mode="r")).labels is None


def test_ome_zarr_py_reads_every_level_and_the_labels(tmp_path, version, device):
    image = write_ours(tmp_path, version, device)
    first, *others = Reader(parse_url(tmp_path))()
    (labels,) = [node for node in others if node.data]
    for node, ours in (first, image), (labels, image.labels["cells"]):
        assert len(node.data) == 3
        for theirs, level, steps in zip(
            node.data, ours.levels, node.metadata["coordinateTransformations"], strict=True
        ):
            np.testing.assert_array_equal(theirs.compute(), np.asarray(level.array))
            assert (tuple(steps[0]["scale"]), tuple(steps[1]["translation"])) == (level.scale, level.translation)
    np.testing.assert_array_equal(first.data[0].compute(), VOLUME)
    assert first.metadata["channel_names"] == ["DAPI", "GFP"]


def test_a_plate_of_ome_zarr_py_opens_and_takes_labels(tmp_path, version):
    root, fmt = (
        zarr.open_group(tmp_path, mode="w", zarr_format=2 if version == "0.4" else 3),
        format_from_version(version),
    )
    writer.write_plate_metadata(root, ["A", "B"], ["1"], ["B/1"], fmt=fmt, name="screen")
    well = root.create_group("B").create_group("1")
    writer.write_well_metadata(well, ["0"], fmt=fmt)
    field, about = well.create_group("0"), {"scale_factors": [2], "fmt": fmt, "scale": {"z": 2.0, "y": 0.5, "x": 0.5}}
    writer.write_image(VOLUME[..., :20, :], field, axes="czyx", **about)
    writer.write_labels(LABELS[:, :20], field, "theirs", axes="zyx", **about)
    plate = ome.open(tmp_path, "r+")
    assert (plate.version, plate.name, plate.rows, list(plate)) == (version, "screen", ("A", "B"), ["B/1"])
    image = plate["B/1"]["0"]
    assert [level.scale for level in image.levels] == [(1, 2, 0.5, 0.5), (1, 2, 1, 1)]
    np.testing.assert_array_equal(image[0][...], VOLUME[..., :20, :])
    np.testing.assert_array_equal(image.labels["theirs"][0][...], LABELS[:, :20])
    assert ome.write_labels(image, "ours", LABELS[:, :20])[1].shape == image[1].shape[1:]
    assert list(image.labels) == ["theirs", "ours"]


def test_labels_have_the_shapes_of_an_odd_image_of_ome_zarr_py(tmp_path, version):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=2 if version == "0.4" else 3)
    writer.write_image(VOLUME, root, axes="czyx", scale_factors=[2, 4], fmt=format_from_version(version))
    image = ome.open(tmp_path, "r+")
    labels = ome.write_labels(image, "ours", LABELS)
    assert [level.array.shape for level in labels.levels] == [level.array.shape[1:] for level in image.levels]


def write_plate(folder, version):
    plate = ome.create_plate(folder, ["A/1", "B/2", "B/3"], acquisitions=["first"], version=version)
    for path in "A/1/0", "A/1/1", "B/2/0":
        image = ome.write(plate, VOLUME[None], path=path, channels=["DAPI", "GFP"], scale=(1, 1, 2, 1, 1), levels=2)
    ome.write_labels(image, "cells", LABELS)
    return plate


@every_version
@pytest.mark.parametrize("source", [None, "0.4", "0.6"])
def test_the_models_accept_a_plate_that_is_written_or_converted(tmp_path, version, source):
    if source is None:
        write_plate(tmp_path, version)
    else:
        zarr_gpu.copy(write_plate(None, source), tmp_path, ome_version=version)
    root = zarr.open_group(tmp_path, mode="r")
    wells = model(version, "hcs", "HCS").from_zarr(root).well_groups
    assert [len(well.members) for well in wells] == [2, 1, 0]
    assert model(version, "image", "Image").from_zarr(root["B/2/0"]).labels is not None


def test_iohub_reads_a_plate(tmp_path, version):
    write_plate(tmp_path / "plate", version)
    with iohub.open_ome_zarr(tmp_path / "plate") as plate:
        assert ([name for name, _ in plate.positions()], plate.channel_names) == (
            ["A/1/0", "A/1/1", "B/2/0"],
            ["DAPI", "GFP"],
        )
        np.testing.assert_array_equal(plate["B/2/0"].data[:], VOLUME[None])
        assert plate["B/2/0"].scale == [1, 1, 2, 1, 1]


def test_a_plate_of_iohub_takes_a_pyramid_and_another_field(tmp_path, version):
    with iohub.open_ome_zarr(tmp_path / "plate", "hcs", "w", channel_names=["DAPI", "GFP"], version=version) as theirs:
        theirs.create_position("A", "1", "0").create_image("0", VOLUME[None])
    plate = ome.open(tmp_path / "plate", "r+")
    image = ome.build_pyramid(plate, path="A/1/0", levels=3)
    written = ome.write(plate, image, path="A/1/1", levels=3)
    with iohub.open_ome_zarr(tmp_path / "plate") as theirs:
        assert [len(each.metadata.multiscales[0].datasets) for _, each in theirs.positions()] == [3, 3]
        np.testing.assert_array_equal(theirs["A/1/0"]["2"][:], np.asarray(written[2]))


@every_version
def test_the_models_accept_a_pyramid_on_a_plain_array(tmp_path, version):
    zarr.create_array(tmp_path, name="0", data=VOLUME, zarr_format=2 if version == "0.4" else 3)
    ome.write_labels(ome.build_pyramid(tmp_path, axes="czyx", levels=1, version=version), "cells", LABELS)
    ome.build_pyramid(tmp_path, levels=3)
    assert model(version, "image", "Image").from_zarr(zarr.open_group(tmp_path, mode="r")).labels is not None


def test_a_pyramid_is_built_on_a_cluster(tmp_path):
    from distributed import Client

    first = zarr_gpu.create_array(tmp_path, "0", data=VOLUME, chunks=4, device="cpu")
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        image = ome.build_pyramid(first, axes="czyx", levels=4, chunks=(1, 2, 2, 2), memory_bytes=4000, client=client)
    expected = ome.write(None, VOLUME, axes="czyx", levels=4, device="cpu")
    for ours, whole in zip(image.levels, expected.levels, strict=True):
        np.testing.assert_array_equal(ours.array[...], whole.array[...])
