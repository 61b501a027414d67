"""Only the wanted part of a large chunk is fetched and decoded, and the values and errors are those of the whole."""

import os
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import zarr
import zstandard
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import zarr_gpu as zg
from tests.keys import basic_key, numpy_key, outer_key, outer_oracle
from tests.reading.random_arrays import SlowStore, pick
from tests.stores.http_server import serve
from tests.values import assert_same
from zarr_gpu.stores.local import files
from zarr_gpu.stores.local.reader import LocalReader
from zarr_gpu.tuning import tuning

BLOCK_BYTES = 512
CODECS = {
    "none": [],
    "blosc-lz4": [BloscCodec(cname="lz4", shuffle="shuffle")],
    "blosc-zstd": [BloscCodec(cname="zstd", shuffle="bitshuffle", blocksize=BLOCK_BYTES)],
    "blosc-copied": [BloscCodec(clevel=0)],
    "blosc, crc32c": [BloscCodec(cname="zstd", shuffle="shuffle", blocksize=BLOCK_BYTES), Crc32cCodec()],
    "zstd": [ZstdCodec()],
    "zstd with a checksum": [ZstdCodec(checksum=True)],
    "gzip": [GzipCodec()],
    "gzip, crc32c": [GzipCodec(), Crc32cCodec()],
    "crc32c": [Crc32cCodec()],
}
CHECKED = ["blosc, crc32c", "zstd with a checksum", "gzip", "gzip, crc32c", "crc32c"]
VALUES = np.random.default_rng(0).integers(0, 50, (16, 16, 32)).astype("uint16")


