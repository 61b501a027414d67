import contextlib
import copy
import os
import random

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, files, noise, stop_at, stored
from tests.imaging.test_downsample import halved
from zarr_gpu import ome
from zarr_gpu.engine.blocks.sources import StoredSource

VOLUME = noise((2, 5, 21, 18), "uint16")
ABOUT = {"axes": "czyx", "scale": (1, 2, 0.5, 0.5), "translation": (0, 10, 0, -1), "unit": "micrometer", "levels": 4}
FACTORS = [(1, 1, 2, 2), (1, 1, 2, 2), (1, 2, 2, 2)]


def assert_pyramid(group, values, factors, labels=False):
    for level, factor in enumerate([*factors, None]):
        np.testing.assert_array_equal(np.asarray(group[str(level)]), values, strict=True)
        values = factor and halved(values, factor, labels)


@pytest.mark.parametrize(
    "layout",
    [
        {"version": "0.4"},
        {"chunks": (1, 3, 5, 7), "memory_bytes": 1},
        {"chunks": (1, 2, 4, 2), "shards": (2, 4, 8, 6), "memory_bytes": 9000},
    ],
)
def test_a_pyramid_is_written_in_one_pass_and_each_object_once(device, tmp_path, monkeypatch, layout):
    source, reads, read = stored(None, VOLUME, 8, device=device), np.zeros(VOLUME.shape), StoredSource.read
    monkeypatch.setattr(StoredSource, "read", lambda self, box, out: np.add.at(reads, box, 1) or read(self, box, out))
    writes = count_writes(monkeypatch)
    ome.write(tmp_path, source, **ABOUT | PLAIN | layout)
    assert_pyramid(zarr.open_group(tmp_path), VOLUME, FACTORS)
    assert set(reads.flat) == set(writes.values()) == {1}


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_and_layout_gives_the_same_levels(seed):
    rng = np.random.default_rng(seed)
    values = noise(rng.integers(1, 20, 2 + seed % 2), "float32")
    chunks, memory_bytes = rng.integers(1, 7, values.ndim), int(rng.integers(1, 9000))
    image = ome.write(None, values, levels=5, chunks=chunks, memory_bytes=memory_bytes, **PLAIN)
    assert_pyramid(image.group, values, [(2,) * values.ndim] * 4)


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_each_level_puts_its_items_where_their_values_came_from(version):
    z, y, x = np.indices((8, 32, 32)) * np.reshape([2, 0.5, 0.5], (3, 1, 1, 1)) + np.reshape([10, 0, -1], (3, 1, 1, 1))
    ome.write(objects := {}, np.stack([z, y, x]), version=version, **ABOUT)
    image = ome.open(objects)
    assert (image.version, [level.scale[1:] for level in image.levels[2:]]) == (version, [(2, 2, 2), (4, 4, 4)])
    for level in image.levels:
        places = np.moveaxis(np.indices(level.array.shape[1:]), 0, -1) * level.scale[1:] + level.translation[1:]
        np.testing.assert_array_equal(np.moveaxis(level.array[...], 0, -1), places)


def test_defaults_suit_a_viewer():
    image = ome.write(None, np.ones((2, 3, 4, 600, 200), "uint8"))
    assert [level.array.shape[2:] for level in image.levels] == [(4, 600, 200), (2, 300, 100), (1, 150, 50)]
    assert [axis.type for axis in image.axes] == ["time", "channel", "space", "space", "space"]
    assert (image[0].chunks[:2], image[2].dimension_names) == ((1, 1), tuple("tczyx"))
    assert ome.write(None, VOLUME[0], halved_axes="yx", levels=2)[1].shape == (5, 11, 9)


def test_like_gives_what_is_left_out():
    channels = ["DAPI", ome.Channel("GFP", "00FF00", (5, 90))]
    first = ome.write(None, VOLUME, channels=channels, name="cells", **ABOUT)
    assert first.channels[1] == ome.Channel("GFP", "00FF00", (5, 90), (0, 65535))
    for second in (ome.write(None, first, version="0.4"), ome.write(None, VOLUME * 0.5, like=first)):
        for name in ("axes", "scale", "translation", "channels", "name", "shape"):
            assert getattr(second, name) == getattr(first, name)
    one = ome.write(None, VOLUME[0], like=first)
    assert (one.axes, one.scale, one.channels) == (first.axes[1:], (2, 0.5, 0.5), ())


