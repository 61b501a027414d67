"""The v3 extension codecs, against their specifications and the libraries that they wrap."""

import struct
import zlib
from fractions import Fraction
from itertools import pairwise

import imagecodecs
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import xxhash
import zstandard
from numpy.testing import assert_array_equal

from tests.codecs.support import (
    BIG,
    LITTLE,
    allocating_under,
    codec,
    decode,
    layout_of,
    open_ours,
    sample,
    v2_chain,
    v3_chain,
    v3_document,
)
from zarr_gpu.codecs.arithmetic import ROUNDINGS, cast
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError


def encoded(codecs, values, fill=0):
    return v3_chain(codecs, values.dtype.name, values.shape, fill).encode(values).tobytes()


def round_trip(codecs, values, fill=0):
    chain = v3_chain(codecs, values.dtype.name, values.shape, fill)
    return decode(chain, chain.encode(values), values.shape)


def test_records_are_swapped_field_by_field():
    kinds = {"a": "int16", "b": "complex64", "c": "uint8", "d": "bfloat16", "e": "int4"}
    fields = [{"name": name, "data_type": kind} for name, kind in kinds.items()]
    fill = dict.fromkeys(kinds, 0) | {"b": [0, 0]}
    chain = v3_chain([BIG], {"name": "struct", "configuration": {"fields": fields}}, [1], fill)
    data = struct.pack(">hffB", -2, 1.5, 2.5, 7) + struct.pack(">f", 3.0)[:2] + b"\x0d"
    record = decode(chain, data, (1,))
    assert [record[name].item() for name in kinds] == [-2, 1.5 + 2.5j, 7, 3.0, -3]
    assert chain.encode(record).tobytes() == data


def test_the_upper_bits_of_narrow_types_are_ignored():
    assert decode(v3_chain([codec("bytes")], "float4_e2m1fn", [2]), b"\xf2\x5a", (2,)).tolist() == [1, -1]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("keepbits", [0, 3, 10])
def test_bitround_matches_numcodecs(dtype, keepbits):
    values = sample(500, dtype) - 5
    expected = numcodecs.BitRound(keepbits).encode(values.view(values.real.dtype))
    assert encoded([codec("bitround", keepbits=keepbits), LITTLE], values) == expected.tobytes()


def test_bitround_keeps_the_largest_numbers_finite():
    values = np.array([np.finfo("f4").max, np.finfo("f4").min, np.inf, -np.inf], "f4")
    expected = [1.875 * 2**127, -1.875 * 2**127, np.inf, -np.inf]
    assert round_trip([codec("bitround", keepbits=3), LITTLE], values).tolist() == expected


def test_only_numcodecs_bitround_may_keep_no_bits():
    layout_of(v3_document([codec("numcodecs.bitround", keepbits=0), LITTLE], "float32", [2])).check_writable()
    with pytest.raises(MetadataError, match="at least 1"):
        layout_of(v3_document([codec("bitround", keepbits=0), LITTLE], "float32", [2])).check_writable()


@pytest.mark.parametrize(("serializer", "expected"), [(LITTLE, b"\0\1\1\1"), (codec("packbits"), b"\x0e")])
def test_true_is_stored_as_one(serializer, expected):
    chain, mask = v3_chain([serializer], "bool", [4], False), np.array([0, 2, 255, 1], "u1").view(bool)
    assert bytes(chain.encode(mask)) == bytes(chain.encode_many(mask[None])[0]) == expected


@pytest.mark.parametrize(
    ("dtype", "offset", "scale", "value"), [("int8", -1, -1, 127), (ml_dtypes.float4_e2m1fn, 0, 4, 4)]
)
def test_every_step_of_scale_offset_must_fit_the_type(dtype, offset, scale, value):
    codecs = [codec("scale_offset", offset=offset, scale=scale), LITTLE]
    assert round_trip(codecs, np.array([1], dtype)) == 1
    with pytest.raises(ValueError, match="cannot"):
        encoded(codecs, np.array([value], dtype))


def test_bitround_keeps_every_nan():
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], "u4").view("f4")
    assert np.isnan(round_trip([codec("bitround", keepbits=2), LITTLE], nans)).all()


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("keepbits", [1, 3, 8])
def test_bitround_of_integers_keeps_the_leading_bits(dtype, keepbits):
    limits = np.iinfo(dtype)

    def rounded(value):
        step = 1 << max(abs(value).bit_length() - keepbits, 0)
        nearest = round(Fraction(value, step)) * step
        return nearest if abs(nearest) <= limits.max else int(Fraction(value, step)) * step

    values = np.arange(limits.min, limits.max + 1).astype(dtype)
    result = round_trip([codec("bitround", keepbits=keepbits), LITTLE], values)
    assert result.tolist() == list(map(rounded, values.tolist()))


