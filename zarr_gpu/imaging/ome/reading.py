"""Opens images, labels, plates and collections. A member is opened when it is first asked for."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar, Unpack

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, NodeNotFoundError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.reports import printable
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.multiscales import TRANSFORMATIONS, Multiscale, Placement
from zarr_gpu.metadata.fields import Document, as_list, as_object, invalid, naming
from zarr_gpu.metadata.model import Format
from zarr_gpu.options import OptionKeywords
from zarr_gpu.tables import Shape
from zarr_gpu.threads import parallel_map

T = TypeVar("T")

# Stored scales are rounded, so a level is fine enough within this share of the wanted spacing.
_TOLERANCE = 1e-3
# A collection without a list of its images is probed for them, which must end even if a server answers every path.
_MOST_NUMBERED_IMAGES = 100_000


@dataclass(frozen=True)
class Level:
    """One resolution of an image.

    The centre of the item at `index` lies at ``index * scale + translation``, in the units of the image's axes.

    Attributes
    ----------
    array : Array
        The level's values.
    image : Image
        The image that it belongs to.
    number : int
        Its place among the image's levels. The finest is 0.
    """

    array: Array
    image: "Image" = field(repr=False, compare=False)
    number: int

    @property
    def scale(self) -> ome.Vector:
        """The distance between items along each axis. It raises as `Image.scale` does."""
        return self.image._placement(self.number, scale_only=True).scale

    @property
    def translation(self) -> ome.Vector:
        """Where the centre of the first item lies. It raises as `Image.scale` does."""
        return self.image._placement(self.number).translation


class Image:
    """An image or a label image at several resolutions, as `open` and `write` return it.

    ``image[k]`` is the array of level `k`, where 0 is the finest, and ``len(image)`` counts the levels.

    Parameters
    ----------
    group : Group
        The image's group.

    Attributes
    ----------
    group : Group
        The image's group, whose attributes hold all of its metadata as stored.
    version : str
        Its version of OME-Zarr, from ``"0.1"`` to ``"0.6"``, without any suffix.
    name : str or None
        Its name.
    channels : tuple of Channel
        How a viewer shows each channel. It is empty if the image does not say.
    label_metadata : dict or None
        The colours and properties of a label image, as stored. It is None for intensities.
    """

    def __init__(self, group: Group) -> None:
        self.group, attributes = group, group.metadata.attributes
        with naming(group._place.name):
            fields = ome.ome_part(attributes)
            if not (multiscales := ome.parse_objects(fields.get("multiscales"), "multiscales")):
                raise invalid("multiscales", "a list with an image in it", multiscales)
            first = multiscales[0]
            self.version = ome.version_of(attributes, first)
            self._multiscale = Multiscale(first, group.get_array)
        self.name: str | None = first["name"] if isinstance(first.get("name"), str) else None
        self.channels = ome.parse_channels(fields.get("omero", attributes.get("omero")))
        self.label_metadata: Document | None = fields.get("image-label", attributes.get("image-label"))

    def __repr__(self) -> str:
        axes = printable(" ".join(axis.name for axis in self.axes))
        return f"<Image {printable(self.group._place.name)} axes=({axes}) levels={len(self)}>"

    def __len__(self) -> int:
        return len(self._multiscale.paths)

    def __getitem__(self, level: int) -> Array:
        if not hasattr(level, "__index__"):
            raise TypeError(f"an image is indexed by its level's number, as in image[0][...], not by {level!r}")
        if not -len(self) <= level < len(self):
            raise IndexError(f"{self.group._place.name} has {len(self)} levels, so no level {level}")
        return self._multiscale.array(level)

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """All levels, from the finest to the coarsest."""
        arrays = parallel_map(self.__getitem__, range(len(self)), self.group._place.store.concurrency or 1)
        return tuple(Level(array, self, number) for number, array in enumerate(arrays))

    @property
    def axes(self) -> tuple[ome.Axis, ...]:
        """The name, type and unit of each axis. Before version 0.3 they are t, c, z, y and x."""
        with naming(self.group._place.name):
            return self._multiscale.axes

    @property
    def shape(self) -> Shape:
        """The shape of the finest level."""
        return self[0].shape

    @property
    def scale(self) -> ome.Vector:
        """The distance between the items of the finest level, along each axis.

        It raises `UnsupportedError` if the image is placed by more than scales and translations, such as a rotation.
        """
        return self._placement(0, scale_only=True).scale

    @property
    def translation(self) -> ome.Vector:
        """Where the centre of the finest level's first item lies. It raises as `scale` does."""
        return self._placement(0).translation

    def _placement(self, level: int, scale_only: bool = False) -> Placement:
        rank, array = len(self.axes), self[level]
        with naming(self.group._place.name):
            if array.ndim != rank:
                raise MetadataError(f"it has {rank} axes, and its array {array.basename!r} has {array.ndim}")
            return self._multiscale.placement(level, scale_only)

    def level_for(self, resolution: float | Mapping[str, float]) -> Level:
        """Find the coarsest level that still has a given resolution.

        Parameters
        ----------
        resolution : float or dict
            How far apart the items may be along every axis of space, or along the named axes, as in ``{"x": 2.0}``.
            Where even the finest level is coarser than that, a level has only to be no coarser than the finest.

        Returns
        -------
        Level

        Raises
        ------
        ValueError
            If a distance is not positive, or the image has no such axis.
        UnsupportedError
            If the image has no `scale`.
        """
        names = [axis.name for axis in self.axes]
        space = (axis.name for axis in self.axes if axis.type == "space")
        if isinstance(resolution, Sequence):
            raise TypeError(f'resolution is one number, or a dict such as {{"x": 2.0}}, not {resolution!r}')
        wanted = dict(resolution) if isinstance(resolution, Mapping) else dict.fromkeys(space, resolution)
        if not (wanted and wanted.keys() <= set(names) and all(spacing > 0 for spacing in wanted.values())):
            raise ValueError(f"resolution must be positive, for axes of space or among {names}: {resolution!r}")
        most = [max(wanted.get(name, math.inf), abs(finest)) for name, finest in zip(names, self.scale, strict=True)]
        fine_enough = (
            level
            for level in reversed(self.levels)
            if all(abs(scale) <= limit * (1 + _TOLERANCE) for scale, limit in zip(level.scale, most, strict=True))
        )
        return next(fine_enough, self.levels[0])

    @property
    def labels(self) -> "Mapping[str, Image]":
        """The label images by name."""
        if "labels" not in self.group:
            return {}
        return _labels(self.group.get_group("labels"))


