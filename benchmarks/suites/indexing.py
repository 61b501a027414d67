"""Index arrays and masks. Each library makes its own result; with a GPU the peers upload theirs from pinned memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Dataset
from benchmarks.harness import Row
from benchmarks.memory import Destination
from benchmarks.peers import Peer
from benchmarks.reading import read_trials

VOLUME, TABLE = "zstd-256K-sharded", "zstd-64K-table"


def report(bench: Bench) -> Iterator[str]:
    cases = {
        f"{bench.size.points:,} random points": _points,
        f"{bench.size.rows:,} random rows": _rows,
        "orthogonal, a quarter of each axis": _orthogonal,
        "mask, one element in 1,000": _mask,
    }
    return bench.compare(
        case(bench, name, np.random.default_rng(0)) for name, case in cases.items() if bench.wants(name)
    )


def _points(bench: Bench, name: str, rng: np.random.Generator) -> Row:
    dataset = bench.dataset(VOLUME)
    key = tuple(rng.integers(0, size, bench.size.points) for size in dataset.values.shape)
    return _row(bench, name, dataset, "vindex", key, dataset.values[key])


def _rows(bench: Bench, name: str, rng: np.random.Generator) -> Row:
    dataset = bench.dataset(TABLE)
    rows = rng.integers(0, len(dataset.values), bench.size.rows)
    return _row(bench, name, dataset, "oindex", (rows, slice(None)), dataset.values[rows])


def _orthogonal(bench: Bench, name: str, rng: np.random.Generator) -> Row:
    dataset = bench.dataset(VOLUME)
    key = tuple(np.sort(rng.choice(size, size // 4, replace=False)) for size in dataset.values.shape)
    return _row(bench, name, dataset, "oindex", key, dataset.values[np.ix_(*key)])


def _mask(bench: Bench, name: str, rng: np.random.Generator) -> Row:
    dataset = bench.dataset(VOLUME)
    mask = np.zeros(dataset.values.shape, bool)
    mask.flat[rng.integers(0, mask.size, mask.size // 1000)] = True
    return _row(bench, name, dataset, "vindex", mask, dataset.values[mask])


def _row(bench: Bench, name: str, dataset: Dataset, indexer: str, key: Any, expected: np.ndarray) -> Row:
    destination = Destination(bench.memory, expected)

    def ours(array: Any) -> Any:
        return bench.memory.wait(getattr(array, indexer)[key])

    def theirs(peer: Peer, array: Any) -> Any:
        values = peer.index(array, indexer, key)
        if not bench.memory.gpu:
            return values
        destination.host[...] = values
        return destination.deliver()

    return Row(name, "ms", 1, read_trials(bench, dataset.location, destination, ours, theirs), destination.is_right)
