"""Damaged chunks raise with their key on every route, and the next read works."""

import struct
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
import zstandard

import zarr_gpu as zg
from tests.layouts import codec
from tests.reading.arrays import BLOSC, BYTES, CRC32C, GZIP, ZSTD, by_tensorstore, by_zarr, shard_of
from tests.values import assert_same

LAYOUTS = {
    "raw": {"compressors": None},
    "zstd": {"compressors": [ZSTD]},
    "crc32c": {"compressors": [ZSTD, CRC32C]},
    "lz4": {"compressors": {"id": "lz4"}, "zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "blosc-lz4": {"compressors": [BLOSC]},
    "blosc-zstd": {"compressors": [codec("blosc", **BLOSC["configuration"] | {"cname": "zstd"})]},
    "gzip": {"compressors": [GZIP]},
}


def chunk_file(root, name):
    return next(root.glob(f"**/{name}"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cut_empty_short_and_long_chunks(device, tmp_path, layout):
    values = by_zarr(tmp_path / "a", shape=(3, 600), chunks=(1, 600), **LAYOUTS[layout])
    for name, length in {"short": 598, "long": 602}.items():
        by_zarr(tmp_path / name, shape=(2, length), chunks=(1, length), **LAYOUTS[layout])
    array, file = zg.open_array(tmp_path / "a", device=device), chunk_file(tmp_path / "a", "1/0")
    sound, others = file.read_bytes(), [chunk_file(tmp_path / name, "1/0").read_bytes() for name in ("short", "long")]
    for damaged in (b"", sound[:1], sound[: len(sound) // 2], sound[:-1], *others):
        file.write_bytes(damaged)
        with pytest.raises(zg.CorruptChunkError, match=r"/a, chunk (c/)?1/0: "):
            array[...]
    assert_same(array[::2], values[::2], device)
    file.write_bytes(sound)
    assert_same(array[...], values, device)


@pytest.mark.parametrize("compressors", [[CRC32C], [ZSTD, CRC32C], [codec("zstd", level=3, checksum=True)]], ids=str)
def test_checksums_are_verified(device, tmp_path, compressors):
    by_zarr(tmp_path, np.random.default_rng(0).integers(0, 256, 900, "uint8"), chunks=(300,), compressors=compressors)
    stored = bytearray((tmp_path / "c/2").read_bytes())
    stored[100] ^= 1
    (tmp_path / "c/2").write_bytes(stored)
    with pytest.raises(zg.CorruptChunkError, match="chunk c/2: "):
        zg.open_array(tmp_path, device=device)[...]


@pytest.mark.parametrize("place", [4, 8, 12, 16], ids=["size", "block size", "stored size", "block offset"])
@pytest.mark.parametrize("value", [0, 2**31 - 1, 2**32 - 1])
def test_bad_blosc_headers(device, tmp_path, place, value):
    by_zarr(tmp_path, shape=(2000,), chunks=(2000,), compressors=[BLOSC])
    stored = bytearray((tmp_path / "c/0").read_bytes())
    struct.pack_into("<I", stored, place, value)
    (tmp_path / "c/0").write_bytes(stored)
    with pytest.raises(zg.CorruptChunkError, match="chunk c/0: "):
        zg.open_array(tmp_path, device=device)[...]


@pytest.mark.parametrize("key", [..., np.s_[250:]], ids=["whole shards", "part of one"])
@pytest.mark.parametrize(
    "entry", [(10**6, 5), (0, 10**6), (2**64 - 1, 5), (5, 2**64 - 1), (2**63, 2**63), (0, 0), "cut", "empty"], ids=str
)
def test_bad_shard_indexes(device, tmp_path, key, entry):
    values = np.arange(400, dtype="uint16")
    by_tensorstore(tmp_path, values, [200], [shard_of([50], BYTES, ZSTD, index_codecs=[BYTES])])
    array, sound = zg.open_array(tmp_path, device=device), (tmp_path / "c/1").read_bytes()
    damaged = sound[: 20 * (entry == "cut")] if isinstance(entry, str) else sound[:-16] + struct.pack("<QQ", *entry)
    (tmp_path / "c/1").write_bytes(damaged)
    with pytest.raises(zg.CorruptChunkError, match="shard c/1"):
        array[key]
    assert_same(array[:200], values[:200], device)


def test_a_bad_index_is_not_held_against_its_repair(device):
    objects, values = {}, np.arange(400, dtype="uint16")
    layout = {"serializer": shard_of([50], BYTES, index_codecs=[BYTES]), "compressors": None}
    array = zg.create_array(zg.MemoryStore(objects), data=values, chunks=(400,), device=device, **layout)
    sound = objects["c/0"]
    objects["c/0"] = sound[:-16] + struct.pack("<QQ", 0, 101)
    with pytest.raises(zg.CorruptChunkError, match="101 bytes are stored"):
        array[50:]
    objects["c/0"] = sound
    assert_same(array[50:], values[50:], device)


@pytest.mark.parametrize("cached", [False, True])
def test_a_shard_of_zeros(device, tmp_path, cached):
    by_tensorstore(tmp_path, np.ones(64, "uint8"), [64], [shard_of([4], BYTES, ZSTD, index_codecs=[BYTES])])
    (tmp_path / "c/0").write_bytes(bytes(500))
    array = zg.open_array(tmp_path, device=device)
    with pytest.raises(zg.CorruptChunkError, match=r"shard c/0, .*is empty"):
        (array.cached(1 << 20) if cached else array)[...]


@pytest.mark.parametrize(("place", "message"), [(-10, "shard c/0/1: .*crc32c"), (0, r"shard c/0/1, chunk \(0, 0\): ")])
def test_damage_in_a_shard_names_the_shard_and_chunk(device, tmp_path, place, message):
    by_zarr(tmp_path, shape=(20, 40), chunks=(10, 10), shards=(20, 20))
    stored = bytearray((tmp_path / "c/0/1").read_bytes())
    stored[place] ^= 1
    (tmp_path / "c/0/1").write_bytes(stored)
    with pytest.raises(zg.CorruptChunkError, match=message):
        zg.open_array(tmp_path, device=device)[...]


@pytest.mark.parametrize("kind", ["huge file", "bomb"])
def test_damage_takes_no_more_memory_than_the_chunk(device, tmp_path, kind):
    by_zarr(tmp_path, shape=(2, 50_000), chunks=(1, 50_000))
    array = zg.open_array(tmp_path, device=device)
    array[0]
    with (tmp_path / "c/1/0").open("wb") as file:
        file.truncate(1 << 36) if kind == "huge file" else file.write(numcodecs.Zstd().encode(bytes(1 << 27)))
    tracemalloc.start()
    try:
        with pytest.raises(zg.CorruptChunkError, match="c/1/0"):
            array[1]
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.host_fallback
def test_the_host_reads_sound_chunks_that_the_device_declines(device, tmp_path):
    values = by_zarr(tmp_path, shape=(4, 300), chunks=(1, 300))
    frames = b"".join(numcodecs.Zstd().encode(values[1, i : i + 2]) for i in range(0, 300, 2))
    (tmp_path / "c/1/0").write_bytes(frames)
    skippable = struct.pack("<II", 0x184D2A50, 50_000) + bytes(50_000)
    (tmp_path / "c/2/0").write_bytes(skippable + (tmp_path / "c/2/0").read_bytes())
    assert_same(zg.open_array(tmp_path, device=device)[...], values, device)


def test_only_a_definite_not_found_is_fill(device, tmp_path):
    values = by_zarr(tmp_path, shape=(30,), chunks=(10,), fill_value=99)
    (tmp_path / "c/1").unlink()
    values[10:20] = 99
    assert_same(zg.open_array(tmp_path, device=device)[...], values, device)
    (tmp_path / "c/1").mkdir()
    with pytest.raises(zg.StoreError, match="c/1"):
        zg.open_array(tmp_path, device=device)[...]


@pytest.mark.parametrize("shards", [None, (20,)])
@pytest.mark.parametrize("absent", [np.s_[10:20], np.s_[20:]], ids=["chunk", "shard"])
def test_missing_chunks_can_be_an_error(device, tmp_path, shards, absent):
    values = by_zarr(tmp_path, np.arange(1, 41), chunks=(10,), shards=shards)
    zarr.open_array(tmp_path, mode="r+")[absent] = 0
    array = zg.open_array(tmp_path, device=device, missing="raise")
    assert_same(array[:10], values[:10], device)
    for key in (..., np.s_[5:25]):
        with pytest.raises(zg.NodeNotFoundError, match=r'c/\d.*missing="raise"'):
            array[key]


@pytest.mark.host_fallback
def test_a_streamed_zstd_frame_with_a_long_window(device, tmp_path):
    values = by_zarr(tmp_path, shape=(300,), chunks=(300,))
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    (tmp_path / "c/0").write_bytes(stream.compress(values.tobytes()) + stream.flush())
    assert_same(zg.open_array(tmp_path, device=device)[...], values, device)
