"""Joins jobs that want the same chunks of one array, so that each chunk is fetched and decoded once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.job import Job
from zarr_gpu.limits import KiB
from zarr_gpu.plan.pieces import Plan
from zarr_gpu.tables import Table, sort_rows

# Jobs that decode less are joined even if they share no chunk, since each costs about 0.1 ms to locate and fetch.
_SMALL_JOB_BYTES = 512 * KiB


class Outlet(NamedTuple):
    """A job whose chunk `i` is decoded as row `rows[i]` of another. The rows rise."""

    job: Job
    rows: Table


@dataclass(frozen=True, eq=False)
class SharedJob(Job):
    """Its plan only lists the chunks: the pieces and the targets are those of the outlets."""

    outlets: Sequence[Outlet] = ()

    def take(self, rows: Table) -> "SharedJob":
        places = np.full(len(self.plan.chunks), -1)
        places[rows] = np.arange(len(rows))
        outlets = [_outlet(job, places[own]) for job, own in self.outlets]
        return replace(self, plan=self.plan.take(rows), outlets=[each for each in outlets if len(each.rows)])


def share_chunks(jobs: Sequence[Job]) -> list[Job]:
    """Each of `jobs` has at least one chunk."""
    if len(jobs) < 2:
        return list(jobs)
    by_array = defaultdict[Hashable, list[Job]](list)
    for job in jobs:
        stored = job.stored
        by_array[stored.store, stored.path, stored.options.missing, id(stored.cache)].append(job)
    return [job for group in by_array.values() for job in _joined(group)]


def _joined(jobs: list[Job]) -> list[Job]:
    first = jobs[0].stored.metadata
    # A handle from before a resize has another grid.
    if len(jobs) == 1 or any(job.stored.metadata.document != first.document for job in jobs):
        return jobs
    chunks = np.concatenate([job.plan.chunks for job in jobs])
    order, opens = sort_rows(list(chunks.T), len(chunks))
    if opens.all() and len(chunks) * jobs[0].largest_bytes() > _SMALL_JOB_BYTES * len(jobs):
        return jobs
    rows, distinct = np.empty_like(order), chunks[order[opens]]
    rows[order] = opens.cumsum() - 1
    own_rows = np.split(rows, np.cumsum([len(job.plan.chunks) for job in jobs[:-1]]))
    none = np.empty((len(distinct), 0), np.int64)
    plan = Plan((), (), distinct, np.arange(len(distinct)), none, none, none)
    return [SharedJob(jobs[0].stored, plan, jobs[0].target, outlets=list(map(_outlet, jobs, own_rows)))]


def _outlet(job: Job, rows: Table) -> Outlet:
    """Without the chunks whose row is negative."""
    order = rows.argsort()[np.count_nonzero(rows < 0) :]
    return Outlet(job.take(order), rows[order])
