"""Runs work on a GPU in waves under the memory budget, a few at a time so that their stages overlap."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Table, Values, cut_by_weight
from zarr_gpu.threads import parallel_map, sharer_count

# Decoded bytes. On an H100, waves of 64 MiB lose up to 30%.
WAVE_BYTES = 128 * MiB
# Each wave costs the host some 3 ms. So waves grow up to this many times, while each lane still gets this many.
MOST_GROWTH, WAVES_PER_LANE = 3, 2
# One wave is fetched while one crosses the bus and one is decoded.
LANES = 3
# What a wave's small tables take beyond their rows, each being padded and aligned.
_FIXED_BYTES = 64 * KiB


class Costs(NamedTuple):
    """A row per unit of work, which no wave divides."""

    decoded_bytes: Table
    device_bytes: Table
    pinned_bytes: Table

    @staticmethod
    def joined(parts: Sequence["Costs"]) -> "Costs":
        return parts[0] if len(parts) == 1 else Costs(*np.concatenate(parts, axis=1))

    def summed(self, firsts: Table) -> "Costs":
        """For larger units, which start at these rows."""
        return Costs(*(np.add.reduceat(column, firsts) for column in self))

    def weights(self, gpu: Gpu) -> Values:
        """Each unit's share of a full wave."""
        limits = _limits(gpu, int(self.device_bytes.sum()))
        device_bytes, pinned_bytes = (max(limit // LANES - _FIXED_BYTES, 1) for limit in limits)
        # Where other reads run beside this one, their waves fill the gaps.
        enough_waves = LANES * WAVES_PER_LANE if sharer_count() == 1 else 1
        wave_bytes = min(max(WAVE_BYTES, int(self.decoded_bytes.sum()) / enough_waves), WAVE_BYTES * MOST_GROWTH)
        shares = self.decoded_bytes / wave_bytes
        np.maximum(shares, self.device_bytes / device_bytes, out=shares)
        return np.maximum(shares, self.pinned_bytes / pinned_bytes, out=shares)


def _limits(gpu: Gpu | None, device_bytes: int) -> budget.Sizes:
    """For work that takes this much in all."""
    return budget.limits(gpu, device_bytes + _FIXED_BYTES)


def fits(gpu: Gpu | None, device_bytes: int, pinned_bytes: int) -> bool:
    """Whether one unit is within the budget when it has all of it."""
    device_limit, pinned_limit = _limits(gpu, device_bytes)
    return device_bytes + _FIXED_BYTES <= device_limit and pinned_bytes + _FIXED_BYTES <= pinned_limit


def run_waves(gpu: Gpu, costs: Costs, run: Callable[[Workspace, int, int], None]) -> None:
    """Calls `run(work, begin, end)` for stretches of the units, on several threads; it waits for its own stream.

    A wave that runs out of memory is run again in smaller ones. `MemoryError` means that one unit alone does not fit.
    """
    weights = costs.weights(gpu)
    total = float(weights.sum())
    # Equal waves, rather than full ones and a small one that costs nearly as much time.
    limit, lanes = min(1.0, total / max(math.ceil(total - 1e-9), 1) + float(weights.max())), LANES
    left, short_of_memory = [(0, len(weights))], threading.Event()

    def attempt(wave: tuple[int, int]) -> bool:
        if short_of_memory.is_set():
            return False
        device_bytes, pinned_bytes = (
            int(table[slice(*wave)].sum()) for table in (costs.device_bytes, costs.pinned_bytes)
        )
        try:
            lease = budget.lease(gpu, device_bytes + _FIXED_BYTES, pinned_bytes + _FIXED_BYTES)
            with lease, gpu.using(lease.work.stream):  # once, rather than for each allocation
                run(lease.work, *wave)
        except MemoryError:
            short_of_memory.set()
            return False
        return True

    while True:
        waves = [(first + a, first + b) for first, end in left for a, b in cut_by_weight(weights[first:end], limit)]
        left = [wave for wave, done in zip(waves, parallel_map(attempt, waves, lanes), strict=True) if not done]
        if not left:
            return
        budget.release_memory()
        short_of_memory.clear()
        if divisible := [float(weights[begin:end].sum()) for begin, end in left if end - begin > 1]:
            limit = max(divisible) / 2
        elif lanes > 1:
            lanes = 1
        else:
            raise MemoryError(f"GPU {gpu.number} has no room for one chunk and its scratch")
