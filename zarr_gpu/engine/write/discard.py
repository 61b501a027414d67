"""After an array has shrunk: removes what was cut off, so that it cannot come back when the array grows."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from zarr_gpu.engine.cache import changing
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import objects_among
from zarr_gpu.engine.write.assign import check_writable
from zarr_gpu.engine.write.chunks import ChunkEditor, batch_of
from zarr_gpu.engine.write.host import thread_count
from zarr_gpu.engine.write.job import fitting_in_memory
from zarr_gpu.engine.write.shards import ShardEdit, joined, update_object
from zarr_gpu.stores.base import Guard, Writer
from zarr_gpu.tables import Bytes, Shape, Table
from zarr_gpu.threads import parallel_map
from zarr_gpu.tuning import tuning

# Listing a key costs well under a tenth of trying to delete one, on disks and on object stores.
_LISTED_PER_TRIED = 10
_UNCUT = np.iinfo(np.int64).max


def discard_outside(context: ArrayContext, new_shape: Shape, guard: Guard) -> None:
    """Delete the objects outside the new shape, and reset to the fill value what it cuts off the others.

    `context` has the old shape. `guard` is called before each change, under the object's lock, and stops it by raising.
    """
    check_writable(context)
    old_shape = context.metadata.shape
    if not all(old_shape) or all(new >= old for new, old in zip(new_shape, old_shape, strict=True)):
        return
    cut = np.where(np.less(new_shape, old_shape), new_shape, _UNCUT)
    threads = min(thread_count(context), fitting_in_memory(context, 0))
    with changing(context.name), context.store.writing(context.options.durable) as writer:
        trimmer = _Trimmer(context, writer, cut, guard)
        for objects in _affected(context, cut):
            parallel_map(trimmer.trim_object, list(objects), threads)


def _affected(context: ArrayContext, cut: Table) -> Iterator[Table]:
    """Batches of objects that reach past the cut: those that exist, or all, whichever is quicker to find."""
    grid = context.metadata.grid
    counts = grid.counts(context.metadata.shape)
    intact = np.where(cut == _UNCUT, counts, grid.chunks_at(np.minimum(cut, context.metadata.shape)[None])[0]).tolist()
    listing = context.store.list_keys(context.prefix)
    room = _LISTED_PER_TRIED * (math.prod(counts) - math.prod(intact))
    found: list[Table] = []
    while room > 0:
        listed = list(islice(listing, min(room, tuning.listed_keys)))
        if not listed:
            return iter(found)
        objects = objects_among(context, listed)
        found.append(objects[(objects >= intact).any(axis=1)])
        room -= len(listed)
    return _enumerated(counts, intact)


def _enumerated(counts: Shape, intact: list[int]) -> Iterator[Table]:
    """The grid less its intact corner, as one slab for each axis."""
    for axis, first in enumerate(intact):
        slab = (*intact[:axis], counts[axis] - first, *counts[axis + 1 :])
        count, step = math.prod(slab), tuning.listed_keys
        for begin in range(0, count, step):
            objects = np.column_stack(np.unravel_index(np.arange(begin, min(begin + step, count)), slab))
            objects[:, axis] += first
            yield objects


class _NothingToTrimError(Exception):
    """Leaves the object as it is."""


class _Trimmer:
    """Cuts objects at the new shape. Where nothing changes, `_trimmed` returns the very bytes that it was given."""

    def __init__(self, context: ArrayContext, writer: Writer, cut: Table, guard: Guard) -> None:
        self._context, self._writer, self._cut, self._guard = context, writer, cut, guard
        self._editor = ChunkEditor(context)

    def trim_object(self, coordinates: Table) -> None:
        context, grid = self._context, self._context.metadata.grid
        (key,) = context.keys(coordinates[None])
        (origin,), (shape,) = grid.starts_of(coordinates[None]), grid.shapes_of(coordinates[None])
        if (origin >= self._cut).any():
            return self._writer.replace(key, None, self._guard)

        def change(old: Bytes | None) -> list[Bytes] | None:
            if old is None or (new := self._trimmed(0, origin, shape, old)) is old:
                raise _NothingToTrimError
            self._guard()
            return None if new is None else [new]

        with suppress(_NothingToTrimError):
            update_object(context, self._writer, key, tuple(shape.tolist()), change)

    def _trimmed(self, depth: int, origin: Table, shape: Table, old: Bytes) -> Bytes | None:
        layout = self._context.layout
        if depth == len(layout.levels):
            return self._trimmed_chunk(origin, shape, old)
        inner, axes = np.array(layout.grids[depth + 1].largest_shape), list(layout.levels[depth].axes)
        edit = ShardEdit(layout, depth, tuple((shape // inner).tolist()), old)
        entries = edit.present()
        places = np.column_stack(np.unravel_index(entries, (shape // inner)[axes]))[:, np.argsort(axes)]
        origins = origin + inner * places
        outside = (origins >= self._cut).any(axis=1)
        edit.remove(entries[outside])
        changed = outside.any()
        for row in np.flatnonzero((origins + inner > self._cut).any(axis=1) & ~outside):
            data = edit.get(entries[row])
            if data is not None and (new := self._trimmed(depth + 1, origins[row], inner, data)) is not data:
                edit.put(entries[row], new)
                changed = True
        return joined(edit.parts()) if changed else old

    def _trimmed_chunk(self, origin: Table, shape: Table, old: Bytes) -> Bytes | None:
        coordinates = self._context.layout.grid.chunks_at(origin[None])
        stack = self._editor.opened(batch_of([old]), tuple(shape.tolist()), coordinates)
        kept = (self._cut - origin).tolist()
        margins = [stack[(slice(None),) * axis + (slice(length, None),)] for axis, length in enumerate(kept, 1)]
        if all(self._editor.is_fill(margin)[0] for margin in margins):
            return old
        for margin in margins:
            margin[...] = self._context.metadata.fill
        encoded = self._editor.encode(stack, None)
        return encoded.buffer if len(encoded.buffer) else None
