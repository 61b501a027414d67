"""Compressed streams as other writers leave them, valid and damaged."""

import gzip
import struct
import threading
import zlib

import numcodecs
import numpy as np
import pytest
import zstandard
from numpy.testing import assert_array_equal

from tests.codecs.support import LITTLE, allocating_under, codec, decode, sample, v2_chain, v3_chain
from zarr_gpu.errors import CorruptChunkError

COUNT = 3000
VALUES = sample(COUNT, "<u2")
RAW = VALUES.tobytes()
COMPRESSORS = ["zstd", "lz4", "blosc", "gzip", "zlib", "bz2", "lzma"]
CHECKSUMS = ["crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"]
SKIPPABLE = struct.pack("<II", 0x184D2A53, 3) + b"abc"
MiB = 1 << 20


def chain_for(name, **configuration):
    return v2_chain([{"id": name, **configuration}], "<u2", [COUNT])


def compress(name, raw=RAW, **configuration):
    return bytes(numcodecs.get_codec({"id": name, **configuration}).encode(np.frombuffer(raw, "u2")))


def without_size(raw):
    stream = zstandard.ZstdCompressor().compressobj()
    return stream.compress(raw) + stream.flush()


def patched(data, offset, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, offset, value)
    return data


ODDITIES = {
    "zstd without a size": ("zstd", without_size(RAW)),
    "two zstd frames": ("zstd", zstandard.compress(RAW[:101]) + without_size(RAW[101:])),
    "skippable frames": ("zstd", SKIPPABLE + zstandard.compress(RAW) + SKIPPABLE),
    "empty frames": ("zstd", zstandard.compress(b"") + zstandard.compress(RAW) + zstandard.compress(b"")),
    "gzip members": ("gzip", b"".join(gzip.compress(part) for part in (RAW[:7], b"", RAW[7:5000], RAW[5000:]))),
    "a member per value": ("gzip", b"".join(gzip.compress(RAW[i : i + 2], 1) for i in range(0, len(RAW), 2))),
    "gzip padded with zeros": ("gzip", gzip.compress(RAW) + bytes(9)),
    "zlib labelled gzip": ("gzip", zlib.compress(RAW)),
    "gzip labelled zlib": ("zlib", gzip.compress(RAW)),
    "two bz2 streams": ("bz2", compress("bz2", RAW[:100]) + compress("bz2", RAW[100:])),
    "bytes after a blosc frame": ("blosc", compress("blosc") + b"x" * 16),
    "blosc unlike its metadata": ("blosc", compress("blosc", cname="zlib", shuffle=2)),
}


@pytest.mark.parametrize("case", ODDITIES)
def test_valid_streams_of_unusual_form(case):
    name, data = ODDITIES[case]
    assert_array_equal(decode(chain_for(name), data, (COUNT,)), VALUES)


@pytest.mark.parametrize(
    ("name", "configuration"),
    [
        ("lzma", {"preset": 6, "delta": 1}),
        ("zstd", {"level": 13, "checksum": "NO"}),
        ("zlib", {"level": "4"}),
        ("blosc", {"shuffle": "BIT", "cname": "lz4", "clevel": "5"}),
    ],
)
def test_configurations_of_gdal_and_netcdf(name, configuration):
    chain = chain_for(name, **configuration)
    assert_array_equal(decode(chain, compress(name), (COUNT,)), VALUES)
    assert bytes(numcodecs.get_codec({"id": name}).decode(chain.encode(VALUES))) == RAW


@pytest.mark.parametrize("elementsize", [0, "0", "2"])
def test_netcdf_shuffles_by_the_item_size(elementsize):
    data = compress("shuffle", elementsize=2)
    assert_array_equal(decode(chain_for("shuffle", elementsize=elementsize), data, (COUNT,)), VALUES)


