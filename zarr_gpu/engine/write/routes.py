"""Chooses where a write is encoded. The constants are measurements on an H100 beside 16 Xeon cores."""

from typing import Any

import numpy as np

from zarr_gpu.codecs.base import Codec
from zarr_gpu.codecs.chain import Chain
from zarr_gpu.codecs.device.encoding import DeviceEncoder, device_encoder
from zarr_gpu.cuda.arrays import gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.engine import waves
from zarr_gpu.engine.device_gather import can_convert
from zarr_gpu.engine.rates import COPY_RATE, WAVE_SECONDS
from zarr_gpu.engine.write.device import WaveWriter
from zarr_gpu.engine.write.host import write_on_host
from zarr_gpu.engine.write.job import Job
from zarr_gpu.engine.write.painters import FieldPainter, ValuePainter
from zarr_gpu.engine.write.sink import Sink
from zarr_gpu.engine.write.values import distinct, whole_on_host
from zarr_gpu.engine.write.wave import WaveMaker
from zarr_gpu.tables import Table, Values
from zarr_gpu.threads import core_count

# Decoded bytes a second: on one core, on the device with thousands of streams, and in one stream there.
_CORE_RATES = {"zstd": 1.8e9 / 16, "lz4": 13.3e9 / 16}
_DEVICE_RATES = {"zstd": 20e9, "lz4": 30e9}
_STREAM_RATES = {"zstd": 30e6, "lz4": 40e6}
_BUS_RATE = 54e9
# The device's encoders have no levels. Their files are a little larger than those of zstd's level 3.
_HIGHEST_ZSTD_LEVEL = 5
# Values this much smaller than a wave cross the bus in one copy.
_SMALL_VALUES_SHARE = 8


def prefers_device(chain: Chain, encoder: DeviceEncoder, decoded_bytes: Table, values_on_device: bool) -> bool:
    """The cost model: whether the device would be done with these chunks first, and compress about as well."""
    if any(map(_asks_for_a_high_level, chain.stages)):
        return False
    total_bytes, cores = int(decoded_bytes.sum()), min(core_count(), len(decoded_bytes))
    rounds = 1 + total_bytes // (waves.WAVE_BYTES * waves.LANES)
    copy_seconds = total_bytes / COPY_RATE / cores
    host_seconds, device_seconds = copy_seconds, WAVE_SECONDS
    for streams in encoder.streams:
        name, segment_bytes = streams.compressor.name, min(streams.largest, streams.compressor.segment_bytes)
        host_seconds += total_bytes / _CORE_RATES[name] / cores
        device_seconds += max(total_bytes / _DEVICE_RATES[name], rounds * segment_bytes / _STREAM_RATES[name])
    if values_on_device:
        return device_seconds < host_seconds + total_bytes / _BUS_RATE
    return device_seconds + copy_seconds + total_bytes / _BUS_RATE < host_seconds


def _asks_for_a_high_level(codec: Codec) -> bool:
    settings = codec.configuration
    if codec.name == "blosc":
        zstd_level = 2 * settings["clevel"] - 1 if settings["cname"] == "zstd" else 0
        return settings["cname"] == "lz4hc" or zstd_level > _HIGHEST_ZSTD_LEVEL
    return codec.name == "zstd" and settings["level"] > _HIGHEST_ZSTD_LEVEL


def write_fields(fields: dict[str, Values], job: Job, sink: Sink) -> None:
    write_on_host(job, sink, FieldPainter(job, fields), 0, len(job.shapes))


def write_values(values: Any, job: Job, sink: Sink) -> None:
    """`values` is a NumPy or CuPy array of the plan's shape."""
    on_device = is_device_array(values)
    encoder = _wanted_encoder(job, values, on_device)
    if encoder is not None and (gpu := resolve(job.stored.options.device)) is not None:
        gpu = gpu_of(values) if on_device else gpu
        # NumPy takes any byte but 0 for true, and Zarr allows only 1, which a cast from numbers gives.
        numbers = values.view(np.uint8) if values.dtype == job.stored.metadata.dtype == np.bool_ else values
        if _fits(gpu, maker := WaveMaker(job, numbers, encoder)):
            return WaveWriter(gpu, maker, sink).run()
    is_large = on_device and distinct(values).nbytes * _SMALL_VALUES_SHARE > waves.WAVE_BYTES
    if is_large and _fits(gpu_of(values), maker := WaveMaker(job, values, None)):
        return WaveWriter(gpu_of(values), maker, sink).run()
    painter = ValuePainter(job, whole_on_host(values) if on_device else values)
    return write_on_host(job, sink, painter, 0, len(job.shapes))


def _wanted_encoder(job: Job, values: Any, on_device: bool) -> DeviceEncoder | None:
    """Settled before the device is, so that a small write of NumPy values does not start CUDA."""
    options, layout, dtype = job.stored.options, job.stored.layout, job.stored.metadata.dtype
    if options.encode == "host" or options.device == "cpu" or not job.covered[-1].any():
        return None
    if on_device and not can_convert(values.dtype, dtype):
        return None
    encoder = device_encoder(layout.chain, layout.grid.largest_shape)
    if encoder is None or options.encode == "device":
        return encoder
    return encoder if prefers_device(layout.chain, encoder, job.chunk_bytes[job.covered[-1]], on_device) else None


def _fits(gpu: Gpu, maker: WaveMaker) -> bool:
    return waves.fits(gpu, int(maker.costs.device_bytes.max()), int(maker.costs.pinned_bytes.max()))
