"""A stream of batches of random boxes as float32, from the first request to the last batch.

`dates` has one large chunk for each date, and a box is a window of two. zarr-python and zarrs run in the workers of
a PyTorch DataLoader, which are started beforehand; without PyTorch they are left out. tensorstore has three batches
in flight, as the loader does.
"""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks.bench import Bench, Dataset
from benchmarks.harness import OURS, Row, Trial
from benchmarks.memory import Destination
from benchmarks.peers import Peer
from benchmarks.workers import dataloader_trials
from benchmarks.workloads import Boxes
from zarr_gpu.threads import parallel_map

DATES_LAYOUT = "zstd-16M-dates"
LANES = 3
# Of each box, about this many values are kept to be checked.
CHECKED_VALUES = 61
# The model of the waiting test takes this much longer for a batch than the loader alone.
SLOWER_MODEL = 1.5


@dataclass(frozen=True)
class Stream:
    dataset: Dataset
    boxes: Boxes  # all of them
    batch_size: int

    @property
    def selections(self) -> list[tuple[slice, ...]]:
        return self.boxes.selections(self.dataset.values.shape)

    def excerpt(self, batch: Any) -> Any:
        """A view of some values of each box."""
        step = int(np.prod(self.boxes.shape)) // CHECKED_VALUES | 1
        return batch.reshape(len(batch), -1)[:, ::step]


def report(bench: Bench) -> Iterator[str]:
    streams = dict(_streams(bench))
    yield from bench.compare(_row(bench, name, stream) for name, stream in streams.items())
    if streams:
        yield f"\nOf a step, spent waiting by a model that sleeps {SLOWER_MODEL} times as long as a batch takes:\n"
    for name, stream in streams.items():
        yield f"- {name}: {_waiting_share(bench, stream):.1%}"


def _streams(bench: Bench) -> Iterator[tuple[str, Stream]]:
    dates, *field = bench.size.layouts[DATES_LAYOUT].shape
    # Few enough windows in a batch that they seldom share a date.
    rows = bench.size.crops | {"dates": Boxes(DATES_LAYOUT, (2, *field), max(1, dates // 32))}
    for name, boxes in rows.items():
        if bench.wants(name):
            every = replace(boxes, count=boxes.count * bench.size.batches)
            yield name, Stream(bench.dataset(boxes.layout), every, boxes.count)


def _row(bench: Bench, name: str, stream: Stream) -> Row:
    values, loaders = stream.dataset.values, []
    expected = np.concatenate([stream.excerpt(values[box][None]).copy() for box in stream.selections])

    def ours() -> list[Any]:
        return bench.memory.wait([stream.excerpt(batch["x"]).copy() for batch in loaders.pop()])

    def is_right(excerpts: list[Any]) -> bool:
        found = np.concatenate(
            [each.cpu() if hasattr(each, "cpu") else bench.memory.to_host(each) for each in excerpts]
        )
        return found.dtype == "float32" and np.array_equal(found, expected)

    trials = [Trial(OURS, "", ours, lambda: loaders.append(_loader(bench, stream)))]
    for peer in bench.peers:
        if peer.library == "tensorstore":
            trials.append(_overlapped_trial(bench, peer, stream))
        elif find_spec("torch"):
            location, size = stream.dataset.location, stream.batch_size
            trials += dataloader_trials(peer, location, stream.selections, size, bench.memory.device, stream.excerpt)
    return Row(name, "boxes/s", stream.boxes.count, trials, is_right)


def _loader(bench: Bench, stream: Stream) -> zarr_gpu.Loader:
    arrays = {"x": zarr_gpu.Cast(bench.open(stream.dataset.location), "float32")}
    origins = stream.boxes.origins(stream.dataset.values.shape)
    if stream.boxes.layout == DATES_LAYOUT:
        sampler = zarr_gpu.Windows(arrays, [0, 1], indices=origins[:, 0])
    else:
        sampler = zarr_gpu.Patches(arrays, stream.boxes.shape, origins=origins)
    return zarr_gpu.Loader(sampler, stream.batch_size, shuffle=False, world_size=1)


def _overlapped_trial(bench: Bench, peer: Peer, stream: Stream) -> Trial:
    memory, selections, size, arrays = bench.memory, stream.selections, stream.batch_size, []
    like = np.broadcast_to(np.zeros((), stream.dataset.values.dtype), (size, *stream.boxes.shape))
    idle = [Destination(memory, like, "float32") for _ in range(LANES)]

    def read(array: Any, first: int) -> Any:
        destination = idle.pop()
        with memory.gpu.activate() if memory.gpu else nullcontext():
            peer.read(array, selections[first : first + size], destination.host if memory.gpu else destination.array)
            batch = destination.deliver() if memory.gpu else destination.array
            excerpt = memory.wait(stream.excerpt(batch).copy())
        idle.append(destination)
        return excerpt

    def run() -> list[Any]:
        return parallel_map(partial(read, arrays.pop()), range(0, len(selections), size), LANES)

    return Trial(peer.library, peer.setting, run, lambda: arrays.append(peer.open(stream.dataset.location)))


def _waiting_share(bench: Bench, stream: Stream) -> float:
    loader, start = _loader(bench, stream), time.perf_counter()
    batches = sum(1 for _ in loader)
    step_seconds = SLOWER_MODEL * (time.perf_counter() - start) / batches
    for _ in loader:
        time.sleep(step_seconds)
    return loader.stats.waiting_share
