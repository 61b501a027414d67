"""Puts a new node in a store. Everything that can refuse it is checked before anything changes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from zarr_gpu.engine.turns import turn
from zarr_gpu.errors import NodeExistsError
from zarr_gpu.hierarchy.consolidation import refreshing_copies
from zarr_gpu.hierarchy.deletion import NODE_FILES, ZARR_FILES, Contents, survey
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node, find_nodes, from_top
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.limits import MAX_HIERARCHY_DEPTH, MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document, as_object
from zarr_gpu.metadata.json_text import dump_on_one_line, to_json
from zarr_gpu.metadata.model import ArrayMetadata, Format, NodeMetadata
from zarr_gpu.metadata.parse import N5_FILE, V2_ATTRIBUTES_FILE, file_of, parse_array
from zarr_gpu.threads import letting_go

# What file systems allow. It holds for every store, so that a hierarchy can be copied to a disk.
_MAX_NAME_BYTES = 255
# The specification reserves all that starts with "__", but xarray stores an array without a name under such a one.
_RESERVED_IN_V3 = re.compile(r"\.+|__zarr.*", re.DOTALL)


def group_node(zarr_format: Format, given_attributes: Mapping[str, Any] | None) -> NodeMetadata:
    attributes = as_object(to_json(given_attributes, "attributes"), "attributes")
    v3 = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return NodeMetadata(zarr_format, "group", v3 if zarr_format == 3 else {"zarr_format": 2}, attributes)


def format_for(place: Place, zarr_format: Format | None) -> Format:
    """Unless one is asked for, a new node takes the format of the nearest group above it."""
    if zarr_format is None:
        parents = [node for node in find_nodes(from_top(place).ancestors(), ZARR_FORMATS) if node]
        return parents[-1].zarr_format if parents else 3
    if zarr_format not in ZARR_FORMATS:
        raise ValueError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
    return zarr_format


@letting_go()
def create_node(place: Place, node: NodeMetadata, overwrite: bool, durable: bool) -> None:
    """Of several that create a node at once without `overwrite`, at most one succeeds."""
    _check_names(place, node.zarr_format)
    for document in (node.document, node.attributes):
        dump_on_one_line(document, place.name)
    with turn(place.store, place.path, to_delete=overwrite):
        parents = _missing_parents(place, node.zarr_format)
        old = _room_for(place, node, overwrite)
        with refreshing_copies(place, durable, members_too=True):
            for parent in parents:
                _create_parent(parent, node.zarr_format, durable)
            if old:
                old.delete(durable)
            _claim(place, node, durable)


def _check_names(place: Place, zarr_format: Format) -> None:
    names = place.path.split("/")
    if len(names) > MAX_HIERARCHY_DEPTH:
        raise ValueError(f"a path has {len(names)} parts; the limit is {MAX_HIERARCHY_DEPTH}")
    for name in names:
        if name in (*ZARR_FILES, N5_FILE):
            raise ValueError(f"{name!r} is the name of a metadata file, so it cannot name an array or a group")
        if zarr_format == 3 and _RESERVED_IN_V3.fullmatch(name):
            raise ValueError(f'{name!r} cannot name a node: Zarr v3 reserves "__zarr..." and names of periods alone')
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"the name {name[:40]!r}... is longer than the limit of {_MAX_NAME_BYTES} bytes")


def _missing_parents(place: Place, likeliest: Format) -> list[Place]:
    ancestors = place.ancestors()
    nodes = find_nodes(ancestors, (3, 2) if likeliest == 3 else (2, 3))
    for ancestor, node in zip(ancestors, nodes, strict=True):
        if node and node.node_type == "array":
            raise NodeExistsError(f"{ancestor.name} is an array, so it cannot hold {place.relative_to(ancestor)!r}")
    return [ancestor for ancestor, node in zip(ancestors, nodes, strict=True) if node is None]


def _room_for(place: Place, node: NodeMetadata, overwrite: bool) -> Contents | None:
    """What has to be deleted first."""
    if node_files_at(place):
        if not overwrite:
            raise _exists(place)
    elif overwrite:
        if first := next(iter(place.store.list_keys(place.prefix)), None):
            raise NodeExistsError(f"{place.name} is no Zarr array or group, and is not overwritten: it holds {first!r}")
        return None
    if node.node_type == "group":
        return survey(place) if overwrite else None
    contents = survey(place)
    if contents.documents and not overwrite:
        raise NodeExistsError(f"{place.name} cannot be an array: it holds other nodes ({contents.documents[0]!r})")
    if contents.foreign:
        _check_no_clash(place, parse_array(node, place.name), contents.foreign)
    return contents if overwrite else None


def node_files_at(place: Place) -> list[str]:
    texts = place.store.read([place.prefix + file for file in NODE_FILES], MAX_METADATA_BYTES)
    return [file for file, text in zip(NODE_FILES, texts, strict=True) if text is not None]


def _exists(place: Place) -> NodeExistsError:
    return NodeExistsError(f"{place.name} already holds an array or a group; overwrite=True replaces it")


def _check_no_clash(place: Place, metadata: ArrayMetadata, keys: Iterable[str]) -> None:
    """Such a file would be read as a chunk, and then replaced."""
    pattern = metadata.key_encoding.pattern(len(metadata.shape))
    if clash := next(filter(pattern.fullmatch, keys), None):
        raise NodeExistsError(f"{place.name} holds {clash!r}, which belongs to no array but has the name of a chunk")


def _create_parent(place: Place, zarr_format: Format, durable: bool) -> None:
    try:
        _claim(place, group_node(zarr_format, {}), durable)
    except NodeExistsError:
        rival = find_node(place, ZARR_FORMATS)
        if rival is None or rival.node_type == "array":
            raise


def _claim(place: Place, node: NodeMetadata, durable: bool) -> None:
    file = file_of(node.zarr_format, node.node_type)

    def if_absent(old: Document | None) -> Document:
        if old is not None:
            raise _exists(place)
        return node.document

    place.update(file, if_absent, durable)
    # A rival of another format or kind has claimed another file.
    if set(node_files_at(place)) - {file}:
        place.update(file, lambda _: None, durable)
        raise _exists(place)
    if node.zarr_format == 2 and node.attributes:
        place.update(V2_ATTRIBUTES_FILE, lambda old: (old or {}) | node.attributes, durable)
