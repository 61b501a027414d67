"""Finds the bytes of each decoded chunk that a plan wants, so that the rest need not be fetched or decoded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zarr_gpu.plan.planner import ChunkPlan, Indexed
from zarr_gpu.tables import Shape, Table, expand, rows_where
from zarr_gpu.tuning import tuning

# Past these, a projection is described by the span around it, so that the tables stay small.
_MOST_SPANS_PER_CHUNK, _MOST_SPANS = 256, 1 << 20


class Spans(NamedTuple):
    """Ranges of the bytes of decoded chunks. They are sorted and do not touch, and each chunk has at least one."""

    row: Table  # the chunk's
    start: Table
    stop: Table
    first: Table  # the spans of chunk `i` are `first[i]` to `first[i + 1]`

    def of_chunk(self, row: int) -> list[tuple[int, int]]:
        """The start and stop of each of one chunk's spans."""
        own = slice(*self.first[row : row + 2].tolist())
        return list(zip(self.start[own].tolist(), self.stop[own].tolist(), strict=True))

    def hulls(self, rows: slice = slice(None)) -> tuple[Table, Table]:
        """The hull of each chunk: where its first span starts, and where its last one stops."""
        return self.start[self.first[:-1][rows]], self.stop[self.first[1:][rows] - 1]

    def joined(self) -> "Spans":
        """The hull of each chunk as its only span."""
        first = np.arange(len(self.first))
        return Spans(first[:-1], *self.hulls(), first)


def wanted_spans(
    plans: Sequence[tuple[ChunkPlan, Table | None]], count: int, shape: Shape, axes: Shape, item_bytes: int
) -> Spans:
    """Find what several plans want of `count` chunks of one shape, whose `axes` run from slowest to fastest.

    Each plan comes with the rows of its chunks among those, or with None if they are the same.
    """
    strides, chunk_bytes = [0] * len(shape), item_bytes
    for axis in reversed(axes):
        strides[axis], chunk_bytes = chunk_bytes, chunk_bytes * shape[axis]
    most_spans = min(_MOST_SPANS_PER_CHUNK * count, _MOST_SPANS) // len(plans)
    tables = []
    for plan, rows in plans:
        projection, start, last = _spans_of(plan, shape, strides, most_spans)
        row = plan.row[projection]
        tables.append((row if rows is None else rows[row], start, last + item_bytes))
    if len(tables) == 1 and len(tables[0][0]) == count:
        return Spans(*tables[0], np.arange(count + 1))
    row, start, stop = np.concatenate(tables, axis=1)
    return _merged(row, start, stop, count, chunk_bytes)


def _spans_of(plan: ChunkPlan, shape: Shape, strides: list[int], most_spans: int) -> tuple[Table, Table, Table]:
    """Each span's projection, and the offsets of its first and last items.

    A dimension that takes long steps gives a span for each of its items. Any other widens the spans.
    """
    projection = np.arange(len(plan.row))
    steps = [0 if isinstance(kind, Indexed) or kind.axis is None else kind.step for kind in plan.dims]
    units = [0 if isinstance(kind, Indexed) or kind.axis is None else strides[kind.axis] for kind in plan.dims]
    # A step that is longer than any axis is never taken, and may not fit into 64 bits.
    step_bytes = [step * unit * (abs(step) < max(shape)) for step, unit in zip(steps, units, strict=True)]
    is_long = [abs(step) >= tuning.span_step_bytes for step in step_bytes]
    origin = plan.start @ np.array(units)
    forward = [0 if long else max(step, 0) for step, long in zip(step_bytes, is_long, strict=True)]
    backward = [0 if long else min(step, 0) for step, long in zip(step_bytes, is_long, strict=True)]
    moves = plan.count - 1
    first, last = origin + moves @ np.array(backward), origin + moves @ np.array(forward)
    for dim, kind in enumerate(plan.dims):
        if not (isinstance(kind, Indexed) or is_long[dim]):
            continue
        count = plan.count[projection, dim]
        may_divide = int(count.sum()) <= max(most_spans, len(projection))
        if isinstance(kind, Indexed) and not may_divide:
            last = last + sum((shape[axis] - 1) * strides[axis] for axis in kind.axes)
        elif not may_divide:
            reach = (count - 1) * step_bytes[dim]
            first, last = first + np.minimum(reach, 0), last + np.maximum(reach, 0)
        else:
            owner, within = expand(count)
            projection = projection[owner]
            if isinstance(kind, Indexed):
                points = plan.start[projection, dim] + within
                offset = sum(local[points] * strides[axis] for axis, local in zip(kind.axes, kind.local, strict=True))
            else:
                offset = within * step_bytes[dim]
            first, last = first[owner] + offset, last[owner] + offset
    return projection, first, last


def _merged(row: Table, start: Table, stop: Table, count: int, chunk_bytes: int) -> Spans:
    """Sort the spans, and join those that overlap or lie close together."""
    origin = row * (chunk_bytes + 2 * tuning.span_gap_bytes + 1)  # the chunks in one line, too far apart to be joined
    order = (origin + start).argsort()
    row, origin, start = row[order], origin[order], start[order]
    reach = np.maximum.accumulate(origin + stop[order])
    opens = np.ones(len(row), bool)
    opens[1:] = origin[1:] + start[1:] > reach[:-1] + tuning.span_gap_bytes
    firsts = rows_where(opens)
    row = row[firsts]
    stop = np.maximum.reduceat(reach, firsts) - origin[firsts]
    return Spans(row, start[firsts], stop, row.searchsorted(np.arange(count + 1)))
