"""Copies a plan's pieces between chunks on the device and a CuPy array, with one launch of one kernel."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.cuda.numbers import NUMBER_TYPES, number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.cuda.rows import Rows, RowsArgument
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine.piece_table import (
    TILE_GROUPS,
    Column,
    Moves,
    chunk_strides,
    gather_moves,
    is_grouped,
    piece_table,
    scatter_moves,
)
from zarr_gpu.engine.target import Target
from zarr_gpu.plan.pieces import Plan
from zarr_gpu.tables import Table, Values

_WARPS = 4
_GROUP_BYTES = 16
# Unconverted values are moved as these, so that a few compiled forms serve all types.
_BITS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


class _Gather(ctypes.Structure):
    _fields_ = [
        ("rows", RowsArgument),
        *((name, ctypes.c_uint64) for name in ("table", "points", "scalings", "picked_dims")),
        ("fill", ctypes.c_uint64 * 2),
        *((name, ctypes.c_uint32) for name in ("pieces", "tiles", "dims", "channel_dim", "grouped")),
        *((name, ctypes.c_uint32) for name in ("fills_all", "swaps_source", "swaps_target")),
    ]


def can_convert(source_dtype: DTypeLike, target_dtype: DTypeLike) -> bool:
    return number_code(source_dtype) is not None and number_code(target_dtype) is not None


def prepare_gather(
    work: Workspace, plan: Plan, shapes: Table, chain: Chain, fill: Values, target: Target, first_row: int = 0
) -> Callable[[Rows], None]:
    """Uploads the tables, and returns the function that gathers once the rows are known.

    Chunk `i` of the plan is row `first_row + i`. An absent row gives `fill`; one of the wrong size is refused.
    `shapes` has a row for each chunk, or one for all.
    """
    if not len(plan.row):
        return lambda rows: None
    stored = chain.stored_dtype
    strides, chunk_bytes = chunk_strides(_per_piece(shapes, plan), chain.axes, stored.itemsize)
    fields: dict[str, Any] = {"fill": _repeated(fill), "swaps_source": not stored.isnative}
    working, channel_dim = None, None
    if target.scale is not None and target.offset is not None:
        working, channel_dim = target.working_dtype, target.channel_dim if len(target.scale) > 1 else None
        with np.errstate(over="ignore"):
            fields["scalings"] = work.upload(np.column_stack([target.scale, target.offset]).astype(working))
    moves = gather_moves(plan, strides, target.values, channel_dim)
    launch = _prepare(work, moves, plan.row + first_row, chunk_bytes, (stored, target.values.dtype), working)
    return lambda rows: launch(rows=rows.argument, **fields)


def fill_pieces(work: Workspace, plan: Plan, value: Values, target: Target) -> None:
    """`value` has the target's type, and is not scaled."""
    if len(plan.row):
        moves, dtype = gather_moves(plan, [0] * plan.chunks.shape[1], target.values, None), target.values.dtype
        _prepare(work, moves, plan.row, 0, (dtype, dtype), None)(fill=_repeated(value), fills_all=True)


def scatter(work: Workspace, plan: Plan, values: Any, addresses: Table, shapes: Table, chain: Chain) -> None:
    """Copies `values` into the chunks at `addresses`, as the stored type. The last of repeated points stays."""
    if len(plan.row):
        stored = chain.stored_dtype
        strides, _ = chunk_strides(_per_piece(shapes, plan), chain.axes, stored.itemsize)
        moves = scatter_moves(plan, strides, values, addresses)
        _prepare(work, moves, plan.row, 0, (values.dtype, stored), None)(swaps_target=not stored.isnative)


def _per_piece(shapes: Table, plan: Plan) -> Table:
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
    """The launch, which takes the kernel's other fields."""
    source, target = dtypes
    grouped = is_grouped(moves, target.itemsize)
    group = _GROUP_BYTES // max(source.itemsize, target.itemsize) if grouped else 1
    table, tiles = piece_table(moves, rows, chunk_bytes, group, target.itemsize)
    dims = moves.dims
    fields: dict[str, Any] = {"table": work.upload(table), "pieces": table.shape[1], "tiles": tiles, "grouped": grouped}
    fields |= {"dims": len(dims), "channel_dim": next((n for n, dim in enumerate(dims) if dim.is_channel), len(dims))}
    if len(moves.points):
        fields |= {"points": work.upload(moves.points), "picked_dims": sum(d.picked << n for n, d in enumerate(dims))}
    return partial(work.launch, kernel_for(source, target, working), -(-tiles // _WARPS), 32 * _WARPS, **fields)


def kernel_for(source: np.dtype[Any], target: np.dtype[Any], working: np.dtype[Any] | None) -> Kernel:
    """Compiled for these types alone, so that a first use compiles little."""
    codes = number_code(source), number_code(target)
    if working is None and codes[0] == codes[1] and source.kind != "c":  # halves of a complex number swap apart
        codes = (NUMBER_TYPES.index(_BITS[source.itemsize]),) * 2
    return _kernel(*codes, None if working is None else number_code(working))


@cache
def _kernel(source: int, target: int, working: int | None) -> Kernel:
    constants = {"FROM": source, "TO": target, "SCALES": working is not None}
    constants |= {
        "WORKING": working or NUMBER_TYPES.index("float32"),
        "THREADS": 32 * _WARPS,
        "TILE_GROUPS": TILE_GROUPS,
    }
    return Program(["numbers.cu", "gather.cu"], constants).kernel("gather_pieces", _Gather)
