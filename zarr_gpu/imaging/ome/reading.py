"""Opens images, labels and plates. Members are opened when they are first asked for."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, NodeNotFoundError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.reports import printable
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.metadata.fields import Document, as_list, as_object, invalid, naming
from zarr_gpu.tables import Shape
from zarr_gpu.threads import parallel_map

T = TypeVar("T")

# Stored scales are rounded, so a level is fine enough within this share of the wanted spacing.
_TOLERANCE = 1e-3
# A collection without a list of its images is probed for them, which must end even if a server answers every path.
_MOST_NUMBERED_IMAGES = 100_000


@dataclass(frozen=True)
class Level:
    """The centre of the item at `index` lies at `index * scale + translation`, in the units of the axes."""

    array: Array
    scale: ome.Vector
    translation: ome.Vector
    image: "Image" = field(repr=False, compare=False)


class Members(Mapping[str, T], Generic[T]):
    """The groups at some paths below one."""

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


class Image:
    """An image or a label image at several resolutions. `image[0]` is the array of the finest."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._arrays: dict[str, Array] = {}  # by path
        with naming(group._place.name):
            fields = ome.ome_part(group.metadata.attributes)
            if not (multiscales := ome.parse_objects(fields.get("multiscales"), "multiscales")):
                raise invalid("multiscales", "a list with an image in it", multiscales)
            first = multiscales[0]
            self.version = ome.version_of(group.metadata.attributes, first)
            self.axes = ome.parse_axes(first.get("axes"))
            self._datasets = _parse_datasets(first, len(self.axes))
        self.name: str | None = first["name"] if isinstance(first.get("name"), str) else None
        self.channels = ome.parse_channels(fields.get("omero"))
        #: Of a label image: its colours and properties as stored. None for intensities.
        self.label_metadata: Document | None = fields.get("image-label")

    def __repr__(self) -> str:
        axes = printable(" ".join(axis.name for axis in self.axes))
        return f"<Image {printable(self.group._place.name)} axes=({axes}) levels={len(self)}>"

    def __len__(self) -> int:
        return len(self._datasets)

    def __getitem__(self, level: int) -> Array:
        if not hasattr(level, "__index__"):
            raise TypeError(f"an image is indexed by its level's number, as in image[0][...], not by {level!r}")
        if not -len(self) <= level < len(self):
            raise IndexError(f"{self.group._place.name} has {len(self)} levels, so no level {level}")
        return self._array(self._datasets[level][0])

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """From the finest to the coarsest."""
        paths, places = zip(*self._datasets, strict=True)
        arrays = parallel_map(self._array, paths, self.group._place.store.concurrency or 1)
        return tuple(Level(array, at.scale, at.translation, self) for array, at in zip(arrays, places, strict=True))

    def _array(self, path: str) -> Array:
        array = self._arrays[path] if path in self._arrays else self.group.get_array(path)
        if array.ndim != len(self.axes):
            raise MetadataError(f"{array._place.name} has {array.ndim} axes, and its image has {len(self.axes)}")
        return self._arrays.setdefault(path, array)

    @property
    def shape(self) -> Shape:
        """Of the finest level."""
        return self[0].shape

    @property
    def scale(self) -> ome.Vector:
        """Of the finest level."""
        return self._datasets[0][1].scale

    @property
    def translation(self) -> ome.Vector:
        """Of the finest level."""
        return self._datasets[0][1].translation

    def level_for(self, resolution: float | Mapping[str, float]) -> Level:
        """The coarsest level whose items lie at most this far apart, along all of space or along the named axes.

        An axis along which even the finest level is coarser than that has only to be no coarser than there.
        """
        names = [axis.name for axis in self.axes]
        space = (axis.name for axis in self.axes if axis.type == "space")
        if isinstance(resolution, Sequence):
            raise TypeError(f'resolution is one number, or a dict such as {{"x": 2.0}}, not {resolution!r}')
        wanted = dict(resolution) if isinstance(resolution, Mapping) else dict.fromkeys(space, resolution)
        if not (wanted and wanted.keys() <= set(names) and all(spacing > 0 for spacing in wanted.values())):
            raise ValueError(f"resolution must be positive, for axes of space or among {names}: {resolution!r}")
        most = [max(wanted.get(name, math.inf), abs(finest)) for name, finest in zip(names, self.scale, strict=True)]
        return next(
            level
            for level in reversed(self.levels)
            if all(abs(scale) <= limit * (1 + _TOLERANCE) for scale, limit in zip(level.scale, most, strict=True))
        )

    @property
    def labels(self) -> "Mapping[str, Image]":
        """The label images by name."""
        if "labels" not in self.group:
            return {}
        return _labels(self.group.get_group("labels"))


