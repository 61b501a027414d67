"""Runs jobs: here or on a cluster, whole or one rank's share, from the start or from where they stopped.

A job never leaves values that pass as finished. It either builds its target out of sight and publishes it at the end,
or marks the target as unfinished while it writes.
"""

import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from zarr_gpu.cuda.arrays import as_array, export, is_device_array
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, blocks_of, room_bytes, stream_blocks
from zarr_gpu.engine.blocks.sources import block_source
from zarr_gpu.engine.blocks.tiling import shape_of
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import MetadataError, NodeExistsError
from zarr_gpu.hierarchy import staging
from zarr_gpu.hierarchy.assignment import Update
from zarr_gpu.hierarchy.building import Build, create_node, delete_node
from zarr_gpu.hierarchy.consolidation import consolidate
from zarr_gpu.hierarchy.deletion import survey
from zarr_gpu.hierarchy.node import change_attributes
from zarr_gpu.hierarchy.nodes import find_nodes
from zarr_gpu.hierarchy.overlap import are_apart, is_opaque, is_same_node, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import (
    MARK_PREFIX,
    WHOLE_MARK,
    check_finished,
    marks_in,
    remove_marks,
    set_mark,
    stored_marks,
    with_attributes,
)
from zarr_gpu.imaging.journal import (
    Journal,
    OtherResultsError,
    Progress,
    compare_blocks,
    digest,
    earlier_claim,
    is_done,
    source_state,
    stored_state,
)
from zarr_gpu.imaging.progress import Report, reporting
from zarr_gpu.imaging.targets import NewTarget, OpenTarget
from zarr_gpu.metadata.fields import Document
from zarr_gpu.stores.lease import leased
from zarr_gpu.threads import cleaning_up, release_locks_on_interrupt

Target: TypeAlias = NewTarget | OpenTarget
Stage: TypeAlias = Build | Update
#: Writes the blocks, to the stage if there is one, and keeps the journal if there is one.
Fill: TypeAlias = Callable[[Stage | None, Journal | None], None]

# Within a task, reading, computing and writing overlap; a task that is lost is done again whole.
_MOST_BLOCKS_PER_TASK = 8
# So that no worker idles while the oldest task is waited for.
_TASKS_PER_THREAD = 4


class _SentJobs:
    """What each worker gets once. It is opaque to dask, which would look through a list for futures."""

    def __init__(self, jobs: Sequence[BlockJob], memory_bytes: int | None) -> None:
        self.jobs, self.memory_bytes = jobs, memory_bytes


def _deliver(sent: _SentJobs) -> _SentJobs:
    """As a task's result it outlives a worker, which scattered data would not."""
    return sent


def _run_task(sent: _SentJobs, blocks: list[tuple[Any, ...]]) -> list[Any]:
    """Returns the value of each block, which is None but for a reduction."""
    values: list[Any] = []
    stream_blocks(
        sent.jobs, itertools.starmap(Block, blocks), sent.memory_bytes, lambda done: values.append(_on_host(done.value))
    )
    return values


def _on_host(value: Any) -> Any:
    """The client may have no GPU, so arrays travel as NumPy's, also within tuples, lists and dicts."""
    if type(value) is dict:
        return {name: _on_host(item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_on_host, value))
    return export(as_array(value), "numpy") if is_device_array(value) else value


def stream_on_cluster(
    client: Any,
    jobs: Sequence[BlockJob],
    blocks: Iterator[Block],
    count: int,
    memory_bytes: int | None,
    on_written: Callable[[Block], None],
) -> None:
    """As `stream_blocks`, for `count` blocks."""
    name = f"zarr_gpu_blocks-{uuid.uuid4().hex}"
    sent = client.submit(_deliver, _SentJobs(jobs, memory_bytes), key=f"{name}-job")
    tasks = deque[tuple[Any, list[Block]]]()

    def end_tasks(left: int) -> None:
        while tasks and (len(tasks) > left or tasks[0][0].done()):
            values = tasks[0][0].result()
            for block, value in zip(tasks.popleft()[1], values, strict=True):
                on_written(block._replace(value=value))

    try:
        while batch := list(itertools.islice(blocks, _task_size(count, window := _window(client)))):
            arguments = [tuple(block) for block in batch]
            tasks.append((client.submit(_run_task, sent, arguments, key=f"{name}-{batch[0].number}"), batch))
            end_tasks(window)
        end_tasks(0)
    except Exception:
        for task, _ in tasks:  # a task that has started cannot be stopped, and must not write after we return
            with suppress(Exception):
                task.exception()
        raise
    except BaseException:
        client.cancel([task for task, _ in tasks])
        raise


