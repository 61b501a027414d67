"""The plan: which chunks a selection touches, and which pieces to copy out of each or into each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.tables import Shape, Table, expand


@dataclass(frozen=True)
class Run:
    """Item `i` of a piece is at `start + i * step` along `axis` of its chunk, and at `target + i` in the result.

    With no axis (a new axis, or the number of a box) it does not move in the chunk.
    """

    axis: int | None
    step: int = 1


@dataclass(frozen=True, eq=False)
class Picks:
    """Item `i` of a piece is at `local[k][start + i]` along `axes[k]`, and at `position[start + i]` in the result.

    Within a piece `position` rises, so the last of repeated points is the one that NumPy would assign.
    """

    axes: tuple[int, ...]
    local: tuple[Table, ...]
    position: Table


@dataclass(frozen=True, eq=False)
class Plan:
    """A piece is the product of one stretch of each dimension. Pieces cover the result once, padding aside.

    Every axis of the array belongs to exactly one dimension. `shape` is the selection's shape with the
    dimensions of each `Picks` flattened and ones for integers, so the result reshapes to it in C order.
    """

    shape: Shape
    dims: tuple[Run | Picks, ...]
    chunks: Table  # (chunks, rank): distinct coordinates in the grid of innermost chunks
    row: Table  # (pieces,): each piece's row of `chunks`; sorted, and every chunk has a piece
    start: Table  # (pieces, dims)
    count: Table  # (pieces, dims); never zero
    target: Table  # (pieces, dims); zero for `Picks`

    @cached_property
    def first_piece(self) -> Table:
        """The pieces of chunk `i` are `first_piece[i]` to `first_piece[i + 1]`."""
        if len(self.row) == len(self.chunks):
            return np.arange(len(self.chunks) + 1)
        return self.row.searchsorted(np.arange(len(self.chunks) + 1))

    def pieces_of(self, rows: Table) -> tuple[Table, Table]:
        """For each piece of these chunks: its chunk's index into `rows`, and its number."""
        if len(self.row) == len(self.chunks):
            return np.arange(len(rows)), rows
        first = self.first_piece[rows]
        owner, within = expand(self.first_piece[rows + 1] - first)
        return owner, first[owner] + within

    def take(self, rows: Table) -> "Plan":
        """The plan for these chunks alone, in this order."""
        if len(rows) == len(self.chunks) and not np.count_nonzero(rows - np.arange(len(rows))):
            return self
        row, pieces = self.pieces_of(rows)
        # `take` moves rows several times quicker than indexing does.
        start, count, target = (table.take(pieces, axis=0) for table in (self.start, self.count, self.target))
        return Plan(self.shape, self.dims, self.chunks.take(rows, axis=0), row, start, count, target)

    def part(self, begin: int, end: int) -> "Plan":
        """The plan for a stretch of the chunks."""
        if end - begin == len(self.chunks):
            return self
        pieces = slice(self.first_piece[begin], self.first_piece[end])
        start, count, target = self.start[pieces], self.count[pieces], self.target[pieces]
        return Plan(self.shape, self.dims, self.chunks[begin:end], self.row[pieces] - begin, start, count, target)
