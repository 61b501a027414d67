"""The process's worker threads: their pools, how their work is cancelled and timed, and state that ends at a fork."""

import os
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeAlias, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")
Task: TypeAlias = Callable[[], None]

# How long `serialized` waits for its lock: several times the Python of one wave.
_SERIALIZED_SECONDS = 0.02
# How long a waiter takes to notice that it has been cancelled.
_POLL_SECONDS = 0.05

_laps: ContextVar[list[tuple[str, float]] | None] = ContextVar("laps", default=None)
_UNCLOCKED = nullcontext()


class PerProcess(Generic[T]):
    """A module-level value that is made at first use, and again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        """Forget the value, so that it is made again."""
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


_sharers = ContextVar("sharers", default=1)


@contextmanager
def sharing_cores(count: int) -> Iterator[None]:
    """Run as one of `count` like tasks at once, each on its share of the cores.

    With a thread per core for each, they lose up to a fifth.
    """
    token = _sharers.set(count)
    try:
        yield
    finally:
        _sharers.reset(token)


def sharer_count() -> int:
    return _sharers.get()


def core_share() -> int:
    return -(-core_count() // _sharers.get())


def submit(function: Callable[[], R]) -> Future[R]:
    """Run `function` in the background, to be cancelled with the caller. If no thread can start, the caller runs it."""
    future = Future[R]()

    def run(on_finishing: Callable[[], None]) -> None:
        if not future.set_running_or_notify_cancel():
            return on_finishing()
        try:
            settle = partial(future.set_result, function())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        on_finishing()
        settle()
        del settle  # or an error's traceback would form a cycle with this frame

    if not _io_pool().start(run):
        run(lambda: None)
    return future


class Cancelled(BaseException):
    """Nobody waits for this work any more. It never reaches the user."""


_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


@contextmanager
def cancellable(stop: threading.Event) -> Iterator[None]:
    """Make work in this context raise `Cancelled` at its next step once `stop` is set, on whichever thread."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    finally:
        _stops.reset(token)


def check_cancelled() -> None:
    for stop in _stops.get():
        if stop.is_set():
            raise Cancelled


@contextmanager
def release_locks_on_interrupt() -> Iterator[None]:
    """Release the locks that Ctrl-C leaves behind. It goes around whatever takes locks.

    Ctrl-C may strike as a `with` statement is entered or left. Its generator then keeps the lock for as long as the
    traceback refers to it, and a notebook keeps that.
    """
    try:
        yield
    except KeyboardInterrupt as interrupt:
        traceback.clear_frames(interrupt.__traceback__)
        raise


def cleaning_up() -> suppress:
    """Suppress the errors of clean-up work within a handler, since the first error says more.

    That work may take locks again.
    """
    if isinstance(error := sys.exception(), KeyboardInterrupt):
        traceback.clear_frames(error.__traceback__)  # as in `release_locks_on_interrupt`
    return suppress(Exception)


def carry_through(step: Callable[[], object]) -> None:
    """Run the last step of a change, which may be repeated. After Ctrl-C or a failure it gets one more try."""
    try:
        step()
    except BaseException:
        with cleaning_up():
            step()
        raise


class _Serializer(threading.local):
    held: "threading.Lock | None" = None  # by this thread
    lock = threading.Lock()  # the process's

    def acquire(self, timeout_seconds: float) -> None:
        if not (lock := _Serializer.lock).acquire(timeout=timeout_seconds):
            # Its holder is slow, was interrupted, or stayed behind in a fork. Later threads need not wait for it too.
            (lock := threading.Lock()).acquire()
            _Serializer.lock = lock
        self.held = lock

    def release(self) -> None:
        lock, self.held = self.held, None
        if lock is not None:
            lock.release()


_serializer = _Serializer()


@contextmanager
def serialized(timeout_seconds: float = _SERIALIZED_SECONDS) -> Iterator[None]:
    """Runs Python that makes many short system or CUDA calls, in one thread at a time. This is only for speed.

    Threads that do so side by side hand each other the GIL at every call, which takes up to 0.1 ms on a server.
    """
    if _serializer.held is not None:
        yield
        return
    try:
        _serializer.acquire(timeout_seconds)
        yield
    finally:
        _serializer.release()


@contextmanager
def blocking() -> Iterator[None]:
    """Leave `serialized` for the time of a wait, so that another thread may run meanwhile."""
    was_held = _serializer.held is not None
    _serializer.release()
    yield
    if was_held:
        _serializer.acquire(_SERIALIZED_SECONDS)


def parallel_map(
    function: Callable[[T], R], items: Sequence[T], threads: int | None = None, queued: bool = False
) -> list[R]:
    """Apply `function` to each item, on the caller's thread and others; by default one per core.

    The caller works too, so calls may nest. After an error or Ctrl-C no further item starts, here or in nested calls,
    and no worker still runs when it is raised.

    `queued` calls share one set of threads, which serves the earliest call first. So several callers keep the cores
    busy without a gap and without crowding them, and still finish one after another.
    """
    if len(items) == 1:
        check_cancelled()
        return [function(items[0])]
    threads = min(len(items), threads or core_count())
    results: list[R | None] = [None] * len(items)
    waiting = deque(enumerate(items))

    def work() -> None:
        while True:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            check_cancelled()
            results[index] = function(item)

    if threads <= 1:
        work()
    else:
        with blocking():
            _run_together(work, threads, _cpu_pool() if queued else _io_pool())
    return cast(list[R], results)