@pytest.mark.parametrize(
    ("resolution", "level"), [(0.1, 0), (0.99, 0), (0.9999, 1), (1.5, 1), (2, 2), (50, 3), ({"z": 2}, 2), ({"x": 1}, 1)]
)
def test_a_level_is_chosen_by_resolution(resolution, level):
    image = ome.write(None, VOLUME, **ABOUT)
    assert image.level_for(resolution) is image.levels[level]
    for wrong in (0, float("nan"), {"w": 1}):
        with pytest.raises(ValueError, match="resolution must be"):
            image.level_for(wrong)


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_labels_keep_their_ids_and_follow_their_image(device, version):
    image, ids = (
        ome.write(objects := {}, VOLUME, version=version, **ABOUT),
        noise(VOLUME.shape[1:], "uint32") % 3 * 1000,
    )
    ome.write_labels(image, "cells", stored(None, ids, 8, device=device), colors={1000: (255, 0, 0, 128)}, **PLAIN)
    for _ in range(2):
        ome.write_labels(image, "more/nuclei", ids[None], overwrite=True)
    labels = ome.open(objects).labels
    assert list(labels) == ["cells", "more/nuclei"]
    assert_pyramid(labels["cells"].group, ids, [factor[1:] for factor in FACTORS], labels=True)
    assert [level.translation for level in labels["more/nuclei"].levels] == [each.translation for each in image.levels]
    again = ome.write(None, labels["cells"], levels=3)
    assert set(np.asarray(again[2]).flat) <= {0, 1000, 2000}
    assert again.label_metadata["colors"] == [{"label-value": 1000, "rgba": [255, 0, 0, 128]}]


