"""The `chunk_grid` of a v3 document."""

from itertools import groupby
from typing import Any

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
from zarr_gpu.metadata.grid import ChunkGrid, GridAxis, RegularAxis, VaryingAxis
from zarr_gpu.tables import Shape

_FIELD = "chunk_grid.chunk_shapes"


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
    """Where listed lengths end short of `shape`, adds one chunk: the rest, rounded up to that axis's unit."""
    axes: list[GridAxis] = []
    for axis, size, unit in zip(grid.axes, shape, units, strict=True):
        if isinstance(axis, VaryingAxis) and (short := size - _extent(axis)) > 0:
            axes.append(VaryingAxis((*axis.runs, (-(-short // unit) * unit, 1))))
        else:
            axes.append(axis)
    return ChunkGrid(tuple(axes))
