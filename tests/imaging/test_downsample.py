import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from tests.values import assert_same
from zarr_gpu.imaging.ome.pyramid import downsample, reduced

CASES = [
    ((5, 7), (2, 2)),
    ((2, 3, 4, 5), (1, 2, 2, 2)),
    ((2, 2, 3, 1, 6), (1, 1, 1, 2, 2)),
    ((4, 3), (2, 1)),
    ((2, 2), (1, 1)),
]


def halved(values, factors, labels=False, xp=np):
    """Into part of a larger array, as in a pyramid."""
    shape = reduced(values.shape, factors)
    target = xp.zeros([size + 1 for size in shape], values.dtype)[(slice(1, None),) * len(shape)]
    downsample(xp.asarray(values), target, factors, labels)
    return target


def one_by_one(values, factors, combine):
    result = np.empty(reduced(values.shape, factors), values.dtype)
    for index in np.ndindex(result.shape):
        covered = values[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, factors, strict=True))]
        result[index] = combine(covered.ravel().tolist())
    return result


def extremes(shape, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    low, high = (rng.integers(at, at + 3, shape, dtype, endpoint=True) for at in (limits.min, limits.max - 3))
    return [low, high, np.where(rng.random(shape) < 0.5, low, high), rng.integers(limits.min, limits.max, shape, dtype)]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int32", "uint64", "int64"])
def test_integer_means_are_exact_with_halves_to_even(gpu, dtype):
    for shape, factors in CASES:
        for values in extremes(shape, dtype):
            expected = one_by_one(values, factors, lambda items: round(Fraction(sum(items), len(items))))
            assert_same(halved(values, factors), expected, "cpu")
            assert_same(halved(values, factors, xp=gpu.xp), expected, "cuda")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_means_are_right_and_have_the_same_bits_on_both_sides(gpu, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    special = np.array(
        [np.nan, -np.nan, np.inf, -np.inf, -0.0, limits.max, limits.min, limits.smallest_subnormal], dtype
    )
    for shape, factors in CASES:
        values = rng.uniform(1, 100, shape).astype(dtype)
        exact = one_by_one(values, factors, lambda items: math.fsum(items) / len(items))
        np.testing.assert_array_max_ulp(halved(values, factors), exact, 2 if dtype == "float64" else 0)
        for constant in special:
            np.testing.assert_array_equal(halved(np.full(shape, constant), factors), constant)
        if 2 in factors:
            bits = rng.integers(0, 256, (*shape, values.itemsize), "uint8").view(dtype)[..., 0]
            for mixed in (values, bits, rng.choice(special, shape), rng.choice(special[4:], shape)):
                assert_same(halved(mixed, factors, xp=gpu.xp), halved(mixed, factors), "cuda")


@pytest.mark.parametrize("dtype", ["int16", "uint64"])
def test_labels_take_the_most_frequent_id_and_then_the_largest(gpu, dtype):
    def mode(items):
        return max((count, item) for item, count in Counter(items).items())[1]

    for shape, factors in CASES:
        for values in extremes(shape, dtype):
            assert_same(halved(values, factors, True), one_by_one(values, factors, mode), "cpu")
            assert_same(halved(values, factors, True, gpu.xp), one_by_one(values, factors, mode), "cuda")


def test_parts_on_the_host_join_up(monkeypatch):
    values = extremes((3, 9, 11), "uint16")[-1]
    whole = halved(values, (2, 2, 2))
    for items in (1, 4, 13):
        monkeypatch.setattr("zarr_gpu.imaging.ome.pyramid._PART_ITEMS", items)
        assert_same(halved(values, (2, 2, 2)), whole, "cpu")
