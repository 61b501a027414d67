"""The axes of a new image, and the shape and place of each of its levels."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.ome.downsample import reduced
from zarr_gpu.imaging.ome.metadata import (
    UNITS_BY_SYMBOL,
    Axis,
    Placement,
    Vector,
    axes_documents,
    check_axes,
    parse_axes,
    parse_vector,
)
from zarr_gpu.imaging.ome.reading import Image, Level
from zarr_gpu.metadata.fields import Document
from zarr_gpu.tables import Shape

# A viewer shows a level of this length at a glance.
_COARSEST_LENGTH = 256
# After this many, the longest axis that an array can have is down to one item.
_MOST_LEVELS = 64
_USUAL_AXES = "tczyx"


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    shape: Shape
    placement: Placement
    factors: tuple[Shape, ...] = ()  # from each level to the next
    coarser_shapes: tuple[Shape, ...] = ()

    @property
    def shapes(self) -> list[Shape]:
        return [self.shape, *self.coarser_shapes]

    @property
    def placements(self) -> list[Placement]:
        return list(itertools.accumulate(self.factors, Placement.coarser, initial=self.placement))

    def with_pyramid(self, levels: int | None, halved_axes: Iterable[str] | None) -> "Geometry":
        space = [axis.name for axis in self.axes if axis.type == "space"]
        names = space if halved_axes is None else list(halved_axes)
        if not names or not set(names) <= set(space):
            raise ValueError(f"halved_axes must be some of {space}, not {halved_axes!r}")
        if levels is not None and not 1 <= operator.index(levels) <= _MOST_LEVELS:
            raise ValueError(f"levels must be from 1 to {_MOST_LEVELS}, not {levels}")
        axes, grown = [index for index, axis in enumerate(self.axes) if axis.name in names], self
        while len(grown.shapes) != levels and (levels or max(grown.shapes[-1][i] for i in axes) > _COARSEST_LENGTH):
            factors = grown._next_factors(axes, evens_out=halved_axes is None)
            grown = grown.with_level(factors, reduced(grown.shapes[-1], factors))
        return grown

    def with_level(self, factors: Shape, shape: Shape) -> "Geometry":
        return replace(self, factors=(*self.factors, factors), coarser_shapes=(*self.coarser_shapes, shape))

    def _next_factors(self, axes: list[int], evens_out: bool) -> Shape:
        """To even out the spacing, an axis waits until halving it leaves it closer to the finest than not."""
        shape, scale = self.shapes[-1], self.placements[-1].scale
        halved = [index for index in axes if shape[index] > 1]
        if halved and evens_out and len({self.axes[index].unit for index in halved}) == 1:
            finest = min(scale[index] for index in halved)
            halved = [index for index in halved if scale[index] < finest * math.sqrt(2)]
        return tuple(2 if index in halved else 1 for index in range(len(shape)))


def level_like(like: Image | Level, values: Any, has_scale: bool) -> Level:
    """An image stands for the level that `values` is. What only has a coarser level's shape may as well be a crop."""
    if isinstance(like, Level):
        return like
    if not isinstance(like, Image):
        raise TypeError(f"like is an image from zarr_gpu.ome.open, or one of its levels, not {type(like).__name__}")
    space = sum(axis.type == "space" for axis in like.axes)
    for number, level in enumerate(like.levels):
        if tuple(values.shape[-space:]) != level.array.shape[-space:]:
            continue
        if number == 0 or place_of(values) == level.array._place:
            return level
        if not has_scale:
            raise ValueError(
                f"the values have the shape of level {number} of {like.group._place.name}, and may have its scale or "
                f"be a crop; say which with like=image.levels[{number}] or like=image.levels[0]"
            )
    return like.levels[0]