def run_in_order(tasks: Iterator[Task], threads: int, on_error: Task = lambda: None) -> None:
    """Start the tasks in order, this many at a time.

    After an error `on_error` is called, and no further task starts.
    """
    taking, errors = threading.Lock(), list[bool]()

    def work(_: int) -> None:
        try:
            while True:
                check_cancelled()
                with taking:
                    task = None if errors else next(tasks, None)
                if task is None:
                    return
                task()
        except BaseException:
            errors.append(True)
            on_error()
            raise

    parallel_map(work, range(threads), threads)


class Semaphore:
    """A semaphore that survives Ctrl-C.

    Ctrl-C can leave the lock within `threading.Semaphore` held, and the other threads waiting for ever. Here it can
    only lose a permit, and the waiters end when they are cancelled.
    """

    def __init__(self, permits: int) -> None:
        self._unused, self._returned = iter(range(permits)), SimpleQueue[None]()

    def __enter__(self) -> None:
        if next(self._unused, None) is not None:
            return
        while True:
            with suppress(Empty):
                return self._returned.get(timeout=_POLL_SECONDS)
            check_cancelled()

    def __exit__(self, *_: object) -> None:
        self._returned.put(None)


class _Team:
    """The threads of one `parallel_map`. The caller does not wait for a helper that has yet to wake."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._working: list[threading.Lock] = []  # each is held until its helper has finished
        self.stop = threading.Event()
        self.errors: list[BaseException] = []

    def run(self) -> None:
        try:
            if (work := self._work) is not None:
                work()
        except BaseException as error:
            self.errors.append(error)
            self.stop.set()

    def help(self, on_finishing: Callable[[], None]) -> None:
        with (working := threading.Lock()):
            self._working.append(working)
            self.run()
            on_finishing()

    def join(self) -> None:
        """Wait for the helpers that are working. No other starts after this begins."""
        self._work = None
        for working in self._working.copy():
            with working:
                pass


# What a pool's thread runs. It calls its argument as it finishes, before it wakes whoever waits for it.
_Work: TypeAlias = Callable[[Callable[[], None]], None]
# An executor's futures would take several times as long to hand work over.
_Queue: TypeAlias = SimpleQueue[tuple[Context, _Work]]


def _start_thread(queue: _Queue, on_finishing: Callable[[], None]) -> bool:
    """Start a daemon thread that serves the queue. Returns False once the interpreter is exiting.

    Callers wait for their work, so no thread has any left by then.
    """

    def serve() -> None:
        while True:
            context, work = queue.get()
            context.run(work, on_finishing)
            del context, work

    with suppress(RuntimeError):
        threading.Thread(target=serve, name="zarr_gpu_helper", daemon=True).start()
        return True
    return False


class _IoPool:
    """Starts work at once, so the work may wait for a store or for other work.

    The thread that finished last goes first, since each keeps codec contexts and a heap of its own.
    """

    def __init__(self) -> None:
        self._idle: list[_Queue] = []
        # Beyond those that the cores can use, enough for the requests of slow stores.
        self._unstarted = iter(range(264 + 8 * core_count()))

    def start(self, work: _Work) -> bool:
        """Hand the work to a thread. Returns False if none is to be had."""
        try:
            queue = self._idle.pop()
        except IndexError:
            queue = SimpleQueue()
            if next(self._unstarted, None) is None or not _start_thread(queue, partial(self._idle.append, queue)):
                return False
        queue.put((copy_context(), work))
        return True


class _CpuPool:
    """Runs work in the order in which it came. It leaves a quarter of the cores to the callers, who work too."""

    def __init__(self) -> None:
        self._queue: _Queue = SimpleQueue()
        self._count = sum(_start_thread(self._queue, lambda: None) for _ in range(max(1, core_count() * 3 // 4)))

    def start(self, work: _Work) -> bool:
        if self._count:
            self._queue.put((copy_context(), work))
        return bool(self._count)


_io_pool, _cpu_pool = PerProcess(_IoPool), PerProcess(_CpuPool)


def _run_together(work: Callable[[], None], threads: int, pool: _IoPool | _CpuPool) -> None:
    team = _Team(work)
    try:
        with cancellable(team.stop):
            for _ in range(threads - 1):
                pool.start(team.help)
            team.run()
        team.join()
    except BaseException:
        team.stop.set()
        team.join()
        raise
    if errors := team.errors:
        try:
            raise next((error for error in errors if isinstance(error, KeyboardInterrupt)), errors[0])
        finally:
            errors.clear()  # or a cycle through the traceback would keep the read's buffers


def clocked(stage: str) -> AbstractContextManager[None]:
    """Count the time within the context for a stage, if anybody asks."""
    return _UNCLOCKED if (laps := _laps.get()) is None else _lap(stage, laps)


@contextmanager
def _lap(stage: str, laps: list[tuple[str, float]]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    laps.append((stage, time.perf_counter() - start))


@contextmanager
def stage_seconds() -> Iterator[dict[str, float]]:
    """Filled when the context ends."""
    laps: list[tuple[str, float]] = []
    totals, token = defaultdict[str, float](float), _laps.set(laps)
    try:
        yield totals
    finally:
        _laps.reset(token)
        for stage, seconds in laps:
            totals[stage] += seconds
