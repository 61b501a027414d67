"""What an array has in its store, found at a cost that follows what is stored and not the grid."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.shard_indexes import WholeIndexWalk
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.limits import MiB
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import ANY_VERSION, WHOLE, ByteRanges, Reader
from zarr_gpu.tables import VALID, Flags, Shape, Table, cut_by_weight
from zarr_gpu.tuning import tuning

# The bytes of shard indexes that are held at a time.
_BATCH_INDEX_BYTES = 1 * MiB
# With more batches of keys than this, an array is not taken for sparse.
_SPARSE_BATCHES = 16
#: The name of a chunk, or of a folder of chunks, whatever the rank and the key encoding.
ANY_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


class Objects(NamedTuple):
    coordinates: Table  # in the grid of stored objects
    sizes: Table

    def take(self, rows: Any) -> "Objects":
        return Objects(self.coordinates[rows], self.sizes[rows])


def objects_among(context: ArrayContext, keys: Iterable[str]) -> Table:
    """The coordinates of those keys of a listing that a read of the array could ask for."""
    return sized_objects_among(context, zip(keys, repeat(0))).coordinates


def sized_objects_among(context: ArrayContext, listed: Iterable[tuple[str, int]]) -> Objects:
    metadata, skipped = context.metadata, len(context.prefix)
    rank, counts = len(metadata.shape), metadata.grid.counts(metadata.shape)
    pattern, step = metadata.key_encoding.pattern(rank), -1 if metadata.key_encoding.name == "n5" else 1
    matches = ((pattern.fullmatch(key, skipped), size) for key, size in listed)
    rows = ((*map(int, match.groups()[::step]), size) for match, size in matches if match)
    table = np.array([row for row in rows if all(map(int.__gt__, counts, row))], np.int64).reshape(-1, rank + 1)
    return Objects(table[:, :-1], table[:, -1])


def all_objects(context: ArrayContext, with_sizes: bool) -> Iterator[Objects]:
    """In batches, for a caller that takes the others for absent. Raises where that might be wrong."""
    store, metadata, skipped = context.store, context.metadata, len(context.prefix)
    document, has_document = context.prefix + file_of(metadata.format, "array"), False
    pattern = metadata.key_encoding.pattern(len(metadata.shape))
    listing = store.list_sizes(context.prefix) if with_sizes else zip(store.list_keys(context.prefix), repeat(0))
    while listed := list(islice(listing, tuning.listed_keys)):
        others = [key for key, _ in listed if not pattern.fullmatch(key, skipped)]
        has_document = has_document or document in others
        if any(ANY_CHUNK.fullmatch(key, skipped) for key in others):  # such as a link that was not followed
            raise UnsupportedError(f"the listing of {context.name} has a file where there may be a folder of chunks")
        yield sized_objects_among(context, listed)
    if not has_document:
        raise UnsupportedError(f"the listing of {context.name} lacks its document, so it may lack chunks too")


def occupancy(context: ArrayContext) -> Callable[[Selection], bool]:
    """From one listing, unless that is long: whether a selection that is not empty may touch any stored object."""
    tables, grid = [np.empty((0, len(context.metadata.shape)), np.int64)], context.metadata.grid
    try:
        for objects in all_objects(context, with_sizes=False):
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


def stored_objects(context: ArrayContext, most_probes: int) -> Iterator[Objects]:
    """In batches, none empty. A store without listings is asked for each key of a grid of up to `most_probes`."""
    return (objects for objects in _listed(context, most_probes) if len(objects.sizes))


def _listed(context: ArrayContext, most_probes: int) -> Iterator[Objects]:
    try:
        listing = context.store.list_sizes(context.prefix)
        listed = list(islice(listing, tuning.listed_keys))
    except (UnsupportedError, StoreError) as error:  # a public bucket may forbid listing
        counts = context.metadata.grid.counts(context.metadata.shape)
        if math.prod(counts) > most_probes:
            raise UnsupportedError(f"its {math.prod(counts):,} keys are too many to ask for, and {error}") from None
        yield from _probed(context, counts)
        return
    while listed:
        yield sized_objects_among(context, listed)
        _check_folders(context, listed)
        listed = list(islice(listing, tuning.listed_keys))


def _check_folders(context: ArrayContext, listed: list[tuple[str, int]]) -> None:
    """Raises as a read would if a file, such as a link to nothing, is in the place of a folder of chunks."""
    rank, encoding = len(context.metadata.shape), context.metadata.key_encoding
    pattern, skipped = encoding.pattern(rank), len(context.prefix)
    depth = encoding.keys(context.prefix, np.zeros((1, rank), np.int64))[0].count("/")
    below = (key + "/0" * lacking for key, _ in listed if (lacking := depth - key.count("/")) > 0)
    if chunks := [key for key in below if pattern.fullmatch(key, skipped)]:
        context.store.holds_any(chunks)


def _probed(context: ArrayContext, counts: Shape) -> Iterator[Objects]:
    total = math.prod(counts)
    for begin in range(0, total, tuning.listed_keys):
        numbers = np.arange(begin, min(begin + tuning.listed_keys, total))
        coordinates = np.column_stack(np.unravel_index(numbers, (*counts, 1)))[:, :-1]  # the rank may be 0
        nothing = np.zeros_like(numbers)
        requests = ByteRanges(context.keys(coordinates), numbers - begin, nothing, nothing)
        answers = context.store.fetch(requests, np.empty(0, np.uint8))
        yield Objects(coordinates, answers.object_size).take(answers.status == VALID)


@dataclass(frozen=True, eq=False)
class StoredRanges:
    """Stored shards or chunks, a row each. All the ranges of one batch of objects share `version` and `changed`."""

    keys: list[str]
    version: Table  # per key
    changed: Flags  # per key: replaced since it was first seen
    object: Table  # index into `keys`; sorted
    origins: Table  # positions in the array
    start: Table
    size: Table

    @classmethod
    def of(cls, context: ArrayContext, objects: Objects) -> "StoredRanges":
        count, origins = len(objects.sizes), context.metadata.grid.starts_of(objects.coordinates)
        per_key = context.keys(objects.coordinates), np.full(count, ANY_VERSION), np.zeros(count, bool)
        return cls(*per_key, np.arange(count), origins, np.zeros(count, np.int64), objects.sizes)

    def take(self, rows: Any) -> "StoredRanges":
        return replace(
            self, object=self.object[rows], origins=self.origins[rows], start=self.start[rows], size=self.size[rows]
        )


class BadIndex(NamedTuple):
    key: str
    depth: int  # 0 for the object's own, more for a shard within it
    origin: Table
    cause: str


def stored_chunks(
    context: ArrayContext, reader: Reader, ranges: StoredRanges, depth: int = 0
) -> Iterator[StoredRanges | BadIndex]:
    """Batches of the chunks that `ranges` hold within the array's shape, by way of every level's indexes."""
    layout = context.layout
    if not len(ranges.object):
        return
    if depth == len(layout.levels):
        yield ranges
        return
    level, grid = layout.levels[depth], layout.grids[depth]
    shapes = grid.shapes_of(grid.chunks_at(ranges.origins)) // np.array(layout.grids[depth + 1].largest_shape, np.int64)
    for begin, end in cut_by_weight(level.index_bytes(shapes.prod(axis=1)), _BATCH_INDEX_BYTES):
        shards = ranges.take(slice(begin, end))
        walk = _read_indexes(context, reader, shards, depth, shapes[begin:end])
        for row, cause in walk.damage.items():
            yield BadIndex(shards.keys[shards.object[row]], depth, shards.origins[row], cause)
        for inner in _entries(context, depth, shards, shapes[begin:end], walk.tables):
            yield from stored_chunks(context, reader, inner, depth + 1)


def _read_indexes(
    context: ArrayContext, reader: Reader, shards: StoredRanges, depth: int, shapes: Table
) -> WholeIndexWalk:
    walk = WholeIndexWalk(context, reader, shards.keys, shards.object)
    walk.version, walk.changed = shards.version, shards.changed
    walk.start[:], walk.size[:] = shards.start, shards.size if depth else WHOLE
    walk.descend(context.layout.levels[depth], np.ones(len(shapes), bool), np.zeros(len(shapes), np.int64), shapes)
    return walk


def _entries(
    context: ArrayContext, depth: int, shards: StoredRanges, shapes: Table, tables: dict[int, Table]
) -> Iterator[StoredRanges]:
    """What the indexes of `shards` point to, in stored order within each batch."""
    if not tables:
        return
    rows, lengths = np.array(list(tables)), np.array([len(table) for table in tables.values()])
    joined, ends = np.concatenate(list(tables.values())), lengths.cumsum()
    inner_shape = context.layout.grids[depth + 1].largest_shape
    for begin in range(0, len(joined), tuning.listed_chunks):
        present = begin + np.flatnonzero(joined[begin : begin + tuning.listed_chunks, 0] != ABSENT)
        owner = ends.searchsorted(present, "right")
        row, entry = rows[owner], present - (ends - lengths)[owner]
        inner = shards.take(row)
        for axis in reversed(context.layout.levels[depth].axes):
            entry, place = np.divmod(entry, shapes[row, axis])
            inner.origins[:, axis] += place * inner_shape[axis]
        inner = replace(inner, start=inner.start + joined[present, 0], size=joined[present, 1])
        inner = inner.take((inner.origins < np.array(context.metadata.shape, np.int64)).all(axis=1))
        yield inner.take(np.lexsort((inner.start, inner.object)))
