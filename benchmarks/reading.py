"""Rows that read a whole array or a batch of boxes, from any store."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Dataset
from benchmarks.harness import OURS, Row, Trial
from benchmarks.memory import Destination
from benchmarks.peers import Location, Peer
from benchmarks.workloads import Boxes


def whole_row(bench: Bench, name: str, dataset: Dataset) -> Row:
    destination = Destination(bench.memory, dataset.values)

    def ours(array: Any) -> Any:
        return bench.memory.wait(array.read(out=destination.array))

    def theirs(peer: Peer, array: Any) -> Any:
        peer.read(array, [...], [destination.host])
        return destination.deliver()

    trials = read_trials(bench, dataset.location, destination, ours, theirs)
    return Row(name, "GB/s", dataset.values.nbytes / 1e9, trials, destination.is_right)


def cached_row(bench: Bench, name: str, dataset: Dataset) -> Row:
    """A later epoch: an untimed read has filled the cache."""
    destination = Destination(bench.memory, dataset.values)
    array = bench.open(dataset.location).cached(2 * dataset.values.nbytes, on="device")

    def read() -> Any:
        return bench.memory.wait(array.read(out=destination.array))

    read()
    trials = [Trial(OURS, "", read, destination.poison)]
    return Row(name, "GB/s", dataset.values.nbytes / 1e9, trials, destination.is_right)


def boxes_row(bench: Bench, name: str, dataset: Dataset, boxes: Boxes) -> Row:
    """The batch comes out as float32, as a model takes it."""
    origins, selections = boxes.origins(dataset.values.shape), boxes.selections(dataset.values.shape)
    destination = Destination(bench.memory, np.stack([dataset.values[box] for box in selections]), "float32")

    def ours(array: Any) -> Any:
        return bench.memory.wait(array.read_boxes(origins, boxes.shape, out=destination.array, dtype="float32"))

    def theirs(peer: Peer, array: Any) -> Any:
        if peer.casts and not bench.memory.gpu:  # saves a pass; with a GPU it would double the upload
            peer.read(array, selections, destination.array)
            return destination.array
        peer.read(array, selections, destination.host)
        return destination.deliver()

    trials = read_trials(bench, dataset.location, destination, ours, theirs)
    return Row(name, "boxes/s", boxes.count, trials, destination.is_right)


def window_row(bench: Bench, name: str, windows: Boxes) -> Row:
    """Each window is in place, on the GPU too, before the next is asked for."""
    memory, dataset = bench.memory, bench.dataset(windows.layout)
    selections = windows.selections(dataset.values.shape)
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
    return Row(name, "us", len(selections), trials, destination.is_right)


def read_trials(
    bench: Bench,
    location: Location,
    destination: Destination,
    ours: Callable[[Any], Any],
    theirs: Callable[[Peer, Any], Any],
) -> Sequence[Trial]:
    """`ours(array)` and `theirs(peer, array)` read an array that is opened anew, untimed, before each run."""

    def trial(library: str, setting: str, open_array: Callable[[Location], Any], read: Callable[[Any], Any]) -> Trial:
        array = None

        def prepare() -> None:
            nonlocal array
            array = open_array(location)
            destination.poison()

        return Trial(library, setting, lambda: read(array), prepare)

    peers = [peer for peer in bench.peers if peer.can_open(location)]
    return [
        trial(OURS, "", bench.open, ours),
        *(trial(peer.library, peer.setting, peer.open, partial(theirs, peer)) for peer in peers),
    ]
