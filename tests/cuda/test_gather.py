import itertools
import warnings
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.values import assert_same
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.workspace import DeviceBatch
from zarr_gpu.engine.device_gather import can_convert, fill_projections, prepare_gather, scatter
from zarr_gpu.engine.job import Target
from zarr_gpu.plan.planner import ChunkPlan, Indexed, Strided
from zarr_gpu.tables import MISSING, REJECTED, VALID, offsets_of
from zarr_gpu.tuning import tuning

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def chain_of(axes, dtype):
    return SimpleNamespace(axes=tuple(axes), stored_dtype=np.dtype(dtype))


def native(dtype):
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def run_gather(work, plan, chunks, chain, target, fill=0, statuses=None, gaps=None, sizes=None):
    """Stores the chunks with `gaps` bytes before each, gathers them, and returns the statuses."""
    blobs = [chunk.transpose(chain.axes).astype(chain.stored_dtype).ravel().tobytes() for chunk in chunks]
    gaps = np.zeros(len(blobs), int) if gaps is None else gaps
    lengths = np.array([len(blob) for blob in blobs])
    stored = np.frombuffer(b"".join(bytes(gap) + blob for gap, blob in zip(gaps, blobs, strict=True)), np.uint8)
    addresses = work.upload(stored) + offsets_of(lengths + gaps) + gaps
    statuses = np.zeros(len(blobs), np.int32) if statuses is None else np.array(statuses, np.int32)
    addresses[statuses != VALID] = 8  # reading such a row would crash
    tables = addresses, lengths if sizes is None else np.array(sizes), statuses
    rows = DeviceBatch(len(blobs) + 1, *(work.upload(np.r_[table[:1], table]) for table in tables), lengths)
    shapes = np.array([chunk.shape for chunk in chunks], np.int64).reshape(len(chunks), -1)
    work.wait_for(work.gpu.record_event())
    prepare_gather(work, plan, shapes, chain, np.array(fill, native(chain.stored_dtype)), target, first_row=1)(rows)
    found = work.download(rows.statuses, rows.count, np.int32)
    work.wait()
    return found[1:].tolist()


def whole_chunks_plan(count, shape):
    """Stacks `count` whole chunks."""
    counts, target = np.tile([1, *shape], (count, 1)), np.zeros((count, len(shape) + 1), np.int64)
    target[:, 0] = np.arange(count)
    dims = (Strided(None), *map(Strided, range(len(shape))))
    return ChunkPlan(
        (count, *shape), dims, np.zeros((count, len(shape)), np.int64), target[:, 0], 0 * target, counts, target
    )


def convert(work, values, dtype, **scaling):
    out = work.gpu.empty((1, *values.shape), dtype)
    chain = chain_of(range(values.ndim), values.dtype)
    run_gather(work, whole_chunks_plan(1, values.shape), [values], chain, Target(out, **scaling))
    return out[0]


