"""Runs work on a GPU in waves under the memory budget, a few at a time so that their stages overlap."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table, Values
from zarr_gpu.threads import Task, blocking, check_cancelled, sharer_count
from zarr_gpu.tuning import tuning

# Each wave costs the host 1 to 3 ms. So waves grow up to this many times, while each lane still gets this many.
MOST_GROWTH, WAVES_PER_LANE = 3, 2
# One wave is fetched while one crosses the bus and one is decoded.
LANES = 3
# What a wave's small tables take beyond their rows, each being padded and aligned.
_FIXED_BYTES = 64 * KiB


class Costs(NamedTuple):
    """The sizes of some work, with a row for each unit that no wave divides."""

    decoded_bytes: Table
    device_bytes: Table
    pinned_bytes: Table

    @staticmethod
    def joined(parts: Sequence["Costs"]) -> "Costs":
        return parts[0] if len(parts) == 1 else Costs(*np.concatenate(parts, axis=1))

    def summed(self, firsts: Table) -> "Costs":
        """The costs of larger units, which start at these rows."""
        return Costs(*(np.add.reduceat(column, firsts) for column in self))

    def weights(self, gpu: Gpu, scale: int) -> Values:
        """Each unit's share of a full wave, which is `scale` times the usual size if the budget allows."""
        limits = _limits(gpu, int(self.device_bytes.sum()))
        device_bytes, pinned_bytes = (max(limit // LANES - _FIXED_BYTES, 1) for limit in limits)
        # Where other reads run beside this one, their waves fill the gaps.
        enough_waves = LANES * WAVES_PER_LANE if sharer_count() == 1 else 1
        even_bytes = max(tuning.wave_bytes, int(self.decoded_bytes.sum()) / enough_waves)
        shares = self.decoded_bytes / (scale * min(even_bytes, tuning.wave_bytes * MOST_GROWTH))
        np.maximum(shares, self.device_bytes / device_bytes, out=shares)
        return np.maximum(shares, self.pinned_bytes / pinned_bytes, out=shares)


def _limits(gpu: Gpu | None, device_bytes: int) -> budget.Sizes:
    """The device and pinned bytes to plan with, for work that takes this much in all."""
    return budget.limits(gpu, device_bytes + _FIXED_BYTES)


def fits(gpu: Gpu | None, device_bytes: int, pinned_bytes: int) -> bool:
    """Whether one unit is within the budget when it has all of it."""
    device_limit, pinned_limit = _limits(gpu, device_bytes)
    return device_bytes + _FIXED_BYTES <= device_limit and pinned_bytes + _FIXED_BYTES <= pinned_limit


class WaveScheduler:
    """Cuts units of work into waves, and leases a workspace to each in order. Reads and writes both run on it.

    `run(work, begin, end)` does the device's part of a wave and waits for it. If memory runs out there, it is called
    again for each half. It may return a last step, which runs once, while the workspace is still held. Units for which
    the GPU has no room even one at a time go to `run_on_host(begin, end)`; without that, `MemoryError` is raised.
    `scale` asks for waves of so many times the usual size.
    """

    def __init__(
        self,
        gpu: Gpu,
        costs: Costs,
        run: Callable[[Workspace, int, int], Task | None],
        run_on_host: Callable[[int, int], None] | None = None,
        scale: int = 1,
    ) -> None:
        self._gpu, self._costs, self._run = gpu, costs, run
        # A bound method here would form a cycle, which would keep a read's result until the collector runs.
        self._run_on_host = run_on_host or partial(_give_up, gpu)
        weights = costs.weights(gpu, scale)
        self._weight_before = np.append(0, weights.cumsum())
        count = max(math.ceil(self._weight_before[-1] - 1e-9), 1)
        #: How many threads should run the tasks.
        self.lanes = min(LANES, count)
        # A wave's weight. Waves are equal, rather than full ones and a small one that costs nearly as much time.
        self._limit = min(1.0, self._weight_before[-1] / count + weights.max())

    def tasks(self) -> Iterator[Task]:
        """Cut the waves, and yield a task for each with its lease.

        Leases are taken in order, or a wave that waits for the one before it could hold that one's memory.
        """
        begin, count = 0, len(self._costs.decoded_bytes)
        running: list[threading.Event] = []
        while begin < count:
            reach = self._weight_before.searchsorted(self._weight_before[begin] + self._limit + 1e-9, "right") - 1
            end = max(int(reach), begin + 1)
            device_bytes, pinned_bytes = (int(column[begin:end].sum()) + _FIXED_BYTES for column in self._costs[1:])
            try:
                lease = budget.lease(self._gpu, device_bytes, pinned_bytes)
            except MemoryError:
                if _await_oldest(running) or self._shrink(begin, end):
                    continue
                yield partial(self._run_on_host, begin, count)
                return
            running = [*(done for done in running if not done.is_set()), threading.Event()]
            yield partial(self._run_leased, lease, begin, end, running[-1])
            begin = end

    def _shrink(self, begin: int, end: int) -> bool:
        """Make later waves half the size of this one. False if it is a single unit."""
        self._limit = min(self._limit, (self._weight_before[end] - self._weight_before[begin]) / 2)
        return end - begin > 1

    def _run_leased(self, lease: budget.Lease, begin: int, end: int, done: threading.Event) -> None:
        try:
            with lease, self._gpu.activate():
                self._run_halving(lease.work, begin, end)
        finally:
            done.set()

    def _run_halving(self, work: Workspace, begin: int, end: int) -> None:
        try:
            with self._gpu.using(work.stream):  # once, rather than for each allocation
                last_step = self._run(work, begin, end)
        except MemoryError:
            can_halve = self._shrink(begin, end)
            last_step = (
                partial(self._run_halves, work, begin, end) if can_halve else partial(self._run_on_host, begin, end)
            )
        if last_step is not None:
            last_step()

    def _run_halves(self, work: Workspace, begin: int, end: int) -> None:
        for half in (begin, (begin + end) // 2), ((begin + end) // 2, end):
            work.reset()
            work.resize(0, 0)
            self._run_halving(work, *half)


def _give_up(gpu: Gpu, begin: int, end: int) -> None:
    raise MemoryError(f"GPU {gpu.number} has no room for one chunk and its scratch")


def _await_oldest(running: list[threading.Event]) -> bool:
    """Wait for the oldest of the earlier waves to give its memory back. False if there is none."""
    if not running:
        return False
    with blocking():
        while not running[0].wait(0.1):
            check_cancelled()
    del running[0]
    return True
