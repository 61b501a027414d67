"""What opening, overwriting and deleting may remove, and what they may not."""

import errno
import os

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.hierarchy.helpers import contents, together
from zarr_gpu import NodeExistsError, NodeNotFoundError, ReadOnlyError

VALUES = np.arange(1, 25).reshape(4, 6)
NEW = {"shape": (4, 6), "dtype": "i8", "chunks": (2, 2)}


@pytest.mark.parametrize("keywords", [{}, {"mode": "r+"}])
@pytest.mark.parametrize("function", [zarr_gpu.open, zarr_gpu.open_array, zarr_gpu.open_group])
def test_only_an_explicit_mode_creates(tmp_path, function, keywords):
    with pytest.raises(NodeNotFoundError, match="absent") as raised:
        function(tmp_path / "absent", **keywords)
    assert isinstance(raised.value, KeyError | FileNotFoundError)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("arguments", "keywords", "hint"),
    [((), {"shape": 3}, 'mode="a"'), (("r+",), {}, r"mode='r\+'"), (("a/zarr.json",), {}, "give the folder")],
)
def test_a_likely_mistake_in_opening_gets_a_hint(tmp_path, arguments, keywords, hint):
    with pytest.raises(zarr_gpu.NodeNotFoundError, match=hint):
        zarr_gpu.open_array(tmp_path, *arguments, **keywords)


def test_opening_is_read_only_by_default(tmp_path, zarr_format):
    zarr.create_array(tmp_path, name="a", data=VALUES, zarr_format=zarr_format)
    before, group = contents(tmp_path), zarr_gpu.open(tmp_path)
    for change in (
        lambda: group["a"].resize(1, 1),
        lambda: group["a"].append(VALUES),
        lambda: group["a"].__setitem__(0, 1),
        lambda: group["a"].attrs.update(a=1),
        lambda: group.attrs.clear(),
        lambda: group.create_group("b"),
        lambda: group.require_array("b", **NEW),
        lambda: group.__delitem__("a"),
    ):
        with pytest.raises(ReadOnlyError):
            change()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", ["a", "r+"])
def test_modes_a_and_r_plus_never_delete(tmp_path, zarr_format, mode):
    zarr.create_array(tmp_path, name="a", data=VALUES, zarr_format=zarr_format)
    before = contents(tmp_path)
    assert zarr_gpu.open_array(tmp_path, "a", mode, shape=3, dtype="f4").shape == VALUES.shape
    assert list(zarr_gpu.open_group(tmp_path, mode)) == ["a"]
    for mistake in (
        lambda: zarr_gpu.open_array(tmp_path, "", mode, **NEW),
        lambda: zarr_gpu.open_group(tmp_path, mode, path="a"),
        lambda: zarr_gpu.open_array(tmp_path, "a", mode, zarr_format=5 - zarr_format, **NEW),
        lambda: zarr_gpu.open_array(tmp_path, "a", mode, overwrite=True, **NEW),
        lambda: zarr_gpu.open_array(tmp_path, "a", "w-", **NEW),
        lambda: zarr_gpu.open_array(tmp_path, "a", "w"),
    ):
        with pytest.raises((NodeNotFoundError, ValueError)):
            mistake()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["thesis.tex", "0", "photos/2024/1", "attributes.json", "deep/store/zarr.json"])
