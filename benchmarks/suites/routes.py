"""Reads and writes of whole chunks by each route, to show how well `"auto"` chooses. Only on a GPU.

The goal is that it is never more than 20% behind the better route. Writes are without fsync.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.markdown import Table, byte_size
from benchmarks.memory import Destination, Source
from benchmarks.reading import opening_trial
from benchmarks.results import Result
from benchmarks.workloads import Layout

ROUTES = ("auto", "device", "host")
LAYOUTS = ("zstd-32K-sharded", "zstd-256K-sharded", "zstd-1M", "zstd-16M", "zstd-1M-labels", "blosc-lz4-2M-v2")
# Each size is this many doublings above the last, from one chunk to the whole array.
DOUBLINGS = 2
GOAL = 0.2

Box = tuple[slice, ...]


def _behind(result: Result) -> str:
    share = result.timings["auto"].seconds / result.timings[result.fastest(ROUTES[1:])].seconds - 1
    return f"**{share:.0%}**" if share > GOAL else f"{max(share, 0):.0%}"


TABLE = Table(ROUTES, "auto is behind by", _behind)


def cases(bench: Bench) -> Iterator[Case]:
    for name in LAYOUTS if bench.memory.gpu else ():
        layout = bench.size.layouts[name]
        for verb, make in {"read": _read_row, "write": _write_row}.items():
            for box in _boxes(layout):
                size = byte_size(math.prod(part.stop for part in box) * layout.dtype.itemsize)
                yield Case(f"{verb} {name}", size, partial(make, bench, name, box))


def _boxes(layout: Layout) -> list[Box]:
    """They start at the origin, and fill a shard before they leave it."""
    shapes = [list(layout.chunks)]
    for bound in (layout.shards or layout.chunks, layout.shape):
        for axis in reversed(range(len(bound))):
            while 2 * shapes[-1][axis] <= bound[axis]:
                shapes.append(shapes[-1].copy())
                shapes[-1][axis] *= 2
    return [tuple(map(slice, shape)) for shape in (*shapes[:-1:DOUBLINGS], shapes[-1])]


def _read_row(bench: Bench, layout: str, box: Box) -> Row:
    dataset = bench.dataset(layout)
    destination = Destination(bench.memory, dataset.values[box])

    def read(array: Any) -> Any:
        return bench.memory.wait(array.read(box, out=destination.array))

    auto, *forced = _trials(lambda route: bench.open(dataset.location, decode=route), read, destination.poison)
    auto = replace(auto, setting=bench.open(dataset.location).explain(box).route)
    return Row([auto, *forced], destination.is_right)


def _write_row(bench: Bench, layout: str, box: Box) -> Row:
    location, values = bench.empty_target(layout), np.ascontiguousarray(bench.values(layout)[box])
    source = Source(bench.memory, values)

    def write(array: Any) -> None:
        array[box] = source.array

    def open_array(route: str) -> Any:
        return bench.open(location, mode="r+", durable=False, encode=route)

    trials = _trials(open_array, write, partial(bench.empty_target, layout))
    return Row(trials, lambda _: bench.holds(location, values, box))


def _trials(open_array: Callable[[str], Any], run: Callable[[Any], Any], prepare: Callable[[], Any]) -> list[Trial]:
    return [opening_trial(route, "", partial(open_array, route), run, prepare) for route in ROUTES]
