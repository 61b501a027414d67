"""Chunk grids, regular and rectilinear."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from zarr_gpu.tables import Shape, Table, offsets_of


@dataclass(frozen=True)
class RegularAxis:
    length: int

    @property
    def longest(self) -> int:
        return self.length

    def chunk_at(self, positions: Table) -> Table:
        return positions // self.length

    def start_of(self, chunks: Table) -> Table:
        return chunks * self.length

    def length_of(self, chunks: Table) -> Table:
        return np.full_like(chunks, self.length)


@dataclass(frozen=True)
class VaryingAxis:
    """Chunk lengths as (length, repeats) runs, which are never expanded."""

    runs: tuple[tuple[int, int], ...]

    @property
    def longest(self) -> int:
        return int(self._columns[0].max())

    @cached_property
    def _columns(self) -> tuple[Table, Table, Table]:
        """Each run's chunk length, first chunk and first position."""
        lengths, repeats = np.array(self.runs, np.int64).T
        return lengths, offsets_of(repeats), offsets_of(lengths * repeats)

    def chunk_at(self, positions: Table) -> Table:
        lengths, firsts, starts = self._columns
        run = starts.searchsorted(positions, "right") - 1
        return firsts[run] + (positions - starts[run]) // lengths[run]

    def start_of(self, chunks: Table) -> Table:
        lengths, firsts, starts = self._columns
        run = firsts.searchsorted(chunks, "right") - 1
        return starts[run] + (chunks - firsts[run]) * lengths[run]

    def length_of(self, chunks: Table) -> Table:
        lengths, firsts, _ = self._columns
        return lengths[firsts.searchsorted(chunks, "right") - 1]


GridAxis: TypeAlias = RegularAxis | VaryingAxis


@dataclass(frozen=True)
class ChunkGrid:
    """Tables of chunks have a row per chunk and a column per axis. Edge chunks have their full length."""

    axes: tuple[GridAxis, ...]

    @classmethod
    def regular(cls, chunk_shape: Shape) -> "ChunkGrid":
        return cls(tuple(map(RegularAxis, chunk_shape)))

    @cached_property
    def is_regular(self) -> bool:
        return all(isinstance(axis, RegularAxis) for axis in self.axes)

    @cached_property
    def largest_shape(self) -> Shape:
        """The chunk shape of a regular grid."""
        return tuple(axis.longest for axis in self.axes)

    def counts(self, shape: Shape) -> Shape:
        """How many chunks an array of `shape` has along each axis."""
        return tuple(
            int(axis.chunk_at(np.array(size - 1))) + 1 if size else 0
            for axis, size in zip(self.axes, shape, strict=True)
        )

    def chunks_at(self, positions: Table) -> Table:
        if self.is_regular:
            return positions // self._lengths
        return np.column_stack([axis.chunk_at(column) for axis, column in zip(self.axes, positions.T, strict=True)])

    def starts_of(self, chunks: Table) -> Table:
        if self.is_regular:
            return chunks * self._lengths
        return np.column_stack([axis.start_of(column) for axis, column in zip(self.axes, chunks.T, strict=True)])

    def shapes_of(self, chunks: Table) -> Table:
        if self.is_regular:
            return self._lengths[None].repeat(len(chunks), 0)
        return np.column_stack([axis.length_of(column) for axis, column in zip(self.axes, chunks.T, strict=True)])

    @cached_property
    def _lengths(self) -> Table:
        return np.array(self.largest_shape, np.int64)
