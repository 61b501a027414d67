"""`out`, `dtype` and `explain`."""

import ml_dtypes
import numpy as np
import pytest

import zarr_gpu as zg
from tests.reading.arrays import BZ2, ZSTD, by_zarr
from tests.values import assert_same, to_host


@pytest.fixture(params=[ZSTD, BZ2], ids=["zstd", "bz2"])
def case(request, device, tmp_path):
    values = by_zarr(tmp_path, shape=(40, 50), chunks=(8, 50), compressors=[request.param])
    return zg.open_array(tmp_path, device=device), values


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", ml_dtypes.bfloat16, "float32", "complex64"])
def test_dtype_casts_as_numpy_does(case, device, dtype):
    array, values = case
    assert_same(array.read(np.s_[3:, ::2], dtype=dtype), values[3:, ::2].astype(dtype), device)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_floats_outside_an_integer_type_saturate(device, tmp_path, dtype):
    by_zarr(tmp_path, np.array([np.nan, -np.inf, -1e30, 2.9, 1e30, np.inf], "float32"), chunks=(4,))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    found = zg.open_array(tmp_path, device=device).read(dtype=dtype)
    assert_same(found, np.array([0, low, low, 2, high, high], dtype), device)


def test_out_of_any_strides_is_filled_and_nothing_beside_it(case, device):
    array, values = case
    whole, expected = array.xp.zeros((60, 90), "float32"), np.zeros((60, 90), "float32")
    out = whole[54:4:-1, 1:81:2].T
    assert array.read(out=out) is out
    expected[54:4:-1, 1:81:2] = values.T
    points = np.array([[1, 39, 1], [0, 7, 8]]), np.array([49, 0, 3])
    array.read(points, out=whole[:2, :3])
    expected[:2, :3] = values[points]
    assert_same(whole, expected, device)


def test_out_decides_the_device(case, device):
    array, values = case
    assert_same(array.read(out=np.empty_like(values)), values, "cpu")
    assert_same(array.with_device("cpu").read(out=array.xp.empty(values.shape, "uint16")), values, device)


def test_unsuitable_out_is_refused(case):
    array, values = case
    with pytest.raises(ValueError, match=r"out has shape \(50, 40\), and the selection has \(40, 50\)"):
        array.read(out=np.empty((50, 40)))
    with pytest.raises(ValueError, match="out has type float64, and dtype is int8"):
        array.read(out=np.empty((40, 50)), dtype="int8")
    with pytest.raises(ValueError, match="read-only"):
        array.read(out=np.broadcast_to(values[0], (40, 50)))
    with pytest.raises(TypeError, match="out must be"):
        array.read(0, out=[0] * 50)


def test_complex_values_are_not_cut_to_real_ones(device, tmp_path):
    by_zarr(tmp_path, np.array([1j]), chunks=(1,))
    with pytest.raises(TypeError, match="complex128 cannot be read as float32"):
        zg.open_array(tmp_path, device=device).read(dtype="float32")


def test_results_are_the_callers_own(device):
    array = zg.create_array(None, data=np.arange(8), chunks=(8,), compressors=None, device=device)
    array[...][...] = 0
    assert to_host(array[...]).tolist() == list(range(8))


def test_explain_counts_what_a_read_takes(device, tmp_path):
    values = np.arange(64 * 64, dtype="uint16").reshape(64, 64)
    values[:16, :16] = 0
    by_zarr(tmp_path / "plain", values, chunks=(16, 16))
    by_zarr(tmp_path / "sharded", values, chunks=(16, 16), shards=(64, 64), compressors=None)
    plain = zg.open_array(tmp_path / "plain", device=device).explain(np.s_[0, :40])
    assert (plain.chunks, plain.missing_chunks, plain.wanted_bytes, plain.decoded_bytes) == (3, 1, 80, 1536)
    assert plain.stored_bytes == sum((tmp_path / f"plain/c/0/{x}").stat().st_size for x in (1, 2))
    assert plain.route == ("host" if device == "cpu" else "device")
    sharded = zg.open_array(tmp_path / "sharded", device=device, decode="host").explain()
    assert (sharded.requests, sharded.stored_bytes, sharded.route) == (1, 15 * 512, "host")
    assert "16 chunks (1 missing) in 1 requests" in str(sharded)
