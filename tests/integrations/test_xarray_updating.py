"""Regions, added variables and delayed writes. xarray's own writer and reader are the oracles."""

import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu as zg
from tests.integrations.datasets import PACKED, QUIET, assert_as_expected, files_in, ours, theirs, weather
from tests.integrations.test_xarray_writing import failing_later
from zarr_gpu.hierarchy import unfinished
from zarr_gpu.hierarchy.assignment import Update
from zarr_gpu.hierarchy.building import Build

pytestmark = QUIET

STATIC = ["land", "crs", "area", "lat", "lon"]


def write(dataset, store, *mode, **keywords):
    return zg.to_zarr(dataset, store, *mode, durable=False, **keywords)


def assert_unfinished(store):
    with pytest.raises(zg.UnfinishedError):
        ours(store)
    with pytest.raises(zg.UnfinishedError):
        zg.copy(store, None)


@pytest.mark.parametrize(
    ("version", "is_chunked", "region"),
    [(2, False, {"time": slice(1, -1)}), (3, True, {"time": "auto"}), (3, False, "auto")],
)
def test_a_region_takes_the_stored_packing_and_units(tmp_path, version, is_chunked, region, device):
    part = weather(seed=1).isel(time=slice(1, 5)).drop_encoding()
    part = part.assign(issued=part.issued + np.timedelta64(2, "D"), note=part.note + "!")
    for name in ("ours", "theirs"):
        weather().to_zarr(tmp_path / name, zarr_format=version)
    given = zg.to_device(part.transpose("lon", "time", "lat"), device)
    write(given.chunk(time=3) if is_chunked else given, tmp_path / "ours", region=region, device=device)
    part.drop_vars(STATIC).to_zarr(tmp_path / "theirs", region={"time": slice(1, 5)})
    assert_as_expected(theirs(tmp_path / "ours", consolidated=True), theirs(tmp_path / "theirs"), "cpu")


@pytest.fixture(scope="module")
def existing(tmp_path_factory):
    write(weather(), folder := tmp_path_factory.mktemp("existing"))
    return folder


