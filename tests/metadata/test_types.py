import base64

import ml_dtypes
import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.metadata.documents import in_tensorstore, named, open_v2, open_v3
from tests.values import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

RECORD = np.dtype([("id", "i2"), ("point", [("x", "f4"), ("y", "f4")]), ("when", "M8[s]")])
FILLS = [
    ("bool", True),
    ("int8", -128),
    ("int64", -(2**63) + 1),
    ("uint64", 2**64 - 1),
    ("float16", 0.1),
    ("float32", -0.0),
    ("float32", np.nan),
    ("float64", -np.inf),
    ("complex64", complex(np.inf, -1.5)),
    ("M8[10ms]", np.datetime64("2020-01-01")),
    ("m8[ns]", np.timedelta64("NaT", "ns")),
    ("S5", b"a\xffb"),
    ("U4", "é∅"),
    ("V3", b"\x01\x00\xfe"),
    (np.dtypes.StringDType(), "ünknown"),
    (RECORD, (-3, (0.5, 2.0), 7)),
]


def half_written(array, dtype, fill):
    expected = np.zeros(4, dtype)
    array[:2] = expected[:2]
    expected[2:] = np.array(fill, dtype)
    return expected


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("dtype", "fill"), FILLS, ids=str)
def test_reads_the_types_and_fills_of_zarr_python(tmp_path, dtype, fill, zarr_format):
    value = np.array(fill, dtype)[()]
    theirs = zarr.create_array(
        tmp_path, shape=4, chunks=2, dtype=dtype, fill_value=value, zarr_format=zarr_format, compressors=None
    )
    expected = half_written(theirs, dtype, fill)
    assert_same(zarr_gpu.open_array(tmp_path)[:], expected, "cpu")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("dtype", "fill"), FILLS, ids=str)
def test_zarr_python_reads_our_types_and_fills(tmp_path, dtype, fill, zarr_format):
    if dtype is RECORD and not hasattr(zarr.dtype, "Struct"):
        pytest.skip("this zarr-python reads neither struct nor nested records")
    ours = zarr_gpu.create_array(tmp_path, shape=4, chunks=2, dtype=dtype, fill_value=fill, zarr_format=zarr_format)
    expected = half_written(ours, dtype, fill)
    assert_same(zarr.open_array(tmp_path, mode="r")[:], expected, "cpu")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "int2"])
def test_small_types_are_exchanged_with_tensorstore(tmp_path, name, zarr_format):
    dtype = np.dtype(getattr(ml_dtypes, name))
    expected = np.array([-1, 0, 1, 1]).astype(dtype)
    ours = zarr_gpu.create_array(tmp_path / "a", shape=4, chunks=2, dtype=name, fill_value=1, zarr_format=zarr_format)
    ours[:2] = expected[:2]
    assert in_tensorstore(tmp_path / "a", zarr_format).read().result().tolist() == expected.tolist()
    theirs = in_tensorstore(tmp_path / "b", zarr_format, create=True, shape=[4], dtype=dtype, fill_value=1)
    theirs[:2] = expected[:2]
    assert_same(zarr_gpu.open_array(tmp_path / "b")[:], expected, "cpu")


@pytest.mark.parametrize(
    ("data_type", "fill", "expected"),
    [
        ("int32", None, np.int32(0)),
        ("int32", 7.0, np.int32(7)),
        ("int64", 2**53 + 1, np.int64(2**53 + 1)),
        ("uint64", "18446744073709551615", np.uint64(2**64 - 1)),
        ("int64", -(2.0**63), np.int64(-(2**63))),
        ("bool", 1, np.True_),
        ("float32", "0x7fa00123", np.uint32(0x7FA00123).view("f4")),
        ("float16", "0x8000", np.float16(-0.0)),
        ("float64", float("nan"), np.float64("nan")),
        ("float64", "-Infinity", np.float64("-inf")),
        ("bfloat16", "NaN", np.uint16(0x7FC0).view(ml_dtypes.bfloat16)),
        ("float8_e4m3fnuz", "NaN", np.uint8(0x80).view(ml_dtypes.float8_e4m3fnuz)),
        ("float8_e8m0fnu", "NaN", np.uint8(0xFF).view(ml_dtypes.float8_e8m0fnu)),
        ("float6_e2m3fn", 1.5, ml_dtypes.float6_e2m3fn(1.5)),
        ("uint4", 15, ml_dtypes.uint4(15)),
        ("complex_float32", ["0x3f800000", -2], np.complex64(1 - 2j)),
        ("complex128", 3, np.complex128(3)),
        ({"name": "int16"}, -1, np.int16(-1)),
        ("r16", [1, 255], np.void(b"\x01\xff")),
        ("r16", "Af8=", np.void(b"\x01\xff")),
        (named("numpy.datetime64", unit="μs", scale_factor=1), "NaT", np.datetime64("NaT", "us")),
        (named("struct", fields=[{"name": "a", "data_type": "int16"}]), {"a": 5}, np.array((5,), [("a", "i2")])),
        (named("struct", fields=[["a", "float32"]]), "Infinity", np.array((np.inf,), [("a", "f4")])),
        (named("structured", fields=[["a", "int16"]]), "BQA=", np.array((5,), [("a", "i2")])),
    ],
    ids=str,
)
def test_v3_fill_spellings(data_type, fill, expected):
    assert_same(open_v3(data_type=data_type, fill_value=fill)[:1], np.asarray(expected)[None], "cpu")


