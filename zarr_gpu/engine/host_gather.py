"""Copies a plan's pieces between chunks and NumPy arrays."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from zarr_gpu.engine.host_copy import copy_box, take_outer, windows
from zarr_gpu.engine.target import Target, castable
from zarr_gpu.plan.pieces import Picks, Plan, Run
from zarr_gpu.tables import Bytes, Shape, Table, Values, expand, rows_where, sort_rows

Key = tuple[Any, ...]

# Copying pieces of one shape by one call costs as much as copying this many one by one.
_LEAST_ALIKE = 8
# Listing more combinations of a piece's picks than this takes longer than copying the piece on its own.
_MOST_POINTS = 256
# A chunk with this many pieces is likely to have some of one shape.
_MANY_PIECES = 32
# One call copies at most this many items through a temporary. A box's corners take as much memory as so many more.
_MOST_ITEMS, _CORNER_ITEMS = 1 << 22, 64
# Windows have twice the axes of what they show, and NumPy allows 64.
_MOST_DIMS = 31


class PieceCopier:
    """Chunks are in array axes. `values` has the plan's shape; both may have the same further axes after those.

    Both sides are arranged to put picks first, where NumPy leaves the dimensions of index arrays.
    """

    def __init__(self, plan: Plan, values: Values, scaling: Target | None = None) -> None:
        picks = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Picks)]
        runs = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Run)]
        dims = [dim for dim, _ in picks + runs]
        further = range(values.ndim - len(dims))
        axes = [axis for _, kind in picks for axis in kind.axes]
        # A run with no axis gets one of length 1 in the chunk, which then broadcasts.
        self._new_axes = (*[slice(None)] * len(axes), *(None if run.axis is None else slice(None) for _, run in runs))
        axes += [run.axis for _, run in runs if run.axis is not None]
        self._plan, self._picks, self._runs = plan, picks, runs
        self._dims = [*dims, *(len(dims) + axis for axis in further)]
        self._axes = [*axes, *(len(axes) + axis for axis in further)]
        self._values = values.transpose(self._dims)
        self._is_outer = len(picks) > 1 and all(len(kind.axes) == 1 for _, kind in picks)
        self._scattered_shape: Shape | None = None  # chunks of one shape all lie in the values with the same strides
        self._scaling = None
        if scaling is not None and scaling.scale is not None and scaling.offset is not None:
            self._scaling = [self._spread(table, scaling) for table in (scaling.scale, scaling.offset)]

    def _spread(self, per_channel: Values, target: Target) -> Values:
        shape = [-1 if dim == target.channel_dim else 1 for dim in self._dims]
        return np.broadcast_to(per_channel.astype(target.working_dtype).reshape(shape), self._values.shape)

    def gather(self, row: int, chunk: Values) -> None:
        pieces = self._pieces_of(row)
        if pieces.stop - pieces.start >= _MANY_PIECES and not chunk.dtype.hasobject:
            self.gather_many(np.array([row]), chunk[None])
            return
        source = chunk.transpose(self._axes)[self._new_axes]
        for chunk_key, values_key in self._keys(pieces):
            self._gather_piece(source, chunk_key, values_key)

    def gather_many(self, rows: Table, chunks: Values) -> None:
        """`chunks` has the rows' chunks along a first axis."""
        sources = chunks.transpose(0, *(axis + 1 for axis in self._axes))
        steps = [0 if run.axis is None else run.step for _, run in self._runs]
        for slots, pieces, counts in self._by_shape(rows):
            if counts is None:
                for slot, keys in zip(slots.tolist(), self._keys(pieces), strict=True):
                    self._gather_piece(sources[slot, *self._new_axes], *keys)
                continue
            piece, corners, places = self._corners(pieces)
            boxes = windows(sources[:, *self._new_axes], 1 + len(corners) - len(counts), counts, steps)
            key: Key = (slots[piece], *corners)
            if len(piece) == len(rows) and not np.any(corners) and (key[0] == np.arange(len(rows))).all():
                key = (slice(None), *[0] * len(corners))  # a view, which saves a copy
            self._store_boxes(places, counts, boxes[key])

    def fill(self, rows: Table, value: Values) -> None:
        """As if the rows' chunks held `value` throughout."""
        for _, pieces, counts in self._by_shape(rows):
            if counts is None:
                for _, values_key in self._keys(pieces):
                    self._store(values_key, value)
            else:
                self._store_boxes(self._corners(pieces)[2], counts, value)

    def scatter(self, rows: Table, chunks: Values) -> None:
        """`gather_many` in reverse. Where a dimension repeats one item of a chunk, its last value stays."""
        targets = chunks.transpose(0, *(axis + 1 for axis in self._axes))[:, *self._new_axes]
        steps = [0 if run.axis is None else run.step for _, run in self._runs]
        last = (slice(None),) * len(self._picks) + tuple(slice(0 if step else -1, None) for step in steps)
        for slots, pieces, counts in self._by_shape(rows):
            if counts is None:
                for slot, (chunk_key, values_key) in zip(slots.tolist(), self._keys(pieces), strict=True):
                    _assign_cast(targets[slot], chunk_key, self._values[values_key][last])
                continue
            piece, corners, places = self._corners(pieces)
            boxes = windows(self._values, len(self._picks), counts, [1] * len(counts))[tuple(places)]
            boxes = boxes[:, *last[len(self._picks) :]]
            holes = windows(targets, 1 + len(corners) - len(counts), boxes.shape[1 : 1 + len(counts)], steps)
            _assign_cast(holes, (slots[piece], *corners), boxes)

    def may_hold_chunks(self, dtype: np.dtype[Any]) -> bool:
        """Whether decoded chunks of this type could lie in the values as they are."""
        return not (self._picks or self._scaling or dtype.hasobject) and dtype == self._values.dtype

    def place_of(self, row: int, shape: Shape, memory_axes: Shape) -> Bytes | None:
        """Given `may_hold_chunks`: the part of the values that is, byte for byte, the whole chunk, if any is."""
        if shape == self._scattered_shape:
            return None
        first, end = self._plan.first_piece[row : row + 2].tolist()
        if end - first != 1:
            return None
        counts, targets, key = self._plan.count[first].tolist(), self._plan.target[first].tolist(), []
        for (_, run), count, target in zip(self._runs, counts, targets, strict=True):
            if count != (1 if run.axis is None else shape[run.axis]) or (run.step != 1 and count > 1):
                return None
            key.append(target if run.axis is None else slice(target, target + count))
        place = self._values[(*key, ...)].transpose([self._axes.index(axis) for axis in memory_axes])
        if place.flags.c_contiguous:
            return place.reshape(-1).view(np.uint8)
        self._scattered_shape = shape
        return None

    def _pieces_of(self, row: int) -> slice:
        return slice(*self._plan.first_piece[row : row + 2].tolist())

    def _gather_piece(self, source: Values, chunk_key: Key, values_key: Key) -> None:
        piece = take_outer(source, chunk_key, len(self._picks)) if self._is_outer else source[chunk_key]
        self._store(values_key, piece)

    def _store_boxes(self, places: list[Table], counts: list[int], boxes: Values) -> None:
        self._store(tuple(places), boxes, lambda array: windows(array, len(self._picks), counts, [1] * len(counts)))

    def _store(self, key: Key, piece: Values, view: Callable[[Values], Values] = lambda array: array) -> None:
        """`key` indexes a `view` of the values."""
        source, target = piece.dtype, self._values.dtype
        if self._scaling is None and (source == target or (source.kind in "biu" and target.itemsize >= 4)):
            _assign(view(self._values), key, piece)  # nothing can overflow
            return
        with np.errstate(all="ignore"):
            if self._scaling is not None:
                scale, offset = map(view, self._scaling)
                piece = piece.astype(scale.dtype) * scale[key]
                piece += offset[key]
            _assign(view(self._values), key, castable(piece, target))

    def _keys(self, pieces: slice | Table) -> Iterator[tuple[Key, Key]]:
        """The key into the chunk and the key into the values, for each piece."""
        plan = self._plan
        tables = plan.start[pieces].tolist(), plan.count[pieces].tolist(), plan.target[pieces].tolist()
        for starts, counts, targets in zip(*tables, strict=True):
            chunk_key: list[Any] = []
            values_key: list[Any] = []
            for place, (dim, picks) in enumerate(self._picks, 1):
                points = (slice(starts[dim], starts[dim] + counts[dim]), *[None] * (len(self._picks) - place))
                chunk_key += [column[points] for column in picks.local]
                values_key.append(picks.position[points])
            if values_key and all(index.item(-1) - index.item(0) < len(index) for index in values_key):
                values_key = [slice(index.item(0), index.item(-1) + 1) for index in values_key]  # sorted indices
            for dim, run in self._runs:
                start, count, target = starts[dim], counts[dim], targets[dim]
                stop = start + count * run.step
                chunk_key.append(slice(start, stop if stop >= 0 else None, run.step))
                values_key.append(slice(target, target + count))
            yield tuple(chunk_key), tuple(values_key)

    def _by_shape(self, rows: Table) -> Iterator[tuple[Table, Table, list[int] | None]]:
        """The rows' pieces, each with its index into `rows`, in groups that share the counts of their runs.

        The last has no counts, and holds those that are best copied one by one.
        """
        slots, pieces = self._plan.pieces_of(rows)
        rank = max(self._values.ndim, len(self._new_axes) + self._values.ndim - len(self._plan.dims))
        if len(pieces) >= _LEAST_ALIKE and rank <= _MOST_DIMS and not self._values.dtype.hasobject:
            counts = self._plan.count.take(pieces, axis=0)
            points = counts[:, [dim for dim, _ in self._picks]].prod(axis=1)
            counts = counts[:, [dim for dim, _ in self._runs]]
            order, opens = sort_rows([points > _MOST_POINTS, *counts.T], len(pieces))
            left = np.ones(len(pieces), bool)
            for begin, end in pairwise([*rows_where(opens).tolist(), len(order)]):
                if end - begin >= _LEAST_ALIKE and points[order[begin]] <= _MOST_POINTS:
                    alike = order[begin:end]
                    left[alike], shape = False, counts[alike[0]].tolist()
                    most_points = int(points[alike].max()) if self._picks else 1
                    step = max(1, _MOST_ITEMS // (most_points * (math.prod(shape) + _CORNER_ITEMS)))
                    for first in range(0, len(alike), step):
                        yield slots[some := alike[first : first + step]], pieces[some], shape
            slots, pieces = slots[left], pieces[left]
        yield slots, pieces, None

    def _corners(self, pieces: Table) -> tuple[Table, list[Table], list[Table]]:
        """A box per combination of a piece's picks: its index into `pieces`, and its corner on both sides."""
        plan, piece = self._plan, np.arange(len(pieces))
        points: list[Table] = []
        for dim, _ in self._picks:
            box, within = expand(plan.count[pieces[piece], dim])
            piece = piece[box]
            points = [*(earlier[box] for earlier in points), plan.start[pieces[piece], dim] + within]
        picked = [(picks, chosen) for (_, picks), chosen in zip(self._picks, points, strict=True)]
        corners = [column[chosen] for picks, chosen in picked for column in picks.local]
        places = [picks.position[chosen] for picks, chosen in picked]
        start, target = plan.start.take(pieces[piece], axis=0), plan.target.take(pieces[piece], axis=0)
        corners += [start[:, dim] for dim, _ in self._runs]
        return piece, corners, places + [target[:, dim] for dim, _ in self._runs]


def _assign(target: Values, key: Key, source: Values) -> None:
    """Index arrays come first in a key, if it has any."""
    if isinstance(key[0], np.ndarray):
        target[key] = source
    else:
        copy_box(target[key], source)


def _assign_cast(target: Values, key: Key, source: Values) -> None:
    if source.dtype == target.dtype:
        return _assign(target, key, source)
    with np.errstate(all="ignore"):  # a warning that is made an error must not end a write half-way
        return _assign(target, key, castable(source, target.dtype))