@pytest.mark.parametrize("padding", ["none", "first_byte", "last_byte"])
@pytest.mark.parametrize(
    ("dtype", "first", "last"), [(bool, 0, 0), (ml_dtypes.int4, 0, 3), ("i2", 2, 6), ("u8", 1, 40), ("i1", 0, 4)]
)
def test_packbits_follows_its_bit_order(dtype, first, last, padding):
    bits, signed = last - first + 1, np.dtype(dtype).name.startswith("int")
    fields = np.random.default_rng(0).integers(0, 1 << bits, 21).tolist()
    values = np.array([(field - (field >> bits - 1 << bits) * signed) << first for field in fields]).astype(dtype)
    packed = sum(field << bits * i for i, field in enumerate(fields)).to_bytes(-(-21 * bits // 8), "little")
    pad = bytes([-21 * bits % 8])
    codecs = [codec("packbits", first_bit=first, last_bit=last, padding_encoding=padding)]
    assert encoded(codecs, values) == {"none": packed, "first_byte": pad + packed, "last_byte": packed + pad}[padding]
    assert_array_equal(round_trip(codecs, values), values)


def test_packbits_of_a_large_chunk():
    values = sample(100_003, "|b1")
    assert encoded([codec("packbits")], values) == np.packbits(values, bitorder="little").tobytes()
    assert_array_equal(round_trip([codec("packbits")], values), values)


def test_reshape_regroups_axes_for_the_next_codec():
    values = sample((2, 3, 1, 4), "i2")
    codecs = [codec("zarrs.squeeze"), codec("reshape", shape=[[0, 1], 2, -1]), codec("transpose", order=[2, 0, 1]), BIG]
    assert encoded(codecs, values) == values.reshape(6, 2, 2).transpose(2, 0, 1).astype(">i2").tobytes()
    assert_array_equal(round_trip(codecs, values), values)


def test_scale_offset_then_cast_keeps_nan_through_a_map():
    scalar_map = {"encode": [["NaN", 0], ["NaN", 9], ["+Infinity", 255]], "decode": [[0, "NaN"]]}
    codecs = [
        codec("scale_offset", offset=-10, scale=0.1),
        codec("cast_value", data_type="uint8", scalar_map=scalar_map),
        LITTLE,
    ]
    values = np.array([0, 2540, np.nan, 14.9, np.inf])
    assert list(encoded(codecs, values, "NaN")) == [1, 255, 0, 2, 255]
    assert_array_equal(round_trip(codecs, values, "NaN"), np.array([1, 255, np.nan, 2, 255]) / 0.1 - 10)


def test_scale_offset_of_integers_is_exact_or_fails():
    codecs = [codec("scale_offset", offset=-(1 << 62), scale=-2), LITTLE]
    values = np.array([0, -(1 << 62) - 3], "i8")
    assert np.frombuffer(encoded(codecs, values), "i8").tolist() == [-(1 << 63), 6]
    assert_array_equal(round_trip(codecs, values), values)
    with pytest.raises(ValueError, match="cannot hold"):
        encoded(codecs, values + 1)
    with pytest.raises(CorruptChunkError, match="multiple"):
        decode(v3_chain(codecs, "int64", [1]), struct.pack("<q", 3), (1,))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.float8_e5m2, ml_dtypes.float6_e2m3fn])
def test_casts_pick_the_right_neighbour(dtype, rounding):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    codes = {float(value): code for code, value in reversed(list(enumerate(every))) if np.isfinite(value)}
    grid = sorted(codes)
    cases = {}
    for low, high in pairwise(grid):
        inward, outward = sorted((low, high), key=abs)
        for share in (0.25, 0.5, 0.75):
            nearest = low if share < 0.5 else high
            cases[low + (high - low) * share] = {
                "towards-zero": inward,
                "towards-positive": high,
                "towards-negative": low,
                "nearest-away": outward if share == 0.5 else nearest,
                "nearest-even": (high if codes[low] % 2 else low) if share == 0.5 else nearest,
            }[rounding]
        cases[low] = low
    result = cast(np.array(list(cases)), np.dtype(dtype), rounding, None)
    assert result.astype(float).tolist() == list(cases.values())


