"""The read loop: choose a route, locate the chunks, run the route, and go round again for what is left.

`read_jobs` groups the jobs. `_read_to_gpu` and `_read_to_host` pick the route of each group, and `read_chunks` follows
it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.coherence import MetadataCheck, check_readable
from zarr_gpu.engine.context import out_of_memory
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.job import ReadJob, share_chunks
from zarr_gpu.engine.read.device import DeviceRead, pad_on_device
from zarr_gpu.engine.read.host import pad_on_host, read_on_host
from zarr_gpu.engine.read.locate import Located, locate, split_by_cache, split_whole_shards
from zarr_gpu.engine.route import HOST_ROUTE, Route, fetches_whole_shards, take_route
from zarr_gpu.engine.shard_indexes import Trust
from zarr_gpu.errors import CorruptChunkError, NodeNotFoundError, StoreError
from zarr_gpu.threads import parallel_map, serialized

# A try fails only if a shard is replaced between the fetches of its index and of its chunks.
_ATTEMPTS = 20


def read_jobs(jobs: Sequence[ReadJob]) -> None:
    """Fill every job's target. Results on a GPU are ready on the caller's current stream."""
    on_host, on_gpus = _group(jobs)
    while True:
        metadata = MetadataCheck(jobs)
        try:
            _read_to_host(on_host)
            for group in on_gpus:
                _read_to_gpu(gpu_of(group[0].target.values), group)
        except MemoryError as error:
            largest = max((job.context for job in jobs), key=lambda each: math.prod(each.layout.grid.largest_shape))
            raise out_of_memory(largest, error) from error.__cause__
        except (CorruptChunkError, NodeNotFoundError) as error:
            if isinstance(error, CorruptChunkError):
                _forget_cached(jobs)
            metadata.explain_failure()
            raise
        if metadata.holds():
            return


def _group(jobs: Sequence[ReadJob]) -> tuple[list[ReadJob], list[list[ReadJob]]]:
    """The jobs that fill NumPy arrays, and the others in groups that have one GPU and decode alike."""
    on_host, alike = [], defaultdict[Hashable, list[ReadJob]](list)
    for job in jobs:
        check_readable(context := job.context)
        if not is_device_array(values := job.target.values):
            on_host.append(job)
        elif values.size:
            kind = context.layout.chain.signature, context.metadata.dtype, context.options.decode, job.field is None
            alike[gpu_of(values), can_convert(context.metadata.dtype, values.dtype), kind].append(job)
    return on_host, list(alike.values())


def _read_to_host(jobs: Sequence[ReadJob]) -> None:
    pad_on_host(jobs)
    read_chunks(jobs, HOST_ROUTE)


def _read_to_gpu(gpu: Gpu, jobs: Sequence[ReadJob]) -> None:
    """Read jobs that decode alike into one GPU's memory.

    When the GPU's memory runs out, the read starts again by a route that needs less. The last needs none.
    """
    with gpu.activate(), take_route(gpu, [job for job in jobs if len(job.plan.chunks)]) as route:
        while route.gpu is not None:
            is_local = route.decoder is not None and not any(job.context.store.concurrency for job in jobs)
            with suppress(MemoryError):
                with serialized() if is_local else nullcontext():
                    rejected = read_chunks(jobs, route)
                if rejected:
                    decode_rejected(rejected, route.with_more_on_host())
                return pad_on_device(gpu, jobs)
            route = route.with_more_on_host()
        return _read_through_host(gpu, jobs)


def decode_rejected(jobs: Sequence[ReadJob], route: Route) -> None:
    """Read on the host what the device rejected. The host's decoder decodes it or names the damage."""
    read_chunks([replace(job, context=replace(job.context, cache=None)) for job in jobs], route)


