"""The process's worker threads, and state that must not outlive a fork."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Generic, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")


class PerProcess(Generic[T]):
    """A module-level value that is made at first use, and again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None

    def __call__(self) -> T:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Threads start only when none is idle, so the ceiling costs nothing until slow stores need it.
_pool = PerProcess(lambda: ThreadPoolExecutor(max(128, 4 * core_count()), "zarr_gpu"))


def submit(function: Callable[[], R]) -> Future[R]:
    """Runs `function` in the background."""
    return _pool().submit(function)


def parallel_map(function: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
    """`function` of each item, on the caller's thread and others; by default one per core.

    The caller works too, so calls may nest. After an error or Ctrl-C no further item starts, and
    no worker still runs when it is raised.
    """
    threads = min(len(items), threads or core_count())
    if threads <= 1:
        return [function(item) for item in items]
    results: list[R | None] = [None] * len(items)
    waiting = deque(enumerate(items))

    def work() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            waiting.clear()

    workers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            workers.extend(submit(work) for _ in range(threads - 1))
        work()
    finally:
        waiting.clear()
        workers = [worker for worker in workers if not worker.cancel()]
        wait(workers)
    for worker in workers:
        worker.result()
    return cast(list[R], results)
