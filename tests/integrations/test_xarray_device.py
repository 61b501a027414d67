"""`to_device`, and the manual's tables of xarray's everyday operations. xarray on NumPy is the oracle."""

import contextlib
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zarr_gpu as zg
from tests.integrations.datasets import QUIET, ours, theirs, weather
from tests.project.processes import CHECKOUT
from tests.values import assert_same, is_cupy, to_host
from zarr_gpu import to_device

pytestmark = QUIET

KINDS = {
    "in memory": lambda store: weather(),
    "big-endian": lambda store: weather().assign(rain=weather().rain.astype(">f4")),
    "dask": lambda store: weather().chunk(time=4),
    "unread, of xarray's engine": theirs,
    "unread, of ours": lambda store: ours(store, device="cpu"),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    zg.to_zarr(weather(), folder := tmp_path_factory.mktemp("weather"), durable=False)
    return folder


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_numbers_move_there_and_back(store, make, device):
    given, expected = make(store), make(store).compute()
    moved = to_device(given, device)
    for name, variable in expected.variables.items():
        where = device if variable.dtype.kind in "biuf" else "cpu"
        data = moved.variables[name].compute().data if name not in moved.xindexes else moved[name].data
        assert is_cupy(data) == (where == "cuda"), name
        np.testing.assert_array_equal(to_host(data), variable.data)
        assert repr(moved.variables[name].encoding) == repr(variable.encoding)
    assert moved.chunks == given.chunks
    for back in (to_device(moved, "cpu"), to_device(pickle.loads(pickle.dumps(moved)), "cpu"), given):
        assert not any(is_cupy(variable.data) for variable in back.compute().variables.values())
        xr.testing.assert_identical(back, expected)


def test_coordinates_compute_on_the_device_and_still_select_and_align(device):
    host = weather()
    moved = to_device(host, device)
    for work in (
        lambda ds: np.cos(ds.lat) * ds.rain * ds.area,
        lambda ds: ds.rain.where(ds.lat > 0),
        lambda ds: (part := ds.sel(lat=slice(0, 60), lon=2)).rain * part.lat * part.lon,
        lambda ds: ds.rain + host.rain.isel(lat=[0, 3]).drop_vars("area"),
    ):
        found = work(moved)
        assert is_cupy(found.data) == (device == "cuda")
        xr.testing.assert_allclose(found.as_numpy(), work(host))


def test_a_coordinate_that_is_moved_alone_drops_no_other(store, device):
    dataset = ours(store, device=device)
    xr.testing.assert_identical(
        (to_device(dataset.area, device) * dataset.rain).as_numpy(), weather().area * weather().rain
    )


def test_arrays_variables_and_trees(device):
    host = weather()
    array, variable = to_device(host.rain, device), to_device(host.rain.variable, device)
    for data in (array.data, variable.data, to_device(array, device).data):
        assert_same(data, host.rain.data, device)
    assert_same(array.area.data, host.area.data, device)
    assert to_device(array, device).data is array.data
    xr.testing.assert_identical(to_device(array, "cpu"), host.rain)
    stacked = host.rain.stack(point=["lat", "lon"])
    xr.testing.assert_identical(to_device(stacked, device).as_numpy().unstack(), stacked.unstack())
    tree = xr.DataTree.from_dict({"/": host[["land"]], "a/b": host[["rain"]]}, name="root")
    assert_same(to_device(tree, device)["a/b"].rain.data, host.rain.data, device)
    xr.testing.assert_identical(to_device(to_device(tree, device), "cpu"), tree)


def test_unread_values_stay_unread(tmp_path, device):
    zg.to_zarr(xr.Dataset({"v": ("x", np.arange(1, 5))}), tmp_path, encoding={"v": {"chunks": 2}})
    (tmp_path / "v/c/0").write_bytes(b"damaged")
    for dataset in (theirs(tmp_path), ours(tmp_path, device=device), theirs(tmp_path, chunks={})):
        assert_same(to_device(dataset, device).v[2:].compute().data, np.array([3, 4]), device)


def test_values_move_between_gpus(gpu):
    if gpu.xp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    moved = to_device(to_device(weather(), "cuda:0"), "cuda:1")
    assert (moved.rain.data.device.id, moved.lat.data.device.id) == (1, 1)
    assert_same(moved.rain.data, weather().rain.data, "cuda")


def test_an_assignment_to_the_hosts_copy_is_refused(gpu):
    with pytest.raises(ValueError, match="read-only"):
        to_device(weather().rain, "cuda").values[0] = 0


def test_wrong_arguments():
    with pytest.raises(TypeError, match="not ndarray"):
        to_device(np.ones(3), "cpu")
    with pytest.raises(ValueError, match="device must be"):
        to_device(weather(), "gpu")


def table_after(heading):
    """The code in each row of one of the manual's tables."""
    table = (CHECKOUT / "docs/xarray.md").read_text("utf-8").partition(heading)[2].partition("\n\n")[0]
    return [cells for row in table.splitlines() if (cells := re.findall("`(.*?)`", row))]


WORKING, FAILING = table_after("| Operation | Example |"), table_after("| Fails on a GPU | Write instead |")


@pytest.fixture(scope="module")
def temperatures(tmp_path_factory):
    values = np.random.default_rng(0).uniform(250, 310, (6, 4, 5))
    coords = {"time": pd.date_range("2024-01-29", periods=6), "lat": [0.0, 40, 82, 88], "lon": np.arange(5.0)}
    zg.to_zarr(xr.Dataset({"t2m": (("time", "lat", "lon"), values)}, coords), folder := tmp_path_factory.mktemp("t"))
    return folder


def result_of(code, dataset, folder):
    with contextlib.chdir(folder), xr.set_options(use_flox=False):
        result = eval(code, {"ds": dataset, "np": np, "xr": xr, "zg": zg})
        if "copy.zarr" in code:
            return theirs("copy.zarr").load()
    return result.to_xarray() if isinstance(result, pd.DataFrame) else result.compute()


@pytest.mark.parametrize("code", [code for (code,) in WORKING])
def test_what_the_manual_says_works(temperatures, code, gpu, tmp_path):
    expected = result_of(code, theirs(temperatures), tmp_path)
    for dataset in (ours(temperatures, device="cuda"), to_device(theirs(temperatures).load(), "cuda")):
        found = result_of(code, dataset, tmp_path)
        assert "dataframe" in code or is_cupy(found.data)
        xr.testing.assert_allclose(found.as_numpy(), expected)


@pytest.mark.parametrize(("failing", "instead"), FAILING, ids=[row[0] for row in FAILING])
def test_what_the_manual_says_fails_and_its_way_round(
    temperatures, failing, instead, gpu, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("ZARR_GPU_DEVICE", "cuda")
    with pytest.raises((TypeError, ValueError)):
        result_of(failing, ours(temperatures), tmp_path_factory.mktemp("failing"))
    found = result_of(instead, ours(temperatures), tmp_path_factory.mktemp("found"))
    xr.testing.assert_allclose(
        found.as_numpy(), result_of(failing, theirs(temperatures), tmp_path_factory.mktemp("host"))
    )


def test_the_manual_has_both_tables():
    assert min(len(WORKING), len(FAILING)) > 5


def test_a_moved_dataset_gives_the_same_data_frame(device):
    dataset = weather()[["rain", "land"]]
    pd.testing.assert_frame_equal(to_device(dataset, device).to_dataframe(), dataset.to_dataframe())
