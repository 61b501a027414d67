"""Cuts a selection into boxes, for work that would take too much memory all at once."""

import math
from collections.abc import Iterator

from zarr_gpu.engine.blocks.tiling import Box, choose_tiling
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.selection import Line, Selection
from zarr_gpu.tables import Shape


def is_strided(selection: Selection) -> bool:
    """It has no index array, so it names no item twice."""
    return all(isinstance(line, Line) for line in selection.maps)


def cell_shape(selection: Selection, grid: ChunkGrid) -> Shape:
    """How many successive items along each dimension come from one cell of the grid."""
    lengths = [1] * len(selection.shape)
    for line, length in zip(selection.maps, grid.largest_shape, strict=True):
        if isinstance(line, Line) and line.dim is not None and line.step:
            lengths[line.dim] = max(1, length // abs(line.step))
    return tuple(lengths)


def boxes_of(
    selection: Selection, grid: ChunkGrid, items: int, source_chunks: Shape | None = None, most_parts: int = 1
) -> Iterator[Box]:
    """In C order, of whole cells of the grid where that can be. A cell of more `items` has up to `most_parts`.

    Boxes grow to several times `items` where that saves much decoding of `source_chunks`.
    """
    units, rank = list(cell_shape(selection, grid)), len(selection.shape)
    leads = [0] * rank  # the items of the first cell that lie before the selection
    for line in selection.maps:
        if isinstance(line, Line) and line.dim is not None and line.step == 1:
            leads[line.dim] = line.start % units[line.dim]
    while most_parts > 1 and math.prod(units) > items:
        longest = units.index(max(units))
        units[longest], most_parts = -(-units[longest] // 2), most_parts // 2
    shape = tuple(map(int.__add__, selection.shape, leads))
    cells = ChunkGrid.regular(tuple(units))
    for _, box in choose_tiling(shape, cells, source_chunks or (1,) * rank, (0,) * rank, items, 8 * items).boxes():
        if all(part.stop > lead for part, lead in zip(box, leads, strict=True)):
            yield tuple(
                slice(max(part.start - lead, 0), part.stop - lead) for part, lead in zip(box, leads, strict=True)
            )
