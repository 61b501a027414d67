"""Writes an image or a label image with its pyramid, in one pass over the values.

The image is built out of sight and then published whole. Only then does its well, or its image's `labels` group, list
it.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.sources import block_source
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.creation import group_node
from zarr_gpu.hierarchy.new_array import empty_like, plan_array
from zarr_gpu.hierarchy.new_layout import DEFAULT, SHARD_BYTES, choose_grids, is_auto
from zarr_gpu.hierarchy.node import edit_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.geometry import Geometry, chosen_geometry, label_geometry, level_like, stored_geometry
from zarr_gpu.imaging.ome.metadata import Axis, Channel
from zarr_gpu.imaging.ome.multiscales import INTRINSIC, SYSTEMS, dataset_document
from zarr_gpu.imaging.ome.plates import field_at, format_at
from zarr_gpu.imaging.ome.pyramid import PyramidJob
from zarr_gpu.imaging.ome.reading import Image, Level, Plate, Series
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import one_array
from zarr_gpu.imaging.targets import NewTarget, check_apart, creation_options, place_for, reopened
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document, as_list
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import OptionKeywords, Options
from zarr_gpu.threads import carry_through

_HINTS = {"zarr_format": '; version="0.4" is Zarr v2', "labels": "; write_labels adds a label image"}
_METHODS = {
    False: ("mean", "Each item is the mean of those it covers in the level before; integers round halves to even."),
    True: ("mode", "Each item is the most frequent of those it covers in the level before, or the largest such."),
}


class LevelKeywords(OptionKeywords, total=False):
    """The keywords of `create_array` that apply to every level of an image."""

    chunks: Any
    shards: Any
    compressors: Any
    filters: Any
    fill_value: Any


def write(
    store: Any,
    image: Any,
    *,
    like: Image | Level | None = None,
    axes: str | Sequence[str | Axis] | None = None,
    scale: Iterable[float] | Mapping[str, float] | None = None,
    translation: Iterable[float] | Mapping[str, float] | None = None,
    unit: str | None = None,
    channels: Sequence[str | Channel] | None = None,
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
    **layout: Unpack[LevelKeywords],
) -> Image:
    """Write an image of any size with a pyramid of means, reading its values once.

    Parameters
    ----------
    store : store or Group or Plate or Series
        Where to write. In a plate or a well, the image becomes a field of view. A path that ends in ``.ozx`` makes
        one zip file.
    image : array-like or Image or Level
        The values: a Zarr, NumPy, CuPy, HDF5 or dask array. An `Image` stands for its finest level, without its labels.
    like : Image or Level, optional
        Gives the axes, scale, translation, channels and name that are not given here. If it is a label image, so is
        the new one. For values computed from a coarser level, pass that `Level`.
    axes : str or sequence, optional
        Names among t, c, z, y and x, or `Axis` objects. By default the source's dimension names, or else ``"yx"``,
        ``"zyx"`` or ``"tczyx"``.
    scale, translation : sequence of float or dict, optional
        The distance between the first level's items, and where its first item lies: a number for each axis, or a
        dict such as ``{"z": 2}``.
    unit : str, optional
        The unit of the axes of space, such as ``"micrometer"`` or ``"um"``.
    channels : sequence of str or Channel, optional
        A name or a `Channel` for each channel.
    name : str, optional
        The image's name.
    levels : int, optional
        The number of arrays. By default they go on until no axis of space is longer than 256.
    halved_axes : iterable of str, optional
        The axes to halve at every level. By default those with the finest spacing are, until all are alike.
    version : {"0.4", "0.5", "0.6"}, optional
        The version of OME-Zarr. By default that of the plate, or else 0.5. Version 0.4 is Zarr v2.
    acquisition : int, optional
        The id of the acquisition that a field of view belongs to. It is needed if the plate has several.
    progress : bool or callable
        True shows a bar. A function is called with the bytes that are done and all bytes.
    memory_bytes : int, optional
        The most that the blocks in flight may take. By default the GPU's budget, or 2 GiB.
    path : str, optional
        The image's path within `store`, such as ``"A/1/0"`` in a plate.
    overwrite : bool
        Replace an array or a group that is there. It stays whole until the new image is.
    storage_options : mapping, optional
        Settings for a store that is given as a URL.
    **layout
        `chunks`, `shards`, `compressors`, `filters` and `fill_value` for every level, and options such as `device`, all
        as for `create_array`.

    Returns
    -------
    Image
        The new image, open for writing.

    Raises
    ------
    ValueError
        If the specification does not allow the axes, or `path` is no field of view of the plate.
    TypeError
        If the values are not integers or floats of up to 64 bits.
    NodeExistsError
        If something is there, and `overwrite` is False.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> volume = np.ones((8, 64, 64), "uint16")
    >>> image = zg.ome.write("cells.ome.zarr", volume, scale=(2, 0.5, 0.5), unit="micrometer", levels=3)
    >>> [level.array.shape for level in image.levels]
    [(8, 64, 64), (8, 32, 32), (8, 16, 16)]
    """
    run, values = Run("ome.write", progress, memory_bytes), one_array(image)
    options, keywords = split_layout(layout, run.label, values)
    place = place_for(store.group if isinstance(store, Plate | Series) else store, path, storage_options)
    field = field_at(place, version, acquisition, is_required=isinstance(store, Plate | Series))
    version = field.version if field else "0.5" if version is None else version
    zarr_format = field.zarr_format if field else format_at(place, version)
    own = image if isinstance(image, Image | Level) else None
    given = own if like is None else like
    level = None if given is None else level_like(given, values, has_scale=scale is not None)
    geometry = chosen_geometry(values, level, axes, unit, scale, translation).with_pyramid(levels, halved_axes)
    like = None if level is None else level.image
    label = label_fields(own.image if isinstance(own, Level) else own or like, version)
    name = like.name if name is None and like is not None else name
    fields = image_fields(geometry, version, name, bool(label)) | omero_fields(channels, like, geometry, values.dtype)
    root = group_node(zarr_format, ome.as_attributes(version, fields | label))
    job, target = _planned(values, geometry, place, root, overwrite, options, keywords, bool(label), run)
    if field:
        field.create_well(options.durable)
    _write_and_list(run, job, target, values, field.enter if field else None)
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
    **layout: Unpack[LevelKeywords],
) -> Image:
    """Add a label image to an image, with the same levels.

    An item of a coarser level takes the most frequent id of those that it covers, so no level has an id of its own.

    Parameters
    ----------
    image : Image
        The image, open for writing.
    name : str
        The label image's path in the image's ``labels`` group.
    labels : array-like
        Integers, or a mask, which is stored as ``uint8``. They have the image's shape, but may leave out its channels
        and its axes of length 1, and may have length 1 in time and channels.
    colors : mapping, optional
        Red, green, blue and alpha from 0 to 255, by id.
    progress : bool or callable
        As for `ome.write`.
    memory_bytes : int, optional
        As for `ome.write`.
    overwrite : bool
        Replace a label image of that name.
    **layout
        The layout and the options of every level, as for `ome.write`.

    Returns
    -------
    Image
        The label image, which is also ``image.labels[name]``.

    Raises
    ------
    ValueError
        If the labels do not fit the image.
    ReadOnlyError
        If the image is open only for reading.
    UnsupportedError
        If the image's levels do anything but keep or halve each axis of space, or it has no `Image.scale`.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> image = zg.ome.write("cells.ome.zarr", np.ones((1, 2, 8, 64, 64), "uint16"), levels=2)
    >>> zg.ome.write_labels(image, "nuclei", np.zeros((8, 64, 64), "uint32"))[1].shape
    (4, 32, 32)
    """
    if not isinstance(image, Image):
        raise TypeError(f'labels are added to the image from zarr_gpu.ome.open(store, "r+"), not to {image!r:.80}')
    image.group._check_writable()
    run, values = Run("ome.write_labels", progress, memory_bytes), one_array(labels)
    options, keywords = split_layout(layout, run.label, values, image[0])
    place = image.group._place
    if node := find_node(Place(place.store.uncached, place.path), [image.group.zarr_format]):
        image = Image(Group(place, node, options))  # it may have got other levels since it was opened
    entry = LabelEntry(image, ome.parse_path(name, "name"))
    geometry = label_geometry(stored_geometry(image), values, place.name)
    fields = image_fields(geometry, entry.version, entry.path, True) | entry.fields(colors)
    entry.check()
    root = group_node(image.group.zarr_format, ome.as_attributes(entry.version, fields))
    job, target = _planned(values, geometry, entry.place, root, overwrite, options, keywords, True, run)
    _write_and_list(run, job, target, values, entry.enter)
    return Image(reopened(entry.place, options))


@dataclass(frozen=True)
class LabelEntry:
    """The place of a label image in the `labels` group of an image."""

    image: Image
    path: str

    @property
    def version(self) -> str:
        return ome.writable_version(self.image.version)

    @property
    def _folder(self) -> Place:
        return self.image.group._place.child("labels")

    @property
    def place(self) -> Place:
        return self._folder.child(self.path)

    def fields(self, colors: Mapping[int, Sequence[int]] | None = None) -> Document:
        """What makes its group a label image."""
        source = {"source": {"image": "../" * (2 + self.path.count("/"))}}
        return {"image-label": ome.own_version(self.version, "image-label") | _colors(colors) | source}

    def check(self) -> None:
        """Raises if it would be a part of another label image, or hold one."""
        node, path = find_node(self._folder, ZARR_FORMATS), self.path
        for known in _listed_labels(node.attributes) if node else ():
            if f"{path}/".startswith(f"{known}/") != f"{known}/".startswith(f"{path}/"):
                raise ValueError(
                    f"{self._folder.name} has the label image {known!r}, and {path!r} would lie in it or hold it"
                )

    def enter(self, durable: bool) -> None:
        def listed(attributes: Document) -> Document:
            known = _listed_labels(attributes)
            paths = known if self.path in known else [*known, self.path]
            return ome.with_fields(attributes, self.version, {"labels": paths})

        edit_attributes(self._folder, self.image.group.zarr_format, listed, durable)


def _listed_labels(attributes: Document) -> list[Any]:
    return as_list(ome.ome_part(attributes).get("labels", []), "labels")


def split_layout(layout: LevelKeywords, function: str, *sources: Any) -> tuple[Options, dict[str, Any]]:
    """The options, and the keywords that are left for the levels."""
    if unknown := layout.keys() - LevelKeywords.__optional_keys__:
        hint = _HINTS.get(min(unknown), "")
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}{hint}")
    keywords = dict(layout)
    return creation_options(keywords, *sources), keywords


def _planned(
    values: Any,
    geometry: Geometry,
    place: Place,
    root: NodeMetadata,
    overwrite: bool,
    options: Options,
    layout: dict[str, Any],
    is_label: bool,
    run: Run,
) -> tuple[PyramidJob, NewTarget]:
    """Nothing is written yet."""
    source = block_source(values)
    dtype = np.dtype(np.uint8) if is_label and source.dtype == np.bool_ else source.dtype
    check_dtype(dtype, is_label, place)
    check_apart([place_of(values)], place)
    nodes, arrays = {"": root}, []
    for level in range(len(geometry.shapes)):
        path = str(level)
        nodes[path], array = plan_level(place.child(path), geometry, level, dtype, root.zarr_format, options, layout)
        arrays.append(array)
    job = PyramidJob(source, arrays, geometry.factors, is_label, run.room_bytes(options.device))
    return job, NewTarget(place, nodes, overwrite, options.durable)


def _write_and_list(
    run: Run, job: PyramidJob, target: NewTarget, values: Any, enter: Callable[[bool], None] | None
) -> None:
    """The same call lists an image that a killed process has published but not listed."""
    root = target.nodes[""]

    def enter_if_there() -> None:
        if enter and (node := find_node(target.place, [root.zarr_format])) and node.attributes == root.attributes:
            enter(target.durable)

    try:
        run.start([job], target, [values])
    finally:  # a failure may come after it has been published
        carry_through(enter_if_there)


def check_dtype(dtype: DType, is_label: bool, place: Place) -> None:
    if dtype.kind not in ("iu" if is_label else "iuf") or dtype.itemsize > 8:
        kinds = "integers" if is_label else "integers or floats"
        raise TypeError(f"{place.name} must hold {kinds} of up to 64 bits, not {dtype}")


def plan_level(
    place: Place,
    geometry: Geometry,
    level: int,
    dtype: DType,
    zarr_format: Format,
    options: Options,
    layout: dict[str, Any],
    first: Array | None = None,
) -> tuple[NodeMetadata, ArrayContext]:
    """One level as it would be created. What `layout` leaves open comes from the `first` level, if that is stored."""
    keywords = layout | _grids(geometry, level, dtype, zarr_format, layout, first)
    keywords["zarr_format"] = zarr_format
    keywords = keywords | {"dtype": dtype} if first is None else empty_like(first, {"chunks": "auto"} | keywords)
    keywords |= {"shape": geometry.shapes[level], "dimension_names": [axis.name for axis in geometry.axes]}
    if zarr_format == 2:
        keywords["dimension_separator"] = "/"
    return plan_array(place, options, **keywords)


def _grids(
    geometry: Geometry, level: int, dtype: DType, zarr_format: Format, layout: dict[str, Any], first: Array | None
) -> dict[str, Any]:
    """Viewers show one time and channel at once, so automatic chunks and shards hold no more than that.

    A shard of every level is in memory at once. Each is half the one before, so that their sum has a bound.
    """
    if not is_auto(layout.get("chunks", "auto")) or not (layout.get("shards") is None or is_auto(layout["shards"])):
        return {}
    outside, shape = sum(axis.type != "space" for axis in geometry.axes), geometry.shapes[level]
    leading, shards = (1,) * outside, layout.get("shards", DEFAULT)
    chunks: Any = "auto"
    if first is not None and "chunks" not in layout and first.metadata.grid.is_regular:
        kept = tuple(map(min, first.chunks, shape))
        leading, chunks, shards = kept[:outside], kept[outside:], layout.get("shards", first.shards and "auto")
    shard_bytes = (SHARD_BYTES >> level) // math.prod(leading)
    grids = choose_grids(shape[outside:], dtype, chunks, shards, zarr_format == 3, shard_bytes)
    outer = leading + grids.stored.largest_shape
    return (
        {"chunks": outer, "shards": None} if grids.inner is None else {"chunks": leading + grids.inner, "shards": outer}
    )


def image_fields(
    geometry: Geometry, version: str, name: str | None, is_label: bool, paths: Sequence[str] | None = None
) -> Document:
    """The "multiscales" of a new image. By default the levels' `paths` are their numbers."""
    axes, system = {"axes": ome.axes_documents(geometry.axes)}, INTRINSIC if version == "0.6" else None
    levels = zip(paths or map(str, range(len(geometry.shapes))), geometry.placements, strict=True)
    multiscale = {
        "name": "image" if name is None else ome.parse_text(name, "name"),
        **({SYSTEMS: [{"name": system} | axes]} if system else axes),
        "datasets": [dataset_document(path, placement.steps(), system) for path, placement in levels],
    }
    return {"multiscales": [multiscale | method_fields(is_label) | ome.own_version(version, "multiscales")]}


