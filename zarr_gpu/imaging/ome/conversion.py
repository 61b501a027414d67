"""Converts the attributes of a hierarchy to another version of OME-Zarr, for `copy`.

Each group is converted by itself. Other conventions use some of the same words, so a group that is not clearly
OME-Zarr keeps its attributes. A transformation that we cannot apply is carried over as it is.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, NodeNotFoundError, UnsupportedError
from zarr_gpu.hierarchy.place import Place, join
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.imaging.ome.multiscales import (
    INTRINSIC,
    SYSTEMS,
    TRANSFORMATIONS,
    Multiscale,
    dataset_document,
    joined,
    output_name,
)
from zarr_gpu.metadata.fields import Document, as_object, naming
from zarr_gpu.metadata.model import Format

#: By path: the attributes of groups, and the keywords with which the levels of images are created.
Converted: TypeAlias = tuple[dict[str, Document], dict[str, dict[str, Any]]]

# When only the Zarr format changes, the version becomes the first that has the new one.
_VERSION_FOR: dict[tuple[Format, Format], str] = {(2, 3): "0.5", (3, 2): "0.4"}
# Each of these is OME's if it is an object with the given key.
_PARTS = {"plate": "wells", "well": "images", "scene": TRANSFORMATIONS}
# Ordinary words, which are OME's only beside one of its parts, or in the group of that name below one.
_COMPANIONS, _LISTS = ("omero", "image-label"), {"labels": "labels", "OME": "series"}
# In a multiscale image of an earlier version, it keeps what only 0.6 can say, until the image is converted back.
_KEPT_FROM_0_6 = "ome-0.6"


def format_for_version(version: str | None, zarr_format: Format | None) -> Format | None:
    """The format of a copy for which the user has asked for either, both or neither."""
    if version is not None and zarr_format not in (None, ome.format_of(version)):
        raise ValueError(
            f"OME-Zarr {version} is Zarr v{ome.format_of(version)}, so zarr_format cannot be {zarr_format}"
        )
    return zarr_format if version is None else ome.format_of(version)


def convert(
    source: Place,
    groups: Mapping[str, Document],
    arrays: Mapping[str, Array],
    formats: tuple[Format, Format],
    version: str | None,
) -> Converted:
    """`formats` are those of the source and the copy. If a `version` is asked for, what cannot have it raises."""
    if (chosen := version or _VERSION_FOR.get(formats)) is None:
        return dict(groups), {}
    converted: dict[str, Document] = {}
    levels: dict[str, dict[str, Any]] = {}
    for path in sorted(groups):
        parent, _, name = path.rpartition("/")
        group = _Group(path, groups[path], arrays, chosen, is_asked=version is not None)
        try:
            with naming(source.child(path).name):
                attributes = group.converted(_LISTS.get(name) if parent in converted else None)
        except (MetadataError, UnsupportedError, NodeNotFoundError):
            if version is not None:
                raise
        else:
            if attributes is not None:
                converted[path] = attributes
                levels |= group.levels
    if version is not None and not converted:
        raise ValueError(f"{source.name} holds no OME-Zarr to convert to version {version}; ome.write makes an image")
    return {**groups, **converted}, levels


class _Group:
    """One group on its way to `version`."""

    def __init__(
        self, path: str, attributes: Document, arrays: Mapping[str, Array], version: str, is_asked: bool
    ) -> None:
        self._path, self._attributes, self._arrays = path, attributes, arrays
        self._version, self._is_asked = version, is_asked
        self.levels: dict[str, dict[str, Any]] = {}

    def converted(self, list_key: str | None) -> Document | None:
        """The new attributes, or None if it is no OME-Zarr. `list_key` is OME's because of where the group lies."""
        fields, rest = self._split(list_key)
        if not fields:
            return None
        ome.version_of(self._attributes, {})  # raises for a later one
        if "multiscales" in fields:
            listed = ome.parse_objects(fields["multiscales"], "multiscales")
            fields["multiscales"] = [self._stamped("multiscales", self._multiscale(each)) for each in listed]
        if isinstance(fields.get("plate"), dict):
            fields["plate"] = _with_indexes(fields["plate"])
        for key in "plate", "well", "image-label":
            if isinstance(fields.get(key), dict):
                fields[key] = self._stamped(key, fields[key])
        if isinstance(fields.get("omero"), dict):
            fields["omero"] = _without(fields["omero"], "version")
        if self._version == "0.6" and isinstance(scene := fields.get("scene"), dict):
            fields["scene"] = scene | _with_named_ends(scene)
        return rest | ome.as_attributes(self._version, fields)

    def _split(self, list_key: str | None) -> tuple[Document, Document]:
        """OME's fields, and the user's attributes."""
        attributes, fields = self._attributes, {}
        if ome.is_wrapped(attributes):
            if not attributes["ome"].keys() & {*ome.KINDS, *_LISTS.values()}:
                return {}, attributes
            fields, attributes = _without(attributes["ome"], "version"), _without(attributes, "ome")
            keys = [key for key in _COMPANIONS if "multiscales" in fields and key not in fields]
        else:
            keys = [key for key, part in attributes.items() if _is_part(key, part)]
            keys += [*(_COMPANIONS if keys else ()), *filter(None, [list_key])]
        return fields | {key: attributes[key] for key in attributes if key in keys}, _without(attributes, *keys)

    def _stamped(self, key: str, part: Document) -> Document:
        return _without(part, "version") | ome.own_version(self._version, key)

    def _array(self, path: str) -> Array:
        if (array := self._arrays.get(join(self._path, path))) is None:
            raise MetadataError(f"its level {path!r} is no array")
        return array

    def _multiscale(self, document: Document) -> Document:
        image = Multiscale(document, self._array)
        if not (self._is_asked or _is_clearly_ome(image, ome.version_of(self._attributes, document))):
            raise UnsupportedError("it may be of another convention")
        ome.version_of(self._attributes, document)  # raises for a later one
        for path in (join(self._path, path) for path in image.paths):
            if (array := self._arrays.get(path)) is not None and self._version == "0.4":
                self.levels[path] = {"dimension_separator": "/", "fill_value": array.fill_value}
            elif array is not None and array.ndim == len(image.axes):
                self.levels[path] = {"dimension_names": [axis.name for axis in image.axes]}
        return _in_0_6(image) if self._version == "0.6" else _before_0_6(image)


