"""Requests that are in flight together, are tried again after transient errors, and can be abandoned."""

import os
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from zarr_gpu.errors import StoreError
from zarr_gpu.threads import Cancelled, PerProcess, check_cancelled

T = TypeVar("T")
R = TypeVar("R")
Task: TypeAlias = Callable[[], None]

# Bounds the process's requests, and so its sockets, however many reads run at once.
MAX_IN_FLIGHT = 128


class LocalToProcess(Generic[T]):
    """An attribute that is made at first use in each process, and is not pickled."""

    def __init__(self) -> None:
        # A parent's value stays referenced in a child, where finalising it could disturb their shared connections.
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalToProcess, ()

    def get(self, make: Callable[[], T]) -> T:
        process = os.getpid()
        if process not in self._values:
            with self._locks.setdefault(process, threading.Lock()):
                if process not in self._values:
                    self._values[process] = make()
        return self._values[process]


class _Waiters:
    """Daemon threads, so that one stuck on a dead server does not keep the process from ending."""

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Task]()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, task: Task) -> None:
        with self._lock:
            if self._unfinished >= self._threads and self._threads < MAX_IN_FLIGHT:
                try:
                    threading.Thread(target=self._work, name="zarr_gpu_request", daemon=True).start()
                    self._threads += 1
                except RuntimeError:  # no thread starts once the interpreter is exiting
                    pass
            if queued := self._threads > 0:
                self._unfinished += 1
                self._tasks.put(task)
        if not queued:
            task()

    def _work(self) -> None:
        while True:
            self._tasks.get()()
            with self._lock:
                self._unfinished -= 1


_waiters = PerProcess(_Waiters)


class _Worker(threading.local):
    flight: "TaskGroup | None" = None


_worker = _Worker()


def watch(interrupt: Task) -> None:
    """Until `unwatch`, the end of the flight that this thread works for calls `interrupt`."""
    if flight := _worker.flight:
        with flight.lock:
            flight.check()
            flight.interrupts.add(interrupt)


def unwatch(interrupt: Task) -> bool:
    """False if `interrupt` has been called."""
    if not (flight := _worker.flight):
        return True
    with flight.lock:
        was_spared = interrupt in flight.interrupts
        flight.interrupts.discard(interrupt)
    return was_spared


class TaskGroup:
    """Runs tasks, which may add more. Once `run` has ended, in whatever way, none is within `gate` or gets there."""

    def __init__(self, width: int) -> None:
        self._width, self._workers = width, 0
        self._tasks = deque[Task]()
        self.lock = threading.Lock()
        self.interrupts = set[Task]()
        self._within_gate = set[threading.Lock]()
        self._ended = threading.Event()
        self._errors: list[BaseException] = []

    def run(self, tasks: Sequence[Task]) -> None:
        try:
            if tasks:
                self.add(*tasks)
                while not self._ended.wait(POLL_SECONDS):
                    check_cancelled()
        finally:
            self._land()
        if self._errors:
            raise self._errors.pop()  # or a cycle through the traceback would keep the caller's buffer

    def _land(self) -> None:
        """Requests that nobody waits for would hold their threads, and so the next read, until they time out."""
        with self.lock:
            self._ended.set()
            self._tasks.clear()
            while self.interrupts:
                self.interrupts.pop()()
            writers = list(self._within_gate)
        for writer in writers:
            with writer:
                pass

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: dict[int, R] = {}

        def keep(index: int) -> None:
            results[index] = function(items[index])

        self.run([partial(keep, index) for index in range(len(items))])
        return [results[index] for index in range(len(items))]

    def add(self, *tasks: Task) -> None:
        with self.lock:
            self.check()
            self._tasks.extend(tasks)
            more = min(len(tasks), self._width - self._workers)
            self._workers += more
        for _ in range(more):
            _waiters().submit(self._work)

    def _next_task(self) -> Task | None:
        with self.lock:
            if self._tasks and not self._ended.is_set():
                return self._tasks.popleft()
            self._workers -= 1
            if not self._workers:
                self._ended.set()
            return None

    def _work(self) -> None:
        outer, _worker.flight = _worker.flight, self
        while task := self._next_task():
            try:
                task()
            except BaseException as error:
                self._fail(error)
        _worker.flight = outer

    def _fail(self, error: BaseException) -> None:
        with self.lock:
            if not self._ended.is_set():
                self._errors.append(error)
                self._ended.set()

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Around every write to the caller's buffer. A wait within it must be one that is watched."""
        writing = threading.Lock()
        with writing:
            with self.lock:
                self.check()
                self._within_gate.add(writing)
            try:
                yield
            finally:
                with self.lock:
                    self._within_gate.remove(writing)

    def check(self) -> None:
        if self._ended.is_set():
            raise Cancelled

    def pause(self, seconds: float) -> None:
        self._ended.wait(seconds)
        self.check()


RETRY_SECONDS = 30.0
# How soon a thread that waits notices Ctrl-C on another.
POLL_SECONDS = 0.1
# Too many requests, a request timeout, and every server error but "not implemented".
TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)} - {501})

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# An address that has never answered is more likely mistyped than busy.
_TRIES_OF_UNKNOWN_HOST = 3

_jitter = random.SystemRandom()  # leaves the user's seed alone, and differs between forked workers


class TransientError(Exception):
    """Its text holds no credentials."""

    def __init__(self, cause: str, *, wait_seconds: float = 0.0, connected: bool = True, refused: bool = False) -> None:
        super().__init__(cause)
        self.wait_seconds, self.connected = wait_seconds, connected
        self.may_have_acted = connected and not refused


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))


def backoff_seconds(tries: int) -> float:
    return min(_FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 20), _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1)


def retrying(
    attempt: Callable[[], T],
    name: str,
    seconds: float,
    pause: Callable[[float], None] = sleep,
    known_host: bool = True,
) -> T:
    """Gives up `seconds` after the first failure."""
    tries, deadline = 0, None
    while True:
        try:
            return attempt()
        except TransientError as error:
            cause, wait_seconds, connected = str(error), error.wait_seconds, error.connected
        tries += 1
        deadline = deadline or time.monotonic() + seconds
        left = deadline - time.monotonic()
        if left <= 0 or (tries >= _TRIES_OF_UNKNOWN_HOST and not (connected or known_host)):
            raise StoreError(f"{name}: {cause}; gave up after {tries} {'try' if tries == 1 else 'tries'}")
        pause(min(left, max(wait_seconds, backoff_seconds(tries))))
