"""Chunk grids, regular and rectilinear, and the `chunk_grid` of a v3 document."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata.fields import (
    MAX_LENGTH,
    Document,
    as_chunk_shape,
    as_extension,
    as_integer,
    as_list,
    check_understood,
    invalid,
    unsupported,
)
from zarr_gpu.tables import Shape, Table, offsets_of

_FIELD = "chunk_grid.chunk_shapes"


@dataclass(frozen=True)
class RegularAxis:
    """An axis whose chunks all have one length."""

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
    """An axis of a rectilinear grid. Its chunk lengths are (length, repeats) runs, which are never expanded."""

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
    """Maps positions to chunks. Its tables have a row per chunk and a column per axis. Edge chunks count in full."""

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
        """Return how many chunks an array of `shape` has along each axis."""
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


def parse_grid(value: object, shape: Shape) -> ChunkGrid:
    name, configuration = as_extension(value, "chunk_grid")
    if name == "regular":
        check_understood(configuration, {"chunk_shape"}, "chunk_grid.")
        return ChunkGrid.regular(as_chunk_shape(configuration.get("chunk_shape"), "chunk_grid.chunk_shape", shape))
    if name != "rectilinear":
        raise unsupported("chunk_grid", name)
    if configuration.get("kind") != "inline":
        raise unsupported("chunk_grid.kind", configuration.get("kind"))
    check_understood(configuration, {"kind", "chunk_shapes"}, "chunk_grid.")
    axes = as_list(configuration.get("chunk_shapes"), _FIELD)
    if len(axes) != len(shape):
        raise invalid(_FIELD, f"a list of {len(shape)} entries, one for each axis", axes)
    return ChunkGrid(tuple(map(_parse_axis, axes, shape)))


def _parse_axis(value: object, size: int) -> GridAxis:
    if not isinstance(value, list):
        return RegularAxis(as_integer(value, f"each length in {_FIELD}", 1))
    runs = groupby(map(_parse_run, value), key=lambda run: run[0])
    axis = VaryingAxis(tuple((length, sum(repeats for _, repeats in equal)) for length, equal in runs))
    if not size <= _extent(axis) <= MAX_LENGTH:
        raise MetadataError(f"{_FIELD} adds up to {_extent(axis)} along an axis of length {size}")
    return axis if axis.runs else RegularAxis(1)


def _parse_run(entry: Any) -> tuple[int, int]:
    pair = entry if isinstance(entry, list) else [entry, 1]
    if len(pair) != 2:
        raise invalid(f"each run in {_FIELD}", "[length, repeats]", entry)
    return as_integer(pair[0], f"each length in {_FIELD}", 1), as_integer(pair[1], f"each count in {_FIELD}", 1)


def _extent(axis: VaryingAxis) -> int:
    return sum(length * repeats for length, repeats in axis.runs)


def write_grid(grid: ChunkGrid) -> Document:
    if grid.is_regular:
        return {"name": "regular", "configuration": {"chunk_shape": list(grid.largest_shape)}}
    axes = [
        axis.length
        if isinstance(axis, RegularAxis)
        else [length if repeats == 1 else [length, repeats] for length, repeats in axis.runs]
        for axis in grid.axes
    ]
    return {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": axes}}


def extend_grid(grid: ChunkGrid, shape: Shape, units: Shape) -> ChunkGrid:
    """Add a chunk to each axis whose listed lengths end short of `shape`: the rest, rounded up to that axis's unit."""
    axes: list[GridAxis] = []
    for axis, size, unit in zip(grid.axes, shape, units, strict=True):
        if isinstance(axis, VaryingAxis) and (short := size - _extent(axis)) > 0:
            axes.append(VaryingAxis((*axis.runs, (-(-short // unit) * unit, 1))))
        else:
            axes.append(axis)
    return ChunkGrid(tuple(axes))
