import shutil
import traceback
from contextlib import suppress

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.integrations.datasets import PACKED, QUIET, assert_as_expected, files_in, ours, theirs, weather
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.hierarchy.place import Place

pytestmark = QUIET


def on_device(dataset, device):
    gpu = resolve(device)
    moved = {name: v.copy(data=gpu.upload(v.data)) for name, v in dataset.items() if gpu and gpu.holds(v.dtype)}
    return dataset.assign(moved)


def reference(dataset, folder, version=3):
    dataset.to_zarr(folder / "reference", zarr_format=version, consolidated=False)
    return folder / "reference"


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_xarray_reads_what_its_own_writer_would_have_stored(tmp_path, version, is_chunked, device):
    dataset = on_device(weather(), device)
    dataset = dataset.chunk(time=5, lat=3) if is_chunked else dataset
    zg.to_zarr(dataset, tmp_path / "ours", zarr_format=version, device=device, durable=False)
    found, expected = tmp_path / "ours", reference(weather(), tmp_path, version)
    assert_as_expected(theirs(found, consolidated=True, decode_cf=False), theirs(expected, decode_cf=False), "cpu")
    assert theirs(found).rain.encoding["chunks"] == (4, 3, 3)


@pytest.mark.parametrize(("source", "target"), [(2, 3), (3, 2)])
def test_an_opened_dataset_is_written_back_in_either_format(tmp_path, source, target, device):
    store = reference(weather(), tmp_path, source)
    zg.to_zarr(ours(store, device=device, chunks={}), tmp_path / "copy", group="a/b", zarr_format=target, durable=False)
    assert_as_expected(theirs(tmp_path / "copy", group="a/b", consolidated=True), theirs(store), "cpu")


@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_own_writer_takes_our_encoding(tmp_path, version):
    store = reference(weather().drop_vars("note"), tmp_path, version)  # it cannot write its own v2 text back
    ours(store).to_zarr(tmp_path / "copy", zarr_format=version)
    assert_as_expected(theirs(tmp_path / "copy"), theirs(store), "cpu")


@pytest.mark.parametrize("attributes", [{"_Unsigned": "true"}, {"units": "days", "_FillValue": -1}], ids=str)
def test_integers_keep_their_meaning_when_written_back(tmp_path, attributes, device):
    xr.Dataset({"v": ("x", np.array([-1, -100, 5], "i1"), attributes)}).to_zarr(tmp_path / "a")
    zg.to_zarr(ours(tmp_path / "a", device=device), tmp_path / "b")
    zg.to_zarr(ours(tmp_path / "a", device=device), tmp_path / "b", append_dim="x")
    xr.testing.assert_identical(theirs(tmp_path / "b"), xr.concat([theirs(tmp_path / "a")] * 2, "x"))


def test_encoding_chooses_the_layout(tmp_path):
    layout = {"chunks": (1, 5, 7), "shards": (3, 5, 7), "compressors": "gzip"}
    group = zg.to_zarr(weather(), tmp_path, encoding={"rain": layout | {"dtype": "uint8", "scale_factor": 0.01}})
    rain = group["rain"]
    assert (rain.dtype, rain.chunks, rain.shards, rain.compressors[0]["name"]) == ("uint8", *layout.values())
    xr.testing.assert_allclose(theirs(tmp_path).rain, weather().rain, atol=0.0051)


@pytest.mark.parametrize(("version", "is_chunked"), [(2, False), (3, True)])
def test_appends_use_the_stored_units_and_packing(tmp_path, version, is_chunked, device):
    first, later = weather(), weather("2000-02-01", 5, seed=1)
    store = tmp_path / "ours"
    first.to_zarr(store, zarr_format=version)
    given = on_device(later.drop_encoding().transpose("lon", "time", "lat"), device)
    zg.to_zarr(given.chunk(time=2) if is_chunked else given, store, append_dim="time", device=device, durable=False)
    later.to_zarr(reference(first, tmp_path, version), append_dim="time", consolidated=False)
    assert_as_expected(theirs(store, consolidated=True), theirs(tmp_path / "reference"), "cpu")


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_times_and_their_bounds_are_appended(tmp_path, calendar):
    pytest.importorskip("cftime")
    edges = xr.date_range("2000-02-25", periods=9, calendar=calendar).values
    bounds = (("time", "side"), np.stack([edges[:-1], edges[1:]], 1))
    whole = xr.Dataset({"bounds": bounds}, {"time": ("time", edges[:-1], {"bounds": "bounds"})})
    zg.to_zarr(whole.isel(time=slice(3)), tmp_path)
    zg.to_zarr(whole.isel(time=slice(3, 6)), tmp_path, append_dim="time")
    zg.to_zarr(whole.isel(time=slice(6, 8)), tmp_path, append_dim="time")
    xr.testing.assert_identical(theirs(tmp_path), whole)
    xr.testing.assert_identical(ours(tmp_path), whole)


