"""Scratch on the host does not grow with what lies around the values that are read."""

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.codecs.support import allocating_under
from tests.values import assert_same
from zarr_gpu.tuning import tuning


@pytest.fixture(autouse=True)
def _one_core_and_no_kept_buffers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    zg.release_memory()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("shards", [None, (1 << 31,)])
def test_a_huge_chunk_that_is_not_stored_takes_no_memory(device, tmp_path, shards, cached):
    zarr.create_array(tmp_path, shape=(4,), chunks=(1 << 30,), shards=shards, dtype="int64", fill_value=3)
    array = zg.open_array(tmp_path, device=device)
    with allocating_under(1 << 26):
        assert_same((array.cached(1 << 20) if cached else array)[1:], np.full(3, 3), device)


def test_gaps_that_are_fetched_count_towards_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "host_batch_bytes", 1 << 19)
    monkeypatch.setattr(zg.LocalStore, "gap_bytes", 1 << 18)  # as an object store's
    values = np.random.default_rng(0).integers(0, 256, (512, 1 << 14), "uint8")
    array = zg.create_array(tmp_path, data=values, chunks=(1, 512), shards=(128, 1 << 14), durable=False)
    with allocating_under(values.nbytes // 4):
        assert_same(array[:, 0], values[:, 0], "cpu")


def test_the_text_of_strings_counts_towards_a_batch(monkeypatch):
    monkeypatch.setattr(tuning, "host_batch_bytes", 1 << 19)
    values = np.full(8000, "x" * 1000, np.dtypes.StringDType())
    array = zg.create_array(None, data=values, chunks=(50,), shards=(8000,), compressors=None)
    with allocating_under(2 << 20):
        assert_same(array[::50], values[::50], "cpu")


@pytest.mark.parametrize("is_stored", [False, True])
def test_points_of_small_chunks_are_listed_a_few_at_a_time(is_stored):
    values = np.random.default_rng(0).integers(0, 1 + 255 * is_stored, (1024, 1024), "uint8")
    array, backwards = zg.create_array(None, data=values, chunks=(16, 16), shards=values.shape), np.arange(1024)[::-1]
    with allocating_under(24 << 20):
        assert_same(array.oindex[backwards, backwards], values[::-1, ::-1], "cpu")


def test_many_boxes_of_a_few_chunks_are_not_held_twice():
    values = np.random.default_rng(0).integers(0, 256, (16, 64, 64), "uint8")
    array, planes = zg.create_array(None, data=values, chunks=(1, 64, 64)), np.arange(8000) % 16
    out = np.empty((len(planes), 1, 64, 64), "uint8")
    with allocating_under(out.nbytes // 3):
        array.read_boxes(planes[:, None] * [1, 0, 0], (1, 64, 64), out=out)
    assert_same(out, values[planes, None], "cpu")
