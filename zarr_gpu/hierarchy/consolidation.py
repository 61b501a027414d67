"""Writes consolidated metadata, and keeps it up to date in every group above a node that changes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from zarr_gpu.errors import NodeNotFoundError, ReadOnlyError
from zarr_gpu.hierarchy.nodes import find_node, find_nodes, from_top, walk
from zarr_gpu.hierarchy.place import Place, join, read_keys
from zarr_gpu.metadata import consolidated, v3
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import Document, dump_document, naming
from zarr_gpu.metadata.model import Format
from zarr_gpu.metadata.parse import V2_CONSOLIDATED_FILE, V3_FILE
from zarr_gpu.stores.base import DeniedError, is_hidden
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.threads import cleaning_up

_FILES: dict[Format, str] = {3: V3_FILE, 2: V2_CONSOLIDATED_FILE}

#: Each changed node, and whether what is below it may have changed too.
_Changes: TypeAlias = dict[Place, bool]


def consolidate(group: Place, zarr_format: Format, durable: bool) -> None:
    """Copy the metadata of every node below a group into one document."""

    def change(document: Document | None) -> Document:
        root = find_node(group, [zarr_format])
        if root is None:
            raise NodeNotFoundError(f"{group.name} has been deleted")
        return consolidated.write(zarr_format, document or {}, {"": root} | walk(group, zarr_format))

    if zarr_format == 2:  # without reading the old copy, which may be damaged
        text = dump_document(change(None), f"{group.name}/{V2_CONSOLIDATED_FILE}")
        with group.store.writing(durable) as writer:
            writer.replace(group.prefix + V2_CONSOLIDATED_FILE, [text])
    else:
        group.update(V3_FILE, change, durable)
    # A writer that was at work during the first walk has found no copy to refresh.
    group.update(_FILES[zarr_format], change, durable)


class _Copy(NamedTuple):
    """Where a group has its consolidated copy, if it has one."""

    group: Place
    zarr_format: Format

    @property
    def file(self) -> str:
        return _FILES[self.zarr_format]

    def parse(self, document: Document | None) -> Nodes | None:
        if document is None or (self.zarr_format == 3 and not v3.has_copy(document)):
            return None
        with naming(f"{self.group.name}/{self.file}"):
            return consolidated.parse_v3(document) if self.zarr_format == 3 else consolidated.parse_v2(document)

    def can_be_written(self, node: Place, opened: Place) -> bool:
        """Tell whether the copy can be rewritten. Above the URL that was opened, only an attempt shows that."""
        store = self.group.store.uncached
        if isinstance(store, LocalStore):
            return os.access(store.root / self.group.path, os.W_OK)
        if opened.store.uncached.parent() and len(node.relative_to(self.group)) > len(opened.path):
            try:
                self.group.update(self.file, lambda same: same, durable=False)
            except DeniedError:
                return False
        return True

    def refresh(self, changes: _Changes, durable: bool) -> None:
        """Rewrite the copy. The nodes are read while it is locked, so the last writer leaves the latest state."""

        def change(document: Document | None) -> Document | None:
            if document is None or (nodes := self.parse(document)) is None:
                return document
            return consolidated.write(self.zarr_format, document, self._refreshed(nodes, changes))

        self.group.update(self.file, change, durable)

    def _refreshed(self, nodes: Nodes, changes: _Changes) -> Nodes:
        lines = {node: [*node.ancestors()[len(self.group.ancestors()) + 1 :], node] for node in changes}
        places = list({place for line in lines.values() for place in line})
        found = dict(zip(places, find_nodes(places, [self.zarr_format]), strict=True))
        for changed, members_too in changes.items():
            path = changed.relative_to(self.group)
            if members_too:
                below = f"{path}/" if path else ""
                nodes = {other: node for other, node in nodes.items() if not other.startswith(below)}
            is_member = True  # below a folder that is no group, a node is in the copy only if another put it there
            for place in lines[changed]:
                name = place.relative_to(self.group)
                if (node := found[place]) is None:
                    is_member = False
                    nodes.pop(name, None)
                elif is_member or name in nodes:
                    nodes[name] = node
            if members_too and is_member and nodes[path].node_type == "group":
                nodes |= {join(path, name): node for name, node in walk(changed, self.zarr_format).items()}
        return nodes


def _existing(copies: Sequence[_Copy]) -> list[_Copy]:
    """Return those of the copies that exist. They share a store, and a damaged one raises."""
    documents = read_keys(copies[0].group.store, [copy.group.prefix + copy.file for copy in copies]) if copies else []
    return [copy for copy, document in zip(copies, documents, strict=True) if copy.parse(document) is not None]


class _Refresh:
    """The changes of nodes that have yet to be made in the consolidated metadata above them."""

    def __init__(self) -> None:
        self._changes: dict[_Copy, _Changes] = {}
        self._existing: set[_Copy] = set()

    def add(self, place: Place, members_too: bool) -> None:
        if is_hidden(place.path):
            return
        node = from_top(place)
        above = node.ancestors()  # a v3 group's own document is not in its copy, but a v2 group's is
        copies = [_Copy(group, 3) for group in above] + [_Copy(group, 2) for group in (*above, node)]
        for copy in _existing([copy for copy in copies if copy not in self._changes]):
            if not copy.can_be_written(node, place):
                cause = f"is in the consolidated metadata of {copy.group.name}, which is read-only"
                raise ReadOnlyError(f"{place.name} {cause}")
            self._existing.add(copy)
        for copy in copies:
            changes = self._changes.setdefault(copy, {})
            changes[node] = members_too or changes.get(node, False)

    def run(self, durable: bool) -> None:
        """Refresh the copies, including any that were made since the changes began."""
        for store in {copy.group.store for copy in self._changes}:
            copies = [copy for copy in self._changes if copy.group.store == store]
            new = _existing([copy for copy in copies if copy not in self._existing])
            for copy in copies:
                if copy in self._existing or copy in new:
                    copy.refresh(self._changes[copy], durable)


_refresh: ContextVar[_Refresh | None] = ContextVar("refresh", default=None)


@contextmanager
def refreshing_once(durable: bool) -> Iterator[_Refresh]:
    """Collect the changes of many nodes, so that each copy is rewritten once, when the context ends."""
    if refresh := _refresh.get():
        yield refresh
        return
    refresh = _Refresh()
    try:
        _refresh.set(refresh)
        yield refresh
        _refresh.set(None)
        refresh.run(durable)
    except BaseException:  # also from the refresh itself, which must not leave a copy stale
        _refresh.set(None)
        with cleaning_up():
            refresh.run(durable)
        raise


@contextmanager
def refreshing_copies(place: Place, durable: bool, members_too: bool = False) -> Iterator[None]:
    """Refresh the copies after a change of the node at `place`. Raises beforehand if one could not be refreshed."""
    with refreshing_once(durable) as refresh:
        refresh.add(place, members_too)
        yield
