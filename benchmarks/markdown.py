"""Figures as text, and the table in which a suite shows every contender."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.results import OURS, PEERS, Result, Timing
from zarr_gpu.limits import KiB, MiB


@dataclass(frozen=True)
class Table:
    """A column for each contender, and a last one that compares them."""

    columns: Sequence[str]
    last_title: str
    last_cell: Callable[[Result], str]

    def head(self) -> list[str]:
        return table_head("", *self.columns, self.last_title)

    def line(self, result: Result) -> str:
        return table_line(result.title, *(_cell(result, column) for column in self.columns), self.last_cell(result))


def first_against_the_rest(columns: Sequence[str], title: str) -> Table:
    return Table(columns, title, lambda result: ratio(result.speedup(columns[1:], of=columns[0])))


BESIDE_PEERS = first_against_the_rest((OURS, *PEERS), "against the fastest peer")


def _cell(result: Result, library: str) -> str:
    if not (timing := result.timing(library)):
        return "-"
    details = "; ".join(filter(None, (timing.setting, timing.remark)))
    return quantity(result, timing) + (f" ({details})" if details else "")


def quantity(result: Result, timing: Timing) -> str:
    if result.unit != "s":
        return f"{figure(result.amount / timing.seconds)} {result.unit}"
    seconds = timing.seconds / result.amount
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}x"


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")


def byte_size(nbytes: int) -> str:
    return f"{figure(nbytes / MiB)} MiB" if nbytes >= MiB else f"{figure(nbytes / KiB)} KiB"


def table_head(*titles: str) -> list[str]:
    return [table_line(*titles), "|" + "---|" * len(titles)]


def table_line(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"
