"""Runs the tests and the 17 goal rows on a GPU, and writes what happened to a Markdown and a JSON file."""

import argparse
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.gpu_report.goals import GOALS
from benchmarks.gpu_report.report import Report
from benchmarks.gpu_report.rows import RowProcess, RowSettings, time_rows
from benchmarks.gpu_report.tests import run_tests
from benchmarks.peers import LIBRARIES
from benchmarks.workloads import SIZES


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a test or a row failed. A goal that is missed is no failure."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    goals = [goal for goal in GOALS if any(pattern.search(goal.name) for pattern in arguments.rows)]
    with tempfile.TemporaryDirectory(prefix="zarr-gpu-report-", dir=arguments.folder) as folder:
        peers, simulate = tuple(arguments.peers), arguments.simulate_gpu
        settings = RowSettings(arguments.size, arguments.device, peers, Path(folder).resolve(), simulate)
        with closing(RowProcess(settings, arguments.timeout)) as process:
            try:
                arguments.output.parent.mkdir(parents=True, exist_ok=True)
                report = Report(arguments.output, process.describe())
                report.save()
            except OSError as error:
                parser.error(str(error))
            if arguments.only != "goals":
                run_tests(report, shlex.split(arguments.pytest_args), arguments.timeout, simulate)
            if arguments.only != "tests":
                time_rows(report, process, goals)
    report.finished = True
    report.save()
    print(f"Wrote {report.markdown_path} and {report.json_path}.")
    return int(report.has_failures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("tests", "goals"), help="run one half alone")
    add("--output", type=Path, default=Path("gpu-report"), metavar="STEM", help="the files are STEM.md and STEM.json")
    add("--rows", nargs="+", type=re.compile, default=[re.compile("")], metavar="REGEX", help="only these goal rows")
    add("--peers", nargs="*", choices=LIBRARIES, default=LIBRARIES, help="only these peers")
    add("--size", choices=SIZES, default="full", help="the goals are stated for full, where an array is 2 GiB")
    add("--device", default="cuda", help="cuda (the default) or cuda:N, for the goal rows")
    add("--simulate-gpu", action="store_true", help="use the simulated GPU, whose rates mean nothing")
    add("--folder", help="where to make the stores; by default the temporary folder")
    add("--pytest-args", default="", metavar="TEXT", help="passed on, as in --pytest-args='-k shard'")
    add("--timeout", type=float, default=180, metavar="SECONDS", help="after which one test or row counts as hung")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stores go too
    sys.exit(main())
