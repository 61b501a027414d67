"""Values that numcodecs' filters would silently turn into others."""

import numcodecs
import numpy as np
import pytest

from tests.codecs.support import decode, layout_of, v2_chain, v2_document
from zarr_gpu.errors import UnsupportedError


def delta(dtype, astype):
    return dtype, {"id": "delta", "dtype": dtype, "astype": astype}


def scaled(dtype, astype, offset=0, scale=1):
    return dtype, {"id": "fixedscaleoffset", "dtype": dtype, "astype": astype, "offset": offset, "scale": scale}


def cast(dtype, astype):
    return dtype, {"id": "astype", "decode_dtype": dtype, "encode_dtype": astype}


def quantized(dtype, astype):
    return dtype, {"id": "quantize", "digits": 3, "dtype": dtype, "astype": astype}


@pytest.mark.parametrize(
    ("dtype", "configuration", "value"),
    [
        (*delta("<i4", "|i1"), 300),
        (*delta("<f4", "|i1"), 300),
        (*delta("<i4", "<f4"), (1 << 24) + 3),
        (*delta("<f8", "<f4"), 1e300),
        (*scaled("<i4", "|i1"), 300),
        (*scaled("|u1", "|u1", scale=10), 200),
        (*scaled("<f4", "<f2", scale=1024), 200),
        (*cast("<i4", "|u1"), 300),
        (*cast("<f4", "|u1"), -1),
        (*cast("<f8", "<f4"), 1e300),
        (*cast("<i4", "<f2"), 70_000),
        (*cast("<i4", "|S2"), 300),
        (*quantized("<f4", "<f2"), 70_000),
    ],
    ids=str,
)
def test_a_value_that_would_be_lost_is_refused_unless_it_is_padding(dtype, configuration, value):
    values = np.array([1, 2, value], dtype)
    with pytest.raises(ValueError, match="cannot store"):
        v2_chain([configuration], dtype, [3]).encode(values)
    chain = layout_of(v2_document([configuration], dtype, [3], fill=value)).chain
    assert chain.may_refuse_values
    assert decode(chain, chain.encode(values), (3,))[:2].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "configuration", "values"),
    [(*delta("<m8[s]", "<m8[s]"), [1, "NaT", 2]), (*cast("<U3", "|S2"), ["a", "abc"])],
    ids=str,
)
def test_times_and_text_that_would_be_lost_are_refused(dtype, configuration, values):
    with pytest.raises(ValueError, match="cannot store"):
        v2_chain([configuration], dtype, [len(values)]).encode(np.array(values, dtype))


@pytest.mark.parametrize(
    ("dtype", "configuration", "values"),
    [
        (*scaled("|u1", "<u2", scale=10), [200, 3]),
        (*scaled("<u2", "<i2", offset=1000), [200, 3000]),
        (*quantized("<f2", "<f2"), [300, 3]),
        (*quantized("<f4", "<f4"), [9.96921e36, np.nan, -np.inf]),
        (*cast("<i2", "<u2"), [-1, 3]),
        (*cast("<M8[s]", "<i8"), ["NaT", 3]),
        (*cast("<U3", "|S2"), ["", "ab"]),
        (*delta("|u1", "<i2"), [200, 3, 255]),
        (*delta("<f4", "<i2"), [200, 3, 255]),
        (*delta("<m8[s]", "<m8[s]"), [1, 2, "NaT"]),
    ],
    ids=str,
)
def test_what_can_be_stored_reads_back_in_numcodecs(dtype, configuration, values):
    values = np.array(values, dtype)
    stored = v2_chain([configuration], dtype, values.shape).encode(values)
    np.testing.assert_array_equal(numcodecs.get_codec(configuration).decode(stored), values)


@pytest.mark.parametrize(("dtype", "configuration"), [delta("<i4", "<u4"), cast("<f4", "<f8"), quantized("<f4", "<f4")])
def test_filters_that_take_any_value_say_so(dtype, configuration):
    assert not v2_chain([configuration, {"id": "zstd"}], dtype, [3]).may_refuse_values


@pytest.mark.parametrize("dtype", ["|b1", "<M8[s]"])
def test_differences_that_nobody_could_add_up_are_refused(dtype):
    layout = layout_of(v2_document([delta(dtype, dtype)[1]], dtype, [2]))
    with pytest.raises(UnsupportedError, match="integer type"):
        layout.check_writable()
    with pytest.raises(UnsupportedError, match="integer type"):
        layout.chain.encode(np.array([1, 0], dtype))
