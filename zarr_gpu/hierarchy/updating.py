"""New values for a box of an open array, from a source that may read the array itself.

They are gathered in a staged twin. Only when all are there does it replace the array, or for a region do its objects
take the place of the array's own.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from zarr_gpu.engine.blocks.tiling import Box, shape_of
from zarr_gpu.engine.cache.chunk_cache import changing
from zarr_gpu.engine.inventory import BATCH_KEYS
from zarr_gpu.engine.replacement import check_in_place
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.turns import turn
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.assignment import copy_box
from zarr_gpu.hierarchy.attributes import edit_attributes
from zarr_gpu.hierarchy.building import Build
from zarr_gpu.hierarchy.deletion import survey
from zarr_gpu.hierarchy.nodes import find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import (
    MARK_PREFIX,
    WHOLE_MARK,
    remove_marks,
    set_mark,
    stored_marks,
    with_attributes,
    without_marks,
)
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, file_of
from zarr_gpu.stores.lease import leased
from zarr_gpu.tables import Shape
from zarr_gpu.threads import carry_through, cleaning_up, letting_go


class Update:
    """The box is by default the whole array. The stage of a `job` has `attributes`, and outlasts a failure."""

    def __init__(
        self, stored: StoredArray, box: Box | None = None, job: str | None = None, attributes: Document | None = None
    ) -> None:
        metadata, whole = stored.metadata, tuple(slice(0, size) for size in stored.metadata.shape)
        self._stored, self._place, self._box = stored, Place(stored.store, stored.path), whole if box is None else box
        self._mark = WHOLE_MARK if self._box == whole else f"{MARK_PREFIX}region-{zlib.crc32(repr(box).encode()):08x}"
        twin = with_attributes(NodeMetadata(metadata.format, "array", metadata.document, {}), attributes or {})
        self._build = Build(self._place, {"": twin}, True, stored.options.durable, job=job)
        self.choose_stage()

    @property
    def site(self) -> Place:
        return self._build.site

    def target(self, stored: StoredArray) -> StoredArray:
        return self._build.target(stored)

    def choose_stage(self) -> None:
        self._build.choose_stage()

    def begin(self) -> None:
        staging.settle(self._place, self._stored.options.durable)
        self._build.begin()

    def abandon(self) -> None:
        self._build.abandon()

    def remove_stage(self) -> None:
        self._build.remove_stage()

    @letting_go()
    def run(self, fill: Callable[[], None]) -> None:
        try:
            self.begin()
            fill()
            self.publish()
        except BaseException:
            with cleaning_up():
                self.abandon()
            raise

    @letting_go()
    def publish(self) -> None:
        if not self._replace():
            carry_through(self._merge)
            self.remove_stage()

    def _replace(self) -> bool:
        """False unless the twin can stand for all that is at the path."""
        stored, place = self._stored, self._place
        zarr_format, durable = stored.metadata.format, stored.options.durable
        if self._mark != WHOLE_MARK or place.store.hides_outside_shape:
            return False
        with leased(place.store, place.prefix):  # no append comes between
            if check_in_place(stored) != stored.metadata.shape:
                return False
            own = {file_of(zarr_format, "array"), V2_ATTRIBUTES_FILE}
            node = find_node(place, [zarr_format])
            if node is None or not own.issuperset(survey(place).documents):
                return False
            if (attributes := without_marks(node.attributes)) or stored_marks(self.site):
                edit_attributes(self.site, zarr_format, lambda _: attributes, durable)
            self._build.publish()
        return True

    def _merge(self) -> None:
        """The array is marked as unfinished while it is part old and part new."""
        stored, place, twin = self._stored, self._place, self.target(self._stored)
        zarr_format, durable = stored.metadata.format, stored.options.durable
        check_in_place(twin)
        check_in_place(stored)
        set_mark(place, zarr_format, self._mark, durable)
        # An append may otherwise put values into the edge objects, which are about to be replaced.
        with leased(place.store, place.prefix), turn(place.store, place.path), changing(stored.name):
            inner = self._whole_objects(check_in_place(stored))
            self._copy_objects(inner)
        for part in _around(inner, self._box):
            copy_box(twin, stored, part)
        check_in_place(twin)  # a sweep takes its document first
        remove_marks(place, zarr_format, [self._mark], durable)

    def _whole_objects(self, shape: Shape) -> Box:
        """The part of the box whose objects have nothing else of an array of `shape`."""
        inner = []
        for part, axis, size in zip(self._box, self._stored.metadata.grid.axes, shape, strict=True):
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
        stored, site = self._stored, self.site
        sizes = dict(staging.copy_steps(site)[0])
        ends = (
            axis.chunk_at(np.array([a.start, a.stop - 1]))
            for a, axis in zip(box, stored.metadata.grid.axes, strict=True)
        )
        objects = itertools.product(*(range(first, last + 1) for first, last in ends))
        with stored.store.writing(stored.options.durable) as writer:
            while batch := list(itertools.islice(objects, BATCH_KEYS)):
                keys = stored.metadata.key_encoding.keys("", np.array(batch, np.int64).reshape(len(batch), len(box)))
                staging.copy_objects(site, [(key, sizes.get(key)) for key in keys], self._place, writer)


def _around(inner: Box, outer: Box) -> Iterator[Box]:
    """The slabs that make up `outer` less `inner`."""
    for axis, (part, whole) in enumerate(zip(inner, outer, strict=True)):
        for edge in (slice(whole.start, part.start), slice(part.stop, whole.stop)):
            if all(shape_of(slab := (*inner[:axis], edge, *outer[axis + 1 :]))):
                yield slab