@pytest.mark.parametrize("part", ["float16", "bfloat16", "float8_e5m2"])
def test_small_complex_types_hold_both_parts(part):
    values = open_v3(data_type=f"complex_{part}", fill_value=[1.5, -2])[:1]
    assert values.view(part).tolist() == [1.5, -2]


def test_a_record_fill_in_bytes_has_the_byte_order_of_the_chunks():
    data_type = named("structured", fields=[["a", "int16"]])
    assert open_v3(data_type=data_type, fill_value="AAU=", codecs=[named("bytes", endian="big")])[0]["a"] == 5
    fill = base64.b64encode(np.array((1, [2, 3]), [("a", ">i4"), ("b", ">u2", 2)]).tobytes()).decode()
    item = open_v2(dtype=[["a", ">i4"], ["b", ">u2", [2]]], fill_value=fill)[0]
    assert (item["a"], item["b"].tolist()) == (1, [2, 3])


@pytest.mark.parametrize("fill", [[1, 2, 3], "AQID"])
def test_variable_length_bytes_take_both_spellings_of_a_fill(fill):
    assert open_v3(data_type="bytes", fill_value=fill, codecs=["vlen-bytes"])[0] == b"\x01\x02\x03"


@pytest.mark.parametrize("fill", [0, None])
@pytest.mark.parametrize(
    ("dtype", "codec", "empty"),
    [("|S3", None, b""), ("<U3", None, ""), ("|O", "vlen-utf8", ""), ("|O", "vlen-bytes", b"")],
)
def test_v2_strings_with_a_fill_of_zero_or_null_are_empty(dtype, codec, empty, fill):
    array = open_v2(dtype=dtype, fill_value=fill, filters=codec and [{"id": codec}])
    assert array[:].tolist() == [empty] * 4
    assert (array.dtype.kind == "T") == (codec == "vlen-utf8")


def test_a_null_fill_reads_as_zero_and_is_reported_as_none():
    array = open_v2(dtype="<f4", fill_value=None)
    assert (array[0], array.fill_value) == (0, None)


def test_a_nan_payload_is_written_by_its_bits(tmp_path):
    fill = np.uint32(0x7FC00123).view("f4")
    zarr_gpu.create_array(tmp_path, shape=2, dtype="f4", fill_value=fill)
    assert in_tensorstore(tmp_path, 3).read().result().view("u4").tolist() == [0x7FC00123] * 2


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("u1", 256),
        ("u1", np.int64(-1)),
        ("i4", 1.5),
        ("i4", np.nan),
        ("int4", 8),
        ("bool", 2),
        ("f2", 1e10),
        ("f4", 1j),
        ("f4", "many"),
        ("f4", b"1"),
        ("float8_e4m3fn", np.inf),
        ("float4_e2m1fn", np.nan),
        ("U2", "abc"),
        ("S2", b"abc"),
        ("M8[s]", "never"),
        (RECORD, (1,)),
    ],
    ids=str,
)
def test_a_fill_that_the_type_cannot_hold_is_refused(dtype, fill):
    with pytest.raises(zarr_gpu.MetadataError, match="fill_value"):
        zarr_gpu.create_array(shape=2, dtype=dtype, fill_value=fill)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_padded_and_big_endian_records_keep_their_values(tmp_path, zarr_format):
    values = np.array([(1, 2.5), (3, -4.0)], np.dtype([("a", "u1"), ("b", ">f8")], align=True))
    zarr_gpu.create_array(tmp_path, data=values, zarr_format=zarr_format)
    assert zarr_gpu.open_array(tmp_path)[:].tolist() == values.tolist()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("items", [["a", "bc"], [b"a", b"\xff\x00"]], ids=["text", "bytes"])
def test_object_arrays_are_stored_as_what_they_hold(tmp_path, items, zarr_format):
    zarr_gpu.create_array(tmp_path, data=np.array(items, object), zarr_format=zarr_format)
    assert zarr.open_array(tmp_path, mode="r")[:].tolist() == items
