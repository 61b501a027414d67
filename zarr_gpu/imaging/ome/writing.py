"""Writes an image or a label image with its pyramid."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.sources import block_source
from zarr_gpu.hierarchy.attributes import edit_attributes
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.new.array import plan_array
from zarr_gpu.hierarchy.new.codecs import is_auto
from zarr_gpu.hierarchy.new.grids import SHARD_BYTES, choose_grids
from zarr_gpu.hierarchy.new.items import DEFAULT
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.geometry import Geometry, chosen_geometry, geometry_of, level_like
from zarr_gpu.imaging.ome.pyramid import PyramidJob
from zarr_gpu.imaging.ome.reading import Image, Level
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import one_array
from zarr_gpu.imaging.targets import NewTarget, check_apart, creation_options, place_for, reopened
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document, as_list
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options
from zarr_gpu.threads import carry_through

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
    version: str = "0.5",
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
    if version not in ome.FORMATS:
        raise ValueError(f"version must be one of {', '.join(map(repr, ome.FORMATS))}, not {version!r}")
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
    place = place_for(store, path, storage_options)
    root = group_node(ome.FORMATS[version], ome.as_attributes(version, fields))
    _write_levels(values, geometry, place, root, overwrite, options, layout, is_label, run)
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
