"""Races the libraries against each other, and prints what they took."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Size

OURS = "zarr_gpu"

# A first run is cold and noisy, so only a setting that is this much slower than its library's best is dropped.
CLEARLY_SLOWER = 1.5


class WrongValuesError(Exception):
    """A library's result differs from the data."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One library doing a row's work with one choice of settings. Only `run` is timed."""

    library: str
    setting: str
    run: Callable[[], Any]  # returns only when its work is done, on the GPU too
    prepare: Callable[[], None] = lambda: None
    remark: Callable[[], str] = lambda: ""  # on the run that just ended, such as its requests


@dataclass(frozen=True)
class Row:
    name: str
    unit: str  # a rate, which ends in "/s", or a key of `_SECONDS`
    amount: float  # of work in one run: what the rate counts, or the operations that share the time
    trials: Sequence[Trial]
    is_right: Callable[[Any], bool]  # judges what `run` returned


@dataclass(frozen=True)
class Timing:
    seconds: float
    setting: str
    remark: str


_SECONDS = {"ms": 1e-3, "us": 1e-6}


def race(row: Row, size: Size) -> dict[str, Timing]:
    """Each library's best run. Trials take turns, so that a slow spell of the machine hits them alike."""
    timings = {trial: [_time(row, trial)] for trial in row.trials}
    first = _best_by_library(timings)
    running = [t for t in row.trials if timings[t][0].seconds <= CLEARLY_SLOWER * first[t.library].seconds]
    for _ in range(size.repeats):
        for trial in running:
            timings[trial].append(_time(row, trial))
        running = [t for t in reversed(running) if sum(run.seconds for run in timings[t]) < size.trial_seconds]
    return _best_by_library(timings)


def _time(row: Row, trial: Trial) -> Timing:
    trial.prepare()
    gc.collect()  # of the last trial's garbage
    start = time.perf_counter()
    result = trial.run()
    timing = Timing(time.perf_counter() - start, trial.setting, trial.remark())
    if not row.is_right(result):
        raise WrongValuesError(f"{trial.library} gave wrong values for {row.name}")
    return timing


def _best_by_library(timings: dict[Trial, list[Timing]]) -> dict[str, Timing]:
    runs: dict[str, list[Timing]] = {}
    for trial, found in timings.items():
        runs.setdefault(trial.library, []).extend(found)
    return {library: min(found, key=lambda run: run.seconds) for library, found in runs.items()}


def comparison(rows: Iterable[Row], peers: Sequence[str], size: Size) -> Iterator[str]:
    """The lines of a Markdown table, each as soon as its row has been raced."""
    for number, row in enumerate(rows):
        if number == 0:
            yield from table_head("", "unit", OURS, *peers, "against the fastest peer")
        best = race(row, size)
        fastest = min((best[peer].seconds for peer in peers if peer in best), default=None)
        ratio = f"{fastest / best[OURS].seconds:.2f}x" if fastest else "-"
        cells = [_cell(row, best[library]) if library in best else "-" for library in (OURS, *peers)]
        yield table_line(row.name, row.unit, *cells, ratio)


def _cell(row: Row, timing: Timing) -> str:
    rate = row.amount / timing.seconds
    value = figure(rate if row.unit.endswith("/s") else 1 / rate / _SECONDS[row.unit])
    details = "; ".join(filter(None, (timing.setting, timing.remark)))
    return f"{value} ({details})" if details else value


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")


def table_head(*titles: str) -> list[str]:
    return [table_line(*titles), "|" + "---|" * len(titles)]


def table_line(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"
