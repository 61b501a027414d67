import argparse
import os
import random
import tracemalloc
from pathlib import Path

import imagecodecs
import ml_dtypes
import numpy as np
import pytest

import zarr_gpu as zg
from tests.cli.helpers import sample, write
from zarr_gpu import View
from zarr_gpu.cli.arguments import selection
from zarr_gpu.cli.commands import preview


@pytest.fixture
def picture(cli):
    def make(values, *words, **layout):
        write("a", values, overwrite=True, **layout)
        result = cli("preview", "a", "p.png", "--overwrite", *words)
        assert (result.status, result.err) == (0, "")
        return imagecodecs.png_decode(Path("p.png").read_bytes())

    return make


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (None, np.s_[2, 3]),
        ("1", np.s_[1, 3]),
        ("[-1, :, 2, ::-2]", np.s_[-1, :, 2, ::-2]),
        ("...,4,0", np.s_[..., 4, 0]),
        ("0,0,2:3", np.s_[0, 0, 2:3]),
        (":,:,1:2,0", np.s_[:, :, 1, 0]),
    ],
)
def test_the_plane_is_the_one_that_numpy_selects(picture, text, key, monkeypatch):
    monkeypatch.setattr(preview, "_BAND_CHUNKS", 2)
    values, words = sample((5, 6, 7, 8)), [f"--slice={text}"] if text else []
    np.testing.assert_array_equal(picture(values, "--range", 0, 255, *words, chunks=(2, 2, 3, 3)), values[key])


@pytest.mark.parametrize("channels", [3, 4])
def test_colours_of_eight_bits_stay_as_they_are(picture, channels):
    values = sample((5, 6, channels), "uint8")
    np.testing.assert_array_equal(picture(values), values)


def test_colours_on_the_first_axis_are_shown_when_sliced(picture):
    values = sample((3, 5, 6), "uint8")
    assert picture(values).shape == (5, 6)
    np.testing.assert_array_equal(picture(values, "--slice", ":", chunks=(1, 2, 2)), values.transpose(1, 2, 0))


def test_a_hot_pixel_and_a_far_fill_value_do_not_flatten_the_picture(picture):
    values = np.linspace(280, 300, 2500, dtype="float32").reshape(50, 50)
    values[:10], values[30, 30] = -9999, 1e30
    pixels = picture(values, fill_value=-9999)
    assert (pixels[:10] == 0).all()
    assert len(np.unique(pixels)) == 256


def test_labels_differ_from_their_background(picture):
    values = np.zeros((64, 64), "uint32")
    values[3, 3], values[9, 9] = 1, 2
    assert np.unique(picture(values)).tolist() == [0, 128, 255]


def test_nan_has_its_own_colour_and_infinities_are_the_ends(picture):
    pixels = picture(np.array([[np.nan, -np.inf, np.inf], [1, 2, 3]]), fill_value=np.nan)
    assert pixels[0].tolist() == [[255, 0, 255], [0, 0, 0], [255, 255, 255]]
    assert pixels[1, :, 0].tolist() == [0, 128, 255]
    assert (picture(np.full((2, 2), np.nan)) == (255, 0, 255)).all()


@pytest.mark.parametrize(
    "pair",
    [
        np.array([False, True]),
        np.array([1j, -3 + 0j]),
        np.array([-1.7e308, 1.7e308]),
        np.array([0, 5e-324]),
        np.array([-(2**63), 2**63 - 1]),
        np.array([1, 2], ml_dtypes.bfloat16),
        np.array([5, 9], "datetime64[s]"),
    ],
    ids=lambda pair: str(pair.dtype),
)
@pytest.mark.filterwarnings("error")
def test_each_kind_of_number_spans_black_to_white(picture, pair):
    assert picture(np.stack([pair, pair])).tolist() == [[0, 255]] * 2


def test_a_flat_plane(picture):
    assert (picture(np.zeros((2, 2))) == 0).all()
    assert (picture(np.full((2, 2), 7)) == 128).all()


def test_a_field_of_records(cli, picture):
    values = np.zeros((2, 2), [("name", "S3"), ("mass", "f4")])
    values["mass"][1] = 4
    assert picture(values, "--field", "mass").tolist() == [[0, 0], [255, 255]]
    assert "name, mass" in cli("preview", "a", "q.png").err
    assert "cannot be shown" in cli("preview", "a", "q.png", "--field", "name").err


