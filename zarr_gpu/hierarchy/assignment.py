"""Assigns to an array from another stored array, which may be larger than memory, and may read the target itself."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.sources import StoredSource, block_source, boxes_of, is_strided
from zarr_gpu.engine.blocks.tiling import Box, shape_of
from zarr_gpu.engine.cache import changing
from zarr_gpu.engine.coherence import check_in_place, node_lock
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.assign import may_refuse_values
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.building import Build
from zarr_gpu.hierarchy.deletion import survey
from zarr_gpu.hierarchy.node import edit_attributes
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.overlap import are_apart, is_same_node, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import (
    MARK_PREFIX,
    WHOLE_MARK,
    brief_mark,
    remove_marks,
    set_mark,
    stored_marks,
    with_attributes,
    without_marks,
)
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, file_of
from zarr_gpu.plan.selection import Selection, numpy_index
from zarr_gpu.stores.lease import leased
from zarr_gpu.tables import Shape
from zarr_gpu.threads import carry_through, cleaning_up, release_locks_on_interrupt
from zarr_gpu.tuning import tuning


def goes_in_blocks(context: ArrayContext, selection: Selection, source: Any) -> bool:
    """Return whether `source` is large, and can be assigned block by block with the same outcome as at once."""
    if (
        selection.size * context.metadata.dtype.itemsize <= tuning.assigned_block_bytes
        or (place := place_of(source)) is None
    ):
        return False
    given, wanted = native(np.dtype(source.dtype)), context.metadata.dtype
    return (
        tuple(source.shape) == selection.shape
        and is_strided(selection)
        and (given == wanted or {given.kind, wanted.kind} <= set("biufc"))
        and not may_refuse_values(context)
        and not _may_overlap(context, selection, source, place)
    )


def _may_overlap(context: ArrayContext, selection: Selection, source: Any, place: Place) -> bool:
    """Return whether writing a block could change what a later block reads.

    A source with the target's shape and type may be the target under another name. That is harmless if no item moves.
    """
    target, read = Place(context.store, context.path), block_source(source)
    if are_apart(place, target) or is_same_node(place, target):
        return not are_apart(place, target)
    whole = read.context.metadata if isinstance(read, StoredSource) else read
    part = read.selection if isinstance(read, StoredSource) else Selection.whole(read.shape)
    looks_the_same = (whole.shape, whole.dtype) == (context.metadata.shape, context.metadata.dtype)
    return looks_the_same and not (is_strided(part) and part.maps == selection.maps)


def assign_in_blocks(context: ArrayContext, selection: Selection, source: Any) -> None:
    """Assign `source` to the selection, with one block of it in memory at a time."""
    blocks = block_source(source)
    items = math.ceil(tuning.assigned_block_bytes / max(blocks.dtype.itemsize, context.metadata.dtype.itemsize))
    for box in boxes_of(selection, context.metadata.grid, items, blocks.chunks):
        write_selection(context, selection.then(numpy_index(box, selection.shape)), source[box])


def copy_box(source: ArrayContext, target: ArrayContext, box: Box) -> None:
    """Copy a box between two arrays of the same shape and type, in blocks."""
    selection = numpy_index((*box, ...), target.metadata.shape)
    for part in boxes_of(
        selection, target.metadata.grid, math.ceil(tuning.assigned_block_bytes / target.metadata.dtype.itemsize)
    ):
        block = selection.then(numpy_index(part, selection.shape))
        write_selection(target, block, prepare_selection(source, block).run())


class Update:
    """Gives new values to a box of an open array, from a source that may read the array itself.

    The values are first written to a staged array with the same metadata. When all are there, it replaces the array,
    or for a smaller box its objects replace the array's own. The box is by default the whole array. The staged array
    of a `job` has `attributes`, and is kept after a failure. With `next_mark`, the array is published with that mark.
    """

    def __init__(
        self,
        context: ArrayContext,
        box: Box | None = None,
        job: str | None = None,
        attributes: Document | None = None,
        next_mark: str | None = None,
    ) -> None:
        metadata, whole = context.metadata, tuple(slice(0, size) for size in context.metadata.shape)
        self._context, self._place = context, Place(context.store, context.path)
        self._box, self._next_mark = whole if box is None else box, next_mark
        self._mark = WHOLE_MARK if self._box == whole else f"{MARK_PREFIX}region-{zlib.crc32(repr(box).encode()):08x}"
        staged = with_attributes(NodeMetadata(metadata.format, "array", metadata.document, {}), attributes or {})
        self._build = Build(self._place, {"": staged}, True, context.options.durable, job=job)
        self.choose_stage()

    @property
    def site(self) -> Place:
        return self._build.site

    def target(self, context: ArrayContext) -> ArrayContext:
        return self._build.target(context)

    def choose_stage(self) -> None:
        self._build.choose_stage()

    def begin(self) -> None:
        staging.settle(self._place, self._context.options.durable)
        self._build.begin()

    def abandon(self) -> None:
        self._build.abandon()

    def remove_stage(self) -> None:
        self._build.remove_stage()

    @release_locks_on_interrupt()
    def run(self, fill: Callable[[], None]) -> None:
        """Stage the array, call `fill` to write its values, and publish them."""
        try:
            self.begin()
            fill()
            self.publish()
        except BaseException:
            with cleaning_up():
                self.abandon()
            raise

    @release_locks_on_interrupt()
    def publish(self) -> None:
        if not self._replace():
            carry_through(self._merge)
            self.remove_stage()

    def _replace(self) -> bool:
        """Publish the staged array in place of the old one. Return False if that would lose anything."""
        context, place = self._context, self._place
        zarr_format, durable = context.metadata.format, context.options.durable
        if self._mark != WHOLE_MARK or place.store.hides_outside_shape:
            return False
        with leased(place.store, place.prefix):  # no append comes between
            if check_in_place(context) != context.metadata.shape:
                return False
            own = {file_of(zarr_format, "array"), V2_ATTRIBUTES_FILE}
            node = find_node(place, [zarr_format])
            if node is None or not own.issuperset(survey(place).documents):
                return False
            attributes = without_marks(node.attributes) | ({self._next_mark: True} if self._next_mark else {})
            if attributes or stored_marks(self.site):
                edit_attributes(self.site, zarr_format, lambda _: attributes, durable)
            self._build.publish()
        return True

    def _merge(self) -> None:
        """Copy the staged box into the array, which is marked as unfinished while it is part old and part new."""
        context, place, staged = self._context, self._place, self.target(self._context)
        zarr_format, durable = context.metadata.format, context.options.durable
        check_in_place(staged)
        check_in_place(context)
        with brief_mark() as value:
            set_mark(place, zarr_format, self._mark, durable, value)
            # An append may otherwise put values into the edge objects, which are about to be replaced.
            with leased(place.store, place.prefix), node_lock(place.store, place.path), changing(context.name):
                inner = self._whole_objects(check_in_place(context))
                self._copy_objects(inner)
            for part in _around(inner, self._box):
                copy_box(staged, context, part)
            check_in_place(staged)  # whoever removes a stage deletes its metadata first
            if self._next_mark:
                set_mark(place, zarr_format, self._next_mark, durable)
            remove_marks(place, zarr_format, [self._mark], durable)

    def _whole_objects(self, shape: Shape) -> Box:
        """Return the part of the box whose objects hold nothing outside it, in an array of `shape`."""
        inner = []
        for part, axis, size in zip(self._box, self._context.metadata.grid.axes, shape, strict=True):
            if part.stop > size:
                raise IndexError(
                    f"{self._place.name} has shrunk to {shape} during this write, which reaches outside it"
                )
            first = int(axis.chunk_at(np.array(part.start - 1))) + 1 if part.start else 0
            start = min(int(axis.start_of(np.array(first))), part.stop)
            stop = part.stop if part.stop == size else int(axis.start_of(axis.chunk_at(np.array(part.stop))))
            inner.append(slice(start, max(start, stop)))
        return tuple(inner)

    def _copy_objects(self, box: Box) -> None:
        if not all(shape_of(box)):
            return
        context, site = self._context, self.site
        sizes = dict(staging.copy_steps(site)[0])
        ends = (
            axis.chunk_at(np.array([a.start, a.stop - 1]))
            for a, axis in zip(box, context.metadata.grid.axes, strict=True)
        )
        objects = itertools.product(*(range(first, last + 1) for first, last in ends))
        with context.store.writing(context.options.durable) as writer:
            while batch := list(itertools.islice(objects, tuning.listed_keys)):
                keys = context.metadata.key_encoding.keys("", np.array(batch, np.int64).reshape(len(batch), len(box)))
                staging.copy_objects(site, [(key, sizes.get(key)) for key in keys], self._place, writer)


def _around(inner: Box, outer: Box) -> Iterator[Box]:
    """Yield the boxes that make up `outer` less `inner`."""
    for axis, (part, whole) in enumerate(zip(inner, outer, strict=True)):
        for edge in (slice(whole.start, part.start), slice(part.stop, whole.stop)):
            if all(shape_of(slab := (*inner[:axis], edge, *outer[axis + 1 :]))):
                yield slab
