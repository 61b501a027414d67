"""Chooses how a read reaches the GPU. The constants are measurements on an H100 beside 16 Xeon cores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.chain import Chain
from zarr_gpu.codecs.device.decoding import DeviceDecoder, device_decoder
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine import waves
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.device_read import chunk_costs
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.rates import COPY_RATE, WAVE_SECONDS
from zarr_gpu.engine.whole_shards import covers_its_shard
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.tables import Table
from zarr_gpu.threads import core_count

# Decoded bytes a second: one host core by compressor, and from files to the device.
_CORE_RATES = {"zstd": 0.44e9, "lz4": 0.75e9, "gzip": 0.3e9}
_DEVICE_RATE = 45e9
# Opening and reading one small file, which no second thread speeds up.
_HOST_CHUNK_SECONDS = 8e-6
# A wave waits for its slowest stream: (bytes, seconds) for one zstd chunk, and for checking and decoding LZ4.
_SERIAL_SECONDS = {
    "zstd": ((0, 64 * KiB, 256 * KiB), (0.0, 1.2e-3, 2.3e-3)),
    "lz4": ((0, 64 * KiB, 1 * MiB, 1024 * MiB), (0.0, 4.5e-3, 42e-3, 42.0)),
    "gzip": ((0, 1024 * MiB), (0.0, 15.0)),
}
# Blosc's streams in its default blocks.
_BLOSC_STREAM_BYTES = 128 * KiB
# A result this much smaller than a wave is gathered on the host and crosses the bus in one copy.
_SMALL_RESULT_SHARE = 32
# Shards go to the device whole only if a wave holds this many, since waves cannot divide them.
# A store that fills device memory takes any that fit, as it gains most from long reads.
_SHARDS_PER_WAVE = 4


@dataclass(frozen=True)
class Route:
    reason: str
    decoder: DeviceDecoder | None = None  # None: the host decodes
    gathers_on_device: bool = False

    @property
    def name(self) -> str:
        return "host" if self.decoder is None else "device"


def prefers_device(chain: Chain, decoded_bytes: Table) -> bool:
    """The cost model: whether the device would be done with these chunks before the host."""
    total_bytes, stream_bytes = int(decoded_bytes.sum()), int(decoded_bytes.max())
    core_seconds, serial_seconds = total_bytes / COPY_RATE, 0.0
    for stage in chain.stages:
        compressor = "gzip" if stage.name == "zlib" else stage.name
        if stage.name == "blosc":
            compressor = stage.configuration["cname"].removesuffix("hc")
            stream_bytes = min(stream_bytes, _BLOSC_STREAM_BYTES)
        core_seconds += total_bytes / _CORE_RATES.get(compressor, COPY_RATE)
        if compressor in _SERIAL_SECONDS:
            serial_seconds += float(np.interp(stream_bytes, *_SERIAL_SECONDS[compressor]))
    host_seconds = core_seconds / min(core_count(), len(decoded_bytes)) + _HOST_CHUNK_SECONDS * len(decoded_bytes)
    rounds = 1 + total_bytes // (waves.WAVE_BYTES * waves.LANES)
    return rounds * (WAVE_SECONDS + serial_seconds) + total_bytes / _DEVICE_RATE < host_seconds


def choose_route(gpu: Gpu | None, jobs: Sequence[Job]) -> Route:
    """For jobs of one chain, one type and one `decode` option, each with at least one chunk.

    Without `gpu`, the route that they would take to one with room to spare.
    """
    stored = jobs[0].stored
    chain, wish = stored.layout.chain, stored.options.decode
    if jobs[0].field is not None or not can_convert(stored.metadata.dtype, jobs[0].target.values.dtype):
        return Route(f"the GPU cannot convert {stored.metadata.dtype}")
    is_cached = any(job.stored.cache is not None and job.stored.cache.on == "device" for job in jobs)
    if wish == "host":
        reason = 'decode="host"'
    elif (
        wish == "auto"
        and not is_cached
        and not prefers_device(chain, np.concatenate([job.decoded_bytes for job in jobs]))
    ):
        reason = "the host is quicker for these chunks"
    elif (decoder := device_decoder(chain, trusted=wish == "nvcomp")) is None:
        reason = f"{' + '.join(_host_only_stages(chain))} has no device form"
    elif not _chunks_fit(gpu, jobs, decoder):
        reason = "decoding one chunk would exceed the memory budget"
    else:
        reason = "the cache is on the device" if is_cached else "the device is quicker for these chunks"
        return Route(reason if wish == "auto" else f'decode="{wish}"', decoder, True)
    is_small = sum(job.target.values.nbytes for job in jobs) * _SMALL_RESULT_SHARE <= waves.WAVE_BYTES
    return Route(reason, None, not is_small and _chunks_fit(gpu, jobs, None))


def _host_only_stages(chain: Chain) -> list[str]:
    return [
        f"blosc with {stage.configuration['cname']}" if stage.name == "blosc" else stage.name
        for stage in chain.stages
        if device_decoder(Chain(chain.axes, chain.stored_dtype, [stage])) is None
    ]


def _chunks_fit(gpu: Gpu | None, jobs: Sequence[Job], decoder: DeviceDecoder | None) -> bool:
    costs = [chunk_costs(job, decoder, job.likely_stored_bytes) for job in jobs]
    device_bytes, pinned_bytes = np.max([(cost.device_bytes.max(), cost.pinned_bytes.max()) for cost in costs], axis=0)
    return waves.fits(gpu, int(device_bytes), int(pinned_bytes))


def wants_whole_shards(gpu: Gpu, job: Job) -> bool:
    """Many small shards of which every chunk is wanted: reading their indexes first would double the requests."""
    layout, shard_shape = job.stored.layout, job.stored.metadata.grid.largest_shape
    if job.stored.cache is not None or len(layout.levels) != 1 or layout.levels[0].index_format is None:
        return False
    per_wave = 1 if job.stored.store.takes_device_bytes else _SHARDS_PER_WAVE
    if np.prod(shard_shape, dtype=float) * job.stored.metadata.dtype.itemsize * per_wave > waves.WAVE_BYTES:
        return False
    if not covers_its_shard(job).all():
        return False
    decoder = device_decoder(layout.chain, trusted=job.stored.options.decode == "nvcomp")
    costs, chunks = chunk_costs(job, decoder, job.likely_stored_bytes), int(job.placement.entry_counts[0].max())
    return waves.fits(gpu, chunks * int(costs.device_bytes.max()), chunks * int(costs.pinned_bytes.max()))
