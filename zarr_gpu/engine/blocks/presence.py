"""Which blocks have anything stored under them, from one listing of the source."""

import itertools
from collections.abc import Iterator

import numpy as np

from zarr_gpu.engine.blocks.tiling import Box, Tiling
from zarr_gpu.engine.inventory import BATCH_KEYS, objects_among
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.metadata.parse import file_of
from zarr_gpu.tables import Shape, Table


def occupied_boxes(source: StoredArray, tiling: Tiling) -> list[tuple[int, Box]] | None:
    """By rising number, each cut down to whole objects around what is stored; None if there is no telling."""
    spans: dict[Shape, tuple[Shape, Shape]] = {}
    try:
        for objects in _stored_objects(source):
            starts = source.metadata.grid.starts_of(objects)
            lasts = starts + np.minimum(source.metadata.grid.shapes_of(objects), tiling.shape - starts) - 1
            first, last = (tiling.grid.chunks_at(positions).tolist() for positions in (starts, lasts))
            for low, high in zip(first, last, strict=True):
                _widen(spans, tiling.steps, low, high)
    except (UnsupportedError, StoreError):  # it may be read, but not listed
        return None
    return [(tiling.number_of(block), tiling.box_of(*spans[block])) for block in sorted(spans)]


def _stored_objects(source: StoredArray) -> Iterator[Table]:
    document, has_document = source.prefix + file_of(source.metadata.format, "array"), False
    listing = source.store.list_keys(source.prefix)
    while listed := list(itertools.islice(listing, BATCH_KEYS)):
        has_document = has_document or document in listed
        yield objects_among(source, listed)
    if not has_document:
        raise UnsupportedError(f"the listing of {source.name} lacks its document, so it may lack chunks too")


def _widen(spans: dict[Shape, tuple[Shape, Shape]], steps: Shape, first: list[int], last: list[int]) -> None:
    """Adds the target's objects from `first` through `last` to the blocks that hold them."""
    parts = [
        [(block, max(low, block * step), min(high + 1, (block + 1) * step)) for block in _blocks(low, high, step)]
        for low, high, step in zip(first, last, steps, strict=True)
    ]
    for part in itertools.product(*parts):
        block, low, end = zip(*part, strict=True)
        known_low, known_end = spans.get(block, (low, end))
        spans[block] = tuple(map(min, low, known_low)), tuple(map(max, end, known_end))


def _blocks(low: int, high: int, step: int) -> range:
    return range(low // step, high // step + 1)
