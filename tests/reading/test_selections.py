"""Each way to select, through the public API."""

import pickle

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.keys import basic_key, outer_key, outer_oracle
from tests.reading.arrays import GZIP, by_zarr
from tests.values import assert_same


@pytest.fixture(params=[None, (8, 12, 10)], ids=["chunks", "shards"])
def case(request, device, tmp_path):
    values = by_zarr(
        tmp_path, np.arange(13 * 17 * 9, dtype="int32").reshape(13, 17, 9), chunks=(4, 6, 5), shards=request.param
    )
    return zg.open_array(tmp_path, device=device), values


def test_orthogonal_selections(case, device):
    (array, values), rng = case, np.random.default_rng(0)
    for _ in range(12):
        key = outer_key(rng, values.shape)
        assert_same(array.oindex[key], outer_oracle(values, key), device)


def test_points_masks_and_blocks_agree_with_zarr_python(case, device, tmp_path):
    (array, values), theirs = case, zarr.open_array(tmp_path)
    points, mask = (np.array([[12, 0], [12, 5]]), np.array([3, 16]), 2), values % 7 == 0
    assert_same(array.vindex[points], values[points], device)
    assert_same(array.vindex[:, [1, 1, 0]], values[:, [1, 1, 0]].transpose(1, 0, 2), device)
    assert_same(array.vindex[mask], theirs.vindex[mask], device)
    assert_same(array.blocks[1, :2], theirs.blocks[1, :2], device)
    for kind, key in {"basic": np.s_[1:, 3], "orthogonal": ([1, 9], [0, 8]), "mask": mask, "block": (0, 1)}.items():
        method = f"get_{kind}_selection"
        assert_same(getattr(array, method)(key), getattr(theirs, method)(key), device)


def test_indices_may_be_on_the_device(case, device):
    array, values = case
    rows, mask = np.array([12, 0, 12], "uint64"), values[0] > 70
    assert_same(array[array.xp.asarray(rows)], values[rows], device)
    assert_same(array[:2, array.xp.asarray(mask)], values[:2, mask], device)
    assert_same(array.read_boxes(array.xp.asarray(rows[:, None]), (1,) * 1, pad=0)[1], values[..., :1], device)


def test_lazy_views_compose_and_read_nothing(case, device, tmp_path):
    (array, values), rng = case, np.random.default_rng(1)
    for _ in range(6):
        outer = outer_key(rng, values.shape)
        view, viewed = array.lazy.oindex[outer], np.asarray(outer_oracle(values, outer))
        basic = basic_key(rng, view.shape)
        view, viewed = pickle.loads(pickle.dumps(view.lazy[basic])), np.asarray(viewed[basic])
        assert (view.shape, view.dtype) == (viewed.shape, viewed.dtype)
        assert_same(view[...], viewed, device)
    (tmp_path / "c/0/0/0").write_bytes(b"damaged")
    assert array.lazy[1:].lazy[..., None].shape == (12, 17, 9, 1)


def test_a_view_keeps_the_indices_it_was_given(case, device):
    (array, values), rows = case, np.array([3, 1])
    view = array.lazy[rows]
    rows[:] = 0
    assert_same(view[...], values[[3, 1]], device)


def test_boxes(case, device):
    array, values = case
    origins = np.random.default_rng(2).integers(-4, 13, (9, 3))
    padded = np.pad(values.astype("float32"), 20, constant_values=np.nan)
    expected = np.stack([padded[z : z + 5, y : y + 7, x : x + 3] for z, y, x in origins + 20])
    assert_same(array.read_boxes(origins, (5, 7, 3), dtype="float32", pad=np.nan), expected, device)
    assert_same(array.read_boxes([[2, 1]], (3, 4)), values[None, :, 2:5, 1:5], device)
    assert_same(array.read_boxes([], (3, 4)), np.empty((0, 13, 3, 4), "int32"), device)
    assert_same(array.read_boxes([[99, 0, 0]], (1, 1, 2), pad=5), np.full((1, 1, 1, 2), 5, "int32"), device)
    channels = array.lazy.oindex[[9, 2], ::-1]
    assert_same(channels.read_boxes([[4, 2]], (9, 6)), values[[9, 2], ::-1][None, :, 4:13, 2:8], device)


def test_bad_boxes_are_refused(case):
    array, _ = case
    with pytest.raises(IndexError, match=r"box 1 at \(9, 0, 0\).*pad="):
        array.read_boxes([[0, 0, 0], [9, 0, 0]], (5, 5, 5))
    with pytest.raises(ValueError, match="origins must be integers"):
        array.read_boxes([[0.5, 0, 0]], (5, 5, 5))
    with pytest.raises(ValueError, match="pad=nan is not a value of int32"):
        array.read_boxes([[0, 0, 0]], (5, 5, 5), pad=np.nan)
    with pytest.raises(ValueError, match="is not a value of int32"):
        array.read_boxes([[0, 0, 0]], (5, 5, 5), pad=np.array(1 << 40))


def test_a_value_that_was_read_can_be_the_pad(case, device):
    array, values = case
    assert_same(array.read_boxes([[99, 0, 0]], (1, 1, 1), pad=array[1, 2, 3])[0, 0, 0, 0], values[1, 2, 3], device)


def test_read_many_across_arrays(device, tmp_path):
    layouts = [{"chunks": (4, 5)}, {"chunks": (9, 2), "shards": (9, 4)}, {"chunks": (3, 3), "compressors": [GZIP]}] * 2
    values = [by_zarr(tmp_path / str(i), np.arange(90).reshape(9, 10) + i, **kw) for i, kw in enumerate(layouts)]
    arrays = [zg.open_array(tmp_path / str(i), device=device) for i in range(6)]
    keys = [..., np.s_[1:, ::3], np.s_[[8, 0]], np.s_[:0], np.s_[2, 3], np.s_[:, 4]]
    *found, last = zg.read_many([*zip(arrays, keys, strict=True), arrays[0].lazy[5:]])
    for result, source, key in zip(found, values, keys, strict=True):
        assert_same(result, source[key], device)
    assert_same(last, values[0][5:], device)


def test_record_fields(device, tmp_path):
    values = np.zeros(11, [("id", ">i4"), ("mass", "<f8"), ("name", "S3")])
    values["id"], values["mass"], values["name"] = range(11), np.arange(11) / 2, b"abc"
    by_zarr(tmp_path, values, chunks=(4,), zarr_format=2)
    array = zg.open_array(tmp_path, device=device)
    assert_same(array["id"], values["id"].astype("int32"), device)
    assert_same(array["mass", 3:9:2], values["mass"][3:9:2], device)
    assert_same(array.lazy["mass"][[7, 1]], values["mass"][[7, 1]], device)
    assert array[["name", "id"]].tolist() == values[["name", "id"]].tolist()
    with pytest.raises(IndexError, match="no field 'age'"):
        array["age"]


def test_iteration_and_numpy_conversion(case, device):
    array, values = case
    assert_same(np.asarray(array), values, "cpu")
    assert_same(array.with_device("cpu")[2], values[2], "cpu")
    assert_same(array.read(2, framework="numpy"), values[2], "cpu")
    for found, expected in zip(array.lazy[::5], values[::5], strict=True):
        assert_same(found, expected, device)


def test_index_errors_name_the_array(case, tmp_path):
    with pytest.raises(IndexError, match=f"{tmp_path.name}: index 13 is out of bounds for axis 0"):
        case[0][[0, 13]]
