"""Values come back within their codec's precision, or the write is refused."""

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numcodecs import AsType, Categorize, Delta, FixedScaleOffset, Quantize
from numcodecs.abc import Codec

import zarr_gpu as zg

PACKED = FixedScaleOffset(1000, 10, "f8", "u1")
NOISE = np.random.default_rng(0).normal(size=100_000)


def create(store=None, **keywords):
    return zg.create_array(store, zarr_format=2, durable=False, **keywords)


@pytest.mark.parametrize(
    ("codec", "values"),
    [
        (PACKED, np.array([1000.0, 0, 1002])),
        (FixedScaleOffset(0, 1, "i8", "f4"), np.array([1, 2**24 + 1, 3])),
        (Delta("f4"), np.array([1.5, 1e8, 3.5, 4.5], "f4")),
        (Delta("i4", "i1"), np.array([100, 200, 0], "i4")),
        (AsType("f8", "c16"), np.array([1, 2 + 1j, 3])),
        (AsType("?", "i4"), np.array([0, 1, 2], "i4")),
        (AsType("M8[ns]", "M8[s]"), np.array(["2000-01-01", "2500-01-01", "2001-01-01"], "M8[s]")),
        (Quantize(2, "f8", "f2"), np.array([1.0, 1e6, 3])),
        (numcodecs.PackBits(), np.array([0, 1, 2], "u1")),
        (Categorize(["a", "b"], "U1"), np.array(["a", "c", "b"])),
    ],
    ids=str,
)
@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_filter_refuses_what_would_read_back_as_another_value(codec, values, repeats):
    array = create(objects := {}, shape=len(values) * repeats, chunks=len(values), dtype=values.dtype, filters=[codec])
    with pytest.raises(ValueError, match="cannot store"):
        array[:] = np.tile(values, repeats)
    assert list(objects) == [".zarray"]


@pytest.mark.parametrize(
    ("codec", "values", "tolerance"),
    [
        (Delta("f4"), NOISE.astype("f4"), 1e-3),
        (FixedScaleOffset(280, 100, "f4", "i2"), (280 + 10 * NOISE).astype("f4"), 0.0051),
        (FixedScaleOffset(0, 0.1, "i4", "i2"), (1000 * NOISE).astype("i4"), 6),
        (Quantize(3, "f8", "f4"), NOISE, 1e-3),
        (AsType("f2", "f8"), NOISE, 2e-3),
    ],
    ids=lambda value: getattr(value, "codec_id", ""),
)
def test_a_filter_may_round(tmp_path, codec, values, tolerance):
    create(tmp_path, data=values, chunks=70_000, filters=[codec])
    np.testing.assert_allclose(zarr.open_array(tmp_path)[:], values, rtol=0, atol=tolerance)


@pytest.mark.parametrize("order", "CF")
def test_a_fill_value_that_a_filter_cannot_hold_may_only_pad(tmp_path, order):
    array = create(tmp_path, shape=(5, 3), chunks=(2, 4), dtype="f8", filters=[PACKED], order=order)
    with pytest.raises(ValueError, match="that is the fill value"):
        array[0] = 1001
    array[:] = values = 1000 + np.arange(15.0).reshape(5, 3)
    array[4, 2] = values[4, 2] = 1020
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:], values)


def test_packbits_may_drop_low_bits_but_not_high_ones():
    serializer = {"name": "packbits", "configuration": {"first_bit": 1, "last_bit": 3}}
    array = zg.create_array(data=np.array([-8, 7], "i2"), serializer=serializer)
    with pytest.raises(ValueError, match="cannot store 8"):
        array[0] = 8
    assert array[:].tolist() == [-8, 6]


class Narrowing(Codec):
    codec_id = "test_narrowing"

    def encode(self, buf):
        return np.asarray(buf).astype("u1")

    def decode(self, buf, out=None):
        return np.frombuffer(buf, "u1").astype("u2")


def test_a_codec_of_another_package_may_not_lose_values(monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, Narrowing.codec_id, Narrowing)
    array = create(data=np.array([1, 255], "u2"), compressors={"id": Narrowing.codec_id})
    with pytest.raises(ValueError, match="read back as others"):
        array[1] = 300
    assert array[:].tolist() == [1, 255]


class Native(Narrowing):
    """As image formats do, it stores values, and gives them back in this machine's byte order."""

    def encode(self, buf):
        return np.asarray(buf).astype("u2")

    def decode(self, buf, out=None):
        return np.frombuffer(buf, "u2")


def test_a_codec_of_another_package_may_not_swap_bytes(monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, Native.codec_id, Native)
    with pytest.raises(ValueError, match="byte order"):
        create(data=np.array([0x4041, 0x5150], ">u2"), compressors={"id": Native.codec_id})


def test_an_image_codec_may_be_lossy():
    pytest.importorskip("imagecodecs.numcodecs").register_codecs(verbose=False)
    for brightness in 3, 256:
        pixels = np.random.default_rng(0).integers(0, brightness, (32, 32), "u1")
        stored = create(data=pixels, compressors={"id": "imagecodecs_jpeg", "level": 50})[:]
        assert 0 < np.abs(stored.astype(int) - pixels).mean() < 30


def test_zfp_refuses_a_tolerance_that_it_misses():
    pytest.importorskip("zfpy")
    with pytest.raises(ValueError, match="cannot store"):
        create(data=np.array([1e12, 1, 2, 3], "f4"), compressors={"id": "zfpy", "mode": 4, "tolerance": 0.01})


@pytest.mark.parametrize("dtype", [str, "U4"])
@pytest.mark.parametrize(
    "values",
    [
        ["x", None],
        np.array(["x", np.nan], object),
        np.array(["x", None], np.dtypes.StringDType(na_object=None)),
        pd.array(["x", None], "string"),
    ],
    ids=["list", "objects", "StringDType", "pandas"],
)
def test_a_missing_string_is_refused(values, dtype):
    array = zg.create_array(data=["a", "b"], dtype=dtype)
    for write in (
        lambda: array.__setitem__(..., values),
        lambda: array.append(values),
        lambda: zg.create_array(data=values if isinstance(values, list) else np.asarray(values), dtype=dtype),
        lambda: zg.to_zarr(xr.Dataset({"name": ("x", np.asarray(values, object))}), None),
    ):
        with pytest.raises(ValueError, match="no missing string"):
            write()
    assert array[:].tolist() == ["a", "b"]


TIMES = pd.date_range("2031-03-04", periods=4, freq="10s")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("encoding", "fits"),
    [
        ({"dtype": "datetime64[s]"}, True),
        ({"dtype": "datetime64[m]"}, False),
        ({"dtype": "float32", "units": "seconds since 1970-01-01"}, False),
        ({"dtype": "float32", "units": "days since 2030-01-01"}, False),
        ({"dtype": "float64", "units": "days since 1970-01-01"}, True),
    ],
    ids=str,
)
def test_times_come_back_or_are_refused(tmp_path, encoding, fits):
    dataset = xr.Dataset({"when": ("n", TIMES)})
    if not fits:
        with pytest.raises(ValueError, match="the times do not fit"):
            zg.to_zarr(dataset, tmp_path, encoding={"when": encoding})
        return
    zg.to_zarr(dataset, tmp_path, encoding={"when": encoding})
    assert abs(xr.open_zarr(tmp_path).when.to_numpy() - TIMES.to_numpy()).max() < np.timedelta64(1, "ms")
