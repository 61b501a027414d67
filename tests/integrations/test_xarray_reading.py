import asyncio
import pickle

import numpy as np
import pytest
import xarray as xr
import zarr
import zarr.dtype

import zarr_gpu as zg
from tests.integrations.datasets import QUIET, assert_as_expected, ours, plain_encoding, theirs, weather
from tests.project.processes import run_python
from tests.values import assert_same, is_cupy

pytestmark = QUIET


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    found = {version: tmp_path_factory.mktemp("weather") for version in (2, 3)}
    for version, path in found.items():
        weather().to_zarr(path, zarr_format=version, mode="w", consolidated=True)
    return found


@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("version", [2, 3])
def test_a_dataset_equals_that_of_xarrays_own_engine(stores, version, consolidated, device):
    found, expected = ours(stores[version], device=device, consolidated=consolidated), theirs(stores[version])
    for name, variable in expected.variables.items():
        assert plain_encoding(found.variables[name]) == plain_encoding(variable), name
    assert (found.encoding, set(found.xindexes)) == (expected.encoding, set(expected.xindexes))
    assert_as_expected(found, expected, device)


@pytest.mark.parametrize(
    "keywords",
    [
        {"decode_cf": False},
        {"mask_and_scale": False},
        {"mask_and_scale": {"rain": False}},
        {"decode_times": False},
        {"decode_times": xr.coders.CFDatetimeCoder(time_unit="s"), "decode_timedelta": False},
        {"decode_coords": False},
        {"drop_variables": "time"},
        {"drop_variables": ["rain", "area"], "create_default_indexes": False},
    ],
    ids=",".join,
)
def test_the_decoding_keywords_mean_the_same(stores, keywords, device):
    assert_as_expected(ours(stores[3], device=device, **keywords), theirs(stores[3], **keywords), device)


def random_indexers(rng, sizes):
    indexers = {}
    for dim, size in sizes.items():
        choices = [
            slice(None),
            int(rng.integers(-size, size)),
            slice(*rng.integers(-size, size + 1, 2).tolist(), int(rng.choice([1, 2, -1]))),
            rng.integers(-size, size, 3),
            rng.random(size) < 0.6,
            xr.Variable("point", rng.integers(0, size, 4)),
            xr.Variable(("row", "point"), rng.integers(0, size, (2, 4))),
        ]
        indexers[dim] = choices[rng.integers(len(choices))]
    return indexers


def test_any_selection_equals_that_from_memory(stores, device):
    rng = np.random.default_rng(0)
    lazy, loaded = ours(stores[3], device=device).temperature.variable, theirs(stores[3]).temperature.variable.load()
    for _ in range(60):
        indexers = random_indexers(rng, loaded.sizes)
        found, expected = lazy.isel(indexers), loaded.isel(indexers)
        if expected.size and expected.ndim and rng.random() < 0.5:
            order, last = rng.permutation(expected.dims).tolist(), {expected.dims[0]: [-1, 0]}
            found, expected = found.transpose(*order).isel(last), expected.transpose(*order).isel(last)
        assert found.dims == expected.dims
        assert_same(found.data, expected.data, device)


@pytest.mark.parametrize("chunks", [None, {}, {"lon": -1}, "auto"], ids=str)
def test_values_never_visit_the_host(stores, chunks, machine, device):
    def selected(dataset):
        return dataset[["temperature", "rain"]].sel(lon=[5.0, 1.0]).isel(time=[4, 0, 1]).drop_vars("area")

    expected = theirs(stores[3], chunks=chunks, drop_variables="note")
    found = ours(stores[3], device=device, chunks=chunks, drop_variables="note")
    assert found.rain.chunks == expected.rain.chunks
    machine.reset_counters()
    found = selected(found).compute()
    assert machine.bytes_to_host <= 4 * (12 + 12)  # each chunk's status
    assert_as_expected(found, selected(expected), device)


@pytest.mark.parametrize("chunks", [None, {}], ids=str)
def test_a_time_mean_is_computed_where_the_values_are(stores, chunks, device):
    mean = ours(stores[2], device=device, chunks=chunks).temperature.mean("time")
    if chunks is not None:
        assert is_cupy(mean.data._meta) == (device != "cpu")
    assert is_cupy(mean.compute().data) == (device != "cpu")
    xr.testing.assert_allclose(mean.as_numpy(), theirs(stores[2]).temperature.mean("time"))


