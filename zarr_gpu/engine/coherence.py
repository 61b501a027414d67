"""Keeps open arrays in step with their stores, which other threads, processes and libraries may change.

- `node_lock` keeps a deletion and the changes of a node apart.
- An array's metadata has a version, as a shard has. A write checks it before and after, in `writing_in_place`. A read
  checks it when it ends, with a `MetadataCheck`: by a `stat` on a disk, and over a network by a request beside its
  others, every few seconds.
- `ShapeWatch` keeps a write to an edge chunk from undoing another writer's append.
"""

import itertools
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.codecs.layout import Layout, bind_layout
from zarr_gpu.engine.context import ArrayContext, deletion_count, may_be_deleted
from zarr_gpu.engine.job import ReadJob
from zarr_gpu.errors import MetadataError, NodeNotFoundError, StoreError, UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document, load_document
from zarr_gpu.metadata.grid import GridAxis, RegularAxis
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, V2_GROUP_FILE, V3_FILE, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import DeniedError, Store
from zarr_gpu.stores.lease import parse_lease
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.local.locks import FolderFlags
from zarr_gpu.tables import Flags, Shape
from zarr_gpu.threads import PerProcess, check_cancelled, parallel_map, submit

_CHANGING, _DELETING = range(2)
# The longest pause between looks. Pauses vary, so that two who would delete the same node get out of step.
_PAUSE_SECONDS = 0.005
# Of the objects that a read wants, so many are looked for where an array has no document.
_PROBED_KEYS = 16
_NO_ATTRIBUTES: Document = {"attributes": None}

_unreadable: ContextVar[tuple[str, ...]] = ContextVar("unreadable", default=())


class _NodeLock:
    def __init__(self, store: Store, path: str, purpose: int) -> None:
        store = store.uncached
        name = f"{store.name}/{path}" if path else store.name
        self.prefix, self.purpose = f"{name}/", purpose
        self._folders: list[FolderFlags] = []
        # For the node and each group around it: the folders that bear its flags, and where in them.
        self._places: list[list[tuple[FolderFlags, int]]] = []
        if isinstance(store, LocalStore):
            line = [name.rsplit("/", up)[0] for up in range(path.count("/") + bool(path))]
            line += with_groups_around(store.name)
            self._folders = list(map(FolderFlags, [*line, os.path.dirname(line[-1])]))
            pairs = zip(line, itertools.pairwise(self._folders), strict=True)
            self._places = [[(own, 0), (parent, _place_in_parent(folder))] for folder, (own, parent) in pairs]
            if purpose == _DELETING and name.startswith(f"{os.path.realpath(name)}/"):
                del self._places[0][0]  # a link to a group around it, where it would wait for its own flag

    def open(self) -> None:
        for folder in self._folders:
            folder.open()

    def set_flags(self) -> None:
        _held_locks().add(self)
        for height, places in enumerate(self._places):
            for folder, start in places:
                folder.set(start + (_CHANGING if height else self.purpose))

    def close(self) -> None:
        _held_locks().discard(self)
        for folder in self._folders:
            folder.close()

    def _others(self) -> set["_NodeLock"]:
        return _held_locks() - {self}

    def meets_deletion(self) -> bool:
        """Whether another is deleting this node, or a group around it."""
        here = any(other.purpose == _DELETING and self.prefix.startswith(other.prefix) for other in self._others())
        return here or self._is_flagged(_DELETING, len(self._places))

    def meets_change(self) -> bool:
        """Whether another is changing this node, or anything in it."""
        here = any(other.prefix.startswith(self.prefix) for other in self._others())
        return here or self._is_flagged(_CHANGING, 1)

    def _is_flagged(self, purpose: int, heights: int) -> bool:
        return any(
            folder.is_set_by_another(start + purpose) for each in self._places[:heights] for folder, start in each
        )


_held_locks = PerProcess(set[_NodeLock])


def _place_in_parent(folder: str) -> int:
    """The number of a folder's first flag in its parent.

    Flags there outlast the folder, which an overwrite removes. Those on the folder itself are seen through links.
    """
    return 2 * (1 + zlib.crc32(os.fsencode(os.path.basename(folder))))


