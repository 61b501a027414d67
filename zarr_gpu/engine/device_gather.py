"""Copies a plan's projections between chunks on the device and a CuPy array, with one launch of one kernel.

`prepare_gather` serves reads, and `scatter` writes. Both describe the copy as `Moves`, simplify its dimensions, and lay
it out as the table that `kernels/gather.cu` reads. A write also fills chunks, and compares them with the fill value.
"""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_decoding import count_parts
from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.numbers import NUMBER_TYPES, number_code
from zarr_gpu.cuda.program import WARP, Kernel, Program, ceil_div, words
from zarr_gpu.cuda.workspace import ROW_ALIGNMENT, BatchArgument, DeviceBatch, Workspace
from zarr_gpu.engine.job import Target
from zarr_gpu.plan.planner import ChunkPlan, Indexed, Strided
from zarr_gpu.tables import Flags, Table, Values, expand, offsets_of, sort_rows
from zarr_gpu.tuning import tuning

# A thread moves a group of items at a time, and a warp takes a tile of groups. 16 groups for each thread repay the
# search for the tile's projection, and a wave still has several warps for each place on the GPU.
_GROUP_BYTES, TILE_GROUPS = 16, 512
_WARPS, _FILL_THREADS = 4, 256
# Unconverted values are moved as these, so that a few compiled forms serve all types.
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}

# The columns of the kernel's table: those of a projection, and then those of each dimension.
_FIRST_TILE, _GROUPS, _LINE_GROUPS, _ROW, _CHUNK_BYTES, _SOURCE, _TARGET, _PROJECTION_COLUMNS = range(8)
_COUNT, _FIRST, _DIM_COLUMNS = 0, 1, 4
_LEAST_DIMS = 3

Column = Table | int  # an int where all projections agree


class _Gather(ctypes.Structure):
    _fields_ = [
        ("rows", BatchArgument),
        *words("table", "points", "scalings", "picked_dims"),
        ("fill", ctypes.c_uint64 * 2),
        *((name, ctypes.c_uint32) for name in ("projections", "tiles", "dims", "channel_dim", "grouped")),
        *((name, ctypes.c_uint32) for name in ("fills_all", "swaps_source", "swaps_target")),
    ]


class _Filling(ctypes.Structure):
    _fields_ = (
        *words("chunks", "sizes", "pattern", "differs"),
        ("pattern_vectors", ctypes.c_uint32),
        ("parts", ctypes.c_uint32),
    )


FILL_PROGRAM = Program(["fill_chunks.cu"], {"THREADS": _FILL_THREADS})
_FILL = FILL_PROGRAM.kernel("fill_chunks", _Filling)
_COMPARE = FILL_PROGRAM.kernel("compare_with_fill", _Filling)


@dataclass(frozen=True)
class Dim:
    """One dimension of a copy.

    Item `i` lies `first + i` strides along on both sides; if picked, as many as that row of the points says.
    """

    count: Column
    first: Column
    source_stride: Column
    target_stride: Column
    picked: bool = False
    is_channel: bool = False

    @property
    def plain(self) -> bool:
        return not (self.picked or self.is_channel)


@dataclass(frozen=True)
class Moves:
    """Each projection's addresses, and its dimensions from the fastest in the target to the slowest."""

    source: Table
    target: Table
    dims: list[Dim]
    points: Table  # (points, 2): strides along in the source and in the target


def can_convert(source_dtype: DTypeLike, target_dtype: DTypeLike) -> bool:
    return number_code(source_dtype) is not None and number_code(target_dtype) is not None


def prepare_gather(
    work: Workspace, plan: ChunkPlan, shapes: Table, chain: CodecChain, fill: Values, target: Target, first_row: int = 0
) -> Callable[[DeviceBatch], None]:
    """Upload the tables, and return the function that gathers once the rows are known.

    Chunk `i` of the plan is row `first_row + i`. An absent row gives `fill`; one of the wrong size is rejected.
    `shapes` has a row for each chunk, or one for all.
    """
    if not len(plan.row):
        return lambda rows: None
    stored = chain.stored_dtype
    strides, chunk_bytes = chunk_strides(_per_projection(shapes, plan), chain.axes, stored.itemsize)
    fields: dict[str, Any] = {"fill": _repeated(fill), "swaps_source": not stored.isnative}
    working, channel_dim = None, None
    if target.scale is not None and target.offset is not None:
        working, channel_dim = target.working_dtype, target.channel_dim if len(target.scale) > 1 else None
        with np.errstate(over="ignore"):
            fields["scalings"] = work.upload(np.column_stack([target.scale, target.offset]).astype(working))
    moves = gather_moves(plan, strides, target.values, channel_dim)
    launch = _prepare(work, moves, plan.row + first_row, chunk_bytes, (stored, target.values.dtype), working)
    return lambda rows: launch(rows=rows.argument, **fields)