def test_values_that_were_never_decoded_are_appended_as_they_are(tmp_path):
    zg.to_zarr(weather(), tmp_path)
    before = theirs(tmp_path).load()
    zg.to_zarr(ours(tmp_path, mask_and_scale=False, decode_times=False), tmp_path, append_dim="time")
    xr.testing.assert_identical(theirs(tmp_path).isel(time=slice(6, None)), before)


def failing_later(dataset):
    def fail(block, block_id):
        if block_id[0] == 2:
            raise ValueError("no more")
        return block

    return dataset.assign(rain=dataset.rain.copy(data=dataset.rain.chunk(time=2).data.map_blocks(fail, dtype="f4")))


REFUSED_APPENDS = {
    "lacks rain": lambda d: d.drop_vars("rain"),
    "has no snow": lambda d: d.assign(snow=d.rain),
    "'lat' has length 4": lambda d: d.isel(lat=slice(4)),
    "lon does not run along": lambda d: d.assign_coords(lon=d.lon + 1),
    "land does not run along": lambda d: d.assign(land=~d.land),
    "rain has the dimensions": lambda d: d.assign(rain=d.rain.isel(lat=0, drop=True)),
    "not whole numbers of the stored units": lambda d: d.assign_coords(time=d.time + pd.Timedelta(hours=1)),
    "time has units None": lambda d: d.assign_coords(time=np.arange(6)),
    "another kind of time": lambda d: d.assign(count=d.issued),
    "outside the range of int16": lambda d: d.assign(temperature=d.temperature + 400),
    "add_offset and _FillValue": lambda d: d.assign(temperature=d.temperature * 0 + 280 - 327.68),
    "outside the range of int32": lambda d: d.assign(count=d["count"].astype("i8") + (1 << 31)),
    "outside the range of float32": lambda d: d.assign(rain=(d.rain.astype("f8") * 1e50).chunk(time=2)),
    "have fractions": lambda d: d.assign(count=d["count"] + 0.5),
    "NaN only with a _FillValue": lambda d: d.assign(count=d["count"] * np.nan),
    "do not fit the stored <U2": lambda d: d.assign(station=("time", ["longer"] * 6)),
    "do not fit the stored float32": lambda d: d.assign(rain=d.rain * 1j),
    "has units 'degC'": lambda d: d.assign(temperature=d.temperature.assign_attrs(units="degC")),
    "has scale_factor 2": lambda d: d.assign(temperature=d.temperature.assign_attrs(scale_factor=2)),
    "no more": failing_later,
}


@pytest.fixture(scope="module")
def existing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("existing")
    zg.to_zarr(weather(), folder)
    return folder


@pytest.mark.filterwarnings("ignore:Times can't be serialized")
@pytest.mark.parametrize("cause", REFUSED_APPENDS)
def test_a_refused_append_changes_nothing(existing, cause):
    before = files_in(existing)
    with pytest.raises(ValueError, match=cause):
        zg.to_zarr(REFUSED_APPENDS[cause](weather("2001-01-01")), existing, append_dim="time", durable=False)
    assert files_in(existing) == before


@pytest.mark.parametrize(
    ("change", "keywords", "cause"),
    [
        (lambda d: d, {"mode": None}, "exists|already"),
        (lambda d: d, {"mode": "r"}, "mode must be"),
        (lambda d: d, {"region": {}}, "writes no region"),
        (lambda d: d.rain.data, {}, "takes an xarray.Dataset"),
        (lambda d: d.rename(rain="a/b"), {}, "cannot name an array"),
        (lambda d: d.assign(rain=d.rain.assign_attrs(x=object())), {}, "JSON cannot hold"),
        (lambda d: d, {"encoding": {"rain": {"compressors": "unheard"}}}, "unheard"),
        (lambda d: d, {"encoding": {"rain": {"chunk": 1}}}, "unknown key 'chunk'"),
        (lambda d: d, {"encoding": {"snow": {}}}, "not in the dataset"),
        (lambda d: d, {"encoding": {"rain": PACKED | {"add_offset": 900}}}, "outside the range"),
        (lambda d: d, {"encoding": {"time": {"dtype": "int8", "units": "days since 1990-01-01"}}}, "do not fit int8"),
    ],
)
def test_a_refused_overwrite_changes_nothing(existing, change, keywords, cause):
    before = files_in(existing)
    with pytest.raises((TypeError, ValueError), match=cause):
        zg.to_zarr(change(weather()), existing, **{"mode": "w"} | keywords)
    assert files_in(existing) == before


