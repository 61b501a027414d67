"""Writes an image or a label image with its pyramid."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.sources import block_source
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.new_array import plan_array
from zarr_gpu.hierarchy.new_layout import DEFAULT, SHARD_BYTES, choose_grids, is_auto
from zarr_gpu.hierarchy.node import edit_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.imaging.ome import metadata as ome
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
from zarr_gpu.imaging.ome.plates import field_at
from zarr_gpu.imaging.ome.pyramid import PyramidJob, reduced
from zarr_gpu.imaging.ome.reading import Image, Level, Plate, Series
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import one_array
from zarr_gpu.imaging.targets import NewTarget, check_apart, creation_options, place_for, reopened
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document, as_list
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options
from zarr_gpu.tables import Shape
from zarr_gpu.threads import carry_through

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


_LAYOUT = ("chunks", "shards", "compressors", "filters", "fill_value")
_HINTS = {"zarr_format": '; version="0.4" is Zarr v2', "labels": "; write_labels adds a label image"}
_LABEL_FIELDS = ("colors", "properties")
_METHODS = {
    False: ("mean", "Each item is the mean of those it covers in the level before; integers round halves to even."),
    True: ("mode", "Each item is the most frequent of those it covers in the level before, or the largest such."),
}


def write(
    store: Any,
    image: Any,
    *,
    like: Image | Level | None = None,
    axes: str | Sequence[str | ome.Axis] | None = None,
    scale: Iterable[float] | Mapping[str, float] | None = None,
    translation: Iterable[float] | Mapping[str, float] | None = None,
    unit: str | None = None,
    channels: Sequence[str | ome.Channel] | None = None,
    name: str | None = None,
    levels: int | None = None,
    halved_axes: Iterable[str] | None = None,
    version: str | None = None,
    acquisition: int | None = None,
    progress: bool | Report | None = False,
    memory_bytes: int | None = None,
    path: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **layout: Any,
) -> Image:
    """Stores an array of any size, or an `Image` with its labels left out, and a pyramid of means, in one pass.

    - `like`, an image or one of its levels, gives the axes, scale, translation, channels and name that are not given
      here. If it is a label image, so is this, and it keeps its ids.
    - `axes` are names among t, c, z, y and x, or `Axis` objects. `unit` is that of space, such as "micrometer".
    - `levels` counts the arrays; by default they go on until none of space is longer than 256.
    - `halved_axes` are halved at every level. By default those with the finest spacing are, until all are alike.
    - `layout` takes `chunks`, `shards`, `compressors`, `filters`, `fill_value`, and the options of `open_array`.
    """
    place = place_for(store.group if isinstance(store, Plate | Series) else store, path, storage_options)
    field = field_at(place, acquisition, is_required=isinstance(store, Plate | Series))
    if field and version not in (None, field.version):
        raise ValueError(f"{field.well.name} is of version {field.version}, so its images cannot be of {version!r}")
    version = field.version if field else "0.5" if version is None else version
    zarr_format = field.zarr_format if field else ome.format_of(version)
    run = Run("ome.write", progress, memory_bytes)
    values, own = one_array(image), image if isinstance(image, Image | Level) else None
    given = own if like is None else like
    level = None if given is None else level_like(given, values, has_scale=scale is not None)
    geometry = chosen_geometry(values, level, axes, unit, scale, translation).with_pyramid(levels, halved_axes)
    like = None if level is None else level.image
    model = own.image if isinstance(own, Level) else own or like
    about = None if model is None else model.label_metadata
    is_label = about is not None
    name = like.name if name is None and like is not None else name
    fields = _multiscales(geometry, version, name, is_label) | _omero(channels, like, geometry, values.dtype)
    if isinstance(about, dict):
        fields["image-label"] = _own_version(version) | {key: about[key] for key in _LABEL_FIELDS if key in about}
    options = creation_options(layout, values)
    root = group_node(zarr_format, ome.as_attributes(version, fields))

    def list_if_there() -> None:
        if field and (node := find_node(place, [zarr_format])) and node.attributes == root.attributes:
            field.enter(options.durable)

    if field:
        field.create_well(options.durable)
    try:
        _write_levels(values, geometry, place, root, overwrite, options, layout, is_label, run)
    finally:  # a failure may come after it has been published
        carry_through(list_if_there)
    return Image(reopened(place, options))


def write_labels(
    image: Image,
    name: str,
    labels: Any,
    *,
    colors: Mapping[int, Sequence[int]] | None = None,
    progress: bool | Report | None = False,
    memory_bytes: int | None = None,
    overwrite: bool = False,
    **layout: Any,
) -> Image:
    """Adds a label image, with the levels of `image`, which is open for writing. No level has an id of its own.

    `labels` has the image's shape, but may lack its channel axis or have length 1 outside space. `colors` gives ids
    their red, green, blue and alpha, from 0 to 255. The other keywords are those of `write`.
    """
    if not isinstance(image, Image):
        raise TypeError(f'labels are added to the image from zarr_gpu.ome.open(store, "r+"), not to {image!r:.80}')
    image.group._check_writable()
    run, values, version = Run("ome.write_labels", progress, memory_bytes), one_array(labels), image.version
    path, geometry = ome.parse_path(name, "name"), geometry_of(image, tuple(values.shape))
    about = _own_version(version) | _colors(colors) | {"source": {"image": "../" * (2 + path.count("/"))}}
    fields = _multiscales(geometry, version, path, True) | {"image-label": about}
    options = creation_options(layout, values, image[0])
    folder, zarr_format = image.group._place.child("labels"), image.group.zarr_format
    _check_label_path(path, folder)
    root = group_node(zarr_format, ome.as_attributes(version, fields))

    def listed(attributes: Document) -> Document:
        known = _label_paths(attributes)
        fields = ome.ome_part(attributes) if "ome" in attributes and version == "0.5" else {}
        return attributes | ome.as_attributes(version, fields | {"labels": known if path in known else [*known, path]})

    def list_if_there() -> None:
        if (node := find_node(folder.child(path), [zarr_format])) and node.attributes == root.attributes:
            edit_attributes(folder, zarr_format, listed, options.durable)

    try:
        _write_levels(values, geometry, folder.child(path), root, overwrite, options, layout, True, run)
    finally:  # a failure may come after it has been published
        carry_through(list_if_there)
    return Image(reopened(folder.child(path), options))


def _check_label_path(path: str, folder: Place) -> None:
    node = find_node(folder, ZARR_FORMATS)
    for known in _label_paths(node.attributes) if node else ():
        if f"{path}/".startswith(f"{known}/") != f"{known}/".startswith(f"{path}/"):
            raise ValueError(f"{folder.name} has the label image {known!r}, and {path!r} would lie in it or hold it")


def _label_paths(attributes: Document) -> list[Any]:
    return as_list(ome.ome_part(attributes).get("labels", []), "labels")


def _write_levels(
    values: Any,
    geometry: Geometry,
    place: Place,
    root: NodeMetadata,
    overwrite: bool,
    options: Options,
    layout: dict[str, Any],
    is_label: bool,
    run: Run,
) -> None:
    source, zarr_format = block_source(values), root.zarr_format
    if unknown := layout.keys() - set(_LAYOUT):
        hint = _HINTS.get(min(unknown), "")
        raise TypeError(f"{run.label}() got an unexpected keyword argument {min(unknown)!r}{hint}")
    dtype = np.dtype(np.uint8) if is_label and source.dtype == np.bool_ else source.dtype
    if dtype.kind not in ("iu" if is_label else "iuf") or dtype.itemsize > 8:
        kinds = "integers" if is_label else "integers or floats"
        raise TypeError(f"{place.name} must hold {kinds} of up to 64 bits, not {dtype}")
    check_apart([place_of(values)], place)
    keywords: dict[str, Any] = {
        "dtype": dtype,
        "zarr_format": zarr_format,
        "dimension_names": [a.name for a in geometry.axes],
    }
    if zarr_format == 2:
        keywords["dimension_separator"] = "/"
    planned = [
        plan_array(
            place.child(str(level)),
            options,
            shape=shape,
            **keywords | _grids(geometry, level, dtype, zarr_format, layout),
        )
        for level, shape in enumerate(geometry.shapes)
    ]
    job = PyramidJob(
        source, [stored for _, stored in planned], geometry.factors, is_label, run.room_bytes(options.device)
    )
    members = {str(level): node for level, (node, _) in enumerate(planned)}
    run.start([job], NewTarget(place, {"": root} | members, overwrite, options.durable), [values])


def _grids(geometry: Geometry, level: int, dtype: DType, zarr_format: Format, layout: dict[str, Any]) -> dict[str, Any]:
    """Viewers show one time and channel at once, so automatic chunks and shards hold no more than that.

    A shard of every level is in memory at once. Each is half the one before, so that their sum has a bound.
    """
    if not is_auto(layout.get("chunks", "auto")) or not (layout.get("shards") is None or is_auto(layout["shards"])):
        return layout
    outside = sum(axis.type != "space" for axis in geometry.axes)
    shape, shards = geometry.shapes[level][outside:], layout.get("shards", DEFAULT)
    grids = choose_grids(shape, dtype, "auto", shards, zarr_format == 3, SHARD_BYTES >> level)
    outer = (1,) * outside + grids.stored.largest_shape
    chosen = (
        {"chunks": outer, "shards": None}
        if grids.inner is None
        else {"chunks": (1,) * outside + grids.inner, "shards": outer}
    )
    return layout | chosen


def _multiscales(geometry: Geometry, version: str, name: str | None, is_label: bool) -> Document:
    method, description = _METHODS[is_label]
    multiscale = {
        "name": "image" if name is None else ome.parse_text(name, "name"),
        "axes": ome.axes_documents(geometry.axes),
        "datasets": [
            {"path": str(level), "coordinateTransformations": ome.placement_documents(placement)}
            for level, placement in enumerate(geometry.placements)
        ],
        "type": method,
        "metadata": {"description": description},
    }
    return {"multiscales": [multiscale | _own_version(version)]}


def _own_version(version: str) -> Document:
    """In 0.4 each part states it."""
    return {"version": version} if version == "0.4" else {}


def _omero(
    channels: Sequence[str | ome.Channel] | None, like: Image | None, geometry: Geometry, dtype: Any
) -> Document:
    count = math.prod(size for axis, size in zip(geometry.axes, geometry.shape, strict=True) if axis.type == "channel")
    if channels is None:
        channels = like.channels if like is not None and len(like.channels) == count else ()
    elif isinstance(channels, str) or len(channels) != count:
        raise ValueError(f"channels must be a list with an entry for each of the image's {count}, not {channels!r}")
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (0, 1)
    described = [each if isinstance(each, ome.Channel) else ome.Channel(each) for each in channels]
    return {"omero": {"channels": [ome.channel_document(each, limits) for each in described]}} if described else {}


def _colors(colors: Mapping[int, Sequence[int]] | None) -> Document:
    entries = [(operator.index(value), [*map(operator.index, rgba)]) for value, rgba in (colors or {}).items()]
    for value, rgba in entries:
        if len(rgba) != 4 or not all(0 <= part <= 255 for part in rgba):
            raise ValueError(f"the color of {value} must be red, green, blue and alpha, from 0 to 255, not {rgba}")
    return {"colors": [{"label-value": value, "rgba": rgba} for value, rgba in entries]} if entries else {}
