"""Whole arrays, from the page cache. GB/s counts decoded bytes.

The cached row reads stored chunks that `a.cached` has kept on the device, or in host memory without a GPU.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.memory import Destination
from benchmarks.reading import whole_row
from benchmarks.results import OURS
from benchmarks.workloads import WHOLE_READS

CACHED_LAYOUT = "zstd-256K-sharded"


def cases(bench: Bench) -> Iterator[Case]:
    for layout in WHOLE_READS:
        yield Case(layout, "", lambda layout=layout: whole_row(bench, bench.dataset(layout)))
    yield Case(f"{CACHED_LAYOUT}, cached", "", lambda: _cached_row(bench))


def _cached_row(bench: Bench) -> Row:
    """A later epoch: an untimed read has filled the cache."""
    dataset = bench.dataset(CACHED_LAYOUT)
    destination = Destination(bench.memory, dataset.values)
    array = bench.open(dataset.location).cached(2 * dataset.values.nbytes, on="device")

    def read() -> Any:
        return bench.memory.wait(array.read(out=destination.array))

    read()
    return Row([Trial(OURS, "", read, destination.poison)], destination.is_right, "GB/s", dataset.values.nbytes / 1e9)
