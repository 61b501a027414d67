"""Writes of many small chunks, which are painted, merged and encoded together."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.keys import numpy_key, outer_key, outer_oracle
from tests.values import assert_same
from tests.writing.support import WatchedStore, assert_others_read, create, objects_in

LAYOUTS = [
    {"chunks": (2, 3, 2)},
    {"chunks": (2, 3, 2), "zarr_format": 2, "order": "F", "dtype": ">u2", "compressors": None},
    {"chunks": (2, 3, 2), "shards": (12, 15, 8), "compressors": "blosc"},
    {"chunks": (1, 2, 2), "shards": (24, 20, 10), "dtype": "float32", "compressors": None},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_selections_follow_numpy(tmp_path, layout, seed):
    rng, array = np.random.default_rng(seed), create(tmp_path, shape=(23, 19, 9), fill_value=3, **layout)
    model = np.full(array.shape, 3, array.dtype)
    points = tuple(rng.integers(0, 9, (3, 900)))
    keys = [np.s_[::-3, None, 1:], points, np.s_[4], rng.random(model.shape) < 0.5, np.s_[:, points[0], ::2], ...]
    for key in [*keys[seed:], *keys[:seed], *(numpy_key(rng, model.shape) for _ in range(4))]:
        shape = np.shape(model[key])
        model[key] = array[key] = np.where(rng.random(shape) < rng.random() ** 3, rng.integers(0, 99, shape), 3)
        assert_same(array[...], model, "cpu")
    key = outer_key(rng, model.shape)
    places = outer_oracle(np.arange(model.size).reshape(model.shape), key)
    array.oindex[key] = values = rng.integers(0, 99, np.shape(places))
    model.put(places, values)
    assert_others_read(tmp_path, model)


def test_record_fields():
    dtype = np.dtype([("id", "u1"), ("at", "f4", (2,)), ("tag", "S2")])
    array = create(None, shape=200, chunks=4, dtype=dtype, zarr_format=2)
    model, values = np.zeros(200, dtype), np.arange(400).reshape(200, 2)
    array["at", ::-1] = model["at"][::-1] = values
    array["tag", ::3] = model["tag"][::3] = b"ab"
    array["id", values[:100, 0]] = model["id"][values[:100, 0]] = values[:100, 1]
    assert_same(array[...], model, "cpu")


def test_a_view_that_repeats_items_keeps_their_last_values():
    array, values = create(None, shape=40, chunks=2, shards=40), np.arange(120).reshape(3, 40)
    array.lazy[None][[0, 0, 0]] = values
    assert array[...].tolist() == values[-1].tolist()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_one_value_is_stored_as_an_array_of_it_is(tmp_path, layout):
    for name, values in ("one", 7), ("many", np.full((22, 19, 9), 7)):
        create(tmp_path / name, shape=(23, 19, 9), fill_value=3, **layout)[1:] = values
    assert objects_in(tmp_path / "one") == objects_in(tmp_path / "many")


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-1], np.s_[1000:-1000]], ids=repr)
@pytest.mark.parametrize("stride", [1, -1, 2])
def test_chunks_that_lie_whole_in_the_values(device, tmp_path, key, stride):
    array = create(tmp_path, device, shape=1 << 21, chunks=1 << 15, shards=1 << 20, compressors=None)
    model = np.zeros(array.shape, "uint16")
    values = np.random.default_rng(0).integers(0, 1 << 16, abs(stride) * len(model[key]), "uint16")
    array[key], model[key] = values[::stride], values[::stride]
    assert_others_read(tmp_path, model)


@pytest.mark.parametrize("before", [0, 5], ids=["absent", "stored"])
def test_chunks_that_change_after_they_were_read_are_merged_again(before):
    store = WatchedStore()
    array = create(store, data=np.full((2, 400), before, "uint16"), chunks=(2, 2))

    def write_other_row(key):
        store.before_change = lambda key: None
        zg.open_array(store, mode="r+")[1] = 9

    store.before_change = write_other_row
    array[0] = 7
    assert array[...].tolist() == [[7] * 400, [9] * 400]


@pytest.mark.parametrize("shards", [None, 1600])
@pytest.mark.parametrize("damage", [b"?", bytes(1 << 17)], ids=["torn", "too large"])
def test_damage_among_many_chunks_is_named(tmp_path, shards, damage):
    array = create(tmp_path, data=np.ones(1600, "uint16"), chunks=4, shards=shards, compressors="crc32c")
    file = tmp_path / ("c/0" if shards else "c/7")
    data = file.read_bytes()
    file.write_bytes(data[:84] + damage[:1] + data[85:] if shards else damage)
    with pytest.raises(zg.CorruptChunkError, match=r"chunk (c/7|\(7,\)):"):
        array[::2] = 3
