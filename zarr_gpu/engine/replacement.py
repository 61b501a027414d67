"""Notices that an array was deleted, or replaced by one that is stored in another way, since it was opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from zarr_gpu.codecs.layout import Layout, bind_layout
from zarr_gpu.engine.deletions import deletion_count, may_be_deleted
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.turns import turn
from zarr_gpu.errors import MetadataError, NodeNotFoundError
from zarr_gpu.limits import MAX_METADATA_BYTES
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import GridAxis, RegularAxis
from zarr_gpu.metadata.json_text import load_document
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.parse import file_of, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape

_NO_ATTRIBUTES: Document = {"attributes": None}


def check_in_place(stored: StoredArray) -> Shape:
    """Takes one small read, and returns the shape that is stored now."""
    deletions, key = deletion_count(), stored.prefix + file_of(stored.metadata.format, "array")
    (text,) = stored.store.uncached.read([key], MAX_METADATA_BYTES)
    seen_hash, shape = stored.last_look.document
    if text is None or hash(text) != seen_hash:
        shape = check_document(stored, None if text is None else load_document(text, f"{stored.store.name}/{key}"))
    stored.last_look.document, stored.last_look.deletions = (hash(text), shape), deletions
    return shape


@contextmanager
def writing_in_place(stored: StoredArray, selection: Selection) -> Iterator[None]:
    """Around a write. Chunks that are written in the old way would damage whatever is there now."""
    with turn(stored.store, stored.path):
        _check_within(stored, selection, check_in_place(stored))
        yield
        try:
            check_in_place(stored)  # other libraries and machines do not wait for their turn
        except (MetadataError, NodeNotFoundError) as error:
            error.add_note("That happened during this write, whose chunks may now lie there, and be misread.")
            raise


def _check_within(stored: StoredArray, selection: Selection, shape: Shape) -> None:
    """Nobody would see values outside the array, and its next growth would clear them."""
    for axis, (length, known) in enumerate(zip(shape, stored.metadata.shape, strict=True)):
        if length < known and stored.metadata.is_stored and selection.end_along(axis) > length:
            raise IndexError(
                f"{stored.name} has shrunk from {stored.metadata.shape} to {shape} since it was opened, "
                "and this write reaches outside it; open it again"
            )


def check_not_deleted_here(stored: StoredArray) -> None:
    """Before and after a read. It asks the store only if this process has deleted the array or a group above it."""
    if (deletions := deletion_count()) != stored.last_look.deletions:
        if may_be_deleted(stored.name, stored.last_look.deletions):
            with turn(stored.store, stored.path):
                check_in_place(stored)
        stored.last_look.deletions = deletions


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