class RandomCase:
    """An array cut into chunks of uneven shapes, a selection of it as a plan, and NumPy's key for the same."""

    def __init__(self, rng):
        rank = int(rng.integers(0, 6))
        longest = [1, 3000, 90, 24, 11, 7][rank]
        self.shape = tuple(rng.integers(1, longest + 1, rank).tolist())
        self.edges = [self._edges(rng, length) for length in self.shape]
        groups = (
            [[axis] for axis in rng.permutation(rank).tolist()] if rng.random() < 0.3 else [[a] for a in range(rank)]
        )
        if rank > 1 and rng.random() < 0.2:
            groups[:2] = [groups[0] + groups[1]]
        if not rank or rng.random() < 0.3:
            groups.insert(rng.integers(len(groups) + 1), [])
        dims, coordinates, stretches = zip(*(self._dimension(rng, axes) for axes in groups), strict=True)
        result_shape = tuple(sum(stretch[2] for stretch in column) for column in stretches)
        self.key = [None] * rank
        for dim, (axes, columns) in enumerate(zip(groups, coordinates, strict=True)):
            for axis, column in zip(axes, columns, strict=True):
                spread = column.reshape([-1 if other == dim else 1 for other in range(len(dims))])
                self.key[axis] = np.broadcast_to(spread, result_shape)
        projections = list(itertools.product(*stretches))
        cells = [
            {axis: cell for stretch in projection for axis, cell in stretch[0].items()} for projection in projections
        ]
        chunks = np.array([[cell[axis] for axis in range(rank)] for cell in cells], np.int64).reshape(len(cells), rank)
        tables = np.array([[stretch[1:] for stretch in projection] for projection in projections], np.int64).transpose(
            2, 0, 1
        )
        self.plan = ChunkPlan(result_shape, dims, chunks, np.arange(len(projections)), *tables)
        self.boxes = [
            (*(slice(edges[at], edges[at + 1]) for edges, at in zip(self.edges, chunk, strict=True)), ...)
            for chunk in chunks
        ]

    def select(self, array):
        return np.broadcast_to(array[tuple(self.key)], self.plan.shape)

    @staticmethod
    def _edges(rng, length):
        if rng.random() < 0.5:
            return np.r_[np.arange(0, length, -(-length // rng.integers(1, 3))), length]
        return np.unique(np.r_[0, rng.integers(0, length, 2), length])

    def _dimension(self, rng, axes):
        """The dimension, its coordinates along each axis, and its stretches: (cells, start, count, target)."""
        if not axes:
            return Strided(None), [], [({}, 0, int(rng.integers(1, 4)), 0)]
        if len(axes) == 1 and rng.random() < 0.8:
            (axis,), step = axes, int(rng.choice([1, 1, 1, 1, 2, 5, -1, -3]))
            low, high = (
                (0, self.shape[axis] - 1) if rng.random() < 0.5 else np.sort(rng.integers(self.shape[axis], size=2))
            )
            line = np.arange(low, high + 1)[::step]
            cell = self.edges[axis].searchsorted(line, "right") - 1
            found = zip(*np.unique(cell, return_index=True, return_counts=True), strict=True)
            return (
                Strided(axis, step),
                [line],
                [({axis: c}, line[at] - self.edges[axis][c], n, at) for c, at, n in found],
            )
        count = rng.integers(1, 12)
        points = [rng.integers(self.shape[axis], size=count) for axis in axes]
        cells = np.array([self.edges[a].searchsorted(p, "right") - 1 for a, p in zip(axes, points, strict=True)])
        order = np.lexsort(cells[::-1])
        local = tuple((p - self.edges[a][c])[order] for a, p, c in zip(axes, points, cells, strict=True))
        found = zip(*np.unique(cells.T[order], axis=0, return_index=True, return_counts=True), strict=True)
        stretches = [(dict(zip(axes, cell, strict=True)), at, n, 0) for cell, at, n in found]
        return Indexed(tuple(axes), local, order), points, stretches


def random_view(rng, shape):
    """The shape of a larger array, and a function that gives its view of this shape."""
    if rng.random() < 0.5:
        return shape, lambda array: array
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1], len(shape)).tolist()
    outer = tuple(shape[dim] * abs(step) + 1 for dim, step in zip(order, steps, strict=True))
    inner, stepped = (slice(1, None),) * len(shape), tuple(slice(None, None, step) for step in steps)
    return outer, lambda array: array[inner][stepped].transpose(order.argsort().tolist())


def random_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    values = rng.integers(0, 120, shape) + (1j * rng.integers(0, 120, shape) if dtype.kind == "c" else 0)
    return np.asarray(values).astype(native(dtype))


TYPE_PAIRS = [("u1", "u1"), (">u2", "u2"), ("u2", "f4"), (">f8", "f8"), (">c8", "c8"), (">c16", "c16"), (">f8", "u1")]


@pytest.mark.parametrize(("stored", "wanted"), TYPE_PAIRS)
def test_gather_equals_numpy_indexing(work, stored, wanted, monkeypatch):
    for seed in range(40):
        rng = np.random.default_rng([seed, *map(ord, stored)])
        monkeypatch.setattr(tuning, "most_projection_items", int(rng.choice([1 << 30, 50])))
        case = RandomCase(rng)
        array = random_values(rng, case.shape, stored)
        statuses = [MISSING if rng.random() < 0.2 else VALID for _ in case.boxes]
        outer, view = random_view(rng, case.plan.shape)
        expected = random_values(rng, outer, wanted)
        out = work.gpu.upload(expected)
        gaps = rng.integers(0, 17, len(case.boxes)) * (seed % 2)
        chain = chain_of(rng.permutation(array.ndim).tolist() if seed % 3 == 0 else range(array.ndim), stored)
        chunks = [array[box] for box in case.boxes]
        assert run_gather(work, case.plan, chunks, chain, Target(view(out)), 121, statuses, gaps) == statuses
        for box in itertools.compress(case.boxes, statuses):
            array[box] = 121
        view(expected)[...] = case.select(array)
        assert_same(out, expected, "cuda")
        work.reset()


@pytest.mark.parametrize(("stored", "given"), [*TYPE_PAIRS[:2], (">f4", "u2"), *TYPE_PAIRS[3:6]])
def test_scatter_equals_numpy_assignment(work, stored, given, monkeypatch):
    for seed in range(40):
        rng = np.random.default_rng([seed, 1, *map(ord, stored)])
        monkeypatch.setattr(tuning, "most_projection_items", int(rng.choice([1 << 30, 50])))
        case = RandomCase(rng)
        array = random_values(rng, case.shape, stored).astype(stored)
        chain = chain_of(rng.permutation(array.ndim).tolist() if seed % 3 == 0 else range(array.ndim), stored)
        gap = bytes(seed % 5)

        def blobs(array=array, case=case, chain=chain, gap=gap):
            return [gap + array[box].transpose(chain.axes).tobytes() for box in case.boxes]

        sizes = np.array([len(blob) for blob in blobs()])
        address = work.upload(np.frombuffer(b"".join(blobs()), np.uint8))
        outer, view = random_view(rng, tuple(1 if rng.random() < 0.2 else length for length in case.plan.shape))
        source = random_values(rng, outer, given)
        values = work.gpu.xp.broadcast_to(view(work.gpu.upload(source)), case.plan.shape)
        shapes = np.array([array[box].shape for box in case.boxes], np.int64).reshape(len(sizes), -1)
        work.wait_for(work.gpu.record_event())
        scatter(work, case.plan, values, address + offsets_of(sizes) + len(gap), shapes, chain)
        found = work.download(address, sizes.sum(), np.uint8)
        work.wait()
        flat = case.select(np.arange(array.size).reshape(array.shape))
        array.reshape(-1)[flat.ravel()] = np.broadcast_to(view(source), case.plan.shape).ravel()
        assert found.tobytes() == b"".join(blobs()), seed
        work.reset()


@pytest.mark.parametrize(("stored", "wanted", "working"), [("u2", "f2", "f4"), (">f8", "f4", "f8")])
def test_scaling_per_channel_rounds_twice_like_numpy(work, stored, wanted, working):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        case = RandomCase(rng)
        array = random_values(rng, case.shape, stored)
        channel_dim = int(rng.integers(len(case.plan.shape)))
        scale, offset = rng.normal(size=(2, case.plan.shape[channel_dim] if seed % 4 else 1))
        out = work.gpu.empty(case.plan.shape, wanted)
        chunks, chain = [array[box] for box in case.boxes], chain_of(range(array.ndim), stored)
        statuses = [MISSING] + [VALID] * (len(chunks) - 1)
        run_gather(
            work, case.plan, chunks, chain, Target(out, scale, offset, channel_dim, np.dtype(working)), 7, statuses
        )
        array[case.boxes[0]] = 7
        spread = [-1 if dim == channel_dim else 1 for dim in range(out.ndim)]
        scale, offset = (table.astype(working).reshape(spread) for table in (scale, offset))
        assert_same(out, (case.select(array).astype(working) * scale + offset).astype(wanted), "cuda")
        work.reset()


def test_scaling_keeps_subnormals_and_nans(work):
    values = np.array([0, 1, 0x7FFFFF, 0x80000003, 0x7FC00000, 0xFFC01234, 0x7F800000], np.uint32).view(np.float32)
    found = convert(work, values, "f4", scale=np.array([0.5]), offset=np.array([1e-44]))
    assert_same(found, values * np.float32(0.5) + np.float32(1e-44), "cuda")


def test_rejected_rows_and_rows_of_the_wrong_size_are_not_read(work):
    chunks = list(np.arange(40, dtype="u2").reshape(4, 10))
    out = work.gpu.upload(np.full((4, 10), 99, "u2"))
    plan, chain = whole_chunks_plan(4, (10,)), chain_of([0], "u2")
    statuses = run_gather(work, plan, chunks, chain, Target(out), 0, [0, REJECTED + 3, 0, 0], sizes=[20, 20, 19, 22])
    assert statuses == [VALID, REJECTED + 3, REJECTED, REJECTED]
    assert out.tolist() == [list(range(10))] + [[99] * 10] * 3


def test_a_projection_of_34_dimensions(work):
    chunk = np.arange(1 << 12, dtype="u2").reshape((2, 1, 1) * 9 + (2, 2, 2, 1, 1, 1))
    out = work.gpu.empty((1, *chunk.shape), "u2")
    run_gather(work, whole_chunks_plan(1, chunk.shape), [chunk], chain_of(range(33)[::-1], "u2"), Target(out))
    assert_same(out[0], chunk, "cuda")


def test_offsets_past_4_gib(work):
    """The result starts 5 GiB before the memory, where no projection goes."""
    far, memory = 5 << 29, work.gpu.upload(np.zeros(64, "u2"))
    out = SimpleNamespace(data=SimpleNamespace(ptr=memory.data.ptr - 2 * far), strides=(2,), dtype=memory.dtype)
    zero = np.zeros((1, 1), np.int64)
    plan = ChunkPlan((far + 64,), (Strided(0),), zero, zero[0], zero, zero + 64, zero + far)
    run_gather(work, plan, [np.arange(64, dtype="u2")], chain_of([0], "u2"), Target(out))
    assert memory.tolist() == list(range(64))


def test_padding_is_written_unscaled_and_only_to_its_projections(work):
    expected = np.zeros((3, 50), "f4")
    out = work.gpu.upload(expected)
    target, count = np.array([[0, 3], [1, 45]]), np.array([[1, 30], [2, 5]])
    plan = ChunkPlan(
        (3, 50), (Strided(None),) * 2, np.empty((1, 0), np.int64), np.zeros(2, np.int64), 0 * count, count, target
    )
    work.wait_for(work.gpu.record_event())
    fill_projections(work, plan, np.array(-0.5, "f4"), Target(out, np.array([3.0]), np.array([1.0])))
    work.wait()
    expected[0, 3:33] = expected[1:, 45:] = -0.5
    assert_same(out, expected, "cuda")


def numpy_cast(values, dtype):
    """astype, but floats saturate in integers: worked out with Python's."""
    with warnings.catch_warnings(action="ignore"):
        if dtype.kind not in "iu" or values.dtype.kind in "biu":
            return values.astype(dtype)
        limits, floats = np.iinfo(dtype), np.nan_to_num(values.real.astype("f8")).tolist()
    return np.array([min(max(int(value), limits.min), limits.max) for value in floats], dtype)


def quiet_nans_only(values):
    """What becomes of a signalling NaN depends on the processor and on NumPy's build."""
    quiet_bit = 1 << (ml_dtypes.finfo(values.dtype).nmant - 1)
    with np.errstate(all="ignore"):
        return values[~np.isnan(values) | (values.view(f"u{values.itemsize}") & quiet_bit != 0)]


def awkward_values(dtype):
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([0, 1, 2, 255] * 9, np.uint8).view(bool)
    if dtype.kind == "c":
        parts = awkward_values(np.dtype(f"f{dtype.itemsize // 2}"))
        return np.column_stack([np.r_[parts, parts[:1]], np.r_[rng.permutation(parts), parts[:1]]]).view(dtype).ravel()
    if dtype.itemsize == 2 and dtype.kind not in "iu":
        return quiet_nans_only(np.arange(1 << 16, dtype=np.uint16).view(dtype))
    noise = np.frombuffer(rng.bytes(2000 * dtype.itemsize), dtype)
    if dtype.kind in "iu":
        powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
        near = [powers, powers - 1, powers + 1, -powers, powers + (powers >> 8) + 1, powers + (powers >> 24) + 1]
        return np.concatenate([noise, *(values.astype(dtype) for values in near)])
    halves = np.arange(0x7C00, dtype=np.uint16).view("f2").astype(dtype)
    bfloats = np.arange(0, 0x7F80, dtype=np.uint16).view(BFLOAT16).astype(dtype)
    ties = [values[:-1] + np.diff(values) / 2 for values in (halves, bfloats)]
    edges = np.concatenate([[0, 65520, np.inf, np.nan], 2.0 ** np.arange(65), *ties]).astype(dtype)
    edges = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    return quiet_nans_only(np.concatenate([edges, -edges[::7], -edges[:69], noise]))


# Every branch of `convert`, and every type on both sides; each pair takes a compilation.
CASTS = """bool:float16 int8:uint64 int16:bool int32:float16 int64:bfloat16 uint8:complex64 uint16:bfloat16 uint32:int8
uint64:float32 int64:float64 float16:float32 float16:float64 float16:bfloat16 float16:int16 bfloat16:float32
bfloat16:float16 bfloat16:uint32 float32:float16 float32:bfloat16 float32:float64 float32:bool float32:int32
float32:uint64 float64:float16 float64:bfloat16 float64:float32 float64:int64 float64:uint16 complex64:complex128
complex128:float32 complex64:bool"""


@pytest.mark.parametrize("pair", CASTS.split())
def test_casts_equal_numpy_bit_for_bit(work, pair):
    source, target = map(np.dtype, pair.split(":"))
    values = awkward_values(source)
    if target.kind in "iu":
        values = values[:: 1 if len(values) < 70_000 else 5]
    assert_same(convert(work, values, target), numpy_cast(values, target), "cuda")


def test_only_cupys_types_convert():
    assert all(can_convert(name, ">f4") for name in NUMBER_TYPES)
    for other in ("U3", "M8[s]", "V4", [("a", "f4")], ml_dtypes.float8_e5m2, np.longdouble):
        assert not can_convert(other, "f4")
        assert not can_convert("f4", other)
