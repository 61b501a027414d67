"""Whole arrays, into new stores, with each store's compression ratio.

With a GPU the values start there, and the peers copy them to pinned memory first. zarr-python and zarrs cannot
fsync, so in those rows the benchmark does it for them, once they have written everything.
"""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.writing import write_row

LAYOUTS = ("zstd-64K-sharded", "zstd-1M", "blosc-lz4-2M-v2")


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(
        write_row(bench, name, layout, durable)
        for layout in LAYOUTS
        for durable in (False, True)
        if bench.wants(name := f"write {layout}, {'fsync' if durable else 'no fsync'}")
    )
