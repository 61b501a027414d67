"""Which objects a write stores, deletes, reads and leaves alone."""

import numpy as np
import pytest

import zarr_gpu as zg
from tests.values import assert_same
from tests.writing.support import (
    BYTES,
    WatchedStore,
    assert_others_read,
    create,
    declare,
    objects_in,
    open_with_zarr,
    put_on,
    regular,
    shard_entries,
    sharding,
)

SHARDS = pytest.mark.parametrize("shards", [None, (8,)], ids=["chunks", "shards"])


@SHARDS
def test_chunks_of_fill_are_not_stored_and_their_old_versions_go(device, tmp_path, shards):
    array = create(tmp_path, device, shape=15, chunks=4, shards=shards, fill_value=7)
    array[...] = put_on(device, np.arange(15, dtype="uint16"))
    array[8:] = put_on(device, np.full(7, 7, "uint16"))
    assert sorted(objects_in(tmp_path)) == (["c/0"] if shards else ["c/0", "c/1"])
    array[:3], array[3:7] = 7, 7
    assert not objects_in(tmp_path)


@pytest.mark.parametrize("chunk_items", [1, 5, 4099, 70_001])
@pytest.mark.parametrize(
    ("fill", "other"),
    [(np.float32(0), np.float32(-0.0)), (np.float32("nan"), np.uint32(0x7FC00001).view("f4"))],
    ids=["zero", "nan"],
)
def test_fill_is_told_by_its_bits(device, tmp_path, chunk_items, fill, other):
    values = np.full((3, chunk_items), fill)
    values[1, 0] = values[2, -1] = other
    array = create(tmp_path, device, shape=values.shape, chunks=(1, chunk_items), dtype="float32", fill_value=fill)
    array[...] = put_on(device, values)
    assert sorted(objects_in(tmp_path)) == ["c/1/0", "c/2/0"]
    assert_same(open_with_zarr(tmp_path)[...], values, "cpu")


@pytest.mark.parametrize("keywords", [{"write_empty_chunks": True}, {"zarr_format": 2, "fill_value": None}], ids=str)
def test_chunks_of_fill_are_stored_when_asked_for_or_when_there_is_no_fill_value(device, tmp_path, keywords):
    create(tmp_path, device, shape=8, chunks=4, **keywords)[:6] = put_on(device, np.zeros(6, "uint16"))
    assert len(objects_in(tmp_path)) == 2


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<c16", "S3"])
def test_edge_chunks_are_padded_with_fill(device, tmp_path, dtype):
    values, expected = np.arange(35).reshape(5, 7).astype(dtype), np.full((3, 5), 99).astype(dtype)
    keywords = {"chunks": (3, 5), "dtype": dtype, "fill_value": expected.item(0), "compressors": None}
    array = create(tmp_path, device, shape=(5, 7), zarr_format=2, **keywords)
    array[...] = values if dtype == "S3" else put_on(device, values)
    expected[:2, :2] = values[3:, 5:]
    assert objects_in(tmp_path)["1.1"] == expected.tobytes()


@SHARDS
@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-1], [*range(13), 3, 3], np.ones(13, bool)], ids=repr)
def test_a_write_that_covers_objects_does_not_read_them(device, shards, key):
    store = WatchedStore()
    array = create(store, device, shape=13, chunks=4, shards=shards)
    store.objects.update({f"c/{number}": b"torn" for number in range(4)})
    store.updated.clear()
    array[key] = 5
    assert (store.updated, np.asarray(array).tolist()) == ([], [5] * 13)


@SHARDS
def test_repeated_indices_do_not_count_as_covering(device, shards):
    array = create(None, device, data=np.full(8, 9, "uint16"), chunks=4, shards=shards)
    array[[0, 1, 1, 3, 4, 5, 6, 7]] = 1
    assert np.asarray(array).tolist() == [1, 1, 9, 1, 1, 1, 1, 1]


