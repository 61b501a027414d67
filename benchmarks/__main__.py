"""Times zarr_gpu beside the installed peers, checks every value, and prints the results as Markdown."""

import argparse
import inspect
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.conditions import describe
from benchmarks.markdown import BESIDE_PEERS
from benchmarks.memory import Memory
from benchmarks.peers import LIBRARIES, installed_peers
from benchmarks.results import Result, Run, load, title
from benchmarks.suites import load_suite, measure, suite_names
from benchmarks.workloads import FULL, SIZES
from zarr_gpu.errors import ZarrError


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        patterns, memory = [re.compile(pattern) for pattern in arguments.rows], Memory(arguments.device)
        size = SIZES[arguments.size or ("full" if memory.gpu else "small")]
        if memory.gpu:  # a first run may spend seconds compiling kernels, and must not be the last
            size = replace(size, trial_seconds=FULL.trial_seconds)
        run = _start_run(describe(size, memory), arguments.save)
        scratch = tempfile.TemporaryDirectory(prefix="zarr-gpu-bench-", dir=arguments.folder)
    except (ZarrError, ValueError, OSError, re.error) as error:
        parser.error(str(error))
    done = set(run.results) if arguments.resume else set()

    def wants(suite: str, row: str) -> bool:
        return (suite, row) not in done and any(pattern.search(row) for pattern in patterns)

    with scratch as folder, memory.activate():
        bench = Bench(size, memory, installed_peers(arguments.peers), Path(folder).resolve())
        if arguments.list:
            _list(bench, arguments.only, wants)
        else:
            _show(run, (result for suite in arguments.only for result in measure(bench, suite, wants)), arguments.save)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    suites = suite_names()
    parser.add_argument("--size", choices=SIZES, help="arrays of 128 MiB or 2 GiB; by default full only on a GPU")
    parser.add_argument("--only", nargs="+", choices=suites, default=suites, metavar="SUITE", help=", ".join(suites))
    parser.add_argument("--rows", nargs="+", default=[""], metavar="REGEX", help="only rows with this in their names")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=LIBRARIES, help="only these peers")
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--folder", help="where to make the stores; by default the temporary folder")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add each result to this, for benchmarks.render")
    parser.add_argument("--resume", action="store_true", help="leave out the rows that --save's file has")
    return parser


def _start_run(conditions: str, file: Path | None) -> Run:
    run = Run(conditions)
    if file:
        if file.exists():
            run.merge(load([file]))
        run.save(file)  # fails now, if it is going to
    return run


def _list(bench: Bench, suites: Sequence[str], wants: Callable[[str, str], bool]) -> None:
    for suite in suites:
        for case in load_suite(suite).cases(bench):
            if wants(suite, name := title(case.name, case.variant)):
                print(f"{suite}: {name}")


def _show(run: Run, results: Iterable[Result], file: Path | None) -> None:
    """Each row as soon as it has been raced."""
    print(f"{run.conditions} Each figure is a library's best run, with the setting that gave it.", flush=True)
    last_suite = None
    for result in results:
        suite = load_suite(result.suite)
        table = getattr(suite, "TABLE", BESIDE_PEERS)
        if suite is not last_suite:
            print(f"\n## {result.suite.capitalize()}\n\n{inspect.getdoc(suite)}\n", *table.head(), sep="\n")
        print(table.line(result), flush=True)
        last_suite = suite
        run.add(result)
        if file:
            run.save(file)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stores and servers go too
    main()
