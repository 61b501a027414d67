"""`map_blocks` with a model: windows, batches, blending, smaller and several outputs, and sparse sources."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import zarr

import zarr_gpu
from tests.imaging.support import PLAIN, Interruption, count_writes, files, noise, smear, sparse, stop_at, stored, xp_of
from zarr_gpu import map_blocks
from zarr_gpu.hierarchy.building import Build
from zarr_gpu.imaging import running

VALUES = noise((29, 34))


def assert_holds(array, expected):
    np.testing.assert_array_equal(np.asarray(array), expected, strict=True)


class Counting:
    """A model that counts how often it sees each window."""

    def __init__(self, function):
        self.function, self.seen = function, Counter()

    def __call__(self, block, region):
        self.seen.update(map(str, region if isinstance(region, list) else [region]))
        return self.function(block)


def centred(block):
    """Each result depends on the whole window."""
    return block - block.max()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("layout", [{}, {"shards": "auto"}, {"chunks": 4, "shards": "auto"}])
def test_an_automatic_layout_lets_ranks_share_no_window(tmp_path, monkeypatch, zarr_format, layout):
    monkeypatch.setattr("zarr_gpu.hierarchy.new_layout.CHUNK_BYTES", 256)
    monkeypatch.setattr("zarr_gpu.hierarchy.new_layout.choose_grids.__defaults__", (2048,))
    model, values = Counting(smear), noise((61, 49))
    keywords = {"zarr_format": zarr_format, "memory_bytes": 1 << 14, **PLAIN} | (layout if zarr_format == 3 else {})
    for rank in range(2):
        result = map_blocks(
            model, values, tmp_path, 1, block_shape=8, pass_region=True, resume="a", rank=rank, world_size=2, **keywords
        )
    assert_holds(result, smear(values))
    assert list(model.seen.values()) == [1] * 80


@pytest.mark.parametrize("blend", [False, True])
def test_a_given_layout_recomputes_only_what_memory_cannot_hold(monkeypatch, blend):
    monkeypatch.setattr(zarr_gpu.tuning.tuning, "block_bytes", 1000)
    calls, results = [], []
    for memory_bytes in 1 << 20, 9000, 1:
        model = Counting(centred)
        keywords = {"chunks": 5, "blend": blend, "dtype": "float32", "memory_bytes": memory_bytes, **PLAIN}
        results.append(np.asarray(map_blocks(model, VALUES, None, 1, block_shape=9, pass_region=True, **keywords)))
        calls.append(model.seen.total())
        np.testing.assert_array_equal(results[-1], results[0])
    assert len(model.seen) == calls[0] <= calls[1] < calls[2]


def test_windows_come_in_batches(device):
    sizes, source = [], stored(None, np.stack([VALUES, -VALUES]), 8, device=device)

    def model(windows, masks, region):
        sizes.append(len(region))
        assert (windows.shape, masks.shape) == ((len(region), 2, 12, 12), (len(region), 12, 12))
        return xp_of(windows).stack([smear(window[0]) * mask for window, mask in zip(windows, masks, strict=True)])

    keywords = {"channel_axis": 0, "shape": VALUES.shape, "pass_region": True, **PLAIN}
    result = map_blocks(model, [source, VALUES > 50], None, 1, block_shape=12, batch_size=5, **keywords)
    assert_holds(result, smear(VALUES) * (VALUES > 50))
    assert sizes == [5, 5, 2]


def blended(function, values, length, halo, blend):
    """The weighted mean over all windows, computed on the whole array."""
    places = np.arange(length) + 0.5
    taper = {
        "linear": np.minimum(np.minimum(places, places[::-1]) / (2 * halo), 1),
        "gaussian": np.exp(-0.5 * ((places - length / 2) / (length / 8)) ** 2),
        "mean": np.ones(length),
    }[blend]
    weights = np.prod(np.meshgrid(*[taper] * values.ndim, indexing="ij"), axis=0)
    total, covered = np.zeros((2, *values.shape))
    starts = (
        {min(max(at - halo, 0), size - length) for at in range(0, size, length - 2 * halo)} for size in values.shape
    )
    for corner in itertools.product(*starts):
        window = tuple(slice(at, at + length) for at in corner)
        total[window] += weights * function(values[window])
        covered[window] += weights
    return total / covered


@pytest.mark.parametrize("seed", range(6))
def test_blending_is_a_weighted_mean_in_any_rank_and_layout(seed):
    rng, rank, blend = np.random.default_rng(seed), 1 + seed % 3, ["linear", "gaussian", "mean"][seed // 2]
    halo = int(rng.integers(1, 4))
    length = 2 * halo + int(rng.integers(1, 5)) + rank
    values = noise(rng.integers(length, length + 30 // rank, rank), "float32", seed)
    run = partial(map_blocks, centred, values, None, halo, block_shape=length, blend=blend, **PLAIN)
    whole = run()[...]
    np.testing.assert_allclose(whole, blended(centred, values, length, halo, blend), atol=1e-4)
    assert_holds(run(chunks=rng.integers(4, 9, rank), memory_bytes=1 << 14, threads=3), whole)


def test_blending_with_channels_and_a_reused_buffer(device):
    source = stored(None, VALUES, 16, device=device)
    buffer = source.xp.empty((3, 12, 12, 2), "int32")

    def model(windows):
        for window, out in zip(windows, buffer, strict=False):
            out[..., 0], out[..., 1] = window, centred(window)
        return buffer[: len(windows)]

    layout = {"shape": (*VALUES.shape, 2), "channel_axis": -1, "chunks": (16, 16, 1), "memory_bytes": 1 << 15, **PLAIN}
    result = np.asarray(map_blocks(model, source, None, 2, block_shape=12, batch_size=3, blend=True, **layout))
    np.testing.assert_array_equal(result[..., 0], VALUES)
    np.testing.assert_allclose(result[..., 1], blended(centred, VALUES, 12, 2, "linear"), atol=0.501)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"block_shape": 10},
        {"block_shape": 40},
        {"block_shape": 11, "batch_size": 1},
        {"block_shape": 12, "blend": True},
    ],
)
def test_a_result_may_leave_out_the_halo(device, keywords):
    def valid(block):
        result, block[...] = smear(block, (0,) * (block.ndim - 2) + (2, 1))[..., 2:-2, 1:-1], 0
        return result

    source = stored(None, VALUES, 16, device=device)
    result = map_blocks(valid, source, None, 2, pad="symmetric", chunks=16, memory_bytes=1 << 13, **PLAIN | keywords)
    assert_holds(result, smear(VALUES, (2, 1)))


@pytest.mark.parametrize("rounds_up", [False, True])
@pytest.mark.parametrize("keywords", [{}, {"block_shape": 16}, {"block_shape": 16, "blend": "mean"}, {"threads": 3}])
def test_a_result_may_have_a_lower_resolution(monkeypatch, rounds_up, keywords):
    def pooled(block):
        picked = (block if keywords.get("blend") else smear(block))[::2, ::4]
        return picked if rounds_up else picked[: len(block) // 2, : block.shape[1] // 4]

    monkeypatch.setattr("zarr_gpu.imaging.tiles._LEAST_ITEMS", 16)
    expected, writes = pooled(VALUES), count_writes(monkeypatch)
    layout = {"shape": expected.shape, "chunks": 7, "memory_bytes": 1 << 14, "pad": "symmetric", **PLAIN}
    assert_holds(map_blocks(pooled, VALUES, None, 4, **layout | keywords), expected)
    assert set(writes.values()) == {1}


def heads(block):
    return smear(block) > 1800, xp_of(block).stack([block, -block])[:, ::2, ::2]


HEADS = {"halo": 2, "block_shape": 12, "channel_axis": 0, "pad": "symmetric", "memory_bytes": 1, "chunks": 8, **PLAIN}
HEADS |= {"dtype": [bool, None], "shape": [None, (2, 15, 17)]}


def assert_heads(folder):
    for name, expected in zip("ab", heads(VALUES), strict=True):
        assert_holds(zarr.open_array(folder / name), expected)
        assert dict(zarr.open_array(folder / name).attrs) == {}


def test_several_outputs_from_one_call(device, tmp_path):
    model, source = Counting(heads), stored(None, VALUES, 16, device=device)
    keywords = HEADS | {"memory_bytes": 1 << 16}
    first, second = map_blocks(model, source, [tmp_path] * 2, path=["a", "b"], pass_region=True, **keywords)
    assert_heads(tmp_path)
    assert set(model.seen.values()) == {1}
    first[...] = second[...] = 0
    assert map_blocks(heads, source, [first, second], 2, channel_axis=0) == (first, second)
    assert_heads(tmp_path)


def test_a_failure_leaves_all_old_outputs(tmp_path):
    targets = [tmp_path / "a", tmp_path / "b"]
    stored(targets[1], VALUES)
    before = files(tmp_path)
    with pytest.raises(zarr_gpu.NodeExistsError):
        map_blocks(heads, VALUES, targets, **HEADS)
    with pytest.raises(Interruption):
        map_blocks(heads, VALUES, targets, overwrite=True, progress=stop_at(0.9), **HEADS)
    with pytest.raises(ValueError, match="are one"):
        map_blocks(heads, VALUES, targets[:1] * 2, **HEADS)
    assert files(tmp_path) == before


def fail_once(monkeypatch, owner, name, call):
    calls, original = itertools.count(), getattr(owner, name)

    def failing(*arguments):
        if next(calls) == call:
            raise Interruption
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


def test_a_new_output_beside_an_old_one_is_unfinished(tmp_path, monkeypatch):
    targets = [tmp_path / name for name in "ab"]
    for target in targets:
        stored(target, VALUES)
    fail_once(monkeypatch, Build, "publish", 1)
    with pytest.raises(Interruption):
        map_blocks(heads, VALUES, targets, overwrite=True, **HEADS)
    assert_holds(zarr_gpu.copy(targets[0], None), VALUES)
    with pytest.raises(zarr_gpu.UnfinishedError):
        zarr_gpu.copy(targets[1], None)
    map_blocks(heads, VALUES, targets, overwrite=True, **HEADS)
    assert_heads(tmp_path)


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize("resume", [False, True])
def test_a_retry_knows_an_output_that_it_has_finished(tmp_path, monkeypatch, resume, is_rewritten):
    run = partial(map_blocks, heads, VALUES, [tmp_path / "a", tmp_path / "b"], resume=resume, **HEADS)
    fail_once(monkeypatch, running, "remove_marks", 1)
    with pytest.raises(Interruption):
        run()
    if is_rewritten:
        stored(tmp_path / "b", VALUES, overwrite=True)
        with pytest.raises(zarr_gpu.NodeExistsError):
            run()
        assert_holds(zarr_gpu.copy(tmp_path / "b", None), VALUES)
    else:
        run()
        assert_heads(tmp_path)


def test_an_output_that_is_the_source_is_published_last(tmp_path, monkeypatch):
    source = stored(tmp_path / "a", VALUES)
    other = stored(tmp_path / "b", VALUES)
    run = partial(map_blocks, lambda block: (block + 1, block + 2), source, [other, source])
    fail_once(monkeypatch, Build, "publish", 0)
    with pytest.raises(Interruption):
        run()
    with pytest.raises(zarr_gpu.UnfinishedError):
        zarr_gpu.copy(other, None)
    for found, step in zip(run(), (1, 2), strict=True):
        assert_holds(zarr_gpu.copy(found, None), VALUES + step)


@pytest.mark.parametrize("days", [30, 32])
def test_an_axis_is_not_cut_by_a_factor_that_may_be_wrong(days):
    def monthly(block):
        return np.add.reduceat(block, np.arange(0, len(block), days))[: len(block) // days if days == 30 else None]

    values = noise((365, 4), "int64")
    assert_holds(map_blocks(monthly, values, None, shape=(12, 4), chunks=2, memory_bytes=1), monthly(values))


def test_several_outputs_resume_and_never_mix_jobs(tmp_path, monkeypatch):
    run = partial(map_blocks, source=VALUES, target=[tmp_path / "a", tmp_path / "b"], resume=True, **HEADS)
    with pytest.raises(Interruption):
        run(heads, progress=stop_at(0.5))
    for name in "ab":
        with pytest.raises(zarr_gpu.UnfinishedError):
            zarr_gpu.copy(tmp_path / name, None)
    with pytest.raises(zarr_gpu.NodeExistsError, match="other values"):
        run(lambda block: (heads(block)[0], heads(block)[1] + 1))
    writes = count_writes(monkeypatch)
    for rank in range(2):
        run(heads, rank=rank, world_size=2)
    assert_heads(tmp_path)
    assert writes["c/0/0"] == writes["c/0/0/0"] == 0


@pytest.mark.parametrize("shards", [None, 16])
@pytest.mark.parametrize("keywords", [{}, {"block_shape": 6}, {"block_shape": 6, "blend": True}])
def test_the_function_is_not_called_where_nothing_is_stored(device, shards, keywords):
    source, values = sparse(None, (30, 40), [np.s_[4:8, 4:8], np.s_[20:, 36:]], chunks=4, shards=shards, device=device)

    def model(block):
        assert block.any()
        return (block if keywords.get("blend") else smear(block)) + 1

    run = partial(map_blocks, model, source, halo=1, skip_empty=True, **keywords)
    result = np.asarray(run(None, fill_value=-1, chunks=8, memory_bytes=1 << 13, **PLAIN))
    assert (result[smear(values) > 0] > 0).all()
    np.testing.assert_array_equal(result[result > 0], model(values)[result > 0])
    assert (result[14:, :30] == -1).all()
    assert_holds(run(stored(None, noise(values.shape), 20, fill_value=-1)), result)


def test_a_huge_sparse_array_costs_only_what_is_stored():
    source = zarr_gpu.create_array(shape=(2, 10**9, 10**9), dtype="uint8", chunks=(1, 8, 8))
    source[1, 10**8 : 10**8 + 8, 16:24] = 5
    model = Counting(lambda block: block + 1)
    keywords = {"block_shape": 8, "chunks": 8, "memory_bytes": 1 << 16, "skip_empty": True, "pass_region": True}
    result = map_blocks(model, source.lazy[1, 8:], None, **keywords)
    assert (model.seen.total(), result[10**8 - 8, 15:17].tolist(), result.nchunks_initialized) == (1, [0, 6], 1)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"batch_size": 2}, ValueError, "give block_shape"),
        ({"blend": True}, ValueError, "give block_shape"),
        ({"batch_size": 0, "block_shape": 4}, ValueError, "batch_size must be"),
        ({"blend": "cosine", "block_shape": 4}, ValueError, "blend must be"),
        ({"blend": True, "block_shape": 4, "dtype": str}, TypeError, "only numbers"),
        ({"shape": (15, 17), "halo": 1}, ValueError, "halo and block_shape are multiples"),
        ({"shape": (15, 17)}, ValueError, "returned shape"),
        ({"target": [None, None]}, TypeError, "for each of 2 targets"),
        ({"target": [None, None], "dtype": ["int8"]}, ValueError, "dtype has 1 entries"),
        ({"function": lambda block: block[1:-1], "halo": 1, "pad": "wrap"}, ValueError, "cannot be padded"),
        ({"function": lambda block: block[2:-2], "halo": 1}, ValueError, "returned shape"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        map_blocks(**{"function": abs, "source": VALUES, "target": None} | keywords)


def test_a_job_with_windows_that_version_0_2_left_unfinished_keeps_its_layout_and_blocks(tmp_path):
    claim = "zarr_gpu_unfinished/5d0b1c9e4f6a7b8c2d3e1f00"
    marks = {claim: True, f"{claim}/0/1": 1}
    values, model = noise((300, 600)), Counting(smear)
    old = zarr_gpu.create_array(tmp_path, shape=values.shape, dtype="int32", attributes=marks)
    old.blocks[0, 0] = smear(values)[:256, :256]
    result = map_blocks(model, values, tmp_path, 1, block_shape=102, pass_region=True, resume=True, memory_bytes=1)
    assert result.chunks == old.chunks == (256, 256)
    assert_holds(result, smear(values))


def test_the_function_reads_none_of_its_open_targets():
    targets = [stored(None, VALUES), stored(None, VALUES)]
    for read in targets:
        with pytest.raises(ValueError, match="reads its own target"):
            map_blocks(lambda block, read=read: (block, block + read[0, 0]), VALUES, targets)


def test_what_is_skipped_stays_nan():
    source, values = sparse(None, (16,), [np.s_[:4]], "float32", chunks=4, fill_value=np.nan)
    run = partial(map_blocks, lambda block: 2 * block, source, None, skip_empty=True)
    assert_holds(run(), 2 * values)
    assert_holds(run(fill_value=0), np.nan_to_num(2 * values))
    assert_holds(run(dtype="int16"), np.nan_to_num(2 * values).astype("int16"))
