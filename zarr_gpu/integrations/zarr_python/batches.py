"""From zarr-python's list of chunks, each with its own part of a selection, back to the whole selection."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.plan.selection import AxisMap, Line, Selection
from zarr_gpu.tables import Table


class Entry(NamedTuple):
    """An item of a batch, as zarr-python orders it."""

    path: Any
    spec: Any
    in_chunk: Any
    in_result: Any
    is_complete: bool


class _Stretch(NamedTuple):
    """Along one axis: where a chunk's items are in the array, and in the result."""

    source: range | Table
    target: range | Table


def selection_of(
    entries: Sequence[Entry], chunks: Table, grid: ChunkGrid, drop_axes: Sequence[int]
) -> Selection | None:
    """`chunks` has each entry's coordinates. None unless the entries together fill a result once."""
    origins = grid.starts_of(chunks)
    if not isinstance(entries[0].in_result, tuple):
        return _points(entries, origins)
    dropped = [axis in drop_axes or isinstance(key, int | np.integer) for axis, key in enumerate(entries[0].in_chunk)]
    # The batch is the product of its axes, so one entry speaks for all that share a coordinate.
    speakers = [np.unique(column, return_index=True)[1].tolist() for column in chunks.T]
    if math.prod(map(len, speakers)) != len(entries) or len(entries[0].in_result) != dropped.count(False):
        return None
    shape: list[int] = []
    maps: list[AxisMap] = []
    for axis, rows in enumerate(speakers):
        sources = [
            _positions(entries[row].in_chunk[axis], entries[row].spec.shape[axis], int(origins[row, axis]))
            for row in rows
        ]
        if dropped[axis]:
            maps.append(Line(int(sources[0][0])))
            continue
        length = sum(map(len, sources))
        targets = [_positions(entries[row].in_result[len(shape)], length) for row in rows]
        if (found := _joined(list(map(_Stretch, sources, targets)), length)) is None:
            return None
        along = [length if dim == len(shape) else 1 for dim in range(dropped.count(False))]
        maps.append(Line(found.start, found.step, len(shape)) if isinstance(found, range) else found.reshape(along))
        shape.append(length)
    return Selection(tuple(shape), tuple(maps))


def _points(entries: Sequence[Entry], origins: Table) -> Selection | None:
    counts = [len(entry.in_chunk[0]) for entry in entries]
    length = sum(counts)
    target = np.concatenate([_as_table(_positions(entry.in_result, length)) for entry in entries])
    maps = []
    for axis, column in enumerate(origins.T):
        source = np.concatenate([entry.in_chunk[axis] for entry in entries]).astype(np.int64) + column.repeat(counts)
        if (found := _placed(source, target)) is None:
            return None
        maps.append(found)
    return Selection((length,), tuple(maps))


def _positions(key: Any, length: int, origin: int = 0) -> range | Table:
    if isinstance(key, slice):
        start, stop, step = key.indices(length)
        return range(origin + start, origin + stop, step)
    key = np.ravel(key)
    return origin + (np.flatnonzero(key) if key.dtype == bool else key.astype(np.int64))


def _as_table(positions: range | Table) -> Table:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


def _joined(stretches: Sequence[_Stretch], length: int) -> range | Table | None:
    """The place in the array of each place in the result; a range where the user gave a slice."""
    if isinstance(first := stretches[0].source, range):
        line = range(first.start, first.start + length * first.step, first.step)
        if all(_follows(stretch, line) for stretch in stretches):
            return line
    sources, targets = (np.concatenate(list(map(_as_table, side))) for side in zip(*stretches, strict=True))
    found = _placed(sources, targets)
    # With two index arrays, or one and an integer, zarr-python turns slices into arrays too. Runs copy faster.
    if found is not None and length > 1 and (steps := np.diff(found))[0] > 0 and (steps == steps[0]).all():
        return range(int(found[0]), int(found[-1]) + 1, int(steps[0]))
    return found


def _follows(stretch: _Stretch, line: range) -> bool:
    source, target = stretch
    are_ranges = isinstance(source, range) and isinstance(target, range)
    return are_ranges and line[target[0] : target[-1] + 1] == source if len(target) else False


def _placed(source: Table, target: Table) -> Table | None:
    if len(source) != len(target) or not len(target) or target.max() >= len(target):
        return None
    table = np.full(len(target), -1, np.int64)
    table[target] = source
    return table if table.min() >= 0 else None
