"""`Array.cached`."""

import pickle
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.keys import basic_key
from tests.layouts import random_layout, random_values
from tests.reading.arrays import GZIP, ZSTD, GatedStore, by_zarr
from tests.values import assert_same, to_host
from zarr_gpu.engine.read import loop
from zarr_gpu.tuning import tuning

places = pytest.mark.parametrize("on", ["device", "host"])


@places
@pytest.mark.parametrize("layout", [{}, {"shards": (16, 32)}, {"compressors": [GZIP]}], ids=str)
def test_a_later_epoch_does_not_touch_the_store(device, tmp_path, on, layout):
    values = random_values(np.random.default_rng(0), (30, 60), "uint16")
    values[:16, :40] = 0
    by_zarr(tmp_path / "a", values, chunks=(8, 8), **layout)
    array = zg.open_array(tmp_path / "a", device=device).cached(1 << 20, on=on)
    for key in (np.s_[20:], np.s_[:, :9], ...):
        assert_same(array[key], values[key], device)
    shutil.rmtree(tmp_path / "a")
    assert_same(array[::-1], values[::-1], device)
    assert_same(array.read_boxes([[11, 35]], (9, 9)), values[None, 11:20, 35:44], device)


def test_a_later_epoch_moves_no_chunk_across_the_bus(gpu, machine, tmp_path):
    values = by_zarr(tmp_path, shape=(4, 20_000), chunks=(1, 20_000), compressors=[ZSTD])
    array = zg.open_array(tmp_path, device="cuda").cached(1 << 20)
    array[...]
    machine.reset_counters()
    found = array[...]
    assert machine.bytes_to_device + machine.bytes_to_host < 2000
    assert_same(found, values, "cuda")


@places
@pytest.mark.parametrize(("max_bytes", "kept"), [(0, 0), (900, 0), (5500, 5), (10**6, 20)])
def test_it_keeps_what_it_read_first_up_to_its_bound(device, tmp_path, on, max_bytes, kept):
    values = by_zarr(tmp_path, np.ones((20, 1000), "uint8"), chunks=(1, 1000), compressors=None)
    array = zg.open_array(tmp_path, device=device).cached(max_bytes, on=on)
    for key in (np.s_[:3], ..., ...):
        assert_same(array[key], values[key], device)
    zarr.open_array(tmp_path, mode="r+")[...] = 2
    assert to_host(array[:, 0]).tolist() == [1] * kept + [2] * (20 - kept)