@pytest.mark.parametrize(
    ("value", "dtype", "rule", "expected"),
    [
        (128.0, "i1", "clamp", 127),
        (128.0, "i1", "wrap", -128),
        (-32769, "i2", "wrap", 32767),
        (-1, "u8", "clamp", 0),
        (2.0**63, "i8", "clamp", (1 << 63) - 1),
        (-(2.0**64) - 4096, "u8", "wrap", (1 << 64) - 4096),
        (9, ml_dtypes.int4, "wrap", -7),
        (1e6, "f2", "clamp", np.inf),
        (-7.9, ml_dtypes.float4_e2m1fn, "clamp", -6),
    ],
)
def test_values_out_of_range_follow_the_rule_or_fail(value, dtype, rule, expected):
    assert cast(np.array([value]), np.dtype(dtype), "nearest-even", rule).item() == expected
    with pytest.raises(ValueError, match="cannot be cast"):
        cast(np.array([value]), np.dtype(dtype), "nearest-even", None)


def test_large_integers_are_rounded_once():
    assert cast(np.array([(1 << 60) + (1 << 36) + 1]), np.dtype("f4"), "nearest-even", None) == (1 << 60) + (1 << 37)


def test_a_fill_that_a_cast_changes_is_refused():
    with pytest.raises(MetadataError, match="fill value"):
        v3_chain([codec("cast_value", data_type="uint8"), LITTLE], "float32", [2], "NaN")
    with pytest.raises(MetadataError, match="read back"):
        layout_of(
            v3_document([codec("cast_value", data_type="uint8"), LITTLE], "float32", [2], fill=0.5)
        ).check_writable()


ZFP_MODES = [
    ({"mode": "reversible"}, None),
    ({"mode": "fixed_accuracy", "tolerance": 0.3}, 0.3),
    ({"mode": "fixed_precision", "precision": 9}, 9),
    ({"mode": "fixed_rate", "rate": 7.5}, 7.5),
    ({"mode": "expert", "minbits": 40, "maxbits": 900, "maxprec": 19, "minexp": 1}, (40, 900, 19, 1)),
]


@pytest.mark.parametrize(("configuration", "level"), ZFP_MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zfp_without_a_header_matches_imagecodecs(configuration, level, dtype):
    values, modes = sample((5, 6, 7), dtype), imagecodecs.ZFP.MODE
    mode = modes[configuration["mode"].upper()]
    stream = imagecodecs.zfp_encode(values, level, mode=mode)
    header_bits = 148 if mode == modes.EXPERT else 96
    bare = (int.from_bytes(stream, "little") >> header_bits).to_bytes(len(stream) - header_bits // 8, "little")
    expected = imagecodecs.zfp_decode(stream)
    chain = v3_chain([codec("zfp", **configuration)], dtype, values.shape)
    assert_array_equal(decode(chain, bare, values.shape), expected)
    with pytest.raises(CorruptChunkError):
        decode(chain, bare[:-16], values.shape)
    if mode == modes.EXPERT:
        with pytest.raises(UnsupportedError, match="expert"):
            chain.encode(values)
    else:
        assert chain.encode(values).tobytes().rstrip(b"\0") == bytes(bare).rstrip(b"\0")


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "u4", "i8", "f2"])
def test_zfp_promotes_narrow_types(dtype):
    values = sample((5, 6), dtype)
    assert_array_equal(round_trip([codec("zfp", mode="reversible")], values), values)


def test_zfp_refuses_values_that_it_would_spoil():
    with pytest.raises(ValueError, match="NaN"):
        encoded([codec("zfp", mode="fixed_precision", precision=9)], np.array([1, np.nan]))
    with pytest.raises(ValueError, match="cannot store"):
        encoded([codec("zfp", mode="reversible")], np.array([1 << 31], "u4"))


def huge_zfp_header():
    data = bytearray(numcodecs.ZFPY().encode(np.zeros(4, "f4")))
    data[5:9] = b"\xff" * 4
    return data


@pytest.mark.parametrize(
    ("name", "dtype", "data"),
    [
        ("zfpy", "<f4", huge_zfp_header()),
        ("vlen-utf8", "|O", struct.pack("<I", 1 << 30) + bytes(16)),
        ("vlen-bytes", "|O", struct.pack("<5I", 4, 1 << 30, 0, 0, 0)),
        ("vlen-bytes", "|O", struct.pack("<5I", 4, 0, 0, 0, (1 << 32) - 1)),
        ("vlen-bytes", "|O", struct.pack("<6I", 4, 0, 0, 0, 0, 0)),
        ("json2", "|O", b'[1,"|O",[1000000000]]'),
        ("json2", "|O", b"[" * 50_000),
    ],
    ids=range(7),
)
def test_declared_sizes_are_checked_first(name, dtype, data):
    chain = v2_chain([{"id": name}, None], dtype, [4])
    with allocating_under(4 << 20), pytest.raises(CorruptChunkError, match=name):
        decode(chain, data, (4,))


