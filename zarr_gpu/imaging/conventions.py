"""xarray and OME-Zarr keep some things elsewhere in Zarr v3 than in v2, so a copy into the other moves them."""

import base64
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.place import join
from zarr_gpu.imaging.ome import metadata as ome
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document

#: By path: the attributes of groups, and the keywords with which the levels of images are created.
Converted: TypeAlias = tuple[dict[str, Document], dict[str, dict[str, Any]]]

_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_OME_PARTS = ("multiscales", "plate", "well", "bioformats2raw.layout")
# Ordinary words, which are OME's only beside one of those parts, or in the group of that name below one.
_OME_COMPANIONS = ("omero", "image-label")
_OME_VERSIONED = ("multiscales", "plate", "well", "image-label")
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


def xarray_in_v2(attributes: Document, keywords: Mapping[str, Any]) -> tuple[Document, dict[str, Any]]:
    """With the new keywords. In v2 xarray masks the fill value, so that is `_FillValue`, or none in place of 0."""
    names, dtype, fill = keywords.get("dimension_names"), np.dtype(keywords["dtype"]), keywords.get("fill_value")
    if names is None or len(names) != len(keywords["shape"]):
        return attributes, dict(keywords)
    moved = attributes | {_XARRAY_NAMES: list(names)}
    if "_FillValue" not in moved:
        return moved, {**keywords, "fill_value": fill or None}
    mark = moved.pop("_FillValue")
    try:
        return moved, {**keywords, "fill_value": _decoded_mark(mark, dtype)}
    except (ValueError, TypeError, struct.error):
        raise MetadataError(f"_FillValue {mark!r:.80} is not valid for {dtype}") from None


def xarray_scalars(arrays: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    """Keywords by path. In v2 even these need their names, which are none, if the arrays beside them have theirs."""
    datasets = {path.rpartition("/")[0] for path, array in arrays.items() if array.dimension_names}
    return {
        path: {"dimension_names": ()}
        for path, a in arrays.items()
        if not a.ndim and path.rpartition("/")[0] in datasets
    }


def _decoded_mark(mark: Any, dtype: DType) -> Any:
    if dtype.kind == "c" and isinstance(mark, list):
        return complex(*(_decoded_mark(part, np.dtype(float)) for part in mark))
    if dtype.kind in "fS" and isinstance(mark, str):
        data = base64.b64decode(mark, validate=True)
        return data if dtype.kind == "S" else struct.unpack("<d", data)[0]
    return mark


def ome_in_v2(groups: Mapping[str, Document], arrays: Mapping[str, Array]) -> Converted:
    """As OME-Zarr 0.4 if they are 0.5. Its levels have nested keys, and keep their fill value."""
    parts = {path: attributes["ome"] for path, attributes in groups.items() if "ome" in attributes}
    if not all(isinstance(part, dict) and part.get("version") == "0.5" for part in parts.values()):
        return dict(groups), {}
    paths = {level for path, part in parts.items() for level, _ in _levels(path, part)} & arrays.keys()
    moved = {path: _as_0_4(groups[path]) for path in parts}
    return {**groups, **moved}, {
        path: {"dimension_separator": "/", "fill_value": arrays[path].fill_value} for path in paths
    }


def _as_0_4(attributes: Document) -> Document:
    moved = {key: _with_version(part) if key in _OME_VERSIONED else part for key, part in attributes["ome"].items()}
    del moved["version"]
    return {key: value for key, value in attributes.items() if key != "ome"} | moved


def _with_version(part: Any) -> Any:
    if isinstance(part, list):
        return [_with_version(item) for item in part]
    return part | {"version": "0.4"} if isinstance(part, dict) else part


def ome_in_v3(groups: Mapping[str, Document], arrays: Mapping[str, Array]) -> Converted:
    """As OME-Zarr 0.5 if they are 0.4. Its levels name their axes."""
    names = {path: axes for group, attributes in groups.items() for path, axes in _levels(group, attributes)}
    if not names or any(_is_older(attributes) for attributes in groups.values()):
        return dict(groups), {}
    fitting = [path for path, axes in names.items() if path in arrays and len(axes) == arrays[path].ndim]
    named = {path: {"dimension_names": names[path]} for path in fitting}
    return {path: _as_0_5(path, groups) for path in groups}, named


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
