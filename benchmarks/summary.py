"""One table for a whole run: a line for each name, with its variants side by side."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from benchmarks.markdown import quantity, ratio, table_head, table_line
from benchmarks.results import OURS, PEERS, ZARR_BEST, ZARR_DEFAULT, Result, Run
from benchmarks.suites import COMPARISONS

Line = list[Result]


def groups(run: Run) -> dict[str, list[Line]]:
    """Under a heading that names the variants, in their order in each line."""
    found: dict[str, list[Line]] = {}
    for suite, heading in COMPARISONS.items():
        for _, results in groupby(run.of_suite(suite), key=lambda result: result.name):
            line = list(results)
            variants = _side_by_side(result.variant for result in line)
            found.setdefault(f"{heading}: {variants}" if variants else heading, []).append(line)
    return found


def summary(run: Run) -> Iterator[str]:
    yield f"{run.conditions}\n"
    if ceilings := run.of_suite("ceilings"):
        rates = (f"{result.name} at {quantity(result, *result.timings.values())}" for result in ceilings)
        yield f"The machine itself: {', '.join(rates)}.\n"
    yield "A ratio says how many times as fast zarr_gpu is. Losses are in bold.\n"
    yield from table_head("", OURS, "to zarr-python's default", "to its best", "to the fastest peer", "which is")
    for heading, lines in groups(run).items():
        yield table_line(f"**{heading}**", *[""] * 5)
        yield from map(_line, lines)


def _line(line: Line) -> str:
    ours = _side_by_side(quantity(result, result.timings[OURS]) for result in line)
    ratios = [
        _side_by_side(_marked(result.speedup(peers)) for result in line)
        for peers in ([ZARR_DEFAULT], [ZARR_DEFAULT, ZARR_BEST], PEERS)
    ]
    fastest = dict.fromkeys(result.fastest(PEERS).partition(",")[0] for result in line)
    return table_line(line[0].name, ours, *ratios, ", ".join(filter(None, fastest)) or "-")


def is_loss(speedup: float) -> bool:
    """As it is printed."""
    return round(speedup, 2) < 1


def _marked(speedup: float | None) -> str:
    return f"**{ratio(speedup)}**" if speedup and is_loss(speedup) else ratio(speedup)


def _side_by_side(cells: Iterable[str]) -> str:
    texts = list(cells)
    return "-" if set(texts) == {"-"} else " · ".join(texts)