def chosen_geometry(
    values: Any, like: Level | None, axes: Any, unit: str | None, scale: Any, translation: Any
) -> Geometry:
    """What is not given is taken from the axis of the same name in `like`."""
    shape = tuple(map(int, values.shape))
    if not 2 <= len(shape) <= len(_USUAL_AXES) or not all(shape):
        raise ValueError(f"an image has two to five axes, none of them empty, not the shape {shape}")
    chosen = _chosen_axes(axes, values, like.image if like else None)
    if len(chosen) != len(shape):
        raise ValueError(f"the image has shape {shape}, so it cannot have the axes {[axis.name for axis in chosen]}")
    unit = UNITS_BY_SYMBOL.get(unit or "", unit)
    chosen = tuple(replace(axis, unit=unit) if unit and axis.type == "space" else axis for axis in chosen)
    check_axes(parse_axes(axes_documents(chosen)))
    vectors = []
    for name, given, default in ("scale", scale, 1), ("translation", translation, 0):
        known = dict(zip((axis.name for axis in like.image.axes), getattr(like, name), strict=True)) if like else {}
        vectors.append(_vector(given, {axis.name: known.get(axis.name, default) for axis in chosen}, name))
    if min(vectors[0]) <= 0:
        raise ValueError(f"scale must be positive, not {vectors[0]}")
    return Geometry(chosen, shape, Placement(*vectors))


def _vector(given: Any, defaults: dict[str, float], name: str) -> Vector:
    """`defaults` has an entry for each axis."""
    if given is None or (isinstance(given, Mapping) and given.keys() <= defaults.keys()):
        given = (defaults | dict(given or {})).values()
    elif isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} has a number for each of the axes {[*defaults]}, or is a dict of some, not {given!r}")
    return parse_vector([*map(float, given)], len(defaults), name)


def _chosen_axes(axes: Sequence[str | Axis | Document] | None, values: Any, like: Image | None) -> tuple[Axis, ...]:
    rank, known = len(values.shape), {axis.name: axis for axis in like.axes} if like else {}
    if axes is None and like:
        return like.axes if len(like.axes) == rank else tuple(axis for axis in like.axes if axis.type != "channel")
    if axes is None:
        names = getattr(values, "dimension_names", None)
        if not (names and all(names)) and rank == 4:
            raise ValueError('four axes may be "czyx", "tzyx" or "tcyx"; say which with axes=')
        axes = names if names and all(names) else _USUAL_AXES[-rank:]
    given = (parse_axes([axis])[0] if isinstance(axis, dict) else axis for axis in axes)
    return tuple(axis if isinstance(axis, Axis) else known.get(axis) or Axis.named(axis) for axis in given)


def geometry_of(image: Image, shape: Shape) -> Geometry:
    """For labels of this shape on `image`. Their levels have its levels' shapes, which may leave out an odd edge."""
    kept = [i for i, axis in enumerate(image.axes) if len(shape) == len(image.axes) or axis.type != "channel"]
    if len(kept) != len(shape) or not all(
        size == image.shape[i] or (size == 1 and image.axes[i].type != "space")
        for i, size in zip(kept, shape, strict=True)
    ):
        raise ValueError(f"labels of shape {shape} do not fit {image.group._place.name}, of shape {image.shape}")
    axes = tuple(image.axes[i] for i in kept)
    check_axes(axes)
    placement = Placement(*(tuple(vector[i] for i in kept) for vector in (image.scale, image.translation)))
    geometry = Geometry(axes, shape, placement)
    for finer, coarser in itertools.pairwise(level.array.shape for level in image.levels):
        factors = tuple(_factor(finer[i], coarser[i], image.axes[i], image) for i in kept)
        geometry = geometry.with_level(factors, tuple(map(min, shape, (coarser[i] for i in kept))))
    return geometry


def _factor(finer: int, coarser: int, axis: Axis, image: Image) -> int:
    if coarser == finer:
        return 1
    if axis.type == "space" and coarser and coarser in (finer // 2, -(-finer // 2)):
        return 2
    raise UnsupportedError(f"{image.group._place.name}: labels need levels that keep or halve each axis of space")