@pytest.fixture
def small(monkeypatch):
    """Chunks of a few KiB pass for large ones."""
    sizes = {"small_chunk_bytes": 0, "span_step_bytes": 256, "span_gap_bytes": 16, "codec_block_bytes": BLOCK_BYTES}
    for name, value in sizes.items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(zg.LocalStore, "gap_bytes", 16)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each range that is fetched."""
    sizes, fetch = [], LocalReader.fetch

    def watched(*arguments):
        sizes.extend((answers := fetch(*arguments)).size.tolist())
        return answers

    monkeypatch.setattr(LocalReader, "fetch", watched)
    return sizes


def one_chunk(path, name, values=VALUES):
    zarr.create_array(path, data=values, chunks=values.shape, compressors=CODECS[name])
    return path.joinpath("c", *"0" * values.ndim)


@pytest.mark.parametrize("name", CODECS)
def test_random_selections_of_random_layouts(name, device, tmp_path, small, monkeypatch):
    rng = np.random.default_rng(list(CODECS).index(name))
    for case in range(4 if device == "cpu" else 1):
        chunks = rng.integers((5, 5, 9), (12, 12, 30))
        values = rng.integers(1, 50, rng.integers(chunks, 2 * chunks + 3)).astype(pick(rng, ["u1", "i2", "f8"]))
        values[tuple(map(slice, chunks))] *= case % 2
        layout = {"chunks": chunks.tolist(), "shards": pick(rng, [None, tuple((chunks * (2, 1, 2)).tolist())])}
        layout |= {"filters": [TransposeCodec(order=rng.permutation(3).tolist())], "compressors": CODECS[name]}
        serializer = BytesCodec(endian=pick(rng, ["little", "big"]))
        zarr.create_array(path := tmp_path / str(case), data=values, serializer=serializer, **layout)
        monkeypatch.setattr(tuning, "thread_bytes", pick(rng, [1, 1 << 17]))
        array = zg.open_array(pick(rng, [path, path, SlowStore(path)]), device=device)
        array = array.cached(1 << 20) if case == 3 else array
        for _ in range(8 if device == "cpu" else 3):
            for key in basic_key(rng, values.shape), numpy_key(rng, values.shape):
                assert_same(array[key], values[key], device)
            key = outer_key(rng, values.shape)
            assert_same(array.oindex[key], outer_oracle(values, key), device)
            corners = rng.integers(0, np.array(values.shape) - 2, (3, 3))
            boxes = [tuple(slice(at, at + 2) for at in corner) for corner in corners]
            assert_same(array.read_boxes(corners, (2, 2, 2)), np.stack([values[box] for box in boxes]), device)
            for found, box in zip(zg.read_many([array.lazy[box] for box in boxes]), boxes, strict=True):
                assert_same(found, values[box], device)


@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz", "zlib"])
@pytest.mark.parametrize("shuffle", ["shuffle", "bitshuffle"])
def test_each_block_of_a_real_frame_with_a_short_last_one(cname, shuffle, tmp_path):
    values = np.random.default_rng(1).integers(0, 9, (7, 50_021)).astype("uint32")
    zarr.create_array(tmp_path, data=values, chunks=values.shape, compressors=BloscCodec(cname=cname, shuffle=shuffle))
    array = zg.open_array(tmp_path)
    for key in *range(7), np.s_[-1, -5:], np.s_[::3, 7], np.s_[...]:
        assert_same(array[key], values[key], "cpu")


def test_blocks_may_be_stored_in_any_order(device, tmp_path, small):
    path = one_chunk(tmp_path, "blosc-zstd")
    frame, count = path.read_bytes(), VALUES.nbytes // BLOCK_BYTES
    offsets = [*struct.unpack_from(f"<{count}i", frame, 16), len(frame)]
    body, moved = b"", [0] * count
    for block in np.random.default_rng(0).permutation(count):
        moved[block], body = offsets[0] + len(body), body + frame[offsets[block] : offsets[block + 1]]
    path.write_bytes(frame[:16] + struct.pack(f"<{count}i", *moved) + body)
    assert_same(zarr.open_array(tmp_path)[...], VALUES, "cpu")
    for plane in range(16):
        assert_same(zg.open_array(tmp_path, device=device)[plane], VALUES[plane], device)


def test_only_the_wanted_bytes_of_an_uncompressed_chunk_are_fetched(device, tmp_path, small, fetched):
    one_chunk(tmp_path, "none")
    array = zg.open_array(tmp_path, device=device)
    assert_same(array[5], VALUES[5], device)
    assert fetched == [VALUES[5].nbytes]
    said = array.explain(5)
    assert (said.partial_chunks, said.stored_bytes, said.decoded_bytes) == (1, 1024, 1024)
    assert "1 decoded in part" in str(said)
    assert array.explain().partial_chunks == 0


def test_a_remote_chunk_takes_no_second_request(tmp_path, small, fetched, monkeypatch):
    monkeypatch.setattr(SlowStore, "serves_parts", True)
    for name in "none", "blosc-zstd":
        size = one_chunk(tmp_path / name, name).stat().st_size
        fetched.clear()
        assert_same(zg.open_array(SlowStore(tmp_path / name))[2:6, 3], VALUES[2:6, 3], "cpu")
        assert fetched == [3 * 1024 + 64 if name == "none" else size]


def test_of_a_large_frame_only_the_header_and_the_wanted_blocks_are_fetched(tmp_path, fetched):
    values = np.random.default_rng(0).integers(0, 4000, (64, 128, 128)).astype("uint16")
    size = one_chunk(tmp_path, "blosc-lz4", values).stat().st_size
    assert_same(zg.open_array(tmp_path)[20], values[20], "cpu")
    assert sum(fetched) < size / 6


@pytest.mark.parametrize("name", ["blosc-zstd", "zstd"])
def test_what_is_not_wanted_is_not_decoded(name, device, tmp_path, small):
    """Damage that no checksum covers shows where decoding has been."""
    if (name, device) == ("zstd", "cuda"):
        pytest.skip("the GPU decodes all blocks of a zstd frame at once")
    values = np.random.default_rng(0).integers(0, 50, (4, 1 << 16 if name == "zstd" else 512)).astype("uint16")
    path = one_chunk(tmp_path, name, values)
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    array = zg.open_array(tmp_path, device=device)
    assert_same(array[0], values[0], device)
    with pytest.raises(zg.CorruptChunkError, match="c/0/0"):
        array[3]


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("change", ["cut", "emptied", "of another size"])
def test_a_cut_chunk_is_an_error_whichever_part_is_read(name, change, device, tmp_path, small):
    path = one_chunk(tmp_path / "a", name)
    other = one_chunk(tmp_path / "b", name, np.concatenate([VALUES, VALUES[:1]])).read_bytes()
    path.write_bytes({"cut": path.read_bytes()[:-1], "emptied": b""}.get(change, other))
    with pytest.raises(zg.CorruptChunkError, match="c/0/0/0"):
        zg.open_array(tmp_path / "a", device=device)[0]


@pytest.mark.parametrize("name", CHECKED)
def test_a_checksum_is_verified_whichever_part_is_read(name, device, tmp_path, small):
    path = one_chunk(tmp_path, name)
    stored = bytearray(path.read_bytes())
    stored[-30] ^= 1
    path.write_bytes(stored)
    with pytest.raises(zg.CorruptChunkError, match="c/0/0/0"):
        zg.open_array(tmp_path, device=device)[0]


def test_a_checksum_that_the_metadata_does_not_mention_is_verified(tmp_path, small):
    frame = bytearray(zstandard.ZstdCompressor(write_checksum=True).compress(VALUES.tobytes()))
    frame[-1] ^= 1
    one_chunk(tmp_path, "zstd").write_bytes(frame)
    with pytest.raises(zg.CorruptChunkError, match="checksum"):
        zg.open_array(tmp_path)[0]


@pytest.mark.host_fallback
@pytest.mark.parametrize("name", ["blosc-zstd", "blosc-lz4", "zstd"])
def test_fuzzed_chunks_give_an_error_or_agree_with_the_whole(name, device, tmp_path, small):
    path, rng = one_chunk(tmp_path, name), np.random.default_rng(2)
    original, array = path.read_bytes(), zg.open_array(tmp_path, device=device)
    for _ in range(150 if device == "cpu" else 10):
        stored, plane = bytearray(original), int(rng.integers(16))
        stored[rng.integers(pick(rng, [16, 150, len(stored)]))] = rng.integers(256)
        path.write_bytes(stored)
        whole = None
        with suppress(zg.CorruptChunkError):
            whole = array.with_device("cpu")[...]
        if whole is None:
            with suppress(zg.CorruptChunkError):
                assert array[plane].shape == VALUES[plane].shape
        else:
            assert_same(array[plane], whole[plane], device)


def test_a_chunk_that_is_replaced_after_its_header_was_read_is_old_or_new(tmp_path, small, monkeypatch):
    path, new = one_chunk(tmp_path / "a", "blosc-zstd"), one_chunk(tmp_path / "b", "blosc-zstd", VALUES // 7)
    fetch = LocalReader.fetch

    def replacing(*arguments):
        answers = fetch(*arguments)
        if new.exists():
            new.replace(path)
        return answers

    monkeypatch.setattr(files, "descriptor_limit", lambda: 0)  # so that the read cannot hold the old file open
    monkeypatch.setattr(LocalReader, "fetch", replacing)
    assert_same(zg.open_array(tmp_path / "a")[9], VALUES[9] // 7, "cpu")


@pytest.mark.parametrize("name", ["none", "blosc-zstd"])
def test_a_missing_chunk_is_the_fill_value_or_an_error(name, device, tmp_path, small):
    one_chunk(tmp_path, name).unlink()
    assert not zg.open_array(tmp_path, device=device)[3].any()
    with pytest.raises(zg.NodeNotFoundError, match="c/0/0/0"):
        zg.open_array(tmp_path, device=device, missing="raise")[3]


def test_all_cores_share_one_large_frame(tmp_path, monkeypatch):
    from zarr_gpu.codecs import blosc

    values, runs = np.arange(1 << 20, dtype="uint32"), []
    one_chunk(tmp_path, "blosc-lz4", values)
    parallel_map = blosc.parallel_map
    monkeypatch.setattr("zarr_gpu.engine.read.host.core_share", lambda: 4)
    monkeypatch.setattr(blosc, "parallel_map", lambda *given: (runs.append(given[1:]), parallel_map(*given)))
    assert_same(zg.open_array(tmp_path)[...], values, "cpu")
    assert [(len(parts), threads) for parts, threads in runs] == [(4, 4)]


@pytest.mark.parametrize("name", ["none", "blosc-zstd"])
def test_parts_come_from_memory_and_from_a_server(name, tmp_path, small, monkeypatch):
    monkeypatch.setattr("zarr_gpu.stores.remote.store.RemoteStore.gap_bytes", 16)
    chunk = one_chunk(tmp_path, name)
    in_memory = zg.MemoryStore({"zarr.json": (tmp_path / "zarr.json").read_bytes(), "c/0/0/0": chunk.read_bytes()})
    with serve(tmp_path) as server:
        for array in zg.open_array(in_memory), zg.open_array(server.url):
            assert_same(array[3:9:5, 2], VALUES[3:9:5, 2], "cpu")
            is_whole = name != "none" and array.store is not in_memory
            assert (array.explain(3).stored_bytes == chunk.stat().st_size) == is_whole


@pytest.mark.parametrize("size", [0, 100, VALUES[8:].nbytes - 1])
def test_an_index_that_makes_a_chunk_too_short_is_damage(size, device, tmp_path, small):
    sharding = ShardingCodec(chunk_shape=VALUES[8:].shape, index_codecs=[BytesCodec()])
    zarr.create_array(tmp_path, data=VALUES, chunks=VALUES.shape, serializer=sharding, compressors=None)
    shard = tmp_path / "c/0/0/0"
    shard.write_bytes(shard.read_bytes()[:-8] + struct.pack("<Q", size))
    with pytest.raises(zg.CorruptChunkError, match="c/0/0/0"):
        zg.open_array(tmp_path, device=device)[11]


def test_explain_gives_the_bytes_that_the_route_fetches(device, tmp_path, small, fetched):
    one_chunk(tmp_path, "none")
    array = zg.open_array(tmp_path, device=device)
    assert_same(array[2:6, 3], VALUES[2:6, 3], device)
    sizes, said = fetched.copy(), array.explain(np.s_[2:6, 3])
    assert (said.requests, said.stored_bytes) == (len(sizes), sum(sizes))


@pytest.mark.parametrize("case", ["one block", "remote files", "remote shards"])
def test_a_series_through_many_chunks_does_not_hold_them_all(case, tmp_path, monkeypatch):
    chunk, count = np.random.default_rng(0).integers(0, 2000, (1, 1, 1 << 18), "uint16"), 64
    compressors = BloscCodec(cname="zstd", clevel=1, blocksize=chunk.nbytes) if case == "one block" else None
    layout = {"chunks": chunk.shape, "shards": chunk.shape if case == "remote shards" else None}
    layout |= {"shape": (count, *chunk.shape[1:]), "chunk_key_encoding": {"name": "v2"}}
    zarr.create_array(tmp_path, dtype="uint16", compressors=compressors, **layout)[:1] = chunk
    for number in range(1, count):
        os.link(tmp_path / "0.0.0", tmp_path / f"{number}.0.0")
    monkeypatch.setattr(tuning, "host_batch_bytes", 1 << 20 if compressors else 1 << 18)
    monkeypatch.setattr(tuning, "codec_block_bytes", 4096)
    monkeypatch.setattr(SlowStore, "serves_parts", True)
    monkeypatch.setattr(SlowStore, "gap_bytes", chunk.nbytes)
    monkeypatch.setattr("zarr_gpu.engine.read.locate.WHOLE_SHARD_BYTES", 0)
    monkeypatch.setattr("zarr_gpu.engine.read.host.core_share", lambda: 2)
    array = zg.open_array(tmp_path if compressors else SlowStore(tmp_path), device="cpu")
    zg.release_memory()
    tracemalloc.start()
    try:
        series, peak_bytes = array[:, 0, 5], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert series.tolist() == [chunk[0, 0, 5]] * count
    assert peak_bytes < count * chunk.nbytes / 2