def test_mode_w_refuses_an_ordinary_folder(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("{}")
    before = contents(tmp_path)
    for keywords in ({}, NEW):
        with pytest.raises(NodeExistsError, match="no Zarr array or group"):
            zarr_gpu.open(tmp_path, mode="w", **keywords)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("new_format", [2, 3])
@pytest.mark.parametrize("separator", [".", "/"])
def test_overwriting_clears_every_old_chunk_and_attribute(tmp_path, zarr_format, new_format, separator):
    encoding = {"name": "v2" if zarr_format == 2 else "default", "separator": separator}
    layout = {"chunks": (1, 1), "attributes": {"a": 1}, "chunk_key_encoding": encoding}
    zarr.create_array(tmp_path, data=VALUES, zarr_format=zarr_format, **layout)
    array = zarr_gpu.open_array(tmp_path, mode="w", shape=4, chunks=2, dtype="i8", zarr_format=new_format)
    assert list(contents(tmp_path)) == [".zarray" if new_format == 2 else "zarr.json"]
    array[:] = 5
    assert zarr.open_array(tmp_path, mode="r")[:].tolist() == [5] * 4


@pytest.mark.parametrize("remove", ["overwrite", "del"])
def test_other_files_inside_a_node_are_kept(tmp_path, zarr_format, remove):
    root = zarr_gpu.create_group(tmp_path, zarr_format=zarr_format)
    root.create_array("g/h/a", data=VALUES, chunks=(2, 2), attributes={"a": 1})
    foreign = ["README", "2024", "h/a/2024", "h/a/c/0/notes.txt", "h/photos/0/0", "h/a/attributes.json"]
    for name in foreign:
        (tmp_path / "g" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "g" / name).write_text("mine")
    if remove == "del":
        del root["g"]
    else:
        assert list(root.create_group("g", overwrite=True)) == []
        foreign.append("zarr.json" if zarr_format == 3 else ".zgroup")
    assert {name for name, data in contents(tmp_path / "g").items() if data} == set(foreign)


def test_deleting_a_member_leaves_no_trace_and_spares_its_neighbour(tmp_path, zarr_format):
    root = zarr_gpu.create_group(tmp_path, zarr_format=zarr_format)
    root["ab"] = VALUES
    before = contents(tmp_path)
    root.create_array("a/b", data=VALUES, chunks=(2, 2), attributes={"a": 1})
    del root["a"]
    for name, error in (("a", KeyError), ("ab/c", KeyError), ("", ValueError), ("/", ValueError), ("..", ValueError)):
        with pytest.raises(error):
            del root[name]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("name", ["g", "g/link"])
def test_deleting_does_not_follow_a_link(tmp_path, name, foreign):
    zarr_gpu.create_array(tmp_path / "elsewhere", data=VALUES, chunks=(2, 2))
    if foreign:
        (tmp_path / "elsewhere/c/README").write_text("mine")
    root, before = zarr_gpu.create_group(tmp_path / "store"), contents(tmp_path / "elsewhere")
    root.create_group("g")
    (tmp_path / "store/g/link").symlink_to(tmp_path / "elsewhere")
    del root[name]
    assert name not in root
    assert contents(tmp_path / "elsewhere") == before


def test_an_array_with_a_damaged_document_can_be_overwritten(tmp_path):
    zarr_gpu.create_array(tmp_path, data=VALUES, chunks=(2, 2))
    (tmp_path / "zarr.json").write_text('{"zarr_for')
    assert not zarr_gpu.create_array(tmp_path, overwrite=True, **NEW)[:].any()


def test_chunks_without_an_array_do_not_become_a_new_arrays_values(tmp_path):
    zarr_gpu.create_array(tmp_path, data=VALUES, chunks=(2, 2))
    (tmp_path / "zarr.json").unlink()
    with pytest.raises(NodeExistsError, match="name of a chunk"):
        zarr_gpu.create_array(tmp_path, **NEW)


@pytest.mark.parametrize("foreign", [[], ["g/a/notes.txt"]])
def test_an_interrupted_overwrite_can_be_repeated(tmp_path, zarr_format, foreign, monkeypatch):
    layout = {"chunks": (2, 2), "zarr_format": zarr_format, "dimension_separator": "/", "attributes": {"a": 1}}
    zarr_gpu.create_array(tmp_path, "g/a", data=VALUES, **layout)
    for key in foreign:
        (tmp_path / key).touch()
    unlink, deleted = os.unlink, []

    def interrupted(path):
        unlink(path)
        deleted.append(path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", interrupted)
        for _ in range(4):
            with pytest.raises(KeyboardInterrupt):
                zarr_gpu.open_group(tmp_path, "w")
    assert len(deleted) > 3
    zarr_gpu.open_group(tmp_path, "w")
    assert {key for key, data in contents(tmp_path).items() if data is not None} == {*foreign, "zarr.json"}
    assert not list(tmp_path.parent.glob(f".{tmp_path.name}*"))


def test_one_of_several_racing_creators_wins(tmp_path, zarr_format):
    def create(index):
        try:
            zarr_gpu.create_array(
                tmp_path, "g/a", fill_value=index, attributes={"by": index}, zarr_format=zarr_format, **NEW
            )
        except NodeExistsError:
            return False
        return True

    won = together(create, 6)
    array = zarr.open_group(tmp_path, mode="r")["g/a"]
    assert (sum(won), array.fill_value, array.attrs["by"]) == (1, won.index(True), won.index(True))


def test_racing_opens_in_mode_a_share_one_array(tmp_path, zarr_format):
    def write(index):
        zarr_gpu.open_array(tmp_path, "g/h/a", "a", zarr_format=zarr_format, **NEW)[index] = VALUES[index]
        zarr_gpu.open_group(tmp_path, "a").require_group("b").require_array("c", **NEW)[index] = VALUES[index]

    together(write, 4)
    for path in ("g/h/a", "b/c"):
        np.testing.assert_array_equal(zarr.open_group(tmp_path, mode="r")[path][:], VALUES)


def test_a_creator_gives_way_to_a_writer_of_another_kind(tmp_path, monkeypatch):
    writing = zarr_gpu.LocalStore.writing

    def after_another_writer(store, durable):
        (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
        return writing(store, durable)

    monkeypatch.setattr(zarr_gpu.LocalStore, "writing", after_another_writer)
    with pytest.raises(NodeExistsError):
        zarr_gpu.create_array(tmp_path, zarr_format=2, **NEW)
    assert list(contents(tmp_path)) == [".zgroup"]


def test_a_failed_creation_leaves_nothing_where_folders_cannot_be_renamed(tmp_path, monkeypatch):
    class Failing:
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, key):
            monkeypatch.setattr(os, "rename", unimplemented)
            raise LookupError("the source is gone")

    def unimplemented(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with pytest.raises(LookupError, match="the source is gone"):
        zarr_gpu.create_array(tmp_path / "a", data=Failing())
    assert os.listdir(tmp_path) == []
