"""Carries out reads: routes each job, and reads again what changed or what the device refused."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine import routes
from zarr_gpu.engine.device_read import DeviceRead, pad_on_device
from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.host_read import read_into_results
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.locate import Located, locate
from zarr_gpu.errors import StoreError
from zarr_gpu.threads import parallel_map

# A try fails only if a shard is replaced between the fetches of its index and of its chunks.
_ATTEMPTS = 20


def read_jobs(jobs: Sequence[Job]) -> None:
    """Fills every job's target. Results on a GPU are ready on the caller's current stream."""
    on_host, alike = [], defaultdict[Hashable, list[Job]](list)
    for job in jobs:
        if not is_device_array(values := job.target.values):
            on_host.append(job)
        elif values.size:
            stored = job.stored
            kind = stored.layout.chain.signature, stored.metadata.dtype, stored.options.decode, job.field is None
            alike[gpu_of(values), values.dtype, kind].append(job)
    _read_on_host(on_host)
    for group in alike.values():
        gpu = gpu_of(group[0].target.values)
        with gpu.activate():
            _read_to_gpu(gpu, group)


def _read_on_host(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.padding is not None and len(job.padding.plan.chunks):
            PieceCopier(job.padding.plan, job.target.values).fill(0, job.padding.value)
    _read_consistently(jobs, read_into_results)


def _read_to_gpu(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """Each way needs less device memory than the one before, and the last needs none."""
    reading = [job for job in jobs if len(job.plan.chunks)]
    route = routes.choose_route(gpu, reading) if reading else routes.Route("there is only padding")
    if route.decoder is not None:
        with suppress(MemoryError):
            whole_shards = len(reading) == 1 and routes.wants_whole_shards(reading[0])
            refused = _read_consistently(
                reading, lambda found: DeviceRead(gpu, route.decoder, found).run(), whole_shards
            )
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
    _decode_on_host(gpu, jobs)


def _decode_on_host(gpu: Gpu, jobs: Sequence[Job]) -> None:
    _read_consistently(jobs, lambda found: DeviceRead(gpu, None, found).run())


def _read_consistently(
    jobs: Sequence[Job], read: Callable[[Sequence[Located]], None], whole_shards: bool = False
) -> list[Job]:
    """Reads each object from one version of it. Returns what the device refused, in whole objects."""
    jobs, refused = [job for job in jobs if len(job.plan.chunks)], []
    for attempt in range(_ATTEMPTS):
        if not jobs:
            break
        with ExitStack() as stack:
            found = _locate_all(stack, jobs, attempt == 0, whole_shards)
            read(found)
        refused += [each.job_for(each.refused & ~each.changed) for each in found if (each.refused > each.changed).any()]
        jobs = [each.job_for(each.changed) for each in found if each.changed.any()]
    if jobs:
        changing = next(each for each in found if each.changed.any())
        key = changing.keys[changing.changed.argmax()]
        raise StoreError(
            f"{changing.job.stored.store.name}: {key} was replaced during each of {_ATTEMPTS} tries to read it"
        )
    return refused


def _locate_all(stack: ExitStack, jobs: Sequence[Job], use_cache: bool, whole_shards: bool) -> list[Located]:
    stores = {id(job.stored.store): job.stored.store for job in jobs}
    readers = {name: stack.enter_context(store.snapshot()) for name, store in stores.items()}
    in_flight = max(1, *(store.concurrency for store in stores.values()))
    return parallel_map(
        lambda job: locate(job, readers[id(job.stored.store)], use_cache, whole_shards), jobs, in_flight
    )
