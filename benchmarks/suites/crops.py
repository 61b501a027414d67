"""Batches of random boxes as float32, one batch at a time, and the latency of one small window."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row
from benchmarks.reading import boxes_row, one_by_one_row


def cases(bench: Bench) -> Iterator[Case]:
    for name, boxes in bench.size.crops.items():
        yield Case(name, "", lambda boxes=boxes: boxes_row(bench, bench.dataset(boxes.layout), boxes))
    yield Case("window", "", lambda: _window_row(bench))


def _window_row(bench: Bench) -> Row:
    dataset = bench.dataset(bench.size.window.layout)
    return one_by_one_row(bench, dataset, bench.size.window.selections(dataset.values.shape))
