"""Carries out reads: routes each job, and leaves to the host what the device cannot do."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from zarr_gpu.cuda.arrays import gpu_of, is_device_array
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
    on_host = [np.empty(job.target.values.shape, job.target.values.dtype) for job in jobs]
    _read_on_host([replace(job, target=replace(job.target, values=on_host[i])) for i, job in enumerate(jobs)])
    for job, values in zip(jobs, on_host, strict=True):
        gpu.upload(values, out=job.target.values)
    return None


def decode_refused(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """The host decoder has the last word on what the device refused: it decodes it or names the damage."""
    _decode_on_host(gpu, [replace(job, stored=replace(job.stored, cache=None)) for job in jobs])


def _decode_on_host(gpu: Gpu, jobs: Sequence[Job]) -> None:
    from zarr_gpu.engine.device_read import DeviceRead

    read_consistently(jobs, lambda found: DeviceRead(gpu, None, found).run())
