"""`reduce_blocks` and `statistics`, against NumPy on the whole array."""

import functools
import operator
import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
import xarray as xr
import zarr

import zarr_gpu
from tests.imaging.support import CountingDict, Interruption, noise, smear, sparse, stop_at, stored
from tests.values import is_cupy
from zarr_gpu import Statistics, reduce_blocks, statistics

VALUES = noise((3, 21, 26))
PERCENTS = (0, 1, 37.5, 50, 99, 100)


def test_each_item_is_seen_once_besides_the_halo(device):
    source, reports = stored(None, VALUES, 8, device=device), []

    def weighted(block, mask, core, region):
        assert is_cupy(block) == (device == "cuda")
        assert mask.tolist() == (VALUES[0] > 50)[region].tolist()
        return (smear(block, (0, 1, 1)) * mask)[:, *core].sum(axis=(1, 2))

    keywords = {"channel_axis": 0, "pass_core": True, "pass_region": True, "memory_bytes": 1 << 13}
    found = reduce_blocks(
        weighted, [source, VALUES[0] > 50], np.add, 1, progress=lambda *a: reports.append(a), **keywords
    )
    assert found.tolist() == (smear(VALUES, (0, 1, 1)) * (VALUES[0] > 50)).sum(axis=(1, 2)).tolist()
    assert (len(reports) > 2, reports[-1][0]) == (True, reports[-1][1])


def test_the_order_depends_on_neither_threads_nor_ranks(monkeypatch):
    monkeypatch.setattr("zarr_gpu.imaging.tiles._LEAST_ITEMS", 8)
    run = functools.partial(reduce_blocks, np.ndarray.tobytes, stored(None, VALUES), operator.add, memory_bytes=1 << 14)
    assert len(whole := run(threads=1)) == VALUES.nbytes
    assert run(threads=5) == whole
    for size in 2, 50:
        assert b"".join(run(rank=rank, world_size=size, initial=b"") for rank in range(size)) == whole


