"""Whole arrays, from the page cache. GB/s counts decoded bytes.

The cached row reads stored chunks that `a.cached` has kept on the device, or in host memory without a GPU.
"""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.harness import Row
from benchmarks.reading import cached_row, whole_row
from benchmarks.workloads import WHOLE_READS

CACHED_LAYOUT = "zstd-256K-sharded"


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(_rows(bench))


def _rows(bench: Bench) -> Iterator[Row]:
    yield from (whole_row(bench, name, bench.dataset(name)) for name in WHOLE_READS if bench.wants(name))
    if bench.wants(name := f"{CACHED_LAYOUT}, cached on the {'device' if bench.memory.gpu else 'host'}"):
        yield cached_row(bench, name, bench.dataset(CACHED_LAYOUT))