def test_a_large_plane_is_sampled_and_says_how(cli):
    values = sample((300, 200))
    write("a", values, chunks=(64, 64))
    report = cli("preview", "a", "p.png", "--size", 100, "--range", 0, 255, "--json").json
    pixels = imagecodecs.png_decode(Path("p.png").read_bytes())
    np.testing.assert_array_equal(pixels, values[::3, ::3])
    np.testing.assert_array_equal(pixels, values[selection(report["selection"])])


def test_a_plane_of_petabytes_takes_little_memory(cli):
    zg.create_array("a", shape=(10**8, 10**8), dtype="uint8", chunks=(100, 100), durable=False)[0, 0] = 9
    tracemalloc.start()
    try:
        assert cli("preview", "a", "p.png", "--size", 40).status == 0
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    pixels = imagecodecs.png_decode(Path("p.png").read_bytes())
    assert (pixels.shape, pixels[0, 0], pixels.sum()) == ((40, 40), 255, 255)


@pytest.mark.parametrize("shards", [None, (2, 4, 4)])
@pytest.mark.parametrize("written", [0, 5])
def test_a_mostly_unwritten_plane_is_read_only_where_it_is_stored(cli, shards, written, monkeypatch):
    monkeypatch.setattr("zarr_gpu.cli.commands.preview._BAND_CHUNKS", 8)
    values = np.full((3, 64, 64), 200, "uint8")
    for y, x in np.random.default_rng(0).integers(0, 64, (written, 2)):
        values[:, y, x] = 1, 2, 3
    write("a", values, chunks=(1, 2, 2), shards=shards, fill_value=200)
    read, items = View.__array__, []
    monkeypatch.setattr(View, "__array__", lambda view, *args, **kwargs: items.append(view.size) or read(view))
    assert cli("preview", "a", "p.png", "--slice", ":,::-1").status == 0
    np.testing.assert_array_equal(imagecodecs.png_decode(Path("p.png").read_bytes()), values.transpose(1, 2, 0)[::-1])
    assert sum(items) <= 3 * (4 * written) ** 2


def test_a_listing_that_shows_nothing_is_not_believed(picture, monkeypatch):
    monkeypatch.setattr(preview, "_BAND_CHUNKS", 8)
    for method in ("list_keys", "list_sizes"):
        monkeypatch.setattr(zg.LocalStore, method, lambda store, prefix: iter(()))
    values = sample((16, 16), "uint8")
    np.testing.assert_array_equal(picture(values, "--range", 0, 255, chunks=(2, 2)), values)


def test_a_group_stands_for_its_largest_array(cli):
    root = zg.create_group("g")
    root["small"], root["large"] = sample((2, 2)), sample((4, 5), "uint8")
    root["wide"], root["text"] = sample((3, 3), "int64"), sample((9, 9), "U2")
    result = cli("preview", "g", "p.png")
    assert "large" in result.err
    assert "5 x 4" in result.out


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["old.png"], 1, "--overwrite"),
        (["a/zarr.json", "--overwrite"], 2, ".png"),
        (["nowhere/p.png"], 1, "no folder"),
        (["p.png", "--slice", "9"], 1, "out of bounds"),
        (["p.png", "--slice", "0,0"], 1, "two axes"),
        (["p.png", "--slice", "0,2:2"], 1, "two axes"),
        (["p.png", "--slice", "0,0,0,0"], 1, "too many"),
        (["p.png", "--slice", "open('made','w')"], 2, "no integer"),
        (["p.png", "--size", "100000"], 2, "--size"),
        (["p.png", "--range", "0", "nan"], 2, "finite"),
    ],
)
def test_a_mistake_writes_nothing(cli, words, status, text):
    write("a", sample((4, 5, 6)))
    Path("old.png").write_text("mine")
    result = cli("preview", "a", *words)
    assert (result.status, text in result.err) == (status, True)
    assert (sorted(os.listdir()), Path("old.png").read_text()) == (["a", "old.png"], "mine")


def test_fuzzed_selections_mean_what_they_do_in_python():
    chance, accepted = random.Random(0), 0
    for _ in range(int(os.environ.get("ZARR_GPU_FUZZ_CASES", 3000))):
        text = "".join(chance.choices(["1", "25", "-", ":", ":", ",", ",", " ", "...", "x"], k=chance.randint(1, 7)))
        try:
            key = selection(text)
        except argparse.ArgumentTypeError:
            continue
        expected = eval(f"np.index_exp[{text}]")
        assert key == expected
        accepted += 1
    assert accepted
