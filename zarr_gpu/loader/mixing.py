"""Deals batches out of buffers of whole chunks, while the next buffer is being read."""

from contextlib import suppress
from typing import Any

import numpy as np

from zarr_gpu.errors import ZarrError
from zarr_gpu.loader.moving import take_rows
from zarr_gpu.loader.order import Pool, Pools
from zarr_gpu.loader.pipeline import Pending, Pipeline
from zarr_gpu.tables import Table


class Mixer:
    """Runs in the pipeline's finishing thread, and holds two buffers at most."""

    def __init__(self, pipeline: Pipeline, pools: Pools, begin: int, end: int) -> None:
        self._pipeline, self._pools, self._end = pipeline, pools, end
        self._values: dict[str, Any] | None = None
        self._pool = Pool(begin, np.arange(0), np.arange(0))
        self._next: tuple[list[Pool], Pending] | None = self._start(begin)

    def batch(self, begin: int, end: int) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        position = begin
        while position < end:
            if position >= self._pool.end:
                self._advance()
                continue
            rows = self._pool.order[position - self._pool.begin : end - self._pool.begin]
            self._deal(rows, batch, position - begin, end - begin)
            position += len(rows)
        return batch

    def release(self) -> None:
        self._values = self._next = None

    def _deal(self, rows: Table, batch: dict[str, Any], place: int, size: int) -> None:
        held = self._values
        if held is None:
            samples, rows = self._pool.samples[rows], np.arange(len(rows))
            held = self._pipeline.wait_for(self._pipeline.read(lambda: samples))
        for name, values in held.items():
            if name not in batch:
                batch[name] = self._pipeline.destination.empty_rows(values, size)
            take_rows(values, rows, batch[name][place : place + len(rows)])

    def _start(self, position: int) -> tuple[list[Pool], Pending]:
        """The list gets the pool in the reading thread, because ordering a large one takes a while."""
        found: list[Pool] = []

        def samples() -> Table:
            found.append(self._pools.holding(position))
            return found[0].samples

        return found, self._pipeline.read(samples)

    def _advance(self) -> None:
        assert self._next is not None
        (found, reading), self._values = self._next, None
        # If the buffer cannot be read its batches are read one by one, so that the error comes with its own.
        with suppress(ZarrError):
            self._values = self._pipeline.wait_for(reading)
        self._pool = found[0]
        self._next = self._start(self._pool.end) if self._pool.end < self._end else None
