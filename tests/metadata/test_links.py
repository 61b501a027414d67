"""The links that hdmf-zarr writes in NWB files."""

import random
import shutil

import pytest
import zarr

import zarr_gpu
from tests.hierarchy.helpers import CountingStore, contents
from zarr_gpu import MetadataError, NodeExistsError, NodeNotFoundError, UnsupportedError
from zarr_gpu.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")

DATA = [1, 2, 3]
LINKS = {"data": "/series/a/data", "probe": "/devices/probe", "again": "/series/b/data", "gain": "/series/b/probe/gain"}


def link(name, path, source="."):
    return {"name": name, "path": path, "source": source}


def write(folder, zarr_format=3, more=(), root_attributes=None):
    """hdmf-zarr names the attribute by the format."""
    links = [*(link(*each) for each in LINKS.items()), *more]
    root = zarr.create_group(folder, zarr_format=zarr_format, attributes=root_attributes)
    root.create_array("series/a/data", shape=3, dtype="i2")[:] = DATA
    root.create_array("devices/probe/gain", shape=1, dtype="i2")[:] = 7
    root.create_group("series/b", attributes={"zarr_link" if zarr_format == 2 else "_LINKS": links})
    return folder


@pytest.fixture(params=[2, 3])
def nwb(request, tmp_path):
    return write(tmp_path / "s.nwb", request.param)


def assert_links_resolve(series):
    assert [series[path][:].tolist() for path in ("data", "again", "gain", "probe/gain")] == [DATA, DATA, [7], [7]]


@pytest.mark.parametrize("use_consolidated", [False, True])
def test_links_lead_to_their_targets(nwb, use_consolidated):
    zarr.consolidate_metadata(nwb)
    root = zarr_gpu.open_group(nwb, use_consolidated=use_consolidated)
    assert_links_resolve(root["series/b"])
    assert root["series/b/data"] == root["series/a/data"]
    assert ("series/b/probe/gain" in root, "series/b/probe/x" in root, root.get("series/b/x")) == (True, False, None)
    assert list(root["series/b"]) == sorted(LINKS)
    assert list(root["series/b"].group_keys()) == ["probe"]
    assert [path for path, _ in root.members(None) if "b/" in path] == [f"series/b/{name}" for name in sorted(LINKS)]
    assert root.nmembers(1) == 5
    assert "data (link) (3,) int16" in root.tree()
    assert zarr_gpu.load(nwb)["series"]["b"]["again"].tolist() == DATA


def test_a_file_may_be_opened_at_any_depth_or_in_a_zip(nwb):
    zarr.consolidate_metadata(nwb, "series")
    assert_links_resolve(zarr_gpu.open_group(nwb, path="series/b"))
    assert_links_resolve(zarr_gpu.open_group(nwb, path="series", use_consolidated=True)["b"])
    assert list(zarr_gpu.open_group(nwb, path="series", use_consolidated=True)["b/probe"]) == ["gain"]
    assert_links_resolve(zarr_gpu.open_group(nwb / "series/b"))
    assert_links_resolve(zarr_gpu.open_group(nwb.parent, path="s.nwb/series/b"))
    assert_links_resolve(zarr_gpu.open_group(shutil.make_archive(nwb, "zip", nwb), path="series/b"))


def test_the_functions_that_open_follow_links(nwb):
    assert zarr_gpu.open_array(nwb, "series/b/again") == zarr_gpu.open_array(nwb, "series/a/data")
    assert zarr_gpu.open_array(nwb / "series/b/probe/gain")[:].tolist() == [7]
    zarr_gpu.open_array(nwb, "series/b/data", "a", shape=3, dtype="i2")[0] = 5
    assert zarr.open_array(nwb / "series/a/data")[0] == 5


def test_paths_start_at_the_nwb_file_within_a_larger_hierarchy(tmp_path):
    zarr.create_group(tmp_path).create_array("series/a/data", shape=3, dtype="i2")
    write(tmp_path / "session", root_attributes={".specloc": "specifications"})
    assert_links_resolve(zarr_gpu.open_group(tmp_path)["session/series/b"])


def test_consolidated_links_take_no_request(nwb):
    zarr.consolidate_metadata(nwb)
    store = CountingStore({name: data for name, data in contents(nwb).items() if data is not None})
    root = zarr_gpu.open_group(store)
    store.rounds.clear()
    assert (root["series/b/gain"].shape, root.nmembers(None)) == ((1,), 11)
    assert store.rounds == []


