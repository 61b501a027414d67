"""Fills results on a GPU by the route that suits them, and leaves to the host what the device cannot do."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from zarr_gpu.cuda.arrays import address_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine import routes
from zarr_gpu.engine.consistency import OnDevice, read_consistently
from zarr_gpu.engine.device_read import DeviceRead, pad_on_device
from zarr_gpu.engine.host_read import read_on_host
from zarr_gpu.engine.job import Job
from zarr_gpu.threads import serialized


def read_to_gpu(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """Each way needs less device memory than the one before, and the last needs none."""
    reading = [job for job in jobs if len(job.plan.chunks)]
    route = routes.choose_route(gpu, reading) if reading else routes.Route("there is only padding")
    if route.decoder is not None:
        is_local = not any(job.stored.store.concurrency for job in reading)
        with suppress(MemoryError), serialized() if is_local else nullcontext():
            on_device = OnDevice(gpu, partial(routes.wants_whole_shards, gpu))
            refused = read_consistently(reading, lambda found: DeviceRead(gpu, route.decoder, found).run(), on_device)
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
    read_on_host(moved)
    for copy, result in copies:
        gpu.upload(copy, out=result)


def _fill_their_result(jobs: Sequence[Job]) -> bool:
    plans = [job.plan for job in jobs] + [job.padding.plan for job in jobs if job.padding is not None]
    return sum(int(plan.count.prod(axis=1).sum()) for plan in plans) == math.prod(jobs[0].plan.shape)


def decode_refused(gpu: Gpu, jobs: Sequence[Job]) -> None:
    """The host decoder has the last word on what the device refused: it decodes it or names the damage."""
    _decode_on_host(gpu, [replace(job, stored=replace(job.stored, cache=None)) for job in jobs])


def _decode_on_host(gpu: Gpu, jobs: Sequence[Job]) -> None:
    read_consistently(jobs, lambda found: DeviceRead(gpu, None, found).run())
