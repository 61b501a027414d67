"""Races the libraries against each other."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.results import Timing
from benchmarks.workloads import Size

# Runs are noisy, so only a setting that is this much slower than its library's best is dropped.
CLEARLY_SLOWER = 1.5
# A quick trial is the noisiest, so it gets this many times the repeats, until it has run for `QUICK_SECONDS`.
QUICK_REPEATS, QUICK_SECONDS = 6, 0.05
# The first run pays for imports, threads and kernels. It is the only one if it takes this many times a trial's time.
TOO_SLOW_TO_REPEAT = 3


class WrongValuesError(Exception):
    """A library's result differs from the data."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One library doing a row's work with one choice of settings. Only `run` is timed."""

    library: str
    setting: str
    run: Callable[[], Any]  # returns only when its work is done, on the GPU too
    prepare: Callable[[], Any] = lambda: None
    remark: Callable[[], str] = lambda: ""  # on the run that just ended, such as its requests
    share: float = 1  # of the row's work that it does; its time is scaled up to all of it


@dataclass(frozen=True)
class Row:
    trials: Sequence[Trial]
    is_right: Callable[[Any], bool]  # judges what `run` returned
    unit: str = "s"  # or a rate, which ends in "/s"
    amount: float = 1  # of work in one run: what the rate counts, or the operations that share the time


@dataclass(frozen=True)
class Case:
    """A row that is made only if it is asked for. The variants of a name share a line of the summary."""

    name: str
    variant: str
    make: Callable[[], Row]


def race(row: Row, size: Size) -> dict[str, Timing]:
    """Each library's best run. Trials take turns, so that a slow spell of the machine hits them alike."""
    timings: dict[Trial, list[Timing]] = {trial: [] for trial in row.trials}
    spent, running = dict.fromkeys(row.trials, 0.0), list(row.trials)
    gc.collect()
    gc.freeze()  # or each collection would walk every imported package, and empty the processor's caches
    try:
        while running:
            for trial in running:
                start = time.perf_counter()
                timings[trial].append(_time(row, trial))
                spent[trial] += time.perf_counter() - start
            best = _best_by_library(timings)
            running = [t for t in reversed(running) if _goes_on(timings[t], spent[t], best[t.library], size)]
    finally:
        gc.unfreeze()
    return _best_by_library(timings)


def _goes_on(runs: list[Timing], spent_seconds: float, best: Timing, size: Size) -> bool:
    """`spent_seconds` includes preparing and checking."""
    seconds = [run.seconds for run in runs]
    repeats = size.repeats * (QUICK_REPEATS if sum(seconds[1:]) < QUICK_SECONDS else 1)
    if len(runs) > repeats:
        return False
    if len(runs) == 1:
        return seconds[0] < TOO_SLOW_TO_REPEAT * size.trial_seconds
    return spent_seconds < size.trial_seconds and min(seconds) <= CLEARLY_SLOWER * best.seconds


def _time(row: Row, trial: Trial) -> Timing:
    trial.prepare()
    gc.collect()  # of the last trial's garbage
    start = time.perf_counter()
    result = trial.run()
    seconds = time.perf_counter() - start
    if not row.is_right(result):
        raise WrongValuesError(f"{trial.library} gave wrong values")
    return Timing(seconds / trial.share, trial.setting, trial.remark())


def _best_by_library(timings: dict[Trial, list[Timing]]) -> dict[str, Timing]:
    runs: dict[str, list[Timing]] = {}
    for trial, found in timings.items():
        runs.setdefault(trial.library, []).extend(found)
    return {library: min(found, key=lambda run: run.seconds) for library, found in runs.items()}