def with_groups_around(folder: str) -> list[str]:
    """The folder, and then each parent for as long as that is a node."""
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1] and _is_node(parent):
        folders.append(parent)
    return folders


def _is_node(folder: str) -> bool:
    return os.access(f"{folder}/{V3_FILE}", os.F_OK) or os.access(f"{folder}/{V2_GROUP_FILE}", os.F_OK)


@contextmanager
def node_lock(store: Store, path: str, to_delete: bool = False) -> Iterator[None]:
    """Hold a shared lock on a node to change it, or an exclusive one to delete it. Locks must not be nested.

    It holds among a process's threads in every store, and among a machine's processes in a folder. Each side sets its
    flag before it looks for the other's, so they cannot miss each other.
    """
    for attempt in itertools.count():
        own = _NodeLock(store, path, _DELETING if to_delete else _CHANGING)
        try:
            own.open()
            # The brief flags of many who wait would keep the deletion from ever starting.
            if not (attempt and own.meets_deletion()):
                own.set_flags()
                if not own.meets_deletion():
                    while to_delete and own.meets_change():
                        _pause()
                    yield
                    return
        finally:
            try:
                own.close()
            finally:
                own.close()  # Ctrl-C may have cut the first short
        _pause()


def _pause() -> None:
    check_cancelled()
    time.sleep(_PAUSE_SECONDS * os.urandom(1)[0] / 255)


@contextmanager
def unreadable(target: ArrayContext) -> Iterator[None]:
    """Refuse reads of a job's target. A staged one has the name of the array that it replaces, which stays whole."""
    token = _unreadable.set(_unreadable.get() + (() if target.label else (target.name,)))
    try:
        yield
    finally:
        _unreadable.reset(token)


def check_readable(context: ArrayContext) -> None:
    if (names := _unreadable.get()) and context.name in names:
        raise ValueError(
            f"the function reads its own target {context.name}, which holds old values in some blocks and new ones "
            "in others; read what it needs beforehand, or pass the array as a source"
        )


class ArrayGrewError(Exception):
    """The write must be planned again for the larger shape. Never reaches the user."""


class ShapeWatch:
    """Notices that another writer has appended to an array.

    A write that covers an edge chunk replaces it unread, and would lose what the other has put there. That one holds
    the array's lease until it has stored the new shape, so a look at the lease and then at the shape, while the chunk
    is locked, settles it.
    """

    def __init__(self, context: ArrayContext) -> None:
        self._context = context
        self._key = context.document_key
        self._lease = context.store.uncached.lease_key(context.prefix)
        self._seen: tuple[bytes | None, Shape] = (None, context.metadata.shape)

    def bounds(self) -> Shape:
        """On each axis, the larger of the open array's length and the one that is stored now or is about to be."""
        store, key = self._lease
        if self._context.has_document and (note := parse_lease(*store.read([key], MAX_METADATA_BYTES))[1]):
            return tuple(map(max, self._stored_bounds(), self._within_reach(note.get("shape"))))
        return self._stored_bounds()

    def _within_reach(self, shape: object) -> Shape:
        own = self._context.metadata.shape
        if not isinstance(shape, list) or [type(length) for length in shape] != [int] * len(own):
            return own
        return tuple(min(max(pair), np.iinfo(np.int64).max) for pair in zip(own, shape, strict=True))

    def _stored_bounds(self) -> Shape:
        (text,) = self._context.store.uncached.read([self._key], MAX_METADATA_BYTES)
        seen_text, bounds = self._seen
        if text is not None and text != seen_text:
            bounds = self._within_reach(load_document(text, f"{self._context.store.name}/{self._key}").get("shape"))
            self._seen = (text, bounds)
        return bounds

    def check(self, assumed: Shape, axes: Flags) -> None:
        if (np.greater(self.bounds(), assumed) & axes).any():
            raise ArrayGrewError


