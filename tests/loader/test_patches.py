import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored
from tests.loader.test_several import mixed_sources

MARGIN = 20


def crop(values, origin, shape, pad=0):
    padded = np.pad(
        values, [(0, 0)] * (values.ndim - len(shape)) + [(MARGIN, MARGIN)] * len(shape), constant_values=pad
    )
    return padded[(..., *(slice(MARGIN + low, MARGIN + low + size) for low, size in zip(origin, shape, strict=True)))]


def positions(sampler):
    found = joined(zg.Loader(sampler, 1000, shuffle=False))
    return [(source, *position) for source, position in zip(found["source"], found["position"].tolist(), strict=True)]


def blank(*shapes):
    return [{"x": zg.create_array(shape=shape, dtype="uint8")} for shape in shapes]


@pytest.mark.parametrize(
    "placing", [{"count": 14}, {"stride": (4, 6)}, {"origins": [(2, -2, 4), (0, 8, 0), (2, 0, 0)]}]
)
def test_each_array_has_its_own_resolution_type_scale_and_padding(device, placing):
    images = [numbered(3, *shape, dtype="uint8") for shape in ((10, 7), (3, 12), (6, 8))]
    labels = [image[0, ::2, ::2].astype("int16") for image in images]
    scale = np.array([0.5, 2], "float32")[:, None, None]
    volumes = [
        {
            "image": zg.Cast(stored(image, (2, 4, 5), device).lazy[[2, 0]], "float16", scale=scale, offset=number),
            "label": zg.Cast(stored(label, (2, 3), device) if number else label, "float32"),
            "kind": 10 * number,
        }
        for number, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
    options = {"downsample": {"label": 2}, "pad": {"image": -1, "label": np.nan}, "positions": True}
    found = joined(zg.Loader(zg.Patches(volumes, (4, 6), **options, **placing), 7))
    assert (found["image"].dtype, found["label"].dtype) == ("float16", "float32")
    for image, label, kind, source, origin in zip(*found.values(), strict=True):
        assert not (origin % 2).any()
        assert kind == 10 * source
        assert np.array_equal(image, crop((images[source][[2, 0]] * scale + source).astype("f2"), origin, (4, 6), -1))
        assert np.array_equal(label, crop(labels[source].astype("f4"), origin // 2, (2, 3), np.nan), equal_nan=True)


def test_a_smaller_label_lies_where_its_shift_says(device):
    values = numbered(9, 8)
    array = stored(values, (4, 4), device)
    sampler = zg.Patches({"x": array, "y": array}, {"x": (6, 6), "y": (2, 2)}, shift={"y": 2}, count=9)
    found = joined(zg.Loader(sampler, 9))
    assert np.array_equal(found["y"], found["x"][:, 2:4, 2:4])


@pytest.mark.parametrize(("pad", "last"), [(None, 6), (0, 8)])
def test_a_grid_covers_the_edge_by_moving_back_or_by_padding(pad, last):
    sampler = zg.Patches(blank((10, 4), (4, 8)), (4, 4), stride=4, pad=pad, positions=True)
    assert positions(sampler) == [(0, 0, 0), (0, 4, 0), (0, last, 0), (1, 0, 0), (1, 0, 4)]


def test_random_patches_reach_every_origin_evenly_and_choose_volumes_by_size():
    found = positions(zg.Patches(blank((4,), (12,), (2,)), (3,), count=3600, pad=0, positions=True))
    shares = {(0, o): 2 for o in range(2)} | {(1, o): 1.2 for o in range(10)} | {(2, o): 1 for o in (-1, 0)}
    assert set(found) == set(shares)
    assert all(abs(found.count(place) / 200 / share - 1) < 0.25 for place, share in shares.items())


def test_weights_and_indices_choose_volumes_or_origins():
    volumes, options = blank((5,), (5,), (5,), (1,)), {"weights": [1, 0, 3, 9], "indices": [0, 1, 2], "count": 1000}
    origins = [(0, 1), (1, 1), (2, 1), (3, 1)]
    for given in (None, origins):
        sources = [place[0] for place in positions(zg.Patches(volumes, (2,), origins=given, positions=True, **options))]
        assert set(sources) == {0, 2}
        assert 700 < sources.count(2) < 800
    assert positions(zg.Patches(volumes, (2,), origins=origins, indices=[2, 0], positions=True)) == [(2, 1), (0, 1)]
    assert positions(zg.Patches(volumes[:2], (2,), stride=2, indices=[4], positions=True)) == [(1, 2)]


def test_random_patches_change_with_the_epoch_but_not_with_ranks_or_batch_size():
    sampler = zg.Patches({"x": stored(numbered(1000), (100,))}, (1,), count=12)
    loader = zg.Loader(sampler, 12, shuffle=False)
    first, second = joined(loader)["x"].tolist(), joined(loader)["x"].tolist()
    ranks = [zg.Loader(sampler, 5, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
    assert joined([*ranks[0], *ranks[1]])["x"].tolist() == first != second


def test_patches_come_from_thousands_of_volumes():
    arrays = [stored(numbered(4, 4 + number % 3, first=100 * number), (4, 4)) for number in range(3)]
    volumes = [{"x": arrays[number % 3]} for number in range(3000)]
    found = joined(zg.Loader(zg.Patches(volumes, (2, 2), count=20, positions=True), 10))
    assert (found["x"][:, 0, 0] // 100).tolist() == (found["source"] % 3).tolist()


X, HALF = stored(numbered(8, 8), (4, 4)), stored(numbered(4, 4), (4, 4))


@pytest.mark.parametrize(
    ("volumes", "shape", "options", "error", "message"),
    [
        ({"x": X}, (9, 2), {}, ValueError, "no patch fits"),
        ({"x": X}, (9, 2), {"stride": 1}, ValueError, "no patch fits"),
        ({"x": X}, (2, 2, 2), {}, ValueError, "too few axes"),
        ({"x": X}, (0, 2), {}, ValueError, "at least 1"),
        ({"x": X}, 2, {}, ValueError, "needs a shape"),
        ({"x": X, "y": HALF}, (2, 2), {"pad": 0}, ValueError, "differ in extent"),
        ({"x": X, "y": HALF}, (3, 2), {"downsample": {"y": 2}}, ValueError, "not a multiple"),
        ({"x": X, "y": HALF}, (2, 2), {"downsample": {"y": 2}, "stride": 1}, ValueError, "not a multiple"),
        ({"x": X, "y": HALF}, (2, 2), {"downsample": {"y": 2}, "origins": [(1, 0)]}, ValueError, "not a multiple"),
        ({"x": [X, X], "y": [X]}, (2, 2), {}, ValueError, "one array for each volume"),
        ([{"x": X}, {"x": HALF}], (2,), {}, ValueError, r"shape \(8, 2\)"),
        ({"x": X}, (2, 2), {"pad": np.nan}, ValueError, "not a value of int32"),
        ({"x": X}, (2, 2), {"pad": {"y": 0}}, ValueError, "pad names 'y'"),
        ({"x": X}, (2, 2), {"origins": [(7, 0)]}, IndexError, "reaches outside"),
        ({"x": X}, (2, 2), {"origins": [(1, 0, 0)]}, IndexError, "origins has 1"),
        ({"x": [X, X]}, (2, 2), {"origins": [(0, 0)]}, ValueError, "a volume's number"),
        ({"x": X}, (2, 2), {"weights": [np.nan]}, ValueError, "finite"),
        ({"x": X}, (2, 2), {"weights": [1, 2]}, ValueError, r"shape \(1,\)"),
        ({"x": X.lazy[:0]}, (2, 2), {"pad": "edge"}, ValueError, "needs values to repeat"),
        ({"x": X}, (2, 2), {"values": {"y": [1]}}, ValueError, "a row for each of origins"),
        ({"x": X}, (2, 2), {"origins": [(0, 0)], "values": {"y": [1, 2]}}, ValueError, "'y' has 2 rows"),
        ({"x": X}, (2, 2), {"origins": [(0, 0)], "values": {"x": [1]}}, ValueError, "has already"),
        ({"x": X.lazy[[[0, 1], [2, 3]]]}, (2, 2), {}, zg.UnsupportedError, "several dimensions"),
        ({"x": X}, (2, 2), {"stride": 2, "count": 4}, ValueError, "cannot be combined"),
    ],
)
def test_bad_patches_are_refused_at_once(volumes, shape, options, error, message):
    with pytest.raises(error, match=message):
        zg.Patches(volumes, shape, **options)


@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize("seed", range(3))
def test_reflect_and_edge_padding_are_numpys(device, mode, seed):
    rng = np.random.default_rng(seed)
    sources, expected = mixed_sources(rng, device)
    origins = rng.integers((0, -13, -13), (len(sources), 14, 14), (40, 3))
    origins[::4, 1:] = 0
    found = joined(zg.Loader(zg.Patches({"x": sources}, (5, 3), origins=origins, pad=mode), 30, shuffle=False))
    for (volume, row, column), patch in zip(origins, found["x"], strict=True):
        padded = np.pad(expected[volume], MARGIN, mode)
        np.testing.assert_array_equal(patch, padded[MARGIN + row :, MARGIN + column :][:5, :3])


def test_a_reflected_image_keeps_its_channels_scale_beside_a_label_with_a_value(device):
    values, scale = numbered(3, 5, 6, dtype="uint8"), np.array([2, 3], "float32")[:, None, None]
    array = stored(values, (2, 2, 4), device)
    volume = {"x": zg.Cast(array.lazy[[2, 0]], scale=scale), "y": array.lazy[1]}
    (batch,) = zg.Loader(zg.Patches(volume, (9, 10), origins=[(-2, -2)], pad={"x": "reflect", "y": 255}))
    assert batch["x"][0].tolist() == np.pad(values[[2, 0]] * scale, [(0, 0), (2, 2), (2, 2)], "reflect").tolist()
    assert batch["y"][0].tolist() == np.pad(values[1], 2, constant_values=255).tolist()
    boxes = array.read_boxes([(-2, -2)], (9, 10), pad="edge")
    assert boxes[0].tolist() == np.pad(values, [(0, 0), (2, 2), (2, 2)], "edge").tolist()


@pytest.mark.parametrize("options", [{}, {"indices": [3, 1]}, {"weights": [1, 0, 2, 1], "count": 9}])
def test_each_patch_has_its_origins_values_and_number(device, options):
    origins, classes = np.array([[7], [2], [30], [11]]), np.array([[1, 0], [0, 1], [1, 1], [0, 0]])
    values = {"class": zg.Cast(classes, "float32"), "id": list("abcd")}
    sampler = zg.Patches({"x": stored(numbered(40), (8,), device)}, (2,), origins=origins, values=values, **options)
    found = joined(zg.Loader(sampler, 3))
    assert np.array_equal(found["x"][:, :1], origins[found["origin"]])
    assert np.array_equal(found["class"], classes[found["origin"]])
    assert found["id"].tolist() == ["abcd"[number] for number in found["origin"]]


def test_an_unknown_pad_mode_is_not_taken_for_true():
    with pytest.raises(ValueError, match='the modes are "reflect" and "edge"'):
        zg.Patches({"mask": np.zeros((4, 4), bool)}, (2, 2), pad="wrap")
