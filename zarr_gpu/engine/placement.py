"""Which stored object holds each chunk, and at which entry of each level's shard index."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.codecs.layout import Layout
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.tables import Flags, Table, sort_rows


@dataclass(frozen=True, eq=False)
class Placement:
    """Tables have a row per chunk; lists have an item per level of sharding, outermost first."""

    objects: Table  # coordinates in the grid of stored objects
    entries: list[Table]
    entry_counts: list[Table]
    index_shapes: list[Table]  # chunks per shard, in array axes

    @cached_property
    def by_object(self) -> tuple[Table, Flags]:
        """The order that brings each object's chunks together, and which of them is then its first."""
        return sort_rows(list(self.objects.T), len(self.objects))


def place_chunks(layout: Layout, chunks: Table) -> Placement:
    if not layout.levels:
        return Placement(chunks, [], [], [])
    chunks = np.asfortranarray(chunks)  # so that NumPy's inner loops run down the columns
    entries, entry_counts, index_shapes = [], [], []
    for level, grid, inner in zip(layout.levels[::-1], layout.grids[-2::-1], layout.grids[:0:-1], strict=True):
        origins = inner.starts_of(chunks)
        chunks = grid.chunks_at(origins)
        within = inner.chunks_at(origins - grid.starts_of(chunks))
        alike = len(chunks) if grid.is_regular else 1  # the chunks that one row of `shapes` stands for
        shapes = inner.chunks_at(grid.shapes_of(chunks[:1] if grid.is_regular else chunks))
        entry = np.zeros(len(chunks), np.int64)
        for axis in level.axes:
            entry = entry * shapes[:, axis] + within[:, axis]
        entries.append(entry)
        entry_counts.append(shapes.prod(axis=1).repeat(alike))
        index_shapes.append(shapes.repeat(alike, axis=0))
    return Placement(chunks, entries[::-1], entry_counts[::-1], index_shapes[::-1])


def describe_chunk(stored: StoredArray, chunk: Table) -> str:
    """The array and key of one chunk, and its place in its shard, for messages."""
    layout = stored.layout
    objects = place_chunks(layout, chunk[None]).objects
    (key,) = stored.metadata.key_encoding.keys("", objects)
    if not layout.levels:
        return f"{stored.name}, chunk {key}"
    within = chunk - layout.grid.chunks_at(layout.grids[0].starts_of(objects))[0]
    return f"{stored.name}, shard {key}, chunk {tuple(within.tolist())}"
