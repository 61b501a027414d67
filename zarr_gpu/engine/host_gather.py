"""Copies a plan's pieces between chunks and NumPy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zarr_gpu.engine.host_copy import copy_box, take_outer
from zarr_gpu.engine.target import Target, castable
from zarr_gpu.plan.pieces import Picks, Plan, Run
from zarr_gpu.tables import Bytes, Shape, Values

Key = tuple[Any, ...]


class PieceCopier:
    """Chunks are in array axes. `values` has the plan's shape; both may have the same further axes after those.

    Both sides are transposed to put picks first, where NumPy leaves the dimensions of index arrays.
    """

    def __init__(self, plan: Plan, values: Values, scaling: Target | None = None) -> None:
        picks = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Picks)]
        runs = [(dim, kind) for dim, kind in enumerate(plan.dims) if isinstance(kind, Run)]
        dims = [dim for dim, _ in picks + runs]
        further = range(values.ndim - len(dims))
        axes = [axis for _, kind in picks for axis in kind.axes]
        axes += [kind.axis for _, kind in runs if kind.axis is not None]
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
        source = chunk.transpose(self._axes)
        for chunk_key, values_key in self._pieces(row):
            piece = take_outer(source, chunk_key, len(self._picks)) if self._is_outer else source[chunk_key]
            self._store(values_key, piece)

    def fill(self, row: int, value: Values) -> None:
        """As if the chunk held `value` throughout."""
        for _, values_key in self._pieces(row):
            self._store(values_key, value)

    def scatter(self, row: int, chunk: Values) -> None:
        destination = chunk.transpose(self._axes)
        # Where a dimension repeats one item of the chunk, its last value is the one that stays.
        last = [slice(None)] * len(self._picks) + [slice(-1 if run.axis is None else 0, None) for _, run in self._runs]
        for chunk_key, values_key in self._pieces(row):
            _assign(destination, chunk_key, self._values[values_key][tuple(last)])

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

    def _store(self, key: Key, piece: Values) -> None:
        source, target = piece.dtype, self._values.dtype
        if self._scaling is None and (source == target or (source.kind in "biu" and target.itemsize >= 4)):
            _assign(self._values, key, piece)  # nothing can overflow
            return
        with np.errstate(all="ignore"):
            if self._scaling is not None:
                scale, offset = self._scaling
                piece = piece.astype(scale.dtype) * scale[key]
                piece += offset[key]
            _assign(self._values, key, castable(piece, target))

    def _pieces(self, row: int) -> Iterator[tuple[Key, Key]]:
        """The key into the chunk and the key into the values, for each of the chunk's pieces."""
        plan = self._plan
        pieces = slice(*plan.first_piece[row : row + 2].tolist())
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
                stop = starts[dim] + counts[dim] * run.step
                chunk_key.append(
                    None if run.axis is None else slice(starts[dim], stop if stop >= 0 else None, run.step)
                )
                values_key.append(slice(targets[dim], targets[dim] + counts[dim]))
            yield tuple(chunk_key), tuple(values_key)


def _assign(target: Values, key: Key, source: Values) -> None:
    """Index arrays come first in a key, if it has any."""
    if isinstance(key[0], np.ndarray):
        target[key] = source
    else:
        copy_box(target[key], source)
