"""Assignment from another stored array, which may be larger than memory."""

import math
from typing import Any

import numpy as np

from zarr_gpu.engine.blocks.boxes import boxes_of, is_strided
from zarr_gpu.engine.blocks.sources import block_source
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.rehearsal import may_refuse_values
from zarr_gpu.hierarchy.overlap import is_same_node, place_of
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
        and not is_same_node(place, Place(stored.store, stored.path))
    )


def assign_in_blocks(stored: StoredArray, selection: Selection, source: Any) -> None:
    blocks = block_source(source)
    items = math.ceil(BLOCK_BYTES / max(blocks.dtype.itemsize, stored.metadata.dtype.itemsize))
    for box in boxes_of(selection, stored.metadata.grid, items, blocks.chunks):
        write_selection(stored, selection.then(numpy_index(box, selection.shape)), source[box])
