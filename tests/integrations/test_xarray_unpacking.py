"""Masking and scaling give xarray's own types and bits."""

import numpy as np
import pytest
import xarray as xr
from xarray.backends.zarr import FillValueCoder

import zarr_gpu as zg
from tests.integrations.datasets import QUIET, ours, theirs
from tests.values import assert_same

pytestmark = QUIET

# Before this release, xarray compared float32 values with a missing_value of float64, which then marks nothing.
ROUNDS_MARKS = tuple(map(int, xr.__version__.split(".")[:2])) >= (2026, 12)


def stored(folder, values, attributes, fill=None, version=3):
    if fill is not None and version == 3:
        attributes = attributes | {"_FillValue": FillValueCoder.encode(fill, values.dtype)}
    zg.create_group(folder, zarr_format=version, overwrite=True, durable=False).create_array(
        "v", data=values, chunks=(700,), dimension_names=["x"], attributes=attributes, fill_value=fill
    )
    return folder


def random_case(rng, dtype):
    values = rng.integers(0, 256, 1100 * dtype.itemsize, np.uint8).view(dtype).copy()  # subnormals and NaNs too
    values[:4] = 0, 1, 99, 100
    if dtype.kind == "f":
        values[4:8] = -0.0, np.finfo(dtype).smallest_subnormal, np.inf, np.nan
    marks = rng.choice(values[np.isfinite(values)][[0, 2, 20, 21]], 3)
    choices = {
        "scale_factor": [0.01, -1e-3, 1e-40, 3.0],
        "add_offset": [273.15, 0.0, 5],
        "missing_value": [marks[0].item(), marks[:2].tolist(), 99.5, 1 << 40],
        "_Unsigned": ["true", "false"] if dtype.kind in "iu" else [None],
    }
    attributes = {key: items[rng.integers(len(items))] for key, items in choices.items() if rng.random() < 0.5}
    fill = [None, marks[2], dtype.type(np.nan) if dtype.kind == "f" else marks[2]][rng.integers(3)]
    if attributes.get("_Unsigned") == "false" and dtype.kind == "u" and fill is not None:
        fill = dtype.type(99)  # xarray refuses one that the signed type cannot hold
    return values, {key: value for key, value in attributes.items() if value is not None}, fill


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u8", "f2", "f4", "f8"])
def test_random_attributes(tmp_path, dtype, device):
    rng = np.random.default_rng(list(dtype.encode()))
    for case in range(14):
        values, attributes, fill = random_case(rng, np.dtype(dtype))
        store = stored(tmp_path, values, attributes, fill, version=2 + case % 2)
        assert_same(ours(store, device=device).v.data, theirs(store).v.data, device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "attributes", "fill", "is_on_device"),
    [
        ("i2", {"scale_factor": 0.5, "add_offset": 1.0}, -1, True),
        ("i1", {"_Unsigned": "true"}, -1, True),
        ("i1", {"_Unsigned": "true"}, None, True),
        ("i1", {"dtype": "bool"}, None, True),
        ("i2", {"units": "days"}, -1, True),
        ("f4", {"scale_factor": 0.1}, np.nan, True),
        ("c8", {}, complex(np.nan, np.nan), True),
        ("c8", {}, 2 + 0j, False),
        ("i2", {"scale_factor": 3}, None, False),
        ("i2", {"missing_value": list(range(9))}, None, False),
    ],
    ids=str,
)
def test_all_but_rare_attributes_are_applied_on_the_device(tmp_path, dtype, attributes, fill, is_on_device, machine):
    store = stored(tmp_path, np.arange(-100, 100).astype(dtype), attributes, fill)
    machine.reset_counters()
    found = ours(store, device="cuda", decode="device").v.data
    assert machine.bytes_to_host < 100
    assert any(name != "unpack" for name in machine.launches) == is_on_device
    assert_same(found, theirs(store).v.data, "cuda")


def test_a_missing_value_is_rounded_as_the_stored_floats_were(tmp_path, device):
    store = stored(tmp_path, np.array([1, 1e20, 2], "f4"), {"missing_value": 1e20})
    expected = theirs(store).v.data if ROUNDS_MARKS else np.array([1, np.nan, 2], "f4")
    assert np.isnan(expected[1])
    assert_same(ours(store, device=device).v.data, expected, device)


def test_values_of_many_parts(tmp_path):
    values = np.random.default_rng(0).integers(-5, 5, 2_300_001, np.int16)
    attributes = {"scale_factor": 0.1, "_FillValue": 3}
    zg.create_group(tmp_path).create_array("v", data=values, dimension_names=["x"], attributes=attributes)
    assert_same(ours(tmp_path).v.data, np.where(values == 3, np.nan, values * 0.1), "cpu")
