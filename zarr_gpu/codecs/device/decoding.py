"""A chain's device form: rows of stored bytes in, rows of decoded bytes out."""

from collections.abc import Iterator, Sequence

import numpy as np

from zarr_gpu.codecs.base import Codec, ElementCodec
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device.blosc_decode import COMPRESSORS, BloscDecoder
from zarr_gpu.codecs.device.crc32c import Crc32cDecoder
from zarr_gpu.codecs.device.filters import filter_decoder
from zarr_gpu.codecs.device.inflate import Inflate
from zarr_gpu.codecs.device.nvcomp_decode import Lz4, TrustedZstd
from zarr_gpu.codecs.device.plugin import PluginDecoder
from zarr_gpu.codecs.device.shuffle import MAX_ITEM_BYTES, ShuffleDecoder
from zarr_gpu.codecs.device.steps import StageDecoder
from zarr_gpu.codecs.device.streams import Decompressor, StreamDecoder
from zarr_gpu.codecs.device.zstd import Zstd
from zarr_gpu.cuda.workspace import DeviceBatch, Workspace
from zarr_gpu.tables import Table


class DeviceDecoder:
    """Holds no device state, so threads and devices may share it."""

    def __init__(self, stages: Sequence[tuple[Codec, StageDecoder]]) -> None:
        self._stages = stages

    def scratch_bytes(self, decoded_bytes: Table) -> Table:
        """All the device memory that each chunk needs beyond its stored bytes, its output included."""
        total = np.zeros_like(decoded_bytes)
        for decoder, capacities in self._with_capacities(decoded_bytes):
            total += decoder.scratch_bytes(capacities)
        return total

    def decode(self, work: Workspace, rows: DeviceBatch, decoded_bytes: Table) -> DeviceBatch:
        """Rows lie at any address. It is the gather that refuses those of another size than `decoded_bytes`."""
        if not rows.count:
            return rows
        for decoder, capacities in reversed(list(self._with_capacities(decoded_bytes))):
            rows = decoder.decode(work, rows, capacities)
        return rows

    def _with_capacities(self, sizes: Table) -> Iterator[tuple[StageDecoder, Table]]:
        """In encoding order. After a compressor, sizes are only bounds."""
        for codec, decoder in self._stages:
            yield decoder, sizes
            sizes = codec.encoded_bound(sizes)


def device_decoder(chain: CodecChain, trusted: bool = False) -> DeviceDecoder | None:
    """None if a stage has no device form. `trusted` picks nvCOMP's zstd, which is not safe on damaged chunks."""
    stages = []
    for codec in chain.stages:
        if _decodes_to_itself(codec):
            continue
        decoder = _stage_decoder(codec, TrustedZstd() if trusted else Zstd())
        if decoder is None:
            return None
        stages.append((codec, decoder))
    return DeviceDecoder(stages)


def _decodes_to_itself(codec: Codec) -> bool:
    if codec.name == "shuffle":
        return codec.configuration["elementsize"] <= 1
    return codec.name in ("bitround", "reshape", "zarrs.squeeze")


def _stage_decoder(codec: Codec, zstd: Decompressor) -> StageDecoder | None:
    if codec.device is not None:
        return PluginDecoder(codec)
    configuration = codec.configuration
    match codec.name:
        case "zstd":
            return StreamDecoder(zstd)
        case "lz4":
            return StreamDecoder(Lz4(), prefixed=True)
        case "gzip" | "zlib":
            return StreamDecoder(Inflate())
        case "blosc" if configuration["cname"] in COMPRESSORS:
            return BloscDecoder(zstd, expects_zstd=configuration["cname"] == "zstd")
        case "crc32c":
            return Crc32cDecoder(at_start=configuration["location"] == "start")
        case "shuffle" if configuration["elementsize"] <= MAX_ITEM_BYTES:
            return ShuffleDecoder(configuration["elementsize"])
    return filter_decoder(codec) if isinstance(codec, ElementCodec) else None
