"""Tells a node's metadata, chunks and members from the other files under its path, and deletes only the former."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import filterfalse, groupby

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import ANY_CHUNK
from zarr_gpu.engine.write.shards import stored_limit
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place, stored_array
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format, KeyEncoding
from zarr_gpu.metadata.parse import V2_ARRAY_FILE, V2_ATTRIBUTES_FILE, V2_CONSOLIDATED_FILE, V2_GROUP_FILE, V3_FILE
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.options import Options
from zarr_gpu.stores.base import ObjectTooLargeError, is_hidden
from zarr_gpu.stores.local import writer
from zarr_gpu.threads import parallel_map

NODE_FILES = (V3_FILE, V2_ARRAY_FILE, V2_GROUP_FILE)
ZARR_FILES = (*NODE_FILES, V2_ATTRIBUTES_FILE, V2_CONSOLIDATED_FILE)


def node_files_at(place: Place) -> list[str]:
    """Return the names of the metadata files that make `place` an array or a group, past any cache."""
    texts = place.store.uncached.read([place.prefix + file for file in NODE_FILES], MAX_METADATA_BYTES)
    return [file for file, text in zip(NODE_FILES, texts, strict=True) if text is not None]


@dataclass(frozen=True)
class Contents:
    """The objects under a place, by their keys from there. A folder's name is empty or ends in a slash."""

    place: Place
    chunks: list[str] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)  # files that are not Zarr's, and are never deleted
    hidden: list[str] = field(default_factory=list)  # temporary files that changes of its members have left
    arrays: list[str] = field(default_factory=list)  # the folders of those that have chunks

    def as_note(self, more_nodes: Iterable[str] = (), more_arrays: Iterable[str] = ()) -> Document:
        """Describe these objects and further nodes, so that `delete_leftovers` finds them without their metadata."""
        arrays = {*self.arrays, *more_arrays}
        return {
            "nodes": sorted({*map(_folder_of, self.documents), *more_nodes}),
            "arrays": sorted(arrays),
            "spared": [key for key in self.foreign if _may_be_chunk(key, arrays)],
        }

    def delete_root(self, durable: bool) -> None:
        """Delete the node's own metadata, after which there is no node at the place."""
        self._delete([key for key in self.documents if key in NODE_FILES], durable)

    def delete(self, durable: bool) -> None:
        """Delete the metadata and then the chunks, so that no array is seen in part. The place's folder stays."""
        delete = self._delete
        if self.place.store.uncached.holds_files:
            delete = partial(self._delete_on_disk, _folders_above(self.foreign) | {""})
        # Icechunk deletes no chunk of an array that is gone.
        parts = self.documents, self.chunks + self.hidden
        for keys in reversed(parts) if self.place.store.hides_outside_shape else parts:
            delete(keys, durable)

    def _delete(self, keys: Collection[str], durable: bool) -> None:
        if keys:
            self.place.store.delete([self.place.prefix + key for key in keys], durable)

    def _delete_on_disk(self, kept_folders: set[str], keys: Collection[str], durable: bool) -> None:
        """Delete whole folders where nothing in them stays. A link goes, and what it leads to stays."""
        stays = cache(lambda folder: not folder or (folder in kept_folders and not self.is_link(folder)))
        tree_of = {
            folder: next(filterfalse(stays, _folders_down_to(folder)), None) for folder in set(map(_folder_of, keys))
        }
        self._delete([key for key in keys if tree_of[_folder_of(key)] is None], durable)
        trees = sorted({tree for tree in tree_of.values() if tree is not None})
        last_of_parent = {_folder_of(tree[:-1]): tree for tree in trees}  # one sync serves all its entries
        for tree in trees:
            is_last = last_of_parent[_folder_of(tree[:-1])] == tree
            self.place.store.delete_tree(self.place.prefix + tree, durable and is_last)

    def is_link(self, folder: str) -> bool:
        return os.path.islink(f"{self.place.name}/{folder}".rstrip("/"))

    def foreign_files(self) -> list[str]:
        """Return the foreign files on a disk that lie in the place's folder itself, and not behind a link."""
        is_behind_link = cache(lambda folder: any(map(self.is_link, _folders_down_to(folder))))
        return [key for key in self.foreign if not is_behind_link(_folder_of(key))]


def _folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _folders_down_to(folder: str) -> Iterator[str]:
    """Yield the folders from the root, which is "", down to this one."""
    yield ""
    for slash in re.finditer("/", folder):
        yield folder[: slash.end()]


def _folders_above(keys: list[str]) -> set[str]:
    return {above for folder in set(map(_folder_of, keys)) for above in _folders_down_to(folder)}


def _may_be_chunk(key: str, arrays: Collection[str]) -> bool:
    return any(
        folder in arrays and ANY_CHUNK.fullmatch(key, len(folder)) for folder in _folders_down_to(_folder_of(key))
    )


