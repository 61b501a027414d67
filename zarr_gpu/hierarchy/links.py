"""Follows the links that hdmf-zarr writes in NWB files: https://hdmf-zarr.readthedocs.io/en/latest/storage.html.

A group lists its links in an attribute. Each has a `name`, the `path` of its target from the root of an NWB file, and
that file's `source`, which is "." for the link's own. A link has no objects of its own, so whatever works by listing a
store, such as deleting, never follows one. An array or group of the same name hides a link.
"""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from zarr_gpu.errors import MetadataError, NodeNotFoundError, StoreError, UnsupportedError
from zarr_gpu.hierarchy.creation import MAX_NAME_BYTES
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, Catalog, find_nodes, from_top
from zarr_gpu.hierarchy.place import Place, join, normal_path
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.local import LocalStore

# hdmf-zarr has used the first since 0.14, and prefers it where a group has both.
_ATTRIBUTES = ("_LINKS", "zarr_link")
# As many as Linux follows in one path.
MAX_LINKS = 40
# As much as the key of an object may have in S3.
_MAX_PATH_BYTES = 1024
# Real paths are read in one round of requests, and a long one only as far as it has nodes.
_LEVELS_PER_ROUND = 8
_BROKEN_LINK = (MetadataError, NodeNotFoundError, UnsupportedError)


class Target(NamedTuple):
    """A node and where it is stored."""

    place: Place
    node: NodeMetadata


class Link(NamedTuple):
    """One entry of a group's list of links."""

    group: Place
    entry: Document

    @property
    def place(self) -> Place:
        return self.group.child(self.entry["name"])


def links_in(node: NodeMetadata | None) -> dict[str, Document]:
    """Return a group's entries by name. One that has no valid name is left out, since no path leads to it."""
    if node is None or node.node_type != "group" or node.zarr_format == "n5":
        return {}
    entries = node.attributes.get(_attribute_of(node.attributes))
    return {entry["name"]: entry for entry in entries if _has_name(entry)} if isinstance(entries, list) else {}


def _attribute_of(attributes: Document) -> str:
    return _ATTRIBUTES[0] if _ATTRIBUTES[0] in attributes else _ATTRIBUTES[1]


def _has_name(entry: object) -> bool:
    name = entry.get("name") if isinstance(entry, dict) else None
    return bool(name) and _as_path(name) == name and "/" not in str(name)


def _as_path(value: object) -> str | None:
    """Return stored text as a normal path, or None if no store could hold a node there."""
    with suppress(ValueError):
        if isinstance(value, str) and len(value.encode()) <= _MAX_PATH_BYTES:
            path = normal_path(value)
            return path if all(len(name.encode()) <= MAX_NAME_BYTES for name in path.split("/")) else None
    return None


def with_links_changed(attributes: Document, changes: Mapping[str, Document | None]) -> Document:
    """Return a group's attributes with the entries of these names replaced, or removed for None."""
    if not isinstance(entries := attributes.get(key := _attribute_of(attributes)), list):
        return attributes
    changed = [changes.get(entry["name"], entry) if _has_name(entry) else entry for entry in entries]
    return attributes | {key: [entry for entry in changed if entry is not None]}


def _path_from(outer: Place, inner: Place) -> str | None:
    """Return the path from one place to another, or None if it is not inside. Their stores may start at any depth."""
    return inner.name[len(outer.name) + 1 :] if f"{inner.name}/".startswith(f"{outer.name}/") else None


def _in_store(store: Store, place: Place) -> Place:
    """Return the same place in the store that the user opened, with its cache and its settings, if it lies there."""
    path = _path_from(Place(store, ""), place)
    return place if path is None else Place(store, path)


def _is_file_root(node: NodeMetadata) -> bool:
    return ".specloc" in node.attributes or node.attributes.get("neurodata_type") == "NWBFile"


