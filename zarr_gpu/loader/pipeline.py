"""The threads of one epoch. Several read at once; one finishes the batches, in order.

Work is only ever added by the consumer, so no thread waits for it, and an abandoned epoch comes to rest by itself.
"""

import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from zarr_gpu.cuda.handover import Loan, Producer
from zarr_gpu.engine.clock import clocked, stage_seconds
from zarr_gpu.loader.requests import Destination, Sampler, read_requests, requests_of
from zarr_gpu.loader.spares import Spares
from zarr_gpu.loader.stats import shared_out
from zarr_gpu.tables import Table
from zarr_gpu.threads import Cancelled, cancellable, check_cancelled, sharing_cores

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
        self._sampler, self._seed, self._transform, self._spares = sampler, seed, transform, Spares()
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
