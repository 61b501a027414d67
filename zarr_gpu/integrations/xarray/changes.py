"""Makes a planned change of a stored dataset, now or when dask computes it, so that no failure passes as good data.

All values are first written out of sight, to a stage for each new node and each changed array. Only then are the
stages published, and if that takes several steps the group is marked as unfinished meanwhile.

A template is a dataset whose dask variables have yet to be written. The mark on each lists the boxes that it lacks.

A delayed replacement leaves a notice in the old dataset. Regions that are meant for the new dataset would otherwise go
into the old one.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.engine.coherence import check_in_place
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import NodeExistsError, UnfinishedError, UnsupportedError
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.assignment import Update
from zarr_gpu.hierarchy.building import Build, delete_node
from zarr_gpu.hierarchy.consolidation import consolidate, refreshing_once
from zarr_gpu.hierarchy.node import change_attributes, edit_attributes
from zarr_gpu.hierarchy.nodes import from_top
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import MARK_PREFIX, brief_mark, remove_marks, set_mark, stored_marks, with_attributes
from zarr_gpu.integrations.dask import delayed_call, store_blocks
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.stores.base import DeniedError
from zarr_gpu.stores.lease import leased
from zarr_gpu.threads import carry_through, cleaning_up, release_locks_on_interrupt

UNWRITTEN_MARK = f"{MARK_PREFIX}unwritten"
#: Starts the mark of a change that may add or replace members, and not only a part of their values.
VARIABLES_MARK = f"{MARK_PREFIX}variables"
REGION_MARK = f"{MARK_PREFIX}region"
_NOTICE_STAGE, _NOTICE_FILE = "delayed", "notice.txt"
_NOTICE = b'to_zarr(mode="w", compute=False) is to replace this dataset. Delete this folder to give that up.\n'
_WAYS_TO_A_TEMPLATE = "first delete the old dataset, or give constants such as xr.zeros_like makes"


class Write(NamedTuple):
    """Encoded values for a box of an array."""

    context: ArrayContext
    box: Box
    values: xr.Variable

    @property
    def place(self) -> Place:
        return Place(self.context.store, self.context.path)

    @property
    def is_dask(self) -> bool:
        return self.values.chunks is not None


class NewNode(NamedTuple):
    """An array or a group to create. `nodes` has it, at "", and all below it; `writes` has their values."""

    place: Place
    nodes: dict[str, NodeMetadata]
    writes: list[Write]


@dataclass
class Change:
    """All that one call of `to_zarr` changes in the group at `place`, or in its stead."""

    place: Place
    zarr_format: Format
    durable: bool
    overwrite: bool = False
    consolidates: bool = False  # at the store's root
    new_nodes: list[NewNode] = field(default_factory=list)
    updates: list[Write] = field(default_factory=list)  # of arrays that exist
    attributes: dict[Place, Document] = field(default_factory=dict)  # to set in groups that exist
    fixed_shapes: list[ArrayContext] = field(default_factory=list)  # of arrays whose dimensions the change relies on
    mark: str = ""  # the same for a retry, which removes it

    def run(self) -> None:
        """Make the change."""
        publication, writes = self._staged()
        publication.run(writes)

    def delayed(self, is_constant: bool) -> Any:
        """Return a dask object that makes the change. A template is created at once, and the object fills it.

        It replaces a node at once only if `is_constant`: its values then read nothing, and only stand in for regions.
        """
        publication, writes = self._staged()
        lazy = [write for write in writes if write.is_dask]
        replaces = sum(build.check() for build in publication.builds)
        if not self.updates and (is_constant or not replaces):
            replace(self, new_nodes=list(map(_as_template, self.new_nodes))).run()
            mark = partial(_mark_arrays, [write.context for write in lazy], self.durable)
            first = delayed_call(partial(mark, is_written=False))  # regions may have been written since
            return delayed_call(partial(mark, is_written=True), [first, *_delayed_writes(lazy, first)])
        publication.choose_stages()
        staged = publication.on_stages(writes)
        if self.overwrite:
            self._leave_notice()
        first = delayed_call(partial(publication.begin, [write for write in staged if not write.is_dask]))
        return delayed_call(publication.publish, [first, *_delayed_writes(staged, first)])

    def _leave_notice(self) -> None:
        if (notice := _notice_of(self.place)) is None:
            cause = "is in a store where a replacement cannot wait for compute=False"
            raise UnsupportedError(f"{self.place.name} {cause}; leave that out, or {_WAYS_TO_A_TEMPLATE}")
        with notice.store.writing(self.durable) as writer:
            writer.replace(notice.prefix + _NOTICE_FILE, [_NOTICE])

    def _staged(self) -> "tuple[_Publication, list[Write]]":
        return _Publication(self), [*(write for node in self.new_nodes for write in node.writes), *self.updates]


def _notice_of(place: Place) -> Place | None:
    """Return where the notice of a delayed replacement lies. As a stage, it goes with any replacement or deletion."""
    return next((area.child(_NOTICE_STAGE) for area in reversed(staging.staging_areas(place))), None)


def check_no_replacement_waits(groups: Iterable[Place]) -> None:
    """Raise if a delayed replacement of one of these groups, or of one above them, has yet to be made."""
    for place in dict.fromkeys(each for top in map(from_top, groups) for each in (*top.ancestors(), top)):
        with suppress(DeniedError):  # a server may deny what it does not have
            if (notice := _notice_of(place)) and any(notice.store.read([notice.prefix + _NOTICE_FILE], 1024)):
                raise UnfinishedError(
                    f'{place.name} is still the old dataset: to_zarr(mode="w", compute=False) is to replace it, and '
                    f"has not been computed. To make a template for regions, {_WAYS_TO_A_TEMPLATE}. To keep the old "
                    f"dataset and change it, delete {notice.name}"
                )


def mark_for(kind: str, request: object) -> str:
    """Name the mark of a change after what it writes."""
    return f"{kind}-{zlib.crc32(repr(request).encode()):08x}"


def write_values(writes: Iterable[Write]) -> None:
    """Write straight to the arrays. Dask's values are computed together, as they may share their inputs."""
    writes = list(writes)
    for write in writes:
        if not write.is_dask:
            Array(write.context)[(*write.box, ...)] = write.values.data
    if delayed := _delayed_writes(writes):
        from dask.base import compute

        compute(*delayed)


