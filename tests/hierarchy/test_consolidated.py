import json
import os

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.hierarchy.helpers import CountingStore, contents, together
from tests.metadata.documents import V2, V3, store_of
from zarr_gpu.hierarchy.consolidation import refreshing_once

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


def build(library, store, zarr_format):
    root = library.create_group(store, zarr_format=zarr_format, attributes={"top": 1})
    root.create_array("a", data=np.arange(4), attributes={"unit": "m"})
    root.create_array("g/h/b", data=np.ones((2, 3)))
    root.create_array("g/c", data=np.ones(2))
    root.create_group("g2")


def summary(group):
    members = group.members(max_depth=None)
    return dict(group.attrs), {path: (getattr(node, "shape", None), dict(node.attrs)) for path, node in members}


def assert_copies_are_current(*folders):
    for folder in folders:
        expected = summary(zarr_gpu.open_group(folder, use_consolidated=False))
        assert summary(zarr.open_consolidated(folder, mode="r")) == expected
        assert summary(zarr_gpu.open_consolidated(folder)) == expected


@pytest.mark.parametrize("library", [zarr, zarr_gpu])
def test_both_libraries_read_either_ones_copy(tmp_path, zarr_format, library):
    build(library, tmp_path, zarr_format)
    expected = summary(zarr.open_group(tmp_path, mode="r"))
    library.consolidate_metadata(tmp_path)
    assert summary(zarr_gpu.open_consolidated(tmp_path)) == expected
    assert_copies_are_current(tmp_path)


def test_changes_made_together_refresh_each_copy_at_the_end(tmp_path, zarr_format):
    build(zarr_gpu, tmp_path, zarr_format)
    for folder in (tmp_path / "g", tmp_path):
        zarr_gpu.consolidate_metadata(folder)
    before, root = summary(zarr_gpu.open_consolidated(tmp_path)), zarr_gpu.open_group(tmp_path, "r+")
    with refreshing_once(durable=False):
        root["g/h/b"].resize((1, 1))
        del root["g/h"]
        root.create_array("g/h/i/d", data=[1])
        root["g/c"].append([1])
        root["a"].attrs["unit"] = "km"
        assert summary(zarr_gpu.open_consolidated(tmp_path)) == before
    assert_copies_are_current(tmp_path, tmp_path / "g")


def test_a_hierarchy_opens_in_one_request(zarr_format):
    objects = {}
    build(zarr_gpu, objects, zarr_format)
    zarr_gpu.consolidate_metadata(objects)
    store = CountingStore(objects)
    root = zarr_gpu.open_group(store, zarr_format=zarr_format)
    assert (len(summary(root)[1]), root["g"]["h/b"].chunks, "x" in root, list(root["g"])) == (
        6,
        (2, 3),
        False,
        ["c", "h"],
    )
    assert store.rounds == [["zarr.json" if zarr_format == 3 else ".zmetadata"]]


def test_without_a_copy_the_rounds_of_requests_do_not_grow_with_the_members(zarr_format):
    root = zarr_gpu.create_group(zarr_format=zarr_format)
    for number in range(30):
        root.create_array(f"a{number}", shape=(2, 2), dtype="f4")
    store = CountingStore(root.store.objects)
    group = zarr_gpu.open_group(store)
    store.rounds.clear()
    assert [array.shape for _, array in group.arrays()] == [(2, 2)] * 30
    assert len(store.rounds) == 2


