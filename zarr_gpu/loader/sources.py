"""The stored arrays and views under one name, and the jobs that read from them into a batch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.engine.job import Padding, ReadJob
from zarr_gpu.engine.read.results import pad_value
from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import MAX_POSITION
from zarr_gpu.loader.cast import UNCHANGED, Conversion
from zarr_gpu.loader.order import Blocks
from zarr_gpu.metadata.grid import RegularAxis
from zarr_gpu.plan.boxes import Boxes, plan_boxes, plan_padding
from zarr_gpu.plan.planner import ChunkPlan, Indexed, plan_selection, strand_coordinates, strands_of
from zarr_gpu.plan.selection import Line
from zarr_gpu.tables import Shape, Table, Values, expand, run_starts
from zarr_gpu.views import Indexable, parts_of

# For values that are in memory already: chunks that repay their planning, and whose copies stay in the cache.
_MEMORY_CHUNK_ITEMS = MiB // 4


@dataclass(frozen=True, eq=False)
class Runs:
    """Each copies `length` rows from `start` in a source to `target` in the result."""

    start: Table
    length: Table
    target: Table

    def take(self, chosen: Table) -> "Runs":
        return Runs(self.start[chosen], self.length[chosen], self.target[chosen])


class Source:
    def __init__(self, array: Indexable, conversion: Conversion = UNCHANGED) -> None:
        self._context, self._selection, self._field = parts_of(array)
        self._array, self._stored_dtype, self.conversion = array, array.dtype, conversion
        self.name, self.shape, self.device = self._context.name, array.shape, array.config.device
        self.dtype = conversion.dtype_from(array.dtype)

    @classmethod
    def holding(cls, values: Values, device: str, conversion: Conversion = UNCHANGED) -> "Source":
        """A copy of `values`, uncompressed."""
        edge = int(_MEMORY_CHUNK_ITEMS ** (1 / max(values.ndim, 1)))
        chunks = tuple(max(1, min(size, edge)) for size in values.shape)
        array = create_array(data=values, chunks=chunks, shards=None, compressors=None, device="cpu")
        return cls(array.with_device(device), conversion)

    def converted(self, conversion: Conversion) -> "Source":
        """In place of its own conversion."""
        return Source(self._array, conversion)

    @property
    def chunk_shape(self) -> Shape:
        return self._context.layout.grid.largest_shape

    def planning_key(self) -> tuple[Any, ...] | None:
        """Shared by sources whose rows are the stored ones, and whose plans for any box are equal. Else None."""
        maps, grid = self._selection.maps, self._context.layout.grid
        is_plain = grid.is_regular and all(isinstance(each, Line) for each in maps) and maps[:1] == (Line(0, 1, 0),)
        return (maps, grid) if is_plain else None

    def whole_job(self, values: Any) -> ReadJob:
        plan = plan_selection(self._selection, self._context.layout.grid)
        return self.job(plan, values, [strand.dims for strand in strands_of(self._selection)])

    def runs_job(self, runs: Runs, values: Any) -> ReadJob:
        return self.job(self.plan_runs(runs, values.shape), values)

    def plan_runs(self, runs: Runs, shape: Shape) -> ChunkPlan:
        """`shape` is that of the result, which has rows like this source's."""
        origins = np.zeros((len(runs.start), len(self.shape)), np.int64)
        high = origins + self.shape
        origins[:, 0], high[:, 0] = runs.start, runs.length
        boxes = Boxes(self._selection, shape, origins, np.zeros_like(origins), high)
        return _end_to_end(plan_boxes(boxes, self._context.layout.grid), runs.target)

    def plan_boxes(
        self, origins: Table, low: Table, high: Table, places: Table, shape: Shape
    ) -> tuple[ChunkPlan, ChunkPlan | None]:
        """For the parts inside, and for any outside. Box `i` goes to `places[i]` in a result of `shape`."""
        boxes = Boxes(self._selection, shape[1:], origins, low, high)
        inside = plan_boxes(boxes, self._context.layout.grid)
        outside = None if (high - low == boxes.shape).all() else _placed(plan_padding(boxes, inside), places, shape[0])
        return _placed(inside, places, shape[0]), outside

    def job(self, plan: ChunkPlan, values: Any, spans: Sequence[range] = ()) -> ReadJob:
        target = self.conversion.target(values.reshape(plan.shape), self._stored_dtype, values.shape, spans)
        return ReadJob(self._context, plan, target, self._field)

    def blocks(self) -> Blocks:
        """Of the rows that share their chunks."""
        strand, grid, count = strands_of(self._selection)[0], self._context.layout.grid, self.shape[0]
        if not (count and strand.axes) or len(strand.dims) > 1:
            return Blocks([(1, count)])
        axis = grid.axes[strand.axes[0]]
        if isinstance(line := strand.line, Line) and line.step == 1:
            end = line.start + count
            whole = Blocks.regular(axis.length, end) if isinstance(axis, RegularAxis) else Blocks(axis.runs)
            return whole.between(line.start, end)
        columns = zip(strand.axes, strand_coordinates(self._selection, strand), strict=True)
        return Blocks.of_labels(run_starts(*(grid.axes[axis].chunk_at(column) for axis, column in columns)).cumsum())


def _placed(plan: ChunkPlan, places: Table, count: int) -> ChunkPlan:
    target = plan.target.copy()
    target[:, 0] = places[target[:, 0]]
    return replace(plan, shape=(count, *plan.shape[1:]), target=target)