class LinkResolver:
    """Follows links for one call, and reads the metadata of each node once.

    `known` has nodes that need not be read. Others come from `catalog` if they lie in its group.
    """

    def __init__(self, formats: Sequence[Format], catalog: Catalog | None = None, known: Iterable[Target] = ()) -> None:
        self._formats, self._catalog = formats, catalog if catalog and catalog.is_used else None
        self._nodes: dict[str, NodeMetadata | None] = {place.name: node for place, node in known}
        self._links: dict[str, dict[str, Document]] = {}
        self._roots: dict[str, Place] = {}

    def _find(self, places: Sequence[Place]) -> list[NodeMetadata | None]:
        """Return the nodes at places that share a store."""
        for place in places:
            if self._catalog and (path := _path_from(self._catalog.root, place)) is not None:
                self._nodes.setdefault(place.name, self._catalog.nodes.get(path) if path else self._catalog.root_node)
        if unread := [place for place in places if place.name not in self._nodes]:
            self._nodes |= zip([place.name for place in unread], find_nodes(unread, self._formats), strict=True)
        return [self._nodes[place.name] for place in places]

    def first_link(self, start: Place, place: Place) -> Link | None:
        """Return the first link on the way from the group `start` down to `place`, which itself is not read."""
        groups, has_met_node = place.ancestors()[len(start.ancestors()) :], False
        for depth, group in enumerate(groups):
            if not depth % _LEVELS_PER_ROUND:
                found = any(self._find(groups[depth : depth + _LEVELS_PER_ROUND + 1]))
                if has_met_node and not found:
                    break
                has_met_node = found
            node, *member = self._find(groups[depth : depth + 2])
            if group.name not in self._links:
                self._links[group.name] = links_in(node)
            entry = self._links[group.name].get(place.relative_to(group).partition("/")[0])
            if entry and not any(member):
                return Link(group, entry)
        return None

    def resolve(self, start: Place, place: Place) -> Target | None:
        """Follow the links on the way from the group `start` to `place`, where no node is stored.

        Returns None if there are no links. Raises if one leads nowhere, in a cycle, or out of the store.
        """
        if (first := self.first_link(start, place)) is None:
            return None
        link: Link | None = first
        for _ in range(MAX_LINKS):
            if link is None:
                raise NodeNotFoundError(
                    f"{first.place.name} is a link, and there is no array or group at {place.name}, where it leads"
                )
            place = self.target_of(link).child(place.relative_to(link.place))
            if len(place.path) > len(first.place.path) + 2 * _MAX_PATH_BYTES:  # a cycle may lengthen the path
                break
            if node := self._find([place])[0]:
                return Target(_in_store(start.store, place), node)
            link = self.first_link(Place(place.store, ""), place)
        raise MetadataError(f"{first.place.name} is a link in a cycle, or in a chain of more than {MAX_LINKS} links")

    def leads_to_node(self, start: Place, place: Place) -> bool:
        """Tell whether `resolve` finds a node."""
        with suppress(*_BROKEN_LINK):
            return self.resolve(start, place) is not None
        return False

    def target_of(self, link: Link) -> Place:
        """Return the place that a link names, without looking at what is there."""
        root, source, path = self.root_of(link.group), link.entry.get("source"), link.entry.get("path")
        name = root.name.rpartition("/")[2]
        if source not in (None, "", ".", "./", name, f"../{name}", root.name):  # early releases named the file itself
            cause = f"is a link to {reprlib.repr(source)}, and links that leave the store are not followed"
            raise UnsupportedError(f"{link.place.name} {cause}")
        if (normal := _as_path(path)) is None:
            cause = f"is a link to {reprlib.repr(path)}, which is no path within the store"
            raise MetadataError(f"{link.place.name} {cause}")
        target = root.child(normal)
        if _path_from(target, link.group) is not None:
            raise MetadataError(f"{link.place.name} is a link to a group above it, which makes a cycle")
        return target

    def root_of(self, group: Place) -> Place:
        """Return where the paths of a group's links start: the NWB file around it, or else the outermost group."""
        if group.name not in self._roots:
            root, is_certain = self._climb(group)
            self._roots[group.name] = root if is_certain else self._climb(from_top(group))[0]
        return self._roots[group.name]

    def _climb(self, group: Place) -> tuple[Place, bool]:
        """Return the root within the group's store, and False if it may lie above where that store was opened."""
        root, line = group, [group, *reversed(group.ancestors())]
        for place, node in zip(line, self._find(line), strict=True):
            if node is None or node.node_type != "group":
                return root, True
            if _is_file_root(node):
                return place, True
            root = place
        return root, False

    def links_below(self, top: Place, groups: Nodes) -> Iterator[tuple[str, Link]]:
        """Yield the links of these groups, which are by path from `top`, with the path of each."""
        for path, node in groups.items():
            links = {join(path, name): Link(top.child(path), entry) for name, entry in links_in(node).items()}
            hiding = self._find([link.place for link in links.values()])
            yield from (item for item, other in zip(links.items(), hiding, strict=True) if other is None)

    def targets_below(self, top: Place, groups: Nodes) -> dict[str, Target]:
        """Return what the links of these groups lead to, by each link's path. Broken ones are left out."""
        targets = {}
        for path, link in self.links_below(top, groups):
            with suppress(*_BROKEN_LINK):
                if target := self.resolve(link.group, link.place):
                    targets[path] = target
        return targets