def read_chunks(jobs: Sequence[ReadJob], route: Route) -> list[ReadJob]:
    """Read each stored object from one version of it. Returns the objects that the device's decoders rejected."""
    jobs, rejected = share_chunks([job for job in jobs if len(job.plan.chunks)]), []
    partly_cached: list[tuple[ReadJob, int]] = []
    for attempt in range(_ATTEMPTS):
        if not jobs:
            break
        with ExitStack() as snapshots:
            located = _locate_all(snapshots, jobs, route, partly_cached, is_first_try=attempt == 0)
            if route.gpu is None:
                read_on_host(located)
            else:
                DeviceRead(route.gpu, route.decoder, located).run()
        rejected += [job for each in located if (job := each.job_for(each.rejected > each.changed))]
        jobs = [job for each in located if (job := each.job_for(each.changed))]
        if not jobs:  # a write since the look at a cache may have left old chunks beside new ones of the same shard
            jobs, partly_cached = [job for job, seen in partly_cached if _generation(job) != seen], []
    if jobs:
        changing = max(located, key=lambda each: np.count_nonzero(each.changed))
        store, key = changing.job.context.store, changing.keys[changing.changed.argmax()]
        raise StoreError(f"{store.name}: {key} was replaced during each of {_ATTEMPTS} tries to read it")
    return rejected


def _locate_all(
    snapshots: ExitStack,
    jobs: Sequence[ReadJob],
    route: Route,
    partly_cached: list[tuple[ReadJob, int]],
    is_first_try: bool,
) -> list[Located]:
    """Locate each job's chunks in its cache and in a snapshot of its store.

    Adds to `partly_cached` the jobs that take shards from a cache and the store, with the cache's generation.
    """
    stores = {id(job.context.store): job.context.store for job in jobs}
    readers = {name: snapshots.enter_context(store.snapshot()) for name, store in stores.items()}
    decoding_gpu = None if route.decoder is None else route.gpu
    whole_shards = decoding_gpu is not None and len(jobs) == 1 and fetches_whole_shards(route, jobs[0])

    def locate_one(job: ReadJob) -> list[Located | None]:
        context, generation = job.context, _generation(job)
        cached, rest = split_by_cache(job, decoding_gpu) if is_first_try else (None, job)
        context.last_check.fetches += rest is not None
        if cached and rest and context.layout.levels:
            partly_cached.append((job, generation))
        whole, trust = None, Trust.IF_ALL_PRESENT if context.options.missing == "raise" else Trust.IF_ANY_PRESENT
        if rest is not None and decoding_gpu is None and is_first_try:
            whole, rest = split_whole_shards(rest)
        reader = readers[id(context.store)]
        return [
            cached,
            None if whole is None else locate(whole, reader, trust, whole_shards=True),
            None if rest is None else locate(rest, reader, trust if is_first_try else Trust.NEVER, whole_shards),
        ]

    in_flight = max(1, *(store.concurrency for store in stores.values()))
    return [located for parts in parallel_map(locate_one, jobs, in_flight) for located in parts if located]


def _generation(job: ReadJob) -> int:
    return 0 if job.context.cache is None else job.context.cache.generation


def _read_through_host(gpu: Gpu, jobs: Sequence[ReadJob]) -> None:
    """Fill a copy of each result in host memory, and upload it.

    Jobs may share a result, as a batch's sources do, also with jobs of another codec that have run already.
    """
    by_result = defaultdict[tuple[int, int], list[ReadJob]](list)
    for job in jobs:
        by_result[address_of(job.target.values), job.target.values.size].append(job)
    copies, moved = [], []
    for sharers in by_result.values():
        result = sharers[0].target.values
        copy = np.empty(result.shape, result.dtype) if _fill_their_result(sharers) else gpu.download(result)
        copies.append((copy, result))
        for job in sharers:
            moved.append(replace(job, target=replace(job.target, values=copy.reshape(job.target.values.shape))))
    _read_to_host(moved)
    for copy, result in copies:
        gpu.upload(copy, out=result)


def _fill_their_result(jobs: Sequence[ReadJob]) -> bool:
    plans = [job.plan for job in jobs] + [job.padding.plan for job in jobs if job.padding is not None]
    return sum(int(plan.count.prod(axis=1).sum()) for plan in plans) == math.prod(jobs[0].plan.shape)


def _forget_cached(jobs: Sequence[ReadJob]) -> None:
    """Drop the jobs' chunks from all caches after one has failed to decode, or its repair would go unseen."""
    for job in jobs:
        context = job.context
        if context.cache is not None:
            context.cache.forget(job.plan.chunks)
        if context.store is not context.store.uncached:
            context.store.forget(context.keys(np.unique(job.placement.objects, axis=0)))
