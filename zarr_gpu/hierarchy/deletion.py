"""Deletes a node's documents, chunks and members, and nothing else."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from zarr_gpu.engine.cache.chunk_cache import changing
from zarr_gpu.engine.deletions import note_deletion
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
from zarr_gpu.threads import core_count, parallel_map

NODE_FILES = (V3_FILE, V2_ARRAY_FILE, V2_GROUP_FILE)
ZARR_FILES = (*NODE_FILES, V2_ATTRIBUTES_FILE, V2_CONSOLIDATED_FILE)
# For an array whose document does not tell.
_ANY_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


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
        kept = {folder for key in self.foreign for folder in _folders_of(key)}
        with changing(self.place.name):
            self._delete(self.chunks, kept | {folder for key in self.documents for folder in _folders_of(key)}, durable)
        inner = [key for key in self.documents if "/" in key]
        self._delete(inner, kept | {""}, durable)
        self._delete([key for key in self.documents if key in ZARR_FILES and key not in NODE_FILES], {""}, durable)
        self._delete([key for key in self.documents if key in NODE_FILES], kept, durable)
        note_deletion(self.place.name)  # for the handles that were opened meanwhile

    def _delete(self, keys: list[str], kept_folders: set[str], durable: bool) -> None:
        """Takes whole folders where nothing in them stays. A link to a folder goes, and what it leads to stays."""
        store, prefix = self.place.store, self.place.prefix
        kept_folders = {folder for folder in kept_folders if not self._is_link(folder)}
        owners = [next((folder for folder in _folders_of(key) if folder not in kept_folders), None) for key in keys]
        for folder in sorted({folder for folder in owners if folder is not None}):
            store.delete_tree(prefix + folder, durable)
        if single := [prefix + key for key, folder in zip(keys, owners, strict=True) if folder is None]:
            with store.writing(durable) as writer:
                parallel_map(lambda key: writer.replace(key, None), single, store.concurrency or core_count())

    def _is_link(self, folder: str) -> bool:
        store = self.place.store.uncached
        return isinstance(store, LocalStore) and os.path.islink(store.root / self.place.path / folder)


def _folders_of(key: str) -> Iterator[str]:
    """The prefixes of a key, from the empty one."""
    yield ""
    for slash in re.finditer("/", key):
        yield key[: slash.end()]


def survey(place: Place) -> Contents:
    keys = [key[len(place.prefix) :] for key, _ in place.store.list_sizes(place.prefix)]
    files: dict[str, set[str]] = {}
    for key in keys:
        if (file := key.rpartition("/")[2]) in NODE_FILES:
            files.setdefault(key.removesuffix(file), set()).add(file)
    patterns = parallel_map(
        lambda folder: list(_chunk_patterns(place.child(folder[:-1]), files[folder])),
        list(files),
        place.store.concurrency or 1,
    )
    nodes = dict(zip(files, patterns, strict=True))
    contents = Contents(place, [], [], [])
    for key in keys:
        file = key.rpartition("/")[2]
        if file in ZARR_FILES and key.removesuffix(file) in nodes:
            contents.documents.append(key)
        elif any(chunk.fullmatch(key, len(folder)) for folder in _folders_of(key) for chunk in nodes.get(folder, ())):
            contents.chunks.append(key)
        else:
            contents.foreign.append(key)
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
            yield _ANY_CHUNK
            continue
        yield metadata.key_encoding.pattern(len(metadata.shape))
        if may_have_nested_keys(metadata):
            yield KeyEncoding("v2", "/").pattern(len(metadata.shape))
