"""Rows that write: a whole array, a selection, or more at its end. With a GPU the values start there."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench, stored_bytes
from benchmarks.harness import Row, Trial
from benchmarks.memory import Source
from benchmarks.peers import Location, Peer, indexed
from benchmarks.reading import opening_trial
from benchmarks.results import OURS
from benchmarks.selections import Selector


def write_row(bench: Bench, layout: str, durable: bool = False) -> Row:
    values, location = bench.values(layout), bench.empty_target(layout)
    source = Source(bench.memory, values)

    def ours(array: Any) -> None:
        array[...] = source.array

    def theirs(peer: Peer, array: Any) -> None:
        peer.assign(array, "", ..., source.fetch())
        if durable:
            peer.flush(location)

    def ratio() -> str:
        return f"ratio {values.nbytes / stored_bytes(location):.2f}"

    trials = _trials(bench, location, ours, theirs, partial(bench.empty_target, layout), durable)
    trials = [replace(trial, remark=ratio) for trial in trials]
    return Row(trials, lambda _: bench.holds(location, values), "GB/s", values.nbytes / 1e9)


def assignment_row(select: Selector, bench: Bench, layout: str) -> Row:
    """Into an array that is full already."""
    expected = bench.values(layout).copy()
    selection = select(expected.shape)
    expected[selection.numpy_key] += 1
    source = Source(bench.memory, expected[selection.numpy_key].copy())

    def ours(array: Any) -> None:
        indexed(array, selection.indexer)[selection.key] = source.array

    def theirs(peer: Peer, array: Any) -> None:
        peer.assign(array, selection.indexer, selection.key, source.fetch())

    return _change_row(bench, layout, ours, theirs, expected)


def append_row(bench: Bench, layout: str) -> Row:
    """Doubles the array."""
    values = bench.values(layout)
    source = Source(bench.memory, values + 1)

    def theirs(peer: Peer, array: Any) -> None:
        peer.append(array, source.fetch())

    return _change_row(bench, layout, lambda array: array.append(source.array), theirs, np.vstack([values, values + 1]))


def _change_row(
    bench: Bench, layout: str, ours: Callable[[Any], Any], theirs: Callable[[Peer, Any], Any], expected: np.ndarray
) -> Row:
    original = bench.dataset(layout).location
    location = replace(original, url=bench.target.url)

    def restore() -> None:
        bench.clear_target()
        shutil.copytree(original.url, location.url)

    return Row(_trials(bench, location, ours, theirs, restore, False), lambda _: bench.holds(location, expected))


def _trials(
    bench: Bench,
    location: Location,
    ours: Callable[[Any], Any],
    theirs: Callable[[Peer, Any], Any],
    prepare: Callable[[], Any],
    durable: bool,
) -> list[Trial]:
    trials = [opening_trial(OURS, "", partial(bench.open, location, mode="r+", durable=durable), ours, prepare)]
    for peer in bench.peers_for(location):
        open_array = partial(peer.open, location, writable=True, durable=durable)
        trials.append(opening_trial(peer.library, peer.setting, open_array, partial(theirs, peer), prepare))
    return trials
