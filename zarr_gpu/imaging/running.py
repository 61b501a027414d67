"""Runs jobs: here or on a cluster, whole or one rank's share, from the start or from where they stopped."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks.pipeline import Block, BlockJob, blocks_of, room_bytes, stream_blocks
from zarr_gpu.engine.blocks.sources import Source, StoredSource
from zarr_gpu.engine.blocks.tiling import shape_of
from zarr_gpu.imaging.cluster import stream_on_cluster
from zarr_gpu.imaging.fingerprint import fingerprint
from zarr_gpu.imaging.journal import Journal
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
        destination.prepare(journal, shared=self.world_size > 1)
        if journal is None:
            self.stream(jobs)
            return destination.complete(journaled=False)
        journal.begin(continues=bool(self.resume))
        try:
            self.stream(jobs, journal if self.resume else None)
        except BaseException:
            with suppress(Exception):  # the first error says more
                journal.record()
            raise
        if journal.finish_rank(sum(job.tiling.count for job in jobs)):
            destination.complete(journaled=True)
        return None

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

    def stream(self, jobs: Sequence[BlockJob], journal: Journal | None = None) -> None:
        def share() -> Iterator[Block]:
            return (block for block in blocks_of(jobs) if block.number % self.world_size == self.rank)

        def left() -> Iterator[Block]:
            return (block for block in share() if not (journal and journal.is_done(block.number)))

        with reporting(self.progress, self.label) as report:
            tally = _Tally(jobs, report, share, left)

            def on_written(block: Block) -> None:
                if journal:
                    journal.reach(block.number)
                tally.add(block)

            if self.client is None:
                stream_blocks(jobs, left(), self.memory_bytes, on_written)
            else:
                stream_on_cluster(self.client, jobs, left(), sum(1 for _ in left()), self.memory_bytes, on_written)


class _Tally:
    def __init__(
        self,
        jobs: Sequence[BlockJob],
        report: Report | None,
        share: Callable[[], Iterator[Block]],
        left: Callable[[], Iterator[Block]],
    ) -> None:
        self._jobs, self._report = jobs, report
        if report is not None:
            self._total = sum(map(self._bytes, share()))
            self._done = self._total - sum(map(self._bytes, left()))
            report(self._done, self._total)

    def _bytes(self, block: Block) -> int:
        return math.prod(shape_of(block.box)) * self._jobs[block.job].item_bytes

    def add(self, block: Block) -> None:
        if self._report is not None:
            self._done += self._bytes(block)
            self._report(self._done, self._total)
