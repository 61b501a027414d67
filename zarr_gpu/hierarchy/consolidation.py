"""Writes consolidated metadata, and keeps every copy of a document up to date when it changes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from zarr_gpu.errors import NodeNotFoundError, ReadOnlyError
from zarr_gpu.hierarchy.nodes import find_node, find_nodes, from_top, walk
from zarr_gpu.hierarchy.place import Place, join, read_documents
from zarr_gpu.metadata import consolidated
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import Document, naming
from zarr_gpu.metadata.json_text import dump_document
from zarr_gpu.metadata.model import Format
from zarr_gpu.metadata.parse import V2_CONSOLIDATED_FILE, V3_FILE
from zarr_gpu.stores.base import DeniedError
from zarr_gpu.stores.local import LocalStore

_FILES: dict[Format, str] = {3: V3_FILE, 2: V2_CONSOLIDATED_FILE}


def consolidate(group: Place, zarr_format: Format, durable: bool) -> None:
    def change(document: Document | None) -> Document:
        root = find_node(group, [zarr_format])
        if root is None:
            raise NodeNotFoundError(f"{group.name} has been deleted")
        return consolidated.write(zarr_format, document or {}, {"": root} | walk(group, zarr_format))

    if zarr_format == 2:  # without reading the old copy, which may be damaged
        text = dump_document(change(None), f"{group.name}/{V2_CONSOLIDATED_FILE}", None)
        with group.store.writing(durable) as writer:
            writer.replace(group.prefix + V2_CONSOLIDATED_FILE, [text])
    else:
        group.update(V3_FILE, change, durable, indent=None)
    # A writer that was at work during the first walk has found no copy to refresh.
    group.update(_FILES[zarr_format], change, durable, indent=None)


@dataclass(frozen=True)
class _Copy:
    """A consolidated copy in `group` that covers `node`."""

    group: Place
    zarr_format: Format
    node: Place

    def parse(self, document: Document | None) -> Nodes | None:
        if document is None or (self.zarr_format == 3 and not consolidated.has_v3_copy(document)):
            return None
        with naming(f"{self.group.name}/{_FILES[self.zarr_format]}"):
            return consolidated.parse_v3(document) if self.zarr_format == 3 else consolidated.parse_v2(document)

    def can_be_written(self, opened: Place) -> bool:
        """Above where a remote store was opened, only a try tells whether its credentials may write."""
        store = self.group.store.uncached
        if isinstance(store, LocalStore):
            return os.access(store.root / self.group.path, os.W_OK)
        if opened.store.uncached.parent() and len(self.node.relative_to(self.group)) > len(opened.path):
            try:
                self.group.update(_FILES[self.zarr_format], lambda same: same, durable=False, indent=None)
            except DeniedError:
                return False
        return True

    def refresh(self, members_too: bool, durable: bool) -> None:
        """The nodes are read while the copy is held, so whichever writer comes last leaves the latest state."""

        def change(document: Document | None) -> Document | None:
            if document is None or (nodes := self.parse(document)) is None:
                return document
            return consolidated.write(self.zarr_format, document, self._refreshed(nodes, members_too))

        self.group.update(_FILES[self.zarr_format], change, durable, indent=None)

    def _refreshed(self, nodes: Nodes, members_too: bool) -> Nodes:
        path = self.node.relative_to(self.group)
        if members_too:
            below = f"{path}/" if path else ""
            nodes = {other: node for other, node in nodes.items() if not other.startswith(below)}
        line = [*self.node.ancestors()[len(self.group.ancestors()) + 1 :], self.node]
        is_member = True  # below a folder that is no group, a node is in the copy only if another writer put it there
        for place, node in zip(line, find_nodes(line, [self.zarr_format]), strict=True):
            name = place.relative_to(self.group)
            if node is None:
                is_member = False
                nodes.pop(name, None)
            elif is_member or name in nodes:
                nodes[name] = node
        if members_too and is_member and nodes[path].node_type == "group":
            nodes |= {join(path, name): node for name, node in walk(self.node, self.zarr_format).items()}
        return nodes


@contextmanager
def refreshing_copies(place: Place, durable: bool, members_too: bool = False) -> Iterator[None]:
    """Around a change of the node at `place`. Refuses beforehand if a copy could not be brought up to date."""
    for copy in _copies(place):
        if not copy.can_be_written(place):
            raise ReadOnlyError(
                f"{place.name} is in the consolidated metadata of {copy.group.name}, which is read-only"
            )
    try:
        yield
    finally:
        for copy in _copies(place):
            copy.refresh(members_too, durable)


def _copies(place: Place) -> list[_Copy]:
    """A v3 group's own document is not in its copy, but a v2 group's is."""
    node = from_top(place)
    copies = []
    for zarr_format, file in _FILES.items():
        groups = node.ancestors() if zarr_format == 3 else [*node.ancestors(), node]
        for group, (document,) in zip(groups, read_documents(groups, [file]), strict=True):
            if (copy := _Copy(group, zarr_format, node)).parse(document) is not None:
                copies.append(copy)
    return copies
