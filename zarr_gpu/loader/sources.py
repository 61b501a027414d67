"""The stored arrays and views under one name, and the jobs that read from them into a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.cuda.arrays import gpu_of
from zarr_gpu.engine.inventory import occupancy
from zarr_gpu.engine.job import Padding, ReadJob, Target
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.engine.read.results import pad_value
from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import MAX_POSITION
from zarr_gpu.loader.cast import UNCHANGED, Conversion
from zarr_gpu.loader.order import Blocks
from zarr_gpu.metadata.grid import RegularAxis
from zarr_gpu.plan.boxes import (
    Boxes,
    Folding,
    Runs,
    check_boxes_possible,
    folding_mode,
    place_boxes,
    plan_boxes,
    plan_padding,
    plan_runs,
    split_stacked,
)
from zarr_gpu.plan.planner import ChunkPlan, empty_plan, plan_selection, strand_coordinates, strands_of
from zarr_gpu.plan.selection import Line, Selection, numpy_index
from zarr_gpu.tables import Shape, Table, Values, offsets_of, run_starts
from zarr_gpu.views import Indexable, parts_of

# For values that are in memory already: chunks that repay their planning, and whose copies stay in the cache.
_MEMORY_CHUNK_ITEMS = MiB // 4

Box = tuple[slice, ...]


@dataclass
class Filling:
    """The work that fills an array of a batch: jobs for the engine, and the steps that follow them."""

    jobs: list[ReadJob] = field(default_factory=list)
    steps: list[Callable[[], None]] = field(default_factory=list)


class Source:
    """An array or a view, with its conversion.

    Its jobs convert as they gather, unless it is packed. They then give the stored values, for `unpack_into`.
    """

    def __init__(self, array: Indexable, conversion: Conversion = UNCHANGED) -> None:
        self.context, self.selection, self._field = parts_of(array)
        self._array, self.stored_dtype, self.conversion = array, array.dtype, conversion
        self.name, self.shape, self.device = self.context.name, array.shape, array.config.device
        self.dtype, self.is_packed = conversion.dtype_from(array.dtype), conversion.unpacking is not None

    @classmethod
    def holding(cls, values: Values, device: str, conversion: Conversion = UNCHANGED) -> "Source":
        """Make a source with an uncompressed copy of `values`."""
        edge = int(_MEMORY_CHUNK_ITEMS ** (1 / max(values.ndim, 1)))
        chunks = tuple(max(1, min(size, edge)) for size in values.shape)
        array = create_array(data=values, chunks=chunks, shards=None, compressors=None, device="cpu")
        return cls(array.with_device(device), conversion)

    def converted(self, conversion: Conversion) -> "Source":
        """Return the same array with another conversion."""
        return Source(self._array, conversion)

    @property
    def chunk_shape(self) -> Shape:
        return self.context.layout.grid.largest_shape

    def planning_key(self) -> tuple[Any, ...] | None:
        """Return what sources share whose rows are the stored ones, and whose plans for any box are equal."""
        maps, grid = self.selection.maps, self.context.layout.grid
        is_plain = grid.is_regular and all(isinstance(each, Line) for each in maps) and maps[:1] == (Line(0, 1, 0),)
        return (maps, grid) if is_plain else None

    def fill_whole(self, values: Any, filling: Filling) -> None:
        """Add the work that reads all of this source into `values`."""
        if self.is_packed:
            packed, whole = _empty_beside(values, self.shape, self.stored_dtype), Runs(*np.array([[0], [1], [0]]))
            filling.steps.append(partial(self.conversion.unpack_into, packed[None], whole, values[None]))
            values = packed
        plan = plan_selection(self.selection, self.context.layout.grid)
        filling.jobs.append(self.job(plan, values, [strand.dims for strand in strands_of(self.selection)]))

    def runs_job(self, runs: Runs, values: Any) -> ReadJob:
        return self.job(plan_runs(self.selection, self.context.layout.grid, runs, values.shape), values)

    def job(self, plan: ChunkPlan, values: Any, spans: Sequence[range] = ()) -> ReadJob:
        conversion = UNCHANGED if self.is_packed else self.conversion
        target = conversion.target(values.reshape(plan.shape), self.stored_dtype, values.shape, spans)
        return ReadJob(self.context, plan, target, self._field)

    def read_on_host(self, box: Box) -> Values:
        """Read a box without starting CUDA. It is unpacked, but neither scaled nor cast."""
        values = np.asarray(self._array.lazy[box])
        return self.conversion.unpacking.apply(values) if self.is_packed else values

    def occupancy(self) -> Callable[[Box], bool]:
        """List the stored objects, and return a function that tells whether a box may touch any."""
        is_occupied = occupancy(self.context)
        return lambda box: is_occupied(self.selection.then(numpy_index(box, self.shape)))

    def chunking(self) -> list[tuple[int, int]]:
        """Return for each dimension about how many items share a chunk, and how many of the first are cut off."""
        found = [(1, 0)] * len(self.shape)
        for dims, axes, line in strands_of(self.selection):
            if dims and axes:
                length, step = self.chunk_shape[axes[0]], 1 if line is None else line.step
                skipped = line.start % length if line is not None and step == 1 else 0
                found[dims[0]] = max(length // max(abs(step), 1), 1), skipped
        return found

    def blocks(self) -> Blocks:
        """Divide the rows into those that share their chunks."""
        strand, grid, count = strands_of(self.selection)[0], self.context.layout.grid, self.shape[0]
        if not (count and strand.axes):
            return Blocks([(1, count)])
        axis = grid.axes[strand.axes[0]]
        if isinstance(line := strand.line, Line) and line.step == 1:
            end = line.start + count
            whole = Blocks.regular(axis.length, end) if isinstance(axis, RegularAxis) else Blocks(axis.runs)
            return whole.between(line.start, end)
        columns = zip(strand.axes, strand_coordinates(self.selection, strand), strict=True)
        return Blocks.of_labels(run_starts(*(grid.axes[axis].chunk_at(column) for axis, column in columns)).cumsum())


def _empty_beside(values: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return np.empty(shape, dtype) if isinstance(values, np.ndarray) else gpu_of(values).empty(shape, dtype)


def by_source(sources: Table) -> Iterator[tuple[int, Table]]:
    """Yield each source that occurs, and where."""
    if len(sources) and not np.count_nonzero(sources - sources[0]):
        return iter([(int(sources[0]), np.arange(len(sources)))])
    order = sources.argsort(kind="stable")
    firsts = np.flatnonzero(run_starts(sources[order]))
    return zip(sources[order[firsts]].tolist(), np.split(order, firsts)[1:], strict=True)


def locate_rows(starts: Table, rows: Table) -> tuple[Table, Table]:
    """Return each row's source and its position there, for sources that lie end to end from `starts`."""
    source = starts.searchsorted(rows, "right") - 1
    return source, rows - starts[source]