def find_linked(place: Place, zarr_format: Format | None) -> Target | None:
    """Follow the links on the way to a place where no node is stored. In a folder, the store's own name may be one."""
    whole = place
    if isinstance(store := place.store.uncached, LocalStore):
        folder = next(filter(os.path.isdir, [store.root, *store.root.parents]))
        whole = from_top(Place(LocalStore(folder), join(*store.root.relative_to(folder).parts, place.path)))
    resolver, top = LinkResolver([zarr_format] if zarr_format else ZARR_FORMATS), Place(whole.store, "")
    try:
        resolver.first_link(top, whole)
    except (MetadataError, StoreError):  # the groups above are no concern of a caller who did not mean a link
        return None
    target = resolver.resolve(top, whole)
    return target and target._replace(place=_in_store(place.store, target.place))


def relinked(source: Place, nodes: Nodes, copy: Place) -> dict[str, Target]:
    """Prepare `nodes`, which are all those at and below `source`, for being copied to `copy`.

    A link to one of them is made to lead to its copy. A link to an array elsewhere in the store becomes that array.
    """
    found = {path: Target(source.child(path), node) for path, node in nodes.items()}
    if not any(map(links_in, nodes.values())):
        return found
    before = LinkResolver([nodes[""].zarr_format], known=found.values())
    above = zip(copy.ancestors(), find_nodes(copy.ancestors(), ZARR_FORMATS), strict=True)
    planned = [Target(place, node or NodeMetadata(3, "group", {}, {})) for place, node in above]
    after = LinkResolver(ZARR_FORMATS, known=planned + [Target(copy.child(path), nodes[path]) for path in nodes])
    changes: dict[str, dict[str, Document | None]] = {}
    for path, link in before.links_below(source, nodes):
        group, _, name = path.rpartition("/")
        try:
            inner = _path_from(source, before.target_of(link))
        except _BROKEN_LINK:
            continue  # it is just as broken in the copy
        if inner is not None:
            new_path = _path_from(after.root_of(copy.child(group)), copy.child(inner))
            changes.setdefault(group, {})[name] = link.entry | {"source": ".", "path": f"/{new_path}"}
        elif (target := before.resolve(link.group, link.place)) and target.node.node_type == "array":
            found[path], changes.setdefault(group, {})[name] = target, None
        else:
            cause = f"is a link to a group outside {source.name}; copy a group that holds both"
            raise UnsupportedError(f"{link.place.name} {cause}")
    for group, entries in changes.items():
        node = replace(nodes[group], attributes=with_links_changed(nodes[group].attributes, entries))
        found[group] = Target(source.child(group), node)
    return found
