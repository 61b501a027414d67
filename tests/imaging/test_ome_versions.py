"""Reading every version of OME-Zarr as its writers leave it."""

import contextlib
import copy
import os
import random

import numpy as np
import pytest

import zarr_gpu
from tests.imaging.support import noise
from tests.imaging.test_ome import places_in, transformation
from zarr_gpu import ome

YX = [{"name": name, "type": "space"} for name in "yx"]
PIXELS = noise((6, 8), "uint8")
SHEAR = {"type": "affine", "affine": [[1, 0.5, 0], [0, 1, 0]]}


def stored_image(attributes, zarr_format=3, **shapes):
    group = zarr_gpu.create_group(objects := {}, attributes=attributes, zarr_format=zarr_format)
    for path, shape in (shapes or {"s0": PIXELS.shape}).items():
        group.create_array(path, data=noise(shape, "uint8"), durable=False)
    return objects


def in_0_5(steps, version="0.5", **more):
    multiscale = {"axes": YX, "datasets": [{"path": "s0", "coordinateTransformations": steps}]} | more
    return {"ome": {"version": version, "multiscales": [multiscale]}}


def in_0_6(step, version="0.6", **more):
    """Drafts give an input and an output by name alone."""
    ends = (
        {"input": "s0", "output": "stage"}
        if "dev" in version
        else {"input": {"path": "s0"}, "output": {"name": "stage"}}
    )
    systems = [{"name": "atlas", "axes": [{"name": "a"}, {"name": "b"}]}, {"name": "stage", "axes": YX}]
    multiscale = {
        "coordinateSystems": systems,
        "datasets": [{"path": "s0", "coordinateTransformations": [step | ends]}],
    }
    return {"ome": {"version": version, "multiscales": [multiscale | more]}}


STEPS = [transformation("scale", 2, 3), transformation("translation", 4, 5)]
SEQUENCE = {"type": "sequence", "transformations": STEPS}
TO_ATLAS = {"coordinateTransformations": [SHEAR | {"input": {"name": "stage"}, "output": {"name": "atlas"}}]}


@pytest.mark.parametrize(
    ("attributes", "version"),
    [
        (in_0_5(STEPS, "0.5-dev-spatialdata"), "0.5"),
        (in_0_5(STEPS, "0.4-dev", version_of_mine=3)["ome"] | {"ome": "mine"}, "0.4"),
        (in_0_5([SEQUENCE]), "0.5"),
        (in_0_5([], coordinateTransformations=[{"type": "affine", "affine": [[2, 0, 4], [0, 3, 5]]}]), "0.5"),
        (in_0_6(SEQUENCE), "0.6"),
        (in_0_6(SEQUENCE, "0.6rc0", **TO_ATLAS), "0.6"),
        (in_0_6(SEQUENCE, "0.6.dev3"), "0.6"),
        (in_0_6(SEQUENCE, "0.6dev2"), "0.6"),
    ],
)
def test_every_spelling_gives_the_same_placement(attributes, version):
    image = ome.open(stored_image(attributes))
    assert (image.version, image.scale, image.translation) == (version, (2, 3), (4, 5))
    assert image.axes == (ome.Axis("y", "space"), ome.Axis("x", "space"))


@pytest.mark.parametrize("stated", [{"version": "0.1"}, {"version": 0.2}, {"version": "0.3", "axes": [*"tczyx"]}, {}])
def test_before_0_4_the_scales_follow_from_the_shapes(stated):
    shapes = {"a": (1, 2, 3, 25, 13), "b": (1, 2, 3, 12, 7), "c": (1, 2, 1, 3, 3)}
    multiscale = {"datasets": [{"path": f"./{path}"} for path in shapes]} | stated
    image = ome.open(stored_image({"multiscales": [multiscale]}, 2, **shapes), "r+")
    assert [axis.type for axis in image.axes] == ["time", "channel", "space", "space", "space"]
    assert [level.scale[2:] for level in image.levels] == [(1, 1, 1), (1, 2, 2), (2, 8, 4)]
    assert (image.version, image.level_for(2).number) == (str(stated.get("version", "0.1")), 1)