@pytest.mark.parametrize("engine", ["zarr", "zarr_gpu"])
def test_a_dataset_may_replace_what_it_has_yet_to_read(tmp_path, engine, device):
    zg.to_zarr(weather()[["rain"]], tmp_path)
    keywords = {"engine": engine} | ({"device": device} if engine == "zarr_gpu" else {})
    for _ in range(2):
        zg.to_zarr(xr.open_dataset(tmp_path, chunks={}, **keywords).isel(time=slice(None, None, -1)), tmp_path, "w")
    zg.to_zarr(xr.open_dataset(tmp_path, **keywords), tmp_path, "w")
    xr.testing.assert_identical(theirs(tmp_path), weather()[["rain"]])
    unrelated = xr.Dataset({"ones": ("x", dask.array.ones(4, chunks=2))})
    zg.to_zarr(unrelated, tmp_path, "w")
    xr.testing.assert_identical(theirs(tmp_path), unrelated)


@pytest.mark.parametrize("version", [2, 3])
def test_an_append_that_is_killed_at_any_step_is_whole_or_absent(tmp_path, monkeypatch, version):
    first, second = (weather(start)[["rain"]] for start in ("2000-01-01", "2001-01-01"))
    both, live, states = xr.concat([first, second], "time"), tmp_path / "live", []
    zg.to_zarr(first, live, zarr_format=version, encoding={"rain": {"chunks": 4}}, durable=False)

    def after_a_copy(step):
        def run(*arguments, **keywords):
            states.append(shutil.copytree(live, tmp_path / str(len(states))))
            return step(*arguments, **keywords)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Place, "update", after_a_copy(Place.update))
        zg.to_zarr(second, live, append_dim="time", durable=False)
    lengths = set()
    for state in states:
        found = xr.open_dataset(state, engine="zarr_gpu", device="cpu", consolidated=False)
        lengths.add(found.sizes["time"])
        xr.testing.assert_identical(found, both.isel(time=slice(found.sizes["time"])))
        xr.testing.assert_identical(ours(state, device="cpu", consolidated=True), found)
        with suppress(ValueError):  # unequal lengths
            assert theirs(state, consolidated=True).sizes == found.sizes
        refused = shutil.copytree(state, tmp_path / f"refused{state.name}")
        with pytest.raises(ValueError, match="lacks rain"):
            zg.to_zarr(second.drop_vars("rain"), refused, append_dim="time", durable=False)
        xr.testing.assert_identical(theirs(refused, consolidated=True), found)
        seen = zg.open_array(state / "rain", device="cpu")[...]
        np.testing.assert_array_equal(seen, both.rain[: len(seen)])
        rest = both.isel(time=slice(found.sizes["time"], None))
        zg.to_zarr(rest, state, append_dim="time", durable=False)
        xr.testing.assert_identical(theirs(state), both)
    assert lengths == {6, 12}


def test_an_existing_dataset_is_refused_with_advice_that_works(tmp_path):
    zg.to_zarr(xr.Dataset(), tmp_path)
    with pytest.raises(zg.NodeExistsError, match='mode="w" replaces it') as caught:
        zg.to_zarr(xr.Dataset(), tmp_path)
    assert "overwrite" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_more_variables_do_not_rewrite_the_consolidated_metadata_more_often(tmp_path, monkeypatch):
    zg.to_zarr(xr.Dataset(), tmp_path)
    update, paths, counts = Place.update, [], []
    monkeypatch.setattr(Place, "update", lambda place, *a, **k: paths.append(place.path) or update(place, *a, **k))
    for count in (2, 9):
        dataset = xr.Dataset({f"v{number}": ("x", [number]) for number in range(count)})
        paths.clear()
        zg.to_zarr(dataset, tmp_path, group=str(count), durable=False)
        zg.to_zarr(dataset, tmp_path, group=str(count), append_dim="x", durable=False)
        counts.append(paths.count(""))
        found = theirs(tmp_path, group=str(count), consolidated=True)
        xr.testing.assert_identical(found, xr.concat([dataset] * 2, "x"))
    assert counts[0] == counts[1] > 0


