"""What an array has in its store, found at a cost that follows what is stored and not the grid."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.shard_indexes import WholeIndexWalk
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.limits import MiB
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import ANY_VERSION, FOUND, WHOLE, Reader, Requests
from zarr_gpu.tables import Flags, Shape, Table, cut_by_weight

# Keys, chunks within shards, and bytes of shard indexes that are held at a time.
BATCH_KEYS, BATCH_CHUNKS, _BATCH_INDEX_BYTES = 4096, 1 << 16, 1 * MiB
# With more batches of keys than this, an array is not taken for sparse.
_SPARSE_BATCHES = 16
#: The name of a chunk, or of a folder of chunks, whatever the rank and the key encoding.
ANY_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


class Objects(NamedTuple):
    coordinates: Table  # in the grid of stored objects
    sizes: Table

    def take(self, rows: Any) -> "Objects":
        return Objects(self.coordinates[rows], self.sizes[rows])


def objects_among(stored: StoredArray, keys: Iterable[str]) -> Table:
    """The coordinates of those keys of a listing that a read of the array could ask for."""
    return sized_objects_among(stored, zip(keys, repeat(0))).coordinates


def sized_objects_among(stored: StoredArray, listed: Iterable[tuple[str, int]]) -> Objects:
    metadata, skipped = stored.metadata, len(stored.prefix)
    rank, counts = len(metadata.shape), metadata.grid.counts(metadata.shape)
    pattern, step = metadata.key_encoding.pattern(rank), -1 if metadata.key_encoding.name == "n5" else 1
    matches = ((pattern.fullmatch(key, skipped), size) for key, size in listed)
    rows = ((*map(int, match.groups()[::step]), size) for match, size in matches if match)
    table = np.array([row for row in rows if all(map(int.__gt__, counts, row))], np.int64).reshape(-1, rank + 1)
    return Objects(table[:, :-1], table[:, -1])


def all_objects(stored: StoredArray, with_sizes: bool) -> Iterator[Objects]:
    """In batches, for a caller that takes the others for absent. Raises where that might be wrong."""
    store, metadata, skipped = stored.store, stored.metadata, len(stored.prefix)
    document, has_document = stored.prefix + file_of(metadata.format, "array"), False
    pattern = metadata.key_encoding.pattern(len(metadata.shape))
    listing = store.list_sizes(stored.prefix) if with_sizes else zip(store.list_keys(stored.prefix), repeat(0))
    while listed := list(islice(listing, BATCH_KEYS)):
        others = [key for key, _ in listed if not pattern.fullmatch(key, skipped)]
        has_document = has_document or document in others
        if any(ANY_CHUNK.fullmatch(key, skipped) for key in others):  # such as a link that was not followed
            raise UnsupportedError(f"the listing of {stored.name} has a file where there may be a folder of chunks")
        yield sized_objects_among(stored, listed)
    if not has_document:
        raise UnsupportedError(f"the listing of {stored.name} lacks its document, so it may lack chunks too")


def occupancy(stored: StoredArray) -> Callable[[Selection], bool]:
    """From one listing, unless that is long: whether a selection that is not empty may touch any stored object."""
    tables, grid = [np.empty((0, len(stored.metadata.shape)), np.int64)], stored.metadata.grid
    try:
        for objects in all_objects(stored, with_sizes=False):
            tables.append(objects.coordinates)
            if len(tables) > _SPARSE_BATCHES:
                return lambda _: True
    except (UnsupportedError, StoreError):
        return lambda _: True
    found = np.concatenate(tables)

    def is_occupied(selection: Selection) -> bool:
        axes = range(found.shape[1])
        first, last = grid.chunks_at(
            np.array([[*map(selection.start_along, axes)], [selection.end_along(axis) - 1 for axis in axes]])
        )
        return bool(((found >= first) & (found <= last)).all(axis=1).any())

    return is_occupied


def stored_objects(stored: StoredArray, most_probes: int) -> Iterator[Objects]:
    """In batches, none empty. A store without listings is asked for each key of a grid of up to `most_probes`."""
    return (objects for objects in _listed(stored, most_probes) if len(objects.sizes))


def _listed(stored: StoredArray, most_probes: int) -> Iterator[Objects]:
    try:
        listing = stored.store.list_sizes(stored.prefix)
        listed = list(islice(listing, BATCH_KEYS))
    except (UnsupportedError, StoreError) as error:  # a public bucket may forbid listing
        counts = stored.metadata.grid.counts(stored.metadata.shape)
        if math.prod(counts) > most_probes:
            raise UnsupportedError(f"its {math.prod(counts):,} keys are too many to ask for, and {error}") from None
        yield from _probed(stored, counts)
        return
    while listed:
        yield sized_objects_among(stored, listed)
        _check_folders(stored, listed)
        listed = list(islice(listing, BATCH_KEYS))


def _check_folders(stored: StoredArray, listed: list[tuple[str, int]]) -> None:
    """Raises as a read would if a file, such as a link to nothing, is in the place of a folder of chunks."""
    rank, encoding = len(stored.metadata.shape), stored.metadata.key_encoding
    pattern, skipped = encoding.pattern(rank), len(stored.prefix)
    depth = encoding.keys(stored.prefix, np.zeros((1, rank), np.int64))[0].count("/")
    below = (key + "/0" * lacking for key, _ in listed if (lacking := depth - key.count("/")) > 0)
    if chunks := [key for key in below if pattern.fullmatch(key, skipped)]:
        stored.store.holds_any(chunks)


def _probed(stored: StoredArray, counts: Shape) -> Iterator[Objects]:
    total = math.prod(counts)
    for begin in range(0, total, BATCH_KEYS):
        numbers = np.arange(begin, min(begin + BATCH_KEYS, total))
        coordinates = np.column_stack(np.unravel_index(numbers, (*counts, 1)))[:, :-1]  # the rank may be 0
        nothing = np.zeros_like(numbers)
        requests = Requests(stored.keys(coordinates), numbers - begin, nothing, nothing)
        answers = stored.store.fetch(requests, np.empty(0, np.uint8))
        yield Objects(coordinates, answers.object_size).take(answers.status == FOUND)


@dataclass(frozen=True, eq=False)
class Spans:
    """Stored shards or chunks, a row each. All the spans of one batch of objects share `version` and `changed`."""

    keys: list[str]
    version: Table  # per key
    changed: Flags  # per key: replaced since it was first seen
    object: Table  # index into `keys`; sorted
    origins: Table  # positions in the array
    start: Table
    size: Table

    @classmethod
    def of(cls, stored: StoredArray, objects: Objects) -> "Spans":
        count, origins = len(objects.sizes), stored.metadata.grid.starts_of(objects.coordinates)
        per_key = stored.keys(objects.coordinates), np.full(count, ANY_VERSION), np.zeros(count, bool)
        return cls(*per_key, np.arange(count), origins, np.zeros(count, np.int64), objects.sizes)

    def take(self, rows: Any) -> "Spans":
        return replace(
            self, object=self.object[rows], origins=self.origins[rows], start=self.start[rows], size=self.size[rows]
        )


class BadIndex(NamedTuple):
    key: str
    depth: int  # 0 for the object's own, more for a shard within it
    origin: Table
    cause: str


def stored_chunks(stored: StoredArray, reader: Reader, spans: Spans, depth: int = 0) -> Iterator[Spans | BadIndex]:
    """Batches of the chunks that `spans` hold within the array's shape, by way of every level's indexes."""
    layout = stored.layout
    if not len(spans.object):
        return
    if depth == len(layout.levels):
        yield spans
        return
    level, grid = layout.levels[depth], layout.grids[depth]
    shapes = grid.shapes_of(grid.chunks_at(spans.origins)) // np.array(layout.grids[depth + 1].largest_shape, np.int64)
    for begin, end in cut_by_weight(level.index_bytes(shapes.prod(axis=1)), _BATCH_INDEX_BYTES):
        shards = spans.take(slice(begin, end))
        walk = _read_indexes(stored, reader, shards, depth, shapes[begin:end])
        for row, cause in walk.damage.items():
            yield BadIndex(shards.keys[shards.object[row]], depth, shards.origins[row], cause)
        for inner in _entries(stored, depth, shards, shapes[begin:end], walk.tables):
            yield from stored_chunks(stored, reader, inner, depth + 1)


def _read_indexes(stored: StoredArray, reader: Reader, shards: Spans, depth: int, shapes: Table) -> WholeIndexWalk:
    walk = WholeIndexWalk(stored, reader, shards.keys, shards.object)
    walk.version, walk.changed = shards.version, shards.changed
    walk.start[:], walk.size[:] = shards.start, shards.size if depth else WHOLE
    walk.descend(stored.layout.levels[depth], np.ones(len(shapes), bool), np.zeros(len(shapes), np.int64), shapes)
    return walk


def _entries(
    stored: StoredArray, depth: int, shards: Spans, shapes: Table, tables: dict[int, Table]
) -> Iterator[Spans]:
    """What the indexes of `shards` point to, in stored order within each batch."""
    if not tables:
        return
    rows, lengths = np.array(list(tables)), np.array([len(table) for table in tables.values()])
    joined, ends = np.concatenate(list(tables.values())), lengths.cumsum()
    inner_shape = stored.layout.grids[depth + 1].largest_shape
    for begin in range(0, len(joined), BATCH_CHUNKS):
        present = begin + np.flatnonzero(joined[begin : begin + BATCH_CHUNKS, 0] != ABSENT)
        owner = ends.searchsorted(present, "right")
        row, entry = rows[owner], present - (ends - lengths)[owner]
        inner = shards.take(row)
        for axis in reversed(stored.layout.levels[depth].axes):
            entry, place = np.divmod(entry, shapes[row, axis])
            inner.origins[:, axis] += place * inner_shape[axis]
        inner = replace(inner, start=inner.start + joined[present, 0], size=joined[present, 1])
        inner = inner.take((inner.origins < np.array(stored.metadata.shape, np.int64)).all(axis=1))
        yield inner.take(np.lexsort((inner.start, inner.object)))
