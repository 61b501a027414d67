import itertools

import numcodecs
import numpy as np
import pytest

from tests.decoders.harness import MISSING, REJECTED, chain_of, decode, scale_offset_chain

INTEGERS = ["i1", "<i2", ">i4", "<i8", "u1", ">u2", "<u4", ">u8"]
FLOATS = ["<f2", ">f2", "<f4", ">f4", "<f8"]
NUMBERS = INTEGERS + FLOATS


def anything(dtype, count, rng):
    """Values from all over the type's range, without NaN."""
    dtype = np.dtype(dtype)
    values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        values[np.isnan(values)] = 0.1
        values[:6] = -0.0, limits.smallest_subnormal, limits.max, -limits.tiny, 65519, 2.0**-25
    elif dtype.kind == "b":
        values = values.view("u1") > 127
    else:
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return values


def modest(dtype, count, rng):
    """Values that every type can hold."""
    return (rng.random(count) * 100).astype(dtype)


def check(work, configuration, inputs):
    codec = numcodecs.get_codec(configuration)
    with np.errstate(all="ignore"):
        expected = [np.asarray(codec.decode(values)).tobytes() for values in inputs]
    found = decode(work, chain_of(configuration), [values.tobytes() for values in inputs], [len(x) for x in expected])
    assert [got == data or got[:7] for got, data in zip(found, expected, strict=True)] == [True] * len(inputs), (
        configuration
    )


def may_overflow(source, target):
    return np.dtype(source).kind == "f" and np.dtype(target).kind in "iu"


@pytest.mark.parametrize("source", ["b1", *NUMBERS])
def test_astype_equals_numcodecs(work, source):
    rng = np.random.default_rng(0)
    for target in ["b1", *NUMBERS]:
        make = modest if may_overflow(source, target) else anything
        configuration = {"id": "astype", "encode_dtype": source, "decode_dtype": target}
        check(work, configuration, [make(source, 300, rng), make(source, 7, rng)])


@pytest.mark.parametrize("source", NUMBERS)
def test_delta_equals_numcodecs(work, source):
    rng = np.random.default_rng(0)
    for target in NUMBERS:
        working = np.result_type(source, target)
        if may_overflow(working, target):
            inputs = [(rng.random(60) * 2).astype(source)]
        elif working.kind == "f":
            inputs = [modest(source, 300, rng), np.array([-0.0, -0.0, 1]).astype(source)]
        else:
            inputs = [anything(source, 300, rng)]
        check(work, {"id": "delta", "dtype": target, "astype": source}, inputs)


