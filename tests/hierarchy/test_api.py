"""zarr-python is the oracle: the same calls give the same answers."""

import importlib.metadata
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.hierarchy.helpers import together
from tests.values import assert_same

VALUES = np.arange(70, dtype="i2").reshape(7, 10)
MIGRATION = Path(__file__).parents[2] / "docs/from-zarr-python.md"


@pytest.mark.parametrize(
    ("prefix", "theirs", "ours"),
    [("zarr", zarr, zarr_gpu), ("Array", zarr.Array, zarr_gpu.Array), ("Group", zarr.Group, zarr_gpu.Group)],
)
def test_each_public_name_of_zarr_python_is_here_or_has_a_replacement(prefix, theirs, ours):
    names = getattr(theirs, "__all__", None) or [name for name in dir(theirs) if not name.startswith("_")]
    rows = re.findall(r"^\| (.+?) \| \w.+\|$|^\| (.+?) \| `.+\|$", MIGRATION.read_text(), re.MULTILINE)
    replaced = set(re.findall(rf"`{prefix}\.(\w+)`", " ".join(map("".join, rows))))
    assert [name for name in names if not hasattr(ours, name) and name not in replaced] == []


def test_the_version_is_the_packages():
    assert zarr_gpu.__version__ == importlib.metadata.version("zarr_gpu")


@pytest.mark.parametrize("layout", [{"zarr_format": 2, "order": "F"}, {}, {"shards": (4, 10)}], ids=str)
def test_array_properties(tmp_path, layout):
    theirs = zarr.create_array(tmp_path, name="g/a", shape=(7, 10), chunks=(2, 5), dtype="i2", fill_value=3, **layout)
    theirs[:2] = 1
    ours = zarr_gpu.open_array(tmp_path, "g/a", "r+")
    names = "shape dtype ndim size nbytes chunks shards fill_value order cdata_shape nchunks nchunks_initialized"
    for name in [*names.split(), "path", "name", "basename", "read_only", "read_chunk_sizes", "write_chunk_sizes"]:
        assert getattr(ours, name) == getattr(theirs, name, getattr(ours, name)), name
    assert ours.nbytes_stored() == theirs.nbytes_stored()
    assert ours.metadata.zarr_format == theirs.metadata.zarr_format
    assert (len(ours.filters), len(ours.compressors)) == (len(theirs.filters), len(theirs.compressors))


def populate(library, store, zarr_format):
    root = library.group(store, zarr_format=zarr_format, attributes={"a": 1})
    root["set"] = VALUES
    root.require_groups("x", "y/z")
    root.require_group("x").require_array("required", shape=(3,), dtype="u1")[:] = 4
    root.require_array("x/required", shape=(3,), dtype="u1")[0] = 5
    version = {"zarr_format": zarr_format} if zarr.__version__.startswith("3.1.") else {}  # which forgets the group's
    root.create("created", shape=(2,), dtype="f4", fill_value=1.5)
    for name in ("zeros", "ones"):
        getattr(root, name)(name=name, shape=(2, 3), dtype="i4", **version)
        getattr(root, f"{name}_like")(name=f"y/{name}", data=VALUES, **version)
    root.full(name="full", shape=(2,), fill_value=7, dtype="i8", **version)
    root.full_like(name="y/z/full", data=root["full"], **version)
    root.create_group("gone", attributes={"b": 2})
    del root["gone"]
    root.update_attributes({"b": [2], "c": 3}).attrs.pop("c")
    return root


def observed(root):
    arrays = {path: node for path, node in root.members(max_depth=None) if hasattr(node, "shape")}
    return {
        "values": {path: (array.dtype, array[:].tolist(), array.name) for path, array in arrays.items()},
        "names": [sorted(names) for names in (root, root.keys(), root.array_keys(), root.group_keys())],
        "pairs": [sorted(name for name, _ in pairs) for pairs in (root.arrays(), root.groups(), root.members(1))],
        "nodes": [sorted(node.basename for node in nodes) for nodes in (root.array_values(), root.group_values())],
        "counts": (len(root), root.nmembers(max_depth=None), root.name, dict(root.attrs)),
        "lookups": ("y/z" in root, "gone" in root, root.get("gone", 5), root["y"]["z"].path),
    }