def test_a_partial_write_keeps_the_bytes_of_other_chunks(device, tmp_path):
    array = create(tmp_path, device, shape=400, chunks=100, shards=400, compressors="crc32c")
    open_with_zarr(tmp_path, "r+")[...] = np.arange(400)
    shard = bytearray(objects_in(tmp_path)["c/0"])
    for entry in (0, 1):  # damaged, so that decoding either would fail
        shard[shard.index(shard_entries(shard, 4)[entry])] ^= 1
    (tmp_path / "c/0").write_bytes(shard)
    array[100:250] = put_on(device, np.ones(150, "uint16"))
    before, after = shard_entries(shard, 4), shard_entries(objects_in(tmp_path)["c/0"], 4)
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, False, True]
    assert open_with_zarr(tmp_path)[100:].tolist() == [1] * 150 + list(range(250, 400))


def test_a_shard_is_the_same_however_its_writes_were_cut(tmp_path):
    values = np.random.default_rng(0).integers(1, 9, (300, 1000), "uint16")
    whole, pieces = (
        create(tmp_path / name, shape=values.shape, chunks=(10, 100), shards=values.shape) for name in "ab"
    )
    whole[...] = values
    for key in (np.s_[155:], np.s_[:155, 333:], np.s_[:155, :333]):
        pieces[key] = values[key]
    assert objects_in(tmp_path / "a") == objects_in(tmp_path / "b")
    assert_others_read(tmp_path / "a", values)


@pytest.mark.parametrize(
    ("shards", "damage", "message"),
    [
        (None, lambda data: b"", "chunk c/1: is empty"),
        (None, lambda data: data[:-1], "chunk c/1: crc32c"),
        (None, lambda data: bytes(1 << 20), "chunk c/1: is larger than"),
        ((8,), lambda data: data[:9], "shard c/1: has 9 bytes"),
        ((8,), lambda data: data[:-5] + b"?" + data[-4:], "shard c/1: shard index crc32c"),
        ((8,), lambda data: data[10:], "shard c/1: shard index puts"),
        ((8,), lambda data: b"?" + data[1:], r"shard c/1, chunk \(0,\): crc32c"),
    ],
)
def test_damage_found_while_merging_is_named_and_left_as_it_is(device, tmp_path, shards, damage, message):
    array = create(tmp_path, device, data=np.arange(16, dtype="uint16"), chunks=4 if shards else 8, shards=shards)
    (tmp_path / "c/1").write_bytes(damage(objects_in(tmp_path)["c/1"]))
    before = objects_in(tmp_path)
    with pytest.raises(zg.CorruptChunkError, match=f"{tmp_path.name}, {message}"):
        array[9:] = 1
    assert objects_in(tmp_path) == before


def test_a_covered_inner_shard_is_not_decoded(device, tmp_path):
    array = declare(tmp_path, (16,), regular(16), [sharding((8,), [sharding((4,), [BYTES], "start")])], device)
    array[...] = np.arange(16)
    (tmp_path / "c/0").write_bytes(b"?" + objects_in(tmp_path)["c/0"][1:])
    array[:8] = 1
    assert_others_read(tmp_path, [1] * 8 + list(range(8, 16)))


@pytest.mark.parametrize("shards", [None, (8,), (32,)], ids=["chunks", "edge shard", "partly written shard"])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_covering_an_edge_by_a_stale_shape_keeps_what_was_appended(device, shards, moment):
    store = WatchedStore()
    stale = create(store, device, data=np.ones(10, "uint16"), chunks=4, shards=shards)

    def append(key):
        store.before_change = lambda key: None
        zg.open_array(store, mode="r+").append([7, 8, 9])

    store.before_change = append
    if moment == "before":
        append(None)
    stale[8:] = put_on(device, np.array([2, 2], "uint16"))
    assert zg.open_array(store)[...].tolist() == [1] * 8 + [2, 2, 7, 8, 9]


def test_chunks_too_large_for_their_codec_are_refused_at_creation(tmp_path):
    with pytest.raises(zg.UnsupportedError, match="blosc"):
        create(tmp_path / "a", shape=1 << 31, chunks=1 << 30, compressors="blosc")
    assert not (tmp_path / "a").exists()
