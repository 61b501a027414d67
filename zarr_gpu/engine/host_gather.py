"""Copies a plan's projections between chunks and NumPy arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise, repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.engine.job import Target, castable
from zarr_gpu.plan.planner import ChunkPlan, Indexed, Strided
from zarr_gpu.tables import Bytes, Shape, Table, Values, expand, rows_where, sort_rows
from zarr_gpu.tuning import tuning

# NumPy starts a loop for each row. Rows this short are copied a quarter quicker as single items of one loop.
_SHORT_ROW_BYTES = 512
# Items this far apart share a few cache sets. In strips that those hold, a transposing copy is up to 3x as quick.
_ALIASING_BYTES, _STRIP_ITEMS = 1024, 16
# A chunk with this many projections is likely to have some of one shape.
_MANY_PROJECTIONS = 32
# Fewer are quicker to describe one by one.
_FEW_PROJECTIONS = 4
# No chunk is as long, and a longer step may not fit into 64 bits.
_LONGEST_STEP = 1 << 40
# A box's corners take as much memory as this many of its items.
_CORNER_ITEMS = 64
# Windows have twice the axes of what they show, and NumPy allows 64.
_MOST_DIMS = 31

Key = tuple[Any, ...]


def copy_box(target: Values, source: Values) -> None:
    """Do `target[...] = source`, by the quickest way for their strides."""
    if source.size < tuning.few_items or source.shape != target.shape or source.dtype.hasobject:
        target[...] = source
        return
    target, source = target.squeeze(), source.squeeze()
    length, strides = source.shape[-1], (source.strides[-1], target.strides[-1])
    if strides == (source.itemsize,) * 2 and source.dtype == target.dtype and length * strides[0] <= _SHORT_ROW_BYTES:
        row = _opaque(length * source.itemsize)
        target.view(row)[...] = source.view(row)
    elif strides[0] and strides[0] % _ALIASING_BYTES == 0 and source.size >= tuning.few_items * length // _STRIP_ITEMS:
        for start in range(0, length, _STRIP_ITEMS):
            target[..., start : start + _STRIP_ITEMS] = source[..., start : start + _STRIP_ITEMS]
    else:
        target[...] = source


def windows(array: Values, first_axis: int, counts: Sequence[int], steps: Sequence[int]) -> Values:
    """A view that an index of a box's corner turns into the box, which spans the axes from `first_axis` on.

    It has the array's axes up to the last of the box's, then the box's, then the array's others. Only a corner whose
    box lies within the array may be asked for.
    """
    end = first_axis + len(counts)
    box_axes = zip(array.strides[first_axis:end], steps, counts, strict=True)
    box_strides = [stride * step if count > 1 else 0 for stride, step, count in box_axes]  # a step may be 2**62
    shape = *array.shape[:end], *counts, *array.shape[end:]
    strides = *array.strides[:end], *box_strides, *array.strides[end:]
    # NumPy's array interface cannot describe every type.
    return as_strided(array.view(_opaque(array.itemsize)), shape, strides).view(array.dtype)


@cache
def _opaque(size_bytes: int) -> np.dtype[Any]:
    return np.dtype((np.void, size_bytes))


def take_outer(source: Values, key: tuple[Any, ...], count: int) -> Values:
    """`source[key]`, where the key's first `count` items are index arrays that each vary along their own axis.

    An axis at a time is several times quicker. Those that shrink the most go first.
    """
    taken = source[(slice(None),) * count + key[count:]]
    for axis in sorted(range(count), key=lambda axis: len(key[axis]) / taken.shape[axis]):
        taken = taken.take(key[axis].ravel(), axis)
    return taken


class ProjectionCopier:
    """Copies a plan's projections from chunks to `values`, or back.

    Chunks are in array axes. `values` has the plan's shape; both may have the same further axes after those. Both sides
    are arranged to put the indexed dimensions first, where NumPy leaves the dimensions of index arrays.
    """

    def __init__(self, plan: ChunkPlan, values: Values, scaling: Target | None = None) -> None:
        picks = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Indexed)]
        runs = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Strided)]
        dims = [dim for dim, _ in picks + runs]
        further = range(values.ndim - len(dims))
        axes = [axis for _, kind in picks for axis in kind.axes]
        # A run with no axis gets one of length 1 in the chunk, which then broadcasts.
        self._new_axes = (*[slice(None)] * len(axes), *(None if run.axis is None else slice(None) for _, run in runs))
        axes += [run.axis for _, run in runs if run.axis is not None]
        self._plan, self._indexed, self._strided = plan, picks, runs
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
        """Copy the projections of one chunk into the values."""
        projections = self._projections_of(row)
        if projections.stop - projections.start >= _MANY_PROJECTIONS and not chunk.dtype.hasobject:
            self.gather_many(np.array([row]), chunk[None])
            return
        source = chunk.transpose(self._axes)[self._new_axes]
        for chunk_key, values_key in self._keys(projections):
            self._gather_projection(source, chunk_key, values_key)

    def gather_many(self, rows: Table, chunks: Values) -> None:
        """Copy the projections of many chunks, which lie along a first axis, into the values."""
        sources = chunks.transpose(0, *(axis + 1 for axis in self._axes))
        steps = [0 if run.axis is None else run.step for _, run in self._strided]
        for slots, projections, counts in self._by_shape(rows):
            if counts is None:
                self._gather_each(sources, slots, projections)
                continue
            projection, corners, places = self._corners(projections)
            boxes = windows(sources[:, *self._new_axes], 1 + len(corners) - len(counts), counts, steps)
            key: Key = (slots[projection], *corners)
            if len(projection) == len(rows) and not np.any(corners) and (key[0] == np.arange(len(rows))).all():
                key = (slice(None), *[0] * len(corners))  # a view, which saves a copy
            self._store_boxes(places, counts, boxes[key])

    def _gather_each(self, sources: Values, slots: Table, projections: Table) -> None:
        """Copy projections that differ in shape, as those of random crops do."""
        values, is_forward = self._values, all(run.step > 0 for _, run in self._strided)
        is_plain = is_forward and sources.strides[-1] == sources.itemsize and self._is_plain_copy(sources.dtype)
        if self._indexed or not is_plain or len(slots) < _FEW_PROJECTIONS or values.ndim > _MOST_DIMS:
            for slot, keys in zip(slots.tolist(), self._keys(projections), strict=True):
                self._gather_projection(sources[slot, *self._new_axes], *keys)
            return
        # The loop holds the GIL, which the other threads wait for, so all the keys are made without Python.
        sources = sources[:, *self._new_axes]
        plan, steps = self._plan, [min(run.step, _LONGEST_STEP) for _, run in self._strided]
        start, count, target = (table.take(projections, axis=0).T for table in (plan.start, plan.count, plan.target))
        stop = start + (count - 1) * np.array(steps)[:, None] + 1
        chunk_keys = map(map, repeat(slice), start.tolist(), stop.tolist(), map(repeat, steps))
        values_keys = map(map, repeat(slice), target.tolist(), (target + count).tolist())
        pairs = zip(zip(*values_keys, strict=True), zip(slots.tolist(), *chunk_keys, strict=True), strict=True)
        for values_key, chunk_key in pairs:
            values[values_key] = sources[chunk_key]

    def _is_plain_copy(self, source: np.dtype[Any]) -> bool:
        """Whether NumPy's assignment gives the right values, since nothing is scaled and nothing can overflow."""
        target = self._values.dtype
        return self._scaling is None and (source == target or (source.kind in "biu" and target.itemsize >= 4))

    def fill(self, rows: Table, value: Values) -> None:
        """Fill the rows' projections, as if their chunks held `value` throughout."""
        for _, projections, counts in self._by_shape(rows):
            if counts is None:
                for _, values_key in self._keys(projections):
                    self._store(values_key, value)
            else:
                self._store_boxes(self._corners(projections)[2], counts, value)

    def scatter(self, rows: Table, chunks: Values) -> None:
        """Copy the values into the chunks. Where a dimension repeats one item of a chunk, its last value stays."""
        targets = chunks.transpose(0, *(axis + 1 for axis in self._axes))[:, *self._new_axes]
        steps = [0 if run.axis is None else run.step for _, run in self._strided]
        last = (slice(None),) * len(self._indexed) + tuple(slice(0 if step else -1, None) for step in steps)
        for slots, projections, counts in self._by_shape(rows):
            if counts is None:
                for slot, (chunk_key, values_key) in zip(slots.tolist(), self._keys(projections), strict=True):
                    _assign_cast(targets[slot], chunk_key, self._values[values_key][last])
                continue
            projection, corners, places = self._corners(projections)
            boxes = windows(self._values, len(self._indexed), counts, [1] * len(counts))[tuple(places)]
            boxes = boxes[:, *last[len(self._indexed) :]]
            holes = windows(targets, 1 + len(corners) - len(counts), boxes.shape[1 : 1 + len(counts)], steps)
            _assign_cast(holes, (slots[projection], *corners), boxes)

    def may_hold_chunks(self, dtype: np.dtype[Any]) -> bool:
        """Whether decoded chunks of this type could lie in the values as they are."""
        return not (self._indexed or self._scaling or dtype.hasobject) and dtype == self._values.dtype

    def place_of(self, row: int, shape: Shape, memory_axes: Shape) -> Bytes | None:
        """Given `may_hold_chunks`: the part of the values that is, byte for byte, the whole chunk, if any is."""
        if shape == self._scattered_shape:
            return None
        first, end = self._plan.first_projection[row : row + 2].tolist()
        if end - first != 1:
            return None
        counts, targets, key = self._plan.count[first].tolist(), self._plan.target[first].tolist(), []
        for (_, run), count, target in zip(self._strided, counts, targets, strict=True):
            if count != (1 if run.axis is None else shape[run.axis]) or (run.step != 1 and count > 1):
                return None
            key.append(target if run.axis is None else slice(target, target + count))
        place = self._values[(*key, ...)].transpose([self._axes.index(axis) for axis in memory_axes])
        if place.flags.c_contiguous:
            return place.reshape(-1).view(np.uint8)
        self._scattered_shape = shape
        return None

    def _projections_of(self, row: int) -> slice:
        return slice(*self._plan.first_projection[row : row + 2].tolist())

    def _gather_projection(self, source: Values, chunk_key: Key, values_key: Key) -> None:
        projection = take_outer(source, chunk_key, len(self._indexed)) if self._is_outer else source[chunk_key]
        self._store(values_key, projection)

    def _store_boxes(self, places: list[Table], counts: list[int], boxes: Values) -> None:
        self._store(tuple(places), boxes, lambda array: windows(array, len(self._indexed), counts, [1] * len(counts)))

    def _store(self, key: Key, projection: Values, view: Callable[[Values], Values] = lambda array: array) -> None:
        """Scale and cast a projection, and assign it at `key` in a `view` of the values."""
        if self._is_plain_copy(projection.dtype):
            _assign(view(self._values), key, projection)
            return
        with np.errstate(all="ignore"):
            if self._scaling is not None:
                scale, offset = map(view, self._scaling)
                projection = projection.astype(scale.dtype) * scale[key]
                projection += offset[key]
            _assign(view(self._values), key, castable(projection, self._values.dtype))

    def _keys(self, projections: slice | Table) -> Iterator[tuple[Key, Key]]:
        """The key into the chunk and the key into the values, for each projection."""
        plan = self._plan
        tables = plan.start[projections].tolist(), plan.count[projections].tolist(), plan.target[projections].tolist()
        for starts, counts, targets in zip(*tables, strict=True):
            chunk_key: list[Any] = []
            values_key: list[Any] = []
            for place, (dim, picks) in enumerate(self._indexed, 1):
                points = (slice(starts[dim], starts[dim] + counts[dim]), *[None] * (len(self._indexed) - place))
                chunk_key += [column[points] for column in picks.local]
                values_key.append(picks.position[points])
            if values_key and all(index.item(-1) - index.item(0) < len(index) for index in values_key):
                values_key = [slice(index.item(0), index.item(-1) + 1) for index in values_key]  # sorted indices
            for dim, run in self._strided:
                start, count, target = starts[dim], counts[dim], targets[dim]
                stop = start + count * run.step
                chunk_key.append(slice(start, stop if stop >= 0 else None, run.step))
                values_key.append(slice(target, target + count))
            yield tuple(chunk_key), tuple(values_key)

    def _by_shape(self, rows: Table) -> Iterator[tuple[Table, Table, list[int] | None]]:
        """The rows' projections, each with its index into `rows`, in groups that share the counts of their runs.

        The last has no counts, and holds those that are best copied one by one.
        """
        slots, projections = self._plan.projections_of(rows)
        rank = max(self._values.ndim, len(self._new_axes) + self._values.ndim - len(self._plan.dims))
        if (
            len(projections) >= tuning.least_alike_projections
            and rank <= _MOST_DIMS
            and not self._values.dtype.hasobject
        ):
            counts = self._plan.count.take(projections, axis=0)
            points = counts[:, [dim for dim, _ in self._indexed]].prod(axis=1)
            counts = counts[:, [dim for dim, _ in self._strided]]
            order, opens = sort_rows([points > tuning.most_listed_points, *counts.T], len(projections))
            left = np.ones(len(projections), bool)
            for begin, end in pairwise([*rows_where(opens).tolist(), len(order)]):
                if end - begin >= tuning.least_alike_projections and points[order[begin]] <= tuning.most_listed_points:
                    alike = order[begin:end]
                    left[alike], shape = False, counts[alike[0]].tolist()
                    most_points = int(points[alike].max()) if self._indexed else 1
                    step = max(1, tuning.most_copied_items // (most_points * (math.prod(shape) + _CORNER_ITEMS)))
                    for first in range(0, len(alike), step):
                        yield slots[some := alike[first : first + step]], projections[some], shape
            slots, projections = slots[left], projections[left]
        yield slots, projections, None

    def _corners(self, projections: Table) -> tuple[Table, list[Table], list[Table]]:
        """A box per combination of a projection's picks: its index into `projections`, and its corner on both sides."""
        plan, projection = self._plan, np.arange(len(projections))
        points: list[Table] = []
        for dim, _ in self._indexed:
            box, within = expand(plan.count[projections[projection], dim])
            projection = projection[box]
            points = [*(earlier[box] for earlier in points), plan.start[projections[projection], dim] + within]
        picked = [(picks, chosen) for (_, picks), chosen in zip(self._indexed, points, strict=True)]
        corners = [column[chosen] for picks, chosen in picked for column in picks.local]
        places = [picks.position[chosen] for picks, chosen in picked]
        start, target = (
            plan.start.take(projections[projection], axis=0),
            plan.target.take(projections[projection], axis=0),
        )
        corners += [start[:, dim] for dim, _ in self._strided]
        return projection, corners, places + [target[:, dim] for dim, _ in self._strided]


def _assign(target: Values, key: Key, source: Values) -> None:
    """Do `target[key] = source`. Index arrays come first in a key, if it has any."""
    if isinstance(key[0], np.ndarray):
        target[key] = source
    else:
        copy_box(target[key], source)


def _assign_cast(target: Values, key: Key, source: Values) -> None:
    if source.dtype == target.dtype:
        return _assign(target, key, source)
    with np.errstate(all="ignore"):  # a warning that is made an error must not end a write half-way
        return _assign(target, key, castable(source, target.dtype))
