"""Coding many chunks at once gives what coding each gives, errors included."""

import numpy as np
import pytest
import zstandard

from tests.codecs.support import BIG, LITTLE, codec, decode, sample, shard, v3_chain
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.errors import CorruptChunkError

SHAPE = (16, 24)
COUNT = 12
ZSTD, CRC = codec("zstd", level=3), codec("crc32c")
TRANSPOSE = codec("transpose", order=[1, 0])
DELTA = codec("numcodecs.delta", dtype="<u2")
CHAINS = {
    "raw": [LITTLE],
    "swapped": [TRANSPOSE, BIG],
    "crc32c": [LITTLE, CRC],
    "crc32": [LITTLE, codec("numcodecs.crc32")],
    "zstd": [LITTLE, ZSTD],
    "zstd with checksum": [LITTLE, codec("zstd", level=19, checksum=True)],
    "zstd, crc32c": [TRANSPOSE, LITTLE, ZSTD, CRC],
    "crc32c, zstd": [LITTLE, CRC, ZSTD],
    "gzip": [LITTLE, codec("gzip", level=1)],
    "zlib": [LITTLE, codec("numcodecs.zlib", level=1)],
    "lz4": [LITTLE, codec("numcodecs.lz4")],
    "delta": [DELTA, TRANSPOSE, BIG, ZSTD],
    "narrowed": [codec("numcodecs.astype", encode_dtype="u1", decode_dtype="<u2"), LITTLE, ZSTD],
    "shuffle": [LITTLE, codec("numcodecs.shuffle", elementsize=2), ZSTD],
    "shuffle with a tail": [LITTLE, codec("numcodecs.shuffle", elementsize=20), CRC],
    "scaled": [codec("scale_offset", scale=1), codec("cast_value", data_type="int32"), TRANSPOSE, BIG, CRC],
    "blosc, crc32c": [LITTLE, codec("blosc", cname="lz4", clevel=5, shuffle="bitshuffle", typesize=2), CRC],
    "blosc copied": [LITTLE, codec("blosc", cname="lz4", clevel=0, shuffle="shuffle", typesize=2)],
    "shard": [shard([8, 8]), ZSTD],
    "twice": [LITTLE, ZSTD, codec("gzip", level=1)],
    **{
        f"blosc {name} {shuffle} {block}": [
            LITTLE,
            codec("blosc", cname=name, clevel=5, shuffle=shuffle, typesize=2, blocksize=block),
        ]
        for name, shuffle, block in [
            ("lz4", "shuffle", 0),
            ("blosclz", "noshuffle", 0),
            ("zlib", "shuffle", 0),
            ("snappy", "shuffle", 0),
            ("zstd", "bitshuffle", 256),
            ("zstd", "shuffle", 500),
        ]
    },
}
chains = pytest.mark.parametrize("name", CHAINS)


def decode_many(chain, stored, shape=SHAPE, gaps=0, order=slice(None)):
    sizes = np.array([len(data) for data in stored])
    gaps = np.broadcast_to(gaps, len(sizes))
    buffer = b"".join(bytes(int(gap)) + bytes(data) for gap, data in zip(gaps, stored, strict=True))
    offsets = (sizes + gaps).cumsum() - sizes
    scratch = np.full((len(sizes), chain.forms(shape)[0].size), 0xEE, np.uint8)
    return chain.decode_many(np.frombuffer(buffer, np.uint8), offsets[order], sizes[order], shape, scratch)


@chains
@pytest.mark.parametrize("count", [1, COUNT])
@pytest.mark.parametrize("are_alike", [True, False])
def test_chunks_may_lie_anywhere_in_the_buffer(name, count, are_alike, monkeypatch):
    if name not in ("shard", "twice"):
        monkeypatch.delattr(CodecChain, "decode_into")  # sound chunks need no second try
    chain, rng = v3_chain(CHAINS[name], "uint16", SHAPE), np.random.default_rng(0)
    chunks = sample((count, *SHAPE), "u2")
    if not are_alike:
        chunks[2:3], chunks[5:6] = 0, rng.integers(0, 256 if name == "narrowed" else 1 << 16, SHAPE)
    stored = [chain.encode(chunk) for chunk in chunks]
    for gaps in (0, 3, rng.integers(0, 2, count) * 7):
        for order in (np.arange(count), np.arange(count)[::-1], rng.integers(0, count, count)):
            np.testing.assert_array_equal(decode_many(chain, stored, gaps=gaps, order=order), chunks[order])


