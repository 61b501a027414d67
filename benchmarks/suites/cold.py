"""Reads of files that have been dropped from the page cache. Their ceiling is the disk's own rate."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, Dataset, stored_files
from benchmarks.harness import Case, Row, Trial
from benchmarks.reading import boxes_row, whole_row
from benchmarks.results import OURS
from zarr_gpu.threads import parallel_map

LAYOUTS = ("zstd-64K-sharded", "zstd-1M", "blosc-lz4-2M-v2")
CROPS = ("crops-3d", "crops-2d", "blosc-crops")
# Enough to keep any disk's queue full.
_DISK_THREADS = 32


def cases(bench: Bench) -> Iterator[Case]:
    if not hasattr(os, "posix_fadvise"):
        return
    for layout in LAYOUTS:
        yield Case(layout, "", partial(_cold_row, bench, layout, whole_row))
    for name in CROPS:
        boxes = bench.size.crops[name]
        yield Case(name, "", partial(_cold_row, bench, boxes.layout, partial(boxes_row, boxes=boxes)))
    yield Case(f"the disk alone, on {LAYOUTS[-1]}", "", partial(_cold_row, bench, LAYOUTS[-1], _disk_row))


def _cold_row(bench: Bench, layout: str, make: Callable[[Bench, Dataset], Row]) -> Row:
    dataset = bench.dataset(layout)
    row, paths = make(bench, dataset), list(stored_files(dataset.location).values())

    def cold(trial: Trial) -> Trial:
        return replace(trial, prepare=lambda: (trial.prepare(), _drop(paths)))

    return replace(row, trials=[cold(trial) for trial in row.trials])


def _drop(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_row(bench: Bench, dataset: Dataset) -> Row:
    """Only reads the files. Like the other rows, it counts the bytes that they would decode to."""
    buffers = {path: np.ones(path.stat().st_size, np.uint8) for path in stored_files(dataset.location).values()}

    def read(path: Path) -> bool:
        with path.open("rb", buffering=0) as file:
            return file.readinto(buffers[path]) == len(buffers[path])

    trial = Trial(OURS, "", lambda: parallel_map(read, list(buffers), _DISK_THREADS))
    return Row([trial], all, "GB/s", dataset.values.nbytes / 1e9)
