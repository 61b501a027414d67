"""Samples that are drawn by their weights, or on the foreground of a mask."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest

import zarr_gpu as zg
from benchmarks.shuffles import CountingObjects
from tests.loader.support import as_lists, joined, numbered, stored
from zarr_gpu.loader import draws


def counted(values, chunks, **options):
    objects = CountingObjects()
    array = zg.create_array(zg.MemoryStore(objects), data=values, chunks=chunks, shards=None, **options)
    objects.fetched.clear()
    return array, objects.fetched


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_drawn_as_often_as_its_weight_says_over_all_ranks_and_after_resuming(seed):
    rng = np.random.default_rng(seed)
    values, weights, count = numbered(90), rng.random(90) ** 4 * (rng.random(90) < 0.7), int(rng.integers(10, 200)) * 2
    indices = [None, slice(20, 70), rng.permutation(90)[:60]][seed % 3]
    sources = [stored(values[:33], (5,)), stored(values[33:], (8,))]
    sampler = zg.Rows({"x": sources, "y": values}, weights=weights, indices=indices, count=count, buffer_bytes=256 * 40)
    options = {"batch_size": 16, "shuffle": [True, True, False, "exact"][seed % 4], "world_size": 2}
    epochs = [list(zg.Loader(sampler, rank=rank, **options)) for rank in range(2)]
    found = joined(epochs[0] + epochs[1])
    expected = np.where(np.isin(values, values if indices is None else values[indices]), weights, 0)
    times = np.bincount(found["x"], minlength=90)
    assert np.array_equal(found["x"], found["y"])
    assert not times[expected == 0].any()
    assert abs(times - expected / expected.sum() * count).max() < 2

    first, resumed = zg.Loader(sampler, rank=1, **options), zg.Loader(sampler, rank=1, **options)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert as_lists(resumed) == as_lists(epochs[1][1:])


def test_weights_balance_the_batches_of_sorted_classes_and_decode_few_chunks(device):
    labels = (np.arange(4000) >= 3800).astype("int8")
    array, fetched = counted(labels, (50,))
    rows = zg.Rows({"y": array.with_device(device)}, weights=1 / np.bincount(labels)[labels], buffer_bytes=256 * 2100)
    shares = [np.mean(batch["y"].tolist()) for batch in zg.Loader(rows, 500)]
    assert 0.3 < min(shares) < max(shares) < 0.7
    assert len(fetched) <= 2 * 80


def test_light_rows_take_turns_over_the_epochs():
    loader = zg.Loader(zg.Rows({"x": numbered(20)}, weights=np.ones(20), count=4), 4, shuffle=False)
    assert {row for _ in range(40) for row in joined(loader)["x"]} == set(range(20))


@pytest.mark.parametrize("indices", [None, slice(2, 17), [19, 15, 9, 3]])
@pytest.mark.parametrize("edge", ["drop", "pad"])
def test_windows_are_drawn_by_the_weight_of_their_time_among_those_that_fit(device, edge, indices):
    weights = np.bincount([3, 9, 15, 15, 15], minlength=20)
    arrays = {"x": stored(numbered(20), (4,), device)}
    found = joined(
        zg.Loader(
            zg.Windows(arrays, [0, 1], boundaries=[10], edge=edge, weights=weights, indices=indices, count=20), 20
        )
    )
    expected = [[3, 4]] * 5 + [[15, 16]] * 15 if edge == "drop" else [[3, 4]] * 4 + [[9, 9]] * 4 + [[15, 16]] * 12
    assert sorted(found["x"].tolist()) == expected


@pytest.mark.parametrize("make", [zg.Rows, lambda arrays, **options: zg.Windows(arrays, 0, **options)])
def test_bad_weights_are_refused_at_once_and_other_weights_refuse_a_state(make):
    arrays = {"x": numbered(3)}
    for weights in (
        [1, 2],
        [[1, 2, 3]],
        [1, -1, 1],
        [1, np.nan, 1],
        [1, np.inf, 1],
        [0, 0, 5],
        [1j, 1, 1],
        list("123"),
    ):
        with pytest.raises((TypeError, ValueError), match="weights must"):
            make(arrays, weights=weights, indices=[0, 1])
    state = zg.Loader(make(arrays, weights=[1, 2, 3])).state_dict()
    with pytest.raises(ValueError, match="fingerprint"):
        zg.Loader(make(arrays, weights=[3, 2, 1])).load_state_dict(state)


@pytest.mark.parametrize("seed", range(24))
def test_every_patch_holds_foreground_whatever_the_geometry(seed, monkeypatch):
    monkeypatch.setattr(draws, "_BLOCK_ITEMS", 60)
    rng, factor, volumes = np.random.default_rng(seed), [1, 2][seed % 2], []
    for number in range(3):
        shape = rng.integers(8, 16, 2)
        mask = np.where(rng.random((2, *shape)) < 0.1, np.nan, 0)
        if number:
            mask[1, 4, 4] = mask[0, -1, -1] = mask[0, 0, rng.integers(8)] = -3
        wider = stored(np.pad(mask, [(0, 0), (3, 0), (0, 0)], constant_values=1), (1, 4, 5))
        volumes.append({"image": stored(numbered(*shape * factor), (6, 6)), "mask": wider.lazy[:, 3:]})
    options = {"downsample": {"mask": factor}, "pad": [None, 0, "edge"][seed % 3], "positions": True}
    shape = {"image": (4 * factor,) * 2, "mask": (2, 2) if seed % 4 < 2 else (4, 4)}
    shift = {"mask": 1} if seed % 4 < 2 else None
    found = joined(zg.Loader(zg.Patches(volumes, shape, count=40, foreground="mask", shift=shift, **options), 40))
    assert (found["mask"] == -3).any(axis=(1, 2, 3)).all()
    assert set(found["source"]) == {1, 2}


def test_a_share_of_the_patches_is_on_the_foreground_which_may_lie_anywhere_in_them(device):
    mask = np.zeros((400, 400), "bool")
    mask[200, 100] = True
    volume = {"mask": zg.Cast(stored(mask, (200, 200), device), "float32", offset=-1)}
    sampler = zg.Patches(volume, (2, 3), count=200, foreground="mask", foreground_share=0.3)
    hits = np.argwhere(joined(zg.Loader(sampler, 200))["mask"] == 0)
    assert len(hits) == 60
    assert len(np.unique(hits[:, 1:], axis=0)) == 6


def test_volumes_are_drawn_by_their_foreground_or_by_weights_and_thinning_keeps_it_even(monkeypatch):
    monkeypatch.setattr(draws, "_KEPT_ITEMS", 1)
    monkeypatch.setattr(draws, "_PART_ITEMS", 5000)
    masks = [np.broadcast_to(np.arange(256)[:, None] < rows, (256, 256)) for rows in (256, 64, 0, 256)]

    def drawn(**options):
        options |= {"count": 4000, "foreground": "m", "indices": [0, 1, 2], "positions": True}
        return joined(zg.Loader(zg.Patches({"m": masks}, (1, 1), **options), 4000))

    found = drawn()
    assert np.bincount(found["source"]) / 4000 == pytest.approx([0.8, 0.2], abs=0.03)
    for coordinates in found["position"][found["source"] == 0].T:
        for part in (coordinates // 64, coordinates % 4):
            assert np.bincount(part) / len(part) == pytest.approx([0.25] * 4, abs=0.07)
    assert np.bincount(drawn(weights=[1, 3, 9, 9])["source"]) / 4000 == pytest.approx([0.25, 0.75], abs=0.03)


def test_a_mask_is_read_once_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(draws, "_BLOCK_ITEMS", 1 << 16)
    monkeypatch.setattr(draws, "_KEPT_ITEMS", 1)
    array, fetched = counted(np.ones((2000, 2000), "uint8"), (100, 128))
    tracemalloc.start()
    try:
        sampler = zg.Patches({"m": array.lazy[30:, 50:]}, (4, 4), foreground="m")
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 2
    finally:
        tracemalloc.stop()
    assert len(fetched) == len(set(fetched)) == 20 * 16
    assert next(islice(zg.Loader(sampler), 1))["m"].all()


@pytest.mark.parametrize("fill", [0, 1])
def test_absent_chunks_of_a_mask_are_passed_over_unless_their_fill_is_foreground(fill, monkeypatch):
    monkeypatch.setattr(draws, "_BLOCK_ITEMS", 1)
    values = np.full((100, 100), fill, "uint8")
    values[90, 90] = 2
    array, fetched = counted(values, (10, 10), fill_value=fill)
    sampler = zg.Patches({"m": array}, (1, 1), count=20, foreground="m")
    assert len(fetched) == (100 if fill else 2)
    assert np.median(joined(zg.Loader(sampler, 20))["m"]) == (1 if fill else 2)


def test_another_mask_refuses_a_state():
    first, second = (zg.Loader(zg.Patches({"m": np.arange(9) == at}, (2,), foreground="m")) for at in (3, 4))
    with pytest.raises(ValueError, match="fingerprint"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"foreground": "empty"}, "'empty' has no foreground"),
        ({"foreground": "other"}, "foreground names 'other'"),
        ({"foreground": "text"}, "must hold numbers"),
        ({"foreground": "m", "foreground_share": 1.5}, "from 0 to 1"),
        ({"foreground": "m", "foreground_share": np.nan}, "from 0 to 1"),
        ({"foreground_share": 0.5}, "needs foreground="),
        ({"foreground": "m", "stride": 2}, "cannot be combined"),
        ({"foreground": "m", "origins": [[0]]}, "cannot be combined"),
    ],
)
def test_a_bad_foreground_is_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zg.Patches({"m": np.ones(4), "empty": np.zeros(4), "text": np.array(list("abcd"), "T")}, (2,), **options)


def test_a_masked_weight_is_never_drawn():
    rows = zg.Rows({"x": np.arange(4)}, weights=np.ma.array([1, 1e9, 1, 1], mask=[0, 1, 0, 0]), count=30)
    assert set(joined(zg.Loader(rows, 30))["x"].tolist()) == {0, 2, 3}
