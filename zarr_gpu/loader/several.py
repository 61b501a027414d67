"""The sources under one name. Those with the same chunks are planned as one, which saves 0.1 ms for each."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from zarr_gpu.engine.job import Job, Padding
from zarr_gpu.engine.results import pad_value
from zarr_gpu.loader.arguments import MAX_POSITION
from zarr_gpu.loader.sources import Runs, Source, by_source
from zarr_gpu.plan.pieces import Plan
from zarr_gpu.tables import Shape, Table, run_starts


class _Stack:
    """Sources that are planned as if they lay `pitch` chunks apart along the first axis of the first of them."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources, self.first, self._chunk_rows, self._pitch = sources, sources[0], 0, 0
        if len(sources) > 1:
            self._chunk_rows = self.first.chunk_shape[0]
            self._pitch = max(source.shape[0] for source in sources) // self._chunk_rows + 1

    def first_rows(self, levels: Table) -> Table:
        return levels * (self._pitch * self._chunk_rows)

    def jobs(self, plan: Plan, values: Any) -> list[Job]:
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

    def runs_jobs(self, owner: Table, runs: Runs, values: Any) -> Iterator[Job]:
        for stack, chosen, first_rows in self._by_stack(owner):
            moved = Runs(runs.start[chosen] + first_rows, runs.length[chosen], runs.target[chosen])
            yield from stack.jobs(stack.first.plan_runs(moved, values.shape), values)

    def boxes_jobs(self, owner: Table, origins: Table, pad: Any, values: Any) -> Iterator[Job]:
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
