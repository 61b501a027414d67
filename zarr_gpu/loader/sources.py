"""One stored array or view, and the jobs that read from it into chosen places of a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.engine.job import Job
from zarr_gpu.limits import MiB
from zarr_gpu.loader.blocks import Blocks
from zarr_gpu.loader.cast import UNCHANGED, Conversion
from zarr_gpu.metadata.grid import RegularAxis
from zarr_gpu.plan.boxes import Boxes, plan_boxes, plan_padding
from zarr_gpu.plan.pieces import Picks, Plan
from zarr_gpu.plan.planner import plan_selection
from zarr_gpu.plan.selection import Line
from zarr_gpu.plan.stretches import strand_coordinates, strands_of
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
        self._stored, self._selection, self._field = parts_of(array)
        self._array, self._stored_dtype, self.conversion = array, array.dtype, conversion
        self.name, self.shape, self.device = self._stored.name, array.shape, array.config.device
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
        return self._stored.layout.grid.largest_shape

    def planning_key(self) -> tuple[Any, ...] | None:
        """Shared by sources whose rows are the stored ones, and whose plans for any box are equal. Else None."""
        maps, grid = self._selection.maps, self._stored.layout.grid
        is_plain = grid.is_regular and all(isinstance(each, Line) for each in maps) and maps[:1] == (Line(0, 1, 0),)
        return (maps, grid) if is_plain else None

    def whole_job(self, values: Any) -> Job:
        plan = plan_selection(self._selection, self._stored.layout.grid)
        return self.job(plan, values, [strand.dims for strand in strands_of(self._selection)])

    def runs_job(self, runs: Runs, values: Any) -> Job:
        return self.job(self.plan_runs(runs, values.shape), values)

    def plan_runs(self, runs: Runs, shape: Shape) -> Plan:
        """`shape` is that of the result, which has rows like this source's."""
        origins = np.zeros((len(runs.start), len(self.shape)), np.int64)
        high = origins + self.shape
        origins[:, 0], high[:, 0] = runs.start, runs.length
        boxes = Boxes(self._selection, shape, origins, np.zeros_like(origins), high)
        return _end_to_end(plan_boxes(boxes, self._stored.layout.grid), runs.target)

    def plan_boxes(
        self, origins: Table, low: Table, high: Table, places: Table, shape: Shape
    ) -> tuple[Plan, Plan | None]:
        """For the parts inside, and for any outside. Box `i` goes to `places[i]` in a result of `shape`."""
        boxes = Boxes(self._selection, shape[1:], origins, low, high)
        inside = plan_boxes(boxes, self._stored.layout.grid)
        outside = None if (high - low == boxes.shape).all() else _placed(plan_padding(boxes, inside), places, shape[0])
        return _placed(inside, places, shape[0]), outside

    def job(self, plan: Plan, values: Any, spans: Sequence[range] = ()) -> Job:
        target = self.conversion.target(values.reshape(plan.shape), self._stored_dtype, values.shape, spans)
        return Job(self._stored, plan, target, self._field)

    def blocks(self) -> Blocks:
        """Of the rows that share their chunks."""
        strand, grid, count = strands_of(self._selection)[0], self._stored.layout.grid, self.shape[0]
        if not (count and strand.axes) or len(strand.dims) > 1:
            return Blocks([(1, count)])
        axis = grid.axes[strand.axes[0]]
        if isinstance(line := strand.line, Line) and line.step == 1:
            end = line.start + count
            whole = Blocks.regular(axis.length, end) if isinstance(axis, RegularAxis) else Blocks(axis.runs)
            return whole.between(line.start, end)
        columns = zip(strand.axes, strand_coordinates(self._selection, strand), strict=True)
        return Blocks.of_labels(run_starts(*(grid.axes[axis].chunk_at(column) for axis, column in columns)).cumsum())


def _placed(plan: Plan, places: Table, count: int) -> Plan:
    target = plan.target.copy()
    target[:, 0] = places[target[:, 0]]
    return replace(plan, shape=(count, *plan.shape[1:]), target=target)


def _end_to_end(plan: Plan, targets: Table) -> Plan:
    """Drops a plan's dimension of boxes: along the next one, box `i` starts at `targets[i]`."""
    shift, rows, target = targets[plan.target[:, 0]], plan.dims[1], plan.target[:, 1:].copy()
    if isinstance(rows, Picks):
        _, first = np.unique(plan.start[:, 1], return_index=True)  # pieces side by side share their points
        stretch, within = expand(plan.count[first, 1])
        position = rows.position.copy()
        position[plan.start[first, 1][stretch] + within] += shift[first][stretch]
        rows = replace(rows, position=position)
    else:
        target[:, 0] += shift
    start, count = plan.start[:, 1:], plan.count[:, 1:]
    return Plan(plan.shape[1:], (rows, *plan.dims[2:]), plan.chunks, plan.row, start, count, target)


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
    """The source of each stretch of successive rows, and the stretches."""
    source, position = locate_rows(starts, rows)
    first = np.flatnonzero(run_starts(source, position - np.arange(len(rows))))
    return source[first], Runs(position[first], np.diff(first, append=len(rows)), first)
