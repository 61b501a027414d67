"""Operations on the integer tables that every stage takes and returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]
Values: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# The status of a chunk or byte range, in stores' answers and in kernels' tables alike. A kernel passes over any row
# that is not VALID. It answers REJECTED, or a higher number, for a chunk that it leaves to the host's decoder.
VALID, MISSING, REJECTED, CHANGED, NO_ROOM = range(5)


def offsets_of(sizes: Table) -> Table:
    """Where each item starts when they lie back to back."""
    return sizes.cumsum() - sizes


def run_starts(*columns: Values) -> Flags:
    """True for each row that differs from the one before it."""
    starts = np.empty(len(columns[0]), bool)
    starts[:1] = True
    np.not_equal(columns[0][1:], columns[0][:-1], out=starts[1:])
    for column in columns[1:]:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def rows_where(flags: Values) -> Table:
    """`np.flatnonzero` of a column, in a fifth of the time if it is short."""
    return flags.nonzero()[0]


def expand(counts: Table) -> tuple[Table, Table]:
    """Give each owner `i` `counts[i]` items. Returns every item's owner, and its number within the owner."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - offsets_of(counts)[owner]


def sort_rows(columns: Sequence[Values], count: int) -> tuple[Table, Flags]:
    """The stable order that sorts `count` rows of non-negative columns, and which sorted rows start a new value."""
    if count <= 1 or not len(columns):
        return (order := np.arange(count)), order == 0
    spans = [column.item(column.argmax()) + 1 for column in columns]  # quicker than `max` of a few
    if math.prod(spans) >= 1 << 63:
        order = np.lexsort(columns[::-1])
        return order, run_starts(*(column[order] for column in columns))
    key: Values = columns[0]
    for column, span in zip(columns[1:], spans[1:], strict=True):
        key = key * span + column
    if math.prod(spans) <= 1 << 16:
        key = key.astype(np.uint16)  # NumPy sorts 16-bit keys by radix
    order = key.argsort(kind="stable")
    return order, run_starts(key[order])


def cut_by_weight(weights: Values, limit: float | Callable[[float], float]) -> list[tuple[int, int]]:
    """(begin, end) of successive groups of items, each as heavy as the limit allows and of at least one item.

    The limit may be a function of the weight before the group.
    """
    through, groups, begin, before = weights.cumsum(dtype=float), [], 0, 0.0
    while begin < len(through):
        room = limit(before) if callable(limit) else limit
        end = max(int(through.searchsorted(before + room, "right")), begin + 1)
        groups.append((begin, end))
        begin, before = end, through[end - 1]
    return groups
