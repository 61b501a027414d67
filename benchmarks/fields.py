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
# An array of one axis is a picture of this width, line after line.
LINE = 1024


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


def photographs(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """uint8 pictures: smooth shading and a little grain."""
    return np.clip(128 + 40 * _smooth(shape, 64, rng) + rng.integers(0, 4, shape, "uint8"), 0, 254).astype("uint8")


def simulation(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """float64 fields that were computed in single precision."""
    return _smooth(shape, 32, rng).astype("float64")


def noise(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """uint16 that does not compress."""
    return rng.integers(0, 0xFFFF, shape, "uint16")


def rare_frames(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """One camera frame in 32, and the fill value in place of the others."""
    frames = np.zeros(shape, "uint16")
    frames[::32] = microscopy(frames[::32].shape, rng)
    return frames


def dtype_of(field: Field) -> np.dtype:
    return field((1, 1), np.random.default_rng(0)).dtype


def generate(field: Field, shape: Shape) -> np.ndarray:
    """The same values on every run."""
    if len(shape) == 1:
        return generate(field, (-(-shape[0] // LINE), LINE)).ravel()[: shape[0]]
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