@pytest.mark.parametrize("seed", range(12))
def test_labels_leave_out_the_odd_edges_that_their_image_does(seed):
    rng = np.random.default_rng(seed)
    ids = noise(rng.integers(16, 40, 2), "uint8") % 3
    image = ome.write(objects := {}, ids, levels=4)
    for level in range(1, 4):
        image[level].resize([length >> level for length in ids.shape])
    labels = ome.write_labels(ome.open(objects, "r+"), "a", ids, chunks=rng.integers(1, 5, 2), memory_bytes=1)
    for level in labels.levels:
        np.testing.assert_array_equal(level.array[...], ids, strict=True)
        ids = halved(ids[: ids.shape[0] // 2 * 2, : ids.shape[1] // 2 * 2], (2, 2), labels=True)


@pytest.mark.parametrize(
    ("image_shape", "shape", "axes"),
    [
        ((1, 2, 4, 6, 8), (4, 6, 8), "zyx"),
        ((1, 1, 4, 6, 8), (1, 4, 6, 8), "tzyx"),
        ((1, 2, 4, 6, 8), (2, 4, 6, 8), "czyx"),
        ((1, 2, 1, 6, 8), (6, 8), "yx"),
        ((3, 3, 1, 6, 8), (3, 6, 8), "tyx"),
    ],
)
def test_labels_may_leave_out_axes_of_length_1(image_shape, shape, axes):
    scales, ids = dict(zip("tczyx", (5, 1, 2, 2, 2), strict=True)), noise(shape, "uint8") % 3
    image = ome.write(None, np.ones(image_shape, "uint8"), scale=scales, levels=2)
    labels = ome.write_labels(image, "cells", ids)
    assert (labels[0].dimension_names, labels.scale) == (tuple(axes), tuple(map(scales.get, axes)))
    assert_pyramid(labels.group, ids, [tuple(1 + (axis in "zyx") for axis in axes)], labels=True)
    assert ome.write(None, np.ones(shape), like=image).axes == labels.axes


def test_labels_say_by_their_names_which_axis_they_lack_and_cannot_lack_a_longer_one():
    image = ome.write(None, np.ones((1, 1, 4, 6, 8), "uint8"))
    named = stored(None, np.ones((1, 4, 6, 8), "uint8"), dimension_names=[*"czyx"])
    assert ome.write_labels(image, "a", named)[0].dimension_names == tuple("czyx")
    for image_shape, shape in ((2, 1, 4, 6, 8), (4, 6, 8)), ((1, 1, 4, 6, 8), (6, 8)):
        with pytest.raises(ValueError, match="may leave out only"):
            ome.write_labels(ome.write(None, np.ones(image_shape, "uint8")), "a", np.ones(shape, "uint8"))


def test_a_mask_is_stored_as_integers(device):
    image, mask = ome.write(None, VOLUME, **ABOUT), VOLUME > 50
    labels = ome.write_labels(image, "bright", stored(None, mask, 8, device=device), **PLAIN)
    assert_pyramid(labels.group, mask.astype("uint8"), FACTORS, labels=True)


def test_a_unit_is_stored_by_its_name():
    assert [ome.write(None, VOLUME[0], unit=unit).axes[0].unit for unit in ("um", "foot")] == ["micrometer", "foot"]


def test_wrong_labels_change_nothing():
    image = ome.write(objects := {}, VOLUME, **ABOUT)
    before = dict(objects)
    for arguments, keywords, error in [
        ((image, "a", VOLUME * 0.5), {}, TypeError),
        ((image, "a", VOLUME[:, :1]), {}, ValueError),
        ((image, "../0", VOLUME), {"overwrite": True}, ValueError),
        ((image, "a", VOLUME), {"colors": {1: (0, 0, 256, 0)}}, ValueError),
        ((ome.open(objects), "a", VOLUME), {}, zarr_gpu.ReadOnlyError),
    ]:
        with pytest.raises(error):
            ome.write_labels(*arguments, **keywords)
    assert objects == before


@pytest.mark.parametrize(
    ("values", "keywords", "message"),
    [
        (VOLUME, {}, "say which"),
        (VOLUME, {"axes": "zcyx"}, "axes must have"),
        (VOLUME, {"axes": "yx"}, "cannot have the axes"),
        (VOLUME[0], {"axes": "yyx"}, "distinct"),
        (VOLUME[0, 0, 0], {}, "two to five"),
        (VOLUME[0, :0], {}, "none of them empty"),
        (VOLUME[0] > 3, {}, "integers or floats"),
        (VOLUME[0], {"scale": (1, 1)}, "3 finite numbers"),
        (VOLUME[0], {"scale": (1, 0, 1)}, "positive"),
        (VOLUME[0], {"translation": (1, np.nan, 1)}, "finite"),
        (VOLUME[0], {"levels": 0}, "levels must be"),
        (VOLUME[0], {"halved_axes": "c"}, "halved_axes"),
        (VOLUME[0], {"version": "0.3"}, "version must be"),
        (VOLUME[0], {"version": "0.4", "shards": 8}, "no shards"),
        (VOLUME[0], {"channels": ["a", "b"]}, "an entry for each"),
        (VOLUME[0], {"channels": [ome.Channel(color="red")]}, "hexadecimal"),
        (VOLUME[0], {"dtype": "uint8"}, "unexpected keyword"),
    ],
)
def test_a_wrong_image_changes_nothing(values, keywords, message):
    stored(objects := {}, VOLUME[0, 0])
    before = dict(objects)
    with pytest.raises((ValueError, TypeError), match=message):
        ome.write(objects, values, overwrite=True, **keywords)
    assert objects == before


def test_an_image_is_not_written_over_its_source(tmp_path):
    image = ome.write(tmp_path, VOLUME[0])
    before = files(tmp_path)
    for source in (image, image[0].lazy[1:]):
        with pytest.raises(ValueError, match="its own source"):
            ome.write(tmp_path, source, overwrite=True)
    assert files(tmp_path) == before
    ome.write(tmp_path, zarr_gpu.to_dask(image[0]) + 1, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "0")[...], VOLUME[0] + 1)


def test_an_interrupted_write_is_no_image():
    with pytest.raises(Interruption):
        ome.write(objects := {}, VOLUME[0], chunks=4, memory_bytes=1, progress=stop_at(0.5))
    assert objects == {}


def transformation(kind, *vector):
    return {"type": kind, kind: list(vector)}


MULTISCALE = {
    "version": "0.4",
    "axes": [{"name": "y", "type": "space"}, {"name": "x", "type": "space", "unit": "meter"}],
    "datasets": [
        {
            "path": "s0",
            "coordinateTransformations": [transformation("scale", 2, 3), transformation("translation", 1, 0)],
        }
    ],
    "coordinateTransformations": [transformation("scale", 10, 1), transformation("translation", 0, 5)],
}
IMAGE = {"multiscales": [MULTISCALE], "omero": {"channels": [{"color": "#FF0000", "window": {"start": 0, "end": 9}}]}}
PLATE = {"plate": {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}], "wells": [{"path": "A/2"}]}}
DOCUMENTS = {
    "": PLATE | {"bioformats2raw.layout": 3},
    "A/2": {"well": {"images": [{"path": "0"}]}},
    "A/2/0": IMAGE,
    "A/2/0/labels": {"labels": ["x"]},
    "A/2/0/labels/x": IMAGE | {"image-label": {}},
}