@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        (in_0_5([SHEAR]), zarr_gpu.UnsupportedError),
        (in_0_5(STEPS, coordinateTransformations=[{"type": "scale", "path": "s"}]), zarr_gpu.UnsupportedError),
        (
            in_0_5(STEPS, coordinateTransformations=[STEPS[0] | {"output": {"name": n}} for n in "ab"]),
            NotImplementedError,
        ),
        (in_0_6({"type": "displacements", "path": "field"}), zarr_gpu.UnsupportedError),
        (
            in_0_6({"type": "sequence", "transformations": [{"type": "mapAxis", "mapAxis": [1, 0]}]}),
            NotImplementedError,
        ),
        (in_0_5([transformation("scale", 1, 2, 3)]), zarr_gpu.MetadataError),
    ],
)
def test_a_transformation_that_cannot_be_applied_blocks_only_the_placement(attributes, error):
    image = ome.open(stored_image(attributes), device="cpu")
    for values in (
        image[0],
        image.levels[0].array,
        zarr_gpu.map_blocks(abs, image, None),
        zarr_gpu.copy(image, None)["s0"],
    ):
        np.testing.assert_array_equal(values[...], PIXELS)
    assert ome.write(None, image, scale=(1, 2), translation=(0, 0)).axes == image.axes
    for question in (lambda: image.scale), (lambda: image.levels[0].translation), (lambda: ome.write(None, image)):
        with pytest.raises(error, match=r"^memory:"):
            question()


def test_a_translation_that_cannot_be_applied_leaves_the_scale():
    image = ome.open(stored_image(in_0_5([STEPS[0], {"type": "translation", "path": "t"}])))
    assert image.level_for(9).scale == (2, 3)
    with pytest.raises(zarr_gpu.UnsupportedError):
        _ = image.translation


@pytest.mark.parametrize("version", ["0.7", "0.10", "1.0", "latest"])
def test_a_later_version_is_refused(version):
    with pytest.raises(zarr_gpu.UnsupportedError, match=r"0\.1 to 0\.6 are"):
        ome.open(stored_image(in_0_5(STEPS, version)))


def test_harmless_departures_are_read():
    omero = {"omero": {"channels": [{"label": 0}]}}  # beside "ome", not in it
    assert ome.open(stored_image(in_0_5(STEPS) | omero)).channels == (ome.Channel("0"),)
    plate = {"plate": {"rows": [{"name": "A"}], "columns": [{"name": 1}], "wells": [{"path": "A/1"}]}}
    (group := zarr_gpu.create_group(attributes=plate, zarr_format=2)).create_group("A/1")
    assert (ome.open(group).columns, len(ome.open(group)["A/1"])) == (("1",), 0)


def test_a_scene_leads_to_its_images():
    steps = [STEPS[1] | {"input": {"name": "physical", "path": path}, "output": {"name": "world"}} for path in "ba"]
    root = zarr_gpu.create_group(attributes={"ome": {"version": "0.6", "scene": {"coordinateTransformations": steps}}})
    ome.write(root, PIXELS, path="a", version="0.6")
    assert (list(ome.open(root)), ome.open(root)["a"].shape) == (["b", "a"], PIXELS.shape)


def fuzzed_images():
    rng = random.Random(0)
    junk = [None, True, -1, 0, 1e308, float("nan"), "", "stage", "s0", "sequence", "affine", [], [[]], [{}], [1, 2], {}]
    old = {"multiscales": [{"version": "0.3", "axes": [*"yx"], "datasets": [{"path": "s0"}, {"path": "s1"}]}]}
    originals = [old, in_0_5(STEPS, **TO_ATLAS), in_0_6(SEQUENCE, **TO_ATLAS), in_0_6(SHEAR, "0.6.dev3")]
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 100))):
        attributes = copy.deepcopy(rng.choice(originals))
        owner, key = rng.choice(list(places_in(attributes)))
        owner[key] = rng.choice(junk)
        yield stored_image(attributes, s0=(4, 4), s1=(2, 2))


def test_fuzzed_images_answer_or_raise_our_errors():
    for objects in fuzzed_images():
        with contextlib.suppress(zarr_gpu.MetadataError, zarr_gpu.UnsupportedError, zarr_gpu.NodeNotFoundError):
            assert all(len(level.scale) == len(level.translation) == 2 for level in ome.open(objects).levels)
