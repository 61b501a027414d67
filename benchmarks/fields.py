"""Seeded data that compresses like the real thing."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zarr_gpu.threads import parallel_map

Shape: TypeAlias = tuple[int, ...]
Field: TypeAlias = Callable[[Shape, np.random.Generator], np.ndarray]

# A field needs several float temporaries, so large arrays are made in slabs of about this many elements.
SLAB_ELEMENTS = 1 << 22


def microscopy(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """uint16 camera frames: an offset, sparse bright structure and shot noise."""
    light = 20 + 600 * np.maximum(_smooth(shape, 24, rng) - 0.5, 0) ** 2
    return (100 + light + np.sqrt(light) * rng.standard_normal(shape, dtype="float32")).astype("uint16")


def weather(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """float32 fields unpacked from 16-bit integers, as reanalysis archives hold them."""
    kelvin = 280 + 15 * _smooth(shape, 128, rng) + _smooth(shape, 8, rng)
    return (np.round(kelvin * 512) / 512).astype("float32")


def labels(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A uint32 segmentation: long runs of a few ids."""
    region = np.floor(_smooth(shape, 96, rng) * 3).astype("int64")
    return (np.maximum(region, 0) * 2654435761 % 5000).astype("uint32")


def generate(field: Field, shape: Shape) -> np.ndarray:
    """The same values on every run. `shape` has two axes or more."""
    depth = max(1, SLAB_ELEMENTS // math.prod(shape[1:]))

    def slab(start: int) -> np.ndarray:
        return field((min(depth, shape[0] - start), *shape[1:]), np.random.default_rng(start))

    return np.concatenate(parallel_map(slab, range(0, shape[0], depth)))


def _smooth(shape: Shape, scale: int, rng: np.random.Generator) -> np.ndarray:
    """A random field with features about `scale` elements wide along the last two axes."""
    height, width = shape[-2:]
    values = rng.standard_normal((*shape[:-2], height // scale + 2, width // scale + 2), dtype="float32")
    for axis, size in ((-2, height), (-1, width)):
        position = np.arange(size, dtype="float32") / scale
        low = position.astype("int64")
        weight = (position - low).astype("float32").reshape((-1, 1) if axis == -2 else (-1,))
        values = np.take(values, low, axis) * (1 - weight) + np.take(values, low + 1, axis) * weight
    return values
