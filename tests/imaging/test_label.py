"""`label`, against SciPy on the whole array."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import zarr
from scipy import ndimage

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, files, sparse, stop_at, stored
from zarr_gpu import label
from zarr_gpu.imaging import labeling

MASK = np.random.default_rng(0).random((24, 31)) < 0.55
# Tiles of 64 items, and a few of them in a block.
SMALL = {"chunks": 4, "memory_bytes": 1 << 12, **PLAIN}


def assert_like_scipy(result, mask, structure=None):
    labels, count = np.asarray(result[0]), result[1]
    expected, expected_count = ndimage.label(mask, structure)
    assert count == expected_count == labels.max(initial=0) == len(np.unique(labels[labels > 0]))
    np.testing.assert_array_equal(labels > 0, expected > 0)
    assert len(np.unique(np.c_[labels[labels > 0], expected[expected > 0]], axis=0)) == count


@pytest.mark.parametrize("seed", range(24))
def test_any_rank_connectivity_and_layout(seed, monkeypatch):
    rng, rank, writes = np.random.default_rng(seed), 1 + seed % 4, count_writes(monkeypatch)
    shape, connectivity = rng.integers(1, 2 * round(700 ** (1 / rank)), rank), int(rng.integers(1, rank + 1))
    mask, chunks = rng.random(shape) < rng.uniform(0.2, 1.2) / (rank * connectivity) ** 0.7, rng.integers(2, 6, rank)
    layout = {"chunks": chunks, "shards": 3 * chunks if seed % 3 else None, "memory_bytes": 1 << 12 + seed % 3}
    result = label(stored(None, mask, rng.integers(3, 9, rank)), None, connectivity, **PLAIN | layout)
    assert_like_scipy(result, mask, ndimage.generate_binary_structure(rank, connectivity))
    assert set(writes.values()) == {1}


@pytest.mark.parametrize("seed", range(6))
def test_any_structure(seed):
    rng = np.random.default_rng(seed)
    half, mask = rng.random((3, 3, 3)) < 0.15, rng.random((7, 9, 10)) < 0.4
    assert_like_scipy(label(mask, None, structure=half | np.flip(half), **SMALL), mask, half | np.flip(half))


def test_ids_do_not_depend_on_the_device_the_threads_or_the_blocks(device, monkeypatch):
    values = np.where(MASK, 1e-45, -0.0).astype("float32")
    values[0, :2] = np.nan, -1
    keywords = SMALL | {"memory_bytes": 1 << 14, "connectivity": 2}
    expected = label(values, None, **keywords)
    assert_like_scipy(expected, values, np.ones((3, 3)))
    monkeypatch.setattr(labeling, "core_count", lambda: 1)
    monkeypatch.setattr(zarr_gpu.tuning.tuning, "block_bytes", 1)
    labels, _ = label(stored(None, values, 7, device=device), None, **keywords)
    assert (labels.device == "cpu") == (device == "cpu")
    np.testing.assert_array_equal(np.asarray(labels), expected[0][...])


def test_one_tile_has_the_numbers_of_scipy():
    labels, _ = label(np.asfortranarray(MASK), None, zarr_format=2)
    np.testing.assert_array_equal(labels[...], ndimage.label(MASK)[0], strict=True)


@pytest.mark.parametrize("mask", [np.zeros((0, 3)), np.array(1), np.array(0), np.zeros((9, 20)), np.ones((9, 20))])
def test_empty_scalar_and_uniform_arrays(device, mask):
    layout = SMALL | {"chunks": (4,) * mask.ndim, "device": device}
    assert_like_scipy(label(mask, None, **layout), mask)


def test_rectilinear_chunks_and_an_open_target():
    target = stored(None, np.full(MASK.shape, 9, "uint16"), [[1, 20, 3], [7, 2, 2, 20]])
    result = label(MASK, target, memory_bytes=1 << 12)
    assert result[0] is target
    assert_like_scipy(result, MASK)


@pytest.mark.parametrize("fill", [0, 1])
def test_sparse_sources(fill):
    source, values = sparse(None, (40, 40), [np.s_[4:8, :8], np.s_[20:24, 28:]], chunks=4, fill_value=fill)
    assert_like_scipy(label(source, None, **SMALL), values)
    assert_like_scipy(label(source, None, fill_value=5, **SMALL), values)


def test_a_huge_sparse_array_costs_only_what_is_stored():
    source = zarr_gpu.create_array(shape=(10**9, 10**9), dtype="bool", chunks=4)
    source[:20, :3] = source[-3:, -20:] = True
    labels, count = label(source, None, **SMALL)
    assert (count, labels.dtype, labels[19, 2], labels[-1, -20], labels[20, 0]) == (2, "int64", 1, 2, 0)


@pytest.mark.parametrize("resume", [False, True])
def test_ids_never_overflow(tmp_path, resume):
    mask = np.arange(512) % 2
    old = stored(tmp_path / "a", np.ones(512, "uint8"), 64)
    before = files(tmp_path)
    for target, layout in (old, {}), (tmp_path / "a", {"dtype": "uint8", "overwrite": True}):
        with pytest.raises(ValueError, match="256 components"):
            label(mask, target, resume=resume, **layout)
        assert files(tmp_path) == before
    assert_like_scipy(label(mask[:-1], None, dtype="uint8", **SMALL), mask[:-1])


def test_only_the_count_must_fit_the_type():
    rows = np.arange(20)[:, None] % 2 == np.zeros(300)
    assert_like_scipy(label(rows, None, dtype="int8", **SMALL), rows)


@pytest.mark.parametrize("together", [False, True])
def test_ranks_share_both_passes_and_give_the_same_ids(tmp_path, monkeypatch, together):
    expected, surveyed, reduce = label(MASK, None, **SMALL), [], labeling.SurveyJob.reduce
    monkeypatch.setattr(
        labeling.SurveyJob, "reduce", lambda job, box, *a: surveyed.append(str(box)) or reduce(job, box, *a)
    )
    with ThreadPoolExecutor(3 if together else 1) as pool:
        results = list(pool.map(lambda rank: label(MASK, tmp_path / "a", rank=rank, world_size=3, **SMALL), range(3)))
    assert [count for _, count in results] == [expected[1]] * 3
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[...], expected[0][...])
    assert together or len(surveyed) == len(set(surveyed)) > 3
    assert (os.listdir(tmp_path), dict(zarr.open_array(tmp_path / "a").attrs)) == (["a"], {})


@pytest.mark.parametrize("change", [None, "damage", "source", "connectivity"])
def test_resuming(tmp_path, monkeypatch, change):
    source, reports = stored(None, MASK), []
    run = partial(label, source, tmp_path / "a", resume=True, overwrite=True, **SMALL)
    with pytest.raises(Interruption):
        run(progress=stop_at(0.8))
    with pytest.raises(zarr_gpu.UnfinishedError):
        label(tmp_path / "a", None)
    if change == "damage":
        for saved in list(tmp_path.glob(".*/*/*"))[::2]:
            saved.write_bytes(saved.read_bytes()[:-8])
    elif change == "source":
        source[:, 5] = False
    writes, connectivity = count_writes(monkeypatch), 2 if change == "connectivity" else 1
    result = run(connectivity, progress=lambda done, total: reports.append(done / total))
    assert_like_scipy(result, source[...], ndimage.generate_binary_structure(2, connectivity))
    assert ("c/0/0" in writes) == (change in ("source", "connectivity"))
    assert (reports, reports[-1], os.listdir(tmp_path)) == (sorted(reports), 1, ["a"])


@pytest.mark.parametrize("share", [0.2, 0.5])
def test_a_source_that_changes_meanwhile_gives_no_result(tmp_path, share):
    source = stored(None, MASK)

    def change(done, total):
        if done >= share * total:
            source[...] = ~MASK

    with pytest.raises(ValueError, match="has changed near"):
        label(source, tmp_path / "a", progress=change, **SMALL)
    assert files(tmp_path) == {}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"connectivity": 8}, ValueError, "connectivity must be from 1 to the number of axes, 2"),
        ({"structure": np.triu(np.ones((3, 3)))}, ValueError, "symmetric"),
        ({"dtype": "float32"}, TypeError, "labels are integers"),
        ({"shape": (2, 2)}, ValueError, "the source has"),
        ({"halo": 1}, TypeError, "unexpected keyword argument 'halo'"),
        ({"source": np.array(["a"])}, TypeError, "can be labelled"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        label(**{"source": MASK, "target": None} | keywords)


def test_labelling_in_place_is_refused():
    array = stored(None, MASK.astype("int32"))
    with pytest.raises(ValueError, match="both source and target"):
        label(array, array)