def runs_of(starts: Table, rows: Table) -> tuple[Table, Runs]:
    """Join successive rows into runs, and return the source of each run and the runs."""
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
        """Return at least one job. The chunks of `plan` are sorted."""
        if not (self._pitch and len(plan.chunks)):
            return [self.first.job(plan, values)]
        return [self._sources[level].job(own, values) for level, own in split_stacked(plan, self._pitch)]


class Sources:
    """Sources of one rank. In the methods, `owner` has the number of each run's or box's source."""

    def __init__(self, sources: Sequence[Source]) -> None:
        alike, packings = defaultdict[Hashable, list[int]](list), dict[Hashable, int]()
        self._packed_like = np.full(len(sources), -1)  # the first source that is unpacked in the same way, if any
        for number, source in enumerate(sources):
            check_boxes_possible(source.selection, f"a view of {source.name}")
            is_short = len(sources) * (source.shape[0] + max(source.chunk_shape, default=0)) < MAX_POSITION
            alike[(is_short and source.planning_key()) or number].append(number)
            if source.is_packed:
                self._packed_like[number] = packings.setdefault((source.stored_dtype, source.conversion.key()), number)
        self._sources, self._stacks = sources, [_Stack([sources[i] for i in numbers]) for numbers in alike.values()]
        self._has_packed = bool(packings)
        self._stack_of, self._level_of = np.empty((2, len(sources)), np.int64)
        for stack, numbers in enumerate(alike.values()):
            self._stack_of[numbers], self._level_of[numbers] = stack, np.arange(len(numbers))

    @cached_property
    def _shapes(self) -> Table:
        return np.array([source.shape for source in self._sources], np.int64)

    def fill_runs(self, owner: Table, runs: Runs, values: Any) -> Filling:
        """Return the work that reads runs of rows into `values`."""

        def jobs(chosen: Table | slice, targets: Table, into: Any) -> Iterator[ReadJob]:
            starts, lengths = runs.start[chosen], runs.length[chosen]
            for stack, own, first_rows in self._by_stack(owner[chosen]):
                moved, first = Runs(starts[own] + first_rows, lengths[own], targets[own]), stack.first
                yield from stack.jobs(plan_runs(first.selection, first.context.layout.grid, moved, into.shape), into)

        return self._fill(owner, runs.length, runs.target, values, jobs)

    def fill_boxes(self, owner: Table, origins: Table, pad: Any, values: Any) -> Filling:
        """Return the work that reads box `i` into `values[i]`. The origins are on the trailing axes."""
        shape: Shape = values.shape[1:]
        corners = np.zeros((len(owner), len(shape)), np.int64)
        corners[:, -origins.shape[1] :] = origins
        low, high = (np.minimum(np.maximum(edge - corners, 0), shape) for edge in (0, self._shapes[owner]))
        boxes, mode = Boxes(Selection.whole(shape), shape, corners, low, high), folding_mode(pad, values.dtype)

        def jobs(chosen: Table | slice, targets: Table, into: Any) -> Iterator[ReadJob]:
            outside = mode or (pad if into is values else 0)
            return self._boxes_jobs(owner[chosen], boxes.take(chosen), targets, outside, into)

        filling = self._fill(owner, np.ones_like(owner), np.arange(len(owner)), values, jobs)
        if filling.steps and mode is None and boxes.overhanging().any():  # the pad is not unpacked
            nothing = empty_plan(values.shape, len(self._sources[0].chunk_shape))
            padding = Padding(plan_padding(boxes, nothing), pad_value(pad, values.dtype))
            filling.steps.append(
                partial(read_jobs, [ReadJob(self._sources[0].context, nothing, Target(values), padding=padding)])
            )
        return filling

    def _fill(
        self,
        owner: Table,
        lengths: Table,
        targets: Table,
        values: Any,
        jobs: Callable[[Table | slice, Table, Any], Iterable[ReadJob]],
    ) -> Filling:
        """Read `lengths[i]` rows to `values[targets[i]]`, by way of a temporary array where they are packed.

        `jobs(chosen, targets, into)` reads the chosen items to those rows of `into`.
        """
        if not self._has_packed:
            return Filling(list(jobs(slice(None), targets, values)))
        filling = Filling()
        for number, chosen in by_source(self._packed_like[owner]):
            if number < 0:
                filling.jobs += jobs(chosen, targets[chosen], values)
                continue
            like, runs = self._sources[number], Runs(offsets_of(lengths[chosen]), lengths[chosen], targets[chosen])
            packed = _empty_beside(values, (int(runs.length.sum()), *values.shape[1:]), like.stored_dtype)
            filling.jobs += jobs(chosen, runs.start, packed)
            filling.steps.append(partial(like.conversion.unpack_into, packed, runs, values))
        return filling

    def _boxes_jobs(self, owner: Table, boxes: Boxes, places: Table, pad: Any, values: Any) -> Iterator[ReadJob]:
        mode, overhangs = folding_mode(pad, values.dtype), boxes.overhanging()
        for stack, chosen, first_rows in self._by_stack(owner):
            # Folded boxes are gathered item by item, so those that lie inside are planned apart.
            for is_folded, some in by_source(overhangs[chosen].astype(np.int64)) if mode else [(0, slice(None))]:
                numbers, first = chosen[some], stack.first
                own = boxes.take(numbers)
                folding = Folding(mode, own.origins, self._shapes[owner[numbers]]) if mode and is_folded else None
                own = replace(own, selection=first.selection, origins=own.origins.copy(), folding=folding)
                own.origins[:, 0] += first_rows[some]
                plan = plan_boxes(own, first.context.layout.grid)
                job, *others = stack.jobs(place_boxes(plan, places[numbers], len(values)), values)
                if mode is None and overhangs[numbers].any():
                    outside = place_boxes(plan_padding(own, plan), places[numbers], len(values))
                    job = replace(job, padding=Padding(outside, pad_value(pad, values.dtype)))
                yield from (job, *others)

    def _by_stack(self, owner: Table) -> Iterator[tuple[_Stack, Table, Table]]:
        """Yield each stack, the items that it owns, and the row of the stack at which each one's source starts."""
        for number, chosen in by_source(self._stack_of[owner]):
            stack = self._stacks[number]
            yield stack, chosen, stack.first_rows(self._level_of[owner[chosen]])
