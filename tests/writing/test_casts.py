"""A float outside an integer's range saturates and NaN gives 0, whichever way it reaches the store."""

import math

import ml_dtypes
import numpy as np
import pytest

import zarr_gpu as zg
from tests.values import assert_same
from tests.writing.support import create, objects_in, put_on

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [np.nan, np.inf, -np.inf, 1e30, -1e30, 7e4, -7e4, 300.7, -1.5, -0.5, 127.9, 255.5, 2.0**31, 2.0**63, 2.0**64]
PAIRS = [("f4", "u1"), ("f4", "i4"), ("f8", "u8"), ("f8", "i8"), ("f2", "i2"), (ml_dtypes.bfloat16, "i1"), ("c8", "u2")]


def floats(dtype, shape=(9, 10)):
    return np.resize(FLOATS, shape).astype(dtype)


def clamped(values, dtype):
    """By Python's exact integers."""
    limits, reals = np.iinfo(dtype), np.real(values).astype(float).ravel().tolist()
    items = [0 if math.isnan(x) else int(min(max(x, limits.min), limits.max)) for x in reals]
    return np.array(items, dtype).reshape(np.shape(values))


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize(("encode", "on_device"), [("device", True), ("device", False), ("host", True)])
def test_assignment(device, source, target, encode, on_device):
    """To covered chunks, edge chunks and partly covered ones."""
    array = create(None, device, data=np.ones((10, 10), target), dtype=target, chunks=(4, 4), encode=encode)
    values, model = floats(source), np.ones((10, 10), target)
    array[1:], model[1:] = put_on(device, values) if on_device else values, clamped(values, target)
    assert_same(np.asarray(array), model, "cpu")


def test_values_that_come_to_the_host_in_waves(device):
    values = floats("f4", (100, 100))
    array = create(None, device, shape=values.shape, chunks=(32, 32), compressors="gzip")
    array[...] = put_on(device, values)
    assert_same(np.asarray(array), clamped(values, "u2"), "cpu")


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.float8_e4m3fn])
def test_scalars_lists_points_and_fields(dtype):
    values = floats(dtype, 15)
    expected = clamped(values, "u1")
    array = create(None, shape=(3, 15), chunks=(2, 4), dtype="u1")
    array[:1] = [values]
    array[1, np.arange(15)] = values
    array[2, 7] = values[7]
    assert array[:2].tolist() == [expected.tolist()] * 2
    assert array[2, 7] == 255
    records = create(None, shape=15, chunks=4, dtype=[("id", "u1"), ("at", "f4")], zarr_format=2)
    records["id"] = values
    assert records["id"].tolist() == expected.tolist()


def test_large_integers_beside_floats_in_a_list_stay_exact():
    array = create(None, shape=2, dtype="i8")
    array[...] = [2**63 - 2, 1.5]
    assert array[...].tolist() == [2**63 - 2, 1]


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("framework", [None, "numpy"])
def test_copies_and_mapped_blocks(device, source, target, framework):
    values, layout = floats(source), {"dtype": target, "chunks": (4, 4), "compressors": None}
    stored = create(None, device, data=values, dtype=source, chunks=(3, 5), compressors=None)
    mapped = zg.map_blocks(lambda block: block, stored, None, 1, framework=framework, memory_bytes=1, **layout)
    for result in (mapped, zg.copy(stored, None, **layout), create(None, device, data=stored, **layout)):
        assert_same(np.asarray(result), clamped(values, target), "cpu")


def test_mapped_blocks_keep_subnormal_results(device):
    values = np.array([1e-40, -1e-44, 1.0])
    result = zg.map_blocks(lambda block: block, create(None, device, data=values, dtype="f8"), None, dtype="f4")
    assert_same(np.asarray(result), values.astype("f4"), "cpu")


@pytest.mark.parametrize("on_device", [False, True])
def test_true_is_stored_as_1_whatever_its_byte(device, tmp_path, on_device):
    values = np.array([255, 0, 2, 1, 7, 0, 9], "u1").view(bool)
    array = create(tmp_path, device, shape=8, chunks=4, dtype=bool, compressors=None)
    array[:7] = put_on(device, values) if on_device else values
    assert objects_in(tmp_path) == {"c/0": b"\1\0\1\1", "c/1": b"\1\0\1\0"}
