"""A chunk that several names or views want is decoded once."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import joined, numbered, stored
from tests.values import assert_same
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_decoding import DeviceDecoder
from zarr_gpu.engine.timings import Seconds
from zarr_gpu.tuning import tuning


@pytest.fixture
def decoded(monkeypatch):
    """Counts of chunks, from either route."""
    counts = []

    def watch(owner, name, count):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.append(count(*args)) or real(*args))

    watch(CodecChain, "decode", lambda _, data, shape, *rest: len(shape) == 3)  # a shard's index has one axis more
    watch(CodecChain, "decode_into", lambda *_: 1)
    watch(CodecChain, "decode_many", lambda _, buffer, offsets, *rest: len(offsets))
    watch(DeviceDecoder, "decode", lambda _, work, rows, *rest: rows.count)
    return counts


@pytest.mark.parametrize("shards", [None, (6, 4, 4)])
def test_inputs_and_targets_share_their_chunks(device, decoded, shards, tmp_path):
    values = numbered(12, 4, 4, dtype="uint16", first=1)
    array = stored(values, (3, 2, 4), device, tmp_path, shards=shards)
    again = zg.open_array(tmp_path, device=device)
    arrays = {"past": zg.Cast(array, "float32", scale=2), "future": again.lazy[:, [3, 0]], "mean": array.lazy[:, 1, 2]}
    sampler = zg.Windows(arrays, {"past": [-1, 0], "future": [1, 2]}, positions=True)
    decoded.clear()
    (batch,) = zg.Loader(sampler, 9)
    assert sum(decoded) == 8
    times = np.array(batch["position"].tolist())
    assert_same(batch["past"], values[times[:, None] + [-1, 0]].astype("float32") * 2, device)
    assert_same(batch["future"], values[times[:, None] + [1, 2]][:, :, [3, 0]], device)
    assert_same(batch["mean"], values[times, 1, 2], device)


@pytest.mark.parametrize("kind", ["plain", "sharded", "cached", "decoded by the host"])
def test_overlapping_views_are_right_across_waves_and_absent_chunks(device, kind, monkeypatch):
    monkeypatch.setattr(tuning, "wave_bytes", 600)
    rng, values = np.random.default_rng(0), numbered(20, 18)
    values[4:12, :6] = 0
    array = stored(values, (4, 6), device, shards=(8, 12) if kind == "sharded" else None)
    if kind == "cached":
        array = array.cached(1 << 20, on="host")
        array[:9, 7:]
    elif kind == "decoded by the host":
        monkeypatch.setattr("zarr_gpu.engine.route.estimate_decoding", lambda *_: Seconds(host=0, device=1))
    keys = [np.s_[::-3, 2:], np.s_[5], np.s_[rng.integers(0, 20, 7), :8], np.s_[3:13, 4:9], np.s_[2:2], np.s_[19:, 17:]]
    for found, key in zip(zg.read_many([(array, key) for key in keys]), keys, strict=True):
        assert_same(found, values[key], device)


def test_a_handle_from_before_a_resize_is_read_by_its_own_grid(tmp_path):
    old = stored(numbered(8), (4,), path=tmp_path)
    new = zg.open_array(tmp_path, mode="r+")
    new.append(numbered(3, first=8))
    assert [values.tolist() for values in zg.read_many([old, new])] == [list(range(8)), list(range(11))]


def test_damage_to_a_shared_chunk_is_named(device, tmp_path):
    array = stored(numbered(8), (4,), device, tmp_path)
    (tmp_path / "c" / "1").write_bytes(b"damaged")
    with pytest.raises(zg.CorruptChunkError, match="c/1"):
        joined(zg.Loader(zg.Windows({"x": array, "y": array}, {"y": 1}), 7))