CHANGES = {
    "resize": lambda root: zarr_gpu.open_array(root, "g/h/b", "r+").resize(5, 5),
    "append by the array's own path": lambda root: zarr_gpu.open_array(root / "g/h/b", mode="r+").append(
        np.ones((1, 3))
    ),
    "array attributes": lambda root: zarr_gpu.open_array(root / "g/c", mode="r+").attrs.update(x=1),
    "group attributes": lambda root: zarr_gpu.open_group(root / "g", "r+").attrs.update(x=1),
    "root attributes": lambda root: zarr_gpu.open_group(root, "r+").attrs.clear(),
    "creation with parents": lambda root: zarr_gpu.create_array(root, "g/i/j/k", shape=3, dtype="i1"),
    "creation by its own path": lambda root: zarr_gpu.create_array(root / "g/h/new", shape=3, dtype="i1"),
    "overwriting": lambda root: zarr_gpu.open_group(root / "g/h", "w"),
    "deletion": lambda root: zarr_gpu.open_group(root / "g", "r+").__delitem__("h"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_change_refreshes_the_copies_above_it(tmp_path, zarr_format, change):
    build(zarr_gpu, tmp_path, zarr_format)
    before = summary(zarr_gpu.consolidate_metadata(tmp_path))
    zarr_gpu.consolidate_metadata(tmp_path, "g")
    change(tmp_path)
    assert summary(zarr_gpu.open_consolidated(tmp_path)) != before
    assert_copies_are_current(tmp_path, tmp_path / "g")


def test_concurrent_creators_all_reach_the_copy(tmp_path, zarr_format):
    zarr_gpu.create_group(tmp_path, zarr_format=zarr_format)
    root = zarr_gpu.consolidate_metadata(tmp_path)
    together(lambda me: root.create_array(f"g/a{me}", shape=me, dtype="i1"), 6)
    assert len(zarr_gpu.open_consolidated(tmp_path)["g"]) == 6


def test_only_read_only_opens_use_the_copy(tmp_path, zarr_format):
    build(zarr_gpu, tmp_path, zarr_format)
    zarr_gpu.consolidate_metadata(tmp_path)
    zarr.open_array(tmp_path / "a", mode="r+").resize(9)  # leaves the copy as it was
    opened = [{}, {"use_consolidated": False}, {"mode": "r+"}, {"mode": "r+", "use_consolidated": True}, {"mode": "a"}]
    objects = {name: data for name, data in contents(tmp_path).items() if data is not None}
    assert [zarr_gpu.open_group(objects, **keywords)["a"].shape[0] for keywords in opened] == [4, 9, 9, 9, 9]
    assert [zarr_gpu.open_group(tmp_path, use_consolidated=use)["a"].shape[0] for use in (True, None)] == [4, 9]


def test_insisting_on_a_copy_that_is_not_there(zarr_format):
    with pytest.raises(zarr_gpu.NodeNotFoundError, match="no consolidated metadata"):
        zarr_gpu.open_consolidated(zarr_gpu.create_group(zarr_format=zarr_format).store)


def test_a_damaged_copy_refuses_changes_until_it_is_written_again(tmp_path):
    build(zarr_gpu, tmp_path, 2)
    (tmp_path / ".zmetadata").write_text("{")
    before, array = contents(tmp_path), zarr_gpu.open_array(tmp_path / "a", mode="r+")
    with pytest.raises(zarr_gpu.MetadataError, match="zmetadata"):
        array.resize(1)
    assert contents(tmp_path) == before
    zarr_gpu.consolidate_metadata(tmp_path)
    array.resize(1)
    assert_copies_are_current(tmp_path)


def test_a_copy_that_cannot_be_written_refuses_the_change(tmp_path, monkeypatch):
    build(zarr_gpu, tmp_path, 3)
    zarr_gpu.consolidate_metadata(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # permissions would not stop root
    with pytest.raises(zarr_gpu.ReadOnlyError, match="consolidated"):
        zarr_gpu.open_array(tmp_path / "a", mode="r+").resize(1)
    assert contents(tmp_path) == before


def test_a_copy_cannot_name_what_is_outside_its_group():
    metadata = {".zgroup": {"zarr_format": 2}, "../a/.zarray": V2}
    with pytest.raises(zarr_gpu.MetadataError, match="inside the group"):
        zarr_gpu.open_group(store_of({".zmetadata": {"zarr_consolidated_format": 1, "metadata": metadata}}))


def test_nested_v3_copies_are_read_and_unknown_fields_kept():
    def group(**members):
        copy = {"kind": "inline", "must_understand": False, "metadata": members, "novel": 1}
        return {"zarr_format": 3, "node_type": "group", "consolidated_metadata": copy}

    store = store_of({"zarr.json": group(g=group(a=V3))})
    zarr_gpu.create_group(store, path="new")
    assert [path for path, _ in zarr_gpu.open_group(store).members(None)] == ["g", "new", "g/a"]
    assert json.loads(store["zarr.json"])["consolidated_metadata"]["novel"] == 1
