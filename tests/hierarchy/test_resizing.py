import subprocess
import sys

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.hierarchy.helpers import contents, together
from zarr_gpu.hierarchy import resizing

VALUES = np.arange(1, 121).reshape(10, 12)
LAYOUTS = [{"chunks": (4, 4)}, {"chunks": (4, 4), "zarr_format": 2}, {"chunks": (2, 2), "shards": (4, 8)}]
APPENDER = """
import sys, zarr_gpu
array, me = zarr_gpu.open_array(sys.argv[1], mode="r+", durable=False), int(sys.argv[2])
print(flush=True)
sys.stdin.read()
for number in range(15):
    array.append([100 * me + number] * 3)
    array.attrs[f"{me} {number}"] = number
"""


def cut(rows, columns):
    expected = np.full_like(VALUES, -1)
    expected[:rows, :columns] = VALUES[:rows, :columns]
    return expected


@pytest.mark.parametrize("layout", [*LAYOUTS, {"chunks": [[3, 7], [1, 2, 9]]}], ids=str)
def test_shrinking_then_growing_reads_fill(tmp_path, layout):
    array = zarr_gpu.create_array(tmp_path, data=VALUES, fill_value=-1, **layout)
    array.resize((5, 20))
    array.resize((10, 3))
    array.resize(VALUES.shape)
    np.testing.assert_array_equal(zarr_gpu.open_array(tmp_path)[:], cut(5, 3))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_zarr_python_finds_nothing_of_what_we_cut_off(tmp_path, layout):
    zarr_gpu.create_array(tmp_path, data=VALUES, fill_value=-1, **layout).resize((5, 3))
    theirs = zarr.open_array(tmp_path, mode="r+")
    theirs.resize(VALUES.shape)
    np.testing.assert_array_equal(theirs[:], cut(5, 3))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_what_zarr_python_cut_off_does_not_come_back(tmp_path, layout):
    zarr.create_array(tmp_path, data=VALUES, fill_value=-1, **layout).resize((5, 3))
    array = zarr_gpu.open_array(tmp_path, mode="r+")
    array.resize((7, 3))
    array.resize(VALUES.shape)
    np.testing.assert_array_equal(array[:], cut(5, 3))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_values_do_not_come_back_after_an_interrupted_shrink(tmp_path, layout, monkeypatch):
    array = zarr_gpu.create_array(tmp_path, data=VALUES, fill_value=-1, **layout)

    def interrupted(context, new_shape, guard):
        if context.metadata.shape != new_shape:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resizing, "discard_outside", interrupted)
        with pytest.raises(KeyboardInterrupt):
            array.resize((5, 3))
    array = zarr_gpu.open_array(tmp_path, mode="r+")
    np.testing.assert_array_equal(array[:], VALUES[:5, :3])
    array.resize(VALUES.shape)
    np.testing.assert_array_equal(array[:], cut(5, 3))


def test_growing_spares_what_a_quicker_writer_has_stored_where_documents_are_not_locked():
    class Unlocked(zarr_gpu.MemoryStore):
        def list_keys(self, prefix):
            if not others:
                others.append(zarr_gpu.open_array(self.objects, mode="r+"))
                others[0].append([4, 5, 6])
            return super().list_keys(prefix)

        identity = "shares no lock with the other writer"

    others = []
    objects = zarr_gpu.create_array(data=[1, 2, 3], chunks=2).store.objects
    zarr_gpu.open_array(Unlocked(objects), mode="r+").resize(8)
    assert zarr_gpu.open_array(objects)[:].tolist() == [1, 2, 3, 4, 5, 6, 0, 0]


def test_resizing_costs_what_is_stored_and_not_the_grid():
    array = zarr_gpu.create_array(shape=(10**7, 10**7), chunks=(2, 2), dtype="i1")
    array[-1, -1] = array[0, 0] = 1
    array.resize((1, 1))
    array.resize((10**8, 10**8))
    assert sorted(array.store.objects) == ["c/0/0", "zarr.json"]


