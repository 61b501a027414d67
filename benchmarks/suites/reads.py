"""Whole arrays, from the page cache. GB/s counts decoded bytes."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.reading import whole_row
from benchmarks.workloads import WHOLE_READS


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(whole_row(bench, name, bench.dataset(name)) for name in WHOLE_READS if bench.wants(name))
