"""Assignment from another stored array, which may be larger than memory."""

import math
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.boxes import boxes_of, is_strided
from zarr_gpu.engine.blocks.sources import StoredSource, block_source
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.engine.results import prepare_selection
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.rehearsal import may_refuse_values
from zarr_gpu.hierarchy.overlap import are_apart, is_same_node, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.limits import MiB
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.plan.selection import Selection

# Enough to keep every core, or several waves of the device route, busy.
BLOCK_BYTES = 256 * MiB


def goes_in_blocks(stored: StoredArray, selection: Selection, source: Any) -> bool:
    """Whether it is large, and a block can be written before the next is read without changing the outcome."""
    if selection.size * stored.metadata.dtype.itemsize <= BLOCK_BYTES or (place := place_of(source)) is None:
        return False
    given, wanted = native(np.dtype(source.dtype)), stored.metadata.dtype
    return (
        tuple(source.shape) == selection.shape
        and is_strided(selection)
        and (given == wanted or {given.kind, wanted.kind} <= set("biufc"))
        and not may_refuse_values(stored)
        and not _may_overlap(stored, selection, source, place)
    )


def _may_overlap(stored: StoredArray, selection: Selection, source: Any, place: Place) -> bool:
    """Under another name, the array itself has the same shape and type. That is harmless if no item moves."""
    target, read = Place(stored.store, stored.path), block_source(source)
    if are_apart(place, target) or is_same_node(place, target):
        return not are_apart(place, target)
    whole = read.stored.metadata if isinstance(read, StoredSource) else read
    part = read.selection if isinstance(read, StoredSource) else Selection.whole(read.shape)
    is_twin = (whole.shape, whole.dtype) == (stored.metadata.shape, stored.metadata.dtype)
    return is_twin and not (is_strided(part) and part.maps == selection.maps)


def assign_in_blocks(stored: StoredArray, selection: Selection, source: Any) -> None:
    blocks = block_source(source)
    items = math.ceil(BLOCK_BYTES / max(blocks.dtype.itemsize, stored.metadata.dtype.itemsize))
    for box in boxes_of(selection, stored.metadata.grid, items, blocks.chunks):
        write_selection(stored, selection.then(numpy_index(box, selection.shape)), source[box])


def copy_box(source: StoredArray, target: StoredArray, box: Box) -> None:
    """Between two arrays of one shape and type."""
    selection = numpy_index((*box, ...), target.metadata.shape)
    for part in boxes_of(selection, target.metadata.grid, math.ceil(BLOCK_BYTES / target.metadata.dtype.itemsize)):
        block = selection.then(numpy_index(part, selection.shape))
        write_selection(target, block, prepare_selection(source, block).run())
