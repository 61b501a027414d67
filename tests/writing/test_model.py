"""Random histories of an array, beside a NumPy array that is treated alike."""

import os

import numpy as np
import pytest

import zarr_gpu as zg
from tests.keys import basic_key, numpy_key, outer_key, outer_oracle
from tests.layouts import codec, random_layout, random_values
from tests.values import assert_same
from tests.writing.support import (
    BYTES,
    ZSTD,
    assert_others_read,
    blosc,
    declare,
    open_with_tensorstore,
    put_on,
    regular,
    sharding,
)


def nested_layout(rng):
    """The shape, grid and codecs of shards within shards, with transposes between them."""
    rank = int(rng.integers(1, 4))
    lengths, codecs = rng.integers(1, 4, rank), [[BYTES], [BYTES, ZSTD], [BYTES, blosc()]][rng.integers(3)]
    for _ in range(2):
        order = rng.permutation(rank)
        shards = sharding(lengths.tolist(), codecs, str(rng.choice(["start", "end"])))
        codecs = [codec("transpose", order=order.tolist()), shards]
        lengths = (lengths * rng.integers(1, 3, rank))[order.argsort()]
    return rng.integers(1, 2 * lengths + 2).tolist(), regular(*lengths.tolist()), codecs


class History:
    def __init__(self, seed, path, device):
        self.rng, self.path, self.device = np.random.default_rng(seed), path, device
        self.is_nested = seed % 5 == 0
        if not self.is_nested:
            self.array = zg.create_array(path, device=device, durable=False, **random_layout(self.rng))
        else:
            self.array = declare(path, *nested_layout(self.rng), device, fill_value=3)
        self.fill = self.array.fill_value
        self.model = np.full(self.array.shape, self.fill, self.array.dtype)

    def values(self, shape):
        """Of a shape that broadcasts to `shape`; often fill, so that chunks come and go."""
        if self.rng.random() < 0.3:
            shape = [length if self.rng.random() < 0.6 else 1 for length in shape[self.rng.integers(len(shape) + 1) :]]
        if self.rng.random() < 0.15:
            return np.full(shape, self.fill, self.model.dtype)
        return random_values(self.rng, shape, self.model.dtype)

    def anywhere(self, values):
        return put_on(self.device, values) if self.rng.random() < 0.7 else values

    def assign(self, key):
        values = self.values(np.shape(self.model[key]))
        self.array[key] = self.anywhere(values)
        self.model[key] = np.broadcast_to(values, np.shape(self.model[key])).copy()

    def write_basic(self):
        self.assign(basic_key(self.rng, self.model.shape))

    def write_fancy(self):
        self.assign(numpy_key(self.rng, self.model.shape))

    def write_most(self):
        self.assign(tuple(slice(int(self.rng.random() < 0.3), None) for _ in self.model.shape))

    def write_outer(self):
        key = outer_key(self.rng, self.model.shape)
        places = outer_oracle(np.arange(self.model.size).reshape(self.model.shape), key)
        values = self.values(np.shape(places))
        self.array.oindex[key] = self.anywhere(values)
        self.model.put(places, np.broadcast_to(values, np.shape(places)))

    def resize(self):
        shape = tuple(max(0, length + int(self.rng.integers(-3, 4))) for length in self.model.shape)
        kept, old = tuple(map(slice, np.minimum(shape, self.model.shape))), self.model
        self.array.resize(shape)
        self.model = np.full(shape, self.fill, old.dtype)
        self.model[kept] = old[kept]

    def append(self):
        axis, shape = int(self.rng.integers(self.model.ndim)), list(self.model.shape)
        shape[axis] = int(self.rng.integers(1, 4))
        values = random_values(self.rng, shape, self.model.dtype)
        self.array.append(self.anywhere(values), axis)
        self.model = np.concatenate([self.model, values], axis)

    def reopen(self):
        self.array = zg.open_array(self.path, mode="r+", device=self.device, durable=False)


# A history costs as much as some twenty cases of the other fuzzers.
HISTORIES = int(os.environ.get("ZARR_GPU_FUZZ_CASES", 800)) // 20
STEPS = ("write_basic", "write_fancy", "write_most", "write_most", "write_outer", "resize", "append", "reopen")


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_fuzzed_writes_resizes_and_appends_follow_numpy(device, tmp_path, seed):
    history = History(seed, tmp_path, device)
    for step in history.rng.choice(STEPS, 10):
        getattr(history, step)()
        assert_same(np.asarray(history.array), history.model, "cpu")
    if history.is_nested:  # zarr-python checks inner chunks against the shard before its transpose
        np.testing.assert_array_equal(open_with_tensorstore(tmp_path).read().result(), history.model)
    else:
        assert_others_read(tmp_path, history.model)
