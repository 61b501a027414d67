"""Stores that zarr-python and tensorstore wrote, read on every device."""

import numpy as np
import pytest
import zarr

import zarr_gpu as zg
from tests.keys import basic_key, numpy_key
from tests.layouts import codec, random_layout, random_values
from tests.reading.arrays import BLOSC, BYTES, CRC32C, GZIP, ZSTD, by_tensorstore, by_zarr, shard_of
from tests.values import assert_same


@pytest.mark.parametrize("seed", range(40))
def test_random_layouts_read_as_written(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    written = zarr.create_array(tmp_path, **layout)
    expected = np.full(layout["shape"], layout["fill_value"], layout["dtype"].newbyteorder("="))
    region = tuple(slice(rng.integers(size) if rng.random() < 0.4 else 0, None) for size in layout["shape"])
    written[region] = expected[region] = random_values(rng, expected[region].shape, expected.dtype)
    array = zg.open_array(tmp_path, device=device)
    for key in (..., basic_key(rng, array.shape), numpy_key(rng, array.shape)):
        try:
            wanted = expected[key]
        except IndexError:
            continue
        assert_same(array[key], wanted, device)


TRANSPOSE = codec("transpose", order=[2, 0, 1])
CHAINS = {
    "transpose before a shard": [TRANSPOSE, shard_of([5, 4, 3], BYTES, ZSTD)],
    "transpose on both sides": [TRANSPOSE, shard_of([5, 4, 3], TRANSPOSE, codec("bytes", endian="big"), BLOSC)],
    "nested shards": [shard_of([4, 6, 10], shard_of([2, 3, 5], BYTES, ZSTD, index_location="start"))],
    "three levels": [shard_of([4, 6, 10], TRANSPOSE, shard_of([10, 4, 3], shard_of([5, 4, 3], BYTES)))],
    "plain big-endian index": [shard_of([4, 3, 5], BYTES, CRC32C, index_codecs=[codec("bytes", endian="big")])],
    "gzip in a shard": [shard_of([4, 3, 5], BYTES, GZIP, index_location="start")],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_shards_of_every_arrangement(device, tmp_path, chain):
    values = random_values(np.random.default_rng(0), (16, 12, 20), "uint16")
    values[:8, :6], values[8:12, :6], values[12:, 6:9, :5] = 7, 7, 7  # absent at every level
    by_tensorstore(tmp_path, values, [8, 6, 10], CHAINS[chain], fill_value=7)
    array = zg.open_array(tmp_path, device=device)
    for key in (..., np.s_[3:14, ::-2, 4:17], np.s_[[15, 0, 9, 15], :, [19, 3, 3, 0]], np.s_[8:12, :6], np.s_[3:14, 2]):
        assert_same(array[key], values[key], device)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this zarr-python has no rectilinear grids")
@pytest.mark.parametrize(
    "grid", [{"chunks": [[3, 9, 1, 7], [10, 2, 6]]}, {"chunks": (2, 3), "shards": [[4, 10, 6], [12, 3, 3]]}]
)
def test_rectilinear_grids(device, tmp_path, grid):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        values = by_zarr(tmp_path, shape=(20, 18), **grid)
    array = zg.open_array(tmp_path, device=device)
    for key in (..., np.s_[2:19:3, ::-1], np.s_[[19, 3, 12], 5:]):
        assert_same(array[key], values[key], device)
    assert_same(array.read_boxes([[1, 9], [11, 0]], (4, 5)), np.stack([values[1:5, 9:14], values[11:15, :5]]), device)


def test_arrays_without_axes_or_items(device, tmp_path):
    scalar = by_zarr(tmp_path / "scalar", np.array(2.5), chunks=())
    assert_same(zg.open_array(tmp_path / "scalar", device=device)[...], scalar, device)
    assert zg.open_array(tmp_path / "scalar", device=device)[()] == 2.5
    empty = by_zarr(tmp_path / "empty", np.zeros((0, 4), "int8"), chunks=(2, 2))
    assert_same(zg.open_array(tmp_path / "empty", device=device)[:, 1:], empty[:, 1:], device)


def test_types_that_cupy_lacks_come_as_numpy(device, tmp_path):
    values = by_zarr(tmp_path, np.arange(30).astype("datetime64[s]"), chunks=(7,))
    array = zg.open_array(tmp_path, device=device)
    assert array.xp is np
    assert_same(array[[29, 3]], values[[29, 3]], "cpu")
    assert_same(array.read(np.s_[::2], dtype="int64"), values[::2].astype("int64"), device)


def test_a_point_of_a_trillion_chunks(device, tmp_path):
    zarr.create_array(tmp_path, shape=(10**7, 10**7), chunks=(10, 10), dtype="int16", fill_value=-1)[-5, 12345] = 9
    array = zg.open_array(tmp_path, device=device)
    assert_same(array[[-5, 0], [12345, 0]], np.array([9, -1], "int16"), device)
    assert_same(array[-5, 12345 :: 5 * 10**6], np.array([9, -1], "int16"), device)


def test_steps_longer_than_any_memory(device):
    array = zg.create_array(None, shape=(2**60, 64), chunks=(2, 64), shards=None, dtype="float64", device=device)
    values = np.arange(16.0 * 64).reshape(16, 64)
    array[:: 2**56] = values
    assert_same(array[:: 2**56], values, device)
    assert_same(array[15 * 2**56 :: -(2**56)], values[::-1], device)