def _delayed_writes(writes: Iterable[Write], after: Any = None) -> list[Any]:
    return [store_blocks(each.values.data, Array(each.context), each.box, after) for each in writes if each.is_dask]


class _Publication:
    """The stages of a change. It holds no values, since it travels to the dask worker that publishes them."""

    def __init__(self, change: Change) -> None:
        self._change = replace(change, new_nodes=[], updates=[])
        self._creates_group = any(node.place == change.place for node in change.new_nodes)
        has_copy = change.consolidates and not change.place.path
        self.builds = [
            Build(node.place, node.nodes, change.overwrite, change.durable, has_copy) for node in change.new_nodes
        ]
        self._updates = [Update(write.context, write.box) for write in change.updates]
        self._updated = [write.context for write in change.updates]
        self._boxes = [(write.place, write.box) for write in change.updates if _lacks_boxes(write.context)]
        self._stages: list[Build | Update] = [*self.builds, *self._updates]
        built = (build for build, node in zip(self.builds, change.new_nodes, strict=True) for _ in node.writes)
        self._stage_of_write: list[Build | Update] = [*built, *self._updates]

    def choose_stages(self) -> None:
        for stage in self._stages:
            stage.choose_stage()

    def on_stages(self, writes: list[Write]) -> list[Write]:
        pairs = zip(writes, self._stage_of_write, strict=True)
        return [write._replace(context=stage.target(write.context)) for write, stage in pairs]

    @release_locks_on_interrupt()
    def run(self, writes: list[Write]) -> None:
        if self._creates_group:  # in an object store it may then be built where it will stay
            self.builds[0].run(lambda: write_values(self.on_stages(writes)))
            return self._consolidate()
        try:
            for build in self.builds:
                build.check()
            self.choose_stages()
            self.begin(self.on_stages(writes))
        except BaseException:
            self._abandon()
            raise
        return self.publish()

    def begin(self, writes: list[Write]) -> None:
        for stage in self._stages:
            stage.begin()
        write_values(writes)

    def _abandon(self) -> None:
        for stage in self._stages:
            with cleaning_up():  # or else the next writer clears what is left
                stage.abandon()

    @release_locks_on_interrupt()
    def publish(self) -> None:
        try:
            with ExitStack() as leases:
                self._hold_shapes(leases)
                if self._creates_group:
                    self.builds[0].publish()
                    self._consolidate()
                else:
                    self._publish_members(leases.enter_context(brief_mark()))
        except BaseException:
            self._abandon()
            raise

    def _consolidate(self) -> None:
        change = self._change
        if change.consolidates and change.place.path:
            consolidate(Place(change.place.store, ""), change.zarr_format, change.durable)

    def _hold_shapes(self, leases: ExitStack) -> None:
        """Keep appenders out, who would leave a new variable shorter than the others."""
        arrays = self._change.fixed_shapes
        for path in sorted({array.path.rpartition("/")[0] for array in arrays}):
            group = Place(self._change.place.store, path)
            leases.enter_context(leased(group.store, group.prefix))
        for array in arrays:
            if check_in_place(array) != array.metadata.shape:
                raise ValueError(f"{array.name} was resized by another writer during this change")

    def _publish_members(self, mark_value: Document) -> None:
        change = self._change
        place, zarr_format, durable = change.place, change.zarr_format, change.durable
        for context in self._updated:  # before the mark, which would stay on whatever has replaced it
            check_in_place(context)
        for build in self.builds:  # another writer may have taken the name since
            build.check()
        is_retry = change.mark in stored_marks(place)
        is_marked = is_retry or len(self._stages) + len(change.attributes) > 1
        added: list[Place] = []
        can_undo = is_marked and not is_retry
        try:
            if is_marked:
                set_mark(place, zarr_format, change.mark, durable, mark_value)
            with refreshing_once(durable) as refresh:
                if is_retry or not self._stages:  # a kill may have come before consolidated metadata learnt of a node
                    refresh.add(place, members_too=True)
                for build in self.builds:
                    added.append(build.place)
                    build.publish()
                can_undo = can_undo and not (self._updates or change.attributes.keys() - {place})
                for update in self._updates:
                    update.publish()
                for array, box in self._boxes:
                    carry_through(partial(edit_attributes, array, zarr_format, partial(_without_box, box), durable))
                for group in change.attributes.keys() - {place}:
                    edit_attributes(group, zarr_format, partial(merged, new=change.attributes[group]), durable)
            can_undo = False
            if is_marked or place in change.attributes:
                carry_through(lambda: edit_attributes(place, zarr_format, self._finished_attributes, durable))
        except BaseException as error:
            with cleaning_up():  # or else the mark stays until a retry
                if can_undo:
                    self._abandon()
                    for node in added[:-1] if isinstance(error, NodeExistsError) else added:
                        delete_node(node, durable)
                    remove_marks(place, zarr_format, [change.mark], durable)
            raise

    def _finished_attributes(self, old: Document) -> Document:
        kept = {name: value for name, value in old.items() if name != self._change.mark}
        return merged(kept, self._change.attributes.get(self._change.place, {}))


