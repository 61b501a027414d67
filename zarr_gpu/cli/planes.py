"""Chooses the plane of an array that a picture shows, and reads no more of it than the picture has pixels."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.engine.inventory import all_objects
from zarr_gpu.errors import StoreError, UnsupportedError
from zarr_gpu.imaging.progress import Report
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.plan.selection import Line
from zarr_gpu.tables import Table, Values, run_starts

# A long, thin plane keeps this many pixels across.
_THINNEST = 32
# Each pixel may lie in a chunk of its own, so the plane is planned and read in bands of this many.
_BAND_CHUNKS = 4096
# The listing that may spare most of those reads is given up once it has cost a good part of them.
_READS_PER_LISTED = 8


@dataclass(frozen=True)
class Plane:
    key: tuple[int | range, ...]  # one per axis of the array
    rows: int
    columns: int
    channels: int | None  # the axis of colours

    def __str__(self) -> str:
        return ",".join(_index_text(_as_index(item)) for item in self.key)


def _as_index(item: int | range) -> int | slice:
    if isinstance(item, int):
        return item
    stop = item[-1] + (1 if item.step > 0 else -1)
    return slice(item.start, stop if stop >= 0 else None, item.step)


def _index_text(index: int | slice) -> str:
    if isinstance(index, int):
        return str(index)
    return f"{index.start}:{'' if index.stop is None else index.stop}" + (f":{index.step}" if index.step != 1 else "")


def choose_plane(array: Array, key: tuple[Any, ...] | None, dtype: np.dtype[Any], most_pixels: int) -> Plane:
    """The last two axes that `key` leaves, with colours where there are any, at the middle of the others."""
    items = _positions(array, key)
    spans = {axis: item for axis, item in enumerate(items) if isinstance(item, range)}
    if len(spans) < 2 or not all(spans.values()):
        shape = tuple(map(len, spans.values()))
        raise ValueError(f"{array._opened.name}: a picture needs two axes with values, and this has the shape {shape}")
    free, channels = [axis for axis, span in spans.items() if len(span) > 1], None
    if len(free) > 2 and len(spans[free[-1]]) in ((3, 4) if dtype == np.uint8 else (3,)):
        channels = free.pop()
    elif len(free) == 3 and len(spans[free[0]]) == 3 and key is not None:
        channels = free.pop(0)
    rows, columns = sorted([*(axis for axis, span in spans.items() if len(span) == 1), *free][-2:])
    step = -(-max(len(spans[rows]), len(spans[columns])) // most_pixels)
    for axis, span in spans.items():
        if axis in (rows, columns):
            items[axis] = span[:: min(step, -(-len(span) // min(_THINNEST, most_pixels)))]
        elif axis != channels:
            items[axis] = span[len(span) // 2]
    return Plane(tuple(items), rows, columns, channels)


def _positions(array: Array, key: tuple[Any, ...] | None) -> list[int | range]:
    try:
        chosen = numpy_index(... if key is None else key, array.shape)
    except IndexError as error:
        raise ValueError(f"{array._opened.name}: {error}") from None
    return [
        start if dim is None else range(start, start + step * chosen.shape[dim], step)
        for start, step, dim in cast(tuple[Line, ...], chosen.maps)
    ]


def read_plane(array: Array, plane: Plane, field: str | None, advance: Report) -> Values:
    """In the shape (height, width, channels)."""
    axes = [plane.rows, plane.columns] + ([] if plane.channels is None else [plane.channels])
    view = array.lazy[(*map(_as_index, plane.key), *([field] if field else []))]
    order = [sorted(axes).index(axis) for axis in axes]
    fill = array.metadata.fill[field] if field else array.metadata.fill
    values = np.full(view.shape, fill, view.dtype).transpose(order)
    rows, columns = _stored_lines(array, plane)
    key: list[Any] = [slice(None)] * len(axes)
    for band in _bands(array, plane, rows, columns):
        key[order[0]], key[order[1]] = band, columns
        values[np.ix_(band, columns)] = np.asarray(view.lazy.oindex[tuple(key)]).transpose(order)
        advance(values[: band[-1] + 1].nbytes, values.nbytes)
    return values if values.ndim == 3 else values[..., None]


def _stored_lines(array: Array, plane: Plane) -> list[Table]:
    """The picture's rows and its columns, less those that a listing shows to hold only the fill value."""
    axes = [plane.rows, plane.columns]
    touched = [array.metadata.grid.axes[axis].chunk_at(np.array(plane.key[axis])) for axis in axes]
    reads = math.prod(int(run_starts(objects).sum()) for objects in touched)
    stored = _few_objects(array, reads // _READS_PER_LISTED) if reads > _BAND_CHUNKS else None
    if stored is None:
        return [np.arange(len(objects)) for objects in touched]
    return [np.flatnonzero(np.isin(objects, stored[:, axis])) for axis, objects in zip(axes, touched, strict=True)]


def _few_objects(array: Array, most: int) -> Table | None:
    """The coordinates of all stored objects, unless they are more than `most` or cannot be listed."""
    found = np.empty((0, array.ndim), np.int64)
    with suppress(UnsupportedError, StoreError):
        for objects in all_objects(array._stored, with_sizes=False):
            if len(found := np.concatenate([found, objects.coordinates])) > most:
                return None
        return found
    return None


def _bands(array: Array, plane: Plane, rows: Table, columns: Table) -> list[Table]:
    """`rows` in groups that are whole rows of chunks, so that none is decoded twice."""
    if not (len(rows) and len(columns)):
        return []
    down, across = (
        run_starts(array._opened.layout.grid.axes[axis].chunk_at(np.array(plane.key[axis])[lines]))
        for axis, lines in ((plane.rows, rows), (plane.columns, columns))
    )
    return np.split(rows, np.flatnonzero(down)[:: max(1, _BAND_CHUNKS // int(across.sum()))][1:])
