"""Seeded selections of each kind, for arrays of three axes. None names an element twice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from benchmarks.fields import Shape


@dataclass(frozen=True)
class Selection:
    indexer: str  # "oindex", "vindex", or empty for plain brackets
    key: Any
    numpy_key: Any


Selector: TypeAlias = Callable[[Shape], Selection]


def everything(shape: Shape) -> Selection:
    return Selection("", ..., ...)


def strided(shape: Shape) -> Selection:
    key = np.s_[::2, 1::3, ::5]
    return Selection("", key, key)


def orthogonal(shape: Shape) -> Selection:
    """A quarter of each axis."""
    rng = np.random.default_rng(0)
    key = tuple(np.sort(rng.choice(size, size // 4, replace=False)) for size in shape)
    return Selection("oindex", key, np.ix_(*key))


def points(shape: Shape, count: int | None = None) -> Selection:
    """By default one element in 1,000."""
    size = int(np.prod(shape))
    key = np.unravel_index(np.random.default_rng(0).choice(size, count or size // 1000, replace=False), shape)
    return Selection("vindex", key, key)


def mask(shape: Shape) -> Selection:
    """One element in 1,000."""
    key = np.zeros(shape, bool)
    key[points(shape).key] = True
    return Selection("vindex", key, key)