def check_in_place(context: ArrayContext) -> Shape:
    """Raise if the array has been deleted or replaced, and return its stored shape. This takes one small read."""
    last, store, key = context.last_check, context.store.uncached, context.document_key
    deletions, now, stamp = deletion_count(), time.monotonic(), store.stamp(key)
    (text,) = store.read([key], MAX_METADATA_BYTES)
    seen_hash, shape = last.document
    if text is None or hash(text) != seen_hash:
        document = None if text is None else load_document(text, f"{store.name}/{key}")
        shape = check_document(context, document)
        if context.metadata.format == 3:
            _check_attributes(context, (document or {}).get("attributes") or {})
    if context.fixed_attributes and context.metadata.format == 2:
        (attributes,) = store.read([key := context.prefix + V2_ATTRIBUTES_FILE], MAX_METADATA_BYTES)
        _check_attributes(context, load_document(attributes or b"{}", f"{store.name}/{key}"))
    last.document, last.deletions, last.time, last.stamp = (hash(text), shape), deletions, now, stamp
    return shape


def _check_attributes(context: ArrayContext, attributes: Document) -> None:
    for name in context.fixed_attributes:
        old, new = context.metadata.attributes.get(name), attributes.get(name)
        if old != new and repr(old) != repr(new):  # NaN equals itself as text
            raise MetadataError(f"{context.name} had {name} {old!r} when it was opened, and now {new!r}; open it again")


def shape_now(context: ArrayContext, some_keys: Callable[[], list[str]] = list) -> Shape:
    """Check as `check_in_place` does, for a read.

    Some stores hold a consolidated copy and chunks, and no other document. Those pass.
    """
    if math.isinf(context.store.recheck_seconds):
        return context.metadata.shape
    last = context.last_check
    try:
        return check_in_place(context)
    except (NodeNotFoundError, DeniedError, MetadataError) as error:
        if last.document[0] is not None or (last.is_from_own_document and not isinstance(error, DeniedError)):
            raise
        if isinstance(error, MetadataError) or not (isinstance(error, DeniedError) or _has_chunks(context, some_keys)):
            error.add_note("If it was opened through consolidated metadata, that is stale: run consolidate_metadata.")
            raise
    last.time, last.deletions = time.monotonic(), deletion_count()
    return context.metadata.shape


def _has_chunks(context: ArrayContext, some_keys: Callable[[], list[str]]) -> bool:
    """Whether the store holds chunks of the array, and nobody is deleting or replacing them."""
    store, lease = context.store.uncached.lease_key(context.prefix)
    with suppress(DeniedError):
        if store.read([lease], MAX_METADATA_BYTES) != [None]:
            return False
    first = context.keys(np.zeros((1, len(context.metadata.shape)), np.int64))
    if context.store.holds_any(list({*first, *some_keys()})):
        return True
    with suppress(UnsupportedError, DeniedError):
        return any(context.store.list_keys(context.prefix))
    return False


@contextmanager
def writing_in_place(context: ArrayContext, selection: Selection) -> Iterator[None]:
    """Hold the node's lock around a write, and check before and after it that the array is the same.

    Chunks that are written in the old way would damage whatever is there now.
    """
    with node_lock(context.store, context.path):
        _check_within(context, selection.end_along, check_in_place(context), "write")
        yield
        try:
            check_in_place(context)  # other libraries and machines do not take the node lock
        except (MetadataError, NodeNotFoundError) as error:
            error.add_note("That happened during this write, whose chunks may now lie there, and be misread.")
            raise


def _check_within(context: ArrayContext, end_along: Callable[[int], int], shape: Shape, verb: str) -> None:
    """Raise if a selection reaches outside an array that has shrunk.

    Nobody would see values outside the array, and a read would take the fill value there for data.
    """
    for axis, (length, known) in enumerate(zip(shape, context.metadata.shape, strict=True)):
        if length < known and context.metadata.is_stored and end_along(axis) > length:
            raise IndexError(
                f"{context.name} has shrunk from {context.metadata.shape} to {shape} since it was opened, "
                f"and this {verb} reaches outside it; open it again"
            )