def test_a_rejected_resize_or_append_changes_nothing(tmp_path):
    array = zarr_gpu.create_array(tmp_path, data=VALUES, chunks=(4, 4))
    before = contents(tmp_path)
    for change in (
        lambda: array.resize((3,)),
        lambda: array.resize((-1, 3)),
        lambda: array.resize((2.5, 3)),
        lambda: array.resize((1, 2**63)),
        lambda: array.append(VALUES[:, :3]),
        lambda: array.append(VALUES[0]),
        lambda: array.append(VALUES, axis=2),
        lambda: array.append(np.full((1, 12), "x")),
    ):
        with pytest.raises((ValueError, TypeError)):
            change()
    assert (contents(tmp_path), array.shape) == (before, VALUES.shape)


def test_values_that_a_codec_refuses_do_not_grow_the_array():
    array = zarr_gpu.create_array(data=[b"a"], dtype=bytes)
    with pytest.raises(TypeError):
        array.append([b"b", 3])
    assert zarr_gpu.open_array(array.store)[:].tolist() == [b"a"]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_append_is_concatenate(tmp_path, zarr_format, axis):
    array = zarr_gpu.create_array(tmp_path, data=VALUES, chunks=(4, 5), zarr_format=zarr_format)
    expected = np.concatenate([VALUES, VALUES, -VALUES], axis)
    array.append(array, axis)
    assert array.append((-VALUES).tolist(), axis) == array.shape == expected.shape
    np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[:], expected)


def test_a_stale_open_array_neither_shrinks_nor_clobbers(tmp_path, zarr_format):
    stale = zarr_gpu.create_array(tmp_path, data=[1, 2], chunks=8, zarr_format=zarr_format)
    fresh = zarr_gpu.open_array(tmp_path, mode="r+")
    fresh.append([3, 4])
    fresh.attrs["fresh"] = 1
    stale.attrs["stale"] = 1
    stale[:] = [-1, -2]
    with pytest.raises(ValueError, match="has grown"):
        stale.resize(3)
    assert stale.append([5]) == (5,)
    theirs = zarr.open_array(tmp_path, mode="r")
    assert (theirs[:].tolist(), dict(theirs.attrs)) == ([-1, -2, 3, 4, 5], {"fresh": 1, "stale": 1})


def test_an_open_array_does_not_change_an_array_that_has_been_replaced_or_deleted(tmp_path, zarr_format):
    root = zarr_gpu.create_group(tmp_path, zarr_format=zarr_format)
    stale = root.create_array("a", data=[1, 2])
    root["a"] = [0.5, 1.5]
    with pytest.raises(zarr_gpu.MetadataError, match="replaced"):
        stale.resize(1)
    del root["a"]
    for change in (lambda: stale.append([1]), lambda: stale.attrs.update(a=1)):
        with pytest.raises(zarr_gpu.NodeNotFoundError, match="deleted"):
            change()
    assert not (tmp_path / "a").exists()


def test_threads_append_through_one_open_array():
    array = zarr_gpu.create_array(shape=(0, 2), chunks=(4, 2), dtype="i4")
    together(lambda me: [array.append([[me, number]]) for number in range(10)], 4)
    assert sorted(array[:].tolist()) == [[me, number] for me in range(4) for number in range(10)]


def test_processes_lose_no_append_attribute_or_consolidated_entry(tmp_path, zarr_format):
    zarr_gpu.create_array(tmp_path, "a", shape=0, chunks=8, dtype="i4", zarr_format=zarr_format)
    zarr_gpu.consolidate_metadata(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", APPENDER, tmp_path / "a", str(me)], **pipes) for me in (1, 2, 3)]
    for writer in writers:
        writer.stdout.readline()
        writer.stdout.close()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    array = zarr.open_consolidated(tmp_path, mode="r")["a"]
    assert sorted(array[:].reshape(-1, 3).tolist()) == [
        [100 * me + number] * 3 for me in (1, 2, 3) for number in range(15)
    ]
    assert len(array.attrs) == 45