def test_empty_and_scalar_arrays_and_errors():
    assert reduce_blocks(np.sum, stored(None, noise((0, 3))), np.add) == 0
    assert reduce_blocks(np.sum, stored(None, np.int32(4), ()), np.add, initial=1) == 5
    with pytest.raises(ZeroDivisionError, match=r"while reducing \[0:3, 0:21, 0:26\]"):
        reduce_blocks(lambda block: 1 // 0, VALUES, np.add)
    with pytest.raises(ValueError, match="channel_axis names"):
        reduce_blocks(np.sum, [VALUES, VALUES[0]], np.add)
    with pytest.raises(TypeError, match="third argument"):
        reduce_blocks(np.sum, VALUES, 0)


@pytest.mark.parametrize("key", [np.s_[...], np.s_[3:, 1::3], np.s_[5, None, 2:], np.s_[::-1], np.s_[[1, 5, 25]]])
@pytest.mark.parametrize("shards", [None, 8])
def test_missing_chunks_count_as_fill_and_are_not_asked_for(device, key, shards):
    boxes, objects = [np.s_[4:8, 4:12], np.s_[24:, 28:]], CountingDict()
    array, values = sparse(objects, (30, 33), boxes, chunks=4, shards=shards, fill_value=-3, device=device)
    view, values = array.lazy[key], values[key]
    objects.missed.clear()
    assert int(reduce_blocks(np.sum, view, np.add, memory_bytes=1 << 13)) == values.sum()
    assert_like_numpy(statistics(view, -1, PERCENTS), values, -1)
    assert_like_numpy(statistics(view, memory_bytes=1 << 13), values, None, ())
    is_listed = key not in (np.s_[::-1], np.s_[[1, 5, 25]])
    assert bool(objects.missed) != is_listed
    if is_listed:
        assert int(reduce_blocks(np.sum, view, np.add, skip_empty=True)) == values[values > 0].sum()


def assert_like_numpy(found, values, axis, percents=PERCENTS):
    wide = values.astype("float64")
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(found.count, (~np.isnan(wide)).sum(axis))
        for name in "min", "max", "mean", "std":
            expected = getattr(np, f"nan{name}")(wide, axis)
            assert np.shape(getattr(found, name)) == expected.shape
            np.testing.assert_allclose(getattr(found, name), expected, rtol=1e-10, atol=1e-10, err_msg=name)
        if percents:
            expected = np.nanpercentile(wide, percents, axis)
            np.testing.assert_array_equal(np.isnan(found.percentiles), np.isnan(expected), strict=True)
            assert not (abs(found.percentiles - expected) > found.percentile_errors + 1e-12 * abs(expected)).any()


@pytest.fixture
def few_bins(monkeypatch):
    """Small arrays then take histograms."""
    monkeypatch.setattr("zarr_gpu.imaging.statistics._LEAST_BINS", 32)


@pytest.mark.parametrize("seed", range(24))
def test_statistics_along_any_axes(few_bins, seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 4
    shape = rng.integers(1, 2 * round(2000 ** (1 / rank)), rank)
    dtype = ["float32", "float64", "int16", "uint64", "bool", "float16", ml_dtypes.bfloat16][seed % 7]
    values = abs(rng.normal(0, 50, shape)).astype(int if dtype == "bool" else dtype).astype(dtype)
    if seed % 2 and values.dtype.kind == "f":
        values[rng.random(shape) < 0.3] = values[0] = np.nan
    axis = tuple(np.flatnonzero(rng.random(rank) < 0.6).tolist())
    source = stored(None, values, -(-shape // rng.integers(1, 5, rank)))
    for percents in (), PERCENTS:
        assert_like_numpy(statistics(source, axis, percents, memory_bytes=1 << 14 + seed % 5), values, axis, percents)


@pytest.mark.parametrize(("dtype", "axis"), [("float32", (1, 2)), ("uint16", None), ("float64", 0), ("int64", -1)])
def test_statistics_on_each_device(device, few_bins, dtype, axis):
    values = VALUES.astype(dtype)
    if values.dtype.kind == "f":
        values = np.where(VALUES > 90, np.nan, values / 7)
    source = stored(None, values, (3, 11, 26), device=device)
    assert_like_numpy(statistics(source, axis, PERCENTS, memory_bytes=1 << 16), values, axis)
    assert_like_numpy(statistics(source, axis), values, axis, ())


def test_sums_are_stable_and_integers_exact():
    values = 1e9 + np.random.default_rng(0).normal(0, 1e-3, 50_000)
    assert statistics(values, memory_bytes=1 << 18).std == pytest.approx(values.std(), rel=1e-5)
    assert statistics(np.full(70_001, 0.1), memory_bytes=1 << 18).std == 0
    found = statistics(np.array([2**64 - 1, 2**64 - 3], "uint64"))
    assert (int(found.min), int(found.max)) == (2**64 - 3, 2**64 - 1)
    found = statistics(noise(40_000, "int16") * 300, percentiles=PERCENTS, memory_bytes=1 << 18)
    assert found.percentiles.tolist() == np.percentile(noise(40_000, "int16") * 300, PERCENTS).tolist()
    assert not found.percentile_errors.any()


def test_outliers_and_infinities_cost_the_percentiles_no_precision():
    values = np.random.default_rng(0).normal(280, 0.1, 100_000)
    values[:6] = -np.inf, -1e300, -0.0, 0, 1e20, np.inf
    found = statistics(values, percentiles=(0, 30, 99, 100), memory_bytes=1 << 20)
    assert (found.min, found.max, *found.percentiles[::3]) == (-np.inf, np.inf) * 2
    assert (abs(found.percentiles[1:3] - np.percentile(values, (30, 99))) <= found.percentile_errors[1:3]).all()
    assert 0 < found.percentile_errors.max() < 1e-4
    assert np.isnan([found.mean, found.std]).all()
    assert statistics(values[1:], memory_bytes=1 << 20).mean == np.inf


@pytest.mark.parametrize("fill", [2.5, np.nan])
def test_a_huge_sparse_array_costs_only_what_is_stored(fill):
    array = zarr_gpu.create_array(shape=(2, 10**8, 10**8), dtype="float32", chunks=(1, 4, 4), fill_value=fill)
    array[1, 1000:1004, :4] = 7
    found = statistics(array, (1, 2), (50, 100), memory_bytes=1 << 22)
    assert found.count.tolist() == ([10**16] * 2 if fill == fill else [0, 16])
    np.testing.assert_array_equal(found.max, [fill, 7])
    np.testing.assert_array_equal(found.percentiles, [[fill, fill if fill == fill else 7], [fill, 7]])


@pytest.mark.parametrize("axis", [None, (1, 2), 0])
def test_ranks_are_merged_and_none_passes_as_the_whole(few_bins, axis):
    array, values = sparse(None, (3, 20, 20), [np.s_[:2, :12]], "float32", chunks=4)
    run = functools.partial(statistics, array, axis, PERCENTS, world_size=3, memory_bytes=1 << 13)
    parts = [pickle.loads(pickle.dumps(run(rank=rank))) for rank in (2, 0, 1)]
    for _ in range(2):
        assert_like_numpy(Statistics.merge(parts), values, axis)
    with pytest.raises(zarr_gpu.UnfinishedError, match="rank 2 alone"):
        _ = parts[0].mean
    with pytest.raises(ValueError, match="each rank once"):
        Statistics.merge(parts[:2])
    array[0, 0, 0] = 1000
    with pytest.raises(ValueError, match="not of one call"):
        Statistics.merge([run(rank=2), *parts[1:]])


def test_the_result_goes_straight_into_a_cast(device):
    values = noise((6, 3, 4, 5)) * np.array([1, 0, 20])[:, None, None].astype("int32")
    array = stored(None, values, dimension_names=list("ncyx"), device=device)
    found = statistics(array, ("n", "y", "x"))
    cast = zarr_gpu.Cast(array, "float32", scale=found.scale, offset=found.offset)
    (batch,) = (each["x"] for each in zarr_gpu.Loader(zarr_gpu.Rows({"x": cast}), batch_size=6))
    np.testing.assert_allclose(batch.mean(axis=(0, 2, 3)).tolist(), 0, atol=1e-5)
    np.testing.assert_allclose(batch.std(axis=(0, 2, 3)).tolist(), [1, 0, 1], atol=1e-5)
    assert statistics(array, (0, 2, 3), 50, keepdims=True).percentiles.shape == (1, 3, 1, 1)
    assert "mean=[" in repr(found)


def test_empty_and_scalar_arrays():
    found = statistics(stored(None, noise((2, 0))), 1, 50)
    assert found.count.tolist() == [0, 0]
    assert np.isnan([found.min, found.mean, found.std, found.percentiles]).all()
    assert statistics(stored(None, noise((0, 2))), 1, [50]).percentiles.shape == (1, 0)
    assert_like_numpy(statistics(stored(None, np.int8(3), ()), None, PERCENTS), np.int8(3), None)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"axis": 3}, ValueError, "out of bounds"),
        ({"axis": (0, 0)}, ValueError, "repeated"),
        ({"axis": "t"}, ValueError, "has no axis 't'"),
        ({"percentiles": [101]}, ValueError, "from 0 to 100"),
        ({"percentiles": np.nan}, ValueError, "from 0 to 100"),
        ({"source": np.ones(2, complex)}, TypeError, "real numbers"),
        ({"source": np.broadcast_to(1, (2, 10**12)), "axis": 0}, ValueError, "results would take"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        statistics(**{"source": VALUES} | keywords)


@pytest.mark.parametrize("reduce", [statistics, lambda source: reduce_blocks(np.sum, source, np.add)])
def test_unfinished_stale_and_incomplete_sources_are_refused(tmp_path, reduce):
    with pytest.raises(Interruption):
        zarr_gpu.copy(VALUES, tmp_path, chunks=4, memory_bytes=1, resume=True, progress=stop_at(0.1))
    with pytest.raises(zarr_gpu.UnfinishedError):
        reduce(tmp_path)
    old = zarr_gpu.create_array(tmp_path, shape=8, chunks=2, dtype="int8", overwrite=True)
    with pytest.raises(zarr_gpu.ZarrError, match="c/0"):
        reduce(zarr_gpu.open_array(tmp_path, missing="raise"))
    zarr_gpu.create_array(tmp_path, shape=8, chunks=2, dtype="int8", fill_value=5, overwrite=True)
    with pytest.raises(zarr_gpu.ZarrError):
        reduce(old)


def test_the_mean_of_a_nearly_empty_array_keeps_its_digits():
    array = zarr_gpu.create_array(None, shape=(10**7, 10**7), chunks=2, shards=None, dtype="int32")
    array[:2, :2] = 1000
    assert zarr_gpu.statistics(array).mean == pytest.approx(4000 / 10**14, rel=1e-12, abs=0)


@pytest.mark.parametrize("scale", [1, 1e-39])
def test_float32_gets_the_histogram_of_its_float64(scale):
    values = (np.random.default_rng(0).normal(size=100_000) * scale).astype("float32")
    values[::7], values[1::7] = 0.0, -0.0
    narrow, wide = (
        zarr_gpu.statistics(each, percentiles=range(101), memory_bytes=1 << 22, device="cpu")
        for each in (values, values.astype(float))
    )
    np.testing.assert_array_equal(
        [narrow.percentiles, narrow.percentile_errors], [wide.percentiles, wide.percentile_errors]
    )
    assert narrow.percentile_errors.any()


def test_masked_items_are_skipped_or_refused():
    masked = np.ma.masked_equal([1, -9999, 3], -9999)
    found = zarr_gpu.statistics(masked.astype(float))
    assert (found.count, found.min, found.mean) == (2, 1, 2)
    with pytest.raises(TypeError, match="masked items"):
        zarr_gpu.statistics(masked)
    assert zarr_gpu.statistics(masked[::2]).mean == 2


def test_unpacked_values_are_not_cut_to_the_packed_type():
    class Packed:
        shape, dtype = (4,), np.dtype("int16")

        def __getitem__(self, box):
            return (np.arange(4) * 0.1)[box]

    with pytest.raises(TypeError, match="gives float64"):
        zarr_gpu.statistics(Packed())


def test_the_axes_of_other_libraries_arrays_go_by_name():
    values = np.arange(6).reshape(2, 3)
    for array in zarr.create_array({}, data=values, dimension_names=["y", "x"]), xr.DataArray(values, dims=["y", "x"]):
        assert zarr_gpu.statistics(array, "x").mean.tolist() == [1, 4]
