"""Finds arrays and groups, by their own metadata or by consolidated metadata, in few rounds of requests."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from zarr_gpu.engine.coherence import with_groups_around
from zarr_gpu.engine.context import deletion_count
from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.place import Place, join, read_documents
from zarr_gpu.limits import MAX_HIERARCHY_DEPTH
from zarr_gpu.metadata import consolidated, n5, v2, v3
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import Document, naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import (
    N5_FILE,
    V2_ARRAY_FILE,
    V2_ATTRIBUTES_FILE,
    V2_CONSOLIDATED_FILE,
    V2_GROUP_FILE,
    V3_FILE,
)
from zarr_gpu.stores.base import DOCUMENT_NAMES, DeniedError, Store, is_hidden
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.zip import ZipStore
from zarr_gpu.threads import parallel_map

# Where a folder has the documents of several formats, the first wins.
ZARR_FORMATS: tuple[Format, ...] = (3, 2)
ALL_FORMATS: tuple[Format, ...] = (*ZARR_FORMATS, "n5")


def find_node(place: Place, formats: Sequence[Format]) -> NodeMetadata | None:
    return find_nodes([place], formats)[0]


def find_nodes(places: Sequence[Place], formats: Sequence[Format]) -> list[NodeMetadata | None]:
    """Read the metadata at each of `places`, which share a store. Each format is tried where the earlier ones fail."""
    nodes = _READERS[formats[0]](places)
    if formats[1:] and None in nodes:
        others = iter(find_nodes([place for place, node in zip(places, nodes, strict=True) if not node], formats[1:]))
        return [node or next(others) for node in nodes]
    return nodes


def _read_v3(places: Sequence[Place]) -> list[NodeMetadata | None]:
    return list(map(_v3_node, places, read_documents(places, V3_FILE)))


def _v3_node(place: Place, document: Document | None) -> NodeMetadata | None:
    with naming(f"{place.name}/{V3_FILE}"):
        return None if document is None else v3.parse_node(document)


def _read_v2(places: Sequence[Place]) -> list[NodeMetadata | None]:
    """Most nodes are arrays, so `.zgroup` is asked for only where there is no `.zarray`."""
    documents = read_documents(places, V2_ARRAY_FILE, V2_ATTRIBUTES_FILE)
    arrays, attributes = documents[: len(places)], documents[len(places) :]
    others = [place for place, array in zip(places, arrays, strict=True) if array is None]
    groups = iter(read_documents(others, V2_GROUP_FILE))

    def node(place: Place, array: Document | None, attributes: Document | None) -> NodeMetadata | None:
        if (document := next(groups) if array is None else array) is None:
            return None
        with naming(f"{place.name}/{V2_GROUP_FILE if array is None else V2_ARRAY_FILE}"):
            return v2.parse_node("group" if array is None else "array", document, attributes or {})

    return list(map(node, places, arrays, attributes))


def _read_n5(places: Sequence[Place]) -> list[NodeMetadata | None]:
    return [None if document is None else n5.parse_node(document) for document in read_documents(places, N5_FILE)]


_READERS = {3: _read_v3, 2: _read_v2, "n5": _read_n5}


def from_top(place: Place) -> Place:
    """Return the same place in a store that starts at the outermost group, since a store may be opened at any depth."""
    store = place.store.uncached
    if isinstance(store, ZipStore):
        archive, folder = store.whole()
        return Place(archive, join(folder, place.path)) if folder else place
    if not isinstance(store, LocalStore):
        while (above := place.store.uncached.parent()) and _is_node(above[0]):
            place = Place(above[0], join(above[1], place.path))
        return place
    top = with_groups_around(store.name)[-1]
    return place if top == store.name else Place(LocalStore(top), join(store.name[len(top) :].strip("/"), place.path))


def _is_node(root: Store) -> bool:
    try:
        return root.holds_any([V3_FILE, V2_GROUP_FILE])
    except DeniedError:  # credentials for one prefix of a bucket
        return False


def find_member(place: Place, zarr_format: Format) -> NodeMetadata | None:
    node = find_node(place, [zarr_format])
    if node is None and zarr_format == "n5" and any(place.store.list_dir(place.prefix)):
        return n5.parse_node({})  # in N5 every folder is a group
    return node


def walk(
    group: Place,
    zarr_format: Format,
    max_depth: int | None = None,
    find: Callable[[Sequence[Place], Sequence[Format]], list[NodeMetadata | None]] = find_nodes,
) -> dict[str, NodeMetadata]:
    """Return the nodes below a group by relative path, parents first. Depth 0 is its direct members."""
    found: dict[str, NodeMetadata] = {}
    parents = [""]
    for depth in range(MAX_HIERARCHY_DEPTH):
        listings = parallel_map(lambda path: folders_in(group.child(path)), parents, group.store.concurrency or 1)
        paths = [join(parent, name) for parent, names in zip(parents, listings, strict=True) for name in names]
        nodes = find([group.child(path) for path in paths], [zarr_format])
        if zarr_format == "n5":
            nodes = [node or n5.parse_node({}) for node in nodes]
        level = {path: node for path, node in zip(paths, nodes, strict=True) if node}
        found |= level
        parents = [path for path, node in level.items() if node.node_type == "group"]
        if not parents or depth == max_depth:
            return found
        for path in parents:
            check_no_loop(group.child(path))
    raise MetadataError(f"{group.name}: groups nest deeper than the limit of {MAX_HIERARCHY_DEPTH}")


def check_no_loop(place: Place) -> None:
    if isinstance(store := place.store.uncached, LocalStore):
        folder = store.root / place.path
        if folder.is_symlink() and any(map(folder.samefile, folder.parents)):
            raise MetadataError(f"{place.name} is a link to a folder above it, so the hierarchy has no end")


def folders_in(place: Place) -> list[str]:
    """List the folders whose names a node could have."""
    names = sorted(place.store.list_dir(place.prefix)[1])
    return [name for name in names if name not in DOCUMENT_NAMES and name not in (".", "..") and not is_hidden(name)]


@dataclass(frozen=True, eq=False)
class Catalog:
    """The consolidated metadata that a group was opened with."""

    root: Place
    root_node: NodeMetadata
    nodes: Nodes
    deletions: int  # of this process, before it was read
    #: Whether the nodes' own metadata comes first, as it does in a folder, where it is about as quick to read.
    is_checked: bool = False

    @property
    def zarr_format(self) -> Format:
        return self.root_node.zarr_format

    def has(self, place: Place) -> bool:
        """Tell whether a place lies in the group, as the target of a link may not."""
        return place.prefix.startswith(self.root.prefix) and place.store == self.root.store

    def find(self, place: Place) -> NodeMetadata | None:
        return self.nodes.get(place.relative_to(self.root)) if self.is_used else find_node(place, [self.zarr_format])

    @cached_property
    def is_used(self) -> bool:
        """Whether nodes are taken from here. Even in a folder they are, if the members have chunks but no metadata."""
        if not self.is_checked:
            return True
        members = [self.root.child(path) for path in self._members.get("", ())]
        has_documents = any(find_node(place, [self.zarr_format]) for place in members)
        return not has_documents and any(os.path.isdir(place.name) for place in members)

    def walk(self, group: Place, max_depth: int | None) -> Nodes:
        """Return the nodes below a group, as the function `walk` does."""
        if not self.is_used:
            return walk(group, self.zarr_format, max_depth)
        start = len(prefix := group.prefix[len(self.root.prefix) :])
        found: Nodes = {}
        parents, depth = [prefix.removesuffix("/")], 0
        while parents and (max_depth is None or depth <= max_depth):
            level = {path: self.nodes[path] for parent in parents for path in self._members.get(parent, ())}
            found |= {path[start:]: node for path, node in level.items()} if start else level
            parents, depth = [path for path, node in level.items() if node.node_type == "group"], depth + 1
        return found

    @cached_property
    def _members(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for path in sorted(filter(None, self.nodes)):
            members.setdefault(path.rpartition("/")[0], []).append(path)
        return members


def find_with_catalog(
    place: Place, formats: Sequence[Format], v2_file: str = V2_CONSOLIDATED_FILE, is_optional: bool = False
) -> tuple[NodeMetadata | None, Catalog | None]:
    """Return the node at `place` and its consolidated metadata, or None for each that is not there.

    Consolidated metadata that cannot be parsed raises, unless it `is_optional` and the node has metadata of its own.
    """
    deletions = deletion_count()
    for zarr_format in formats:
        node = None
        try:
            nodes = _read_v2_copy(place, v2_file) if zarr_format == 2 else None
            root = nodes.get("") if nodes else None
            # An array's own metadata is as quick to read as a copy, and never stale.
            node = root if root and root.node_type == "group" else find_node(place, [zarr_format])
            if node and zarr_format == 3 and node.node_type == "group" and v3.has_copy(node.document):
                with naming(f"{place.name}/{V3_FILE}"):
                    nodes = consolidated.parse_v3(node.document)
        except MetadataError:
            if not is_optional or (node := node or find_node(place, [zarr_format])) is None:
                raise
            return node, None
        if is_optional and zarr_format == 2 and not nodes:
            nodes = None  # a v2 copy has at least its own group, unless it was made of another folder
        if node:
            return node, None if nodes is None else Catalog(place, node, nodes, deletions)
    return None, None


def _read_v2_copy(place: Place, file: str) -> Nodes | None:
    if (document := place.read(file)) is None:
        return None
    with naming(f"{place.name}/{file}"):
        return consolidated.parse_v2(document)
