"""CuPy variables are stored with the types, attributes and bits that xarray gives the same values in NumPy."""

import numpy as np
import pytest
import xarray as xr

import zarr_gpu as zg
from tests.integrations.datasets import PACKED, QUIET, assert_as_expected, ours, theirs
from tests.values import assert_same
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.integrations.xarray.encoding import encoded

pytestmark = QUIET

NAT = np.iinfo(np.int64).min
ON_THE_DEVICE = [
    ("f8", {}, PACKED | {"add_offset": 28.0}),
    ("f4", {}, PACKED | {"add_offset": 28.1}),
    ("f4", {}, {"dtype": "i4", "scale_factor": np.float64(1e-7), "_FillValue": np.int32(-2147483647)}),
    ("f4", {}, {"dtype": "i2", "scale_factor": np.float32(0.1), "add_offset": np.float32(3.3), "missing_value": -999}),
    ("f4", {}, {"dtype": "u1", "scale_factor": 0.5, "add_offset": -1}),
    ("f2", {}, {"dtype": "i2", "scale_factor": 0.1, "add_offset": 0.3, "_FillValue": -2048}),
    ("f8", {}, {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.5, "_FillValue": -1}),
    ("f4", {}, {"dtype": "u2", "_Unsigned": "false", "add_offset": 50.0, "_FillValue": 999}),
    ("f8", {}, {"dtype": "u8", "_FillValue": 1 << 40}),
    ("f8", {"units": "hours"}, {"dtype": "i4", "_FillValue": -1}),
    ("f4", {}, {"_FillValue": 1e20}),
    ("f8", {}, {"dtype": "f2"}),
    ("f4", {}, {"scale_factor": 0.7, "add_offset": 1}),  # stored as float64
    ("u1", {}, {"scale_factor": 0.7}),
    ("f8", {}, {"dtype": "f4", "scale_factor": 1e42, "_FillValue": np.nan}),  # the results are subnormal
    ("i2", {}, {"dtype": "i1", "scale_factor": 2.0}),
    ("i8", {"units": "days"}, {"dtype": "i2", "_FillValue": -1}),
    ("i8", {}, {"_FillValue": -1}),
    ("u1", {}, {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}),
    ("?", {}, {"dtype": "i1"}),
    ("c8", {}, {}),
]
ON_THE_HOST = [
    ("c8", {}, {"_FillValue": 2 + 0j}),
    ("f8", {}, PACKED | {"dtype": ">i2", "add_offset": 28.0}),
    ("i4", {}, {"dtype": "i1", "add_offset": 50, "_FillValue": 99}),
    ("f8", {"units": "days"}, {"dtype": "f4", "scale_factor": 0.3, "_FillValue": -1}),
]


def variable_for(dtype, attributes, encoding):
    values = np.random.default_rng(0).uniform(0, 100, (50, 30))
    values[0] = np.arange(30) / 4  # ties in rounding
    values = (values > 50 if dtype == "?" else values).astype(dtype)
    if {"_FillValue", "missing_value"} & encoding.keys() and values.dtype.kind in "fc":
        values[1::7, ::3] = np.nan
    if values.dtype == np.int64 and attributes:
        values[1::7, ::3] = NAT
    return xr.Variable(("y", "x"), values, attributes, encoding)


def assert_stored_as_by_xarray(folder, given, on_host):
    zg.to_zarr(xr.Dataset({"v": given}), folder / "ours", durable=False)
    xr.Dataset({"v": on_host}).to_zarr(folder / "theirs")
    assert_as_expected(theirs(folder / "ours", decode_cf=False), theirs(folder / "theirs", decode_cf=False), "cpu")


@pytest.mark.parametrize("case", ON_THE_DEVICE + ON_THE_HOST, ids=str)
def test_the_stored_bits_are_xarrays(tmp_path, case, gpu):
    variable = variable_for(*case)
    given = variable.copy(data=gpu.upload(variable.data))
    assert_stored_as_by_xarray(tmp_path, given, variable)
    assert_same(given.data, variable.data, "cuda")


@pytest.mark.parametrize("case", ON_THE_DEVICE, ids=str)
def test_the_values_stay_on_the_device(case, gpu, monkeypatch):
    variable = variable_for(*case)
    given = variable.copy(data=gpu.upload(variable.data))
    monkeypatch.setattr(Gpu, "download", lambda *_: pytest.fail("the values were copied to the host"))
    assert_same(encoded("v", given, True).data, encoded("v", variable, True).data, "cuda")


@pytest.mark.parametrize("case", [ON_THE_DEVICE[1], ON_THE_HOST[1]], ids=["device", "host"])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda v: v.T[::-2], id="strided"),
        pytest.param(lambda v: v[1, 0], id="one NaN"),
        pytest.param(lambda v: v[2, 2], id="one number"),
        pytest.param(lambda v: v[:0], id="empty"),
        pytest.param(lambda v: v.chunk({"y": 20}), id="dask"),
    ],
)
def test_any_layout_is_packed(tmp_path, case, change, gpu):
    variable = variable_for(*case)
    assert_stored_as_by_xarray(tmp_path, change(variable.copy(data=gpu.upload(variable.data))), change(variable))


@pytest.mark.parametrize("chunks", [None, {}], ids=["whole", "dask"])
@pytest.mark.parametrize("number", [0, 1])
def test_a_packed_variable_is_read_and_written_back_on_any_gpu(tmp_path, number, chunks, gpu):
    if number >= gpu.xp.cuda.runtime.getDeviceCount():
        pytest.skip("needs two GPUs")
    xr.Dataset({"v": variable_for(*ON_THE_DEVICE[0])}).to_zarr(tmp_path / "a")
    zg.to_zarr(ours(tmp_path / "a", device=f"cuda:{number}", chunks=chunks), tmp_path / "b", durable=False)
    assert_as_expected(theirs(tmp_path / "b", decode_cf=False), theirs(tmp_path / "a", decode_cf=False), "cpu")
    assert resolve("cuda") is gpu


@pytest.mark.parametrize(("value", "message"), [(700.0, "outside the range of int16"), (np.inf, "no infinity")])
def test_values_that_do_not_fit_are_refused(tmp_path, value, message, gpu):
    dataset = xr.Dataset({"v": ("x", gpu.upload(np.array([280, np.nan, value])))})
    with pytest.raises(ValueError, match=message):
        zg.to_zarr(dataset, tmp_path, encoding={"v": PACKED})


@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(("dtype", "stored", "mark"), [("f4", "i4", -2147483647), ("f2", "i2", -9999)])
def test_a_fill_value_that_the_floats_cannot_hold_still_marks_nan(tmp_path, key, dtype, stored, mark, device):
    values, gpu = np.array([1.5, np.nan], dtype), resolve(device)
    dataset = xr.Dataset({"v": ("x", values if gpu is None else gpu.upload(values))})
    zg.to_zarr(dataset, tmp_path, encoding={"v": {"dtype": stored, "scale_factor": 0.5, key: mark}})
    np.testing.assert_array_equal(theirs(tmp_path).v.values, values)
