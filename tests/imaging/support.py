"""Small arrays, and functions that run on NumPy and CuPy alike."""

import sys
from collections import Counter

import numpy as np

import zarr_gpu
from tests.values import is_cupy
from zarr_gpu.engine.blocks import pipeline


def noise(shape, dtype="int32", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def stored(store, values, chunks=4, **keywords):
    """Uncompressed, which the simulator is quickest with."""
    return zarr_gpu.create_array(store, data=values, chunks=chunks, **PLAIN | keywords)


PLAIN = {"compressors": None, "durable": False}


def xp_of(values):
    return sys.modules["cupy"] if is_cupy(values) else np


def smear(values, halo=1):
    """Each item from its neighbours within `halo`, unevenly weighted, with the edge mirrored."""
    for axis, reach in enumerate(np.broadcast_to(halo, values.ndim).tolist()):
        widths = [(reach * (other == axis),) * 2 for other in range(values.ndim)]
        wide, size = xp_of(values).pad(values, widths, "symmetric"), values.shape[axis]
        values = sum((at + 1) * wide[(slice(None),) * axis + (slice(at, at + size),)] for at in range(2 * reach + 1))
    return values


def count_writes(monkeypatch):
    """How often each stored object is written by a block, by key."""
    counts, write = Counter(), pipeline.write_selection

    def counting(array, selection, values):
        write(array, selection, values)
        places = np.broadcast_arrays(*map(selection.coordinates, range(len(selection.maps))))
        objects = array.metadata.grid.chunks_at(np.column_stack([place.ravel() for place in places]))
        counts.update(array.keys(np.unique(objects, axis=0)))

    monkeypatch.setattr(pipeline, "write_selection", counting)
    return counts


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Interruption(Exception):
    pass


def stop_at(share):
    """A progress function that interrupts its job."""

    def report(done, total):
        if done >= share * total:
            raise Interruption

    return report


def sparse(store, shape, boxes, dtype="int32", **keywords):
    """An array with noise in `boxes` and no chunk elsewhere, and its values."""
    array = zarr_gpu.create_array(store, shape=shape, dtype=dtype, **PLAIN | keywords)
    values = np.full(shape, array.fill_value, dtype)
    for box in boxes:
        values[box] = array[box] = noise(values[box].shape, dtype)
    return array, values


class CountingDict(dict):
    """A store that notes the keys of the chunks that it is asked for and lacks."""

    def __init__(self):
        self.missed = []

    def get(self, key, default=None):
        if key.startswith("c/") and key not in self:
            self.missed.append(key)
        return super().get(key, default)
