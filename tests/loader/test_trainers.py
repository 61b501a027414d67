"""What trainers rely on: ranks, the remainder, the epoch's number, seeds and saved states."""

import functools
import json
import pickle
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import zarr_gpu as zg
from tests.loader.support import as_lists, joined, numbered, stored
from tests.loader.test_order import random_patches, random_rows, random_windows


def rows(count):
    return zg.Rows({"x": stored(numbered(count), (4,))})


def first_items(batches):
    return [batch["x"].reshape(len(batch["x"]), -1)[:, 0].tolist() for batch in batches]


@pytest.mark.parametrize("seed", range(36))
def test_every_sample_is_served_once_beside_the_flagged_repeats_and_a_state_resumes_on_any_rank(seed):
    rng = np.random.default_rng(seed)
    sampler, names = [random_rows, random_rows, random_windows, random_patches][seed % 4](rng)
    remainder, shuffle = ["pad", "pad", "uneven"][seed % 3], [False, True, "exact"][seed // 3 % 3]
    world_size = int(rng.choice([2, 3, 5, len(names) + 1 if len(names) < 12 else 4]))
    make = partial(zg.Loader, sampler, rng.integers(1, 9), shuffle=shuffle, world_size=world_size, remainder=remainder)
    epochs = [list(make(rank=rank)) for rank in range(world_size)]
    assert [len(epoch) for epoch in epochs] == [len(make(rank=rank)) for rank in range(world_size)]
    batches = [batch for epoch in epochs for batch in epoch]
    seen = np.concatenate(first_items(batches))
    assert set(seen) == set(names)
    if remainder == "pad":
        assert len({tuple(map(len, first_items(epoch))) for epoch in epochs}) == 1
        assert len(seen) < len(names) + world_size
        seen = seen[~joined(batches)["repeated"]]
    assert sorted(seen) == sorted(names) if shuffle else seen.tolist() == names.tolist()

    taken, saving = rng.integers(len(epochs[0]) + 1), make(rank=0)
    list(islice(saving, taken))
    for rank, epoch in enumerate(epochs):
        resumed = make(rank=rank)
        resumed.load_state_dict(json.loads(json.dumps(saving.state_dict())))
        resumed.set_epoch(0)
        assert as_lists(resumed) == as_lists(epoch[taken:])


def test_only_an_unshuffled_pass_pads_by_default_and_only_then_has_the_flags(device):
    def batches(count, **options):
        sampler = zg.Rows({"x": stored(numbered(count), (4,), device)})
        return as_lists(zg.Loader(sampler, 2, rank=1, world_size=2, **{"shuffle": False} | options))

    assert batches(5) == [{"x": [3, 4], "repeated": [False, False]}, {"x": [4], "repeated": [True]}]
    assert batches(4) == batches(5, drop_last=True) == batches(5, remainder="drop") == [{"x": [2, 3]}]
    assert batches(4, remainder="pad") == [{"x": [2, 3], "repeated": [False, False]}]
    assert [list(batch) for batch in batches(5, shuffle=True)] == [["x"]]
    with pytest.raises(ValueError, match='takes the name "repeated"'):
        list(zg.Loader(zg.Rows({"repeated": [1, 2, 3]}), shuffle=False, rank=0, world_size=2))


def test_a_state_of_another_remainder_is_refused():
    make = partial(zg.Loader, rows(9), 2, rank=0, world_size=2)
    with pytest.raises(ValueError, match="the state has remainder='drop'"):
        make(remainder="pad").load_state_dict(make().state_dict())


def test_the_ranks_are_those_at_the_start_of_each_pass(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # with no RANK yet
    loader = pickle.loads(pickle.dumps(zg.Loader(rows(8), 2, shuffle=False)))
    monkeypatch.setenv("RANK", "1")
    batches = iter(loader)
    assert (loader.rank, loader.world_size, len(loader), len(loader.sampler)) == (1, 2, 2, 4)
    assert first_items([next(batches)]) == [[4, 5]]
    monkeypatch.setenv("WORLD_SIZE", "1")
    state = loader.state_dict()
    assert state["order"]["world_size"] == 2
    assert first_items(batches) == [[6, 7]]
    assert len(list(loader)) == 4

    monkeypatch.setenv("WORLD_SIZE", "2")
    loader.load_state_dict(state)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="world_size=2 and this loader now 4"):
        list(loader)


def test_a_script_that_lightning_has_started_again_agrees_with_the_first_until_the_ranks_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_fabric", sys)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert len(zg.Loader(rows(8), 2)) == 4


def test_the_epoch_may_be_set_through_the_sampler_even_after_iter():
    plain, trained = zg.Loader(rows(20), 5), zg.Loader(rows(20), 5)
    plain.set_epoch(3)
    iter(trained)  # as a check that it is iterable
    batches = iter(trained)
    trained.sampler.set_epoch(3)
    assert as_lists(batches) == as_lists(plain)


def seed_of(batch, seed):
    return seed


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_transforms_seeds_differ_between_batches_ranks_epochs_and_loaders_and_resume(shuffle):
    make = partial(zg.Loader, rows(24), 3, shuffle=shuffle, transform=seed_of, world_size=2)
    loaders = [make(rank=rank, seed=seed) for rank in range(2) for seed in range(2)]
    seeds = [[*loader, *loader] for loader in loaders]
    assert len(np.unique(seeds)) == 32
    assert all(type(seed) is int and 0 <= seed < 2**31 for own in seeds for seed in own)
    first, resumed = make(rank=0), make(rank=0, prefetch=0)
    list(islice(first, 3))
    resumed.load_state_dict(first.state_dict())
    assert [*resumed, *resumed] == seeds[0][3:]


class Augmenter:
    def __call__(self, batch, *, seed):
        return seed


@pytest.mark.parametrize(
    ("transform", "gets_seed"),
    [
        (Augmenter(), True),
        (lambda batch, key: key, True),
        (lambda batch, key, /: key, True),
        (lambda batch, share=0.5, seed=None: seed, True),
        (partial(lambda share, batch, seed: seed, 0.5), True),
        (lambda batch, share=1: share, False),
        (lambda *arguments, **options: len(arguments) + len(options), False),
        (partial(seed_of, seed=1), False),
        (len, False),
    ],
)
def test_a_transform_gets_a_seed_only_if_it_asks_for_one(transform, gets_seed):
    expected = list(zg.Loader(rows(4), 4, transform=seed_of)) if gets_seed else [1]
    assert list(zg.Loader(rows(4), 4, transform=transform)) == expected


@pytest.mark.parametrize("transform", [lambda: 0, lambda batch, first, second: 0, lambda batch, *, share: 0, "flip"])
def test_a_transform_that_cannot_be_called_is_refused_at_once(transform):
    with pytest.raises(TypeError, match="transform must"):
        zg.Loader(rows(4), transform=transform)


def earlier_loaders():
    """`earlier_states.json` has each one's state after two batches of epoch 1 at commit b77efbe, and its later ones."""
    line, volumes = (
        stored(numbered(47), (4,)),
        [stored(numbered(8, 6 + 2 * n, first=100 * n), (3, 5)) for n in range(3)],
    )
    samplers = {
        "rows": zg.Rows({"x": line}, buffer_bytes=256 * 16),
        "chosen rows": zg.Rows({"x": [line, line.lazy[5:]]}, indices=np.arange(88, 0, -3), buffer_bytes=256 * 16),
        "windows": zg.Windows({"x": line}, [0, 2], boundaries=[20]),
        "random": zg.Patches({"x": volumes}, (2, 2), count=31, weights=[1, 0, 3]),
        "grid": zg.Patches({"x": volumes}, (2, 2), stride=(2, 4), indices=slice(1, None)),
        "origins": zg.Patches({"x": line}, (3,), origins=[[1], [9], [20]], weights=[1, 2, 3], count=29),
    }
    ways = {"shuffled": {}, "exact": {"shuffle": "exact", "drop_last": True}, "in order": {"shuffle": False}}
    return {
        f"{name}, {way}": partial(zg.Loader, sampler, 3, rank=1, world_size=3, **options)
        for name, sampler in samplers.items()
        for way, options in ways.items()
    }


def test_states_of_the_first_release_resume_with_the_same_batches():
    saved = json.loads(Path(__file__).with_name("earlier_states.json").read_text())
    for name, make in earlier_loaders().items():
        (state, rest, next_epoch), loader, again = saved[name], make(), make()
        loader.load_state_dict(state)
        again.load_state_dict(loader.state_dict())
        assert first_items(loader) == first_items(again) == rest, name
        if not name.endswith("in order"):  # that now serves the remainder too
            assert first_items(loader) == next_epoch, name


def test_a_decorated_transform_gets_a_seed_only_if_its_wrapper_takes_one():
    def augment(batch, seed):
        return seed

    def results(transform):
        return list(zg.Loader(zg.Rows({"x": np.arange(4)}), 2, transform=transform))

    assert results(functools.wraps(augment)(lambda batch: augment(batch, 7))) == [7, 7]
    assert results(functools.wraps(augment)(lambda *arguments: augment(*arguments))) == results(augment)
    assert results(lambda batch, scale=1, seed=None: seed) == results(augment)