def method_fields(is_label: bool) -> Document:
    """What a multiscale image says of how its levels were made."""
    method, description = _METHODS[is_label]
    return {"type": method, "metadata": {"description": description}}


def label_fields(model: Image | None, version: str) -> Document:
    """The colours and properties of `model` if it is a label image, and otherwise nothing."""
    if model is None or (about := model.label_metadata) is None:
        return {}
    kept = {key: about[key] for key in ("colors", "properties") if isinstance(about, dict) and key in about}
    return {"image-label": ome.own_version(version, "image-label") | kept}


def omero_fields(
    channels: Sequence[str | Channel] | None, like: Image | None, geometry: Geometry, dtype: Any
) -> Document:
    """How the channels are shown, if the user or `like` says."""
    count = math.prod(size for axis, size in zip(geometry.axes, geometry.shape, strict=True) if axis.type == "channel")
    if channels is None:
        channels = like.channels if like is not None and len(like.channels) == count else ()
    elif isinstance(channels, str) or len(channels) != count:
        raise ValueError(f"channels must be a list with an entry for each of the image's {count}, not {channels!r}")
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (0, 1)
    described = [each if isinstance(each, Channel) else Channel(each) for each in channels]
    return {"omero": {"channels": [ome.channel_document(each, limits) for each in described]}} if described else {}


def _colors(colors: Mapping[int, Sequence[int]] | None) -> Document:
    entries = [(operator.index(value), [*map(operator.index, rgba)]) for value, rgba in (colors or {}).items()]
    for value, rgba in entries:
        if len(rgba) != 4 or not all(0 <= part <= 255 for part in rgba):
            raise ValueError(f"the color of {value} must be red, green, blue and alpha, from 0 to 255, not {rgba}")
    return {"colors": [{"label-value": value, "rgba": rgba} for value, rgba in entries]} if entries else {}
