"""Reads into GPU memory. Each wave is loaded, stored or decoded, then gathered and checked."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from zarr_gpu.codecs.device.decoding import DeviceDecoder
from zarr_gpu.cuda import budget
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.rows import ABSENT, REFUSED, Rows
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.device_gather import fill_pieces, prepare_gather
from zarr_gpu.engine.device_load import is_direct, is_on_device, load_decoded, load_stored
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Entries, Located, Part
from zarr_gpu.engine.piece_table import Column
from zarr_gpu.engine.sharing import SharedJob
from zarr_gpu.engine.target import Target
from zarr_gpu.engine.waves import Costs, run_waves
from zarr_gpu.plan.pieces import Picks, Plan
from zarr_gpu.tables import Flags, Table, Values, offsets_of
from zarr_gpu.threads import serialized

# A chunk's rows in the tables of the stages, and its alignment.
_ROW_BYTES = 256


def _piece_bytes(plan: Plan) -> int:
    """A piece's row in the gather kernel's table."""
    return 64 + 32 * len(plan.dims)


def _table_bytes(plan: Plan) -> Column:
    """For each chunk."""
    piece_bytes: Column = _piece_bytes(plan)
    for dim, kind in enumerate(plan.dims):
        if isinstance(kind, Picks):
            piece_bytes = piece_bytes + plan.count[:, dim] * 8 * (len(kind.axes) + 1)
    if len(plan.row) > len(plan.chunks):
        piece_bytes = np.add.reduceat(np.broadcast_to(piece_bytes, len(plan.row)), plan.first_piece[:-1])
    return piece_bytes + _ROW_BYTES


def chunk_costs(job: Job, decoder: DeviceDecoder | None, loaded_bytes: Table) -> Costs:
    """`loaded_bytes` is what crosses the bus for each chunk."""
    if isinstance(job, SharedJob):
        pinned_bytes = loaded_bytes.copy()
        for outlet, rows in job.outlets:
            pinned_bytes[rows] += _table_bytes(outlet.plan)
    else:
        pinned_bytes = loaded_bytes + _table_bytes(job.plan)
    distinct_bytes = job.decoded_bytes[:1] if job.stored.layout.grid.is_regular else job.decoded_bytes
    scratch_bytes = 0 if decoder is None else decoder.scratch_bytes(distinct_bytes)
    return Costs(job.decoded_bytes, pinned_bytes + scratch_bytes, pinned_bytes)


class DeviceRead:
    """Jobs whose chunks decode alike, and so share waves. Without a decoder, the host decodes them."""

    def __init__(self, gpu: Gpu, decoder: DeviceDecoder | None, jobs: Sequence[Located]) -> None:
        jobs = sorted(jobs, key=is_on_device, reverse=True)
        self._gpu, self._decoder, self._jobs = gpu, decoder, jobs
        self._first_rows = offsets_of(np.array([len(located.object) for located in jobs]))
        # A pool may hand out the result's memory while the caller's stream still uses it.
        self._allocated = gpu.mark()
        self._decoding_on_host = threading.Lock()  # one wave at a time, which staggers the lanes

    def run(self) -> None:
        costs = Costs.joined([self._costs(located) for located in self._jobs])
        if not any(isinstance(located.within, Entries) for located in self._jobs):
            return run_waves(self._gpu, costs, self._run_wave)
        # No wave divides a shard that is fetched whole.
        firsts = np.flatnonzero(np.concatenate([_opens_unit(located) for located in self._jobs]))
        bounds = [*firsts.tolist(), len(costs.decoded_bytes)]
        run_waves(self._gpu, costs.summed(firsts), lambda work, a, b: self._run_wave(work, bounds[a], bounds[b]))

    def _costs(self, located: Located) -> Costs:
        job = located.job
        if self._decoder is None:
            return chunk_costs(job, None, job.decoded_bytes)
        if is_on_device(located):
            return chunk_costs(job, self._decoder, np.zeros_like(job.decoded_bytes))
        costs = chunk_costs(job, self._decoder, located.room_bytes)
        return costs._replace(pinned_bytes=costs.pinned_bytes - located.room_bytes) if is_direct(located) else costs

    def _parts(self, begin: int, end: int) -> list[Part]:
        low, high = self._first_rows.searchsorted([begin + 1, end]).tolist()
        return [
            Part(located, max(begin - first, 0), min(end - first, len(located.object)))
            for located, first in zip(
                self._jobs[low - 1 : high], self._first_rows[low - 1 : high].tolist(), strict=True
            )
        ]

    def _run_wave(self, work: Workspace, begin: int, end: int) -> None:
        with nullcontext() if self._decoder is None else serialized():
            self._read_parts(work, self._parts(begin, end))

    def _read_parts(self, work: Workspace, parts: Sequence[Part]) -> None:
        rows = load_decoded(work, parts, self._decoding_on_host) if self._decoder is None else load_stored(work, parts)
        with clocked("decode"):
            first_rows = offsets_of(np.array([part.end - part.begin for part in parts])).tolist()
            # Their tables follow the chunks at once. After the decoder, they could wait for another wave's large copy.
            gathers = [each for pair in zip(parts, first_rows, strict=True) for each in _prepare_gathers(work, *pair)]
            if self._decoder is not None:
                decoded_bytes = np.concatenate([part.located.job.decoded_bytes[part.rows] for part in parts])
                rows = self._decoder.decode(work, rows, decoded_bytes)
            work.wait_for(self._allocated)
            for gather in gathers:
                gather(rows)
            statuses = work.download(rows.statuses, rows.count, np.int32)
            work.wait()
        if statuses.any():
            for part, first_row in zip(parts, first_rows, strict=True):
                _note_statuses(part, statuses[first_row : first_row + part.end - part.begin])


def _opens_unit(located: Located) -> Flags:
    return located.opens_request if isinstance(located.within, Entries) else np.ones(len(located.object), bool)


def _prepare_gathers(work: Workspace, part: Part, first_row: int) -> Iterator[Callable[[Rows], None]]:
    stored, chunks = part.located.job.stored, part.located.job.plan.chunks[part.rows]
    shapes = stored.layout.grid.shapes_of(chunks[:1] if stored.layout.grid.is_regular else chunks)
    for plan, target in _plans_of(part):
        yield prepare_gather(work, plan, shapes, stored.layout.chain, stored.metadata.fill, target, first_row)


def _plans_of(part: Part) -> Iterator[tuple[Plan, Target]]:
    """Their rows count from the part's first."""
    job = part.located.job
    if not isinstance(job, SharedJob):
        yield job.plan.part(part.begin, part.end), job.target
        return
    for outlet, rows in job.outlets:
        begin, end = rows.searchsorted([part.begin, part.end]).tolist()
        plan = outlet.plan.part(begin, end)
        yield replace(plan, row=rows[begin:end][plan.row] - part.begin), outlet.target


def _note_statuses(part: Part, statuses: Values) -> None:
    located = part.located
    located.refused[located.object[part.rows][statuses >= REFUSED]] = True
    for row in np.flatnonzero(statuses == ABSENT)[:1].tolist():
        located.check_may_be_absent(part.begin + row)


def pad_on_device(gpu: Gpu, jobs: Sequence[Job]) -> None:
    padded = [(job.padding, job.target) for job in jobs if job.padding is not None and len(job.padding.plan.chunks)]
    if not padded:
        return
    table_bytes = sum(len(padding.plan.row) * _piece_bytes(padding.plan) + _ROW_BYTES for padding, _ in padded)
    with budget.lease(gpu, table_bytes, table_bytes) as lease:
        lease.work.wait_for(gpu.mark())
        for padding, target in padded:
            fill_pieces(lease.work, padding.plan, padding.value, target)
        lease.work.wait()
