"""Batches of random boxes as float32, one batch at a time, and the latency of one small window."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import Row
from benchmarks.memory import Destination
from benchmarks.peers import Peer
from benchmarks.reading import boxes_row, read_trials


def report(bench: Bench) -> Iterator[str]:
    return bench.compare(_rows(bench))


def _rows(bench: Bench) -> Iterator[Row]:
    for name, boxes in bench.size.crops.items():
        if bench.wants(name):
            yield boxes_row(bench, name, bench.dataset(boxes.layout), boxes)
    if bench.wants("window"):
        yield _window_row(bench)


def _window_row(bench: Bench) -> Row:
    """Each window is in place, on the GPU too, before the next is asked for."""
    memory, dataset = bench.memory, bench.dataset(bench.size.window.layout)
    selections = bench.size.window.selections(dataset.values.shape)
    destination = Destination(memory, np.stack([dataset.values[window] for window in selections]))
    outs = [destination.array[number] for number in range(len(selections))]

    def ours(array: Any) -> Any:
        for selection, out in zip(selections, outs, strict=True):
            memory.wait(array.read(selection, out=out))
        return destination.array

    def theirs(peer: Peer, array: Any) -> Any:
        for selection, host, out in zip(selections, destination.host, outs, strict=True):
            peer.read(array, [selection], [host])
            if memory.gpu:
                memory.upload(host, out)
                memory.wait()
        return destination.array

    trials = read_trials(bench, dataset.location, destination, ours, theirs)
    return Row("window", "us", len(selections), trials, destination.is_right)