def _end_to_end(plan: ChunkPlan, targets: Table) -> ChunkPlan:
    """Drops a plan's dimension of boxes: along the next one, box `i` starts at `targets[i]`."""
    shift, rows, target = targets[plan.target[:, 0]], plan.dims[1], plan.target[:, 1:].copy()
    if isinstance(rows, Indexed):
        _, first = np.unique(plan.start[:, 1], return_index=True)  # projections side by side share their points
        segment, within = expand(plan.count[first, 1])
        position = rows.position.copy()
        position[plan.start[first, 1][segment] + within] += shift[first][segment]
        rows = replace(rows, position=position)
    else:
        target[:, 0] += shift
    start, count = plan.start[:, 1:], plan.count[:, 1:]
    return ChunkPlan(plan.shape[1:], (rows, *plan.dims[2:]), plan.chunks, plan.row, start, count, target)


def by_source(sources: Table) -> Iterator[tuple[int, Table]]:
    """Each source that occurs, and where."""
    if len(sources) and not np.count_nonzero(sources - sources[0]):
        return iter([(int(sources[0]), np.arange(len(sources)))])
    order = sources.argsort(kind="stable")
    firsts = np.flatnonzero(run_starts(sources[order]))
    return zip(sources[order[firsts]].tolist(), np.split(order, firsts)[1:], strict=True)


def locate_rows(starts: Table, rows: Table) -> tuple[Table, Table]:
    """For sources that lie end to end from `starts`: each row's source, and its position there."""
    source = starts.searchsorted(rows, "right") - 1
    return source, rows - starts[source]


def runs_of(starts: Table, rows: Table) -> tuple[Table, Runs]:
    """The source of each segment of successive rows, and the segments."""
    source, position = locate_rows(starts, rows)
    first = np.flatnonzero(run_starts(source, position - np.arange(len(rows))))
    return source[first], Runs(position[first], np.diff(first, append=len(rows)), first)


class _Stack:
    """Sources that are planned as if they lay `pitch` chunks apart along the first axis of the first of them."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources, self.first, self._chunk_rows, self._pitch = sources, sources[0], 0, 0
        if len(sources) > 1:
            self._chunk_rows = self.first.chunk_shape[0]
            self._pitch = max(source.shape[0] for source in sources) // self._chunk_rows + 1

    def first_rows(self, levels: Table) -> Table:
        return levels * (self._pitch * self._chunk_rows)

    def jobs(self, plan: ChunkPlan, values: Any) -> list[ReadJob]:
        """At least one. The chunks of `plan` are sorted."""
        if not (self._pitch and len(plan.chunks)):
            return [self.first.job(plan, values)]
        chunks = plan.chunks.copy()
        levels, chunks[:, 0] = np.divmod(chunks[:, 0], self._pitch)
        plan, begins = replace(plan, chunks=chunks), np.flatnonzero(run_starts(levels))
        parts = zip(levels[begins].tolist(), begins.tolist(), [*begins[1:].tolist(), len(levels)], strict=True)
        return [self._sources[level].job(plan.part(begin, end), values) for level, begin, end in parts]


class Sources:
    """They have one rank. In the methods, `owner` has the number of each run's or box's source."""

    def __init__(self, sources: Sequence[Source]) -> None:
        alike = defaultdict[Hashable, list[int]](list)
        for number, source in enumerate(sources):
            is_short = len(sources) * (source.shape[0] + max(source.chunk_shape, default=0)) < MAX_POSITION
            alike[(is_short and source.planning_key()) or number].append(number)
        self._sources, self._stacks = sources, [_Stack([sources[i] for i in numbers]) for numbers in alike.values()]
        self._stack_of, self._level_of = np.empty((2, len(sources)), np.int64)
        for stack, numbers in enumerate(alike.values()):
            self._stack_of[numbers], self._level_of[numbers] = stack, np.arange(len(numbers))

    @cached_property
    def _shapes(self) -> Table:
        return np.array([source.shape for source in self._sources], np.int64)

    def runs_jobs(self, owner: Table, runs: Runs, values: Any) -> Iterator[ReadJob]:
        for stack, chosen, first_rows in self._by_stack(owner):
            moved = Runs(runs.start[chosen] + first_rows, runs.length[chosen], runs.target[chosen])
            yield from stack.jobs(stack.first.plan_runs(moved, values.shape), values)

    def boxes_jobs(self, owner: Table, origins: Table, pad: Any, values: Any) -> Iterator[ReadJob]:
        """Box `i` fills `values[i]`. Its origin is on the trailing axes."""
        shape: Shape = values.shape[1:]
        corners = np.zeros((len(owner), len(shape)), np.int64)
        corners[:, -origins.shape[1] :] = origins
        low, high = (np.minimum(np.maximum(edge - corners, 0), shape) for edge in (0, self._shapes[owner]))
        for stack, chosen, first_rows in self._by_stack(owner):
            corners[chosen, 0] += first_rows
            plan, outside = stack.first.plan_boxes(corners[chosen], low[chosen], high[chosen], chosen, values.shape)
            job, *others = stack.jobs(plan, values)
            yield job if outside is None else replace(job, padding=Padding(outside, pad_value(pad, values.dtype)))
            yield from others

    def _by_stack(self, owner: Table) -> Iterator[tuple[_Stack, Table, Table]]:
        """Each stack, the items that it owns, and the row of the stack at which each one's source starts."""
        for number, chosen in by_source(self._stack_of[owner]):
            stack = self._stacks[number]
            yield stack, chosen, stack.first_rows(self._level_of[owner[chosen]])
