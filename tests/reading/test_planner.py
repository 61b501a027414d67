"""The planner and the host's gather on arrays in memory, against NumPy."""

import numpy as np
import pytest

from tests.keys import basic_key, numpy_key, outer_key, outer_oracle
from zarr_gpu.engine.host_gather import ProjectionCopier
from zarr_gpu.metadata.grid import ChunkGrid, RegularAxis, VaryingAxis
from zarr_gpu.plan.boxes import Boxes, plan_boxes, plan_padding
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import Selection, block_index, numpy_index, outer_index
from zarr_gpu.tuning import tuning


@pytest.fixture(autouse=True)
def small_cases_take_every_path(monkeypatch):
    monkeypatch.setattr(tuning, "least_alike_projections", 2)
    monkeypatch.setattr(tuning, "most_listed_points", 6)
    monkeypatch.setattr(tuning, "few_chunks", 4)


def random_case(rng):
    def axis(size):
        if rng.random() < 0.7:
            return RegularAxis(int(rng.integers(1, 7)))
        return VaryingAxis((*map(tuple, rng.integers(1, 4, (2, 2)).tolist()), (5, size + 1)))

    shape = tuple(rng.integers(rng.random() > 0.05, 12, rng.integers(5)).tolist())
    return np.arange(int(np.prod(shape))).reshape(shape), ChunkGrid(tuple(map(axis, shape)))


def chunks_of(plan, values, grid):
    assert len({tuple(chunk) for chunk in plan.chunks.tolist()}) == len(plan.chunks)
    assert (plan.count > 0).all()
    for row, (start, shape) in enumerate(zip(grid.starts_of(plan.chunks), grid.shapes_of(plan.chunks), strict=True)):
        yield row, values[(*map(slice, start, start + shape), ...)]


def gathered(plan, values, grid):
    result = np.full(plan.shape, -1)
    copier = ProjectionCopier(plan, result)
    chunks = dict(chunks_of(plan, values, grid))
    for row, chunk in chunks.items():
        copier.gather(row, chunk)
    if chunks:
        np.testing.assert_array_equal(gathered_together(plan, chunks, grid), result)
    return result


def gathered_together(plan, chunks, grid):
    result, stacked = np.full(plan.shape, -1), np.full((len(chunks), *grid.largest_shape), -2)
    for row, chunk in chunks.items():
        stacked[(row, *map(slice, chunk.shape))] = chunk
    for rows in np.arange(len(chunks) // 4), np.arange(len(chunks) // 4, len(chunks)):
        ProjectionCopier(plan, result).gather_many(rows, stacked[rows])
    return result


def select(selection, values, grid):
    return gathered(plan_selection(selection, grid), values, grid).reshape(selection.shape)


@pytest.mark.parametrize("make_key", [basic_key, numpy_key])
def test_keys_select_what_numpy_selects(make_key):
    rng = np.random.default_rng(0)
    for _ in range(1500):
        values, grid = random_case(rng)
        key = make_key(rng, values.shape)
        try:
            expected = values[key]
        except IndexError:
            with pytest.raises(IndexError):
                numpy_index(key, values.shape)
            continue
        selection = numpy_index(key, values.shape)
        assert selection.is_scalar == np.isscalar(expected)
        np.testing.assert_array_equal(select(selection, values, grid), expected, strict=True, err_msg=repr(key))


def random_view(rng, values, depth):
    """A chain of selections of every kind, and what NumPy makes of it."""
    selection = Selection.whole(values.shape)
    for _ in range(depth):
        if rng.random() < 0.3:
            key = outer_key(rng, values.shape)
            inner, values = outer_index(key, values.shape), np.asarray(outer_oracle(values, key))
        else:
            key = (basic_key, numpy_key)[rng.integers(2)](rng, values.shape)
            try:
                inner, values = numpy_index(key, values.shape), np.asarray(values[key])
            except IndexError:
                continue
        selection = selection.then(inner)
    return selection, values


def test_selections_compose():
    rng = np.random.default_rng(1)
    for _ in range(1500):
        values, grid = random_case(rng)
        selection, expected = random_view(rng, values, 3)
        np.testing.assert_array_equal(select(selection, values, grid), expected, strict=True)


def test_scattering_assigns_as_numpy_does():
    rng = np.random.default_rng(2)
    for _ in range(1000):
        values, grid = random_case(rng)
        selection, flat_positions = random_view(rng, values, 2)
        new, expected = -1 - np.arange(selection.size), values.copy()
        expected.reshape(-1)[flat_positions.ravel()] = new
        plan = plan_selection(selection, grid)
        copier = ProjectionCopier(plan, new.reshape(plan.shape))
        for row, chunk in chunks_of(plan, values, grid):
            copier.scatter(np.array([row]), chunk[None])
        np.testing.assert_array_equal(values, expected)


def test_boxes_and_their_padding_cover_the_result_once():
    rng = np.random.default_rng(3)
    for _ in range(600):
        values, grid = random_case(rng)
        key = outer_key(rng, values.shape)
        selection, viewed = outer_index(key, values.shape), np.asarray(outer_oracle(values, key))
        shape, origins = rng.integers(1, 6, viewed.ndim), rng.integers(-6, 8, (5, viewed.ndim)) // rng.integers(1, 5)
        padded = np.pad(viewed, (6, 12), constant_values=-7) if viewed.ndim else viewed
        expected = np.array([padded[tuple(map(slice, corner, corner + shape))] for corner in origins + 6])
        boxes = Boxes.within(selection, origins, shape, may_overhang=True)
        plan = plan_boxes(boxes, grid)
        result, padding = gathered(plan, values, grid), plan_padding(boxes, plan)
        for row in range(len(padding.chunks)):
            ProjectionCopier(padding, result).fill(np.array([row]), np.array(-7))
        assert plan.count.prod(axis=1).sum() + padding.count.prod(axis=1).sum() == expected.size
        np.testing.assert_array_equal(result.reshape(boxes.result_shape), expected)


def test_planning_follows_the_chunks_touched_not_the_grid():
    shape, grid = (1 << 62, 1 << 62), ChunkGrid.regular((1, 3))
    points = plan_selection(numpy_index(([0, -1, 0], [5, 1 << 61, 4]), shape), grid)
    assert points.chunks.tolist() == [[0, 1], [(1 << 62) - 1, (1 << 61) // 3]]
    strided = plan_selection(numpy_index((slice(None, None, 1 << 61), slice(None, None, -(10**30))), shape), grid)
    assert strided.chunks.tolist() == [[0, (1 << 62) // 3], [1 << 61, (1 << 62) // 3]]


def test_blocks_are_cells_of_the_grid():
    values, grid = np.arange(70).reshape(7, 10), ChunkGrid((RegularAxis(3), VaryingAxis(((1, 2), (4, 2)))))
    for key, expected in [(-1, values[6:]), ((1, slice(1, 3)), values[3:6, 1:6]), ((..., 3), values[:, 6:])]:
        np.testing.assert_array_equal(select(block_index(key, values.shape, grid), values, grid), expected, strict=True)


@pytest.mark.parametrize(
    "key",
    [
        4,
        -5,
        (0, 0, 0),
        (..., ...),
        1.0,
        [0.5],
        [4],
        ([0, 1], [0, 1, 2]),
        np.ones(3, bool),
        np.array([2**64 - 1], "uint64"),
        np.array([], "float32"),
        10**30,
    ],
    ids=repr,
)
def test_bad_keys_raise_index_errors(key):
    with pytest.raises(IndexError):
        numpy_index(key, (4, 5))
