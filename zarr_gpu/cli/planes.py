"""Chooses the plane of an array that a picture shows, and reads no more of it than the picture has pixels."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.imaging.progress import Report
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.plan.selection import Line
from zarr_gpu.tables import Values, run_starts

# A long, thin plane keeps this many pixels across.
_THINNEST = 32
# Each pixel may lie in a chunk of its own, so the plane is planned and read in bands of this many.
_BAND_CHUNKS = 4096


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
    values = np.empty(view.shape, view.dtype).transpose(order)
    for begin, end in _bands(array, plane):
        band = view.lazy[(slice(None),) * order[0] + (slice(begin, end),)]
        values[begin:end] = np.asarray(band).transpose(order)
        advance(values[:end].nbytes, values.nbytes)
    return values if values.ndim == 3 else values[..., None]


def _bands(array: Array, plane: Plane) -> list[tuple[int, int]]:
    """Whole rows of chunks, so that none is decoded twice."""
    grid = array._opened.layout.grid
    down, across = (
        run_starts(grid.axes[axis].chunk_at(np.array(plane.key[axis]))) for axis in (plane.rows, plane.columns)
    )
    starts = np.flatnonzero(down)[:: max(1, _BAND_CHUNKS // int(across.sum()))]
    return list(pairwise([*starts.tolist(), len(down)]))