@pytest.mark.parametrize("name", [*COMPRESSORS, *CHECKSUMS, "base64", "shuffle", "pcodec"])
def test_a_chunk_of_the_wrong_length_is_corrupt(name):
    chain, valid = chain_for(name), compress(name)
    cuts = [valid[:length] for length in {*range(24), len(valid) // 2, *range(len(valid) - 9, len(valid))}]
    for data in [*cuts, compress(name, RAW[:-4]), compress(name, RAW + b"more")]:
        for scratch in (None, np.zeros(len(RAW), np.uint8)):
            with pytest.raises(CorruptChunkError):
                chain.decode(np.frombuffer(data, np.uint8), (COUNT,), scratch)
    assert_array_equal(decode(chain, valid, (COUNT,)), VALUES)


@pytest.mark.parametrize("name", ["zstd", "lz4", "gzip", "zlib", "bz2", "lzma"])
def test_bytes_after_a_stream_are_corrupt(name):
    valid = compress(name)
    for tail in (b"x", b"some more bytes", valid, valid[:20], SKIPPABLE + zstandard.compress(b"") + valid):
        with pytest.raises(CorruptChunkError):
            decode(chain_for(name), valid + tail, (COUNT,))


@pytest.mark.parametrize("raw", [RAW[:-2], RAW + b"xx"], ids=["short", "long"])
def test_zstd_of_undeclared_and_wrong_size_is_corrupt(raw):
    with pytest.raises(CorruptChunkError, match="holds"):
        decode(chain_for("zstd"), without_size(raw), (COUNT,))


@pytest.mark.parametrize("name", [*CHECKSUMS, "gzip", "zlib", "zstd"])
def test_checksums_are_verified(name):
    valid = compress(name, **({"checksum": True} if name == "zstd" else {}))
    for position in (len(valid) // 2, len(valid) - 1, len(valid) - 4):
        with pytest.raises(CorruptChunkError, match=name):
            decode(chain_for(name), patched(valid, position, "B", valid[position] ^ 4), (COUNT,))


@pytest.mark.parametrize("name", [*COMPRESSORS, "zstd without a size", "pcodec"])
def test_a_bomb_takes_no_more_memory_than_the_chunk(name):
    zeros = bytes(8 * MiB)
    bomb = without_size(zeros) if " " in name else compress(name, zeros, **({"preset": 0} if name == "lzma" else {}))
    chain = v2_chain([{"id": name.split()[0]}], "<u2", [MiB // 16])
    assert len(bomb) < chain.stored_limit((MiB // 16,))
    with allocating_under(MiB), pytest.raises(CorruptChunkError):
        decode(chain, bomb, (MiB // 16,))


@pytest.mark.parametrize(
    ("offset", "layout", "value"),
    [
        (0, "B", 9),  # version
        (2, "B", 0x23),  # flagged as copied
        (2, "B", 0xE1),  # unknown compressor
        (3, "B", 0),  # type size
        (3, "B", 7),
        (4, "<i", -1),  # decoded bytes
        (8, "<i", 0),  # block bytes
        (8, "<i", 1),
        (8, "<i", 1 << 30),
        (12, "<i", 1 << 30),  # frame bytes
        (12, "<i", -4),
        (16, "<i", 4),  # block offset
        (16, "<i", -100),
        (16, "<i", 1 << 30),
        (20, "<i", 1 << 30),  # stream bytes
    ],
)
def test_a_bad_blosc_frame_is_corrupt(offset, layout, value):
    with pytest.raises(CorruptChunkError, match="blosc"):
        decode(chain_for("blosc"), patched(compress("blosc"), offset, layout, value), (COUNT,))


def test_blosc_blocks_that_split_unevenly_are_corrupt():
    streams = (struct.pack("<i", 857) + bytes(857)) * 7
    frame = struct.pack("<BBBBiiii", 2, 1, 0x20, 7, len(RAW), len(RAW), 20 + len(streams), 20) + streams
    with pytest.raises(CorruptChunkError):
        decode(chain_for("blosc"), frame, (COUNT,))


@pytest.mark.parametrize(
    "stream",
    [zlib.compress(bytes(size)) for size in (19_999, 20_001)] + [zlib.compress(bytes(20_000))[:-1]],
    ids=["short", "long", "cut"],
)
def test_a_zlib_stream_in_blosc_must_hold_its_block(stream):
    frame = struct.pack("<4B5i", 2, 1, 0x70, 1, 20_000, 20_000, 24 + len(stream), 20, len(stream)) + stream
    with pytest.raises(CorruptChunkError, match="zlib stream"):
        decode(v2_chain([{"id": "blosc"}], "|u1", [20_000]), frame, (20_000,))


def test_written_streams_have_the_standard_framing():
    frame = chain_for("zstd").encode(VALUES).tobytes()
    assert zstandard.frame_content_size(frame) == len(RAW)
    assert zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False) == RAW
    assert gzip.decompress(chain_for("gzip").encode(VALUES).tobytes()) == RAW
    assert chain_for("blosc").encode(VALUES)[3] == VALUES.itemsize


def test_snappy_that_would_grow_is_stored_plain():
    noise = np.random.default_rng(0).integers(0, 1 << 16, COUNT, np.uint16)
    data = chain_for("blosc", cname="snappy").encode(noise)
    assert len(data) <= noise.nbytes + 16
    assert_array_equal(decode(chain_for("blosc"), data, (COUNT,)), noise)


@pytest.mark.parametrize("name", ["zstd", "numcodecs.lz4", "blosc"])
def test_decoding_goes_straight_into_the_scratch(name):
    values = sample(MiB // 2, "u2")
    chain = v3_chain([LITTLE, codec(name), codec("crc32c")], "uint16", values.shape)
    unaligned = np.frombuffer(b"x" + chain.encode(values).tobytes(), np.uint8)[1:]
    scratch = np.empty(MiB, np.uint8)
    with allocating_under(len(unaligned) // 4):
        decoded = chain.decode(unaligned, values.shape, scratch)
    assert np.shares_memory(decoded, scratch)
    assert_array_equal(decoded, values)


@pytest.mark.parametrize("name", [*COMPRESSORS, "crc32c", "shuffle"])
def test_threads_share_a_chain(name):
    chain = chain_for(name, **({"preset": 0} if name == "lzma" else {}))
    targets = np.zeros((4, 5, COUNT), np.uint16)

    def work(number):
        for target in targets[number]:
            chain.decode_into(chain.encode(VALUES + number), (COUNT,), target.view(np.uint8))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (targets == VALUES + np.arange(4)[:, None, None]).all()
