"""Turns a plan's pieces into addresses and strides: the table of `kernels/gather.cu`, which names its columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.plan.pieces import Picks, Plan, Run
from zarr_gpu.tables import Flags, Table, expand, offsets_of, sort_rows

# For one warp. 16 turns repay the search for its piece, and a wave still has several warps for each place on the GPU.
TILE_GROUPS = 512
# The kernel counts within a piece in 32 bits.
MAX_PIECE_ITEMS = 1 << 30

_FIRST_TILE, _GROUPS, _LINE_GROUPS, _ROW, _CHUNK_BYTES, _SOURCE, _TARGET, _PIECE_COLUMNS = range(8)
_COUNT, _FIRST, _DIM_COLUMNS = 0, 1, 4
_LEAST_DIMS = 3

Column = Table | int  # an int where all pieces agree


@dataclass(frozen=True)
class Dim:
    """Item `i` lies `first + i` strides along on both sides; if picked, as many as that row of the points says."""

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
    """Each piece's addresses, and its dimensions from the fastest in the target to the slowest."""

    source: Table
    target: Table
    dims: list[Dim]
    points: Table  # (points, 2): strides along in the source and in the target


def chunk_strides(shapes: Table, axes: tuple[int, ...], itemsize: int) -> tuple[list[Column], Column]:
    """The stride of each axis and the size of the whole, in bytes. `shapes` has a row per piece, or one for all."""
    lengths: list[Column] = shapes[0].tolist() if len(shapes) == 1 else list(shapes.T)
    strides: list[Column] = [0] * len(axes)
    nbytes: Column = itemsize
    for axis in reversed(axes):
        strides[axis], nbytes = nbytes, nbytes * lengths[axis]
    return strides, nbytes


def gather_moves(plan: Plan, strides: list[Column], values: Any, channel_dim: int | None) -> Moves:
    """Sources count from the start of each piece's chunk."""
    return _arranged(_chunks_to_values(plan, strides, values, channel_dim, last_wins=False))


def scatter_moves(plan: Plan, strides: list[Column], values: Any, addresses: Table) -> Moves:
    moves = _chunks_to_values(plan, strides, values, None, last_wins=True)
    dims = [replace(dim, source_stride=dim.target_stride, target_stride=dim.source_stride) for dim in moves.dims]
    return _arranged(Moves(moves.target, moves.source + addresses[plan.row], dims, moves.points[:, ::-1]))


def _chunks_to_values(
    plan: Plan, strides: list[Column], values: Any, channel_dim: int | None, last_wins: bool
) -> Moves:
    in_chunk, in_values = np.zeros(len(plan.row), np.int64), np.full(len(plan.row), address_of(values), np.int64)
    dims, points = [], np.empty((0, 2), np.int64)
    for number, (kind, values_stride) in enumerate(zip(plan.dims, values.strides, strict=True)):
        start, count, first = plan.start[:, number], plan.count[:, number], plan.target[:, number]
        if isinstance(kind, Picks):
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


def _step_bytes(run: Run, axis_stride: Column, count: Table) -> Column:
    """A step that no piece takes may be too large for 64 bits."""
    return axis_stride * run.step if run.step == 1 or count.max() > 1 else 0


def _list_points(
    picks: Picks, start: Table, count: Table, strides: list[Column], last_wins: bool
) -> tuple[Table, Table]:
    """Each piece's first point, and the points as (byte in the chunk, position). Like pieces share theirs."""
    own_strides = [np.broadcast_to(strides[axis], len(start)) for axis in picks.axes]
    order, opens = sort_rows([start, count, *own_strides], len(start))
    distinct, first = order[opens], np.empty_like(start)
    first[order] = offsets_of(count[distinct])[opens.cumsum() - 1]
    stretch, within = expand(count[distinct])
    piece = distinct[stretch]
    point = start[piece] + within
    in_chunk, position = np.zeros_like(point), picks.position[point]
    for local, stride in zip(picks.local, own_strides, strict=True):
        in_chunk += local[point] * stride[piece]
    if last_wins:  # repeats all carry the last one's value, so the order of their stores does not matter
        order, opens = sort_rows([stretch, in_chunk], len(point))
        position[order] = position[order[np.roll(opens, -1)]][opens.cumsum() - 1]
    return first, np.column_stack([in_chunk, position])


