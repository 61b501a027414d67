"""Chooses where chunks are decoded and encoded: on the GPU, or on the host's cores.

The constants are measurements on an H100 beside 16 Xeon cores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.codecs.base import COPY_RATES, Rates
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_decoding import DeviceDecoder
from zarr_gpu.codecs.device_encoding import DeviceEncoder
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine import waves
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.job import ReadJob
from zarr_gpu.engine.read.device import chunk_costs
from zarr_gpu.engine.read.locate import covers_its_shard
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.tables import Table
from zarr_gpu.threads import core_count
from zarr_gpu.tuning import tuning

# Bytes a second: one core's copy, from the page cache or to pinned memory; and pinned memory across the bus.
_COPY_RATE, _BUS_RATE = COPY_RATES.core, 54e9
# The least that a wave takes. A small read on the device takes 2 ms, of which zstd's serial stage is 1.2.
_WAVE_SECONDS = 0.8e-3
# Opening and reading one small file, which no second thread speeds up.
_HOST_CHUNK_SECONDS = 8e-6
# A result this much smaller than a wave is gathered on the host and crosses the bus in one copy.
_SMALL_RESULT_SHARE = 32
# Shards go to the device whole only if a wave holds this many, since waves cannot divide them.
# A store that fills device memory takes any that fit, as it gains most from long reads.
_SHARDS_PER_WAVE = 4


@dataclass(frozen=True)
class Route:
    """How chunks reach a result."""

    reason: str
    gpu: Gpu | None = None  # the one that gathers; None if the host does
    decoder: DeviceDecoder | None = None  # None if the host decodes

    @property
    def name(self) -> str:
        return "host" if self.decoder is None else "device"

    def with_more_on_host(self) -> "Route":
        """The host decodes; or, if it did already, it gathers too."""
        return Route(self.reason, None if self.decoder is None else self.gpu)


HOST_ROUTE = Route("the result is a NumPy array")


def device_is_quicker(
    stages: Sequence[Rates], decoded_bytes: Table, host_seconds: float, device_seconds: float
) -> bool:
    """The cost model of reads and writes. The seconds are what each side spends beside its codecs."""
    total_bytes, cores = int(decoded_bytes.sum()), min(core_count(), len(decoded_bytes))
    rounds, largest = 1 + total_bytes // (tuning.wave_bytes * waves.LANES), int(decoded_bytes.max())
    host_seconds += total_bytes / _COPY_RATE / cores
    device_seconds += rounds * _WAVE_SECONDS
    for rates in stages:
        host_seconds += total_bytes / rates.core / cores
        serial_seconds = min(largest, rates.longest_stream_bytes) / rates.stream + largest / rates.checksum
        device_seconds += max(total_bytes / rates.device, rounds * serial_seconds)
    return device_seconds < host_seconds


def prefers_device_decoding(chain: CodecChain, decoded_bytes: Table) -> bool:
    """Whether the device would be done with these chunks before the host."""
    host_seconds, bus_seconds = _HOST_CHUNK_SECONDS * len(decoded_bytes), int(decoded_bytes.sum()) / _BUS_RATE
    return device_is_quicker(chain.decoding_rates, decoded_bytes, host_seconds, bus_seconds)


def prefers_device_encoding(chain: CodecChain, decoded_bytes: Table, values_on_device: bool) -> bool:
    """Whether the device would be done with these chunks before the host, and compress about as well."""
    if (stages := chain.encoding_rates) is None:
        return False
    total_bytes = int(decoded_bytes.sum())
    if values_on_device:
        return device_is_quicker(stages, decoded_bytes, total_bytes / _BUS_RATE, 0)
    staging_seconds = total_bytes / _COPY_RATE / min(core_count(), len(decoded_bytes))
    return device_is_quicker(stages, decoded_bytes, 0, staging_seconds + total_bytes / _BUS_RATE)


def choose_route(gpu: Gpu | None, jobs: Sequence[ReadJob]) -> Route:
    """For jobs of one chain, one type and one `decode` option, each with at least one chunk.

    Without `gpu`, the route that they would take to one with room to spare.
    """
    if not jobs:
        return Route("nothing is selected")
    context = jobs[0].context
    chain, wish = context.layout.chain, context.options.decode
    if jobs[0].field is not None or not can_convert(context.metadata.dtype, jobs[0].target.values.dtype):
        return Route(f"the GPU cannot convert {context.metadata.dtype}")
    is_cached = any(job.context.cache is not None and job.context.cache.on == "device" for job in jobs)
    if wish == "host":
        reason = 'decode="host"'
    elif (
        wish == "auto"
        and not is_cached
        and not prefers_device_decoding(chain, np.concatenate([job.decoded_bytes for job in jobs]))
    ):
        reason = "the host is quicker for these chunks"
    elif (decoder := chain.device_decoder(trusted=wish == "nvcomp")) is None:
        reason = f"{' + '.join(stage.description for stage in chain.host_only_stages)} has no device form"
    elif not _chunks_fit(gpu, jobs, decoder):
        reason = "decoding one chunk would exceed the memory budget"
    else:
        reason = "the cache is on the device" if is_cached else "the device is quicker for these chunks"
        return Route(reason if wish == "auto" else f'decode="{wish}"', gpu, decoder)
    is_small = sum(job.target.values.nbytes for job in jobs) * _SMALL_RESULT_SHARE <= tuning.wave_bytes
    return Route(reason, gpu if not is_small and _chunks_fit(gpu, jobs, None) else None)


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


def choose_encoder(job: WriteJob, values: Any, on_device: bool) -> DeviceEncoder | None:
    """None if the host is to encode. It is chosen before the GPU is, so that a small write does not start CUDA."""
    options, layout, dtype = job.context.options, job.context.layout, job.context.metadata.dtype
    if options.encode == "host" or options.device == "cpu" or not job.covered[-1].any():
        return None
    if on_device and not can_convert(values.dtype, dtype):
        return None
    encoder = layout.chain.device_encoder(layout.grid.largest_shape)
    if encoder is None or options.encode == "device":
        return encoder
    return encoder if prefers_device_encoding(layout.chain, job.decoded_bytes[job.covered[-1]], on_device) else None