def _without(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}


def _is_part(key: str, part: Any) -> bool:
    if key == "multiscales":
        return isinstance(part, list) and any(isinstance(each, dict) and "datasets" in each for each in part)
    return key == "bioformats2raw.layout" or (key in _PARTS and isinstance(part, dict) and _PARTS[key] in part)


def _is_clearly_ome(image: Multiscale, version: str) -> bool:
    """Pyramids of maps have "multiscales" of version 0.1 too, but not with what OME-Zarr asked of its arrays then."""
    if version >= "0.4":
        return True
    if isinstance(axes := image.stated_axes, list):
        return all(isinstance(axis, str) for axis in axes)
    return image.array(0).ndim == len(ome.USUAL_AXES)


def _with_indexes(plate: Document) -> Document:
    """Before 0.4, a well has only its path."""
    with suppress(MetadataError):
        rows, columns = ({name: i for i, name in enumerate(ome.parse_names(plate, key))} for key in ("rows", "columns"))
        wells = []
        for well, path in zip(plate.get("wells", ()), ome.parse_paths(plate, "wells"), strict=True):
            row, _, column = path.partition("/")
            is_known = row in rows and column in columns
            wells.append(well | ({"rowIndex": rows[row], "columnIndex": columns[column]} if is_known else {}) | well)
        return plate | {"wells": wells}
    return plate


def _axes(image: Multiscale) -> list[Document]:
    """Those that are objects keep all their keys."""
    stated, plain = image.stated_axes, ome.axes_documents(image.axes)
    return plain if stated is None else [a if isinstance(a, dict) else b for a, b in zip(stated, plain, strict=True)]


def _before_0_6(image: Multiscale) -> Document:
    document, datasets = image.document, []
    for level, dataset in enumerate(image.datasets):
        steps = image.own_steps(level)
        if image.intrinsic or not steps:
            steps = [_without(step, "input", "output") for step in steps]
            with suppress(MetadataError, UnsupportedError):
                steps = image.own_placement(level).steps()
        datasets.append(dataset | {TRANSFORMATIONS: steps})
    if image.intrinsic:
        others = [system for system in document[SYSTEMS] if system is not image.intrinsic]
        kept = {"name": image.system, SYSTEMS: others} | _with_named_ends(document)
        is_plain = image.system == INTRINSIC and not others and not kept.get(TRANSFORMATIONS)
        document = _without(document, SYSTEMS, TRANSFORMATIONS) | ({} if is_plain else {_KEPT_FROM_0_6: kept})
    return document | {"axes": _axes(image), "datasets": datasets}


def _in_0_6(image: Multiscale) -> Document:
    """The steps that are common to all levels join each level's own, as far as they are scales and translations."""
    document, axes = image.document, _axes(image)
    kept = document if image.intrinsic else as_object(document.get(_KEPT_FROM_0_6), _KEPT_FROM_0_6)
    system = image.system or ome.parse_text(kept.get("name", INTRINSIC), f"the name in {_KEPT_FROM_0_6}")
    systems = ome.parse_objects(kept.get(SYSTEMS, []), SYSTEMS)
    systems = systems if image.intrinsic else [{"name": system, "axes": axes}, *systems]
    further = _with_named_ends(kept).get(TRANSFORMATIONS, [])
    levels, common = range(len(image.paths)), image.common_steps()
    steps = [[_without(step, "input", "output") for step in image.own_steps(level)] for level in levels]
    for level in levels:
        with suppress(MetadataError, UnsupportedError):
            steps[level] = image.own_placement(level).steps()
    if not any(map(output_name, common)):
        with suppress(MetadataError, UnsupportedError):
            steps, common = [image.placement(level).steps() for level in levels], []
    for name, chain in _by_output(common, system).items():
        output = chain[-1].get("output")
        systems = [*systems, {"name": name, "axes": output.get("axes", axes) if isinstance(output, dict) else axes}]
        further.append(joined([_without(step, "input", "output") for step in chain], {"name": system}, name))
    datasets = [each | dataset_document(image.paths[i], steps[i], system) for i, each in enumerate(image.datasets)]
    fields = {SYSTEMS: systems, "datasets": datasets} | ({TRANSFORMATIONS: further} if further else {})
    return _without(document, "axes", TRANSFORMATIONS, _KEPT_FROM_0_6) | fields


def _by_output(steps: list[Document], taken: str) -> dict[str, list[Document]]:
    """By the coordinate system that they lead to. Only SpatialData names any before 0.6."""
    chains: dict[str, list[Document]] = {}
    for step in steps:
        name = output_name(step)
        chains.setdefault(f"transformed {taken}" if name in (None, taken) else str(name), []).append(step)
    return chains


def _with_named_ends(holder: Document) -> Document:
    """Its list of transformations, if it has one. Drafts of 0.6 give an input or an output as a bare name."""
    steps = [
        step | {end: {"name": step[end]} for end in ("input", "output") if isinstance(step.get(end), str)}
        for step in ome.parse_objects(holder.get(TRANSFORMATIONS) or [], TRANSFORMATIONS)
    ]
    return {TRANSFORMATIONS: steps} if steps else {}
