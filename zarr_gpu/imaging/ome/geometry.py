"""Chooses the axes of a new image, and the shape and placement of each of its levels."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.metadata import Axis, Vector
from zarr_gpu.imaging.ome.multiscales import Placement
from zarr_gpu.imaging.ome.pyramid import reduced
from zarr_gpu.imaging.ome.reading import Image, Level
from zarr_gpu.metadata.fields import Document
from zarr_gpu.tables import Shape

# A viewer shows a level of this length at a glance.
_COARSEST_LENGTH = 256
# After this many, the longest axis that an array can have is down to one item.
_MOST_LEVELS = 64


@dataclass(frozen=True)
class Geometry:
    """`shape` and `placement` are those of the first level."""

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
        """Adds levels, as those keywords of `write` ask."""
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
        shape, spacing = self.shapes[-1], [*map(abs, self.placements[-1].scale)]
        halved = [index for index in axes if shape[index] > 1]
        if halved and evens_out and len({self.axes[index].unit for index in halved}) == 1:
            finest = min(spacing[index] for index in halved)
            halved = [index for index in halved if spacing[index] < finest * math.sqrt(2)] or halved
        return tuple(2 if index in halved else 1 for index in range(len(shape)))


def level_like(like: Image | Level, values: Any, has_scale: bool) -> Level:
    """The level of `like` that `values` stands for. What only has a coarser level's shape may as well be a crop."""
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
    """The first level, by those keywords of `write`. What they leave out comes from the same axis of `like`."""
    shape = tuple(map(int, values.shape))
    if not 2 <= len(shape) <= len(ome.USUAL_AXES) or not all(shape):
        raise ValueError(f"an image has two to five axes, none of them empty, not the shape {shape}")
    chosen = _chosen_axes(axes, values, like.image if like else None)
    if len(chosen) != len(shape):
        raise ValueError(f"the image has shape {shape}, so it cannot have the axes {[axis.name for axis in chosen]}")
    unit = ome.UNITS_BY_SYMBOL.get(unit or "", unit)
    chosen = tuple(replace(axis, unit=unit) if unit and axis.type == "space" else axis for axis in chosen)
    ome.check_axes(ome.parse_axes(ome.axes_documents(chosen)))
    names = [axis.name for axis in chosen]
    placement = Placement(_vector("scale", scale, names, like, 1), _vector("translation", translation, names, like, 0))
    if min(placement.scale) <= 0:
        raise ValueError(f"scale must be positive, not {placement.scale}")
    return Geometry(chosen, shape, placement)


def _vector(keyword: str, given: Any, names: list[str], like: Level | None, default: float) -> Vector:
    """`like` is asked only for what is missing, since it may have no answer."""
    if given is None or (isinstance(given, Mapping) and given.keys() <= set(names)):
        known = dict(given or {})
        if like and len(known) < len(names):
            known = dict(zip((axis.name for axis in like.image.axes), getattr(like, keyword), strict=True)) | known
        given = [known.get(name, default) for name in names]
    elif isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise TypeError(f"{keyword} has a number for each of the axes {names}, or is a dict of some, not {given!r}")
    return ome.parse_vector([*map(float, given)], len(names), keyword)


def _chosen_axes(axes: Sequence[str | Axis | Document] | None, values: Any, like: Image | None) -> tuple[Axis, ...]:
    rank, known = len(values.shape), {axis.name: axis for axis in like.axes} if like else {}
    if axes is None and like:
        ways = list(_kept_axes(like.axes, like.shape, values)) or [[*range(len(like.axes))]]
        kept = next((way for way in ways if _fits(like.axes, like.shape, way, values)), ways[0])
        return tuple(like.axes[i] for i in kept)
    if axes is None:
        names = getattr(values, "dimension_names", None)
        if not (names and all(names)) and rank == 4:
            raise ValueError('four axes may be "czyx", "tzyx" or "tcyx"; say which with axes=')
        axes = names if names and all(names) else ome.USUAL_AXES[-rank:]
    given = (ome.parse_axes([axis])[0] if isinstance(axis, dict) else axis for axis in axes)
    return tuple(axis if isinstance(axis, Axis) else known.get(axis) or Axis.named(axis) for axis in given)


def _kept_axes(axes: Sequence[Axis], shape: Shape, values: Any) -> Iterator[list[int]]:
    """Each way in which `values` may have some of an image's axes: it may lack the channels, and axes of length 1.

    First comes the way that its dimension names say. Then the channels are left out before time, and time before z.
    """
    optional = [i for i, axis in enumerate(axes) if axis.type == "channel"]
    optional += [i for i, size in enumerate(shape) if size == 1 and i not in optional]
    choices = itertools.combinations(optional, max(len(axes) - len(values.shape), 0))
    ways = [[i for i in range(len(axes)) if i not in left_out] for left_out in choices]
    names = [*(getattr(values, "dimension_names", None) or ())]
    ways.sort(key=lambda kept: [axes[i].name for i in kept] != names)
    return (kept for kept in ways if len(kept) == len(values.shape))


def _fits(axes: Sequence[Axis], shape: Shape, kept: list[int], values: Any) -> bool:
    """Whether `values` has the image's length along each kept axis, or 1 outside space."""
    sizes = zip(kept, values.shape, strict=False)
    return all(size == shape[i] or (size == 1 and axes[i].type != "space") for i, size in sizes)


def label_geometry(image: Geometry, values: Any, image_name: str) -> Geometry:
    """For labels on an image. Their levels have its levels' shapes, which may leave out an odd edge."""
    shape, ways = tuple(map(int, values.shape)), _kept_axes(image.axes, image.shape, values)
    if (kept := next((way for way in ways if _fits(image.axes, image.shape, way, values)), None)) is None:
        raise ValueError(
            f"labels of shape {shape} do not fit {image_name}, of shape {image.shape}; they may leave out only the "
            "channels and axes of length 1"
        )
    axes = tuple(image.axes[i] for i in kept)
    ome.check_axes(axes)
    vectors = (tuple(vector[i] for i in kept) for vector in (image.placement.scale, image.placement.translation))
    geometry = Geometry(axes, shape, Placement(*vectors))
    for finer, coarser in itertools.pairwise(image.shapes):
        factors = tuple(_label_factor(finer[i], coarser[i], image.axes[i], image_name) for i in kept)
        geometry = geometry.with_level(factors, tuple(map(min, shape, (coarser[i] for i in kept))))
    return geometry


def stored_geometry(image: Image) -> Geometry:
    """What `label_geometry` needs of an image that is stored. It has no factors."""
    placement, *_ = [Placement(level.scale, level.translation) for level in image.levels]
    return Geometry(image.axes, image.shape, placement, (), tuple(level.array.shape for level in image.levels[1:]))


def _label_factor(finer: int, coarser: int, axis: Axis, image_name: str) -> int:
    if coarser == finer:
        return 1
    if axis.type == "space" and coarser and coarser in (finer // 2, -(-finer // 2)):
        return 2
    raise UnsupportedError(f"{image_name}: labels need levels that keep or halve each axis of space")