@pytest.mark.filterwarnings("ignore:Duplicate dimension names")
def test_a_variable_with_the_dimension_twice_refuses_an_append(tmp_path):
    zg.to_zarr(dataset := xr.Dataset({"covariance": (("x", "x"), np.eye(2))}), tmp_path)
    with pytest.raises(ValueError, match="'x' twice"):
        zg.to_zarr(dataset, tmp_path, append_dim="x")


def test_an_append_extends_a_rectilinear_or_empty_axis(tmp_path):
    dataset = xr.Dataset({"a": ("x", np.arange(1, 10)), "b": ("x", np.arange(9.0))})
    for length, chunks in (3, [[1, 2]]), (0, (0,)):
        zg.to_zarr(dataset.isel(x=slice(length)), tmp_path, "w", encoding={"a": {"chunks": chunks}})
        zg.to_zarr(dataset.isel(x=slice(length, None)), tmp_path, append_dim="x")
        xr.testing.assert_identical(xr.open_dataset(tmp_path, engine="zarr_gpu", device="cpu"), dataset)


def test_the_zstd_settings_of_gdal_carry_over_into_v3(tmp_path):
    encoding = {"a": {"compressors": {"id": "zstd", "level": 13, "checksum": "NO"}}}
    zg.to_zarr(dataset := xr.Dataset({"a": ("x", np.arange(9))}), tmp_path, encoding=encoding)
    xr.testing.assert_identical(theirs(tmp_path), dataset)


def one_step(times):
    """With a duration, bounds and a variable of times, none of which shows its step either."""
    spans = (times - times[0]).astype("m8[us]") + np.timedelta64(1, "D")
    bounds = np.stack([times, times + np.timedelta64(1, "D")], 1)
    variables = {"lead": ("time", spans), "bounds": (("time", "side"), bounds), "issued": ("time", times)}
    return xr.Dataset(variables, {"time": ("time", times, {"bounds": "bounds"})})


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("unit", "version"), [("s", 2), ("us", 3), ("ns", 3)])
def test_a_dataset_of_one_time_step_takes_ever_finer_steps(tmp_path, unit, version):
    seconds = np.cumsum([0, 86400, 6 * 3600, 60, 1, 1 if unit == "s" else 0.001])
    whole = one_step(
        (np.datetime64("2031-03-04", "ms") + np.round(seconds * 1000).astype("m8[ms]")).astype(f"M8[{unit}]")
    )
    zg.to_zarr(whole.isel(time=[0]), tmp_path, zarr_format=version, durable=False)
    for step in range(1, 6):
        zg.to_zarr(whole.isel(time=[step]), tmp_path, append_dim="time", durable=False)
    xr.testing.assert_equal(theirs(tmp_path), one_step(whole.time.values.astype("M8[ns]")))


@pytest.mark.parametrize(("calendar", "step"), [("standard", "6h"), ("standard", "1ns"), ("noleap", "90s")])
@pytest.mark.parametrize("begin", [zg.to_zarr, xr.Dataset.to_zarr], ids=["by us", "by xarray"])
def test_a_first_time_step_takes_a_finer_one_whoever_wrote_it(tmp_path, begin, calendar, step):
    pytest.importorskip("cftime")
    time = xr.date_range("2031-03-04", periods=3, freq=step, calendar=calendar, unit="ns")
    begin((whole := xr.Dataset({"v": ("time", np.arange(3))}, {"time": time})).isel(time=[0]), tmp_path)
    zg.to_zarr(whole.isel(time=[1, 2]), tmp_path, append_dim="time")
    xr.testing.assert_identical(theirs(tmp_path, consolidated=True), whole)


@pytest.mark.parametrize(
    "encoding", [{}, {"units": "days since 1850-01-01"}, {"units": "days since 1900-01-01", "dtype": "int32"}], ids=str
)
@pytest.mark.parametrize("version", [2, 3])
def test_a_first_step_of_xarrays_takes_a_finer_one_with_bounds_and_from_any_origin(tmp_path, version, encoding):
    whole = one_step(np.datetime64("2031-03-04", "ns") + np.array([0, 90, 180], "m8[m]"))
    whole.time.encoding = whole.bounds.encoding = encoding
    whole.isel(time=[0]).to_zarr(tmp_path, zarr_format=version)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="do not fit"):
        zg.to_zarr(whole.isel(time=[1]).assign(lead=("time", ["text"])), tmp_path, append_dim="time")
    assert files_in(tmp_path) == before
    for step in (1, 2):
        zg.to_zarr(whole.isel(time=[step]), tmp_path, append_dim="time", durable=False)
    xr.testing.assert_identical(theirs(tmp_path, consolidated=True), whole)


