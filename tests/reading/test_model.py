"""Long-lived handles of every kind read an array while it changes, beside a NumPy array that is treated alike."""

import json
import os
from contextlib import suppress

import numpy as np
import pytest
import tensorstore
import zarr

import zarr_gpu as zg
from tests.keys import basic_key, numpy_key, outer_key, outer_oracle
from tests.layouts import random_values
from tests.reading.random_arrays import SlowStore, pick, random_document
from tests.values import assert_same, to_host
from zarr_gpu.stores.local import files
from zarr_gpu.tuning import tuning

# Sizes at which arrays of a few KiB take the paths of large ones.
SIZES = {
    "host_batch_bytes": [1, 300, 3000, 1 << 24],
    "thread_bytes": [1, 1 << 17],
    "least_group_chunks": [2, 8],
    "unasked_bytes": [0, 1 << 26, 1 << 26],
    "least_alike_projections": [1, 2, 8],
    "most_listed_points": [2, 256],
    "most_copied_items": [500, 1 << 22],
    "few_items": [2, 8192],
    "index_batch_bytes": [1, 1 << 25],
    "cache_load_bytes": [1000, 1 << 26],
    "least_slab_bytes": [1, 1 << 20],
    "small_chunk_bytes": [0, 1 << 17],
    "span_step_bytes": [1, 16, 1 << 16],
    "span_gap_bytes": [0, 8],
    "codec_block_bytes": [1, 1 << 17],
    "wave_bytes": [2000, 1 << 16],
}


@pytest.fixture(autouse=True)
def _files_settle_at_once(monkeypatch):
    """The index of a new file is not kept, since the next could have the same times. Here content tells them apart."""
    facts_of = files.facts_of

    def settled_facts(descriptor):
        size, modified, version, _ = facts_of(descriptor)
        return size, modified, hash((version, os.pread(descriptor, size, 0))), 0

    monkeypatch.setattr(files, "facts_of", settled_facts)


