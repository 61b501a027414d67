import json
import tracemalloc
from itertools import islice, pairwise

import numpy as np
import pytest

import zarr_gpu as zg
from benchmarks import shuffles
from tests.loader.support import as_lists, joined, numbered, stored
from zarr_gpu.loader.order import Blocks, Permutation, ShuffledBlocks, stable_order

ROW_BYTES = 256  # what a small row counts for in a buffer


def random_rows(rng):
    """A sampler whose values name its samples, and those names."""
    parts, names = [], []
    for source in range(rng.integers(1, 4)):
        values = numbered(rng.integers(1, 70), first=1000 * source)
        if rng.random() < 0.3:
            edges = np.unique([0, *rng.integers(0, len(values), 5), len(values)])
            chunks = [np.diff(edges).tolist()]
        else:
            chunks = (int(rng.integers(1, 20)),)
        keys = [..., ..., slice(len(values) // 3, None), slice(None, None, -2), rng.permutation(len(values))]
        key = keys[rng.integers(len(keys))]
        parts.append({"x": stored(values, chunks, compressors=None).lazy[key]})
        names.append(values[key])
    names = np.concatenate(names)
    some = rng.permutation(len(names))[: len(names) // 2 + 1]
    indices = [None, None, some, slice(len(names) // 4, None), np.isin(np.arange(len(names)), some)][rng.integers(5)]
    sampler = zg.Rows(parts, indices=indices, buffer_bytes=ROW_BYTES * rng.integers(8, 90))
    return sampler, names if indices is None else names[indices]


def random_windows(rng):
    cut, values = rng.integers(5, 30), numbered(50)
    sampler = zg.Windows({"x": stored(values, (int(rng.integers(1, 20)),))}, [0, 2], boundaries=[cut])
    return sampler, np.r_[: cut - 2, cut:48]


def random_patches(rng):
    volumes = [numbered(*2 * rng.integers(1, 6, 2), first=1000 * number) for number in range(2)]
    sampler = zg.Patches([{"x": stored(values, (3, 5))} for values in volumes], (2, 2), stride=2)
    return sampler, np.concatenate([values[::2, ::2].ravel() for values in volumes])


def names_in(loader):
    return [batch["x"].reshape(len(batch["x"]), -1)[:, 0].tolist() for batch in loader]


@pytest.mark.parametrize("seed", range(60))
def test_ranks_share_each_sample_once_and_resume_exactly(seed):
    rng = np.random.default_rng(seed)
    sampler, names = [random_rows, random_rows, random_rows, random_windows, random_patches][seed % 5](rng)
    world_size, shuffle = min(rng.integers(1, 5), len(names)), [True, True, False, "exact"][seed % 4]
    options = {"batch_size": rng.integers(1, 14), "shuffle": shuffle, "seed": seed, "world_size": world_size}
    options["remainder"] = "drop"
    loaders = [zg.Loader(sampler, rank=rank, **options) for rank in range(world_size)]
    epochs = [names_in(loader) for loader in loaders]
    assert {tuple(map(len, epoch)) for epoch in epochs} == {tuple(map(len, epochs[0]))}
    assert len(epochs[0]) == len(loaders[0])
    seen = [name for epoch in epochs for batch in epoch for name in batch]
    assert len(set(seen)) == len(seen) == len(names) - len(names) % world_size
    assert set(seen) <= set(names.tolist())
    if not shuffle:
        assert seen == names[: len(seen)].tolist()

    taken, rank = rng.integers(1, len(loaders[0]) + 1), rng.integers(world_size)
    whole = names_in(loaders[rank]) + names_in(loaders[rank])
    loaders[0].set_epoch(1)
    names_in(islice(loaders[0], taken))
    resumed = zg.Loader(sampler, rank=rank, prefetch=rng.integers(5), **options | {"seed": 999})
    resumed.load_state_dict(json.loads(json.dumps(loaders[0].state_dict())))
    rest = names_in(resumed)
    assert rest == whole[taken : taken + len(rest)]
    assert len(rest) == (len(resumed) - taken or len(resumed))


@pytest.mark.parametrize("count", [1, 2, 4096, 4097, 10_007, 160_000])
def test_a_permutation_has_each_number_once_and_an_inverse(count):
    permutation, places = Permutation(5, count), np.arange(count)
    assert np.array_equal(np.sort(permutation.at(places)), places)
    assert np.array_equal(permutation.places_of(permutation.at(places)), places)


@pytest.mark.parametrize("count", [0, 1, 2, 1024, 5000])
@pytest.mark.parametrize("bits", [3, 18, 63])
def test_the_quick_sort_is_numpys_stable_one_also_where_numbers_are_close(count, bits):
    numbers = np.random.default_rng(count).integers(0, 1 << bits, count)
    np.testing.assert_array_equal(stable_order(numbers), numbers.argsort(kind="stable"))


def test_an_exact_shuffle_is_as_even_as_chance():
    count, bins = 100_000, 20
    order = Permutation(1, count).at(np.arange(count))
    for first, second in ((np.arange(count), order), (order[:-1], order[1:])):
        cells = np.histogram2d(first, second, bins)[0]
        chi_squared = ((cells - cells.mean()) ** 2 / cells.mean()).sum()
        assert abs(chi_squared - (bins - 1) ** 2) < 5 * np.sqrt(2) * (bins - 1)


def test_many_blocks_of_several_lengths_are_each_dealt_whole():
    blocks = Blocks([(3, 5000), (1, 1), (7, 40), (3, 200), (2, 1)])
    stream, size = ShuffledBlocks(blocks, 9), 15_883
    cuts = sorted({stream.block_start(position) for position in range(0, size, 500)} | {size})
    parts = [stream.samples(begin, end) for begin, end in pairwise(cuts)]
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(size))
    assert sum(len(np.unique(blocks.axis.chunk_at(part))) for part in parts) == blocks.count


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_the_order_depends_on_seed_and_epoch_but_not_on_device_or_prefetch(device, shuffle):
    array = stored(numbered(90), (4,))

    def loader(array, **options):
        return zg.Loader(zg.Rows({"x": array}, buffer_bytes=40 * ROW_BYTES), 32, shuffle=shuffle, **options)

    first = loader(array)
    epochs = [as_lists(first), as_lists(first)]
    assert epochs[0] != epochs[1] != as_lists(loader(array, seed=1))
    rebuilt = loader(array.with_device(device), prefetch=0)
    rebuilt.set_epoch(1)
    assert as_lists(rebuilt) == epochs[1]


def test_no_sample_is_always_the_one_left_over():
    loader = zg.Loader(zg.Rows({"x": stored(numbered(7), (100,))}), 4, rank=0, world_size=2)
    assert {name for _ in range(12) for name in joined(loader)["x"].tolist()} == set(range(7))


def test_drop_last_leaves_only_full_batches():
    loader = zg.Loader(zg.Rows({"x": stored(numbered(23), (4,))}), 5, drop_last=True, rank=1, world_size=2)
    assert [len(batch["x"]) for batch in loader] == [5] * len(loader) == [5, 5]


def test_a_restored_place_survives_set_epoch_of_the_same_epoch_only():
    sampler = zg.Patches({"x": stored(numbered(40), (8,))}, (2,), count=12)
    loader, other = zg.Loader(sampler, 3), zg.Loader(sampler, 3)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), as_lists(batches)
    for saved, epoch, expected in ((state, 0, rest), (loader.state_dict(), 0, []), (state, 1, as_lists(loader))):
        other.load_state_dict(saved)
        other.set_epoch(epoch)
        assert as_lists(other) == expected


def test_a_break_is_followed_by_a_whole_new_epoch():
    loader = zg.Loader(zg.Rows({"x": numbered(20)}), 4)
    next(iter(loader))
    assert (len(list(loader)), loader.epoch) == (5, 1)


@pytest.mark.parametrize(
    ("rows", "options", "name"),
    [
        ({}, {"batch_size": 5}, "batch_size"),
        ({}, {"shuffle": "exact"}, "shuffle"),
        ({}, {"rank": 0, "world_size": 2}, "world_size"),
        ({"indices": range(30)}, {}, "samples"),
        ({"buffer_bytes": 1}, {}, "buffer_rows"),
        ({"arrays": {"x": stored(numbered(40), (5,))}}, {}, "chunks"),
    ],
)
def test_a_state_of_another_order_is_refused(rows, options, name):
    arrays = {"arrays": {"x": stored(numbered(40), (4,))}}
    state = zg.Loader(zg.Rows(**arrays), 4).state_dict()
    with pytest.raises(ValueError, match=f"the state has {name}="):
        zg.Loader(zg.Rows(**arrays | rows), **{"batch_size": 4} | options).load_state_dict(state)


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (zg.Rows, {"indices": range(20)}, {"indices": range(20, 40)}),
        (zg.Rows, {"indices": [1, 2, 3]}, {"indices": [3, 2, 1]}),
        (zg.Rows, {"arrays": {"x": [numbered(10), numbered(30)]}}, {"arrays": {"x": [numbered(30), numbered(10)]}}),
        (zg.Windows, {"offsets": [0, 1], "boundaries": [5]}, {"offsets": [0, 1], "boundaries": [6]}),
        (zg.Windows, {"offsets": 0, "indices": [5, 6]}, {"offsets": 0, "indices": [5, 7]}),
        (zg.Patches, {"shape": (4,), "count": 9}, {"shape": (5,), "count": 9}),
        (
            zg.Patches,
            {"shape": (4,), "stride": 2, "indices": range(9)},
            {"shape": (4,), "stride": 3, "indices": range(9)},
        ),
        (zg.Patches, {"shape": (4,), "origins": [[1], [2]]}, {"shape": (4,), "origins": [[1], [3]]}),
    ],
)
def test_a_state_of_as_many_other_samples_is_refused(kind, one, other):
    def loader(options):
        options = dict(options)
        return zg.Loader(kind(options.pop("arrays", {"x": numbered(40)}), **options), 2)

    state = json.loads(json.dumps(loader(one).state_dict()))
    loader(one).load_state_dict(state)
    with pytest.raises(ValueError, match="the state has fingerprint="):
        loader(other).load_state_dict(state)


@pytest.mark.parametrize("change", [{"batches": 11}, {"batches": -1}, {"epoch": "1"}, {"order": None}, {"seed": None}])
def test_a_damaged_state_is_refused_and_changes_nothing(change):
    loader = zg.Loader(zg.Rows({"x": numbered(40)}), 4)
    state = loader.state_dict()
    with pytest.raises((ValueError, TypeError)):
        loader.load_state_dict(state | {"epoch": 3} | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("shuffle", [True, False, "exact"])
def test_a_trillion_samples_take_little_memory_even_to_resume(shuffle):
    array = zg.create_array(shape=(10**12 + 3,), chunks=(16,), shards=None, dtype="uint8")
    tracemalloc.start()
    try:
        for sampler in (
            zg.Rows([{"x": array}, {"x": array.lazy[5:]}], indices=slice(7, None), buffer_bytes=1 << 17),
            zg.Windows({"x": array}, [0, 1], boundaries=[10**9], indices=range(3, 10**12)),
            zg.Patches({"x": array}, (4,), stride=1),
            zg.Patches({"x": array}, (4,)),
        ):
            loader = zg.Loader(sampler, 8, shuffle=shuffle, rank=2, world_size=3)
            loader.load_state_dict(loader.state_dict() | {"batches": len(loader) - 2})
            assert sum(1 for _ in loader) == 2
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


def test_the_rank_comes_from_the_environment(monkeypatch):
    sampler = zg.Rows({"x": numbered(6)})
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert as_lists(zg.Loader(sampler, 2, shuffle=False)) == [{"x": [4, 5]}]
    assert len(zg.Loader(sampler, 2, world_size=1)) == 3
    monkeypatch.delenv("RANK")
    with pytest.raises(ValueError, match="RANK=None"):
        list(zg.Loader(sampler))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"remainder": "wrap"}, "remainder must be"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"rank": 0, "world_size": 7}, "make no batch"),
        ({"batch_size": 7, "drop_last": True}, "make no batch"),
        ({"framework": "tensorflow"}, "framework must be"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        zg.Loader(zg.Rows({"x": numbered(6)}), **options)


def test_a_buffer_mixes_many_chunks_and_decodes_each_once():
    lines = list(shuffles.table(chunks=128, chunk_rows=16, batch_size=16))[2:]
    cost, chunks = zip(*(map(float, line.split("|")[2:4]) for line in lines), strict=True)
    assert cost[0] == cost[2] == cost[3] == 1 / 16
    assert cost[4] == pytest.approx(chunks[4] / 16, rel=0.01)
    assert 1 == chunks[0] < chunks[2] < 8 < chunks[3] < chunks[4]


def test_the_order_is_the_same_everywhere_and_in_every_release():
    """A change here needs a new version in the loader's state."""
    array = stored(numbered(10_000), (100,))
    samplers = zg.Rows({"x": array}, buffer_bytes=1000 * ROW_BYTES), zg.Patches({"x": array}, (1,))
    firsts = [names_in(islice(zg.Loader(sampler, 3), 1))[0] for sampler in samplers]
    assert firsts == [[2143, 2853, 2121], [3598, 4764, 8019]]
