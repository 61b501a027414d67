import os
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, files, noise, stored
from tests.values import assert_same, is_cupy, to_host
from zarr_gpu import from_dask, to_dask

VALUES = noise((20, 14))


@pytest.fixture(autouse=True)
def _small_blocks():
    with dask.config.set({"array.chunk-size": "500B"}):
        yield


def test_blocks_are_whole_shards_on_the_arrays_device(device):
    values = to_dask(stored(None, VALUES, 2, shards=(4, 6), device=device))
    assert values.chunks == ((8, 8, 4), (14,))
    assert is_cupy(values._meta) == (device == "cuda")
    assert_same(values.blocks[1].compute(), VALUES[8:16], device)
    assert_same(pickle.loads(pickle.dumps(values * 2)).compute(), VALUES * 2, device)


def test_views_and_given_chunks(device):
    array = stored(None, VALUES, (8, 14), device=device)
    assert to_dask(array.lazy[3:]).chunks == ((5, 8, 4), (14,))
    assert to_dask(array, (7, -1)).chunks == ((7, 7, 6), (14,))
    for key in (np.s_[3:], np.s_[::-3, 2], np.s_[[5, 1, 1]], np.s_[None, 4:4], np.s_[1, 2, ...]):
        assert_same(to_dask(array.lazy[key]).compute(), VALUES[key], device)


@pytest.mark.parametrize(
    "key", [np.s_[3, 2], np.s_[None, 2:9:3], np.s_[::-2, 5:], np.s_[[7, 1, 1], 2], np.s_[4:, [3, 0]], np.s_[3:3]]
)
def test_slices_that_dask_joins_to_the_read_give_numpys_values(device, key):
    values = to_dask(stored(None, VALUES, 2, device=device), (8, 14))
    np.testing.assert_array_equal(to_host(values[1:][key].compute()), VALUES[1:][key])


def test_a_slice_of_a_block_reads_only_its_own_chunks(device, tmp_path):
    array = stored(tmp_path, VALUES, (2, 14), device=device)
    (tmp_path / "c/0/0").write_bytes(b"damaged")
    assert_same(to_dask(array, -1)[2:5].compute(), VALUES[2:5], device)


def test_a_graph_does_not_grow_with_its_blocks():
    values = to_dask(zarr_gpu.create_array(shape=(1000, 1000), dtype="u1", chunks=1, shards=None, device="cpu"), 1)
    assert len(pickle.dumps(values)) < 100_000


def test_rectilinear_grids_and_text(device):
    assert to_dask(stored(None, VALUES, [[1, 9, 10], [14]])).chunks == ((1, 9, 10), (14,))
    text = zarr_gpu.create_array(data=np.array(["a", "bc", ""], "T"), chunks=2, device=device)
    assert from_dask(to_dask(text, 1), None)[...].tolist() == ["a", "bc", ""]


def test_one_item_keeps_its_type():
    array = zarr_gpu.create_array(data=np.array(["a", "b\0"], "T"), device="cpu")
    assert to_dask(array)[1].compute().item() == "b\0"


def test_a_new_dask_array_sees_what_was_written_since():
    array = stored(None, VALUES)
    assert to_dask(array).name != to_dask(array).name


@pytest.mark.parametrize("region", [None, np.s_[3:, 1:12], np.s_[-7:]])
def test_blocks_are_cut_so_that_each_shard_has_one_writer(device, tmp_path, monkeypatch, region):
    target, expected = stored(tmp_path, VALUES, 2, shards=(4, 6), device=device), VALUES.copy()
    expected[region or ...] *= -1
    values = -to_dask(stored(None, VALUES[region or ...], device=device), 5)
    written, write = [], zarr_gpu.views.write_selection

    def watched(array, selection, block, field):
        assert is_cupy(block) == (device == "cuda")
        rows, columns = (np.unique(selection.coordinates(axis) // n) for axis, n in enumerate((4, 6)))
        written.extend((row, column) for row in rows for column in columns)
        write(array, selection, block, field)

    monkeypatch.setattr(zarr_gpu.views, "write_selection", watched)
    assert from_dask(values, target, region=region) is target
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], expected)
    assert len(written) == len(set(written))


def test_a_target_is_created_now_and_written_when_computed(tmp_path):
    writing = from_dask(da.from_array(VALUES, 4), tmp_path, compute=False, chunks=4, dtype="float32", **PLAIN)
    assert list(files(tmp_path)) == ["zarr.json"]
    dask.compute(writing)
    assert_same(zarr.open_array(tmp_path)[...], VALUES.astype("float32"), "cpu")
    assert from_dask(da.zeros((0, 3)), None).shape == (0, 3)


@pytest.mark.parametrize("compute", [True, False])
@pytest.mark.parametrize("lazily", [lambda path: to_dask(zarr_gpu.open_array(path), 4), da.from_zarr])
def test_a_graph_may_read_its_own_target(tmp_path, lazily, compute):
    region = np.s_[1:-2, 3:]
    for target, keywords in ("open", {}), ("open", {"region": region}), ("new", {"overwrite": True}):
        array, part = stored(path := tmp_path / "a", VALUES, overwrite=True), keywords.get("region", ...)
        values, expected = lazily(path)[part][::-1], VALUES.copy()
        expected[part] = VALUES[part][::-1]
        writing = from_dask(values, array if target == "open" else path, compute=compute, **keywords)
        if not compute:
            assert_same(zarr.open_array(path)[...], VALUES, "cpu")
            dask.compute(writing)
        assert_same(zarr.open_array(path)[...], expected, "cpu")
        assert (dict(zarr.open_array(path).attrs), os.listdir(tmp_path)) == ({}, ["a"])


def test_wrong_arguments():
    array, values = stored(None, VALUES), da.from_array(VALUES)
    for call, error, message in [
        (lambda: to_dask(VALUES), TypeError, "an array or a view"),
        (lambda: from_dask(VALUES, array), TypeError, "a dask array"),
        (lambda: from_dask(values[1:], array), ValueError, "the region has"),
        (lambda: from_dask(values[::2], array, region=np.s_[::2]), ValueError, "without steps"),
        (lambda: from_dask(values, None, region=np.s_[:]), TypeError, "region is for"),
        (lambda: from_dask(values, array, chunks=2), TypeError, "chunks is for"),
        (lambda: from_dask(values.map_blocks(lambda block: block[:1]), None), ValueError, "a block has shape"),
        (lambda: from_dask(values[values > 3], None), ValueError, "unknown"),
    ]:
        with pytest.raises(error, match=message):
            call()
