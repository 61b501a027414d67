"""Batches of random boxes as float32, one batch at a time, and the latency of one small window."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.harness import Row
from benchmarks.reading import boxes_row, window_row


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(_rows(bench))


def _rows(bench: Bench) -> Iterator[Row]:
    for name, boxes in bench.size.crops.items():
        if bench.wants(name):
            yield boxes_row(bench, name, bench.dataset(boxes.layout), boxes)
    if bench.wants("window"):
        yield window_row(bench, "window", bench.size.window)
