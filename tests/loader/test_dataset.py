import copy
import pickle
import random

import numpy as np
import pytest

import zarr_gpu as zg
from benchmarks.shuffles import CountingObjects
from tests.loader.support import as_lists, numbered, stored
from tests.values import assert_same

VALUES = numbered(10, 2)


def test_a_dataset_reads_a_batch_at_once_in_the_order_asked(device):
    values = numbered(10, 2)
    sampler = zg.Rows({"x": [stored(values[:4], (3, 2), device), stored(values[4:], (3, 2), device)]})
    dataset = zg.Dataset(sampler, framework=None)
    samples = dataset.__getitems__([9, 0, 5, 0])
    assert_same(zg.Dataset.collate(samples)["x"], values[[9, 0, 5, 0]], device)
    assert_same(samples[2]["x"], values[5], device)
    assert_same(zg.Dataset(sampler)[-1]["x"], values[-1], "cpu")
    with pytest.raises(IndexError):
        dataset[10]


def test_a_datasets_random_samples_change_unless_it_has_a_seed(tmp_path):
    sampler = zg.Patches({"x": stored(numbered(9999), (9999,), path=tmp_path)}, (1,), count=6)
    fixed, fresh = zg.Dataset(sampler, seed=1), zg.Dataset(sampler)
    assert as_lists(fixed) == as_lists(pickle.loads(pickle.dumps(fixed)))
    assert as_lists(fresh) != as_lists(fresh)


def batch_of(dataset, samples):
    """As a DataLoader with `collate_fn=dataset.collate` makes it."""
    return dataset.collate(dataset.__getitems__(samples))


def replace_one(samples):
    samples[1]["x"] = samples[1]["x"] * 0


def add_a_name(samples):
    for sample in samples:
        sample["y"] = 7


@pytest.mark.parametrize(
    "change",
    [
        replace_one,
        add_a_name,
        list.reverse,
        list.pop,
        lambda samples: samples[0]["x"].fill(-1),
        lambda samples: samples.__setitem__(0, samples[2]),
        lambda samples: [sample.pop("row") for sample in samples],
    ],
)
def test_collate_keeps_whatever_was_changed(device, change):
    rows = zg.Rows({"x": stored(VALUES, (3, 2), device), "row": np.arange(10)})
    samples = zg.Dataset(rows, framework=None).__getitems__([4, 1, 8])
    change(samples)
    expected = {
        name: [np.array(sample[name]).tolist() if name == "y" else sample[name].tolist() for sample in samples]
        for name in samples[0]
    }
    assert as_lists([zg.Dataset.collate(samples)]) == [expected]


def test_collate_copies_nothing_that_is_unchanged_and_stacks_any_other_list():
    dataset = zg.Dataset(zg.Rows({"x": stored(VALUES, (3, 2))}))
    samples = dataset.__getitems__([4, 1])
    assert np.shares_memory(dataset.collate(samples)["x"], samples[0]["x"])
    x, label = dataset.collate([(dataset[number]["x"], number) for number in (4, 1)])
    assert (x.tolist(), label.tolist()) == (VALUES[[4, 1]].tolist(), [4, 1])


def test_collate_keeps_a_change_to_a_deep_copy():
    samples = copy.deepcopy(zg.Dataset(zg.Rows({"x": stored(VALUES, (3, 2))})).__getitems__([4, 1]))
    samples[0]["x"][:] = 0
    assert zg.Dataset.collate(samples)["x"].tolist() == [[0, 0], VALUES[1].tolist()]


class Negated(zg.Dataset):
    def __getitem__(self, number):
        return {"x": -super().__getitem__(number)["x"]}


class Backwards(zg.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, number):
        return super().__getitem__(9 - number % 10)


class NegatedInBatches(zg.Dataset):
    def __getitems__(self, numbers):
        return [{"x": -sample["x"]} for sample in super().__getitems__(numbers)]


class NegatedBothWays(Negated, NegatedInBatches):
    def __getitems__(self, numbers):
        return super().__getitems__(numbers)


@pytest.mark.parametrize("kind", [Negated, NegatedInBatches, NegatedBothWays])
def test_a_subclass_changes_each_sample_once_and_still_shares_one_read(kind):
    objects = CountingObjects()
    dataset = kind(zg.Rows({"x": zg.create_array(zg.MemoryStore(objects), data=VALUES, chunks=(10, 2), shards=None)}))
    objects.fetched.clear()
    assert batch_of(dataset, [4, 1, 4])["x"].tolist() == (-VALUES[[4, 1, 4]]).tolist()
    assert len(objects.fetched) == 1
    assert dataset[3]["x"].tolist() == (-VALUES[3]).tolist()


def test_a_subclass_may_number_the_samples_in_its_own_way():
    dataset = Backwards(zg.Rows({"x": stored(VALUES, (3, 2))}))
    assert batch_of(dataset, [17, 0, 9])["x"].tolist() == VALUES[[2, 9, 0]].tolist()


def test_a_transform_gets_each_sample_with_a_seed_of_its_own():
    def make(**options):
        rows = zg.Rows({"x": stored(VALUES, (3, 2))})
        return zg.Dataset(rows, transform=lambda sample, seed: (sample["x"][::-1], seed), **options)

    x, seeds = batch_of(make(seed=1), [4, 1])
    assert x.tolist() == VALUES[[4, 1], ::-1].tolist()
    assert seeds[0] != seeds[1] == make(seed=1)[1][1] != make(seed=2)[1][1]
    draws = []
    for _ in range(2):
        random.seed(0)
        draws.append([batch_of(make(), [4, 4])[1].tolist() for _ in range(2)])
    assert draws[0] == draws[1]
    assert len(np.unique(draws)) == 4
