"""xarray and OME-Zarr keep some things elsewhere in Zarr v3 than in v2, so a copy into v3 moves them."""

import base64
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.place import join
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.metadata.fields import Document

_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_OME_PARTS = ("multiscales", "plate", "well", "bioformats2raw.layout")
# Ordinary words, which are OME's only beside one of those parts, or in the group of that name below one.
_OME_COMPANIONS = ("omero", "image-label")
_OME_LISTS = {"labels": "labels", "OME": "series"}


def xarray_in_v3(attributes: Document, source: Any, keywords: Mapping[str, Any]) -> Document:
    """The names of the axes leave the attributes, and the value to be masked, which was the fill value, joins them."""
    if _XARRAY_NAMES not in attributes:
        return attributes
    moved = dict(attributes)
    if keywords.get("dimension_names") is not None or not source.shape:
        del moved[_XARRAY_NAMES]
    fill, kind = source.fill_value, source.dtype.kind
    if fill is not None and kind in "iuf" and fill == fill and keywords["dtype"] == source.dtype:
        moved["_FillValue"] = base64.b64encode(struct.pack("<d", fill)).decode() if kind == "f" else int(fill)
    return moved


def ome_in_v3(groups: Mapping[str, Document]) -> tuple[dict[str, Document], dict[str, list[str]]]:
    """The attributes of groups by path, as OME-Zarr 0.5 if they are 0.4; and the names of the axes of its arrays."""
    names = {path: axes for group, attributes in groups.items() for path, axes in _levels(group, attributes)}
    if not names or any(_is_older(attributes) for attributes in groups.values()):
        return dict(groups), {}
    return {path: _as_0_5(path, groups) for path in groups}, names


def _multiscales(attributes: Document) -> list[Document]:
    listed = attributes.get("multiscales")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _is_older(attributes: Document) -> bool:
    return any(each.get("version", "0.4") != "0.4" for each in _multiscales(attributes))


def _levels(group: str, attributes: Document) -> Iterator[tuple[str, list[str]]]:
    for multiscale in _multiscales(attributes):
        with suppress(MetadataError):  # another convention uses the same word
            axes = [axis.name for axis in ome.parse_axes(multiscale.get("axes"))]
            for dataset in ome.parse_objects(multiscale.get("datasets"), "datasets"):
                yield join(group, ome.parse_path(dataset.get("path"), "path")), axes


def _as_0_5(path: str, groups: Mapping[str, Document]) -> Document:
    attributes, (parent, _, name) = groups[path], path.rpartition("/")
    keys = [*_OME_PARTS, *_OME_COMPANIONS] if attributes.keys() & _OME_PARTS else []
    if name in _OME_LISTS and groups.get(parent, {}).keys() & _OME_PARTS:
        keys.append(_OME_LISTS[name])
    moved = {key: _without_version(value) for key, value in attributes.items() if key in keys}
    rest = {key: value for key, value in attributes.items() if key not in moved}
    return rest | ome.as_attributes("0.5", moved) if moved else attributes


def _without_version(part: Any) -> Any:
    if isinstance(part, list):
        return [_without_version(item) for item in part]
    return {key: value for key, value in part.items() if key != "version"} if isinstance(part, dict) else part
