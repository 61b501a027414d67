"""Dense masks and large stored sources go a box at a time."""

import tracemalloc

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.keys import basic_key
from tests.layouts import random_layout, random_values
from tests.values import assert_same
from zarr_gpu.tuning import tuning


@pytest.fixture
def small_boxes(monkeypatch):
    monkeypatch.setattr(tuning, "large_mask_points", 2)
    monkeypatch.setattr(tuning, "mask_box_items", 24)
    monkeypatch.setattr(tuning, "assigned_block_bytes", 32)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def random_array(rng, device):
    layout = random_layout(rng)
    values = random_values(rng, layout["shape"], layout["dtype"])
    return zg.create_array(None, data=values, device=device, **layout), values


@pytest.mark.parametrize("seed", range(12))
def test_masks_in_boxes_follow_numpy(small_boxes, device, seed):
    array, values = random_array(rng := np.random.default_rng(seed), device)
    for key in (..., basic_key(rng, values.shape)):
        if not np.ndim(values[key]):
            continue
        view, expected = array.lazy[key], values[key]
        mask = rng.random(expected.shape) < rng.choice([0.05, 0.5, 1])
        assert_same(view[view.xp.asarray(mask)], expected[mask], device)
        new = random_values(rng, int(mask.sum()) if seed % 3 else (), array.dtype)
        view.vindex[mask], expected[mask] = view.xp.asarray(new), new
        assert_same(array[...], values, device)


def test_a_mask_in_boxes_refuses_what_numpy_refuses(small_boxes):
    array = zg.create_array(objects := {}, shape=(10, 10), chunks=(2, 2), dtype="uint8", missing="raise")
    mask = np.eye(10, dtype=bool)
    with pytest.raises(ValueError, match="could not broadcast"):
        array[mask] = np.ones(9)
    with pytest.raises(OverflowError):
        array[mask] = 256
    assert list(objects) == ["zarr.json"]
    array[mask] = 1
    assert array[mask].tolist() == [1] * 10  # the chunks beside the diagonal are absent


def test_a_dense_mask_takes_little_more_memory_than_its_values(monkeypatch):
    monkeypatch.setattr(tuning, "mask_box_items", 1 << 15)
    array = zg.create_array(None, shape=(1200, 1200), chunks=(128, 128), dtype="uint8", device="cpu")
    mask = np.random.default_rng(0).random(array.shape) < 0.9
    assert peak_bytes(lambda: array.__setitem__(mask, 1)) < 8 * mask.size
    assert peak_bytes(lambda: array[mask]) < 8 * mask.size


@pytest.mark.parametrize("seed", range(12))
def test_stored_sources_in_blocks_follow_numpy(small_boxes, device, seed):
    array, values = random_array(rng := np.random.default_rng(seed), device)
    for key in (..., basic_key(rng, values.shape)):
        new = random_values(rng, np.shape(values[key]), "uint8")
        array[key] = zg.array(new, device=device) if seed % 2 or not new.size else zarr.array(new)
        values[key] = new
        assert_same(array[...], values, device)
    array.append(zg.array(values, device=device))
    assert_same(array[...], np.concatenate([values, values]), device)


def test_a_source_that_is_the_target_by_another_name_is_read_first(small_boxes, tmp_path):
    array = zg.create_array(tmp_path / "g", "a", data=np.arange(40), chunks=4, device="cpu", durable=False)
    (tmp_path / "link").symlink_to(tmp_path / "g/a")
    array[...] = zg.open_array(tmp_path / "link", device="cpu").lazy[::-1]
    assert array[...].tolist() == list(range(40))[::-1]


def test_a_stored_source_is_never_in_memory_whole(monkeypatch):
    monkeypatch.setattr(tuning, "assigned_block_bytes", 1 << 20)
    source = zg.full(1 << 25, 7, dtype="uint8", chunks=1 << 18, device="cpu")
    target = zg.zeros(source.size + 5, dtype="uint8", chunks=1 << 18, device="cpu")
    assert peak_bytes(lambda: target.__setitem__(slice(5, None), source)) < source.nbytes // 2
    assert peak_bytes(lambda: target.append(source)) < source.nbytes // 2
    assert target[4:6].tolist() == [0, 7]
    assert target[-1] == 7
