"""An open array outlives the stored one, which is deleted, or replaced by another."""

import pickle

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.layouts import random_layout, random_values
from zarr_gpu.engine.context import note_deletion

FIRST = {"shape": (8,), "chunks": (4,), "dtype": "int32", "durable": False}
OTHERS = [
    {"dtype": "float32"},
    {"chunks": (2,)},
    {"chunks": [[4, 1, 3]]},
    {"chunks": (2,), "shards": (4,)},
    {"fill_value": 3},
    {"compressors": None},
    {"chunk_key_encoding": {"name": "v2"}},
    {"shape": (8, 1), "chunks": (4, 1)},
    {"zarr_format": 2},
]


def uses(array):
    yield lambda: array[:]
    yield lambda: array.read_boxes([[0]], (2,))
    yield lambda: array.__setitem__(slice(4), 7)
    yield lambda: array.lazy[4:].__setitem__(..., 7)
    yield lambda: array.append([7])
    yield lambda: array.resize(2)
    yield lambda: array.attrs.update(scale_factor=2)
    yield lambda: zg.copy(np.ones(8), array)


def assert_refused(array, objects):
    before = dict(objects)
    for use in uses(array):
        with pytest.raises(
            (zg.MetadataError, zg.NodeNotFoundError, zg.UnsupportedError), match=r"since it was|both v2"
        ):
            use()
    assert objects == before


@pytest.mark.parametrize("other", OTHERS, ids=str)
def test_a_replaced_array_is_neither_misread_nor_damaged(other):
    stale = zg.create_array(objects := {}, **FIRST)
    zg.create_array(objects, overwrite=True, **FIRST | other)[...] = 1
    assert_refused(stale, objects)


def test_a_deleted_array_leaves_no_chunks_behind():
    root = zg.create_group(objects := {})
    stale = root.create_array("g/a", **FIRST)
    del root["g"]
    assert_refused(stale, objects)
    root.create_group("g/a")
    assert_refused(stale, objects)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_that_an_array_has_replaced_leaves_its_attributes_alone(zarr_format):
    stale = zg.create_group(objects := {}, zarr_format=zarr_format)
    zg.create_array(objects, overwrite=True, zarr_format=zarr_format, **FIRST)
    with pytest.raises(zg.MetadataError, match="replaced"):
        stale.attrs["a"] = 1


def test_a_consolidated_copy_in_memory_does_not_outlive_a_member():
    root = zg.create_group(objects := {})
    root.create_array("a", **FIRST)
    zg.consolidate_metadata(objects)
    stale = zg.open_group(objects)
    root["a"] = np.ones(8, "float32")
    with pytest.raises(zg.MetadataError, match="replaced"):
        stale["a"][0]


def test_a_write_notices_a_replacement_by_another_program(tmp_path):
    stale = zg.create_array(tmp_path, **FIRST)
    stale[0] = 1
    theirs = zarr.create_array(tmp_path, data=np.full(8, 1.5, "float32"), chunks=(4,), overwrite=True)
    for array in (stale, pickle.loads(pickle.dumps(stale))):
        with pytest.raises(zg.MetadataError, match="replaced"):
            array[:4] = 7
    assert theirs[:].tolist() == [1.5] * 8


def test_a_replacement_is_noticed_after_many_other_deletions():
    stale = zg.create_array(objects := {}, **FIRST)
    zg.create_array(objects, overwrite=True, **FIRST | OTHERS[0])
    for number in range(2000):
        note_deletion(f"elsewhere/{number}")
    with pytest.raises(zg.MetadataError, match="replaced"):
        stale[0]


def test_an_open_array_serves_an_array_that_is_stored_in_the_same_way():
    old = zg.create_array(objects := {}, device="cpu", **FIRST)
    new = zg.create_array(objects, overwrite=True, device="cpu", attributes={"a": 1}, **FIRST | {"shape": (10,)})
    new[:] = 1
    old[:2] = 2
    assert old[:3].tolist() == new[:3].tolist() == [2, 2, 1]


def test_a_resize_keeps_an_attribute_that_only_python_takes_for_the_old_one():
    old = zg.create_array(objects := {}, attributes={"a": 1}, **FIRST)
    zg.open_array(objects, mode="r+").attrs["a"] = True
    old.resize(9)
    assert zg.open_array(objects).attrs["a"] is True


def test_a_rectilinear_grid_that_has_grown_is_the_same_grid():
    old = zg.create_array(objects := {}, **FIRST | {"chunks": [[3, 5]]})
    new = zg.open_array(objects, mode="r+", device="cpu")
    new.append([1, 1])
    new.append([2])
    old[:] = 3
    assert new[7:].tolist() == [3, 1, 1, 2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_a_document_that_zarr_python_has_spelled_anew_is_the_same_array(tmp_path, seed):
    layout = random_layout(rng := np.random.default_rng(seed))
    ours = zg.create_array(tmp_path, durable=False, device="cpu", **layout)
    zarr.open_array(tmp_path, mode="r+").resize((layout["shape"][0] + 1, *layout["shape"][1:]))
    ours[...] = values = random_values(rng, ours.shape, ours.dtype)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:-1], values)
