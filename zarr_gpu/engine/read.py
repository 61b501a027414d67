"""Carries out reads: routes each job, and leaves to the host what the device cannot do."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.consistency import read_consistently
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.host_read import read_into_results
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.replacement import check_not_deleted_here
from zarr_gpu.engine.unreadable import check_readable
from zarr_gpu.errors import CorruptChunkError


def read_jobs(jobs: Sequence[Job]) -> None:
    """Fills every job's target. Results on a GPU are ready on the caller's current stream."""
    on_host, alike = [], defaultdict[Hashable, list[Job]](list)
    for job in jobs:
        check_not_deleted_here(job.stored)
        check_readable(job.stored)
        if not is_device_array(values := job.target.values):
            on_host.append(job)
        elif values.size:
            stored = job.stored
            kind = stored.layout.chain.signature, stored.metadata.dtype, stored.options.decode, job.field is None
            alike[gpu_of(values), can_convert(stored.metadata.dtype, values.dtype), kind].append(job)
    try:
        _read_on_host(on_host)
        for group in alike.values():
            gpu = gpu_of(group[0].target.values)
            with gpu.activate():
                _read_to_gpu(gpu, group)
    except CorruptChunkError:
        for job in jobs:
            if job.stored.cache is not None:
                job.stored.cache.forget(job.plan.chunks)  # or a repair would go unseen
        raise
    finally:
        for job in jobs:
            check_not_deleted_here(job.stored)


def _read_on_host(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.padding is not None and len(job.padding.plan.chunks):
            PieceCopier(job.padding.plan, job.target.values).fill(np.zeros(1, np.int64), job.padding.value)
    read_consistently(jobs, read_into_results)


def _read_to_gpu(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """Each way needs less device memory than the one before, and the last needs none."""
    # Here, so that importing the library does not load the device route.
    from zarr_gpu.engine import routes
    from zarr_gpu.engine.device_read import DeviceRead, pad_on_device

    reading = [job for job in jobs if len(job.plan.chunks)]
    route = routes.choose_route(gpu, reading) if reading else routes.Route("there is only padding")
    if route.decoder is not None:
        with suppress(MemoryError):
            refused = read_consistently(reading, lambda found: DeviceRead(gpu, route.decoder, found).run(), gpu)
            if refused:
                decode_refused(gpu, refused)
            return pad_on_device(gpu, jobs)
    if route.gathers_on_device:
        with suppress(MemoryError):
            _decode_on_host(gpu, reading)
            return pad_on_device(gpu, jobs)
    return _gather_on_host(gpu, jobs)


def _gather_on_host(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """Jobs may share a result, as a batch's sources do, also with jobs of another codec that have run already."""
    by_result = defaultdict[tuple[int, int], list[Job]](list)
    for job in jobs:
        by_result[address_of(job.target.values), job.target.values.size].append(job)
    copies, moved = [], []
    for sharers in by_result.values():
        result = sharers[0].target.values
        copy = np.empty(result.shape, result.dtype) if _fill_their_result(sharers) else gpu.download(result)
        copies.append((copy, result))
        for job in sharers:
            moved.append(replace(job, target=replace(job.target, values=copy.reshape(job.target.values.shape))))
    _read_on_host(moved)
    for copy, result in copies:
        gpu.upload(copy, out=result)


def _fill_their_result(jobs: Sequence[Job]) -> bool:
    plans = [job.plan for job in jobs] + [job.padding.plan for job in jobs if job.padding is not None]
    return sum(int(plan.count.prod(axis=1).sum()) for plan in plans) == math.prod(jobs[0].plan.shape)


def decode_refused(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """The host decoder has the last word on what the device refused: it decodes it or names the damage."""
    _decode_on_host(gpu, [replace(job, stored=replace(job.stored, cache=None)) for job in jobs])


def _decode_on_host(gpu: Gpu, jobs: Sequence[Job]) -> None:
    from zarr_gpu.engine.device_read import DeviceRead

    read_consistently(jobs, lambda found: DeviceRead(gpu, None, found).run())