@pytest.mark.parametrize("dtype", ["u1", "<i2", "<i8", "<f2", "<f4", ">f8"])
def test_delta_carries_across_tiles_and_thread_blocks(work, dtype):
    rng = np.random.default_rng(0)
    counts = (1, 2047, 2048, 2049, 70_000 // np.dtype(dtype).itemsize)
    inputs = [rng.normal(0, 9, n).astype(dtype) if "f" in dtype else anything(dtype, n + 1, rng)[1:] for n in counts]
    check(work, {"id": "delta", "dtype": dtype}, inputs)


@pytest.mark.parametrize("source", ["b1", *NUMBERS])
def test_fixedscaleoffset_equals_numcodecs(work, source):
    rng = np.random.default_rng(0)
    for target, (scale, offset) in itertools.product(("u1", ">i8", "<f2", "<f4", ">f8"), ((3, 1), (1000.1, 0.3))):
        make = anything if "f" in target else modest
        configuration = {"id": "fixedscaleoffset", "dtype": target, "astype": source, "scale": scale, "offset": offset}
        check(work, configuration, [make(source, 300, rng)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_pass_through(work, dtype):
    values = np.array([1, np.inf, 2, np.nan, np.nan, 3], dtype)
    check(work, {"id": "delta", "dtype": dtype}, [values])
    for target in FLOATS:
        check(work, {"id": "quantize", "digits": 2, "dtype": target, "astype": dtype}, [values, -values])
        check(work, {"id": "fixedscaleoffset", "dtype": target, "astype": dtype, "scale": 7, "offset": -2}, [values])


def test_results_that_depend_on_the_processor_are_left_to_the_host(work):
    chain = chain_of({"id": "astype", "encode_dtype": "f4", "decode_dtype": "i1"})
    blobs = [np.float32(value).tobytes() for value in (127.9, -128.9, 128, -129, np.nan, np.inf)]
    assert decode(work, chain, blobs, [1] * 6) == [b"\x7f", b"\x80", *[REJECTED] * 4]
    blobs = [np.array(pair, "f4").tobytes() for pair in ((np.inf, -np.inf), (np.nan, -np.nan))]
    assert decode(work, chain_of({"id": "delta", "dtype": "f4"}), blobs, [8, 8]) == [REJECTED] * 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_scale_offset_works_in_the_arrays_float_type(work, dtype):
    values = np.append(modest(dtype, 300, np.random.default_rng(0)), np.array([np.nan, -np.inf], dtype))
    expected = values / values.dtype.type(0.3) + values.dtype.type(5.1)
    blobs = [values.tobytes(), np.finfo(dtype).max.tobytes()]
    found = decode(work, scale_offset_chain(dtype, 0.3, 5.1), blobs, [len(blob) for blob in blobs])
    assert found == [expected.tobytes(), REJECTED]


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u1", "u2", "u8"])
def test_scale_offset_of_integers_must_be_exact_and_in_range(work, dtype):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    candidates = (least, least + 1, least + 6, -3, -1, 0, 1, 3, 6, most - 6, most - 1, most)
    values = [value for value in candidates if value >= least]
    for scale, offset in itertools.product((1, 3, -1, -2, least, most), (0, 6, -1, least, most)):
        if scale and min(scale, offset) >= least:
            exact = [None if value % scale else value // scale + offset for value in values]
            expected = [
                REJECTED if x is None or not least <= x <= most else np.array(x, dtype).tobytes() for x in exact
            ]
            blobs = [np.array(value, dtype).tobytes() for value in values]
            assert (
                decode(work, scale_offset_chain(dtype, scale, offset), blobs, [len(blobs[0])] * len(blobs)) == expected
            )


def test_bytes_are_swapped_before_a_filter_sees_them(work):
    stored = np.array([-300, 0, 3000], ">i2")
    assert decode(work, scale_offset_chain("i2", 3, 1, "big"), [stored.tobytes()], [6]) == [(stored // 3 + 1).tobytes()]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 16, 300])
def test_shuffle_equals_numcodecs(work, size):
    rng = np.random.default_rng(0)
    inputs = [anything("u1", size * count, rng) for count in (2, 7, 8, 65, 40_000 // size)]
    check(work, {"id": "shuffle", "elementsize": size}, inputs)


@pytest.mark.parametrize(
    "configuration",
    [
        {"id": "delta", "dtype": "i4", "astype": "i2"},
        {"id": "delta", "dtype": "f4", "astype": "f2"},
        {"id": "astype", "decode_dtype": "f4", "encode_dtype": "i2"},
    ],
    ids=str,
)
def test_input_of_the_wrong_length_is_rejected(work, configuration):
    blobs = [bytes(8), b"", bytes(6), bytes(9), bytes(10), MISSING]
    assert decode(work, chain_of(configuration), blobs, [16] * 6) == [bytes(16), *[REJECTED] * 4, MISSING]


@pytest.mark.parametrize(
    "configuration",
    [
        {"id": "delta", "dtype": "b1"},
        {"id": "delta", "dtype": "c8"},
        {"id": "delta", "dtype": "m8[s]"},
        {"id": "astype", "decode_dtype": "f4", "encode_dtype": "S4"},
        {"id": "shuffle", "elementsize": 5000},
        {"id": "blosc", "cname": "zlib"},
        {"id": "crc32"},
        {"id": "bz2"},
    ],
    ids=str,
)
def test_what_cannot_be_matched_has_no_device_form(configuration):
    assert chain_of(configuration, {"id": "zstd"}).device_decoder() is None