class Members(Mapping[str, T], Generic[T]):
    """The groups at the paths that one group lists, each opened by `opener`."""

    def __init__(self, group: Group, paths: Sequence[str], opener: Callable[[Group], T]) -> None:
        self.group, self._paths, self._opener = group, dict.fromkeys(paths), opener

    def __getitem__(self, path: str) -> T:
        if path not in self._paths:
            raise NodeNotFoundError(f"{self.group._place.name} lists no {path!r}")
        return self._opener(self.group.get_group(path))

    def __contains__(self, path: object) -> bool:
        return path in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {printable(self.group._place.name)} of {len(self)}>"


class Series(Members[Image]):
    """A mapping of paths to images: the fields of view of a well, the labels of an image, a collection or a scene.

    It holds the paths that were listed when it was opened.

    Parameters
    ----------
    group : Group
        The group that holds the images. It is also the attribute `group`.
    paths : sequence of str
        Their paths from there.
    """

    def __init__(self, group: Group, paths: Sequence[str]) -> None:
        super().__init__(group, paths, Image)


class Plate(Members[Series]):
    """A mapping of paths, such as ``"A/1"``, to wells. A well is a `Series` of fields of view, such as ``"0"``.

    Parameters
    ----------
    group : Group
        The plate's group.

    Attributes
    ----------
    group : Group
        The plate's group, whose attributes hold all of its metadata as stored.
    rows, columns : tuple of str
        The names of all rows and all columns, including those without wells.
    name : str or None
        Its name.
    version : str
        Its version of OME-Zarr, without any suffix.
    """

    def __init__(self, group: Group) -> None:
        with naming(group._place.name):
            plate = as_object(ome.ome_part(group.metadata.attributes).get("plate"), "plate")
            self.version = ome.version_of(group.metadata.attributes, plate)
            self.rows, self.columns = ome.parse_names(plate, "rows"), ome.parse_names(plate, "columns")
            super().__init__(group, ome.parse_paths(plate, "wells"), _well)
        self.name: str | None = plate["name"] if isinstance(plate.get("name"), str) else None


