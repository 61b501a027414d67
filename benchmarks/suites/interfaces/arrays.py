"""An array's own ways in."""

from functools import partial
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench
from benchmarks.harness import Row
from benchmarks.peers import Peer
from benchmarks.reading import each_is_right, one_by_one_row, read_trials, selection_row
from benchmarks.selections import mask, orthogonal, points, strided
from benchmarks.workloads import Boxes
from benchmarks.writing import append_row, assignment_row

ELEMENTS = 20


def _element_row(bench: Bench, layout: str) -> Row:
    dataset = bench.dataset(layout)
    origins = Boxes(layout, (1, 1, 1), ELEMENTS).origins(dataset.values.shape)
    return one_by_one_row(bench, dataset, list(map(tuple, origins.tolist())))


def small_boxes(bench: Bench, layout: str) -> Boxes:
    """One for each chunk, and a sixty-fourth of its size."""
    shape, chunks = bench.size.layouts[layout].shape, bench.size.layouts[layout].chunks
    return Boxes(layout, tuple(length // 4 for length in chunks), int(np.prod(shape) // np.prod(chunks)))


def _read_many_row(bench: Bench, layout: str) -> Row:
    memory, dataset, boxes = bench.memory, bench.dataset(layout), small_boxes(bench, layout)
    selections = boxes.selections(dataset.values.shape)

    def ours(array: Any) -> Any:
        return memory.wait(zarr_gpu.read_many([(array, selection) for selection in selections]))

    def theirs(peer: Peer, array: Any) -> Any:
        outs = np.empty((boxes.count, *boxes.shape), dataset.values.dtype)
        peer.read(array, selections, outs)
        return memory.from_host(outs)

    return Row(read_trials(bench, dataset.location, ours, theirs), each_is_right(bench, dataset, selections))


WAYS = {
    "one element": _element_row,
    "strided read": partial(selection_row, strided),
    "read_many": _read_many_row,
    "strided write": partial(assignment_row, strided),
    "oindex write": partial(assignment_row, orthogonal),
    "vindex write": partial(assignment_row, points),
    "mask write": partial(assignment_row, mask),
    "append": append_row,
}
