"""The block pipeline. It computes on the caller's thread, while other threads read the next blocks and write the last.

Every block in GPU memory is allocated on the caller's stream, since CuPy reuses memory in that stream's order.
Another thread first waits for an event of that stream, and lets go of a block only when its own stream is idle.
"""

import copy
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Self

from zarr_gpu.cuda import budget
from zarr_gpu.cuda.arrays import consumer_stream
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.engine.blocks.sources import Source, new_block
from zarr_gpu.engine.blocks.tiling import Box, Tiling, shape_of
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write import write_selection
from zarr_gpu.limits import GiB
from zarr_gpu.plan.selection import numpy_index
from zarr_gpu.threads import cancellable, check_cancelled, submit
from zarr_gpu.tuning import tuning

# For the blocks in flight, where there is no GPU to take a budget from.
DEFAULT_ROOM_BYTES = 2 * GiB
# Blocks being read, and blocks being written. With two, one's first and last steps hide behind the other.
_DEPTH = 2
# What is held at that depth: three blocks on their way in, three on their way out, and copies of their parts.
BLOCKS_IN_ROOM = 8
# By device. Kept because CuPy's pool holds memory for each stream that has ever allocated; also in a forked child,
# where freeing them would fail.
_idle_streams = defaultdict[int, list[Any]](list)


def room_bytes(memory_bytes: int | None, gpu: Gpu | None) -> int:
    """What the blocks in flight may take together."""
    return memory_bytes or (DEFAULT_ROOM_BYTES if gpu is None else budget.limits(gpu)[0])


def usual_block_bytes(room: int) -> int:
    return min(tuning.block_bytes, room // BLOCKS_IN_ROOM)


class Write(NamedTuple):
    context: ArrayContext
    box: Box
    values: Any


class BlockJob(ABC):
    """Work that is done a block at a time: what each block reads, and what is computed from that."""

    tiling: Tiling
    item_bytes: int  # written for each item of the tiling
    device: str
    targets: Sequence[ArrayContext]
    identity: Any = None  # beside its sources, its targets and its results, what tells it from another job
    framework: str | None = None  # whose stream the computing is done on

    def writing_to(self, target: Callable[[ArrayContext], ArrayContext]) -> Self:
        """The same job, with each of its arrays in another place."""
        moved = copy.copy(self)
        moved.targets = [target(stored) for stored in self.targets]
        return moved

    def written_box(self, box: Box) -> Box:
        """In its first target."""
        return box

    def for_target(self, index: int) -> "BlockJob":
        """The job that writes only one of its targets. That is itself, unless each target is a node of its own."""
        return self

    def boxes(self) -> Iterator[tuple[int, Box]]:
        """The blocks to do, by rising number."""
        return self.tiling.boxes()

    @abstractmethod
    def held_bytes(self, depth: int) -> int:
        """The most that is in memory with this many blocks being read, and as many being written."""

    @abstractmethod
    def inputs(self, box: Box) -> list[tuple[Source, Box]]: ...

    @abstractmethod
    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        """Nothing may change the values of a write afterwards."""


class ReductionJob(BlockJob):
    """A job that writes nothing, and makes a value of each block."""

    targets = ()

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        return []

    @abstractmethod
    def reduce(self, box: Box, values: list[Any], gpu: Gpu | None) -> Any: ...


class Block(NamedTuple):
    job: int  # its index
    number: int  # among those of all the jobs
    box: Box
    value: Any = None  # what a reduction has made of it


def blocks_of(jobs: Sequence[BlockJob]) -> Iterator[Block]:
    first = 0
    for index, job in enumerate(jobs):
        yield from (Block(index, first + number, box) for number, box in job.boxes())
        first += job.tiling.count


def stream_blocks(
    jobs: Sequence[BlockJob],
    blocks: Iterable[Block],
    memory_bytes: int | None = None,
    on_written: Callable[[Block], None] = lambda _: None,
    before_write: Callable[[], None] = lambda: None,
) -> None:
    """Does the blocks of jobs that share a device.

    `on_written` gets each block that is done, on the caller's thread, in order, and never past one that failed.
    """
    if not jobs:
        return
    gpu = resolve(jobs[0].device)
    room = room_bytes(memory_bytes, gpu)
    depth = next((n for n in range(_DEPTH, 0, -1) if all(job.held_bytes(n) <= room for job in jobs)), 0)
    with nullcontext() if gpu is None else gpu.activate(), consumer_stream(gpu, jobs[0].framework):
        _Pipeline(jobs, gpu, depth, on_written, before_write).run(blocks)


class _Pipeline:
    def __init__(
        self,
        jobs: Sequence[BlockJob],
        gpu: Gpu | None,
        depth: int,
        on_written: Callable[[Block], None],
        before_write: Callable[[], None],
    ) -> None:
        self._before_write = before_write
        self._jobs, self._gpu, self._depth, self._on_written = jobs, gpu, depth, on_written
        self._reads = deque[tuple[Block, Future[None], list[Any]]]()
        self._writes = deque[tuple[Block, Future[None]]]()
        self._stop = threading.Event()

    def run(self, blocks: Iterable[Block]) -> None:
        try:
            for block in blocks:
                check_cancelled()
                self._begin_read(block)
                self._advance(self._depth)
            self._advance(0)
            self._end_writes(0)
        except Exception:
            with suppress(Exception):
                self._end_writes(0)  # what has been computed is kept
            raise
        finally:
            self._stop.set()
            wait([read[1] for read in self._reads] + [write[1] for write in self._writes])
            self._reads.clear()  # or a traceback would keep the blocks

    def _advance(self, reads_left: int) -> None:
        while len(self._reads) > reads_left:
            self._compute_next()
            self._end_writes(self._depth)

    def _begin_read(self, block: Block) -> None:
        inputs = self._jobs[block.job].inputs(block.box)
        values = [new_block(shape_of(box), source.dtype, self._gpu) for source, box in inputs]

        def read() -> None:
            for (source, box), out in zip(inputs, values, strict=True):
                source.read(box, out)

        self._reads.append((block, self._in_background(read), values))

    def _compute_next(self) -> None:
        self._reads[0][1].result()
        block, _, values = self._reads.popleft()
        if isinstance(job := self._jobs[block.job], ReductionJob):
            block = block._replace(value=job.reduce(block.box, values, self._gpu))
            values.clear()
            return self._on_written(block)
        writes = job.compute(block.box, values, self._gpu)
        values.clear()
        self._before_write()

        def write() -> None:
            for context, box, result in writes:
                write_selection(context, numpy_index((*box, ...), context.metadata.shape), result)
            writes.clear()  # before the caller learns that there is room again

        return self._writes.append((block, self._in_background(write)))

    def _end_writes(self, left: int) -> None:
        while self._writes and (len(self._writes) > left or self._writes[0][1].done()):
            self._writes[0][1].result()
            self._on_written(self._writes.popleft()[0])

    def _in_background(self, work: Callable[[], None]) -> Future[None]:
        gpu = self._gpu
        ready = None if gpu is None else gpu.record_event()

        def run() -> None:
            with nullcontext() if gpu is None else _side_stream(gpu, ready):
                work()

        with cancellable(self._stop):
            return submit(run)


@contextmanager
def _side_stream(gpu: Gpu, after: Any) -> Iterator[None]:
    idle = _idle_streams[gpu.number]
    with gpu.activate():
        try:
            stream = idle.pop()
        except IndexError:
            stream = gpu.xp.cuda.Stream(non_blocking=True)
    with gpu.using(stream):
        stream.wait_event(after.event)
        try:
            yield
        finally:
            stream.synchronize()
    idle.append(stream)
