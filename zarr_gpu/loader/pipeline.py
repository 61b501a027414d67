"""Runs one epoch's work. Batches are read at once on the I/O pool, and one thread finishes them in order.

Work is only ever added by the consumer, so no thread waits for it, and an abandoned epoch comes to rest by itself.
"""

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from zarr_gpu.cuda.handover import Loan, Producer
from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import Transform
from zarr_gpu.loader.requests import Destination, Sampler, read_requests, requests_of
from zarr_gpu.tables import Bytes, Shape, Table, Values
from zarr_gpu.threads import Cancelled, cancellable, check_cancelled, clocked, sharing_cores, stage_seconds, submit

T = TypeVar("T")

STAGES = ("plan", "fetch", "decode", "mix", "transform")
# Smaller memory is reused by malloc itself.
LEAST_BYTES = MiB
# Enough for the arrays of a few batches. More are idle only after the consumer has dropped many at once.
_MOST_IDLE = 16
# A signal that arrives just before a wait begins does not end it. So the consumer wakes this often, to handle Ctrl-C.
_WAKE_SECONDS = 0.05
# Other modules know our threads by the start of their names.
_THREAD_PREFIX = "zarr_gpu"


class BufferPool:
    """Host memory for batches, which is used again once every view of it has been dropped."""

    def __init__(self) -> None:
        self._idle: deque[Bytes] = deque(maxlen=_MOST_IDLE)
        self._lock, self._is_open = threading.Lock(), True

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Values:
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        buffer = self._take(size)
        # With a memoryview between them, every view holds `values` itself and not just `buffer`.
        values = np.frombuffer(buffer.data, dtype)
        weakref.finalize(values, self._give_back, buffer).atexit = False
        return values.reshape(shape)

    def close(self) -> None:
        self._is_open = False
        self._idle.clear()

    def _take(self, size: int) -> Bytes:
        """Reuse memory of this size. New memory displaces as much that is idle, which bounds the total."""
        with self._lock:
            for _ in range(len(self._idle)):
                if len(buffer := self._idle.popleft()) == size:
                    return buffer
                self._idle.append(buffer)
            buffer, displaced = np.empty(size, np.uint8), 0
            while self._idle and displaced < size:
                displaced += len(self._idle.popleft())
            return buffer

    def _give_back(self, buffer: Bytes) -> None:
        """Keep the memory. This takes no lock, because the garbage collector may call it anywhere."""
        if self._is_open:
            self._idle.append(buffer)


def shared_out(seconds: float, weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {stage: seconds * weight / total for stage, weight in weights.items()} if total else {}


@dataclass
class Stats:
    """Where one epoch's time went. Nothing can be read ahead of its first batch, so that wait is counted apart."""

    batches: int = 0
    startup_seconds: float = 0.0
    #: In the loop's body.
    working_seconds: float = 0.0
    #: For the later batches, by the stage that held them up.
    waiting_by_stage: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))

    @property
    def waiting_seconds(self) -> float:
        return sum(self.waiting_by_stage.values())

    @property
    def waiting_share(self) -> float:
        """The share of the loop's time that it waited."""
        return self.waiting_seconds and self.waiting_seconds / (self.waiting_seconds + self.working_seconds)

    @property
    def cause(self) -> str | None:
        """The stage with the most waiting."""
        return max(STAGES, key=self.waiting_by_stage.__getitem__) if self.waiting_seconds else None

    def __str__(self) -> str:
        cause = f", most of all for {self.cause}" if self.cause else ""
        return (
            f"{self.batches} batches; the first took {self.startup_seconds:.3f} s, and then the loop waited "
            f"{self.waiting_seconds:.3f} s ({self.waiting_share:.1%} of its time){cause}"
        )

    def count(self, waited_seconds: float, stage_seconds: Mapping[str, float]) -> None:
        if self.batches:
            for stage, seconds in shared_out(waited_seconds, stage_seconds).items():
                self.waiting_by_stage[stage] += seconds
        else:
            self.startup_seconds = waited_seconds
        self.batches += 1


class _Read(NamedTuple):
    values: dict[str, Any]
    seconds: dict[str, float]  # of all its threads, by stage


class Pending(NamedTuple):
    """A read that has been started."""

    future: Future[None]
    loan: Loan


class _Batch(NamedTuple):
    exported: dict[str, Any]
    transformed: Any
    loan: Loan
    seconds: dict[str, float]  # of the finishing thread, by the stage that it worked on or waited for


def _outcome_of(work: Callable[[], T]) -> T | BaseException:
    try:
        return work()
    except BaseException as error:
        return error


def _result(take: Callable[[], T | BaseException]) -> T:
    outcome = take()
    try:
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
    finally:
        del outcome  # or an error's traceback would form a cycle with this frame, and keep the batch's memory


