"""Reads each stored object from one version of it, starting again where one was replaced meanwhile."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.cache.lookup import split_by_cache
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Located, locate
from zarr_gpu.engine.shard_indexes import Trust
from zarr_gpu.engine.sharing import share_chunks
from zarr_gpu.engine.whole_shards import split_whole_shards
from zarr_gpu.errors import StoreError
from zarr_gpu.threads import parallel_map

# A try fails only if a shard is replaced between the fetches of its index and of its chunks.
_ATTEMPTS = 20


class OnDevice(NamedTuple):
    """For chunks that a GPU will decode."""

    gpu: Gpu
    wants_whole_shards: Callable[[Job], bool]


def read_consistently(
    jobs: Sequence[Job], read: Callable[[Sequence[Located]], None], on_device: OnDevice | None = None
) -> list[Job]:
    """Returns what the device refused, in whole objects."""
    jobs, refused = share_chunks([job for job in jobs if len(job.plan.chunks)]), []
    partly_cached: list[tuple[Job, int]] = []
    for attempt in range(_ATTEMPTS):
        if not jobs:
            break
        with ExitStack() as stack:
            found = _locate_all(stack, jobs, on_device, partly_cached, is_first_try=attempt == 0)
            read(found)
        refused += [job for each in found if (job := each.job_for(each.refused > each.changed))]
        jobs = [job for each in found if (job := each.job_for(each.changed))]
        if not jobs:  # a write since the look at a cache may have left old chunks beside new ones of the same shard
            jobs, partly_cached = [job for job, seen in partly_cached if _generation(job) != seen], []
    if jobs:
        changing = max(found, key=lambda each: np.count_nonzero(each.changed))
        store, key = changing.job.stored.store, changing.keys[changing.changed.argmax()]
        raise StoreError(f"{store.name}: {key} was replaced during each of {_ATTEMPTS} tries to read it")
    return refused


def _generation(job: Job) -> int:
    return 0 if job.stored.cache is None else job.stored.cache.generation


def _locate_all(
    stack: ExitStack,
    jobs: Sequence[Job],
    on_device: OnDevice | None,
    partly_cached: list[tuple[Job, int]],
    is_first_try: bool,
) -> list[Located]:
    """Adds to `partly_cached` the jobs that take shards from a cache and the store, with the cache's generation."""
    stores = {id(job.stored.store): job.stored.store for job in jobs}
    readers = {name: stack.enter_context(store.snapshot()) for name, store in stores.items()}
    whole_shards = on_device is not None and len(jobs) == 1 and on_device.wants_whole_shards(jobs[0])

    def locate_one(job: Job) -> list[Located | None]:
        reader = readers[id(job.stored.store)]
        generation = _generation(job)
        cached, rest = split_by_cache(job, on_device.gpu if on_device else None) if is_first_try else (None, job)
        job.stored.last_look.fetches += rest is not None
        if cached and rest and job.stored.layout.levels:
            partly_cached.append((job, generation))
        whole, trust = None, Trust.IF_ALL_PRESENT if job.stored.options.missing == "raise" else Trust.IF_ANY_PRESENT
        if rest is not None and on_device is None and is_first_try:
            whole, rest = split_whole_shards(rest)
        return [
            cached,
            None if whole is None else locate(whole, reader, trust, whole_shards=True),
            None if rest is None else locate(rest, reader, trust if is_first_try else Trust.NEVER, whole_shards),
        ]

    in_flight = max(1, *(store.concurrency for store in stores.values()))
    return [located for parts in parallel_map(locate_one, jobs, in_flight) for located in parts if located]