def test_strings_past_the_size_limit_are_refused_before_they_are_inflated():
    chain = v3_chain([codec("vlen-utf8"), codec("zstd")], "string", [4], "")
    bomb = zstandard.compress(bytes(1 << 20)) * 2049
    with allocating_under(1 << 20), pytest.raises(CorruptChunkError, match="past the limit"):
        decode(chain, bomb, (4,))


@pytest.mark.parametrize("location", ["start", "end"])
def test_zarrs_vlen_keeps_offsets_apart(location):
    vlen = codec(
        "zarrs.vlen", data_codecs=["bytes"], index_codecs=[BIG], index_data_type="uint32", index_location=location
    )
    parts = [struct.pack("<Q", 16), struct.pack(">4I", 0, 2, 2, 5), "éabc".encode()]
    data = b"".join(parts if location == "start" else parts[::-1])
    chain = v3_chain([vlen], "string", [3], "")
    values = decode(chain, data, (3,))
    assert values.tolist() == ["é", "", "abc"]
    assert chain.encode(values).tobytes() == data


def test_conditional_undoes_the_codecs_in_its_mask():
    values = sample(300, "u2")
    codecs = [LITTLE, codec("conditional", codecs=[codec("numcodecs.shuffle"), codec("zstd")], header_bits=16)]
    chain = v3_chain(codecs, "uint16", [300])
    shuffled = numcodecs.Shuffle(2).encode(values).tobytes()
    bodies = [values.tobytes(), shuffled, zstandard.compress(values.tobytes()), zstandard.compress(shuffled)]
    for mask, body in enumerate(bodies):
        assert_array_equal(decode(chain, bytes([mask, 0]) + body, (300,)), values)
    assert zstandard.decompress(chain.encode(values).tobytes().removeprefix(b"\3\0")) == shuffled
    with pytest.raises(CorruptChunkError):
        decode(chain, b"\0\1" + bodies[0], (300,))


def java_lz4(raw):
    def block(method, stored, content):
        checksum = xxhash.xxh32_intdigest(content, 0x9747B28C) & 0xFFFFFFF if content else 0
        return b"LZ4Block" + struct.pack("<BIII", method | 6, len(stored), len(content), checksum) + stored

    return block(0x20, imagecodecs.lz4_encode(raw[:9]), raw[:9]) + block(0x10, raw[9:], raw[9:]) + block(0x10, b"", b"")


@pytest.mark.parametrize(
    ("compression", "compress"),
    [
        ('"raw"', bytes),
        ('"gzip", "useZlib": true', zlib.compress),
        ('"lz4", "blockSize": 65536', java_lz4),
        ('"lz4", "blockSize": 6', lambda data: numcodecs.LZ4().encode(data)[4:]),  # z5
        ('"lz4", "id": "lz4", "acceleration": 1', numcodecs.LZ4().encode),  # zarr-python 2
        ('"adler32", "id": "adler32"', lambda data: bytes(numcodecs.Adler32().encode(data))),
    ],
)
def test_n5_edge_blocks_may_be_cut_to_the_array(tmp_path, compression, compress):
    (tmp_path / "attributes.json").write_text(
        f'{{"dimensions": [3, 2], "blockSize": [4, 5], "dataType": "int16", "compression": {{"type": {compression}}}}}'
    )
    values = np.arange(6, dtype=">i2").reshape(2, 3)
    block, body = tmp_path / "0/0", compress(values.tobytes())
    block.parent.mkdir()
    for header in (struct.pack(">HHII", 0, 2, 3, 2), struct.pack(">HHIII", 1, 2, 3, 2, 6)):
        block.write_bytes(header + body)
        assert_array_equal(open_ours(tmp_path, "r")[...], values)
    for damaged in (header + body[:-1], struct.pack(">HHII", 0, 2, 1 << 30, 2) + body, header[:5]):
        block.write_bytes(damaged)
        with pytest.raises(CorruptChunkError):
            open_ours(tmp_path, "r")[...]


def test_n5_default_writes_an_n5_block():
    values = sample((2, 3), "i2")
    codecs = [codec("n5_default", codecs=[codec("transpose", order=[1, 0]), BIG])]
    assert encoded(codecs, values) == struct.pack(">HHII", 0, 2, 2, 3) + values.astype(">i2").tobytes("F")
    assert_array_equal(round_trip(codecs, values), values)