@places
@pytest.mark.parametrize("seed", range(6))
def test_it_is_right_after_our_own_writes_through_any_handle(device, tmp_path, on, seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    plain = zg.create_array(tmp_path, name="a", durable=False, **layout)
    cached = zg.open_array(tmp_path / "a", mode="r+", device=device).cached(int(rng.choice([600, 10**6])), on=on)
    model = np.full(plain.shape, layout["fill_value"], plain.dtype)
    for writer in (plain, cached, plain, cached):
        assert_same(cached[...], model, device)
        key = basic_key(rng, model.shape)
        if writer is plain or rng.random() < 0.5:
            key = tuple(slice(rng.integers(size), None) for size in model.shape)
        try:
            writer[key] = model[key] = random_values(rng, model[key].shape, model.dtype)
        except IndexError:
            continue
    assert_same(cached[...], model, device)


@places
def test_it_follows_resizing_and_overwriting(device, tmp_path, on):
    values = np.arange(1, 37).reshape(6, 6)
    array = zg.create_array(tmp_path, name="a", data=values, chunks=(2, 2), device=device).cached(10**6, on=on)
    array[...]
    for axis in (0, 1):
        array.append(values, axis)
        values = np.concatenate([values, values], axis)
        assert_same(array[...], values, device)
    array.resize((3, 12))
    array.resize((12, 12))
    values[3:] = 0
    assert_same(array[...], values, device)
    zg.open_group(tmp_path, mode="w").create_array("a", data=-values, chunks=(2, 2))
    assert_same(array[...], -values, device)


@places
def test_damage_is_not_kept(device, tmp_path, on):
    values = by_zarr(tmp_path, shape=(400,), chunks=(100,))
    array, sound = zg.open_array(tmp_path, device=device).cached(10**6, on=on), (tmp_path / "c/2").read_bytes()
    (tmp_path / "c/2").write_bytes(sound[:-3])
    with pytest.raises(zg.CorruptChunkError, match="chunk c/2"):
        array[...]
    (tmp_path / "c/2").write_bytes(sound)
    assert_same(array[...], values, device)


def test_chunks_of_strings_are_kept_however_long(tmp_path):
    values = np.array([np.random.default_rng(0).bytes(3 << 20).hex(), "b"], np.dtypes.StringDType())
    array = zg.create_array(tmp_path / "a", data=values, chunks=(1,)).cached(1 << 24)
    array[...]
    shutil.rmtree(tmp_path / "a")
    assert_same(array[...], values, "cpu")


def test_a_pickled_cache_starts_empty(device, tmp_path):
    values = by_zarr(tmp_path, shape=(40_000,), chunks=(10_000,), compressors=None)
    array = zg.open_array(tmp_path, device=device).cached(10**6)
    array[...]
    assert len(pickle.dumps(array)) < 5000
    assert_same(pickle.loads(pickle.dumps(array))[...], values, device)


def test_its_size_may_be_written_as_a_float():
    array = zg.create_array(None, data=np.arange(4), device="cpu")
    assert array.cached(1e9)[...].tolist() == [0, 1, 2, 3]
    for wrong in "1GB", 0.5, float("inf"):
        with pytest.raises(TypeError, match="max_bytes must be a whole number of bytes"):
            array.cached(wrong)


@places
def test_a_chunk_that_an_old_index_lacks_is_not_kept_as_fill(device, tmp_path, on, monkeypatch):
    monkeypatch.setattr("zarr_gpu.stores.local.files._TICK_NS", 0)  # so that the index of a new shard is kept
    array = zg.create_array(tmp_path, shape=(12,), chunks=(4,), shards=(12,), dtype="uint8", device=device)
    hot = array.cached(1 << 20, on=on)
    array[4:] = 1
    hot[...]
    array[:8] = 2
    for _ in range(2):
        assert_same(hot[...], np.repeat(np.uint8([2, 2, 1]), 4), device)


@places
def test_a_shard_that_a_read_holds_open_is_not_kept_after_a_write(device, tmp_path, on, monkeypatch):
    array = zg.create_array(tmp_path, data=np.ones(12), chunks=(4,), shards=(12,), device=device)
    hot, split_by_cache, values = array.cached(1 << 20, on=on), loop.split_by_cache, iter([1, 2])

    def write_first(*arguments):
        array[...] = next(values)
        return split_by_cache(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "split_by_cache", write_first)
        patch.setattr(tuning, "small_job_bytes", 0)
        zg.read_many([(hot, np.s_[:4]), (hot, np.s_[4:])])
    assert_same(hot[...], np.full(12, 2.0), device)


def test_it_sees_writes_on_either_side_of_a_link(tmp_path):
    zg.create_array(tmp_path / "elsewhere", data=np.ones(4))
    group = zg.open_group(tmp_path / "group", mode="w")
    (tmp_path / "group/a").symlink_to(tmp_path / "elsewhere")
    writers = group["a"], zg.open_array(tmp_path / "group/a", mode="r+")
    readers = [array.cached(1 << 20) for array in writers]
    for value, writer in enumerate(writers * 2):
        writer[...] = value
        assert [reader[0] for reader in readers] == [value] * 2


def half_cached(device, on):
    """A writer, a reader that has kept half of their one shard, and their store."""
    store = GatedStore()
    array = zg.create_array(store, data=np.ones(8), chunks=(4,), shards=(8,), device=device)
    hot = array.cached(1 << 20, on=on)
    hot[:4]
    return array, hot, store


@places
def test_a_write_during_a_read_does_not_mix_kept_chunks_with_new_ones(device, on):
    array, hot, store = half_cached(device, on)
    for shelf in hot._context.cache._slab_caches.values():
        shelf.is_full = True
    store.fetches, store.on_fetch = 0, lambda: store.fetches == 1 and array.__setitem__(..., 2)
    assert_same(hot[...], np.full(8, 2.0), device)


@places
def test_a_read_during_a_write_does_not_mix_kept_chunks_with_new_ones(device, on, monkeypatch):
    (array, hot, store), found = half_cached(device, on), []
    writing = store.writing

    @contextmanager
    def reading_around(durable):
        found.append(hot[:4])
        with writing(durable) as writer:
            yield writer
        found.append(hot[...])

    monkeypatch.setattr(store, "writing", reading_around)
    array[...] = 2
    assert [to_host(values).tolist() for values in found] == [[1] * 4, [2] * 8]