OPERATIONS = {
    "concat of read values": lambda d: xr.concat([d.rain.compute(), d.temperature.compute()], "time"),
    "arithmetic": lambda d: d.rain * d["count"] + d.temperature[:, 1:],
    "expand_dims": lambda d: d.rain.expand_dims(member=2),
    "broadcast": lambda d: xr.broadcast(d["count"], d.rain)[0],
    "stack": lambda d: d.rain.stack(cell=("lat", "lon")),
    "groupby": lambda d: d.rain.groupby("time.day").max(),
    "where": lambda d: d.rain.where(d.land),
    "shift": lambda d: d.rain.shift(time=1),
    "roll": lambda d: d.rain.roll(lon=2),
    "ufunc": lambda d: np.sqrt(d.rain),
    "deep copy": lambda d: d.rain.copy(),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operations_on_unread_values_stay_on_the_device(stores, operation, device):
    found = OPERATIONS[operation](ours(stores[3], device=device))
    expected = OPERATIONS[operation](theirs(stores[3]))
    assert found.dims == expected.dims
    assert_same(found.data, expected.data, device)


@pytest.mark.parametrize(
    "operation",
    [
        lambda d: xr.concat([d.rain.T, d.temperature.T], "time").data,
        lambda d: d.rain.reindex(lon=[1.0, 99.0]).data,
        lambda d: d.rain[1:].values,
    ],
)
def test_where_xarray_insists_on_numpy_unread_values_are_copied_to_the_host(stores, operation, device):
    assert_same(operation(ours(stores[3], device=device)), operation(theirs(stores[3])), "cpu")


def test_chunking_later_and_pickling_keep_the_device(stores, device):
    found = pickle.loads(pickle.dumps(ours(stores[3], device=device).isel(time=slice(1, 5)).chunk(time=3)))
    assert_as_expected(found, theirs(stores[3]).isel(time=slice(1, 5)), device)


def test_many_stores_open_as_one(tmp_path, device):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, start in zip(paths, ("2000-01-01", "2000-01-07"), strict=True):
        weather(start)[["temperature"]].to_zarr(path)
    found = xr.open_mfdataset(paths, engine="zarr_gpu", device=device, data_vars="all")
    assert_as_expected(found, xr.open_mfdataset(paths, engine="zarr", data_vars="all"), device)


def test_assignment_changes_neither_the_store_nor_a_copy(stores, device):
    dataset = ours(stores[3], device=device)
    before, changed = dataset.rain.copy(deep=False), dataset.rain
    changed[0] = 7
    assert (changed.to_numpy()[0] == 7).all()
    for untouched in (before, ours(stores[3], device=device).rain):
        assert_same(untouched.data, theirs(stores[3]).rain.data, device)


def test_loading_asynchronously(stores, device):
    found = asyncio.run(ours(stores[3], device=device).isel(lat=[3, 1]).load_async())
    assert_as_expected(found, theirs(stores[3]).isel(lat=[3, 1]), device)


def test_opening_reads_no_chunk_of_a_data_variable(tmp_path):
    weather().to_zarr(tmp_path)
    (tmp_path / "rain/c/1/0/0").write_bytes(b"damaged")
    dataset = ours(tmp_path)
    assert "rain" in repr(dataset) + repr(dataset.rain) + dataset._repr_html_()
    dataset.rain.isel(lat=xr.Variable("point", [0, 1]), lon=xr.Variable("point", [2, 0])).transpose(..., "time")
    xr.testing.assert_identical(dataset.rain[:4], weather().rain[:4])
    with pytest.raises(zg.CorruptChunkError, match="rain"):
        dataset.rain.load()


def test_blocks_are_whole_shards(tmp_path):
    weather()[["rain"]].to_zarr(tmp_path, encoding={"rain": {"chunks": (1, 2, 2), "shards": (4, 4, 8)}})
    rain = ours(tmp_path, chunks={}).rain
    assert (rain.encoding["chunks"], rain.encoding["shards"]) == ((1, 2, 2), (4, 4, 8))
    assert rain.chunks == ((4, 2), (4, 1), (7,))
    xr.testing.assert_identical(rain, weather().rain)


@pytest.mark.parametrize("version", [2, 3])
def test_trees_and_groups(tmp_path, version, device):
    fine = weather()[["temperature"]]
    tree = {"/": fine.coords.to_dataset(), "/a": fine, "/a/b": fine + 1, "/c": xr.Dataset(attrs={"empty": 1})}
    xr.DataTree.from_dict(tree).to_zarr(tmp_path, zarr_format=version)
    for group in (None, "a"):
        found = xr.open_groups(tmp_path, engine="zarr_gpu", device=device, group=group)
        expected = xr.open_groups(tmp_path, engine="zarr", group=group)
        assert found.keys() == expected.keys()
        for path, dataset in expected.items():
            assert_as_expected(found[path], dataset, device)
    found = xr.open_datatree(tmp_path, engine="zarr_gpu", device=device, chunks={})
    assert_as_expected(found["a/b"].to_dataset(), xr.open_datatree(tmp_path, engine="zarr")["a/b"].to_dataset(), device)
    assert_as_expected(ours(tmp_path, group="/a/b", device=device), theirs(tmp_path, group="a/b"), device)


@pytest.mark.parametrize("version", [2, 3])
def test_seismic_headers_stay_records_beside_the_samples(tmp_path, version, device):
    rng = np.random.default_rng(0)
    headers = np.zeros((6, 5), [("cdp_x", "<i4"), ("cdp_y", "<i4"), ("scalar", "<i2"), ("elevation", "<f4")])
    headers["cdp_x"], headers["elevation"] = rng.integers(0, 9999, (6, 5)), rng.random((6, 5))
    samples = rng.standard_normal((6, 5, 40), np.float32)
    root = zarr.create_group(tmp_path, zarr_format=version)
    for name, values in {"headers": headers, "amplitude": samples, "trace_mask": headers["cdp_x"] > 99}.items():
        dims = ["inline", "crossline", "depth"][: values.ndim]
        naming = {"dimension_names": dims} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": dims}}
        root.create_array(name, data=values, chunks=(4,) * values.ndim, **naming)
    survey = ours(tmp_path, device=device, mask_and_scale=False)
    assert_as_expected(survey, theirs(tmp_path, mask_and_scale=False), device)
    line = ours(tmp_path, device=device, chunks={}).isel(inline=4).compute()
    assert_same(line.headers.data, headers[4], device)
    assert_same(line.amplitude.data, samples[4], device)
    zg.to_zarr(survey, tmp_path / "copy", zarr_format=version)
    zg.to_zarr(survey, tmp_path / "copy", append_dim="inline")
    reader = zarr if version == 2 or hasattr(zarr.dtype, "Struct") else zg  # zarr-python 3.1 lacks the registered name
    assert_same(reader.open_array(tmp_path / "copy/headers")[:], np.concatenate([headers, headers]), "cpu")


def test_mistakes_are_named(tmp_path):
    root = zg.create_group(tmp_path)
    root.create_array("good", data=np.ones(3), dimension_names=["x"])
    root.create_array("nameless", data=np.ones(3))
    with pytest.raises(zg.MetadataError, match=r"nameless.*dimension_names"):
        ours(tmp_path)
    assert list(ours(tmp_path, drop_variables=["nameless"])) == ["good"]
    root["good"].attrs["_FillValue"] = "not base64"
    with pytest.raises(zg.MetadataError, match=r"good: _FillValue"):
        ours(tmp_path, drop_variables="nameless")
    with pytest.raises(FileNotFoundError, match="absent"):
        ours(tmp_path, group="absent")
    with pytest.raises(FileNotFoundError, match="consolidated"):
        ours(tmp_path, consolidated=True)
    with pytest.raises(TypeError, match="devise"):
        ours(tmp_path, devise="cpu")


def test_zarr_python_is_not_needed(stores, tmp_path):
    code = """
import sys
sys.modules["zarr"] = None
import xarray as xr, zarr_gpu
dataset = xr.open_dataset(sys.argv[1], engine="zarr_gpu", device="cpu")
zarr_gpu.to_zarr(dataset, sys.argv[2])
"""
    result = run_python("-c", code, stores[3], tmp_path)
    assert result.returncode == 0, result.stderr
    xr.testing.assert_identical(theirs(tmp_path), theirs(stores[3]))