def fill_projections(work: Workspace, plan: ChunkPlan, value: Values, target: Target) -> None:
    """Write one value to the plan's places in the target. It has the target's type, and is not scaled."""
    if len(plan.row):
        moves, dtype = gather_moves(plan, [0] * plan.chunks.shape[1], target.values, None), target.values.dtype
        _prepare(work, moves, plan.row, 0, (dtype, dtype), None)(fill=_repeated(value), fills_all=True)


def scatter(work: Workspace, plan: ChunkPlan, values: Any, addresses: Table, shapes: Table, chain: CodecChain) -> None:
    """Copy `values` into the chunks at `addresses`, as the stored type. The last of repeated points stays."""
    if len(plan.row):
        stored = chain.stored_dtype
        strides, _ = chunk_strides(_per_projection(shapes, plan), chain.axes, stored.itemsize)
        moves = scatter_moves(plan, strides, values, addresses)
        _prepare(work, moves, plan.row, 0, (values.dtype, stored), None)(swaps_target=not stored.isnative)


def fill_chunks(work: Workspace, addresses: Table, sizes: Table, fill: Values) -> None:
    """Fill chunks that are aligned as `allocate_rows` leaves them. `fill` has the stored type."""
    if len(sizes):
        _launch_filling(work, _FILL, addresses, sizes, fill, differs=0)


def differ_from_fill(work: Workspace, addresses: Table, sizes: Table, fill: Values) -> Flags:
    """Find which chunks hold anything but the fill value. This waits for the answer."""
    differs = work.zeros(4 * len(sizes))
    _launch_filling(work, _COMPARE, addresses, sizes, fill, differs)
    answer = work.download(differs, len(sizes), np.uint32)
    work.wait()
    return answer != 0