class MetadataCheck:
    """Made before a read, to find out after it whether the chunks that it found may be another array's."""

    def __init__(self, jobs: Sequence[ReadJob]) -> None:
        self._jobs, self._deletions = jobs, deletion_count()
        self._fetches = [job.context.last_check.fetches for job in jobs]
        due = [job for job in jobs if job.context.store.recheck_seconds and job.context.cache is None and _is_due(job)]
        self._request = submit(partial(_check_all, due)) if due else None  # over a network, beside the read's own

    def explain_failure(self) -> None:
        """Raise a better error if an array has been replaced or deleted."""
        with suppress(StoreError):
            _check_all([job for job in self._jobs if job.context.has_document])

    def holds(self) -> bool:
        """Whether the read stands, or must be made again.

        Raises if an array is no longer the one that was opened.
        """
        if self._request:
            self._request.result()
        for job, fetches in zip(self._jobs, self._fetches, strict=True):
            context, last = job.context, job.context.last_check
            if (context.cache is None or last.fetches != fetches) and _is_due(job):
                _check_all([job])
            if last.document[0] is not None and last.document[1] != context.metadata.shape:
                _check_within(context, job.end_along, last.document[1], "read")
        # An array of the same kind may have taken its place, and chunks were absent meanwhile.
        known = self._deletions
        return known == deletion_count() or not any(may_be_deleted(job.context.name, known) for job in self._jobs)


def _is_due(job: ReadJob) -> bool:
    context, last = job.context, job.context.last_check
    if not context.has_document:
        return False
    if not (seconds := context.store.recheck_seconds):
        return last.stamp is None or last.stamp != context.store.uncached.stamp(context.document_key)
    if (deletions := deletion_count()) != last.deletions:
        if may_be_deleted(context.name, last.deletions):
            return True
        last.deletions = deletions
    return time.monotonic() - last.time > seconds


def _check_all(jobs: Sequence[ReadJob]) -> None:
    def check(job: ReadJob) -> None:
        try:
            shape_now(job.context, lambda: job.context.keys(job.placement.objects[:_PROBED_KEYS]))
        except (MetadataError, NodeNotFoundError):
            if job.context.cache is not None:
                job.context.cache.forget()  # it may have taken in another array's chunks
            raise

    if len(jobs) == 1:
        check(jobs[0])
    elif distinct := list({id(job.context.last_check): job for job in jobs}.values()):
        parallel_map(check, distinct, max(job.context.store.concurrency for job in distinct) or 1)


def check_document(context: ArrayContext, document: Document | None) -> Shape:
    """Raise unless the document still describes the open array, and return its shape.

    That and the attributes may differ, and another library may have spelled the rest anew.
    """
    if document is None:
        raise NodeNotFoundError(f"{context.name} has been deleted since it was opened")
    old = context.metadata
    if document | _NO_ATTRIBUTES == old.document | _NO_ATTRIBUTES:
        return old.shape
    if document.get("node_type") != "group":
        new = parse_array(NodeMetadata(old.format, "array", document, {}), context.name)
        if _is_alike(context, new):
            return new.shape
    raise replaced(context.name)


def replaced(node_name: str) -> MetadataError:
    return MetadataError(f"{node_name} has been replaced by another node since it was opened; open it again")


def _is_alike(context: ArrayContext, new: ArrayMetadata) -> bool:
    old = context.metadata
    return (
        _items(old) == _items(new)
        and (old.key_encoding == new.key_encoding or may_have_nested_keys(new))
        and all(map(_has_same_chunks, old.grid.axes, new.grid.axes, old.shape))
        and _coding(context.layout) == _coding(bind_layout(new, context.name))
    )


def _items(metadata: ArrayMetadata) -> tuple[Any, ...]:
    fill = metadata.fill
    return len(metadata.shape), metadata.stored_dtype, repr(fill.item()) if fill.dtype.hasobject else fill.tobytes()


def _coding(layout: Layout) -> tuple[Any, ...]:
    levels = [(level.axes, level.index_at_start, level.index_format) for level in layout.levels]
    return layout.grids[1:], levels, layout.chain.signature


def _has_same_chunks(old: GridAxis, new: GridAxis, size: int) -> bool:
    """Whether two axes have the same chunks over their first `size` places.

    Growing adds chunks to a rectilinear axis, and gives an empty one a length.
    """
    if not size or old == new:
        return True
    runs = [axis.runs for axis in (old, new) if not isinstance(axis, RegularAxis)]
    firsts = np.concatenate([[0], *(np.cumsum([repeats for _, repeats in each]) for each in runs)])
    firsts = firsts[firsts <= old.chunk_at(np.array(size - 1))]
    return bool((old.length_of(firsts) == new.length_of(firsts)).all())