def _well(group: Group) -> Series:
    with naming(group._place.name):
        well = as_object(ome.ome_part(group.metadata.attributes).get("well"), "well")
        return Series(group, ome.parse_paths(well, "images") if well else [])  # iohub's new wells state nothing


def _labels(group: Group) -> Series:
    with naming(group._place.name):
        listed = as_list(ome.ome_part(group.metadata.attributes).get("labels", []), "labels")
        return Series(group, [ome.parse_path(path, "each of labels") for path in listed])


def _collection(group: Group) -> Series:
    listing = group.get("OME")
    with naming(group._place.name):
        listed = ome.ome_part(listing.metadata.attributes).get("series") if listing is not None else None
        if listed is not None:
            return Series(group, [ome.parse_path(path, "each of series") for path in as_list(listed, "series")])
    numbered = map(str, range(_MOST_NUMBERED_IMAGES))
    return Series(group, list(itertools.takewhile(group.__contains__, numbered)))


def _scene(group: Group) -> Series:
    """The images that its transformations lead from or to."""
    with naming(group._place.name):
        scene = as_object(ome.ome_part(group.metadata.attributes).get("scene"), "scene")
        steps = ome.parse_objects(scene.get(TRANSFORMATIONS), TRANSFORMATIONS)
        ends = [end for step in steps for end in (step.get("input"), step.get("output")) if isinstance(end, dict)]
        return Series(group, [ome.parse_path(end["path"], "a path in the scene") for end in ends if end.get("path")])


_OPENERS: dict[str, Callable[[Group], Image | Plate | Series]] = {
    "plate": Plate,
    "multiscales": Image,
    "well": _well,
    "labels": _labels,
    "bioformats2raw.layout": _collection,
    "scene": _scene,
}


def open(
    store: Any,
    mode: str = "r",
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_consolidated: bool | str | None = None,
    **options: Unpack[OptionKeywords],
) -> Any:
    """Open an image, a plate or a series of images, of any version from 0.1 to 0.6.

    Parameters
    ----------
    store : store or Group
        A path, a URL, a zip or ``.ozx`` file, a store object, or an open group. An open group keeps its own mode and
        options, so it takes no other argument.
    mode : {"r", "r+"}
        ``"r+"`` allows writing, as `write_labels` needs.
    path : str, optional
        The path of the group within `store`.
    zarr_format : {2, 3}, optional
        Look only for a group of this format.
    storage_options : mapping, optional
        Settings for a store that is given as a URL.
    use_consolidated : bool or str, optional
        As for `open_group`.
    **options
        The options of the arrays, such as ``device``, as for `open_array`.

    Returns
    -------
    Image or Plate or Series
        An `Image` for an image or a label image, and a `Plate` for a plate. A `Series` for a well, a ``labels`` group,
        a bioformats2raw collection or a scene.

    Raises
    ------
    NodeNotFoundError
        If there is no group, or it is none of these.
    MetadataError
        If the list of levels or members is malformed, or a path in it leads out of the group.
    UnsupportedError
        If the version is a later one.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> _ = zg.ome.write("cells.ome.zarr", np.ones((64, 64), "uint8"), scale=(0.5, 0.5), levels=2)
    >>> image = zg.ome.open("cells.ome.zarr")
    >>> [(level.array.shape, level.scale) for level in image.levels]
    [((64, 64), (0.5, 0.5)), ((32, 32), (1.0, 1.0))]
    """
    if mode not in ("r", "r+"):
        raise ValueError(f'mode must be "r" or "r+", not {mode!r}; `write` creates an image')
    keywords: dict[str, Any] = {"path": path, "zarr_format": zarr_format, "storage_options": storage_options}
    keywords |= {"use_consolidated": use_consolidated, **options}
    if isinstance(store, Group) and (mode != "r" or any(value is not None for value in keywords.values())):
        raise TypeError("an open group keeps its own mode and options")
    group = store if isinstance(store, Group) else open_group(store, mode, **keywords)
    fields = ome.ome_part(group.metadata.attributes)
    if kind := next(filter(fields.__contains__, ome.KINDS), None):
        return _OPENERS[kind](group)
    raise NodeNotFoundError(f"{group._place.name} is a Zarr group, but no OME-Zarr image, plate, well or collection")