FIRST_DAYS = {"region": {"time": slice(6)}}
REFUSED = {
    "outside the range of int16": (lambda d: d.assign(temperature=d.temperature + 400), FIRST_DAYS),
    "no more": (failing_later, FIRST_DAYS),
    "has no snow": (lambda d: d.assign(snow=d.rain), FIRST_DAYS | {"mode": "a"}),
    "the region is 4:6 of the stored 6": (lambda d: d.isel(time=slice(3)), {"region": {"time": slice(4, 7)}}),
    "time has other labels": (lambda d: d.isel(time=slice(2)), {"region": {"time": slice(1, 3)}}),
    "land has none of the region's": (lambda d: d.assign(land=~d.land), FIRST_DAYS),
    "'lat' has length 4": (lambda d: d.isel(lat=slice(4)), FIRST_DAYS),
    "not a dimension": (lambda d: d, {"region": {"day": slice(6)}}),
    "without a step": (lambda d: d, {"region": {"time": slice(0, 6, 2)}}),
    "region must be": (lambda d: d, {"region": slice(6)}),
    "has no label 7.0": (lambda d: d.assign_coords(lon=d.lon + 1), {"region": "auto"}),
    "do not follow one another": (lambda d: d.isel(time=[0, 2]), {"region": "auto"}),
    "either append_dim or region": (lambda d: d, FIRST_DAYS | {"append_dim": "lat"}),
    "has no hail": (lambda d: d.assign(hail=d.rain), {"mode": "r+"}),
    "takes no other": (lambda d: d, {"mode": "a", "encoding": {"rain": {"chunks": 1}}}),
    "'time' has length 5": (lambda d: d.rain[:5].rename("snow").drop_vars("time"), {"mode": "a"}),
    "lon differs from the stored one": (lambda d: d.rain.rename("snow").assign_coords(lon=-d.lon), {"mode": "a"}),
    "^no more": (lambda d: failing_later(d).assign(snow=d.rain, hail=d.rain).assign_attrs(a=1), {"mode": "a"}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refused_or_failed_change_changes_nothing(existing, cause):
    before, (change, keywords) = files_in(existing), REFUSED[cause]
    with pytest.raises((TypeError, ValueError, KeyError), match=cause):
        write(change(weather(seed=1)), existing, **keywords)
    assert files_in(existing) == before


def test_a_region_may_be_computed_from_the_stored_values(tmp_path):
    write((old := weather()[["rain", "count"]].drop_vars("time")), tmp_path)
    write(ours(tmp_path, chunks={}).isel(time=slice(5)), tmp_path, region={"time": slice(1, 6)})
    xr.testing.assert_identical(theirs(tmp_path), old.isel(time=[0, 0, 1, 2, 3, 4]))


@pytest.mark.parametrize("version", [2, 3])
def test_variables_are_added_and_replaced(tmp_path, version, device):
    whole, other = weather(), weather(seed=1)
    write(whole[["temperature", "count"]].drop_vars("area"), tmp_path, "a", zarr_format=version)
    more = other.drop_vars("count").assign_attrs(title="new").chunk(time=5)
    write(zg.to_device(more, device), tmp_path, "a", encoding={"rain": {"chunks": (1, 5, 7)}})
    write(whole[["count"]].assign_coords(week=("time", np.arange(6) // 7)).drop_attrs(), tmp_path, "a")
    write(xr.Dataset(coords={"lon": -whole.lon}), tmp_path, "a")
    expected = other.assign(count=whole["count"]).assign_coords(week=("time", [0] * 6), lon=-whole.lon)
    found = theirs(tmp_path, consolidated=True)
    xr.testing.assert_allclose(found, expected)
    assert (found.attrs, set(found.coords)) == (whole.attrs | {"title": "new"}, set(expected.coords))
    assert (found.temperature.encoding["dtype"], found.rain.encoding["chunks"]) == ("int16", (1, 5, 7))


def test_an_interrupted_addition_is_undone(tmp_path, monkeypatch):
    write(weather()[["rain"]], tmp_path)
    before, publish = files_in(tmp_path), Build.publish

    def interrupt_at_land(build):
        publish(build)
        if build.place.path == "land":
            raise KeyboardInterrupt

    monkeypatch.setattr(Build, "publish", interrupt_at_land)
    with pytest.raises(KeyboardInterrupt):
        write(weather().drop_vars("rain"), tmp_path, "a")
    assert files_in(tmp_path).keys() == before.keys()
    xr.testing.assert_identical(theirs(tmp_path, consolidated=True), weather()[["rain"]])


def test_a_variable_is_not_added_beside_others_that_have_grown_since(tmp_path):
    write(old := xr.Dataset({"u": ("x", [1, 2])}), tmp_path)
    adding = write(old.assign(v=old.u).chunk(), tmp_path, "a", compute=False)
    write(old, tmp_path, append_dim="x")
    with pytest.raises(ValueError, match="resized by another writer"):
        adding.compute()
    xr.testing.assert_identical(theirs(tmp_path), xr.concat([old, old], "x"))


def test_a_tree_takes_new_groups_and_regions(tmp_path):
    def tree(dataset, **more):
        return xr.DataTree.from_dict({"/": dataset[["count"]], "a": dataset[["rain"]], **more})

    old, new = weather(), weather(seed=1)
    write(tree(old), tmp_path)
    write(xr.DataTree.from_dict({"b/c": old[["land"]], "a": xr.Dataset(attrs={"k": 1})}), tmp_path, "a")
    write(tree(new.isel(time=slice(2, 4))), tmp_path, region={"time": "auto"})
    mixed = xr.concat(
        [old.isel(time=[0, 1]), new.isel(time=[2, 3]), old.isel(time=[4, 5])], "time", data_vars="minimal"
    )
    expected = tree(mixed, **{"b/c": old[["land"]]})
    expected["a"].attrs["k"] = 1
    xr.testing.assert_identical(xr.open_datatree(tmp_path, engine="zarr", consolidated=True), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_a_delayed_dataset_is_unfinished_until_it_is_computed(tmp_path, version, device):
    given = zg.to_device(weather()[["temperature", "rain"]], device).chunk(time=2)
    writing = write(given, tmp_path, group="g", zarr_format=version, compute=False)
    assert theirs(tmp_path, group="g", consolidated=True).sizes == given.sizes
    assert_unfinished(tmp_path / "g")
    pickle.loads(pickle.dumps(writing)).compute()
    xr.testing.assert_allclose(ours(tmp_path, group="g", consolidated=True), given.as_numpy())


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "keywords", [{"mode": "w"}, {"mode": "a"}, {"region": {"x": slice(4)}}, {"append_dim": "x"}], ids=str
)
def test_a_delayed_change_leaves_the_old_dataset_until_it_is_computed(tmp_path, keywords, in_memory):
    store, calls = {} if in_memory else tmp_path / "d", []
    old = xr.Dataset({"u": ("x", np.arange(4)), "v": ("x", np.arange(4) * 2), "w": ("x", np.arange(4) * 3)})
    write(old, store, encoding={"u": {"chunks": 2}})
    reversed_u = ours(store, chunks={}).u.data[::-1].map_blocks(lambda x: calls.append(1) or x, meta=np.empty(0, int))
    new = xr.Dataset({"u": ("x", reversed_u), "v": ("x", reversed_u * 2), "w": ("x", [9, 6, 3, 0])})
    writing = write(new, store, compute=False, **keywords)
    xr.testing.assert_identical(ours(store), old)
    writing.compute()
    expected = old.isel(x=[0, 1, 2, 3, 3, 2, 1, 0] if "append_dim" in keywords else [3, 2, 1, 0])
    xr.testing.assert_identical(ours(store), expected)
    assert len(calls) == 2  # once for each block, though two variables need it


@pytest.mark.parametrize("seed", range(3))
def test_a_template_is_finished_when_regions_have_covered_it(tmp_path, seed):
    rng, whole = np.random.default_rng(seed), weather()[["temperature", "rain"]].drop_vars("area")
    write(xr.Dataset({"old": 1}), tmp_path, zarr_format=2 + seed % 2)
    encoding = {"temperature": PACKED | {"chunks": (2, 5, 2), "shards": (4, 5, 4)}}
    write(xr.zeros_like(whole.chunk()), tmp_path, "w", encoding=encoding, compute=False)
    unwritten = np.ones((6, 7), bool)
    while unwritten.any():
        assert_unfinished(tmp_path)
        day, lon = rng.choice(np.argwhere(unwritten))
        region = {"time": slice(max(day - 2, 0), day + 3), "lon": slice(max(lon - 3, 0), lon + 3)}
        write(whole.isel(region), tmp_path, region=region)
        unwritten[region["time"], region["lon"]] = False
    xr.testing.assert_allclose(ours(tmp_path), whole)
    assert theirs(tmp_path, consolidated=True).temperature.attrs == whole.temperature.attrs


@pytest.mark.parametrize("in_memory", [False, True])
def test_writers_of_regions_that_share_shards_lose_nothing(tmp_path, in_memory):
    store, whole = {} if in_memory else tmp_path, weather()[["rain", "count", "land"]]
    write(whole.assign(whole[["rain", "count"]].chunk() * 0), store, compute=False)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda day: write(whole.isel(time=[day]), store, region="auto"), range(6)))
    xr.testing.assert_identical(ours(store), whole)


def test_from_dask_refuses_decoded_values_for_a_packed_array(tmp_path):
    packed = write(weather()[["temperature"]], tmp_path)["temperature"]
    with pytest.raises(ValueError, match=r"to_zarr\(region=\) packs them"):
        zg.from_dask(dask.array.full((1, 5, 7), 250.0), packed, region=slice(1))
    zg.from_dask(dask.array.full((1, 5, 7), 3, "int16"), packed, region=slice(1))
    assert (zarr.open_array(tmp_path / "temperature")[0] == 3).all()


def test_a_delayed_write_that_fails_after_regions_leaves_the_template_unfinished(tmp_path, monkeypatch):
    whole = weather()[["rain"]]
    writing = write(xr.zeros_like(whole.chunk()), tmp_path, compute=False)
    write(whole, tmp_path, region="auto")
    xr.testing.assert_identical(ours(tmp_path), whole)
    with monkeypatch.context() as patch:
        patch.setattr("zarr_gpu.views.write_selection", Mock(side_effect=OSError("no room")))
        with pytest.raises(OSError, match="no room"):
            writing.compute()
    assert_unfinished(tmp_path)


def pair(first):
    return xr.Dataset({"u": ("x", np.arange(4) + first), "v": ("x", np.arange(4) * first)}, attrs={"first": first})


def test_mode_r_plus_changes_values_and_no_attributes(tmp_path):
    for name, writer in (("ours", write), ("theirs", xr.Dataset.to_zarr)):
        pair(1).to_zarr(tmp_path / name)
        writer(pair(2), tmp_path / name, mode="r+")
    xr.testing.assert_identical(theirs(tmp_path / "ours"), theirs(tmp_path / "theirs"))
    with pytest.raises(zg.NodeNotFoundError):
        write(pair(1), tmp_path / "none", "r+")


@pytest.mark.parametrize("kind", ["folder", "memory", "zip"])
@pytest.mark.parametrize("ending", ["computed", "replaced", "constants"])
def test_changes_meant_for_a_delayed_replacement_do_not_go_into_the_old_dataset(tmp_path, kind, ending):
    store = {"folder": tmp_path / "d", "memory": {}, "zip": tmp_path / "d.zip"}[kind]
    write(pair(1), store)
    writing = write(pair(2).chunk(), store, "w", compute=False)
    for keywords in ({"region": "auto"}, {"mode": "a"}, {"mode": "r+"}, {"append_dim": "x"}, {"group": "g"}):
        with pytest.raises(zg.UnfinishedError, match="still the old dataset"):
            write(pair(3), store, **keywords)
    xr.testing.assert_identical(ours(store), pair(1))
    if ending == "computed":
        writing.compute()
    else:
        write(xr.zeros_like(pair(2).chunk()), store, "w", compute=ending == "replaced")
    write(pair(3), store, region="auto")
    xr.testing.assert_identical(ours(store), pair(3).assign_attrs(first=2))


def test_the_old_dataset_takes_changes_once_a_failed_replacement_is_given_up(tmp_path):
    write(old := weather(), tmp_path, group="g")
    with pytest.raises(ValueError, match="no more"):
        write(failing_later(old), tmp_path, "w", compute=False).compute(scheduler="synchronous")
    with pytest.raises(zg.UnfinishedError) as raised:
        write(old, tmp_path / "g", region="auto")
    shutil.rmtree(re.search(r"delete (\S+)$", str(raised.value))[1])
    write(old, tmp_path / "g", region="auto")
    xr.testing.assert_allclose(theirs(tmp_path, group="g"), old)


def test_a_template_may_be_filled_from_itself_with_times_of_any_step(tmp_path):
    whole = pair(1).assign(when=("x", np.datetime64("2031-03-04", "ns") + np.arange(4).astype("m8[s]")))
    write(xr.zeros_like(whole.chunk()), tmp_path, compute=False)
    for region in ({"x": slice(2)}, {"x": slice(2, 4)}):
        part = xr.open_zarr(tmp_path).isel(region).copy(data=whole.isel(region))
        write(part, tmp_path, region=region)
    xr.testing.assert_identical(ours(tmp_path), whole)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("change", ["region", "variables"])
def test_a_reader_waits_while_values_are_put_in_place(tmp_path, monkeypatch, change, fails):
    write(pair(1), tmp_path)
    new = pair(2).assign_attrs(first=1)
    is_publishing, is_waiting = threading.Event(), threading.Event()
    publish, wait = Update.publish, unfinished._wait_for_removal

    def publish_when_awaited(update):
        is_publishing.set()
        assert is_waiting.wait(30)
        if fails:
            raise OSError("no room")
        publish(update)

    monkeypatch.setattr(Update, "publish", publish_when_awaited)
    monkeypatch.setattr(unfinished, "_wait_for_removal", lambda *marks: is_waiting.set() or wait(*marks))
    with ThreadPoolExecutor(1) as pool:
        if change == "region":
            writing = pool.submit(write, new.isel(x=[0, 1]), tmp_path, region={"x": slice(2)})
            new = xr.concat([new.isel(x=[0, 1]), pair(1).isel(x=[2, 3])], "x")
        else:
            writing = pool.submit(write, new := new.assign(w=new.u).assign_attrs(more=1), tmp_path, "a")
        assert is_publishing.wait(30)
        if fails:
            assert_unfinished(tmp_path)
        else:
            xr.testing.assert_identical(ours(tmp_path), new)
        assert isinstance(writing.exception(), OSError) == fails


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("keywords", [{"group": "new"}, {"mode": "r+"}, {"region": {"x": slice(2)}}], ids=str)
def test_delayed_values_do_not_reach_a_variable_that_has_been_packed_anew(tmp_path, keywords, version):
    def packed(scale_factor):
        dataset = pair(1).astype(float).chunk()
        dataset.u.encoding = {"dtype": "int16", "scale_factor": scale_factor, "_FillValue": -1}
        return dataset

    write(packed(0.5), tmp_path, zarr_format=version)
    writing = write(packed(0.5).isel(keywords.get("region")), tmp_path, compute=False, **keywords)
    write(packed(0.25), tmp_path, "w", group=keywords.get("group"), zarr_format=version)
    with pytest.raises(zg.MetadataError, match=r"had scale_factor 0\.5"):
        writing.compute()
    xr.testing.assert_identical(ours(tmp_path, group=keywords.get("group")), pair(1).astype(float))
