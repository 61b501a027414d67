"""What is cut off by a resize never comes back."""

import numpy as np
import pytest

from tests.writing.support import WatchedStore, assert_others_read, create, objects_in, open_with_zarr


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (8, 6)}], ids=["v2", "v3", "sharded"])
@pytest.mark.parametrize("shape", [(5, 14), (19, 4), (9, 7), (8, 6), (0, 14)], ids=str)
def test_another_library_finds_fill_when_it_grows_the_array_again(tmp_path, layout, shape):
    values = np.arange(19 * 14, dtype="uint16").reshape(19, 14)
    create(tmp_path, data=values, chunks=(4, 3), fill_value=999, **layout).resize(shape)
    assert len(objects_in(tmp_path)) == np.prod(-(-np.array(shape) // layout.get("shards", (4, 3))))
    open_with_zarr(tmp_path, "r+").resize(values.shape)
    values[shape[0] :], values[:, shape[1] :] = 999, 999
    assert_others_read(tmp_path, values)


@pytest.mark.parametrize("separator", "./")
def test_a_huge_grid_is_listed_and_not_enumerated(tmp_path, separator):
    keys = {"name": "v2", "separator": separator}
    array = create(tmp_path, shape=(10**7, 10**7), chunks=(10, 10), chunk_key_encoding=keys)
    array[[3, 17, 10**6], [3, 3, 10**6]] = 1
    (tmp_path / "5.5.txt").write_text("not a chunk")
    array.resize((15, 10**5))
    assert sorted(objects_in(tmp_path)) == [f"0{separator}0", "5.5.txt"]


def test_a_small_cut_does_not_list_a_full_array():
    class CountingStore(WatchedStore):
        listed = 0

        def list_sizes(self, prefix):
            for self.listed, item in enumerate(super().list_sizes(prefix), 1):
                yield item

    store = CountingStore()
    array = create(store, data=np.ones((300, 4), "uint16"), chunks=(2, 2), compressors=None)
    store.replaced.clear()
    array.resize((297, 4))
    assert store.listed < 100
    assert sorted(store.replaced) == [".lease.__lock", "c/149/0", "c/149/1"]
    assert np.frombuffer(store.objects["c/148/1"], "<u2").tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("shards", [None, (8,)])
def test_objects_with_only_fill_past_the_cut_are_not_rewritten(tmp_path, shards):
    array = create(tmp_path, shape=8, chunks=4, shards=shards)
    array[:2] = 1
    before = (tmp_path / "c/0").stat()
    array.resize((3,))
    assert (tmp_path / "c/0").stat().st_ino == before.st_ino