class History:
    def __init__(self, rng, path, device):
        self.rng, self.path, self.device = rng, path, device
        self.name, text = random_document(rng)
        self.is_rectilinear = "rectilinear" in text
        (path / self.name).write_text(text)
        self.store = pick(rng, [zg.LocalStore(path), SlowStore(path), zg.MemoryStore({self.name: text.encode()})])
        first = self.open()
        self.fill = first.fill_value
        self.model = np.full(first.shape, self.fill, first.dtype.newbyteorder("="))
        self.reopen_all()
        self.assign(..., self.values(self.model.shape))

    def open(self, **options):
        return zg.open_array(self.store, mode="r+", **{"device": "cpu", "durable": False, **options})

    def new_handle(self):
        array = self.open(device=self.device, decode=pick(self.rng, ["device", "device", "host"]))
        if self.rng.random() < 0.5:
            array = array.cached(pick(self.rng, [2000, 10**6, 10**6]), on=pick(self.rng, ["device", "host"]))
        return array, array.with_config({"missing": "raise"})

    def reopen_all(self):
        self.handles = [self.new_handle() for _ in range(3)]

    def reopen(self):
        self.handles[self.rng.integers(3)] = self.new_handle()

    def writer(self):
        array = pick(self.rng, self.handles)[0]
        return array if array.shape == self.model.shape and self.rng.random() < 0.4 else self.open()

    def model_of(self, shape):
        """What a handle from before a resize sees."""
        model, kept = (
            np.full(shape, self.fill, self.model.dtype),
            tuple(map(slice, np.minimum(shape, self.model.shape))),
        )
        model[kept] = self.model[kept]
        return model

    def region(self, shape):
        bounds = (np.sort(self.rng.integers(0, max(size, 1), 2)).tolist() for size in shape)
        return tuple(slice(low, high + 1) if self.rng.random() < 0.7 else slice(None) for low, high in bounds)

    def values(self, shape):
        """Often fill, so that chunks and shards come and go."""
        values = random_values(self.rng, shape, self.model.dtype)
        if self.rng.random() < 0.5:
            values[self.region(shape) if self.rng.random() < 0.5 else ...] = self.fill
        return values

    def assign(self, key, values):
        self.writer()[key] = self.model[key] = values

    def write(self):
        key = self.region(self.model.shape)
        self.assign(key, self.values(self.model[key].shape))

    def nearby_shape(self):
        return tuple(max(1, size + int(self.rng.integers(-size // 3 - 1, size // 3 + 2))) for size in self.model.shape)

    def resize(self):
        self.writer().resize(shape := self.nearby_shape())
        self.model = self.model_of(shape)

    def append(self):
        axis, shape = int(self.rng.integers(self.model.ndim)), list(self.model.shape)
        shape[axis] = int(self.rng.integers(1, 5))
        self.writer().append(values := self.values(shape), axis)
        self.model = np.concatenate([self.model, values], axis)

    def change_document(self, text, **changes):
        with self.store.writing(durable=False) as writer:
            writer.replace(self.name, [json.dumps(json.loads(text) | changes).encode()])

    def overwrite(self):
        """In the end by an array that is stored in the same way, so the handles go on."""
        (text,), zarr_format = self.store.read([self.name], 1 << 20), 3 if self.name == "zarr.json" else 2
        zg.create_array(self.store, shape=(1,), dtype="uint8", overwrite=True, durable=False, zarr_format=zarr_format)
        self.change_document(text)
        self.model[...] = self.fill
        self.write()

    def other_library(self):
        """None where none can write the array."""
        if isinstance(self.store, zg.MemoryStore):
            return None
        if not self.is_rectilinear:
            spec = {"driver": "zarr3" if self.name == "zarr.json" else "zarr", "kvstore": self.path.as_uri()}
            return tensorstore.open(spec | {"context": {"file_io_sync": False}}).result()
        if hasattr(zarr.Array, "read_chunk_sizes"):
            with zarr.config.set({"array.rectilinear_chunks": True}):
                return zarr.open_array(self.path, mode="r+")
        return None

    def write_elsewhere(self):
        """Only kept chunks may hide it."""
        if (other := self.other_library()) is not None:
            key = self.region(self.model.shape)
            other[key] = self.model[key] = self.values(self.model[key].shape)
            self.handles = [pair if pair[0]._context.cache is None else self.new_handle() for pair in self.handles]

    def shrink_the_document(self):
        """Edge shards keep their chunks beyond the shape, as after a shrink by zarr-python."""
        shape = np.minimum(self.nearby_shape(), self.model.shape).tolist()
        self.change_document(*self.store.read([self.name], 1 << 20), shape=shape)
        self.model = self.model_of(shape)
        self.reopen_all()

    def source(self):
        """A handle or a view of one, and what it holds."""
        if any(np.greater(pair[0].shape, self.model.shape).any() for pair in self.handles):
            self.reopen_all()  # a read beyond the end of an array that has shrunk is refused
        array = pick(self.rng, self.handles)[0]
        model = self.model_of(array.shape)
        if self.rng.random() < 0.7:
            return array, model
        if self.rng.random() < 0.5:
            key = outer_key(self.rng, model.shape)
            return array.lazy.oindex[key], np.asarray(outer_oracle(model, key))
        key = self.key(model, [basic_key])
        return array.lazy[key], np.asarray(model[key])

    def key(self, model, kinds=(basic_key, numpy_key, None, None)):
        while True:
            key = kind(self.rng, model.shape) if (kind := pick(self.rng, kinds)) else self.region(model.shape)
            with suppress(IndexError):
                model[key]
                return key

    def type_for(self, expected):
        return pick(self.rng, [expected.dtype, "complex128" if expected.dtype.kind == "c" else "float64"])

    def read_all(self):
        source, model = self.source()
        assert_same(source[...], model, self.device)

    def read(self):
        source, model = self.source()
        key, dtype = self.key(model), self.type_for(model)
        assert_same(source.read(key, dtype=dtype), model[key].astype(dtype), self.device)

    def read_outer(self):
        source, model = self.source()
        key = outer_key(self.rng, model.shape)
        assert_same(source.oindex[key], outer_oracle(model, key), self.device)

    def read_into(self):
        """What lies between the items of `out` stays."""
        source, model = self.source()
        key = self.key(model)
        expected, order = model[key], self.rng.permutation(model[key].ndim)
        steps = [pick(self.rng, [1, 1, -1, 2]) for _ in order]
        around = np.full([expected.shape[axis] * abs(steps[axis]) for axis in order], 77, self.type_for(model))
        found = pick(self.rng, [np, source.xp]).array(around)

        def inside(array):
            return array.transpose(order.argsort().tolist())[*(slice(None, None, step) for step in steps), ...]

        source.read(key, out=inside(found))
        inside(around)[...] = expected
        assert_same(to_host(found), around, "cpu")

    def read_boxes(self):
        source, model = self.source()
        if model.ndim:
            shape, count = self.rng.integers(1, 9, model.ndim), int(self.rng.integers(1, 14))
            origins, dtype = (
                self.rng.integers(-shape, np.add(model.shape, 1), (count, model.ndim)),
                self.type_for(model),
            )
            padded = np.pad(model.astype(dtype), 8, constant_values=1)
            expected = np.stack([padded[tuple(map(slice, origin + 8, origin + 8 + shape))] for origin in origins])
            assert_same(source.read_boxes(origins, shape, dtype=dtype, pad=1), expected, self.device)

    def read_many(self):
        reads = [(source, model, self.key(model)) for source, model in (self.source() for _ in range(4))]
        for found, (_, model, key) in zip(zg.read_many((each[0], each[2]) for each in reads), reads, strict=True):
            assert_same(found, model[key], self.device)

    def read_strictly(self):
        """It raises when a new handle does."""
        array, new = pick(self.rng, self.handles)[1], self.open(missing="raise")
        if array.shape == new.shape:
            key = self.region(array.shape)
            try:
                new[key]
            except zg.NodeNotFoundError:
                assert (self.model[key] == self.fill).any()
                with pytest.raises(zg.NodeNotFoundError):
                    array[key]
            else:
                assert_same(array[key], self.model[key], self.device)


CHANGES = ["write"] * 5 + ["write_elsewhere"] * 2 + ["resize", "append", "overwrite", "shrink_the_document", "reopen"]
READS = ["read_all", "read_all", "read", "read_outer", "read_into", "read_boxes", "read_many", "read_strictly"]
# A history costs as much as some fifty cases of the other fuzzers.
HISTORIES = int(os.environ.get("ZARR_GPU_FUZZ_CASES", 800)) // 50


@pytest.mark.host_fallback  # edge shards may be larger than the chunks within the shape account for
@pytest.mark.parametrize("seed", range(HISTORIES))
def test_fuzzed_reads_follow_numpy_through_every_change(device, tmp_path, seed, monkeypatch):
    rng = np.random.default_rng([seed, device == "cpu"])
    for name, choices in SIZES.items():
        monkeypatch.setattr(tuning, name, pick(rng, choices))
    monkeypatch.setattr(tuning, "group_bytes", group_bytes := pick(rng, [500, 1 << 21]))
    monkeypatch.setattr(tuning, "small_chunk_bytes", group_bytes // 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3), raising=False)
    history = History(rng, tmp_path, device)
    for _ in range(6):
        for step in [*rng.choice(READS, 4), rng.choice(CHANGES)]:
            getattr(history, step)()
    history.read_all()