def _arranged(moves: Moves) -> Moves:
    """Sorts the dimensions, and makes one of two that are contiguous on both sides of every piece."""
    dims: list[Dim] = []
    for dim in sorted(moves.dims, key=lambda dim: _typical_step(dim, moves.points)):
        if dims and _continues(dims[-1], dim):
            inner = dims.pop()
            dim = replace(inner, count=dim.count * inner.count, first=dim.first * inner.count + inner.first)
        dims.append(dim)
    return replace(moves, dims=dims + [Dim(1, 0, 0, 0)] * (_LEAST_DIMS - len(dims)))


def _typical_step(dim: Dim, points: Table) -> float:
    """In the target. A dimension that never steps goes last."""
    count, stride = np.asarray(dim.count), int(np.abs(dim.target_stride).max())
    if count.max() == 1:
        return np.inf
    if not dim.picked:
        return stride
    piece = int(count.argmax())
    return stride * int(np.ptp(points[np.asarray(dim.first)[piece] :][: count[piece], 1])) / (count[piece] - 1)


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


def piece_table(moves: Moves, rows: Table, chunk_bytes: Column, group: int, target_itemsize: int) -> tuple[Table, int]:
    """The table, a column after another, and its count of tiles. A thread moves `group` items."""
    columns = [rows, chunk_bytes, moves.source, moves.target]
    for dim in moves.dims:
        columns += dim.count, dim.first, dim.source_stride, dim.target_stride
    table = np.empty((_ROW + len(columns), len(rows)), np.int64)
    for number, column in enumerate(columns, _ROW):
        table[number] = column
    _count_groups(moves, table, group, target_itemsize)
    if table[_GROUPS].max() > MAX_PIECE_ITEMS // group:
        table = _halve_large_pieces(table)
        _count_groups(moves, table, group, target_itemsize)
    tiles = (table[_GROUPS] + TILE_GROUPS - 1) // TILE_GROUPS
    table[_FIRST_TILE] = offsets_of(tiles)
    return table, int(tiles.sum())


def _count_groups(moves: Moves, table: Table, group: int, itemsize: int) -> None:
    line, *outer = table[_PIECE_COLUMNS + _COUNT :: _DIM_COLUMNS]
    np.floor_divide(line + (_lead(moves, table, group, itemsize) + group - 1), group, out=table[_LINE_GROUPS])
    table[_GROUPS] = table[_LINE_GROUPS]
    for counts in outer:
        table[_GROUPS] *= counts


def _lead(moves: Moves, table: Table, group: int, itemsize: int) -> Column:
    """The most items by which a piece's lines start past an aligned target address."""
    if group == 1 or any(
        dim.picked or not _always(dim.target_stride % (group * itemsize) == 0) for dim in moves.dims[1:]
    ):
        return group - 1
    return (table[_TARGET] // itemsize + table[_PIECE_COLUMNS + _FIRST]) & (group - 1)  # a power of two


def _halve_large_pieces(table: Table) -> Table:
    while len(large := np.flatnonzero(table[_PIECE_COLUMNS::_DIM_COLUMNS].prod(axis=0) > MAX_PIECE_ITEMS)):
        halves, each = table[:, large], np.arange(len(large))
        longest = _PIECE_COLUMNS + _DIM_COLUMNS * halves[_PIECE_COLUMNS::_DIM_COLUMNS].argmax(axis=0)
        kept = table[longest + _COUNT, large] = halves[longest + _COUNT, each] // 2
        halves[longest + _COUNT, each] -= kept
        halves[longest + _FIRST, each] += kept
        table = np.concatenate([table, halves], axis=1)
    return table
