"""Deletes a node's documents, chunks and members, and nothing else."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, filterfalse, groupby

from zarr_gpu.engine.cache.chunk_cache import changing
from zarr_gpu.engine.deletions import note_deletion
from zarr_gpu.engine.inventory import ANY_CHUNK
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata.model import Format, KeyEncoding
from zarr_gpu.metadata.parse import (
    V2_ARRAY_FILE,
    V2_ATTRIBUTES_FILE,
    V2_CONSOLIDATED_FILE,
    V2_GROUP_FILE,
    V3_FILE,
    parse_array,
)
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.threads import parallel_map

NODE_FILES = (V3_FILE, V2_ARRAY_FILE, V2_GROUP_FILE)
ZARR_FILES = (*NODE_FILES, V2_ATTRIBUTES_FILE, V2_CONSOLIDATED_FILE)


@dataclass(frozen=True)
class Contents:
    """The objects under a place, by key from there."""

    place: Place
    chunks: list[str]
    documents: list[str]
    foreign: list[str]

    @property
    def is_node(self) -> bool:
        return any(file in self.documents for file in NODE_FILES)

    def delete(self, durable: bool) -> None:
        """Documents go last and the outermost at the very end, so what an interruption leaves can be deleted again."""
        note_deletion(self.place.name)  # for the reads that are under way
        kept, on_disk = _folders_above(self.foreign), isinstance(self.place.store.uncached, LocalStore)
        # A disk takes a folder's documents last by itself.
        later = {key for key in self.documents if not on_disk or _folder_of(key) in kept}
        delete = partial(self._delete_on_disk, kept) if on_disk else self._delete
        with changing(self.place.name):
            delete([*self.chunks, *(key for key in self.documents if key not in later)], durable)
        nodes = {key for key in later if key.endswith(NODE_FILES)}
        for keys in (later - nodes, nodes.difference(NODE_FILES), nodes.intersection(NODE_FILES)):
            delete(keys, durable)
        note_deletion(self.place.name)  # for the handles that were opened meanwhile

    def _delete(self, keys: Collection[str], durable: bool) -> None:
        if keys:
            self.place.store.delete([self.place.prefix + key for key in keys], durable)

    def _delete_on_disk(self, kept_folders: set[str], keys: Collection[str], durable: bool) -> None:
        """Takes whole folders where nothing in them stays. A link to a folder goes, and what it leads to stays."""
        stays = cache(lambda folder: folder in kept_folders and not os.path.islink(self._on_disk(folder)))
        tree_of = {folder: next(filterfalse(stays, _line_to(folder)), None) for folder in set(map(_folder_of, keys))}
        trees = sorted({tree for tree in tree_of.values() if tree is not None})
        last_of_parent = {_folder_of(tree[:-1]): tree for tree in trees}  # one sync serves all its entries
        for tree in trees:
            is_last = last_of_parent[_folder_of(tree[:-1])] == tree
            self.place.store.delete_tree(self.place.prefix + tree, durable and is_last)
        if None in tree_of.values():
            self._delete([key for key in keys if tree_of[_folder_of(key)] is None], durable)

    def _on_disk(self, folder: str) -> str:
        return f"{self.place.store.uncached.name}/{self.place.prefix}{folder}".rstrip("/")


def _folder_of(key: str) -> str:
    """Empty, or with a slash at its end."""
    return key[: key.rfind("/") + 1]


def _line_to(folder: str) -> Iterator[str]:
    """The folders from the empty one down to this."""
    yield ""
    for slash in re.finditer("/", folder):
        yield folder[: slash.end()]


def _folders_above(keys: list[str]) -> set[str]:
    return {above for folder in set(map(_folder_of, keys)) for above in _line_to(folder)}


def survey(place: Place) -> Contents:
    skipped = len(place.prefix)
    keys = [key[skipped:] for key in place.store.list_keys(place.prefix)]
    files: dict[str, set[str]] = {}
    for key in keys:
        if key.endswith(NODE_FILES) and (file := key.rpartition("/")[2]) in NODE_FILES:
            files.setdefault(_folder_of(key), set()).add(file)
    documents = {folder + file for folder in files for file in ZARR_FILES}
    contents = Contents(place, [], [key for key in keys if key in documents], [])
    others = [key for key in keys if key not in documents]
    holders = list(_folders_above(others) & files.keys())
    patterns = parallel_map(
        lambda folder: [(pattern, len(folder)) for pattern in _chunk_patterns(place.child(folder[:-1]), files[folder])],
        holders,
        place.store.concurrency or 1,
    )
    by_node = dict(zip(holders, patterns, strict=True))
    for folder, inside in groupby(others, _folder_of):
        rest = list(inside)
        for pattern, start in (each for above in _line_to(folder) for each in by_node.get(above, ())):
            matches = [pattern.fullmatch(key, start) for key in rest]
            contents.chunks.extend(compress(rest, matches))
            rest = [key for key, match in zip(rest, matches, strict=True) if not match]
        contents.foreign.extend(rest)
    return contents


def _chunk_patterns(place: Place, files: set[str]) -> Iterator[re.Pattern[str]]:
    formats: dict[str, Format] = {V3_FILE: 3, V2_ARRAY_FILE: 2}
    for file in files & formats.keys():
        try:
            node = find_node(place, [formats[file]])
            if node is None or node.node_type == "group":
                continue
            metadata = parse_array(node, place.name)
        except (MetadataError, UnsupportedError):
            yield ANY_CHUNK  # its document does not tell
            continue
        yield metadata.key_encoding.pattern(len(metadata.shape))
        if may_have_nested_keys(metadata):
            yield KeyEncoding("v2", "/").pattern(len(metadata.shape))
