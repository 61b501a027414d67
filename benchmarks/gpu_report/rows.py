"""Times the goal rows in a process of their own, so that a crash or a lost CUDA context costs only one row."""

import multiprocessing
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.conditions import describe
from benchmarks.gpu_report.goals import Goal
from benchmarks.gpu_report.report import Report
from benchmarks.memory import Memory
from benchmarks.peers import installed_peers, strongest
from benchmarks.results import Result
from benchmarks.suites import measure
from benchmarks.workloads import SIZES
from zarr_gpu.testing import simulate_gpu

# These bring the rows within a few minutes, though the slowest peer takes 20 s for one read.
_BRIEF = {"trial_seconds": 2, "peer_batches": 9, "dataloaders": False}


@dataclass(frozen=True)
class RowSettings:
    size: str
    device: str
    libraries: tuple[str, ...]
    folder: Path
    simulate: bool = False


class RowProcess:
    """Starts again after each failure. Its methods raise `ChildProcessError` with the cause."""

    def __init__(self, settings: RowSettings, timeout_seconds: float) -> None:
        self._settings, self._timeout_seconds = settings, timeout_seconds
        self._process: Any = None

    def describe(self) -> str:
        return self._ask(None)

    def time(self, goal: Goal) -> Result:
        return self._ask(goal)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._folder.cleanup()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._folder = tempfile.TemporaryDirectory(dir=self._settings.folder)
        settings = replace(self._settings, folder=Path(self._folder.name))
        self._process = context.Process(target=_serve, args=(theirs, settings))
        self._process.start()
        theirs.close()

    def _ask(self, goal: Goal | None) -> Any:
        if self._process is None:
            self._start()
        try:
            self._connection.send(goal)
            is_ready = self._connection.poll(self._timeout_seconds)
            answer, cause = self._connection.recv() if is_ready else (None, f"hung for {self._timeout_seconds:g} s")
        except (EOFError, ConnectionError):
            self._process.join()
            answer, cause = None, f"the process ended with status {self._process.exitcode}"
        if cause:
            self.close()
            raise ChildProcessError(cause)
        return answer


def _serve(connection: Connection, settings: RowSettings) -> None:
    """Answers each goal with its result, and None with the conditions. Its last answer is the cause of a failure."""
    try:
        if settings.simulate:
            simulate_gpu()
        size, memory = replace(SIZES[settings.size], **_BRIEF), Memory(settings.device)
        bench = Bench(size, memory, strongest(installed_peers(settings.libraries)), settings.folder)
        with memory.activate():
            while True:
                goal = connection.recv()
                connection.send((describe(size, memory) if goal is None else _time(bench, goal), ""))
    except EOFError:
        return
    except BaseException:
        connection.send((None, traceback.format_exc()))


def _time(bench: Bench, goal: Goal) -> Result:
    (result,) = measure(bench, goal.suite, lambda _, row: row == goal.row)
    return result


def time_rows(report: Report, process: RowProcess, goals: Sequence[Goal]) -> None:
    for goal in goals:
        try:
            report.results[goal.name] = process.time(goal)
        except ChildProcessError as error:
            report.failed_rows[goal.name] = str(error)
        print(report.line_of(goal), flush=True)
        report.save()