def hierarchy(documents):
    objects = {}
    for path, attributes in documents.items():
        group = zarr_gpu.create_group(objects, path=path, attributes=attributes, zarr_format=2)
        if "multiscales" in attributes:
            group.create_array("s0", shape=(2, 2), dtype="uint8")
    return objects


def explore(node):
    if isinstance(node, ome.Image):
        return [
            repr(node),
            [(level.scale, level.translation) for level in node.levels],
            *map(explore, node.labels.values()),
        ]
    return [repr(node), *map(explore, node.values())]


def test_a_plate_leads_to_its_wells_and_their_images():
    plate = ome.open(hierarchy(DOCUMENTS))
    assert (plate.rows, plate.columns, list(plate), "A/1" in plate) == (("A",), ("1", "2"), ["A/2"], False)
    image = plate["A/2"]["0"]
    assert (image.scale, image.translation, image.axes[1]) == ((20, 3), (10, 5), ome.Axis("x", "space", "meter"))
    assert (image.channels, image.labels["x"].label_metadata) == ((ome.Channel(None, "FF0000", (0, 9)),), {})
    assert list(ome.open(plate.group["A/2"])) == ["0"]


def test_a_copy_into_zarr_v3_becomes_version_0_5():
    other = {"labels": ["cat", "dog"]}
    root = zarr_gpu.copy(hierarchy(DOCUMENTS | {"labels_of_ours": other, "A/2/0": IMAGE | {"by": "me"}}), None)
    image = ome.open(root)["A/2"]["0"]
    assert (image.version, image.labels["x"].version, image.translation) == ("0.5", "0.5", (10, 5))
    assert (image[0].dimension_names, set(image.group.attrs)) == (("y", "x"), {"ome", "by"})
    assert (set(root["A/2/0/labels"].attrs), dict(root["labels_of_ours"].attrs)) == ({"ome"}, other)
    older = {"multiscales": [MULTISCALE | {"version": "0.3"}]}
    assert dict(zarr_gpu.copy(hierarchy({"": older}), None).attrs) == older


@pytest.mark.parametrize(("listing", "paths"), [({}, ["0", "1"]), ({"OME": {"series": ["1"]}}, ["1"])])
def test_a_collection_lists_its_images(listing, paths):
    series = ome.open(hierarchy({"": {"bioformats2raw.layout": 3}, "0": IMAGE, "1": IMAGE} | listing))
    assert (list(series), series["1"].shape) == (paths, (2, 2))


@pytest.mark.parametrize("path", ["../other", "/etc", "a/../../b", "..\\x", "", ".", 3])
def test_stored_paths_cannot_leave_their_group(path):
    for place, attributes in {
        "": {"plate": PLATE["plate"] | {"wells": [{"path": path}]}},
        "A/2": {"well": {"images": [{"path": path}]}},
        "A/2/0": {"multiscales": [MULTISCALE | {"datasets": [{"path": path, "coordinateTransformations": []}]}]},
        "A/2/0/labels": {"labels": [path]},
    }.items():
        with pytest.raises(zarr_gpu.MetadataError, match=f"memory:\\w+/?{place}: .* must be a path below this group"):
            explore(ome.open(hierarchy(DOCUMENTS | {place: attributes})))


def test_an_attribute_named_version_is_not_that_of_ome():
    assert ome.open(hierarchy({"": IMAGE | {"version": 7}})).version == "0.4"


def test_a_level_opens_without_the_others():
    del ome.write(objects := {}, VOLUME, **ABOUT).group["3"]
    assert ome.open(objects).shape == VOLUME.shape


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def test_fuzzed_attributes_open_or_raise_our_errors():
    rng = random.Random(0)
    junk = [
        None,
        True,
        -1,
        1e308,
        10**400,
        float("nan"),
        "",
        "labels",
        "s0",
        "0",
        [],
        [[]],
        [{}],
        [1, 2],
        {},
        {"ome": 1},
    ]
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 100))):
        documents = copy.deepcopy(DOCUMENTS)
        owner, key = rng.choice([place for attributes in documents.values() for place in places_in(attributes)])
        owner[key] = rng.choice(junk)
        objects = hierarchy(documents)
        with contextlib.suppress(zarr_gpu.MetadataError, zarr_gpu.UnsupportedError, zarr_gpu.NodeNotFoundError):
            assert explore(ome.open(objects))
        assert len(zarr_gpu.copy(objects, None)) == 1