def test_groups(tmp_path, zarr_format):
    expected = observed(populate(zarr, tmp_path / "theirs", zarr_format))
    assert observed(populate(zarr_gpu, tmp_path / "ours", zarr_format)) == expected
    assert observed(zarr_gpu.open_group(tmp_path / "theirs")) == expected
    assert observed(zarr.open_group(tmp_path / "ours", mode="r")) == expected


def test_a_hierarchy_in_a_zip_file(tmp_path, zarr_format):
    root = populate(zarr_gpu, tmp_path / "a.zip", zarr_format)
    zarr_gpu.consolidate_metadata(tmp_path / "a.zip")
    zarr_gpu.open_array(tmp_path / "a.zip/set", mode="r+").resize(3, 3)
    with zarr.storage.ZipStore(tmp_path / "a.zip") as store:
        assert observed(zarr.open_consolidated(store, mode="r")) == observed(root)


@pytest.mark.parametrize(
    "call",
    [
        lambda z: z.zeros((3, 4), chunks=(2, 2)),
        lambda z: z.ones(5, dtype="bool"),
        lambda z: z.full((2,), 2.5, dtype="f4"),
        lambda z: z.array([[1, 2], [3, 4]], chunks=(1, 2)),
        lambda z: z.zeros_like(z.full((4,), 3, dtype="i1", chunks=(2,))),
        lambda z: z.ones_like(VALUES),
        lambda z: z.full_like(VALUES, fill_value=9),
        lambda z: z.empty_like(z.zeros((4,), dtype="u2")),
        lambda z: z.create((4,), dtype="i2", codecs=[zarr.codecs.BytesCodec(), zarr.codecs.GzipCodec()], fill_value=2),
        lambda z: z.create((), dtype="i2", zarr_format=2, compressor=None, fill_value=1),
        lambda z: z.open({}, mode="w", shape=(3,), dtype="i1"),
        lambda z: z.open_like(VALUES, path="a", store={}, mode="a"),
    ],
)
def test_shortcuts(call):
    ours, theirs = call(zarr_gpu), call(zarr)
    assert_same(ours[...], theirs[...], "cpu")
    assert ours.chunks == theirs.chunks


def test_save_and_load(tmp_path):
    zarr_gpu.save(tmp_path / "one", VALUES)
    zarr_gpu.save(tmp_path / "many", VALUES, other=-VALUES, zarr_format=2)
    with pytest.raises(zarr_gpu.NodeExistsError):
        zarr_gpu.save(tmp_path / "many", first=VALUES, other=VALUES)
    np.testing.assert_equal(zarr.load(tmp_path / "one"), zarr_gpu.load(tmp_path / "one"))
    np.testing.assert_equal(zarr_gpu.load(tmp_path / "many"), {"arr_0": VALUES, "other": -VALUES})


def test_a_required_or_typed_member_must_be_what_is_asked_for():
    root = zarr_gpu.group()
    root["g/a"] = VALUES
    for mistake in (
        lambda: root.require_group("g/a"),
        lambda: root.require_array("g", shape=1),
        lambda: root.require_array("g/a", shape=1),
        lambda: root.require_array("g/a", shape=VALUES.shape, dtype="i1"),
        lambda: root.require_array("g/a", shape=VALUES.shape, dtype="i8", exact=True),
    ):
        with pytest.raises(TypeError):
            mistake()
    assert root.get_group("g").get_array("a").shape == VALUES.shape
    with pytest.raises(KeyError, match="is a group"):
        root.get_array("g")


