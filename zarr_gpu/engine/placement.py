"""Which stored object holds each chunk, and at which entry of each level's shard index."""

from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.layout import Layout
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.tables import Table


@dataclass(frozen=True, eq=False)
class Placement:
    """Tables have a row per chunk; lists have an item per level of sharding, outermost first."""

    objects: Table  # coordinates in the grid of stored objects
    entries: list[Table]
    entry_counts: list[Table]
    index_shapes: list[Table]  # chunks per shard, in array axes


def place_chunks(layout: Layout, chunks: Table) -> Placement:
    if not layout.levels:
        return Placement(chunks, [], [], [])
    origins = layout.grid.starts_of(np.asfortranarray(chunks))  # so that NumPy's inner loops run down the columns
    shards = [grid.chunks_at(origins) for grid in layout.grids[:-1]]
    placement = Placement(shards[0], [], [], [])
    for level, shard, grid, inner in zip(layout.levels, shards, layout.grids, layout.grids[1:], strict=False):
        lengths = np.array(inner.largest_shape, np.int64)
        within = (origins - grid.starts_of(shard)) // lengths
        alike = len(chunks) if grid.is_regular else 1  # the chunks that one row of `shapes` stands for
        shapes = grid.shapes_of(shard[:1] if grid.is_regular else shard) // lengths
        entry = np.zeros(len(chunks), np.int64)
        for axis in level.axes:
            entry = entry * shapes[:, axis] + within[:, axis]
        placement.entries.append(entry)
        placement.entry_counts.append(shapes.prod(axis=1).repeat(alike))
        placement.index_shapes.append(shapes.repeat(alike, axis=0))
    return placement


def describe_chunk(stored: StoredArray, chunk: Table) -> str:
    """The array and key of one chunk, and its place in its shard, for messages."""
    layout = stored.layout
    objects = place_chunks(layout, chunk[None]).objects
    (key,) = stored.metadata.key_encoding.keys("", objects)
    if not layout.levels:
        return f"{stored.name}, chunk {key}"
    within = chunk - layout.grid.chunks_at(layout.grids[0].starts_of(objects))[0]
    return f"{stored.name}, shard {key}, chunk {tuple(within.tolist())}"
