"""Shapes, types and layouts far from the usual ones: a whole read, one small read, and a whole write without fsync.

zarr-python and zarrs would take minutes over 100,000 files, so only tensorstore, batched, does those whole.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row
from benchmarks.reading import one_by_one_row, whole_row
from benchmarks.results import OURS
from benchmarks.workloads import MANY_FILES, ODD_LAYOUTS, Boxes
from benchmarks.writing import write_row

# A small read is this long on each axis, and a run makes as many as decode about `RUN_BYTES`.
SIDE = 4
RUN_BYTES = 16 << 20


def cases(bench: Bench) -> Iterator[Case]:
    for layout in ODD_LAYOUTS:
        yield Case(layout, "whole read", partial(_whole, _read_row, bench, layout))
        yield Case(layout, "small read", partial(_small_row, bench, layout))
        yield Case(layout, "write", partial(_whole, write_row, bench, layout))


def _whole(make: Callable[[Bench, str], Row], bench: Bench, layout: str) -> Row:
    row = make(bench, layout)
    if layout != MANY_FILES:
        return row
    return replace(row, trials=[trial for trial in row.trials if trial.library == OURS or trial.setting == "batched"])


def _read_row(bench: Bench, layout: str) -> Row:
    return whole_row(bench, bench.dataset(layout))


def _small_row(bench: Bench, layout: str) -> Row:
    dataset, chunks = bench.dataset(layout), bench.size.layouts[layout].chunks
    count = min(bench.size.window.count // 2, RUN_BYTES // (math.prod(chunks) * dataset.values.itemsize))
    boxes = Boxes(layout, tuple(min(SIDE, length) for length in chunks), max(1, count))
    return one_by_one_row(bench, dataset, boxes.selections(dataset.values.shape))
