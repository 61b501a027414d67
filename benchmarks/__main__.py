"""Times zarr_gpu beside the installed peers, checks every value, and prints the results as Markdown."""

import argparse
import inspect
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.harness import WrongValuesError
from benchmarks.memory import Memory
from benchmarks.peers import installed_peers
from benchmarks.suites import load_suite, suite_names
from benchmarks.workloads import SIZES
from zarr_gpu.errors import ZarrError
from zarr_gpu.threads import core_count

PEERS = ("zarr-python", "zarrs", "tensorstore")
PEER_PACKAGES = ("zarr", "zarrs", "tensorstore")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        memory = Memory(arguments.device)
        scratch = tempfile.TemporaryDirectory(prefix="zarr-gpu-bench-", dir=arguments.folder)
    except (ZarrError, ValueError, OSError) as error:
        parser.error(str(error))
    size = SIZES[arguments.size or ("full" if memory.gpu else "small")]
    peers = [peer for peer in installed_peers() if peer.library in arguments.peers]
    with scratch as folder, memory.gpu.activate() if memory.gpu else nullcontext():
        bench = Bench(size, memory, peers, Path(folder).resolve(), arguments.rows)
        try:
            for line in report(bench, arguments.only):
                print(line, flush=True)
        except WrongValuesError as error:
            sys.exit(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    suites = suite_names()
    parser.add_argument("--size", choices=SIZES, help="arrays of 128 MiB or 2 GiB; by default full only on a GPU")
    parser.add_argument("--only", nargs="+", choices=suites, default=suites, metavar="SUITE", help=", ".join(suites))
    parser.add_argument("--rows", nargs="+", default=[], metavar="TEXT", help="only rows with this in their names")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="only these peers")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--folder", help="where to make the stores; by default the temporary folder")
    return parser


def report(bench: Bench, suites: Sequence[str]) -> Iterator[str]:
    yield f"# Benchmarks, {bench.size.name} size\n"
    yield f"- {bench.memory.description}; {core_count()} {platform.machine()} cores; Python {platform.python_version()}"
    yield "- " + ", ".join(_version(package) for package in ("zarr_gpu", *PEER_PACKAGES))
    yield f"- The stores that are read were written by {bench.referee.library if bench.referee else 'zarr_gpu'}."
    yield "- Each figure is a library's best run, with the setting that gave it. Above 1x, zarr_gpu is the faster."
    for name in suites:
        suite = load_suite(name)
        for number, line in enumerate(suite.report(bench)):
            if number == 0:
                yield f"\n## {name.capitalize()}\n\n{inspect.getdoc(suite)}\n"
            yield line


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} is not installed"


if __name__ == "__main__":
    main()
