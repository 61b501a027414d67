"""Consolidated metadata: a copy of all the documents below a group, in its `zarr.json` or in `.zmetadata`."""

from typing import TypeAlias

from zarr_gpu.metadata import v2, v3
from zarr_gpu.metadata.fields import Document, as_object, invalid, naming, required
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_ARRAY_FILE, V2_ATTRIBUTES_FILE, V2_GROUP_FILE, file_of

#: By path from the group that holds the copy. In v2 that group is among them, with an empty path.
Nodes: TypeAlias = dict[str, NodeMetadata]

_NO_NAMES = {"", ".", ".."}


def _entries(value: object, field: str) -> Document:
    entries = as_object(value, field)
    for key, entry in entries.items():
        if not isinstance(entry, dict):
            raise invalid(f"{field}[{key[:200]!r}]", "an object", entry)
        if not _NO_NAMES.isdisjoint(key.split("/")):
            raise invalid(f"each key of {field}", "a path inside the group", key)
    return entries


def parse_v3(document: Document) -> Nodes:
    nodes = {}
    for path, entry in _entries(document[v3.COPY_FIELD].get("metadata"), f"{v3.COPY_FIELD}.metadata").items():
        with naming(f"{v3.COPY_FIELD}, {path}"):
            nodes[path] = v3.parse_node(entry)
        if entry["node_type"] == "group" and v3.has_copy(entry):  # a writer may nest what zarr-python flattens
            for name, node in parse_v3(entry).items():
                nodes.setdefault(f"{path}/{name}", node)
    return nodes


def parse_v2(document: Document) -> Nodes:
    if required(document, "zarr_consolidated_format") != 1:
        raise invalid("zarr_consolidated_format", "1", document["zarr_consolidated_format"])
    entries = _entries(required(document, "metadata"), "metadata")
    nodes = {}
    for key, entry in entries.items():
        path, slash, file = key.rpartition("/")
        if file == V2_ARRAY_FILE or (file == V2_GROUP_FILE and path + slash + V2_ARRAY_FILE not in entries):
            attributes = entries.get(path + slash + V2_ATTRIBUTES_FILE, {})
            with naming(key):
                nodes[path] = v2.parse_node("array" if file == V2_ARRAY_FILE else "group", entry, attributes)
    return nodes


def write(zarr_format: Format, document: Document, nodes: Nodes) -> Document:
    """`document` with a copy of `nodes` in place of the one it has."""
    return _write_v3(document, nodes) if zarr_format == 3 else _write_v2(document, nodes)


def _write_v3(document: Document, nodes: Nodes) -> Document:
    """zarr-python expects paths by depth, and an empty copy in each group below."""
    empty = {"kind": "inline", "must_understand": False, "metadata": {}}
    entries = {
        path: nodes[path].document | ({v3.COPY_FIELD: empty} if nodes[path].node_type == "group" else {})
        for path in sorted(filter(None, nodes), key=lambda path: (path.count("/"), path))
    }
    old = document[v3.COPY_FIELD] if v3.has_copy(document) else empty
    return document | {v3.COPY_FIELD: old | {"metadata": entries}}


def _write_v2(document: Document, nodes: Nodes) -> Document:
    entries = {}
    for path, node in sorted(nodes.items()):
        prefix = f"{path}/" if path else ""
        entries[prefix + file_of(2, node.node_type)] = node.document
        if node.attributes:
            entries[prefix + V2_ATTRIBUTES_FILE] = node.attributes
    return document | {"metadata": entries, "zarr_consolidated_format": 1}