class Pipeline:
    """The threads and memory of one epoch. Its consumer takes no lock, which Ctrl-C could leave held.

    The finishing thread is the pipeline's own, because a transform may keep state in its thread.
    """

    def __init__(self, sampler: Sampler, seed: int, destination: Destination, transform: Transform | None) -> None:
        self._sampler, self._seed, self._transform, self._host_memory = sampler, seed, transform, BufferPool()
        self.destination = replace(destination, on_host=self._host_memory.empty)
        self._producer = None if destination.gpu is None else Producer(destination.gpu, destination.framework)
        self._stop, self._process = threading.Event(), os.getpid()
        self._unfinished: set[Loan] = set()  # one for each read
        self._running: set[threading.Lock] = set()  # each is held by a read, until it ends
        # Not in the futures, which a thread of the pool may still hold when the epoch is over.
        self._reads: dict[Loan, _Read | BaseException] = {}
        self._tasks = SimpleQueue[Callable[[], _Batch] | None]()
        self._batches = SimpleQueue[_Batch | BaseException]()
        self._finisher = threading.Thread(target=self._serve, name=f"{_THREAD_PREFIX}-loader-finish", daemon=True)
        self._waited: Counter[str] = Counter()  # by the finishing thread, for its present batch
        #: Called in the finishing thread when all work has ended.
        self.on_close: Callable[[], None] | None = None

    def prepare(self) -> None:
        """Get ready for more work. The consumer calls this before it adds any."""
        if self._process != os.getpid():
            raise RuntimeError("an epoch cannot go on in a forked process; iterate the loader anew there")
        if self._finisher.ident is None:
            atexit.register(self.close)
            self._finisher.start()
        if self._producer is not None:
            self._producer.reclaim()

    def read(self, samples: Callable[[], Table]) -> Pending:
        """Start to read the samples that `samples()` returns."""
        self._unfinished.add(loan := Loan())
        return Pending(submit(partial(self._read_and_keep, samples, loan)), loan)

    def wait_for(self, reading: Pending) -> dict[str, Any]:
        """Return what was read. The finishing thread calls this, once for each read."""
        start = time.perf_counter()
        reading.future.result()
        values, seconds = _result(lambda: self._reads.pop(reading.loan, None) or Cancelled())
        self._waited.update(shared_out(time.perf_counter() - start, seconds))
        return values

    def add(self, make: Callable[[], dict[str, Any]], loan: Loan, transform_seed: int) -> None:
        """Queue a batch. `make` runs in the finishing thread, and what it allocates belongs to `loan`."""
        self._tasks.put(partial(self._finish, make, loan, transform_seed))

    def take(self) -> tuple[Any, dict[str, float]]:
        """Wait for the oldest batch, and return it with the seconds of the stages that delayed it."""
        try:
            exported, transformed, loan, seconds = _result(self._next_batch)
        except Cancelled:
            if not self._stop.is_set():  # the consumer's own work was cancelled
                raise
            raise RuntimeError("Python is exiting, and a daemon thread still iterates a loader") from None
        if self._producer is not None:
            self._producer.hand_over(loan, transformed, exported)
        return transformed, seconds

    def close(self) -> None:
        """Stop the work and free the memory."""
        if self._process != os.getpid() or sys.is_finalizing():
            return
        self._stop.set()
        self._tasks.put(None)
        # In a thread of ours this is the garbage collector's doing, and the finishing thread may be waiting for it.
        if self._finisher.ident is not None and not threading.current_thread().name.startswith(_THREAD_PREFIX):
            self._finisher.join()

    def _next_batch(self) -> _Batch | BaseException:
        while not self._stop.is_set():
            with suppress(Empty):
                return self._batches.get(timeout=_WAKE_SECONDS)
        return Cancelled()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            self._batches.put(_outcome_of(task))
        for running in self._running.copy():
            with running:
                pass
        self._reads.clear()
        while not self._batches.empty():
            with suppress(Empty):
                self._batches.get_nowait()
        on_close, self.on_close = self.on_close, None
        if on_close is not None:
            on_close()
        self._host_memory.close()
        producer, self._producer = self._producer, None  # its pool goes with the last batch that is held
        if producer is not None:
            producer.close()
        atexit.unregister(self.close)

    @contextmanager
    def _working(self, loan: Loan) -> Iterator[None]:
        with cancellable(self._stop):
            check_cancelled()
            with nullcontext() if self._producer is None else self._producer.working(loan):
                yield

    def _allocating_batches(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._producer is None else self._producer.framework_allocator()

    def _read_and_keep(self, samples: Callable[[], Table], loan: Loan) -> None:
        with (running := threading.Lock()):
            self._running.add(running)
            self._reads[loan] = _outcome_of(partial(self._read, samples, loan))
            if self._stop.is_set():  # perhaps before this began, so that nobody else would drop it
                self._reads.pop(loan, None)
            self._unfinished.discard(loan)
            self._running.discard(running)

    def _read(self, samples: Callable[[], Table], loan: Loan) -> _Read:
        with self._working(loan), self._allocating_batches(), stage_seconds() as seconds:
            with clocked("plan"):
                requests = requests_of(self._sampler, samples(), self._seed)
            with sharing_cores(len(self._unfinished)):
                return _Read(read_requests(requests, self.destination), seconds)

    def _finish(self, make: Callable[[], dict[str, Any]], loan: Loan, transform_seed: int) -> _Batch:
        self._waited, producer = Counter(), self._producer
        with self._working(loan), nullcontext() if producer is None else producer.with_torch():
            start = time.perf_counter()
            with self._allocating_batches():
                batch = self.destination.export(make())
            made = time.perf_counter()
            # PyTorch must be told of the consumer's stream also for tensors that a transform's result hides.
            exported = dict(batch) if producer is not None and self.destination.framework == "torch" else {}
            transformed = batch if self._transform is None else self._transform(batch, transform_seed)
            if producer is not None:
                producer.wait()
        seconds = {"mix": max(made - start - self._waited.total(), 0.0)}
        last = "mix" if self._transform is None else "transform"
        seconds[last] = seconds.get(last, 0.0) + time.perf_counter() - made
        return _Batch(exported, transformed, loan, {**self._waited, **seconds})
