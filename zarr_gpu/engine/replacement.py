"""Notices that an array was deleted, or replaced by one that is stored in another way, since it was opened.

Its document has a version, as a shard has. A write looks before and after. A read looks when it ends: by a `stat` on a
disk, and over a network by a request beside its others, every few seconds.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.codecs.layout import Layout, bind_layout
from zarr_gpu.engine.deletions import deletion_count, may_be_deleted
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.turns import turn
from zarr_gpu.errors import CorruptChunkError, MetadataError, NodeNotFoundError, StoreError, UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import GridAxis, RegularAxis
from zarr_gpu.metadata.json_text import load_document
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.parse import V2_ATTRIBUTES_FILE, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import DeniedError
from zarr_gpu.tables import Shape
from zarr_gpu.threads import parallel_map, submit_or_run

_NO_ATTRIBUTES: Document = {"attributes": None}
# Of the objects that a read wants, so many are looked for where an array has no document.
_PROBED_KEYS = 16


def check_in_place(stored: StoredArray) -> Shape:
    """Takes one small read, and returns the shape that is stored now."""
    look, store, key = stored.last_look, stored.store.uncached, stored.document_key
    deletions, now, stamp = deletion_count(), time.monotonic(), store.stamp(key)
    (text,) = store.read([key], MAX_METADATA_BYTES)
    seen_hash, shape = look.document
    if text is None or hash(text) != seen_hash:
        document = None if text is None else load_document(text, f"{store.name}/{key}")
        shape = check_document(stored, document)
        if stored.metadata.format == 3:
            _check_attributes(stored, (document or {}).get("attributes") or {})
    if stored.fixed_attributes and stored.metadata.format == 2:
        (attributes,) = store.read([key := stored.prefix + V2_ATTRIBUTES_FILE], MAX_METADATA_BYTES)
        _check_attributes(stored, load_document(attributes or b"{}", f"{store.name}/{key}"))
    look.document, look.deletions, look.time, look.stamp = (hash(text), shape), deletions, now, stamp
    return shape


def _check_attributes(stored: StoredArray, attributes: Document) -> None:
    for name in stored.fixed_attributes:
        old, new = stored.metadata.attributes.get(name), attributes.get(name)
        if old != new and repr(old) != repr(new):  # NaN equals itself as text
            raise MetadataError(f"{stored.name} had {name} {old!r} when it was opened, and now {new!r}; open it again")


def shape_now(stored: StoredArray, some_keys: Callable[[], list[str]] = list) -> Shape:
    """As `check_in_place`, for a reader. Some stores hold a consolidated copy and chunks, and no other document."""
    if math.isinf(stored.store.recheck_seconds):
        return stored.metadata.shape
    look = stored.last_look
    try:
        return check_in_place(stored)
    except (NodeNotFoundError, DeniedError, MetadataError) as error:
        if look.document[0] is not None or (look.is_from_own_document and not isinstance(error, DeniedError)):
            raise
        if isinstance(error, MetadataError) or not (isinstance(error, DeniedError) or _has_chunks(stored, some_keys)):
            error.add_note("If it was opened through consolidated metadata, that is stale: run consolidate_metadata.")
            raise
    look.time, look.deletions = time.monotonic(), deletion_count()
    return stored.metadata.shape


def _has_chunks(stored: StoredArray, some_keys: Callable[[], list[str]]) -> bool:
    """And nobody is deleting or replacing them."""
    store, lease = stored.store.uncached.lease_key(stored.prefix)
    with suppress(DeniedError):
        if store.read([lease], MAX_METADATA_BYTES) != [None]:
            return False
    first = stored.keys(np.zeros((1, len(stored.metadata.shape)), np.int64))
    if stored.store.holds_any(list({*first, *some_keys()})):
        return True
    with suppress(UnsupportedError, DeniedError):
        return any(stored.store.list_keys(stored.prefix))
    return False


@contextmanager
def writing_in_place(stored: StoredArray, selection: Selection) -> Iterator[None]:
    """Around a write. Chunks that are written in the old way would damage whatever is there now."""
    with turn(stored.store, stored.path):
        _check_within(stored, selection.end_along, check_in_place(stored), "write")
        yield
        try:
            check_in_place(stored)  # other libraries and machines do not wait for their turn
        except (MetadataError, NodeNotFoundError) as error:
            error.add_note("That happened during this write, whose chunks may now lie there, and be misread.")
            raise


def _check_within(stored: StoredArray, end_along: Callable[[int], int], shape: Shape, verb: str) -> None:
    """Nobody would see values outside the array, and a read would take the fill value there for data."""
    for axis, (length, known) in enumerate(zip(shape, stored.metadata.shape, strict=True)):
        if length < known and stored.metadata.is_stored and end_along(axis) > length:
            raise IndexError(
                f"{stored.name} has shrunk from {stored.metadata.shape} to {shape} since it was opened, "
                f"and this {verb} reaches outside it; open it again"
            )


def read_in_place(jobs: Sequence[Job], read: Callable[[Sequence[Job]], None]) -> None:
    """Calls `read`, and raises if the chunks that it found may be another array's."""
    while True:
        deletions, fetches = deletion_count(), [job.stored.last_look.fetches for job in jobs]
        due = [job for job in jobs if job.stored.store.recheck_seconds and job.stored.cache is None and _is_due(job)]
        looking = submit_or_run(partial(_look, due)) if due else None
        try:
            read(jobs)
        except (CorruptChunkError, NodeNotFoundError):
            with suppress(StoreError):
                _look([job for job in jobs if job.stored.has_document])  # which may explain it
            raise
        if looking:
            looking.result()
        for job, fetched in zip(jobs, fetches, strict=True):
            stored, look = job.stored, job.stored.last_look
            if (stored.cache is None or look.fetches != fetched) and _is_due(job):
                _look([job])
            if look.document[0] is not None and look.document[1] != stored.metadata.shape:
                _check_within(stored, job.end_along, look.document[1], "read")
        # An array of the same kind may have taken its place, and chunks were absent meanwhile.
        if deletions == deletion_count() or not any(may_be_deleted(job.stored.name, deletions) for job in jobs):
            return


