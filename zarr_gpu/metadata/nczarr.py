"""What netCDF adds to Zarr v2: https://docs.unidata.ucar.edu/nug/current/nczarr_head.html.

Its keys are among the attributes; older versions put some in `.zarray`, and the oldest in upper case.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata.dtypes import native, parse_v2_dtype
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.fill import parse_fill
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata


def _section(name: str, *documents: Document) -> Document:
    for document in documents:
        for key in (name, name.upper()):
            if isinstance(section := document.get(key), dict):
                return section
    return {}


def dimension_names(node: NodeMetadata | ArrayMetadata) -> list[str] | None:
    """Return the last part of each of an array's references to dimensions. A scalar has none."""
    section = _section("_nczarr_array", node.attributes, node.document)
    references = section.get("dimension_references", section.get("dimrefs"))
    if not isinstance(references, list) or not all(isinstance(reference, str) for reference in references):
        return None
    return [reference.rpartition("/")[2] for reference in references]


def _types(attributes: Document) -> Document:
    types = _section("_nczarr_attr", attributes).get("types")
    return types if isinstance(types, dict) else {}


def typed_attribute(attributes: Document, name: str) -> Any:
    """Return an attribute, with its numbers as NumPy scalars of their declared type if they fit that type."""
    value, declared = attributes[name], _types(attributes).get(name)
    if not isinstance(declared, str) or declared[1:2] not in ("i", "u", "f"):
        return value
    items = value if isinstance(value, list) else [value]
    try:
        dtype = native(parse_v2_dtype(declared))
        typed = [item if item is None else parse_fill(item, dtype)[()] for item in items]
    except MetadataError:
        return value
    return typed if isinstance(value, list) else typed[0]


def retype_attributes(attributes: Document, changed: Mapping[str, Any]) -> None:
    """Declare the types of the changed attributes that are NumPy values, and leave netCDF to infer the others."""
    section = _section("_nczarr_attr", attributes)
    if not isinstance(types := section.get("types"), dict):
        return
    for name in [name for name in types if name not in attributes or name in changed]:
        del types[name]
    for name, value in changed.items():
        first = value[0] if isinstance(value, list | tuple) and len(set(map(type, value))) == 1 else value
        if isinstance(first, np.generic | np.ndarray) and first.dtype.kind in "iuf":
            types[name] = first.dtype.newbyteorder("<").str