def merged(old: Document, new: Document) -> Document:
    """Return a group's attributes after an update. The list of its coordinates gains the new names, and loses none."""
    lists = [attributes.get("coordinates") for attributes in (old, new)]
    if all(isinstance(names, str) for names in lists):
        return old | new | {"coordinates": " ".join(dict.fromkeys(" ".join(map(str, lists)).split()))}
    return old | new


def _as_template(node: NewNode) -> NewNode:
    """Leave out the values that are in dask, and mark their arrays as lacking them."""
    nodes = dict(node.nodes)
    for write in node.writes:
        if write.is_dask and write.values.size:
            path = write.place.relative_to(node.place)
            nodes[path] = with_attributes(nodes[path], nodes[path].attributes | _lacking_all(write.context))
    return NewNode(node.place, nodes, [write for write in node.writes if not write.is_dask])


def _lacking_all(array: ArrayContext) -> Document:
    return {UNWRITTEN_MARK: [[[0, length] for length in array.metadata.shape]]}


def _mark_arrays(arrays: list[ArrayContext], durable: bool, is_written: bool) -> None:
    with refreshing_once(durable):
        for array in arrays:
            check_in_place(array)  # or another's dataset would get the mark
            marks = {} if is_written else _lacking_all(array)
            change_attributes(Place(array.store, array.path), array.metadata.format, marks, [UNWRITTEN_MARK], durable)


def _lacks_boxes(context: ArrayContext) -> bool:
    return UNWRITTEN_MARK in context.metadata.attributes


def _without_box(box: Box, attributes: Document) -> Document:
    """Take a written box out of those that a template's array lacks, and remove the mark with the last of them."""
    try:
        lacking = [part for each in attributes[UNWRITTEN_MARK] for part in _outside(each, box)]
    except (KeyError, TypeError, ValueError):  # the mark has gone, or is not one that we wrote
        return attributes
    rest = {name: value for name, value in attributes.items() if name != UNWRITTEN_MARK}
    return rest | {UNWRITTEN_MARK: lacking} if lacking else rest


def _outside(bounds: list[list[int]], box: Box) -> Iterator[list[list[int]]]:
    """Yield the slabs that make up a box, given as a start and a stop for each axis, less another."""
    shared = [[max(start, part.start), min(stop, part.stop)] for (start, stop), part in zip(bounds, box, strict=True)]
    if any(start >= stop for start, stop in shared):
        yield bounds
        return
    for axis, ((start, stop), (first, last)) in enumerate(zip(bounds, shared, strict=True)):
        for edge in ([start, first], [last, stop]):
            if edge[0] < edge[1]:
                yield [*shared[:axis], edge, *bounds[axis + 1 :]]
