"""Whole arrays, into new stores, with each store's compression ratio.

With a GPU the values start there, and the peers copy them to pinned memory first. zarr-python and zarrs cannot
fsync, so in those rows the benchmark does it for them, once they have written everything.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.harness import Case
from benchmarks.writing import write_row

LAYOUTS = ("zstd-64K-sharded", "zstd-1M", "blosc-lz4-2M-v2")


def cases(bench: Bench) -> Iterator[Case]:
    for layout in LAYOUTS:
        for variant, durable in {"no fsync": False, "fsync": True}.items():
            yield Case(layout, variant, partial(write_row, bench, layout, durable))