@pytest.mark.parametrize("dtype", ["M8[s]", "M8[D]", "m8[ms]"])
def test_zarrs_own_types_of_time_take_appends_and_regions(tmp_path, dtype):
    times = np.arange(4).astype(dtype)
    zg.create_group(tmp_path).create_array("when", data=times[[0, 0]], dimension_names=["x"])
    finer = times.astype(f"{dtype[:2]}[ns]")
    zg.to_zarr(xr.Dataset({"when": ("x", finer[2:])}), tmp_path, append_dim="x")
    zg.to_zarr(xr.Dataset({"when": ("x", finer[1:2])}), tmp_path, region={"x": slice(1, 2)})
    with pytest.raises(ValueError, match="the times do not fit"):
        zg.to_zarr(xr.Dataset({"when": ("x", finer + np.timedelta64(1, "ns"))}), tmp_path, append_dim="x")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "when")[:], times)


@pytest.mark.parametrize("engine", ["zarr", "zarr_gpu"])
def test_new_blocks_become_the_stored_chunks(tmp_path, engine):
    dataset = xr.Dataset(dict.fromkeys(("plain", "sharded"), (("t", "x"), np.arange(96.0).reshape(12, 8))))
    layouts = {"plain": {"chunks": (2, 4)}, "sharded": {"chunks": (1, 2), "shards": (2, 4)}}
    zg.to_zarr(dataset, tmp_path, encoding=layouts)

    def opened(**keywords):
        return xr.open_dataset(tmp_path, engine=engine, **keywords)

    chosen = opened()
    chosen.plain.encoding["chunks"] = (3, 3)
    as_before = [((2, 4), None), ((1, 2), (2, 4))]
    for given, expected in [
        (opened().chunk(t=6, x=2), [((6, 2), None), ((1, 2), (6, 2))]),
        (opened(chunks={}).chunk(t=-1, x=3), [((12, 3), None), ((12, 3), None)]),
        (chosen.chunk(t=2, x=4), [((3, 3), None), as_before[1]]),
        (opened(chunks={"t": 6}), as_before),
        (opened(chunks={}).isel(t=slice(1, 4)), as_before),
    ]:
        group = zg.to_zarr(given, store := {})
        assert [(group[name].chunks, group[name].shards) for name in layouts] == expected
        xr.testing.assert_identical(ours(store), given)


@pytest.mark.parametrize("name", ["rain", None, "time"])
def test_a_data_array_comes_back(tmp_path, name, device):
    array = weather().rain.rename(name)
    zg.to_zarr(zg.to_device(array, device), tmp_path)
    for engine in ("zarr", "zarr_gpu"):
        xr.testing.assert_identical(xr.open_dataarray(tmp_path, engine=engine), array)


@pytest.mark.parametrize("version", [2, 3])
def test_a_tree_is_written_as_xarray_writes_it(tmp_path, version, device):
    whole = weather()
    tree = xr.DataTree.from_dict({"/": whole[["count"]], "a/b": whole[["rain"]].chunk(time=2), "c": whole[["land"]]})
    encoding = {"/a/b": {"rain": {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -1, "chunks": (2, 5, 7)}}}
    zg.to_zarr(zg.to_device(tree, device), tmp_path / "ours", encoding=encoding, zarr_format=version, durable=False)
    tree.to_zarr(tmp_path / "theirs", encoding=encoding, zarr_format=version)
    found, expected = (
        xr.open_datatree(tmp_path / name, engine="zarr", consolidated=True) for name in ("ours", "theirs")
    )
    xr.testing.assert_identical(found, expected)
    assert not (tmp_path / "ours/a/b/time").exists()
    with pytest.raises(ValueError, match="not the path of a node"):
        zg.to_zarr(tree, None, encoding={"rain": {}})
    with pytest.raises(ValueError, match="append_dim is for one group"):
        zg.to_zarr(tree, tmp_path / "ours", append_dim="time")
