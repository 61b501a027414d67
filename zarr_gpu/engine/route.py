"""Chooses where chunks are decoded and encoded: on the GPU, or on the host's cores.

Under `"auto"`, a cost model estimates both routes from the codecs' rates and the constants here, which are those of an
H100 beside 16 Xeon cores. `timings.py` corrects the estimates for the machine at hand. While the device's kernels
compile, the host does the work.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.codecs.base import COPY_RATES, Rates
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_decoding import DeviceDecoder
from zarr_gpu.codecs.device_encoding import DeviceEncoder
from zarr_gpu.codecs.shard_index import LOOKUP_PROGRAM
from zarr_gpu.cuda import startup
from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu, is_surely_cpu, resolve
from zarr_gpu.cuda.program import Program, load_in_background
from zarr_gpu.engine import waves
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.device_gather import FILL_PROGRAM, can_convert, kernel_for
from zarr_gpu.engine.job import ReadJob
from zarr_gpu.engine.read.device import chunk_costs
from zarr_gpu.engine.read.locate import covers_its_shard
from zarr_gpu.engine.timings import Forecast, Seconds, history_of, size_class
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.tables import Table
from zarr_gpu.threads import core_count, sharer_count
from zarr_gpu.tuning import tuning

# Bytes a second: one core's copy, from the page cache or to pinned memory; and pinned memory across the bus.
_COPY_RATE, _BUS_RATE = COPY_RATES.core, 54e9
# The multiprocessors of the GPU on which the codecs' rates were measured. A T4 has 40, and the least slice
# of an A100 has 14. Fewer are taken for that many, and left to the timings.
_MEASURED_PROCESSORS, _LEAST_PROCESSORS = 132, 14
# The least that a wave takes. A small read on the device takes 2 ms, of which zstd's serial stage is 1.2.
_WAVE_SECONDS = 0.8e-3
# Work that the host should finish this quickly stays there on any machine, and is not timed.
_UNTIMED_SECONDS = _WAVE_SECONDS / 2
# Opening and reading one small file, which no second thread speeds up.
_HOST_CHUNK_SECONDS = 8e-6
# Compiling a route's kernels. Work for which the device saves more than this waits for them.
_COMPILE_SECONDS = 2.0
# Other work waits for this share of what the device would save, in case CuPy has the kernels on disk.
_PATIENCE_SHARE = 0.25
# A result this much smaller than a wave is gathered on the host and crosses the bus in one copy.
_SMALL_RESULT_SHARE = 32
# So does one of up to a wave that is this much smaller than the chunks of which it takes parts.
_THIN_RESULT_SHARE = 8
# Shards go to the device whole only if a wave holds this many, since waves cannot divide them.
# A store that fills device memory takes any that fit, as it gains most from long reads.
_SHARDS_PER_WAVE = 4
_COMPILING = "the kernels are still compiling"


@dataclass(frozen=True)
class Route:
    """How chunks reach a result."""

    reason: str
    gpu: Gpu | None = None  # the one that gathers; None if the host does
    decoder: DeviceDecoder | None = None  # None if the host decodes
    forecast: Forecast | None = None  # if "auto" chose it by its speed

    @property
    def name(self) -> str:
        return "host" if self.decoder is None else "device"

    def with_more_on_host(self) -> "Route":
        """The host decodes; or, if it did already, it gathers too."""
        return Route(self.reason, None if self.decoder is None else self.gpu)


HOST_ROUTE = Route("the result is a NumPy array")


def estimate_seconds(stages: Sequence[Rates], decoded_bytes: Table, beside: Seconds, gpu: Gpu | None) -> Seconds:
    """The cost model of reads and writes. `beside` is what each route spends on other things than its codecs."""
    total_bytes, cores = int(decoded_bytes.sum()), min(core_count(), len(decoded_bytes))
    rounds, largest = 1 + total_bytes // (tuning.wave_bytes * waves.LANES), int(decoded_bytes.max())
    device_share = 1 if gpu is None else max(gpu.processors, _LEAST_PROCESSORS) / _MEASURED_PROCESSORS
    host_seconds = beside.host + total_bytes / _COPY_RATE / cores
    device_seconds = beside.device + rounds * _WAVE_SECONDS
    for rates in stages:
        host_seconds += total_bytes / rates.core / cores
        serial_seconds = min(largest, rates.longest_stream_bytes) / rates.stream + largest / rates.checksum
        device_seconds += max(total_bytes / rates.device / device_share, rounds * serial_seconds)
    return Seconds(host_seconds, device_seconds)


def estimate_decoding(
    chain: CodecChain, decoded_bytes: Table, gpu: Gpu | None = None, host_bytes: Table | None = None
) -> Seconds:
    """How long each route takes to bring chunks of these sizes to a GPU, by default an H100.

    `host_bytes` is how much the host must decode of each, if that is less than the device must.
    """

    def estimate(sizes: Table) -> Seconds:
        beside = Seconds(_HOST_CHUNK_SECONDS * len(sizes), int(sizes.sum()) / _BUS_RATE)
        return estimate_seconds(chain.decoding_rates, sizes, beside, gpu)

    seconds = estimate(decoded_bytes)
    return seconds if host_bytes is None else seconds._replace(host=estimate(host_bytes).host)


def estimate_encoding(chain: CodecChain, decoded_bytes: Table, gpu_of_values: Gpu | None) -> Seconds:
    """How long each route takes to encode chunks of these sizes, from values on that GPU or else on the host."""
    if (stages := chain.encoding_rates) is None:
        return Seconds(0, math.inf)  # the device would compress less well than is asked for
    total_bytes = int(decoded_bytes.sum())
    bus_seconds = total_bytes / _BUS_RATE
    staging_seconds = total_bytes / _COPY_RATE / min(core_count(), len(decoded_bytes))
    beside = Seconds(0, staging_seconds + bus_seconds) if gpu_of_values is None else Seconds(bus_seconds, 0)
    return estimate_seconds(stages, decoded_bytes, beside, gpu_of_values)


def _forecast(estimate: Seconds, context: ArrayContext, decoded_bytes: Table, *kind: Hashable) -> Forecast:
    """Join an estimate with the timings of work that has the same codecs, sort of store, size and `kind`.

    Before CUDA has started nothing is timed, since a trial must not be what starts it.
    """
    if estimate.host < _UNTIMED_SECONDS or not startup.has_started():
        return Forecast(estimate)
    sizes = size_class(int(decoded_bytes.sum())), size_class(len(decoded_bytes))
    layout = context.layout.chain.signature, len(context.layout.levels)
    return Forecast(estimate, history_of((kind, sizes, layout, type(context.store), sharer_count())))


def _are_ready(gpu: Gpu, programs: Sequence[Program], saved_seconds: float) -> bool:
    """Whether work that saves so much by these programs should launch them now. If not, they load in the background."""
    return saved_seconds > _COMPILE_SECONDS or load_in_background(gpu, programs, saved_seconds * _PATIENCE_SHARE)


def choose_route(gpu: Gpu | None, jobs: Sequence[ReadJob]) -> Route:
    """Say which route these jobs should take once its kernels are compiled. This changes nothing.

    The jobs have one chain, one type and one `decode` option, and each has at least one chunk. Without `gpu`, it is the
    route that they would take to an H100 with room to spare.
    """
    if not jobs:
        return Route("nothing is selected")
    context, forecast = jobs[0].context, None
    chain, wish = context.layout.chain, context.options.decode
    if jobs[0].field is not None or not can_convert(context.metadata.dtype, jobs[0].target.values.dtype):
        return Route(f"the GPU cannot convert {context.metadata.dtype}")
    result_bytes = sum(job.target.values.nbytes for job in jobs)
    if wish != "auto":
        reason = f'decode="{wish}"'
    elif any(job.context.cache is not None and job.context.cache.on == "device" for job in jobs):
        reason = "the cache is on the device"
    else:
        decoded_bytes = np.concatenate([job.decoded_bytes for job in jobs])
        kind = "read", gpu, context.cache is None, size_class(result_bytes)
        device_bytes, host_bytes = decoded_bytes, None
        if any(job.spans is not None for job in jobs):
            device_bytes = np.concatenate([job.device_needed_bytes for job in jobs])
            host_bytes = np.concatenate([job.needed_bytes for job in jobs])
        forecast = _forecast(estimate_decoding(chain, device_bytes, gpu, host_bytes), context, decoded_bytes, kind)
        reason = forecast.reason
    if wish != "host" and (forecast is None or forecast.on_device):
        if (decoder := chain.device_decoder(trusted=wish == "nvcomp")) is None:
            reason = f"{' + '.join(stage.description for stage in chain.host_only_stages)} has no device form"
        elif not _chunks_fit(gpu, jobs, decoder):
            reason = "decoding one chunk would exceed the memory budget"
        else:
            return Route(reason, gpu, decoder, forecast)
        forecast = None
    return Route(reason, _gatherer(gpu, jobs), None, forecast)


@contextmanager
def take_route(gpu: Gpu, jobs: Sequence[ReadJob]) -> Iterator[Route]:
    """Choose the route of a read that is done within this context, and learn from the time that it takes."""
    route = choose_route(gpu, jobs)
    if route.forecast is not None and route.gpu is not None:
        route = _while_compiling(gpu, jobs, route, route.forecast) or route
    with nullcontext() if route.forecast is None else route.forecast.timed():
        yield route


def _while_compiling(gpu: Gpu, jobs: Sequence[ReadJob], route: Route, forecast: Forecast) -> Route | None:
    """The route to take instead of this one, if its kernels are not ready."""
    layout = jobs[0].context.layout
    types = {(job.target.values.dtype, None if job.target.scale is None else job.target.working_dtype) for job in jobs}
    programs = gathers = [kernel_for(layout.chain.stored_dtype, *each).program for each in types]
    if route.decoder is not None:
        programs = [*gathers, *route.decoder.programs]
        if layout.levels and (level := layout.levels[0]).index_format:
            programs += LOOKUP_PROGRAM, *(level.checksum_decoder.programs if level.checksum_decoder else ())
    if _are_ready(gpu, programs, 0 if route.decoder is None else forecast.saved_seconds):
        return None
    # Without the gather kernel the host holds a copy of the whole result, so a large one waits for that kernel.
    can_gather = sum(job.target.values.nbytes for job in jobs) > tuning.wave_bytes or _are_ready(gpu, gathers, 0)
    return Route(_COMPILING, _gatherer(gpu, jobs) if can_gather else None)


def _gatherer(gpu: Gpu | None, jobs: Sequence[ReadJob]) -> Gpu | None:
    """The GPU, if it should gather the chunks that the host decodes."""
    result_bytes = sum(job.target.values.nbytes for job in jobs)
    partial_bytes = sum(int(job.decoded_bytes.sum()) for job in jobs if job.spans is not None)
    is_thin = result_bytes <= min(tuning.wave_bytes, partial_bytes // _THIN_RESULT_SHARE)
    is_small = is_thin or result_bytes * _SMALL_RESULT_SHARE <= tuning.wave_bytes
    return gpu if not is_small and _chunks_fit(gpu, jobs, None) else None


def _chunks_fit(gpu: Gpu | None, jobs: Sequence[ReadJob], decoder: DeviceDecoder | None) -> bool:
    costs = [chunk_costs(job, decoder, job.likely_stored_bytes) for job in jobs]
    device_bytes, pinned_bytes = np.max([(cost.device_bytes.max(), cost.pinned_bytes.max()) for cost in costs], axis=0)
    return waves.fits(gpu, int(device_bytes), int(pinned_bytes))


def fetches_whole_shards(route: Route, job: ReadJob) -> bool:
    """Whether the GPU is to find the chunks in their shards.

    It does for many small shards of which every chunk is wanted. Reading their indexes first would double the requests.
    """
    context, layout = job.context, job.context.layout
    if route.decoder is None or context.cache is not None:
        return False
    if len(layout.levels) != 1 or layout.levels[0].index_format is None:
        return False
    shard_bytes = np.prod(context.metadata.grid.largest_shape, dtype=float) * context.metadata.dtype.itemsize
    if shard_bytes * (1 if context.store.takes_device_bytes else _SHARDS_PER_WAVE) > tuning.wave_bytes:
        return False
    if not covers_its_shard(job).all():
        return False
    costs, chunks = chunk_costs(job, route.decoder, job.likely_stored_bytes), int(job.placement.entry_counts[0].max())
    return waves.fits(route.gpu, chunks * int(costs.device_bytes.max()), chunks * int(costs.pinned_bytes.max()))


@contextmanager
def take_encoder(job: WriteJob, values: Any) -> Iterator[tuple[Gpu, DeviceEncoder] | None]:
    """Choose where a write that is done within this context encodes, and learn from the time that it takes.

    It gives None for the host. The choice comes before the search for a GPU, so that a small write does not start CUDA.
    """
    context, chain, covered = job.context, job.context.layout.chain, job.covered[-1]
    if context.options.encode == "host" or is_surely_cpu(context.options.device) or not covered.any():
        yield None
        return
    gpu, forecast = gpu_of(values) if is_device_array(values) else None, None
    if context.options.encode == "auto":
        decoded_bytes, kind = job.decoded_bytes[covered], ("write", gpu, context.options.durable, bool(covered.all()))
        forecast = _forecast(estimate_encoding(chain, decoded_bytes, gpu), context, decoded_bytes, kind)
    chosen = None
    if forecast is None or forecast.on_device:
        chosen = _device_encoder(job, values, gpu, forecast)
        forecast = forecast if chosen else None
    with nullcontext() if forecast is None else forecast.timed():
        yield chosen


def _device_encoder(
    job: WriteJob, values: Any, gpu_of_values: Gpu | None, forecast: Forecast | None
) -> tuple[Gpu, DeviceEncoder] | None:
    """Pick the GPU and its encoder.

    None if it cannot encode the values, or `"auto"` should not wait for its kernels.
    """
    context, layout = job.context, job.context.layout
    if gpu_of_values is not None and not can_convert(values.dtype, context.metadata.dtype):
        return None
    encoder = layout.chain.device_encoder(layout.grid.largest_shape)
    if encoder is None or (gpu := resolve(context.options.device)) is None:
        return None
    gpu, programs = gpu_of_values or gpu, [FILL_PROGRAM, *encoder.programs]
    if gpu_of_values is not None:
        programs.insert(0, kernel_for(values.dtype, layout.chain.stored_dtype, None).program)
    return (gpu, encoder) if forecast is None or _are_ready(gpu, programs, forecast.saved_seconds) else None
