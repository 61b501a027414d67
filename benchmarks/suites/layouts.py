"""Shapes, types and layouts far from the usual ones: a whole read, one small read, and a whole write without fsync."""

import math
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.harness import Row
from benchmarks.reading import whole_row, window_row
from benchmarks.workloads import ODD_LAYOUTS, Boxes
from benchmarks.writing import write_row

# A small read is this long on each axis, and a run makes as many as decode about `RUN_BYTES`.
SIDE = 4
RUN_BYTES = 16 << 20


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(_rows(bench))


def _rows(bench: Bench) -> Iterator[Row]:
    for layout in ODD_LAYOUTS:
        if bench.wants(name := f"{layout}, whole read"):
            yield whole_row(bench, name, bench.dataset(layout))
        if bench.wants(name := f"{layout}, small read"):
            yield window_row(bench, name, _small_boxes(bench, layout))
        if bench.wants(name := f"{layout}, write"):
            yield write_row(bench, name, layout, durable=False)


def _small_boxes(bench: Bench, layout: str) -> Boxes:
    chunks = bench.size.layouts[layout].chunks
    count = min(bench.size.window.count // 2, RUN_BYTES // (math.prod(chunks) * bench.values(layout).itemsize))
    return Boxes(layout, tuple(min(SIDE, length) for length in chunks), max(1, count))