def _launch_filling(
    work: Workspace, kernel: Kernel, addresses: Table, sizes: Table, fill: Values, differs: int
) -> None:
    pattern = np.frombuffer(fill.tobytes() * (ROW_ALIGNMENT // math.gcd(ROW_ALIGNMENT, fill.itemsize)), np.uint8)
    count, table = len(sizes), work.upload(np.array([addresses, sizes]))
    parts = count_parts(count, int(sizes.max()), int(sizes.sum()))
    fields = {"chunks": table, "sizes": table + 8 * count, "differs": differs, "parts": parts}
    fields |= {"pattern": work.upload(pattern), "pattern_vectors": len(pattern) // ROW_ALIGNMENT}
    work.launch(kernel, count * parts, _FILL_THREADS, **fields)


def chunk_strides(shapes: Table, axes: tuple[int, ...], itemsize: int) -> tuple[list[Column], Column]:
    """The stride of each axis and the size of the whole, in bytes.

    `shapes` has a row per projection, or one for all.
    """
    lengths: list[Column] = shapes[0].tolist() if len(shapes) == 1 else list(shapes.T)
    strides: list[Column] = [0] * len(axes)
    nbytes: Column = itemsize
    for axis in reversed(axes):
        strides[axis], nbytes = nbytes, nbytes * lengths[axis]
    return strides, nbytes


def gather_moves(plan: ChunkPlan, strides: list[Column], values: Any, channel_dim: int | None) -> Moves:
    """The moves from chunks to values. Sources count from the start of each projection's chunk."""
    return _arranged(_chunks_to_values(plan, strides, values, channel_dim, last_wins=False))


def scatter_moves(plan: ChunkPlan, strides: list[Column], values: Any, addresses: Table) -> Moves:
    moves = _chunks_to_values(plan, strides, values, None, last_wins=True)
    dims = [replace(dim, source_stride=dim.target_stride, target_stride=dim.source_stride) for dim in moves.dims]
    return _arranged(Moves(moves.target, moves.source + addresses[plan.row], dims, moves.points[:, ::-1]))


def _chunks_to_values(
    plan: ChunkPlan, strides: list[Column], values: Any, channel_dim: int | None, last_wins: bool
) -> Moves:
    in_chunk, in_values = np.zeros(len(plan.row), np.int64), np.full(len(plan.row), address_of(values), np.int64)
    dims, points = [], np.empty((0, 2), np.int64)
    for number, (kind, values_stride) in enumerate(zip(plan.dims, values.strides, strict=True)):
        start, count, first = plan.start[:, number], plan.count[:, number], plan.target[:, number]
        if isinstance(kind, Indexed):
            first, listed = _list_points(kind, start, count, strides, last_wins)
            dims.append(Dim(count, first + len(points), 1, values_stride, True, number == channel_dim))
            points = np.concatenate([points, listed])
            continue
        if last_wins and kind.axis is None:
            first, count = first + count - 1, np.ones_like(count)
        axis_stride = 0 if kind.axis is None else strides[kind.axis]
        in_chunk += start * axis_stride
        if number != channel_dim and count.max() == 1:
            in_values += first * values_stride
        else:
            stride = _step_bytes(kind, axis_stride, count)
            in_chunk -= first * stride
            dims.append(Dim(count, first, stride, values_stride, False, number == channel_dim))
    return Moves(in_chunk, in_values, dims, points)


def _step_bytes(run: Strided, axis_stride: Column, count: Table) -> Column:
    """The bytes of one step. It is 0 if no projection takes one, since it may then be too large for 64 bits."""
    return axis_stride * run.step if run.step == 1 or count.max() > 1 else 0


def _list_points(
    picks: Indexed, start: Table, count: Table, strides: list[Column], last_wins: bool
) -> tuple[Table, Table]:
    """List the points of an indexed dimension as (byte in the chunk, position).

    Returns each projection's first point, and the list. Like projections share their points.
    """
    own_strides = [np.broadcast_to(strides[axis], len(start)) for axis in picks.axes]
    order, opens = sort_rows([start, count, *own_strides], len(start))
    distinct, first = order[opens], np.empty_like(start)
    first[order] = offsets_of(count[distinct])[opens.cumsum() - 1]
    segment, within = expand(count[distinct])
    projection = distinct[segment]
    point = start[projection] + within
    in_chunk, position = np.zeros_like(point), picks.position[point]
    for local, stride in zip(picks.local, own_strides, strict=True):
        in_chunk += local[point] * stride[projection]
    if last_wins:  # repeats all carry the last one's value, so the order of their stores does not matter
        order, opens = sort_rows([segment, in_chunk], len(point))
        position[order] = position[order[np.roll(opens, -1)]][opens.cumsum() - 1]
    return first, np.column_stack([in_chunk, position])


def _arranged(moves: Moves) -> Moves:
    """Sort the dimensions, and make one of two that are contiguous on both sides of every projection."""
    dims: list[Dim] = []
    for dim in sorted(moves.dims, key=lambda dim: _typical_step(dim, moves.points)):
        if dims and _continues(dims[-1], dim):
            inner = dims.pop()
            dim = replace(inner, count=dim.count * inner.count, first=dim.first * inner.count + inner.first)
        dims.append(dim)
    return replace(moves, dims=dims + [Dim(1, 0, 0, 0)] * (_LEAST_DIMS - len(dims)))


def _typical_step(dim: Dim, points: Table) -> float:
    """How far one step goes in the target. A dimension that never steps goes last."""
    count = np.asarray(dim.count)
    projection = int(count.argmax())  # quicker than `max`
    if (most := count.item(projection)) == 1:
        return np.inf
    stride = abs(dim.target_stride) if isinstance(dim.target_stride, int) else int(np.abs(dim.target_stride).max())
    if not dim.picked:
        return stride
    return stride * int(np.ptp(points[np.asarray(dim.first)[projection] :][:most, 1])) / (most - 1)


def _continues(inner: Dim, outer: Dim) -> bool:
    return (
        inner.plain
        and outer.plain
        and _always(outer.target_stride == inner.count * inner.target_stride)
        and _always(outer.source_stride == inner.count * inner.source_stride)
    )


def _always(condition: Flags | bool) -> bool:
    return condition if isinstance(condition, bool) else bool(condition.all())


def is_grouped(moves: Moves, target_itemsize: int) -> bool:
    """Whether neighbours along the first dimension can be stored together."""
    return moves.dims[0].plain and _always(moves.dims[0].target_stride == target_itemsize)


def projection_table(
    moves: Moves, rows: Table, chunk_bytes: Column, group: int, target_itemsize: int
) -> tuple[Table, int]:
    """The table, a column after another, and its count of tiles. A thread moves `group` items."""
    columns = [rows, chunk_bytes, moves.source, moves.target]
    for dim in moves.dims:
        columns += dim.count, dim.first, dim.source_stride, dim.target_stride
    table = np.empty((_ROW + len(columns), len(rows)), np.int64)
    for number, column in enumerate(columns, _ROW):
        table[number] = column
    _count_groups(moves, table, group, target_itemsize)
    if table[_GROUPS].max() > tuning.most_projection_items // group:
        table = _halve_large_projections(table)
        _count_groups(moves, table, group, target_itemsize)
    tiles = (table[_GROUPS] + TILE_GROUPS - 1) // TILE_GROUPS
    table[_FIRST_TILE] = offsets_of(tiles)
    return table, int(tiles.sum())


def _count_groups(moves: Moves, table: Table, group: int, itemsize: int) -> None:
    line, *outer = table[_PROJECTION_COLUMNS + _COUNT :: _DIM_COLUMNS]
    np.floor_divide(line + (_lead(moves, table, group, itemsize) + group - 1), group, out=table[_LINE_GROUPS])
    table[_GROUPS] = table[_LINE_GROUPS]
    for counts in outer:
        table[_GROUPS] *= counts


def _lead(moves: Moves, table: Table, group: int, itemsize: int) -> Column:
    """The most items by which a projection's lines start past an aligned target address."""
    if group == 1 or any(
        dim.picked or not _always(dim.target_stride % (group * itemsize) == 0) for dim in moves.dims[1:]
    ):
        return group - 1
    return (table[_TARGET] // itemsize + table[_PROJECTION_COLUMNS + _FIRST]) & (group - 1)  # a power of two


def _halve_large_projections(table: Table) -> Table:
    most = tuning.most_projection_items
    while len(large := np.flatnonzero(table[_PROJECTION_COLUMNS::_DIM_COLUMNS].prod(axis=0) > most)):
        halves, each = table[:, large], np.arange(len(large))
        longest = _PROJECTION_COLUMNS + _DIM_COLUMNS * halves[_PROJECTION_COLUMNS::_DIM_COLUMNS].argmax(axis=0)
        kept = table[longest + _COUNT, large] = halves[longest + _COUNT, each] // 2
        halves[longest + _COUNT, each] -= kept
        halves[longest + _FIRST, each] += kept
        table = np.concatenate([table, halves], axis=1)
    return table


def _per_projection(shapes: Table, plan: ChunkPlan) -> Table:
    return shapes[:1] if len(shapes) == 1 or (shapes == shapes[0]).all() else shapes[plan.row]


def _repeated(value: Values) -> tuple[int, ...]:
    return tuple(np.frombuffer(value.tobytes() * (_GROUP_BYTES // value.itemsize), np.uint64).tolist())


def _prepare(
    work: Workspace,
    moves: Moves,
    rows: Table,
    chunk_bytes: Column,
    dtypes: tuple[np.dtype[Any], np.dtype[Any]],
    working: np.dtype[Any] | None,
) -> Callable[..., None]:
    """Upload the tables, and return the launch, which takes the kernel's other fields."""
    source, target = dtypes
    grouped = is_grouped(moves, target.itemsize)
    group = _GROUP_BYTES // max(source.itemsize, target.itemsize) if grouped else 1
    table, tiles = projection_table(moves, rows, chunk_bytes, group, target.itemsize)
    dims = moves.dims
    fields: dict[str, Any] = {
        "table": work.upload(table),
        "projections": table.shape[1],
        "tiles": tiles,
        "grouped": grouped,
    }
    fields |= {"dims": len(dims), "channel_dim": next((n for n, dim in enumerate(dims) if dim.is_channel), len(dims))}
    if len(moves.points):
        fields |= {"points": work.upload(moves.points), "picked_dims": sum(d.picked << n for n, d in enumerate(dims))}
    return partial(work.launch, kernel_for(source, target, working), ceil_div(tiles, _WARPS), WARP * _WARPS, **fields)


def kernel_for(source: np.dtype[Any], target: np.dtype[Any], working: np.dtype[Any] | None) -> Kernel:
    """The gather kernel for these types alone, so that a first use compiles little."""
    codes = number_code(source), number_code(target)
    if working is None and codes[0] == codes[1] and source.kind != "c":  # halves of a complex number swap apart
        codes = (NUMBER_TYPES.index(_BITS[source.itemsize]),) * 2
    return _kernel(*codes, None if working is None else number_code(working))


@cache
def _kernel(source: int, target: int, working: int | None) -> Kernel:
    constants = {"FROM": source, "TO": target, "SCALES": working is not None}
    constants |= {
        "WORKING": working or NUMBER_TYPES.index("float32"),
        "THREADS": WARP * _WARPS,
        "TILE_GROUPS": TILE_GROUPS,
    }
    return Program(["numbers.cu", "gather.cu"], constants).kernel("gather_projections", _Gather)
