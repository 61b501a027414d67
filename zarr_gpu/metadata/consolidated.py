"""Consolidated metadata: a copy of the metadata of every node below a group, in its `zarr.json` or in `.zmetadata`.

No specification covers the v2 form, so writers differ in what they put around the entries and in how they spell paths.
"""

from typing import Any, TypeAlias

from zarr_gpu.metadata import v2, v3
from zarr_gpu.metadata.departures import standardize
from zarr_gpu.metadata.fields import Document, as_object, invalid, naming, parse_json, required
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_ARRAY_FILE, V2_ATTRIBUTES_FILE, V2_GROUP_FILE, V3_FILE, file_of

#: Nodes by their path from a group. In a v2 copy that group is among them, with an empty path.
Nodes: TypeAlias = dict[str, NodeMetadata]

_V2_FILES = (V2_ARRAY_FILE, V2_GROUP_FILE, V2_ATTRIBUTES_FILE)
_INVALID_NAMES = {"", ".", ".."}


def _inner_path(key: str, field: str) -> str:
    path = key.removeprefix("./").removeprefix("/")
    if not _INVALID_NAMES.isdisjoint(path.split("/")):
        raise invalid(f"each key of {field}", "a path inside the group", key)
    return path


def _entry(value: Any, key: str, file: str) -> Document:
    """Return an entry in its standard form. Some writers give the file's text, in place of its parsed JSON."""
    if isinstance(value, str):
        value = parse_json(value.encode(errors="surrogatepass"), key[:200])
    if not isinstance(entry := standardize(value, file), dict):
        raise invalid(f"the entry {key[:200]!r}", "an object", value)
    return entry


def parse_v3(document: Document) -> Nodes:
    """Return the nodes in a group's `zarr.json`, which must have a copy."""
    nodes, field = {}, f"{v3.COPY_FIELD}.metadata"
    for key, value in as_object(document[v3.COPY_FIELD].get("metadata") or None, field).items():
        path = _inner_path(key, field)
        with naming(f"{v3.COPY_FIELD}, {path}"):
            nodes[path] = v3.parse_node(entry := _entry(value, key, V3_FILE))
        if entry["node_type"] == "group" and v3.has_copy(entry):  # a writer may nest what zarr-python flattens
            for name, node in parse_v3(entry).items():
                nodes.setdefault(f"{path}/{name}", node)
    return nodes


def parse_v2(document: Document) -> Nodes:
    """Return the nodes in a `.zmetadata` file. kerchunk's has no format number."""
    if document.get("zarr_consolidated_format", 1) not in (1, "1"):
        raise invalid("zarr_consolidated_format", "1", document["zarr_consolidated_format"])
    entries = {
        _inner_path(key, "metadata"): _entry(value, key, key)
        for key, value in as_object(required(document, "metadata"), "metadata").items()
        if key.rpartition("/")[2] in _V2_FILES
    }
    nodes = {}
    for key, entry in entries.items():
        path, slash, file = key.rpartition("/")
        if file == V2_ARRAY_FILE or (file == V2_GROUP_FILE and path + slash + V2_ARRAY_FILE not in entries):
            attributes = entries.get(path + slash + V2_ATTRIBUTES_FILE, {})
            with naming(key):
                nodes[path] = v2.parse_node("array" if file == V2_ARRAY_FILE else "group", entry, attributes)
    return nodes


def write(zarr_format: Format, document: Document, nodes: Nodes) -> Document:
    """Return `document` with a copy of `nodes` in place of the one that it has."""
    return _write_v3(document, nodes) if zarr_format == 3 else _write_v2(document, nodes)


def _write_v3(document: Document, nodes: Nodes) -> Document:
    """zarr-python expects the paths ordered by depth, and an empty copy in each group below."""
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
