"""zarr_gpu alone, on 8 and 80 MiB. Ten times the input should take at most ten times the time, and no more scratch.

Scratch is the most host memory that Python and NumPy held in one more run, less the result, starting from
`release_memory()`. It leaves out the codecs' own contexts and the GPU, whose scratch has a budget.
"""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.harness import Case, Row, Trial
from benchmarks.markdown import Table, byte_size, ratio
from benchmarks.memory import to_host
from benchmarks.reading import boxes_row, opening_trial, selection_row
from benchmarks.results import OURS
from benchmarks.selections import everything, mask, orthogonal, points
from benchmarks.suites.interfaces import arrays, commands, libraries
from benchmarks.workloads import SCALES
from benchmarks.writing import write_row

TABLE = Table(list(SCALES), "time", lambda result: ratio(result.speedup(["10x"], of="1x")))
BATCH_SIZE = 4


def cases(bench: Bench) -> Iterator[Case]:
    ways = {
        "whole read": partial(selection_row, everything),
        "oindex read": partial(selection_row, orthogonal),
        "vindex read": partial(selection_row, points),
        "mask read": partial(selection_row, mask),
        "read_boxes": lambda bench, layout: boxes_row(bench, bench.dataset(layout), arrays.small_boxes(bench, layout)),
        "whole write": write_row,
        **{name: make for name, make in arrays.WAYS.items() if name != "one element"},
        "loader": _loader_row,
        "map_blocks": _map_blocks_row,
        **libraries.installed_ways(),
        **{name: commands.WAYS[name] for name in ("zarr-gpu verify", "zarr-gpu copy")},
    }
    for name, make in ways.items():
        yield Case(name, "", partial(_row, bench, make))


def _row(bench: Bench, make: Callable[[Bench, str], Row]) -> Row:
    """Our trials of the two rows, whose runs return their own checks."""

    def scaled(scale: str) -> Trial:
        row = make(bench, scale)
        (ours,) = (trial for trial in row.trials if trial.library == OURS)
        scratch = cache(lambda: f"{byte_size(scratch_bytes(ours))} of scratch")
        return Trial(scale, "", lambda: partial(row.is_right, ours.run()), ours.prepare, scratch)

    return Row([scaled(scale) for scale in SCALES], lambda check: check())


def scratch_bytes(trial: Trial) -> int:
    trial.prepare()
    zarr_gpu.release_memory()
    tracemalloc.start()
    try:
        _result = trial.run()
        zarr_gpu.release_memory()
        result_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes - result_bytes


def _loader_row(bench: Bench, layout: str) -> Row:
    """One shuffled epoch over the planes, with a buffer of eight chunks' planes, so that none is decoded twice."""
    dataset = bench.dataset(layout)
    planes = np.arange(len(dataset.values))

    def make_loader() -> zarr_gpu.Loader:
        rows = zarr_gpu.Rows(
            {"x": bench.open(dataset.location), "plane": planes}, buffer_bytes=4 * bench.values("1x").nbytes
        )
        return zarr_gpu.Loader(rows, BATCH_SIZE, shuffle=True, world_size=1)

    def epoch(loader: zarr_gpu.Loader) -> list[Any]:
        return [(to_host(batch["plane"]).copy(), to_host(batch["x"][:, -1].copy())) for batch in loader]

    def is_right(batches: list[Any]) -> bool:
        order, last_lines = map(np.concatenate, zip(*batches, strict=True))
        return np.array_equal(np.sort(order), planes) and np.array_equal(last_lines, dataset.values[order, -1])

    return Row([opening_trial(OURS, "", make_loader, epoch)], is_right)


def _map_blocks_row(bench: Bench, layout: str) -> Row:
    dataset = bench.dataset(layout)

    def run() -> None:
        zarr_gpu.map_blocks(lambda block: block + 1, bench.open(dataset.location), bench.target.url, 1, durable=False)

    return Row([Trial(OURS, "", run, bench.clear_target)], lambda _: bench.holds(bench.target, dataset.values + 1))