BROKEN = {
    "to itself": ([link("x", "/series/b/x")], MetadataError, "cycle"),
    "to each other": ([link("x", "/series/b/y"), link("y", "/series/b/x")], MetadataError, "cycle"),
    "ever longer": ([link("x", "/series/b/x/x")], MetadataError, "cycle"),
    "much longer": ([link("x", "/series/b" + "/x" * 500)], MetadataError, "cycle"),
    "by no name": ([link("x", "n" * 300), link("n" * 300, "/series/a"), link("\ud800", "/")], MetadataError, "no path"),
    "to a group above": ([link("x", "/")], MetadataError, "cycle"),
    "to another file": ([link("x", "/series/a/data", "../other")], UnsupportedError, "leave the store"),
    "to a URL": ([link("x", "/series/a/data", "memory://other")], UnsupportedError, "leave the store"),
    "by dots": ([link("x", "/../other/series/a/data")], MetadataError, "no path within"),
    "without a path": ([link("x", None), 5, {"name": ".."}], MetadataError, "no path within"),
    "to nothing": ([link("x", "/gone")], NodeNotFoundError, "x is a link.*gone"),
}


@pytest.mark.parametrize(("links", "error", "text"), BROKEN.values(), ids=BROKEN)
def test_a_broken_link_is_refused_and_harms_nothing_else(tmp_path, links, error, text, capsys):
    write(tmp_path / "other")
    folder = write(tmp_path / "s", more=links)
    for root in (zarr_gpu.open_group(folder), zarr_gpu.copy(folder, tmp_path / "copy")):
        with pytest.raises(error, match=text):
            root["series/b/x"]
        assert ("series/b/x" in root, list(root["series/b"])) == (False, sorted(LINKS))
    assert main(["verify", str(folder)]) == (0 if error is UnsupportedError else 3)  # a link to another file is valid
    assert ("series/b/x" in capsys.readouterr().out) == (error is not UnsupportedError)


@pytest.mark.parametrize("name", ["data", "probe"])
@pytest.mark.parametrize("action", ["delete", "array", "group"])
def test_deleting_or_overwriting_a_link_leaves_its_target(nwb, name, action):
    root = zarr_gpu.consolidate_metadata(nwb)
    series, before = root["series/b"], (contents(nwb / "series/a"), contents(nwb / "devices"))
    with pytest.raises(NodeExistsError, match="link"):
        series.create_array(name, data=[0])
    if action == "array":
        root[f"series/b/{name}"] = [9]
        assert series[name][:].tolist() == [9]
    elif action == "group":
        assert list(series.create_group(name, overwrite=True)) == []
    del series[name]
    assert name not in series
    assert name not in zarr_gpu.open_consolidated(nwb)["series/b"]
    del root["series/b"]
    assert (contents(nwb / "series/a"), contents(nwb / "devices")) == before


def test_nothing_is_created_or_deleted_through_a_link(nwb):
    root, before = zarr_gpu.open_group(nwb, "r+"), contents(nwb)
    with pytest.raises(UnsupportedError, match="probe is a link"):
        del root["series/b/probe/gain"]
    with pytest.raises(UnsupportedError, match="probe is a link"):
        root["series/b/probe/gain"] = [0]
    assert root.require_group("series/b/probe") == root["devices/probe"]
    assert contents(nwb) == before


def test_random_links_resolve_as_symbolic_links_do(tmp_path):
    for seed in range(25):
        rng, root, names = random.Random(seed), zarr_gpu.create_group(), ["x", "y", "z"]
        for group in ("g", "h"):
            root[f"{group}/a"] = [ord(group)]
            (folder := tmp_path / str(seed) / group).mkdir(parents=True)
            (folder / "a").write_text(group)
            other = "h" if group == "g" else "g"
            paths = [
                other,
                "g/a",
                "h/a",
                *(f"{top}/{name}{end}" for top in "gh" for name in names for end in ("", "/a")),
            ]
            targets = {name: rng.choice(paths) for name in names}
            root[group].attrs["zarr_link"] = [link(name, f"/{path}") for name, path in targets.items()]
            for name, path in targets.items():
                (folder / name).symlink_to(folder.parent / path)
        for path in (f"{top}/{name}{end}" for top in "gh" for name in names for end in ("", "/a", "/x")):
            file = tmp_path / str(seed) / path
            assert (path in root) == file.exists(), (seed, path)
            if file.exists():
                assert root[path].path == file.resolve().relative_to(tmp_path.resolve() / str(seed)).as_posix()
