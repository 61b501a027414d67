"""Runs jobs: here or on a cluster, whole or one rank's share, from the start or from where they stopped."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, blocks_of, room_bytes, stream_blocks
from zarr_gpu.engine.blocks.sources import Source, StoredSource
from zarr_gpu.engine.blocks.tiling import shape_of
from zarr_gpu.imaging.cluster import stream_on_cluster
from zarr_gpu.imaging.fingerprint import fingerprint
from zarr_gpu.imaging.journal import Journal, abandon_jobs
from zarr_gpu.imaging.progress import Report, reporting
from zarr_gpu.imaging.targets import Destination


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

    def room_bytes(self, device: str) -> int:
        """To plan blocks for. Processes and runs that share a job must agree on them, whatever their GPUs."""
        is_shared = self.resume or self.world_size > 1 or self.client is not None
        return room_bytes(self.memory_bytes, None if is_shared else resolve(device))

    def start(
        self, jobs: Sequence[BlockJob], destination: Destination, sources: Sequence[Source], recipe: Any = None
    ) -> None:
        """`recipe` is whatever else decides the values."""
        self._check(jobs, destination)
        journal = self._journal(jobs, destination, sources, recipe)
        if self.restarts:
            abandon_jobs(destination.place)
        is_own, written = destination.prepare(journal, shared=self.world_size > 1), _Tally(jobs)
        if journal is not None:
            journal.begin(continues=bool(self.resume))
        try:
            self._stream(jobs, journal if self.resume else None, written)
        except BaseException as error:
            with suppress(Exception):  # the first error says more
                if is_own and not written.blocks and isinstance(error, Exception):
                    destination.withdraw()
                elif journal is not None:
                    journal.record()
            raise
        if journal is None or journal.finish_rank(sum(job.tiling.count for job in jobs)):
            destination.complete(journaled=journal is not None)

    def _check(self, jobs: Sequence[BlockJob], destination: Destination) -> None:
        name = destination.place.name
        if destination.overwrite and self.world_size > 1:
            raise ValueError(f"with overwrite, each rank would delete the others' work; delete {name} beforehand")
        if self.client is not None and name.startswith("memory:"):
            raise ValueError(f"{name} is in this process's memory, where a cluster's workers cannot write")
        if self.client is None and jobs:
            resolve(jobs[0].device)  # a GPU that is not there is refused before the target changes

    def _journal(
        self, jobs: Sequence[BlockJob], destination: Destination, sources: Sequence[Source], recipe: Any
    ) -> Journal | None:
        """Ranks that create their target need one too, to tell each other's work from an older array."""
        if not (self.resume or (self.world_size > 1 and destination.root is not None)):
            return None
        by_content = self.resume is True
        identity = (
            (self.label, self.resume, recipe if by_content else None),
            [each if by_content or isinstance(each, StoredSource) else (each.shape, each.dtype) for each in sources],
            [(job.tiling.shape, job.tiling.steps, job.identity) for job in jobs],
            (destination.place.name, list(destination.members)),
        )
        return Journal(destination.place, destination.zarr_format, fingerprint(identity), self.rank, self.world_size)

    def _stream(self, jobs: Sequence[BlockJob], journal: Journal | None, written: "_Tally") -> None:
        def share() -> Iterator[Block]:
            return (block for block in blocks_of(jobs) if block.number % self.world_size == self.rank)

        def left() -> Iterator[Block]:
            return (block for block in share() if not (journal and journal.is_done(block.number)))

        def on_written(block: Block) -> None:
            if journal:
                journal.reach(block.number)
            written.add(block)

        with reporting(self.progress, self.label) as report:
            if report is not None:
                written.report_to(report, share(), left())
            if self.client is None:
                stream_blocks(jobs, left(), self.memory_bytes, on_written)
            else:
                stream_on_cluster(self.client, jobs, left(), sum(1 for _ in left()), self.memory_bytes, on_written)


class _Tally:
    def __init__(self, jobs: Sequence[BlockJob]) -> None:
        self._jobs, self.blocks, self._done_bytes, self._total_bytes = jobs, 0, 0, 0
        self._report: Report = lambda done_bytes, total_bytes: None

    def report_to(self, report: Report, share: Iterator[Block], left: Iterator[Block]) -> None:
        self._report, self._total_bytes = report, sum(map(self._bytes, share))
        self._done_bytes = self._total_bytes - sum(map(self._bytes, left))
        report(self._done_bytes, self._total_bytes)

    def add(self, block: Block) -> None:
        self.blocks += 1
        self._done_bytes += self._bytes(block)
        self._report(self._done_bytes, self._total_bytes)

    def _bytes(self, block: Block) -> int:
        return math.prod(shape_of(block.box)) * self._jobs[block.job].item_bytes
