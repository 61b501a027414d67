"""A pytest plugin that appends each test's outcome to a file at once, as a line of JSON."""

import json
import re
from typing import Any, NamedTuple

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

_MISSING_PACKAGE = re.compile(r"^E +ModuleNotFoundError: No module named '(?!zarr_gpu|tests|benchmarks)(\w+)", re.M)


class Outcome(NamedTuple):
    test: str
    status: str
    detail: str = ""  # why it failed or was skipped
    seconds: float = 0


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", metavar="FILE", help="append each test's outcome to this file")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # pytest-xdist's workers report to the main process
        config.pluginmanager.register(_Log(config.getoption("--outcomes")))


class _Log:
    def __init__(self, path: str) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            with open(self._path, "a", encoding="utf-8") as file:
                print(json.dumps(_outcome_of(report)), file=file)

    pytest_collectreport = pytest_runtest_logreport


def _outcome_of(report: Any) -> Outcome:
    """A test that lacks another project's package counts as skipped."""
    status, detail = report.outcome, report.longreprtext
    if report.skipped:
        detail = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2].removeprefix("Skipped: ")
    elif missing := _MISSING_PACKAGE.search(detail):
        status, detail = SKIPPED, f"needs {missing[1]}"
    return Outcome(report.nodeid, status, detail, getattr(report, "duration", 0))