def test_stray_files_are_no_members(tmp_path, zarr_format):
    zarr_gpu.create_array(tmp_path, "données 日本", data=VALUES, zarr_format=zarr_format)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "__MACOSX/._zarr.json").write_bytes(b"\0")
    root = zarr_gpu.open_group(tmp_path)
    assert (list(root), ".DS_Store" in root) == (["données 日本"], False)


def test_a_link_to_a_parent_folder_ends_in_an_error(tmp_path):
    root = zarr_gpu.create_group(tmp_path)
    for name in "ab":
        (tmp_path / name).symlink_to(tmp_path)
    with pytest.raises(zarr_gpu.MetadataError, match="link"):
        root.tree()


def test_concurrent_attribute_updates_lose_nothing(tmp_path, zarr_format):
    zarr_gpu.create_group(tmp_path, zarr_format=zarr_format, attributes={"gone": 1})

    def update(me):
        attrs = zarr_gpu.open_group(tmp_path, "r+", durable=False).attrs
        for number in range(10):
            attrs[f"{me} {number}"] = number
        attrs.pop("gone", None)

    together(update, 4)
    assert dict(zarr.open_group(tmp_path, mode="r").attrs) == {f"{me} {n}": n for me in range(4) for n in range(10)}


def test_tree_and_info(tmp_path):
    root = zarr_gpu.create_group(tmp_path)
    root["g/a"], root["g/b\x1b"], root["z"] = VALUES, [1.5], [True]
    assert repr(root.tree()).splitlines() == [
        "/",
        "├── g",
        "│   ├── a (7, 10) int16",
        "│   └── b\\x1b (1,) float64",
        "└── z (1,) bool",
    ]
    assert root.tree(max_nodes=2).splitlines()[-1] == "... and 2 more"
    assert re.search(r"Arrays +: 3", root.info_complete())
    assert re.search(r"Shape +: \(7, 10\)(.|\n)*zstd(.|\n)*Chunks stored +: 1 of 1", root["g/a"].info_complete())
    assert repr(root["g/a"]) == f"<Array {tmp_path}/g/a shape=(7, 10) dtype=int16 device=auto>"


def test_members_and_pickles_keep_the_options(tmp_path, device):
    zarr_gpu.create_array(tmp_path, "g/a", data=VALUES)
    zarr_gpu.consolidate_metadata(tmp_path)
    root = pickle.loads(pickle.dumps(zarr_gpu.open_group(tmp_path, device=device, missing="raise")))
    array = pickle.loads(pickle.dumps(root["g"]["a"]))
    assert (array.read_only, array.config.missing) == (True, "raise")
    assert_same(array[:], VALUES, device)
    assert_same(array.with_device("cpu")[:], VALUES, "cpu")
    assert_same(root.with_device("cpu")["g/a"][:], VALUES, "cpu")


def test_debug_info_names_the_versions(capsys):
    zarr_gpu.print_debug_info()
    assert f"numpy: {np.__version__}" in capsys.readouterr().out


@pytest.mark.parametrize("library", [zarr, zarr_gpu], ids=lambda library: library.__name__)
def test_a_program_that_names_codecs_stores_and_errors_runs_with_either_import(library, tmp_path):
    root = library.create_group(library.storage.LocalStore(tmp_path))
    blosc = library.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="bitshuffle")
    root.create_array("a", data=VALUES, compressors=blosc)
    root.create_array("empty", shape=(0,), dtype="u1")
    with pytest.raises(library.errors.ContainsArrayError):
        root.create_array("a", data=VALUES)
    with pytest.raises(library.errors.GroupNotFoundError):
        library.open_group(library.storage.MemoryStore(), mode="r+")
    assert root["a"] == root["a"] != root["empty"]
    assert root.get("empty")
    assert zarr.open_array(tmp_path / "a").compressors[0].clevel == 3
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[...], VALUES)