def _parse_datasets(multiscale: Document, rank: int) -> list[tuple[str, ome.Placement]]:
    datasets = ome.parse_objects(multiscale.get("datasets"), "datasets")
    if not datasets:
        raise invalid("datasets", "a list of levels", datasets)
    common = ome.parse_placement(rank, multiscale.get("coordinateTransformations") or [])
    after = ome.placement_documents(common)
    return [
        (
            ome.parse_path(each.get("path"), "a level's path"),
            ome.parse_placement(rank, each.get("coordinateTransformations"), after),
        )
        for each in datasets
    ]


class Series(Members[Image]):
    """Images by path: the fields of view of a well, the labels of an image, or a bioformats2raw collection."""


def _labels(group: Group) -> Series:
    with naming(group._place.name):
        listed = as_list(ome.ome_part(group.metadata.attributes).get("labels", []), "labels")
        return Series(group, [ome.parse_path(path, "each of labels") for path in listed], Image)


def _well(group: Group) -> Series:
    with naming(group._place.name):
        well = as_object(ome.ome_part(group.metadata.attributes).get("well"), "well")
        return Series(group, ome.parse_paths(well, "images"), Image)


def _collection(group: Group) -> Series:
    listing = group.get("OME")
    with naming(group._place.name):
        listed = ome.ome_part(listing.metadata.attributes).get("series") if listing is not None else None
        if listed is not None:
            return Series(group, [ome.parse_path(path, "each of series") for path in as_list(listed, "series")], Image)
    numbered = map(str, range(_MOST_NUMBERED_IMAGES))
    return Series(group, list(itertools.takewhile(group.__contains__, numbered)), Image)


class Plate(Members[Series]):
    """Wells by path, such as "A/1". A well holds its fields of view by path, such as "0"."""

    def __init__(self, group: Group) -> None:
        with naming(group._place.name):
            fields = ome.ome_part(group.metadata.attributes)
            plate = as_object(fields.get("plate"), "plate")
            self.version = ome.version_of(group.metadata.attributes, plate)
            self.rows, self.columns = (
                tuple(
                    ome.parse_text(each.get("name"), f"a name in {key}")
                    for each in ome.parse_objects(plate.get(key), key)
                )
                for key in ("rows", "columns")
            )
            super().__init__(group, ome.parse_paths(plate, "wells"), _well)
        self.name: str | None = plate["name"] if isinstance(plate.get("name"), str) else None


# A plate from bioformats2raw has both keys, and is a plate.
_OPENERS: dict[str, Callable[[Group], Image | Plate | Series]] = {
    "plate": Plate,
    "multiscales": Image,
    "well": _well,
    "labels": _labels,
    "bioformats2raw.layout": _collection,
}


def open(store: Any, mode: str = "r", **keywords: Any) -> Any:
    """The `Image`, `Plate` or `Series` in a store or an open group. `keywords` are those of `open_group`."""
    if mode not in ("r", "r+"):
        raise ValueError(f'mode must be "r" or "r+", not {mode!r}; `write` creates an image')
    if isinstance(store, Group) and (keywords or mode != "r"):
        raise TypeError("an open group keeps its own mode and options")
    group = store if isinstance(store, Group) else open_group(store, mode, **keywords)
    with naming(group._place.name):
        fields = ome.ome_part(group.metadata.attributes)
    for key, opener in _OPENERS.items():
        if key in fields:
            return opener(group)
    raise NodeNotFoundError(f"{group._place.name} is a Zarr group, but no OME-Zarr image, plate, well or collection")
