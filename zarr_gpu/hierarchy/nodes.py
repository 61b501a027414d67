"""Finds nodes by their own documents or by consolidated metadata, in few rounds of requests."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zarr_gpu.engine.coherence import with_groups_around
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.deletions import deletion_count
from zarr_gpu.errors import MetadataError, ReadOnlyError, UnsupportedError
from zarr_gpu.hierarchy.place import Place, join, read_documents
from zarr_gpu.limits import MAX_HIERARCHY_DEPTH
from zarr_gpu.metadata import consolidated, n5, v2, v3
from zarr_gpu.metadata.consolidated import Nodes
from zarr_gpu.metadata.fields import Document, naming
from zarr_gpu.metadata.model import Format, KeyEncoding, NodeMetadata
from zarr_gpu.metadata.parse import (
    N5_FILE,
    V2_ARRAY_FILE,
    V2_ATTRIBUTES_FILE,
    V2_CONSOLIDATED_FILE,
    V2_GROUP_FILE,
    V3_FILE,
)
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.stores.base import DOCUMENT_NAMES, Answers, ByteRanges, DeniedError, Store, Writer, is_hidden
from zarr_gpu.stores.filling import Filling
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.zip import ZipStore
from zarr_gpu.tables import Bytes
from zarr_gpu.threads import parallel_map

_FLAT, _NESTED = KeyEncoding("v2", "."), KeyEncoding("v2", "/")


def with_actual_separator(context: ArrayContext) -> ArrayContext:
    if not may_have_nested_keys(context.metadata) or _is_undecided(context):
        return context
    try:
        encoding = _encoding_in_use(context)
    except UnsupportedError:  # the store cannot be listed
        return replace(context, store=_EitherSeparator(context))
    return (
        replace(context, metadata=replace(context.metadata, key_encoding=_NESTED)) if encoding is _NESTED else context
    )


def _is_undecided(context: ArrayContext) -> bool:
    return isinstance(context.store, _EitherSeparator) and context.store.prefix == context.prefix


def _encoding_in_use(context: ArrayContext) -> KeyEncoding:
    """The first chunk nearly always tells. Otherwise a listing is followed as far as its first chunk."""
    rank = len(context.metadata.shape)
    for encoding in (_FLAT, _NESTED):
        if context.store.holds_any(encoding.keys(context.prefix, np.zeros((1, rank), np.int64))):
            return encoding
    patterns = {encoding: encoding.pattern(rank) for encoding in (_FLAT, _NESTED)}
    for key in context.store.list_keys(context.prefix):
        for encoding, pattern in patterns.items():
            if pattern.fullmatch(key, len(context.prefix)):
                return encoding
    return _FLAT


class _EitherSeparator(Store):
    """Fetches one array's chunks by their flat keys. Both forms are looked for until a chunk has been seen."""

    def __init__(self, context: ArrayContext) -> None:
        self._origin = origin = context.store
        self.prefix, self._pattern = context.prefix, _FLAT.pattern(len(context.metadata.shape))
        self._separator: str | None = None
        self.concurrency, self.settles_versions = origin.concurrency, origin.settles_versions
        self.recheck_seconds = origin.recheck_seconds

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def identity(self) -> Hashable:
        return self._origin, self.prefix

    @property
    def uncached(self) -> Store:
        return self._origin.uncached

    def _is_chunk(self, key: str) -> bool:
        return key.startswith(self.prefix) and self._pattern.fullmatch(key, len(self.prefix)) is not None

    def _spelled(self, keys: Sequence[str], separator: str) -> list[str]:
        return [self.prefix + key.removeprefix(self.prefix).replace(".", separator) for key in keys]

    def fetch(self, requests: ByteRanges, buffer: Bytes, threads: int = 1) -> Answers:
        if not all(self._is_chunk(key) for key in requests.keys):
            return self._origin.fetch(requests, buffer, threads)
        in_use = (form for form in "./" if self._origin.holds_any(self._spelled(requests.keys, form)))
        if separator := self._separator or next(in_use, None):
            self._separator = separator
            return self._origin.fetch(replace(requests, keys=self._spelled(requests.keys, separator)), buffer, threads)
        filling = Filling(requests, buffer)
        for index in range(len(requests.keys)):
            filling.missing(index)
        return filling.answers()

    def forget(self, keys: Sequence[str]) -> None:
        self._origin.forget(self._spelled(keys, self._separator or "."))

    def read(self, keys: Sequence[str], limit_bytes: int) -> list[bytes | None]:
        return self._origin.read(keys, limit_bytes)

    def list_dir(self, prefix: str) -> tuple[list[str], list[str]]:
        return self._origin.list_dir(prefix)

    def list_sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return self._origin.list_sizes(prefix)

    def list_keys(self, prefix: str) -> Iterator[str]:
        return self._origin.list_keys(prefix)

    def writing(self, durable: bool = True) -> AbstractContextManager[Writer]:
        cause = "it has no dimension_separator, and its store cannot be listed to find which is in use"
        raise ReadOnlyError(f"{self.name}/{self.prefix}.zarray: the array cannot be written to, as {cause}")


# Where a folder has the documents of several formats, the first wins.
ZARR_FORMATS: tuple[Format, ...] = (3, 2)
ALL_FORMATS: tuple[Format, ...] = (*ZARR_FORMATS, "n5")


def find_node(place: Place, formats: Sequence[Format]) -> NodeMetadata | None:
    return find_nodes([place], formats)[0]


def find_nodes(places: Sequence[Place], formats: Sequence[Format]) -> list[NodeMetadata | None]:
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
    """Most nodes are arrays, so a group's document is asked for only where there is none."""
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
    """A store may have been opened at any depth: the same place, from the outermost group around it."""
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
    """The nodes below a group by relative path, parents first. Depth 0 is its direct members."""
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
    """Those whose names a node could have."""
    names = sorted(place.store.list_dir(place.prefix)[1])
    return [name for name in names if name not in DOCUMENT_NAMES and name not in (".", "..") and not is_hidden(name)]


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
