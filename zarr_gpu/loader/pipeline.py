"""The threads of one epoch. Several read at once; one finishes the batches, in order.

Work is only ever added by the consumer, so no thread waits for it, and an abandoned epoch comes to rest by itself.
"""

import math
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from zarr_gpu.cuda.handover import Loan, Producer
from zarr_gpu.engine.clock import clocked, stage_seconds
from zarr_gpu.limits import MiB
from zarr_gpu.loader.requests import Destination, Sampler, read_requests, requests_of
from zarr_gpu.tables import Bytes, Shape, Table, Values
from zarr_gpu.threads import Cancelled, cancellable, check_cancelled, sharing_cores

# Smaller memory is reused by malloc itself.
LEAST_BYTES = MiB
# Enough for the arrays of a few batches. More are idle only after the consumer has dropped a hoard.
_MOST_IDLE = 16


class BufferPool:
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
        """New memory displaces as much that is idle, so all of it stays within the most that was ever in use."""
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
        """Takes no lock, because the garbage collector may call it anywhere."""
        if self._is_open:
            self._idle.append(buffer)


STAGES = ("plan", "fetch", "decode", "mix", "transform")


def shared_out(seconds: float, weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {stage: seconds * weight / total for stage, weight in weights.items()} if total else {}


@dataclass
class Stats:
    """Of one epoch. Nothing can be read ahead of its first batch, so that wait is counted apart."""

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
        """Of a step."""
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


# Other modules know our threads by the start of their names.
_THREAD_PREFIX = "zarr_gpu"


class Read(NamedTuple):
    values: dict[str, Any]
    seconds: dict[str, float]  # of all its threads, by stage


class Pending:
    """A read that is waited for once. Frames that held its future would form a cycle with an error's traceback."""

    def __init__(self, future: Future[Read]) -> None:
        self._future = [future]

    def result(self) -> Read:
        return self._future.pop().result()


class _Batch(NamedTuple):
    values: Any
    loan: Loan
    seconds: dict[str, float]  # of the finishing thread, by the stage that it worked on or waited for


_of_thread = threading.local()


def _set_when_thread_ends(stop: threading.Event) -> None:
    _of_thread.token = token = threading.Event()
    weakref.finalize(token, stop.set)


class Pipeline:
    def __init__(
        self, sampler: Sampler, seed: int, destination: Destination, transform: Callable[[Any], Any] | None, lanes: int
    ) -> None:
        self._sampler, self._seed, self._transform, self._spares = sampler, seed, transform, BufferPool()
        self.destination = replace(destination, on_host=self._spares.empty)
        self._unfinished: set[Loan] = set()  # one for each read
        self._producer = None if destination.gpu is None else Producer(destination.gpu, destination.framework)
        self._readers = ThreadPoolExecutor(lanes, f"{_THREAD_PREFIX}-loader-read")
        self._finisher = ThreadPoolExecutor(1, f"{_THREAD_PREFIX}-loader-finish")
        self._stop, self._process = threading.Event(), os.getpid()
        self._waited: Counter[str] = Counter()  # by the finishing thread, for its present batch
        self.ahead: deque[Future[_Batch]] = deque()
        # Python waits for executors' work before it runs `atexit`. Their idle threads end first, which is our signal.
        self._sentry = ThreadPoolExecutor(1, f"{_THREAD_PREFIX}-loader-sentry")
        self._sentry.submit(_set_when_thread_ends, self._stop)

    def read(self, samples: Callable[[], Table], loan: Loan | None = None) -> Pending:
        """Without a loan, the values stay with the loader."""
        self._unfinished.add(loan := loan or Loan())
        return Pending(self._readers.submit(self._read, samples, loan))

    def wait_for(self, reading: Pending) -> dict[str, Any]:
        """In the finishing thread."""
        start = time.perf_counter()
        values, seconds = reading.result()
        self._waited.update(shared_out(time.perf_counter() - start, seconds))
        return values

    def add_read(self, samples: Callable[[], Table]) -> None:
        loan = Loan()
        reading = self.read(samples, loan)
        self.add(lambda: self.destination.dense(self.wait_for(reading)), loan)

    def add(self, make: Callable[[], dict[str, Any]], loan: Loan) -> None:
        """`make` runs in the finishing thread."""
        self.ahead.append(self._finisher.submit(self._finish, make, loan))

    def prepare(self) -> None:
        """In the consumer's thread, before it adds work."""
        if self._process != os.getpid():
            raise RuntimeError("an epoch cannot go on in a forked process; iterate the loader anew there")
        if self._producer is not None:
            self._producer.reclaim()

    def take(self) -> tuple[Any, dict[str, float]]:
        """The oldest batch, and what delayed it."""
        try:
            values, loan, seconds = self.ahead.popleft().result()
        except Cancelled:
            raise RuntimeError("Python is exiting; the main thread must wait for a thread that trains") from None
        if self._producer is not None:
            self._producer.hand_over(loan, values)
        return values, seconds

    def close(self, release: Callable[[], None]) -> None:
        """Calls `release` once the threads have ended."""
        if self._process != os.getpid() or sys.is_finalizing():
            return
        self._stop.set()
        if threading.current_thread().name.startswith(_THREAD_PREFIX):
            # The garbage collector ran in a thread that ours may be waiting for.
            threading.Thread(target=self.close, args=(release,)).start()
            return
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._finisher.shutdown(cancel_futures=True)
        self._readers.shutdown()
        self._sentry.shutdown()
        self.ahead.clear()
        release()
        self._spares.close()
        if self._producer is not None:
            self._producer.close()

    @contextmanager
    def _working(self, loan: Loan) -> Iterator[None]:
        with cancellable(self._stop), nullcontext() if self._producer is None else self._producer.working(loan):
            check_cancelled()
            yield

    def _read(self, samples: Callable[[], Table], loan: Loan) -> Read:
        try:
            with self._working(loan), stage_seconds() as seconds:
                with clocked("plan"):
                    requests = requests_of(self._sampler, samples(), self._seed)
                with sharing_cores(len(self._unfinished)):
                    return Read(read_requests(requests, self.destination), seconds)
        finally:
            self._unfinished.remove(loan)

    def _finish(self, make: Callable[[], dict[str, Any]], loan: Loan) -> _Batch:
        self._waited, producer = Counter(), self._producer
        with self._working(loan), nullcontext() if producer is None else producer.with_torch():
            start = time.perf_counter()
            batch = self.destination.export(make())
            made = time.perf_counter()
            if self._transform is not None:
                batch = self._transform(batch)
            if producer is not None:
                producer.wait()
        seconds = {"mix": max(made - start - self._waited.total(), 0.0)}
        last = "mix" if self._transform is None else "transform"
        seconds[last] = seconds.get(last, 0.0) + time.perf_counter() - made
        return _Batch(batch, loan, {**self._waited, **seconds})