def _listing(place: Place) -> tuple[list[str], list[str]]:
    """Return the keys that are not hidden, and the hidden ones that belong to members."""
    skipped = len(place.prefix)
    keys = [key[skipped:] for key in place.store.list_keys(place.prefix)]
    hidden = set(filter(is_hidden, keys))
    return [key for key in keys if key not in hidden], [key for key in hidden if not is_hidden(key.partition("/")[0])]


def delete_leftovers(place: Place, note: Document, durable: bool) -> None:
    """Delete what `Contents.as_note` has described. The note is untrusted, so it only filters a listing."""
    nodes, arrays, spared = (
        {str(each) for each in part} if isinstance(part := note.get(name), list) else set()
        for name in ("nodes", "arrays", "spared")
    )
    contents = Contents(place)
    for key in _listing(place)[0]:
        if _folder_of(key) in nodes and key.rpartition("/")[2] in ZARR_FILES:
            contents.documents.append(key)
        else:
            (contents.chunks if key not in spared and _may_be_chunk(key, arrays) else contents.foreign).append(key)
    contents.delete(durable)
    if place.store.uncached.holds_files and not contents.foreign:
        writer.prune(place.name, keep=is_hidden)


def survey(place: Place) -> Contents:
    """List everything under `place`, and sort it into metadata, chunks and other files."""
    keys, hidden = _listing(place)
    files: dict[str, set[str]] = {}
    for key in keys:
        if key.endswith(NODE_FILES) and (file := key.rpartition("/")[2]) in NODE_FILES:
            files.setdefault(_folder_of(key), set()).add(file)
    documents = {folder + file for folder in files for file in ZARR_FILES}
    contents = Contents(place, documents=[key for key in keys if key in documents], hidden=hidden)
    others = [key for key in keys if key not in documents]
    holders = list(_folders_above(others) & files.keys())
    forms = parallel_map(
        lambda folder: list(_chunk_key_forms(place.child(folder[:-1]), files[folder])),
        holders,
        place.store.concurrency or 1,
    )
    by_node = {folder: each for folder, each in zip(holders, forms, strict=True) if each}
    contents.arrays.extend(by_node)
    for folder, inside in groupby(others, _folder_of):
        rest = list(inside)
        for above in _folders_down_to(folder):
            for form in by_node.get(above, ()):
                checked = [(key, form.is_chunk(key[len(above) :])) for key in rest]
                contents.chunks.extend(key for key, is_chunk in checked if is_chunk)
                rest = [key for key, is_chunk in checked if not is_chunk]
        contents.foreign.extend(rest)
    return contents


class _ChunkKeys:
    """One form that an array's chunk keys may have. Without `context`, any key of that form is a chunk."""

    def __init__(self, pattern: re.Pattern[str], context: ArrayContext | None = None) -> None:
        self._pattern, self._context = pattern, context
        self._counts = context.metadata.grid.counts(context.metadata.shape) if context else ()

    def is_chunk(self, key: str) -> bool:
        """Return whether `key` is a chunk's. Outside the grid, "2024" may be a user's file or left by a shrink."""
        if not (match := self._pattern.fullmatch(key)):
            return False
        if self._context is None or all(map(int.__gt__, self._counts, map(int, match.groups()))):
            return True
        return _decodes(self._context, key)


def _decodes(context: ArrayContext, key: str) -> bool:
    """Return whether the object could be a chunk or a shard of the array."""
    shape = context.metadata.grid.largest_shape
    try:
        (data,) = context.store.read([context.prefix + key], stored_limit(context.layout, 0, shape))
        if data is not None and not context.layout.levels:
            context.layout.chain.decode(np.frombuffer(data, np.uint8), shape)
    except (CorruptChunkError, MetadataError, ObjectTooLargeError, UnsupportedError):
        return False
    return True


def _chunk_key_forms(place: Place, files: set[str]) -> Iterator[_ChunkKeys]:
    """Yield every form that the chunk keys of the array at `place` may have."""
    formats: dict[str, Format] = {V3_FILE: 3, V2_ARRAY_FILE: 2}
    for file in files & formats.keys():
        try:
            node = find_node(place, [formats[file]])
            if node is None or node.node_type == "group":
                continue
            context = stored_array(place, node, Options())
        except (MetadataError, UnsupportedError):
            yield _ChunkKeys(ANY_CHUNK)  # its metadata does not tell
            continue
        encoding, rank = context.metadata.key_encoding, len(context.metadata.shape)
        yield _ChunkKeys(encoding.pattern(rank), None if encoding.name == "default" else context)
        if encoding.separator == "/" and not place.store.uncached.holds_files:
            # fsspec lists a link to a folder of chunks as a file.
            yield from (
                _ChunkKeys(encoding.pattern(depth), context) for depth in range(encoding.name != "default", rank)
            )
        if may_have_nested_keys(context.metadata):
            yield _ChunkKeys(KeyEncoding("v2", "/").pattern(rank), context)
