"""Planes and thin crops of deep chunks, one at a time, at random places."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row
from benchmarks.reading import one_by_one_row
from benchmarks.workloads import DEEP_CHUNKS, Boxes

_READS = 8


def cases(bench: Bench) -> Iterator[Case]:
    for layout in DEEP_CHUNKS:
        *outer, height, width = bench.size.layouts[layout].shape
        plane, crop = (*[1] * len(outer), height, width), (*[1] * len(outer[1:]), 4, height // 2, width // 2)
        yield Case(layout, "plane", partial(_row, bench, Boxes(layout, plane, _READS)))
        yield Case(layout, "thin crop", partial(_row, bench, Boxes(layout, crop, _READS)))


def _row(bench: Bench, boxes: Boxes) -> Row:
    dataset = bench.dataset(boxes.layout)
    return one_by_one_row(bench, dataset, boxes.selections(dataset.values.shape))
