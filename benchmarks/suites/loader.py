"""A stream of batches of random boxes as float32, from the first request to the last batch.

`dates` has one large chunk for each date, and a box is a window of two. Each peer has three batches in flight on
threads, as the loader does, and reuses their arrays. With PyTorch, zarr-python and zarrs also run in the workers of a
DataLoader, which are started beforehand. The waiting share is that of a step of a model that sleeps 1.5 times as long
as a batch takes.

The rows that count samples have the samplers' other features: weights, a foreground mask, reflected padding and packed
xarray variables. Their peer is a DataLoader that reads one sample at a time. Start-up runs from making the sampler to
the first batch.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import zarr_gpu
from benchmarks import samplers
from benchmarks.bench import Bench, Dataset
from benchmarks.harness import Case, Row, Trial
from benchmarks.memory import Destination, to_host
from benchmarks.peers import Peer, ZarrPython
from benchmarks.reading import opening_trial, read_batch
from benchmarks.results import OURS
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


def cases(bench: Bench) -> Iterator[Case]:
    dates, *field = bench.size.layouts[DATES_LAYOUT].shape
    # Few enough windows in a batch that they seldom share a date.
    batches = bench.size.crops | {"dates": Boxes(DATES_LAYOUT, (2, *field), max(1, dates // 32))}
    for name, batch in batches.items():
        yield Case(name, "", partial(_row, bench, batch))
    yield from samplers.cases(bench)


def _row(bench: Bench, batch: Boxes) -> Row:
    stream = Stream(bench.dataset(batch.layout), replace(batch, count=batch.count * bench.size.batches), batch.count)
    location, values = stream.dataset.location, stream.dataset.values
    expected = np.concatenate([stream.excerpt(values[box][None]).copy() for box in stream.selections])

    peer_boxes = batch.count * min(bench.size.peer_batches, bench.size.batches)

    def ours(loader: zarr_gpu.Loader) -> list[Any]:
        excerpts = [stream.excerpt(batch["x"]).copy() for batch in loader]
        assert len(excerpts) == bench.size.batches
        return bench.memory.wait(excerpts)

    def is_right(excerpts: list[Any]) -> bool:
        found = np.concatenate([each.cpu() if hasattr(each, "cpu") else to_host(each) for each in excerpts])
        wanted = expected if len(found) == len(expected) else expected[:peer_boxes]
        return found.dtype == "float32" and np.array_equal(found, wanted)

    waiting = cache(lambda: f"waiting share {_waiting_share(bench, stream):.1%}")
    trials = [replace(opening_trial(OURS, "", partial(_loader, bench, stream), ours), remark=waiting)]
    for peer in bench.peers_for(location):
        trials.append(_threaded_trial(bench, peer, stream, peer_boxes))
        if bench.size.dataloaders and isinstance(peer, ZarrPython) and find_spec("torch"):
            device = bench.memory.device
            trials += dataloader_trials(peer, location, stream.selections, batch.count, device, stream.excerpt)
    return Row(trials, is_right, "boxes/s", stream.boxes.count)


def _loader(bench: Bench, stream: Stream) -> zarr_gpu.Loader:
    arrays = {"x": zarr_gpu.Cast(bench.open(stream.dataset.location), "float32")}
    origins = stream.boxes.origins(stream.dataset.values.shape)
    if stream.boxes.layout == DATES_LAYOUT:
        sampler = zarr_gpu.Windows(arrays, [0, 1], indices=origins[:, 0])
    else:
        sampler = zarr_gpu.Patches(arrays, stream.boxes.shape, origins=origins)
    return zarr_gpu.Loader(sampler, stream.batch_size, shuffle=False, world_size=1)


def _threaded_trial(bench: Bench, peer: Peer, stream: Stream, box_count: int) -> Trial:
    memory, selections, size = bench.memory, stream.selections[:box_count], stream.batch_size
    like = np.broadcast_to(np.zeros((), stream.dataset.values.dtype), (size, *stream.boxes.shape))
    destinations = [Destination(memory, like, "float32") for _ in range(LANES)]

    def open_lanes() -> list[tuple[Destination, Any]]:
        """With one handle, tensorstore shares chunks between batches, which meet only in a small array."""
        return [(destination, peer.open(stream.dataset.location)) for destination in destinations]

    def read(idle: list[tuple[Destination, Any]], first: int) -> Any:
        destination, array = idle.pop()
        with memory.activate():
            batch = read_batch(bench, selections[first : first + size], destination, peer, array)
            excerpt = memory.wait(stream.excerpt(batch).copy())
        idle.append((destination, array))
        return excerpt

    def run(lanes: list[tuple[Destination, Any]]) -> list[Any]:
        return parallel_map(partial(read, lanes), range(0, len(selections), size), LANES)

    return replace(opening_trial(peer.library, peer.setting, open_lanes, run), share=box_count / stream.boxes.count)


def _waiting_share(bench: Bench, stream: Stream) -> float:
    loader, start = _loader(bench, stream), time.perf_counter()
    batches = sum(1 for _ in loader)
    step_seconds = SLOWER_MODEL * (time.perf_counter() - start) / batches
    for _ in loader:
        time.sleep(step_seconds)
    return loader.stats.waiting_share
