"""Carries out reads: groups the jobs by where their results lie, and by how they decode."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.host_read import read_on_host
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.replacement import read_in_place
from zarr_gpu.engine.stored import out_of_memory
from zarr_gpu.engine.unreadable import check_readable
from zarr_gpu.errors import CorruptChunkError


def read_jobs(jobs: Sequence[Job]) -> None:
    """Fills every job's target. Results on a GPU are ready on the caller's current stream."""
    read_in_place(jobs, _read)


def _read(jobs: Sequence[Job]) -> None:
    on_host, alike = [], defaultdict[Hashable, list[Job]](list)
    for job in jobs:
        check_readable(job.stored)
        if not is_device_array(values := job.target.values):
            on_host.append(job)
        elif values.size:
            stored = job.stored
            kind = stored.layout.chain.signature, stored.metadata.dtype, stored.options.decode, job.field is None
            alike[gpu_of(values), can_convert(stored.metadata.dtype, values.dtype), kind].append(job)
    try:
        read_on_host(on_host)
        for group in alike.values():
            from zarr_gpu.engine.gpu_read import read_to_gpu  # so that importing the library does not load it all

            gpu = gpu_of(group[0].target.values)
            with gpu.activate():
                read_to_gpu(gpu, group)
    except MemoryError as error:
        largest = max((job.stored for job in jobs), key=lambda stored: math.prod(stored.layout.grid.largest_shape))
        raise out_of_memory(largest, error) from error.__cause__
    except CorruptChunkError:
        for job in jobs:
            if job.stored.cache is not None:
                job.stored.cache.forget(job.plan.chunks)  # or a repair would go unseen
            if job.stored.store is not job.stored.store.uncached:
                job.stored.store.forget(job.stored.keys(np.unique(job.placement.objects, axis=0)))
        raise
