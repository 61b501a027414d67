"""Opens the store of a command line, and finds its nodes without stopping at one that is damaged."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.errors import MetadataError, NodeNotFoundError, StoreError, UnfinishedError, UnsupportedError, ZarrError
from zarr_gpu.hierarchy.census import every_node
from zarr_gpu.hierarchy.nodes import ALL_FORMATS, Catalog, find_nodes, find_with_catalog, walk
from zarr_gpu.hierarchy.place import Place, normal_path, stored_array, with_codecs_checked
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, marks_in
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.metadata.parse import check_group
from zarr_gpu.options import Options
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.resolve import open_store

_BAD_DOCUMENT = (MetadataError, UnsupportedError)
# Where there is no node, this many folders are searched for one to suggest.
_HINTED_FOLDERS = 20


def open_location(location: str, options: Mapping[str, Any], writable: bool = False) -> Store:
    """Open a store that the user named. An error never shows a credential."""
    if not location:
        raise ValueError("the name of the store is empty")
    try:
        return open_store(location, writable=writable, storage_options=options)
    except ZarrError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ImportError) as error:  # an option of the wrong type
        from zarr_gpu.stores.remote.secrets import describe

        cause = describe(error, options).partition(": ")[2]
        raise ValueError(f"cannot open {output.without_credentials(location)}: {cause}") from None


def place_of(arguments: argparse.Namespace) -> Place:
    """Return the place that STORE and --path name."""
    return Place(open_location(arguments.store, arguments.storage_option), normal_path(arguments.path))


def is_unfinished(metadata: NodeMetadata) -> bool:
    return bool(marks_in(metadata.attributes)) or APPENDING_KEY in metadata.attributes


@dataclass(frozen=True)
class Node:
    """An array or group that was found, or the error that kept it from being opened."""

    place: Place
    metadata: NodeMetadata  # an empty group where its metadata could not be read
    array: Array | None = None
    error: ZarrError | None = None  # why it cannot be opened


class Survey:
    """The nodes of a hierarchy, in `nodes` by their paths from the root, which is "". Parents come first.

    With `own_documents`, each node's own metadata is read, and consolidated metadata only helps to find the names.
    """

    def __init__(self, root: Place, max_depth: int | None = None, own_documents: bool = False) -> None:
        self._errors: dict[str, ZarrError] = {}
        self.catalog: Catalog | None = None
        self.catalog_error: ZarrError | None = None
        found = {"": self._find_root(root)}
        self.zarr_format = found[""].zarr_format
        if found[""].node_type == "group" and max_depth != 0:
            found |= self._members(root, None if max_depth is None else max_depth - 1, own_documents)
        if own_documents and self.catalog:
            found[""] = self._find([root], [self.zarr_format])[0] or found[""]
        self.nodes = {path: self._open(root.child(path), metadata) for path, metadata in found.items()}

    def _find_root(self, root: Place) -> NodeMetadata:
        for zarr_format in ALL_FORMATS:
            try:
                node, self.catalog = find_with_catalog(root, [zarr_format])
            except _BAD_DOCUMENT as error:
                node = self._find([root], [zarr_format])[0]
                if node is None:
                    raise
                self.catalog_error = None if root.path in self._errors else error
            if node is not None:
                return node
        raise NodeNotFoundError(f"{root.name}: there is no Zarr array or group here{_hint(root)}")

    def _members(self, root: Place, max_depth: int | None, own_documents: bool) -> dict[str, NodeMetadata]:
        if self.catalog and not own_documents:
            return self.catalog.walk(root, max_depth)
        if self.zarr_format == "n5" and self._errors:
            return {}
        try:
            if own_documents:
                nodes = every_node(root, NodeMetadata(self.zarr_format, "group", {}, {}), self.catalog, self._find)
                del nodes[""]
            else:
                nodes = walk(root, self.zarr_format, max_depth, self._find)
        except (UnsupportedError, UnfinishedError) as error:  # the store cannot be listed, or a member is absent
            self._errors.setdefault(root.path, error)
            return {}
        return dict(self._without_chunk_folders(root, nodes))

    def _without_chunk_folders(self, root: Place, nodes: dict[str, NodeMetadata]) -> Iterator[tuple[str, NodeMetadata]]:
        """Drop the chunk folders of an N5 array with damaged metadata, which would pass for groups."""
        for path, node in nodes.items():
            if self.zarr_format != "n5" or not any(up.path in self._errors for up in root.child(path).ancestors()):
                yield path, node

    def _find(self, places: Sequence[Place], formats: Sequence[Format]) -> list[NodeMetadata | None]:
        """Find nodes. One with bad metadata is taken for a group, so that what lies below it is still found."""
        try:
            return find_nodes(places, formats)
        except (MetadataError, UnsupportedError, StoreError) as error:
            if isinstance(error, StoreError) and places[0].store.concurrency:
                raise  # each further try would take all the retries of a remote store
            if len(places) == 1:
                self._errors[places[0].path] = error
                return [NodeMetadata(formats[0], "group", {}, {})]
        return self._find(places[: len(places) // 2], formats) + self._find(places[len(places) // 2 :], formats)

    def _open(self, place: Place, metadata: NodeMetadata) -> Node:
        if place.path in self._errors:
            return Node(place, metadata, error=self._errors[place.path])
        try:
            if metadata.node_type == "array":
                return Node(place, metadata, Array(with_codecs_checked(stored_array(place, metadata, Options()))))
            check_group(metadata, place.name)
        except _BAD_DOCUMENT as error:
            return Node(place, metadata, error=error)
        return Node(place, metadata)


def _hint(root: Place) -> str:
    """Suggest a node one folder down, where an archive often has its hierarchy."""
    with suppress(ZarrError, ValueError):
        folders = root.store.list_dir(root.prefix)[1][:_HINTED_FOLDERS]
        for name, node in zip(folders, find_nodes(list(map(root.child, folders)), ALL_FORMATS), strict=True):
            if node:
                return f", but there is one at {output.shell_command([f'--path={root.child(name).path}'])}"
    return ""


def one_array(arguments: argparse.Namespace) -> Array:
    """Return the array that was named, or the one with the most numbers in the group that was."""
    root = place_of(arguments)
    nodes = Survey(root).nodes
    if arrays := [node.array for node in nodes.values() if node.array is not None]:
        largest = max(arrays, key=lambda array: (array.dtype.kind not in "OSTU", array.size))
        if nodes[""].array is None and not arguments.json:
            output.note(f"taking {largest.path}, the largest array in this group; --path names another")
        return largest
    errors = (node.error for node in nodes.values() if node.error)
    raise next(errors, NodeNotFoundError(f"{root.name} is a group without an array"))
