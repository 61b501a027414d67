"""xarray variables as sources. The expected values are those that xarray's own engine decodes."""

import pickle

import numpy as np
import pytest
import xarray as xr

import zarr_gpu as zg
from tests.loader.support import joined
from tests.loader.test_patches import crop
from tests.loader.test_running import Own
from tests.values import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

PACKINGS = [
    {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -32768},
    {"dtype": "uint8", "scale_factor": 0.3, "add_offset": 250.0, "_FillValue": 255},
    {"dtype": "float64", "_FillValue": -999.0},
    {"dtype": "float64"},
]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A file for each year, each packed in its own way."""
    rng, paths = np.random.default_rng(0), []
    for year, packing in enumerate(PACKINGS):
        values = np.where(rng.random((7, 4, 5)) < 0.2, np.nan, rng.uniform(260, 300, (7, 4, 5)))
        days = np.datetime64(f"200{year}-01-01", "ns") + np.arange(7).astype("m8[D]")
        dataset = xr.Dataset({"t": (("time", "y", "x"), values), "issued": ("time", days)}, {"time": days})
        paths.append(tmp_path_factory.mktemp("year"))
        dataset.to_zarr(paths[-1], encoding={"t": packing | {"chunks": (3, 2, 5)}}, zarr_format=2 + year % 2)
    return paths


def opened(paths, device):
    ours = [xr.open_dataset(path, engine="zarr_gpu", device=device) for path in paths]
    return ours, [xr.open_zarr(path, chunks=None) for path in paths]


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_datasets_with_different_packings_lie_end_to_end(paths, device, shuffle):
    ours, theirs = opened(paths, device)
    found = joined(zg.Loader(pickle.loads(pickle.dumps(zg.Rows(ours, positions=True))), 11, shuffle=shuffle))
    for name in ("t", "issued"):
        expected = np.stack([dataset[name].values for dataset in theirs])
        np.testing.assert_array_equal(found[name], expected[found["source"], found["position"]], strict=True)


@pytest.mark.parametrize(
    "choose",
    [
        lambda t: t.sel(time=slice("2000-01-02", None)).isel(y=[3, 0]),
        lambda t: t.transpose("x", "time", "y"),
        lambda t: t.isel(x=2, time=slice(None, None, -1)).variable,
        lambda t: t.compute() * 2,
    ],
)
def test_a_selection_is_unpacked_before_its_cast(paths, device, choose):
    (ours, again), (theirs, _) = opened(paths[:1] * 2, device)
    values = choose(theirs.t).values
    scale = np.arange(1, 1 + values.shape[-1]) / 8
    beside = again.t[: len(values)].rename(time="row", y="down", x="across")
    arrays = {"t": zg.Cast(choose(ours.t), "float32", scale=scale, offset=-1), "stored": beside}
    (batch,) = zg.Loader(zg.Windows(arrays, {"t": [0, 1]}), 9, shuffle=False)
    assert_same(batch["t"], (np.stack([values[:-1], values[1:]], 1) * scale - 1).astype("float32"), device)


@pytest.mark.parametrize("pad", [-5, "reflect"])
def test_a_pad_is_not_unpacked(paths, device, pad):
    ours, theirs = opened(paths, device)
    sampler = zg.Patches({"t": [dataset.t for dataset in ours]}, (3, 4), stride=3, pad=pad, positions=True)
    for patch, source, (y, x) in zip(*joined(zg.Loader(sampler, 9)).values(), strict=True):
        values = theirs[source].t.values
        expected = crop(
            np.pad(values, [(0, 0), (0, 3), (0, 3)], "reflect") if pad == "reflect" else values, (y, x), (3, 4), -5
        )
        np.testing.assert_array_equal(patch, expected)


def test_masked_items_are_no_foreground(paths):
    (ours,), _ = opened(paths[:1], "cpu")
    assert not np.isnan(joined(zg.Loader(zg.Patches({"t": ours.t}, (1, 1, 1), foreground="t"), 99))["t"]).any()


def test_a_sampler_of_the_users_may_select_from_variables(paths, device):
    (ours,), (theirs,) = opened(paths[:1], device)

    def select(samples, seed):
        return {"one": ours.t[samples], "each": zg.Cast([ours.t[sample, 0, 0] for sample in samples], scale=2)}

    (batch,) = zg.Loader(Own(7, select), 7, shuffle=False)
    assert_same(batch["one"], theirs.t.values, device)
    assert_same(batch["each"], theirs.t.values[:, 0, 0] * 2, device)


def test_packed_values_cross_to_the_gpu_and_never_come_back(paths, gpu, machine):
    rows = zg.Rows({"t": opened(paths[:1], "cuda")[0][0].t})
    machine.reset_counters()
    list(zg.Loader(rows, 7, shuffle=False))
    assert machine.launches["unpack"] == 1
    assert machine.bytes_to_host < 100


def test_values_that_were_changed_in_memory_are_the_ones_served(paths):
    (ours,), _ = opened(paths[:1], "cpu")
    ours.t[0] = 1
    assert (next(iter(zg.Loader(zg.Rows({"t": ours.t}), shuffle=False)))["t"] == 1).all()


@pytest.mark.parametrize("options", [{"engine": "zarr"}, {"engine": "zarr_gpu", "chunks": {}}])
def test_a_variable_that_would_be_read_whole_is_refused_at_once(paths, options):
    with pytest.raises(TypeError, match="variable 't' is not a selection"):
        zg.Rows({"t": xr.open_dataset(paths[0], **options).t})


def test_variables_whose_dimensions_lie_in_another_order_are_refused():
    values = np.arange(64).reshape(4, 4, 4)
    field, turned = xr.DataArray(values, dims=("time", "y", "x")), xr.DataArray(values, dims=("time", "x", "y"))
    still = field.isel(time=0)
    for make in (
        lambda: zg.Rows(xr.Dataset({"field": field, "still": still})),
        lambda: zg.Windows({"field": [field, zg.Cast(turned)]}, [0, 1]),
        lambda: zg.Patches({"field": field, "turned": turned}, (2, 2)),
        lambda: zg.Patches({"field": field.transpose("y", "x", "time"), "still": still}, (2, 2)),
    ):
        with pytest.raises(ValueError, match="axes count by position"):
            make()
    assert len(zg.Rows({"field": field, "turned": turned})) == 4
    assert len(zg.Patches({"field": field, "still": still, "name": "a"}, (2, 2))) == 4
