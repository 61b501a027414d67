"""Opens a node, and looks its members up in consolidated metadata where that may be used."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from zarr_gpu.engine.deletions import deletion_count
from zarr_gpu.hierarchy.nodes import find_node, walk
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata import consolidated, v3
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import naming
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import V2_CONSOLIDATED_FILE, V3_FILE


@dataclass(frozen=True, eq=False)
class Catalog:
    """The consolidated copy that a group was opened with."""

    root: Place
    zarr_format: Format
    nodes: Nodes
    deletions: int  # of this process, before it was read
    #: In a folder, where they are about as quick to read, the nodes' own documents count wherever there are any.
    is_checked: bool = False

    def find(self, place: Place) -> NodeMetadata | None:
        return self.nodes.get(place.relative_to(self.root)) if self.is_used else find_node(place, [self.zarr_format])

    @cached_property
    def is_used(self) -> bool:
        """Some folders have the members' chunks, and the copy in place of their documents."""
        if not self.is_checked:
            return True
        members = [self.root.child(path) for path in self._members.get("", ())]
        has_documents = any(find_node(place, [self.zarr_format]) for place in members)
        return not has_documents and any(os.path.isdir(place.name) for place in members)

    def walk(self, group: Place, max_depth: int | None) -> Nodes:
        """As `nodes.walk`."""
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
    place: Place, formats: Sequence[Format], v2_file: str = V2_CONSOLIDATED_FILE
) -> tuple[NodeMetadata | None, Catalog | None]:
    deletions = deletion_count()
    for zarr_format in formats:
        catalog = _v2_catalog(place, v2_file, deletions) if zarr_format == 2 else None
        root = catalog.nodes.get("") if catalog else None
        # An array's own document is as quick to read as a copy, and never stale.
        node = root if root and root.node_type == "group" else find_node(place, [zarr_format])
        if node is None:
            continue
        if zarr_format == 3 and node.node_type == "group" and v3.has_copy(node.document):
            with naming(f"{place.name}/{V3_FILE}"):
                catalog = Catalog(place, 3, consolidated.parse_v3(node.document), deletions)
        return node, catalog
    return None, None


def _v2_catalog(place: Place, file: str, deletions: int) -> Catalog | None:
    if (document := place.read(file)) is None:
        return None
    with naming(f"{place.name}/{file}"):
        return Catalog(place, 2, consolidated.parse_v2(document), deletions)
