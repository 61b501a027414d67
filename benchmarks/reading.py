"""Rows that read: a whole array, a batch of boxes, single windows or a selection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Dataset
from benchmarks.harness import Row, Trial
from benchmarks.memory import Destination
from benchmarks.peers import Location, Peer, indexed
from benchmarks.results import OURS
from benchmarks.selections import Selector
from benchmarks.workloads import Boxes


def whole_row(bench: Bench, dataset: Dataset) -> Row:
    destination = Destination(bench.memory, dataset.values)

    def ours(array: Any) -> Any:
        return bench.memory.wait(array.read(out=destination.array))

    def theirs(peer: Peer, array: Any) -> Any:
        peer.read(array, [...], [destination.host])
        return destination.deliver()

    trials = read_trials(bench, dataset.location, ours, theirs, destination.poison)
    return Row(trials, destination.is_right, "GB/s", dataset.values.nbytes / 1e9)


def boxes_row(bench: Bench, dataset: Dataset, boxes: Boxes) -> Row:
    """The batch comes out as float32, as a model takes it."""
    origins, selections = boxes.origins(dataset.values.shape), boxes.selections(dataset.values.shape)
    destination = Destination(bench.memory, np.stack([dataset.values[box] for box in selections]), "float32")

    def ours(array: Any) -> Any:
        return bench.memory.wait(array.read_boxes(origins, boxes.shape, out=destination.array, dtype="float32"))

    theirs = partial(read_batch, bench, selections, destination)
    trials = read_trials(bench, dataset.location, ours, theirs, destination.poison)
    return Row(trials, destination.is_right, "boxes/s", boxes.count)


def read_batch(bench: Bench, selections: Sequence[Any], destination: Destination, peer: Peer, array: Any) -> Any:
    if peer.casts and not bench.memory.gpu:  # saves a pass; with a GPU it would double the upload
        peer.read(array, selections, destination.array)
        return destination.array
    peer.read(array, selections, destination.host)
    return destination.deliver()


def one_by_one_row(bench: Bench, dataset: Dataset, keys: Sequence[Any]) -> Row:
    """The time of `array[key]`. Each result is in place, on the GPU too, before the next is asked for."""
    memory = bench.memory

    def ours(array: Any) -> list[Any]:
        return [memory.wait(array[key]) for key in keys]

    def theirs(peer: Peer, array: Any) -> list[Any]:
        return [memory.from_host(peer.index(array, "", key)) for key in keys]

    return Row(read_trials(bench, dataset.location, ours, theirs), each_is_right(bench, dataset, keys), "s", len(keys))


def each_is_right(bench: Bench, dataset: Dataset, keys: Sequence[Any]) -> Callable[[Any], bool]:
    return lambda found: all(
        bench.memory.equal(values, dataset.values[key]) for values, key in zip(found, keys, strict=True)
    )


def selection_row(select: Selector, bench: Bench, layout: str) -> Row:
    """Each library makes its own result."""
    memory, dataset = bench.memory, bench.dataset(layout)
    selection = select(dataset.values.shape)

    def ours(array: Any) -> Any:
        return memory.wait(indexed(array, selection.indexer)[selection.key])

    def theirs(peer: Peer, array: Any) -> Any:
        return memory.from_host(peer.index(array, selection.indexer, selection.key))

    trials = read_trials(bench, dataset.location, ours, theirs)
    return Row(trials, partial(memory.equal, expected=dataset.values[selection.numpy_key]))


def read_trials(
    bench: Bench,
    location: Location,
    ours: Callable[[Any], Any],
    theirs: Callable[[Peer, Any], Any],
    prepare: Callable[[], None] = lambda: None,
) -> list[Trial]:
    """`ours(array)` and `theirs(peer, array)` read the array at `location`."""
    return [
        opening_trial(OURS, "", partial(bench.open, location), ours, prepare),
        *(
            opening_trial(peer.library, peer.setting, partial(peer.open, location), partial(theirs, peer), prepare)
            for peer in bench.peers_for(location)
        ),
    ]


def opening_trial(
    library: str,
    setting: str,
    open_array: Callable[[], Any],
    run: Callable[[Any], Any],
    prepare: Callable[[], Any] = lambda: None,
) -> Trial:
    """`run` gets an array that is opened anew, untimed, after `prepare`."""
    array = None

    def prepare_and_open() -> None:
        nonlocal array
        prepare()
        array = open_array()

    return Trial(library, setting, lambda: run(array), prepare_and_open)
