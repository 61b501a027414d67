"""Checks and prepares the path of a new node: its name, what is already there, and the groups above it."""

import re
from collections.abc import Mapping
from typing import Any

from zarr_gpu.errors import NodeExistsError
from zarr_gpu.hierarchy.deletion import ZARR_FILES, Contents, node_files_at, survey
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node, find_nodes, from_top
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.staging import settle, stored_note
from zarr_gpu.limits import MAX_HIERARCHY_DEPTH
from zarr_gpu.metadata.fields import Document, as_object, to_json
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import N5_FILE, file_of, parse_array
from zarr_gpu.stores.base import is_hidden

# What file systems allow. It holds for every store, so that a hierarchy can be copied to a disk.
MAX_NAME_BYTES = 255
# The specification reserves all that starts with "__", but xarray stores an array without a name under such a one.
_RESERVED_IN_V3 = re.compile(r"\.+|__zarr.*", re.DOTALL)


class _TakenError(Exception):
    """Another writer has created the metadata file first."""


def group_node(zarr_format: Format, given_attributes: Mapping[str, Any] | None) -> NodeMetadata:
    """Return the metadata of a new group."""
    attributes = as_object(to_json(given_attributes, "attributes"), "attributes")
    v3 = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return NodeMetadata(zarr_format, "group", v3 if zarr_format == 3 else {"zarr_format": 2}, attributes)


def format_for(place: Place, zarr_format: Format | None) -> Format:
    """Return the format of a new node: the one asked for, or else that of the nearest group above it, or else 3."""
    if zarr_format is None:
        parents = [node for node in find_nodes(from_top(place).ancestors(), ZARR_FORMATS) if node]
        return parents[-1].zarr_format if parents else 3
    if zarr_format not in ZARR_FORMATS:
        raise ValueError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
    return zarr_format


def check_names(place: Place, zarr_format: Format) -> None:
    """Raise if a part of the path cannot name a node."""
    names = place.path.split("/")
    if len(names) > MAX_HIERARCHY_DEPTH:
        raise ValueError(f"a path has {len(names)} parts; the limit is {MAX_HIERARCHY_DEPTH}")
    for name in names:
        if name in (*ZARR_FILES, N5_FILE):
            raise ValueError(f"{name!r} is the name of a metadata file, so it cannot name an array or a group")
        if is_hidden(name):
            raise ValueError(f"{name!r} ends as the names of temporary files do, so it cannot name an array or a group")
        if zarr_format == 3 and _RESERVED_IN_V3.fullmatch(name):
            raise ValueError(f'{name!r} cannot name a node: Zarr v3 reserves "__zarr..." and names of periods alone')
        if len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(f"the name {name[:40]!r}... is longer than the limit of {MAX_NAME_BYTES} bytes")


def missing_parents(place: Place, likeliest: Format) -> list[Place]:
    """Return the places above `place` that have no group yet. Raise if one holds an array."""
    ancestors = place.ancestors()
    nodes = find_nodes(ancestors, (3, 2) if likeliest == 3 else (2, 3))
    for ancestor, node in zip(ancestors, nodes, strict=True):
        if node and node.node_type == "array":
            raise NodeExistsError(f"{ancestor.name} is an array, so it cannot hold {place.relative_to(ancestor)!r}")
    return [ancestor for ancestor, node in zip(ancestors, nodes, strict=True) if node is None]


def check_path(place: Place, nodes: Mapping[str, NodeMetadata], overwrite: bool) -> Contents:
    """Raise if something is in the way of `nodes`.

    Otherwise return what they would replace, and the other files that lie where their arrays go.
    """
    if node_files_at(place):
        if not overwrite:
            raise already_exists(place)
        contents = survey(place)
    elif overwrite:
        keys = (key for key in place.store.list_keys(place.prefix) if not is_hidden(key[len(place.prefix) :]))
        if first := next(keys, None):
            if node_files_at(place) or stored_note(place) is not None:  # another writer is at work
                return survey(place)
            raise NodeExistsError(f"{place.name} is no Zarr array or group, and is not overwritten: it holds {first!r}")
        return Contents(place)
    elif nodes[""].node_type == "array":
        contents = survey(place)
        if contents.documents:
            raise NodeExistsError(f"{place.name} cannot be an array: it holds other nodes ({contents.documents[0]!r})")
    else:  # a new group may hold older nodes, and much else
        contents, taken = Contents(place), set(place.store.list_dir(place.prefix)[1] if len(nodes) > 1 else ())
        for path, node in nodes.items():
            if path.partition("/")[0] in taken:
                contents.foreign.extend(
                    f"{path}/{key}" for key in check_path(place.child(path), {"": node}, False).foreign
                )
    for path, node in nodes.items() if contents.foreign else ():
        _check_no_clash(place, path, node, contents.foreign)
    return contents


def already_exists(place: Place) -> NodeExistsError:
    return NodeExistsError(f"{place.name} already holds an array or a group; overwrite=True replaces it")


def _check_no_clash(place: Place, path: str, node: NodeMetadata, keys: list[str]) -> None:
    """Raise if one of `keys` has the name of a chunk of the new array, which would read it and then replace it."""
    if node.node_type == "array":
        metadata, prefix = parse_array(node, place.child(path).name), f"{path}/" if path else ""
        pattern = metadata.key_encoding.pattern(len(metadata.shape))
        if clash := next((key for key in keys if key.startswith(prefix) and pattern.fullmatch(key, len(prefix))), None):
            raise NodeExistsError(
                f"{place.name} holds {clash!r}, which belongs to no array but has the name of a chunk"
            )


def settle_parents(place: Place, zarr_format: Format, durable: bool) -> None:
    """Raise if a parent is an array, and finish the replacement of any that is missing after an interruption."""
    for parent in missing_parents(place, zarr_format):
        settle(parent, durable)


def create_parents(place: Place, zarr_format: Format, durable: bool) -> None:
    """Create the missing groups above `place`. Other writers may do the same meanwhile."""
    for parent in missing_parents(place, zarr_format):
        if not claim(parent, group_node(zarr_format, {}), durable):
            other = find_node(parent, ZARR_FORMATS)
            if other is None or other.node_type == "array":
                raise already_exists(parent)


def claim(place: Place, node: NodeMetadata, durable: bool) -> bool:
    """Write the metadata file of a node that has only one. Return False if another writer was there first."""
    file = file_of(node.zarr_format, node.node_type)

    def if_absent(old: Document | None) -> Document:
        if old is not None:
            raise _TakenError
        return node.document

    try:
        place.update(file, if_absent, durable)
    except _TakenError:
        return False
    # A writer of another format or kind has claimed another file, and one that builds here holds the lease.
    if set(node_files_at(place)) - {file} or "nodes" in (stored_note(place) or {}):
        place.update(file, lambda _: None, durable)
        return False
    return True
