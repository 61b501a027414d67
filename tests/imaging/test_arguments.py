"""The ways in which people name sources, targets and extents."""

import math

import numpy as np
import pytest
import xarray
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, files, noise, smear, stored
from zarr_gpu import copy, map_blocks, ome
from zarr_gpu.cli.main import main
from zarr_gpu.imaging.running import Run

VALUES = noise((3, 12, 10))
BACKGROUND = None


@pytest.fixture
def image(tmp_path):
    return ome.write(tmp_path / "image", VALUES, axes="cyx", scale=(1, 3, 3), levels=2, device="cpu", **PLAIN)


def test_a_source_may_be_a_store_an_image_or_a_level(tmp_path, image):
    for source, expected in (tmp_path / "image/0", VALUES), (image, VALUES), (image.levels[1], image[1][...]):
        np.testing.assert_array_equal(np.asarray(map_blocks(smear, source, None, 1)), smear(expected))
    assert len(ome.open(copy(image, None))) == 2
    with pytest.raises(TypeError, match="is a group; pass one of its arrays"):
        map_blocks(smear, tmp_path / "image", None)
    with pytest.raises(TypeError, match="to_zarr"):
        copy(xarray.Dataset(), None)


def test_a_target_may_be_in_an_open_group_or_an_array_of_zarr_python(tmp_path):
    group = zarr_gpu.create_group(tmp_path)
    copy(VALUES, group, path="a")
    map_blocks(smear, VALUES, zarr.create_array(tmp_path, name="b", shape=VALUES.shape, dtype="i4"), 1)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a"), VALUES)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b"), smear(VALUES))
    before = files(tmp_path)
    with pytest.raises(TypeError, match="new member's path"):
        copy(VALUES, group, overwrite=True)
    with pytest.raises(zarr_gpu.ReadOnlyError):
        copy(VALUES, zarr_gpu.open_group(tmp_path), path="c")
    with pytest.raises(zarr_gpu.ReadOnlyError):
        copy(VALUES, zarr.open_array(tmp_path / "b", mode="r"))
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"halo": {0: 4, 1: 4, 2: 4}}, "not the dict"),
        ({"halo": {1, 2, 3}}, "not the set"),
        ({"depth": 1}, "the overlap is halo="),
        ({"rank": "0"}, "rank must be an integer"),
    ],
)
def test_spellings_of_other_tools_are_refused_by_name(keywords, cause):
    with pytest.raises(TypeError, match=cause):
        map_blocks(smear, VALUES, None, **keywords)


def test_a_halo_may_have_an_entry_for_the_channels():
    result = map_blocks(smear, VALUES, None, (0, 1, 1), channel_axis=0, chunks=4, memory_bytes=1, **PLAIN)
    np.testing.assert_array_equal(np.asarray(result), smear(VALUES))


def less_background(block):
    return block - BACKGROUND[0, 0, 0]


def test_a_function_never_reads_what_its_results_replace(tmp_path, device, monkeypatch):
    array = stored(tmp_path, VALUES, device=device)
    monkeypatch.setitem(globals(), "BACKGROUND", zarr_gpu.open_array(tmp_path, device=device))
    before = files(tmp_path)
    with pytest.raises(ValueError, match="reads its own target"):
        map_blocks(less_background, VALUES, array, memory_bytes=1)
    assert files(tmp_path) == before
    for source, target, keywords in (array, array, {}), (VALUES, tmp_path, {"overwrite": True, "chunks": 4}):
        array[...] = VALUES
        result = map_blocks(less_background, source, target, memory_bytes=1, device=device, **keywords)
        np.testing.assert_array_equal(np.asarray(result), VALUES - VALUES[0, 0, 0])
        array = result


def test_a_coarser_level_keeps_its_own_scale(image):
    coarse = image.levels[1]
    for values, like in (coarse, None), (coarse.array, image), (coarse.array[...], coarse):
        written = ome.write(None, values, like=like)
        assert (written.scale, written.translation) == ((1, 6, 6), (0, 1.5, 1.5))
    with pytest.raises(ValueError, match=r"like=image.levels\[1\] or like=image.levels\[0\]"):
        ome.write(None, coarse.array[...], like=image)
    assert ome.write(None, VALUES[:, :7], like=image).scale == (1, 3, 3)
    assert ome.write(None, coarse.array[...], like=image, scale={"x": 5}).scale == (1, 3, 5)


def test_labels_never_replace_a_part_of_other_labels(tmp_path, image):
    ome.write_labels(image, "cells/large", VALUES[0])
    before = files(tmp_path)
    for name in "cells", "cells/large/0":
        with pytest.raises(ValueError, match="would lie in it or hold it"):
            ome.write_labels(image, name, VALUES[0], overwrite=True)
    assert files(tmp_path) == before


def test_an_image_copied_into_v2_is_what_would_be_written_there(tmp_path, image):
    old = ome.write(tmp_path / "old", VALUES, like=image, levels=2, version="0.4")
    for each in image, old:
        ome.write_labels(each, "cells", VALUES[0])
    copied = copy(image, tmp_path / "copy", zarr_format=2)
    for path in "", "labels", "labels/cells":
        assert zarr.open_group(tmp_path / "copy", path=path).attrs == zarr.open_group(tmp_path / "old", path=path).attrs
    assert (tmp_path / "copy/0/0/0/0").exists()
    assert copied["0"].fill_value == 0


@pytest.mark.filterwarnings("ignore")
def test_xarray_masks_the_same_values_in_a_copy_into_v2(tmp_path):
    variables = {
        "count": ("time", [0, 1, 0]),
        "real": ("time", [0, np.nan, 2], {}, {"_FillValue": -9.0}),
        "packed": ("time", [0, np.nan, 2], {}, {"_FillValue": -9, "dtype": "int16", "scale_factor": 0.5}),
        "wave": ("time", [0, 1j, 2]),
        "flag": ("time", [False, True, False]),
        "name": ("time", ["", "a", "b"]),
        "level": ((), 0),
    }
    dataset = xarray.Dataset(variables, {"time": np.arange(3).astype("M8[D]").astype("M8[ns]")})
    dataset.to_zarr(tmp_path / "new", zarr_format=3)
    copy(tmp_path / "new", tmp_path / "old", zarr_format=2, chunks=1)
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "old"), dataset)


def test_one_length_on_the_command_line_is_for_every_axis(tmp_path):
    stored(tmp_path / "a", VALUES)
    assert main(["copy", str(tmp_path / "a"), str(tmp_path / "b"), "--chunks", "2", "--shards", "6"]) == 0
    found = zarr.open_array(tmp_path / "b")
    assert (found.chunks, found.shards) == ((2, 2, 2), (6, 6, 6))


def test_the_automatic_shards_of_all_levels_take_no_more_than_two_of_the_first(monkeypatch):
    monkeypatch.setattr(Run, "write", lambda *_: None)
    image = ome.write(None, np.broadcast_to(np.uint16(1), (1 << 14,) * 3))
    first, *others = (math.prod(level.array.shards) for level in image.levels)
    assert len(others) == 6
    assert sum(others) <= first