@chains
@pytest.mark.parametrize("count", [1, COUNT])
def test_chunks_encode_as_they_do_alone(name, count):
    chain, chunks = v3_chain(CHAINS[name], "uint16", SHAPE), sample((count, *SHAPE), "u2")
    expected = [bytes(chain.encode(chunk)) for chunk in chunks]
    data, sizes = chain.encode_many(chunks)
    assert (bytes(data), sizes.tolist()) == (b"".join(expected), list(map(len, expected)))


def test_zstd_encodes_without_the_librarys_batch_call(monkeypatch):
    monkeypatch.setattr(zstandard, "backend_features", set())
    chunks = sample((COUNT, *SHAPE), "u2")
    data, _ = v3_chain([LITTLE, ZSTD], "uint16", SHAPE).encode_many(chunks)
    assert bytes(data) == b"".join(zstandard.compress(chunk.tobytes(), 3) for chunk in chunks)


@chains
def test_damage_is_found_as_in_single_chunks(name):
    chain, rng = v3_chain(CHAINS[name], "uint16", SHAPE), np.random.default_rng(1)
    chunks = sample((COUNT, *SHAPE), "u2")
    sound = [bytes(chain.encode(chunk)) for chunk in chunks]
    for _ in range(200):
        index = int(rng.integers(COUNT))
        data = sound[index]
        at = int(rng.integers(rng.choice([32, len(data)])))
        flipped = data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :]
        damaged = [flipped, flipped, data[:at], data + data[:at], data * 2][rng.integers(5)]
        stored, expected = [*sound[:index], damaged, *sound[index + 1 :]], chunks.copy()
        try:
            expected[index] = decode(chain, damaged, SHAPE)
        except CorruptChunkError as error:
            expected = str(error)
        try:
            found = decode_many(chain, stored)
        except CorruptChunkError as error:
            found = str(error)
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("declares_size", [True, False])
def test_a_long_zstd_chunk_does_not_make_up_for_a_short_one(declares_size):
    compress = zstandard.ZstdCompressor(write_content_size=declares_size).compress
    stored = [compress(sample(size, "u1")) for size in [1000] * 3 + [999, 1001] + [1000] * 7]
    with pytest.raises(CorruptChunkError, match="999 bytes"):
        decode_many(v3_chain([LITTLE, ZSTD], "uint8", (1000,)), stored, (1000,))


def test_a_blosc_stream_cannot_run_on_into_the_next_chunk():
    chain = v3_chain(CHAINS["blosc lz4 shuffle 0"], "uint16", SHAPE)
    chunks = np.random.default_rng(0).integers(0, 256, (COUNT, *SHAPE), "u2") << 8  # a raw last stream
    stored = [bytes(chain.encode(chunk)) for chunk in chunks]
    stored[3] = stored[3][:12] + (len(stored[3]) - 5).to_bytes(4, "little") + stored[3][16:-5]
    with pytest.raises(CorruptChunkError):
        decode_many(chain, stored)


@pytest.mark.parametrize("size", [1, 255, 256, 65791, 65792, 131072, 131073])
@pytest.mark.parametrize("declares_size", [True, False])
def test_zstd_chunks_of_any_framing_need_no_second_try(size, declares_size, monkeypatch):
    monkeypatch.delattr(CodecChain, "decode_into")
    compress = zstandard.ZstdCompressor(write_content_size=declares_size).compress
    chunks = sample((COUNT, size), "u1")
    stored = [compress(chunk) for chunk in chunks]
    stored[1] = compress(chunks[1, : size // 2]) + compress(chunks[1, size // 2 :])
    stored[2] += b"\x50\x2a\x4d\x18\x02\x00\x00\x00no"
    np.testing.assert_array_equal(decode_many(v3_chain([LITTLE, ZSTD], "uint8", (size,)), stored, (size,)), chunks)
