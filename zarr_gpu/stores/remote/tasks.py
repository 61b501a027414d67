"""Requests that are in flight together, are tried again after transient errors, and can be abandoned."""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from zarr_gpu.errors import StoreError
from zarr_gpu.threads import Cancelled, PerProcess, check_cancelled, submit

T = TypeVar("T")
R = TypeVar("R")
Task: TypeAlias = Callable[[], None]

# Bounds the process's requests, and so its sockets, however many reads run at once.
MAX_IN_FLIGHT = 128
RETRY_SECONDS = 30.0
# Times `retry_seconds`, for the waits that a server asks for. Hugging Face's quotas last five minutes.
_PATIENCE = 20
# How soon a thread that waits notices Ctrl-C on another.
POLL_SECONDS = 0.1
# Too many requests, a request timeout, and every server error but "not implemented".
TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)} - {501})

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# An address that has never answered is more likely mistyped than busy.
_TRIES_OF_UNKNOWN_HOST = 3

_jitter = random.SystemRandom()  # leaves the user's seed alone, and differs between forked workers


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


class _RequestQueue:
    """Runs tasks on the I/O pool, no more than `MAX_IN_FLIGHT` at a time."""

    def __init__(self) -> None:
        self._tasks = deque[Task]()
        self._lock = threading.Lock()
        self._running = 0

    def put(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._running >= MAX_IN_FLIGHT:
                return
        # The thread may serve other callers too, so it must not be cancelled with this one.
        Context().run(submit, self._drain)

    def _drain(self) -> None:
        with self._lock:
            if self._running >= MAX_IN_FLIGHT:
                return
            self._running += 1
        while True:
            with self._lock:
                if not self._tasks:
                    self._running -= 1
                    return
                task = self._tasks.popleft()
            task()


_requests = PerProcess(_RequestQueue)


class _Worker(threading.local):
    group: "TaskGroup | None" = None


_worker = _Worker()


def watch(interrupt: Task) -> None:
    """Until `unwatch`, the end of the task group that this thread works for calls `interrupt`."""
    if group := _worker.group:
        with group.lock:
            group.check()
            group.interrupts.add(interrupt)


def unwatch(interrupt: Task) -> bool:
    """Undo `watch`. Return False if `interrupt` has been called."""
    if not (group := _worker.group):
        return True
    with group.lock:
        was_watched = interrupt in group.interrupts
        group.interrupts.discard(interrupt)
    return was_watched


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
            self._finish()
        if self._errors:
            raise self._errors.pop()  # or a cycle through the traceback would keep the caller's buffer

    def _finish(self) -> None:
        """Break off the requests that nobody waits for, which would hold their threads until they time out."""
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
            _requests().put(self._work)

    def _next_task(self) -> Task | None:
        with self.lock:
            if self._tasks and not self._ended.is_set():
                return self._tasks.popleft()
            self._workers -= 1
            if not self._workers:
                self._ended.set()
            return None

    def _work(self) -> None:
        outer, _worker.group = _worker.group, self
        while task := self._next_task():
            try:
                task()
            except BaseException as error:
                self._fail(error)
        _worker.group = outer

    def _fail(self, error: BaseException) -> None:
        with self.lock:
            if not self._ended.is_set():
                self._errors.append(error)
                self._ended.set()

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Guard a write to the caller's buffer. A wait within it must be one that is watched."""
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


class TransientError(Exception):
    """A failure that a second try may mend. Its text holds no credentials."""

    def __init__(
        self, cause: str, *, wait_seconds: float = 0.0, connected: bool = True, rejected: bool = False
    ) -> None:
        super().__init__(cause)
        self.wait_seconds, self.connected = wait_seconds, connected
        self.may_have_acted = connected and not rejected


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
    """Call `attempt` until it raises no `TransientError`. Give up `seconds` after the first failure.

    A long wait that the server asks for, as at the end of a quota, counts against a larger allowance.
    """
    tries, deadline, patience_seconds = 0, None, seconds * _PATIENCE
    while True:
        try:
            return attempt()
        except TransientError as error:
            cause, wait_seconds, connected = str(error), error.wait_seconds, error.connected
        tries += 1
        deadline = deadline or time.monotonic() + seconds
        left = deadline - time.monotonic()
        if wait_seconds > patience_seconds:
            cause, left = f"{cause}, and the server asks for a wait of {wait_seconds:.0f} s", 0
        if left <= 0 or (tries >= _TRIES_OF_UNKNOWN_HOST and not (connected or known_host)):
            raise StoreError(f"{name}: {cause}; gave up after {tries} {'try' if tries == 1 else 'tries'}")
        if wait_seconds > _LONGEST_PAUSE_SECONDS:
            patience_seconds, deadline = patience_seconds - wait_seconds, deadline + wait_seconds
        pause(max(wait_seconds, min(left, backoff_seconds(tries))))
