"""`copy` between the versions of OME-Zarr."""

import numpy as np
import pytest

import zarr_gpu
from tests.imaging.support import PLAIN, noise
from tests.imaging.test_ome import DOCUMENTS, hierarchy
from tests.imaging.test_ome_versions import (
    PIXELS,
    SEQUENCE,
    SHEAR,
    STEPS,
    TO_ATLAS,
    fuzzed_images,
    in_0_5,
    in_0_6,
    stored_image,
)
from zarr_gpu import copy, ome
from zarr_gpu.cli.main import main

VERSIONS = ["0.4", "0.5", "0.6"]


def screen(version):
    plate = ome.create_plate(None, ["A/1", "B/2"], version=version)
    about = {"axes": "cyx", "scale": (1, 2, 3), "channels": ["DAPI"], "levels": 2, "device": "cpu"}
    ome.write_labels(ome.write(plate, PIXELS[None], path="A/1/0", **about | PLAIN), "cells", PIXELS, **PLAIN)
    return plate.group


def described(root):
    members = zarr_gpu.open_group(root.store, device="cpu").members(None)
    arrays = [(path, node.dimension_names, node[...].tolist()) for path, node in members if hasattr(node, "shape")]
    groups = {path: node.attrs.asdict() for path, node in members if not hasattr(node, "shape")}
    return root.zarr_format, root.attrs.asdict(), groups, arrays


@pytest.mark.parametrize("new", VERSIONS)
@pytest.mark.parametrize("old", VERSIONS)
def test_a_converted_plate_is_what_would_be_written(old, new):
    assert described(copy(screen(old), None, ome_version=new)) == described(screen(new))


def test_without_a_version_only_a_change_of_format_converts():
    assert described(copy(screen("0.6"), None)) == described(screen("0.6"))
    assert described(copy(screen("0.6"), None, zarr_format=2)) == described(screen("0.4"))


def test_the_command_converts(tmp_path):
    ome.write(tmp_path / "old", PIXELS)
    assert main(["copy", str(tmp_path / "old"), str(tmp_path / "new"), "--ome-version", "0.4"]) == 0
    assert ome.open(tmp_path / "new").version == "0.4"


def test_transformations_for_all_levels_join_each_levels_own_in_0_6():
    image = ome.open(copy(hierarchy(DOCUMENTS), None, ome_version="0.6"))["A/2"]["0"]
    assert (image.version, image.scale, image.translation) == ("0.6", (20, 3), (10, 5))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_what_only_0_6_can_say_survives_an_earlier_version(version):
    attributes = in_0_6(SEQUENCE, **TO_ATLAS)
    earlier = copy(stored_image(attributes), None, ome_version=version)
    assert (ome.open(earlier).scale, ome.open(earlier).translation) == ((2, 3), (4, 5))
    attributes["ome"]["multiscales"][0]["coordinateSystems"].reverse()
    assert copy(earlier, None, ome_version="0.6").attrs == attributes


def test_a_transformation_that_cannot_be_applied_is_carried_over():
    (multiscale,) = copy(stored_image(in_0_5(STEPS, coordinateTransformations=[SHEAR])), None, ome_version="0.6").attrs[
        "ome"
    ]["multiscales"]
    ends = {"input": {"name": "physical"}, "output": {"name": multiscale["coordinateSystems"][1]["name"]}}
    assert multiscale["coordinateTransformations"] == [SHEAR | ends]
    (multiscale,) = copy(stored_image(in_0_6(SHEAR)), None, zarr_format=2).attrs["multiscales"]
    assert multiscale["datasets"] == [{"path": "s0", "coordinateTransformations": [SHEAR]}]


def test_a_draft_of_0_6_becomes_the_release():
    draft = in_0_6(SEQUENCE, "0.6.dev3", coordinateTransformations=[SHEAR | {"input": "stage", "output": "atlas"}])
    assert copy(stored_image(draft), None, ome_version="0.6").attrs == in_0_6(SEQUENCE, **TO_ATLAS)


@pytest.mark.parametrize(
    ("keywords", "version"), [({}, "0.5"), ({"ome_version": "0.4"}, "0.4"), ({"ome_version": "0.6"}, "0.6")]
)
def test_a_plate_of_0_1_gets_axes_scales_and_indexes(keywords, version):
    plate = {
        "version": "0.1",
        "rows": [{"name": "A"}],
        "columns": [{"name": n} for n in "12"],
        "wells": [{"path": "A/2"}],
    }
    root = zarr_gpu.create_group(attributes={"plate": plate}, zarr_format=2)
    root.create_group("A/2", attributes={"well": {"images": [{"path": "0"}]}})
    field = root.create_group(
        "A/2/0", attributes={"multiscales": [{"version": "0.1", "datasets": [{"path": p} for p in "ab"]}]}
    )
    field["a"], field["b"] = noise((1, 1, 1, 6, 8)), noise((1, 1, 1, 3, 4))
    copied = copy(root, None, **keywords)
    image = ome.open(copied)["A/2"]["0"]
    assert (image.version, image.levels[1].scale) == (version, (1, 1, 1, 2, 2))
    assert copied.attrs.get("ome", copied.attrs)["plate"]["wells"] == [{"path": "A/2", "rowIndex": 0, "columnIndex": 1}]
    assert image[0].dimension_names == (None if version == "0.4" else tuple("tczyx"))
    np.testing.assert_array_equal(np.asarray(image[1]), noise((1, 1, 1, 3, 4)))


def test_other_conventions_and_later_versions_keep_their_attributes():
    maps = {"multiscales": [{"version": "0.1", "datasets": [{"path": "s0"}]}], "well": "Brent"}
    assert copy(stored_image(maps, 2), None).attrs == maps
    later = stored_image(in_0_5(STEPS, "0.7"))
    assert copy(later, None, zarr_format=2).attrs == in_0_5(STEPS, "0.7")
    for source, keywords, message in [
        (later, {}, "not supported"),
        (stored_image({}), {}, "holds no OME-Zarr"),
        (PIXELS, {}, "the source is an array"),
        (screen("0.5"), {"zarr_format": 2}, "zarr_format cannot be 2"),
        (screen("0.5"), {"ome_version": "0.3"}, "version must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            copy(source, objects := {}, **{"ome_version": "0.6"} | keywords)
        assert objects == {}


def test_fuzzed_images_are_copied_and_converted_or_raise_our_errors():
    for number, objects in enumerate(fuzzed_images()):
        if number % 3 == 0:
            assert len(copy(objects, None, zarr_format=2)) == 2
            continue
        try:
            outcome = len(copy(objects, None, ome_version=VERSIONS[number % 3]))
        except ValueError as error:
            outcome = isinstance(error, zarr_gpu.ZarrError) or "holds no OME-Zarr" in str(error)
        assert outcome in (2, True)
