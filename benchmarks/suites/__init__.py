"""A module per suite. Its docstring says what is timed, and its `cases(bench)` yields the rows.

A suite that does not compare zarr_gpu with the peers has a `TABLE` of its own.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from types import ModuleType

from benchmarks.bench import Bench
from benchmarks.harness import WrongValuesError, race
from benchmarks.results import Result, title

# With their headings in the summary.
COMPARISONS = {
    "reads": "Whole reads",
    "crops": "Crops",
    "partial": "Parts of chunks",
    "cold": "Cold reads",
    "indexing": "Index arrays",
    "writes": "Whole writes",
    "hierarchy": "Opening",
    "remote": "Remote reads",
    "loader": "Loader",
    "imaging": "Imaging",
    "climate": "xarray",
    "layouts": "Layouts",
    "interfaces": "Interfaces",
}


def suite_names() -> list[str]:
    return ["ceilings", *COMPARISONS, "scaling", "routes", "decoders"]


def load_suite(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def measure(bench: Bench, suite: str, wants: Callable[[str, str], bool]) -> Iterator[Result]:
    with closing(load_suite(suite).cases(bench)) as cases:  # a suite may hold servers
        for position, case in enumerate(cases):
            if wants(suite, name := title(case.name, case.variant)):
                row = case.make()
                try:
                    timings = race(row, bench.size)
                except WrongValuesError as error:
                    sys.exit(f"{error} for {name}")
                yield Result(suite, position, case.name, case.variant, row.unit, row.amount, timings)
