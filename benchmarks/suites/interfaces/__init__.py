"""A tiny array (32 KiB in four chunks) and a large one (32 MiB in chunks of 256 KiB) through each other way in.

Writes are without fsync, except that of `zarr-gpu copy`. Commands run in this process, and the last rows in a new one.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.harness import Case
from benchmarks.suites.interfaces import arrays, commands, libraries, stores
from benchmarks.workloads import INPUTS


def cases(bench: Bench) -> Iterator[Case]:
    for name, make in (arrays.WAYS | libraries.installed_ways() | stores.WAYS | commands.WAYS).items():
        for layout in INPUTS:
            yield Case(name, layout, partial(make, bench, layout))
    for name, make_row in commands.PROCESSES.items():
        yield Case(name, "new process", partial(make_row, bench))
