"""Locates chunks in an array's cache, after loading as many of the others as it has room for."""

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.cache.shelf import Shelf
from zarr_gpu.engine.cache.table import SIZE, SLAB, START
from zarr_gpu.engine.fetch import fetch_part
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Located, Part, Ranges, locate
from zarr_gpu.engine.scratch import host_scratch
from zarr_gpu.engine.shard_indexes import Trust
from zarr_gpu.limits import MiB
from zarr_gpu.stores.base import ANY_VERSION, FOUND, MISSING, NO_ROOM
from zarr_gpu.tables import Table, cut_by_weight, run_starts
from zarr_gpu.threads import check_cancelled, core_count

# Enough to keep every core, or a slow store's requests, busy.
_LOAD_BYTES = 64 * MiB


def split_by_cache(job: Job, decoding_gpu: Gpu | None) -> tuple[Located | None, Job | None]:
    """The chunks that the cache serves, and the job for the rest."""
    stored = job.stored
    if stored.cache is None:
        return None, job
    shelf = stored.cache.shelf(decoding_gpu, stored.layout.grid.counts(stored.metadata.shape))
    if shelf is None:
        return None, job
    numbers = shelf.numbers_of(job.plan.chunks)
    known, entries = shelf.table.find(numbers)
    stored.last_look.fetches += not known.all()
    generation = shelf.generation  # a change that starts after the look below moves it on
    if not (known.all() or shelf.is_full or stored.cache.is_changing()):
        _load(shelf, generation, job.take(np.flatnonzero(~known)))
        known, entries = shelf.table.find(numbers)
    hits = _on_shelf(shelf, job, np.flatnonzero(known), entries) if known.any() else None
    return hits, None if known.all() else job.take(np.flatnonzero(~known))


def _on_shelf(shelf: Shelf, job: Job, rows: Table, entries: Table) -> Located:
    rows = rows[np.lexsort((entries[START, rows], entries[SLAB, rows]))]
    slab, start, size = entries[SLAB, rows], entries[START, rows], entries[SIZE, rows]
    opens = run_starts(slab)
    keys = [str(number) for number in slab[opens].tolist()]
    ranges = Ranges(start, size, np.full(len(keys), ANY_VERSION), gap_bytes=0)
    return Located(job.take(rows), shelf, keys, opens.cumsum() - 1, np.zeros(len(keys), bool), ranges)


def _load(shelf: Shelf, generation: int, job: Job) -> None:
    # A snapshot from before that generation could hold a shard that this process has replaced since.
    with job.stored.store.snapshot() as reader:
        located = locate(job, reader, Trust.IF_ALL_PRESENT)
        for begin, end in cut_by_weight(located.room_bytes, _LOAD_BYTES):
            check_cancelled()
            if not shelf.is_full:
                part = Part(located, begin, end)
                _load_part(shelf, generation, part, part.first_room_bytes())


def _load_part(shelf: Shelf, generation: int, part: Part, room_bytes: int) -> None:
    located = part.located
    with host_scratch(room_bytes) as buffer:
        status, offset, size = fetch_part(part, buffer, core_count())
        rows = np.flatnonzero((status == FOUND) | (status == MISSING))
        rows = rows[offset[rows].argsort(kind="stable")]
        numbers, found = shelf.numbers_of(located.job.plan.chunks[part.begin + rows]), status[rows] == FOUND
        shelf.add(generation, numbers, buffer, np.where(found, offset[rows], ABSENT), size[rows] * found)
    for row in np.flatnonzero((status == NO_ROOM) & (size <= located.limit_bytes)).tolist():
        _load_part(shelf, generation, Part(located, part.begin + row, part.begin + row + 1), int(size[row]))
