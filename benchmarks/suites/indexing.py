"""Index arrays and masks. Each library makes its own result; with a GPU the peers upload theirs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.bench import Bench
from benchmarks.fields import Shape
from benchmarks.harness import Case
from benchmarks.reading import selection_row
from benchmarks.selections import Selection, mask, orthogonal, points

VOLUME, ROWS = "zstd-256K-sharded", "zstd-64K-table"


def cases(bench: Bench) -> Iterator[Case]:
    size = bench.size
    for name, select, layout in (
        (f"{size.points:,} random points", partial(points, count=size.points), VOLUME),
        (f"{size.rows:,} random rows", partial(_rows, count=size.rows), ROWS),
        ("orthogonal, 1 in 4 of each axis", orthogonal, VOLUME),
        ("mask, 1 element in 1,000", mask, VOLUME),
    ):
        yield Case(name, "", partial(selection_row, select, bench, layout))


def _rows(shape: Shape, count: int) -> Selection:
    rows = np.random.default_rng(0).integers(0, shape[0], count)
    return Selection("oindex", (rows, slice(None)), rows)