def _window(client: Any) -> int:
    """Asked anew each time, as workers come and go."""
    return _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)


def _task_size(count: int, window: int) -> int:
    return min(max(count // window, 1), _MOST_BLOCKS_PER_TASK)


@dataclass(frozen=True)
class Run:
    """The keywords that say how a job is run."""

    label: str
    progress: bool | Report | None = False
    memory_bytes: int | None = None
    resume: bool | str = False
    client: Any = None
    rank: int = 0
    world_size: int = 1
    restarts: bool = False  # records its progress for `resume`, but builds on no earlier run
    #: Called before blocks are computed, and after the target has been checked and claimed. It may be called again.
    prepare: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        counts = {"rank": self.rank, "world_size": self.world_size, "memory_bytes": self.memory_bytes or 0}
        for name, count in counts.items():
            if not hasattr(count, "__index__"):
                raise TypeError(f"{name} must be an integer, not {count!r}")
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, not {self.rank} of {self.world_size}")
        if self.memory_bytes is not None and self.memory_bytes < 1:
            raise ValueError(f"memory_bytes must be positive, not {self.memory_bytes}")
        if not isinstance(self.resume, bool | str) or self.resume == "":
            raise TypeError(f"resume must be True, False or the job's name, not {self.resume!r}")
        if not (isinstance(self.progress, bool | None) or callable(self.progress)):
            raise TypeError(f"progress must be True, False or a function, not {self.progress!r}")

    @property
    def is_recorded(self) -> bool:
        """Whether the job keeps a journal on its target."""
        return bool(self.resume) or self.world_size > 1

    @property
    def is_shared(self) -> bool:
        """Whether other processes or later runs may do some of the job's blocks."""
        return self.is_recorded or self.client is not None

    def room_bytes(self, device: str) -> int:
        """To plan blocks for. Processes and runs that share a job must agree on them, whatever their GPUs."""
        return room_bytes(self.memory_bytes, None if self.is_shared else resolve(device))

    def start(self, jobs: Sequence[BlockJob], target: Target | list[Target], sources: Sequence[Any]) -> None:
        """Does this rank's part of the jobs. `sources` are the arrays that they read, as the user gave them.

        With a list, each job has one array for each target. None of those is finished before all are in place.
        """
        targets, tally = target if isinstance(target, list) else [target], Tally(jobs)
        for each in targets:
            self._check(jobs, each, sources)
        check_finished(sources)
        if len(targets) == 1:

            def fill(stage: Stage | None, journal: Journal | None) -> None:
                self.write(_staged(jobs, stage), tally, [journal] if journal else [])

            self.fill_target(jobs, targets[0], sources, tally, fill)
        else:
            _SeveralTargets(self, jobs, targets, sources, tally).run()

    def fill_target(
        self,
        jobs: Sequence[BlockJob],
        target: Target,
        sources: Sequence[Any],
        tally: "Tally",
        fill: Fill,
        next_mark: str | None = None,
    ) -> bool:
        """Has `fill` write a target, and publishes it, with `next_mark` if given. False if that is left to a rank."""
        stage: Stage
        if self.is_recorded:
            return _RecordedRun(self, jobs, target, sources, next_mark).run(tally, fill)
        if isinstance(target, NewTarget):
            nodes = target.marked_nodes(next_mark) if next_mark else target.nodes
            stage = Build(target.place, nodes, target.overwrite, target.durable, target.is_consolidated)
        elif _may_be_read(target, sources):
            stage = Update(target.context, next_mark=next_mark)
        else:
            _run_in_sight(target, sources, tally, fill, next_mark)
            return True
        stage.run(lambda: fill(stage, None))
        return True

    def _check(self, jobs: Sequence[BlockJob], target: Target, sources: Sequence[Any]) -> None:
        name = target.place.name
        if isinstance(target, OpenTarget):
            _may_be_read(target, sources)
        if isinstance(target, NewTarget) and target.overwrite and self.world_size > 1:
            raise ValueError(f"with overwrite, each rank would delete the others' work; delete {name} beforehand")
        if self.client is not None and name.startswith("memory:"):
            raise ValueError(f"{name} is in this process's memory, where a cluster's workers cannot write")
        if self.client is None and jobs:
            resolve(jobs[0].device)  # a GPU that is not there is refused before the target changes

    def write(self, jobs: Sequence[BlockJob], tally: "Tally", journals: Sequence[Journal] = ()) -> None:
        """This rank's blocks, but for those that all the journals have."""

        def share() -> Iterator[Block]:
            return (block for block in blocks_of(jobs) if block.number % self.world_size == self.rank)

        def left() -> Iterator[Block]:
            return (block for block in share() if not all(was_done(block.number) for was_done in records))

        def on_written(block: Block) -> None:
            for journal in journals:
                journal.reach(block.number)
            tally.add(block)

        records = [is_done(journal.done) for journal in journals] or [is_done({})]
        self.prepare()
        with reporting(self.progress, self.label) as report:
            if report is not None:
                tally.report_to(report, share(), left())
            self.stream(jobs, left, on_written, tally.begin_write)

    def reduce(self, job: BlockJob, blocks: Callable[[], Iterable[Block]], on_value: Callable[[Block], None]) -> None:
        """Gives `on_value` each of the blocks with its value, in order, and reports the progress."""

        def on_done(block: Block) -> None:
            on_value(block)
            tally.add(block)

        tally = Tally([job])
        with reporting(self.progress, self.label) as report:
            if report is not None:
                tally.report_to(report, blocks(), blocks())
            self.stream([job], blocks, on_done)

    def stream(
        self,
        jobs: Sequence[BlockJob],
        blocks: Callable[[], Iterable[Block]],
        on_written: Callable[[Block], None] = lambda _: None,
        before_write: Callable[[], None] = lambda: None,
    ) -> None:
        """Does the blocks, here or on the cluster. `blocks` may be called more than once."""
        if self.client is None:
            stream_blocks(jobs, blocks(), self.memory_bytes, on_written, before_write)
        else:
            before_write()
            stream_on_cluster(
                self.client, jobs, iter(blocks()), sum(1 for _ in blocks()), self.memory_bytes, on_written
            )


def _staged(jobs: Sequence[BlockJob], stage: Stage | None, index: int | None = None) -> Sequence[BlockJob]:
    """The jobs, writing to the stage if there is one: all their arrays, or only the one at `index`."""

    def moved(job: BlockJob, context: ArrayContext) -> ArrayContext:
        return stage.target(context) if stage and (index is None or context is job.targets[index]) else context

    return [job.writing_to(partial(moved, job)) for job in jobs] if stage else jobs


class _SeveralTargets:
    """One job's targets, which cannot change in one step, and yet never show as finished with some of them old.

    Each is published with a mark that names them all, and the marks are removed once all have it. A retry replaces a
    target with that mark. The last to lose it first takes a note of the others, by which a retry knows those too.
    """

    def __init__(
        self, run: Run, jobs: Sequence[BlockJob], targets: Sequence[Target], sources: Sequence[Any], tally: "Tally"
    ) -> None:
        self._run, self._jobs, self._sources, self._tally = run, jobs, sources, tally
        self._mark = f"{MARK_PREFIX}with-{digest([target.place.name for target in targets])}"
        # By index, in the order of opening. The first is published last, which suits one that a retry must read.
        self._targets = dict(sorted(enumerate(targets), key=lambda each: not _is_source(each[1], sources)))
        self._last, *self._others = self._targets.values()

    def run(self) -> None:
        self._restore_marks()
        if self._fill(list(self._targets), self._jobs, []):
            self._remove_marks()

    def _fill(self, indexes: list[int], moved: Sequence[BlockJob], journals: list[Journal]) -> bool:
        """Opens these targets one within the other. Returns whether this rank has published the first."""
        index, *later = indexes

        def fill(stage: Stage | None, journal: Journal | None) -> None:
            staged, kept = _staged(moved, stage, index), [*journals, journal] if journal else journals
            if later:
                self._fill(later, staged, kept)
            else:
                self._run.write(staged, self._tally, kept)

        target, own = self._targets[index], [job.for_target(index) for job in self._jobs]
        if _must_be_new(target) and not self._run.is_recorded and self._mark in _marks_if_any(target.place):
            assert isinstance(target, NewTarget)
            target = replace(target, overwrite=True)
        return self._run.fill_target(own, target, self._sources, self._tally, fill, self._mark)

    def _remove_marks(self) -> None:
        marks = {target.place.name: stored_marks(target.place) for target in self._targets.values()}
        if not all(self._mark in each for each in marks.values()):  # the other ranks have yet to write one again
            return
        last, new = self._last, filter(_must_be_new, self._others)
        if note := {_fingerprint(target.place): marks[target.place.name] for target in new}:
            change_attributes(last.place, last.zarr_format, {self._mark: note}, (), last.durable)
        for target in *self._others, last:
            remove_marks(target.place, target.zarr_format, marks[target.place.name], target.durable)

    def _restore_marks(self) -> None:
        """Undoes a removal that was cut short, for the targets that have not been written since."""
        if isinstance(note := _marks_if_any(self._last.place).get(self._mark), dict):
            for target in filter(_must_be_new, self._others):
                marks = note.get(_fingerprint(target.place))
                if isinstance(marks, dict) and find_nodes([target.place], [target.zarr_format])[0]:
                    change_attributes(target.place, target.zarr_format, marks_in(marks), (), target.durable)


def _must_be_new(target: Target) -> bool:
    return isinstance(target, NewTarget) and not target.overwrite


def _fingerprint(place: Place) -> str:
    return digest((place.name, stored_state(place)))


def _marks_if_any(place: Place) -> Document:
    with suppress(MetadataError):  # a damaged node is no run of any job
        return stored_marks(place)
    return {}


@release_locks_on_interrupt()
def _run_in_sight(
    target: OpenTarget, sources: Sequence[Any], tally: "Tally", fill: Fill, next_mark: str | None
) -> None:
    place, zarr_format, durable = target.place, target.zarr_format, target.durable
    was_whole = not stored_marks(place)
    try:
        set_mark(place, zarr_format, WHOLE_MARK, durable)
        _check_is_not_read(target, sources)
        fill(None, None)
    except BaseException:
        if was_whole and not tally.may_have_written:
            with cleaning_up():
                remove_marks(place, zarr_format, [WHOLE_MARK], durable)
        raise
    if next_mark:
        set_mark(place, zarr_format, next_mark, durable)
    remove_marks(place, zarr_format, [WHOLE_MARK], durable)


def _is_source(target: Target, sources: Sequence[Any]) -> bool:
    return any(is_same_node(place, target.place) for place in filter(None, map(place_of, sources)))


def _may_be_read(target: OpenTarget, sources: Sequence[Any]) -> bool:
    """Then the results are staged. Raises if a source is known to be the target, and that is a hazard."""
    if (is_read := _is_source(target, sources)) and target.hazard:
        raise _own_source(target)
    return is_read or any(map(is_opaque, sources))


def _check_is_not_read(target: OpenTarget, sources: Sequence[Any]) -> None:
    """A source that has become unfinished along with the target is the target under another name."""
    others = (place for place in filter(None, map(place_of, sources)) if not are_apart(place, target.place))
    if target.hazard and any(map(stored_marks, others)):
        raise _own_source(target)


def _own_source(target: OpenTarget) -> ValueError:
    return ValueError(f"{target.place.name} is both source and target, which cannot be with {target.hazard}")


class _RecordedRun:
    """A job that keeps a journal, since it may be resumed or has ranks.

    It writes in sight, under its mark, unless it replaces a node or may read its own target. Then it is staged.
    """

    def __init__(
        self, run: Run, jobs: Sequence[BlockJob], target: Target, sources: Sequence[Any], next_mark: str | None
    ) -> None:
        self._run, self._jobs, self._target, self._sources, self._place = run, jobs, target, sources, target.place
        self._nodes = dict(target.nodes) if isinstance(target, NewTarget) else {}
        self._format, self._next_mark = target.zarr_format, next_mark
        self._is_named = isinstance(run.resume, str)
        self._name = digest(
            (
                (run.label, run.resume if self._is_named else None, self._place.name, list(self._nodes)),
                [(block_source(each), source_state(each)) for each in sources],
                [(job.tiling.shape, job.tiling.steps, job.targets, job.identity) for job in jobs],
            )
        )
        self._claim = MARK_PREFIX + self._name
        self._is_own = False  # this call has begun the job, and no other rank takes part

    @release_locks_on_interrupt()
    def run(self, tally: "Tally", fill: Fill) -> bool:
        """Returns whether all ranks are done, so that this one has published the target."""
        stage, journal = self._continue_or_begin()
        try:
            if stage is None and isinstance(self._target, OpenTarget):
                _check_is_not_read(self._target, self._sources)
            fill(stage, journal if self._run.resume else None)
        except BaseException as error:
            with cleaning_up():
                if self._is_own and not tally.may_have_written and isinstance(error, Exception):
                    self._withdraw(stage)
                else:
                    journal.record(may_compute=False)
            raise
        if not journal.finish(sum(job.tiling.count for job in self._jobs)):
            return False
        if self._next_mark:
            journal.record()  # the claim outlives this call if another target fails
        self._complete(stage)
        return True

    def _journal(self, stage: Stage | None, claim: str | None = None) -> Journal:
        run, claim = self._run, claim or self._claim
        check = None if self._is_named and claim == self._claim else partial(self._compare, _staged(self._jobs, stage))
        return Journal(stage.site if stage else self._place, self._format, claim, run.rank, run.world_size, check)

    def _compare(self, jobs: Sequence[BlockJob], progress: Progress) -> bool | None:
        was_done = is_done(progress)
        done = [block for block in blocks_of(jobs) if was_done(block.number)] if progress else []
        if done:
            self._run.prepare()
        return compare_blocks(jobs, done, lambda checks, blocks: self._run.stream(checks, lambda: blocks))

    def _stage(self) -> Stage | None:
        """Where the job goes unless it writes in sight. Nothing is made yet."""
        target = self._target
        if isinstance(target, OpenTarget):
            is_read = _may_be_read(target, self._sources)
            return Update(target.context, None, self._name, {self._claim: True}, self._next_mark) if is_read else None
        build = Build(self._place, target.marked_nodes(self._claim), True, True, job=self._name)
        build.choose_stage()
        return build

    def _continue_or_begin(self) -> tuple[Stage | None, Journal]:
        stage, cause = self._stage(), "its arguments or its sources differ, or it is finished"
        try:
            if not self._run.restarts and (found := self._continue(stage)):
                return found
        except OtherResultsError as error:
            if self._run.world_size > 1:
                raise
            cause = str(error)
        try:
            return self._begin(stage)
        except NodeExistsError as error:
            if self._run.world_size > 1 and (found := self._continue(stage)):  # another rank was first
                return found
            raise NodeExistsError(f"{error}; it is no unfinished run of this job: {cause}") from None

    def _continue(self, stage: Stage | None) -> tuple[Stage | None, Journal] | None:
        marks = _marks_if_any(self._place)
        if self._claim in marks:
            stage, claim = None, self._claim
        elif stage and self._claim in stored_marks(stage.site):
            claim = self._claim
        elif marks and (earlier := earlier_claim(self._place)) and self._is_as_planned():
            stage, claim = None, earlier
        else:
            return None
        journal = self._journal(stage, claim)
        if stage is None and self._create_missing_members():
            journal.begin(keeps_records=False)
        try:
            journal.join(continues=bool(self._run.resume))
        except OtherResultsError:
            if not (self._is_named and self._run.world_size == 1):
                raise
            journal = self._journal(None)  # its results need not repeat, so it does its blocks again
            journal.begin(keeps_records=False)
        return stage, journal

    def _is_as_planned(self) -> bool:
        """As text, in which NaN equals itself."""
        found = find_nodes([self._place.child(path) for path in self._nodes], [self._format])
        return all(
            node is None or repr(with_attributes(node, {}).document) == repr(with_attributes(planned, {}).document)
            for node, planned in zip(found, self._nodes.values(), strict=True)
        )

    def _create_missing_members(self) -> bool:
        """Returns whether there was any, as after a deletion between two runs."""
        paths = sorted(self._nodes)[1:]
        found = dict(zip(paths, find_nodes(list(map(self._place.child, paths)), [self._format]), strict=True))
        for path, node in found.items():
            if node is None:
                with suppress(NodeExistsError) if self._run.world_size > 1 else nullcontext():
                    create_node(self._place.child(path), self._nodes[path], False, True)
            elif self._nodes[path].attributes and not node.attributes:  # a v2 node whose creation was cut short
                change_attributes(self._place.child(path), self._format, self._nodes[path].attributes, (), True)
        return None in found.values()

    def _begin(self, stage: Stage | None) -> tuple[Stage | None, Journal]:
        target, is_alone = self._target, self._run.world_size == 1
        self._is_own = is_alone
        if isinstance(target, NewTarget):
            creation = Build(self._place, target.marked_nodes(self._claim), target.overwrite, True)
            if not creation.check():
                creation.run()
                return None, self._journal(None)
        if stage is None:
            self._is_own = is_alone and not stored_marks(self._place)
            self._journal(None).begin(keeps_records=not is_alone)
        elif is_alone:
            stage.begin()
        else:
            with leased(self._place.store, self._place.prefix):
                if self._claim not in stored_marks(stage.site):
                    stage.begin()
        return stage, self._journal(stage)

    def _withdraw(self, stage: Stage | None) -> None:
        """A new array would be in the way of the mended call. It stays if another writer may have used it."""
        place = self._place
        if stage is not None:
            stage.remove_stage()
        elif not self._nodes:
            remove_marks(place, self._format, [self._claim], True)
        elif self._nodes[""].node_type == "array" and self._claim in stored_marks(place) and not survey(place).chunks:
            delete_node(place, True)

    def _complete(self, stage: Stage | None) -> None:
        if stage is not None:
            try:
                stage.publish()
            except BaseException:
                with cleaning_up():
                    stage.abandon()
                raise
        if isinstance(self._target, NewTarget) and self._target.is_consolidated:
            consolidate(self._place, self._format, True)
        if self._next_mark:
            set_mark(self._place, self._format, self._next_mark, True)
        elif not isinstance(stage, Update):
            remove_marks(self._place, self._format, stored_marks(self._place), True)
        if stage is None and self._nodes:
            staging.settle(self._place, True)
            staging.sweep(self._place)


class Tally:
    """Counts the bytes that are done, for the progress report, and notes whether a write has begun."""

    def __init__(self, jobs: Sequence[BlockJob]) -> None:
        self._jobs, self._done_bytes, self._total_bytes = jobs, 0, 0
        self.may_have_written = False
        self._report: Report = lambda done_bytes, total_bytes: None

    def report_to(self, report: Report, share: Iterable[Block], left: Iterable[Block]) -> None:
        self._report, self._total_bytes = report, sum(map(self._bytes, share))
        self._done_bytes = self._total_bytes - sum(map(self._bytes, left))
        report(self._done_bytes, self._total_bytes)

    def begin_write(self) -> None:
        self.may_have_written = True

    def add(self, block: Block) -> None:
        self._done_bytes += self._bytes(block)
        self._report(self._done_bytes, self._total_bytes)

    def _bytes(self, block: Block) -> int:
        return math.prod(shape_of(block.box)) * self._jobs[block.job].item_bytes