def _is_due(job: Job) -> bool:
    stored, look = job.stored, job.stored.last_look
    if not stored.has_document:
        return False
    if not (seconds := stored.store.recheck_seconds):
        return look.stamp is None or look.stamp != stored.store.uncached.stamp(stored.document_key)
    if (deletions := deletion_count()) != look.deletions:
        if may_be_deleted(stored.name, look.deletions):
            return True
        look.deletions = deletions
    return time.monotonic() - look.time > seconds


def _look(jobs: Sequence[Job]) -> None:
    def look(job: Job) -> None:
        try:
            shape_now(job.stored, lambda: job.stored.keys(job.placement.objects[:_PROBED_KEYS]))
        except (MetadataError, NodeNotFoundError):
            if job.stored.cache is not None:
                job.stored.cache.forget()  # it may have taken in another array's chunks
            raise

    if len(jobs) == 1:
        look(jobs[0])
    elif distinct := list({id(job.stored.last_look): job for job in jobs}.values()):
        parallel_map(look, distinct, max(job.stored.store.concurrency for job in distinct) or 1)


def check_document(stored: StoredArray, document: Document | None) -> Shape:
    """Returns its shape. That and the attributes may differ, and another library may have spelled the rest anew."""
    if document is None:
        raise NodeNotFoundError(f"{stored.name} has been deleted since it was opened")
    old = stored.metadata
    if document | _NO_ATTRIBUTES == old.document | _NO_ATTRIBUTES:
        return old.shape
    if document.get("node_type") != "group":
        new = parse_array(NodeMetadata(old.format, "array", document, {}), stored.name)
        if _is_alike(stored, new):
            return new.shape
    raise replaced(stored.name)


def replaced(node_name: str) -> MetadataError:
    return MetadataError(f"{node_name} has been replaced by another node since it was opened; open it again")


def _is_alike(stored: StoredArray, new: ArrayMetadata) -> bool:
    old = stored.metadata
    return (
        _items(old) == _items(new)
        and (old.key_encoding == new.key_encoding or may_have_nested_keys(new))
        and all(map(_has_same_chunks, old.grid.axes, new.grid.axes, old.shape))
        and _coding(stored.layout) == _coding(bind_layout(new, stored.name))
    )


def _items(metadata: ArrayMetadata) -> tuple[Any, ...]:
    fill = metadata.fill
    return len(metadata.shape), metadata.stored_dtype, repr(fill.item()) if fill.dtype.hasobject else fill.tobytes()


def _coding(layout: Layout) -> tuple[Any, ...]:
    levels = [(level.axes, level.index_at_start, level.index_format) for level in layout.levels]
    return layout.grids[1:], levels, layout.chain.signature


def _has_same_chunks(old: GridAxis, new: GridAxis, size: int) -> bool:
    """Over the first `size` places. Growing adds chunks to a rectilinear axis, and gives an empty one a length."""
    if not size or old == new:
        return True
    runs = [axis.runs for axis in (old, new) if not isinstance(axis, RegularAxis)]
    firsts = np.concatenate([[0], *(np.cumsum([repeats for _, repeats in each]) for each in runs)])
    firsts = firsts[firsts <= old.chunk_at(np.array(size - 1))]
    return bool((old.length_of(firsts) == new.length_of(firsts)).all())
