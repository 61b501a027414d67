"""A chain's encoders on the device."""

from dataclasses import dataclass

from zarr_gpu.codecs.base import Codec
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device.compressors import MAX_STREAM_BYTES
from zarr_gpu.codecs.device.ranges_encode import RANGE_TABLE_BYTES, Ranges, back_to_back
from zarr_gpu.codecs.device.streams_encode import (
    Crc32cEncoder,
    Lz4Encoder,
    StageEncoder,
    Streams,
    ZstdEncoder,
)
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.tables import Shape, Table


@dataclass(frozen=True, eq=False)
class DeviceEncoder:
    """The figures are for the largest chunk."""

    stages: list[StageEncoder]
    streams: list[Streams]
    scratch_bytes: int  # beyond the decoded chunk
    stored_bound: int

    def encode(self, work: Workspace, addresses: Table, sizes: Table) -> tuple[int, Table]:
        """Where the stored bytes of these chunks, at least one, will lie back to back, and the size of each."""
        chunks = Ranges.whole(addresses, sizes)
        for stage in self.stages:
            chunks = stage.encode(work, chunks)
        return back_to_back(work, chunks), chunks.chunk_sizes


def device_encoder(chain: CodecChain, largest_shape: Shape) -> DeviceEncoder | None:
    """None if a stage has no device form, or none for chunks this large."""
    forms = chain.forms(largest_shape)
    stages: list[StageEncoder] = []
    streams: list[Streams] = []
    scratch_bytes = 0
    for number, (codec, form) in enumerate(zip(chain.stages, forms, strict=False)):
        if (
            (stage := _stage_encoder(codec)) is None
            or form.dtype.hasobject
            or form.bound > (codec.max_bytes or 1 << 62)
        ):
            return None
        stages.append(stage)
        streams += filter(None, [stage.streams(form.bound)])
        joins = number > 0  # what an earlier stage gave in several ranges
        scratch_bytes += stage.scratch_bytes(form.bound) + joins * _packed_bytes(form.bound)
    if any(each.largest > MAX_STREAM_BYTES for each in streams):
        return None
    scratch_bytes += sum(each.scratch_bytes for each in streams) + _packed_bytes(forms[-1].bound)
    return DeviceEncoder(stages, streams, scratch_bytes, forms[-1].bound)


def _packed_bytes(size: int) -> int:
    return size + size // 512 + RANGE_TABLE_BYTES


def _stage_encoder(codec: Codec) -> StageEncoder | None:
    settings = codec.configuration
    match codec.name:
        case "zstd" if not settings["checksum"]:  # the kernel writes none
            return ZstdEncoder()
        case "lz4":
            return Lz4Encoder()
        case "blosc" if settings["clevel"]:
            from zarr_gpu.codecs.device.blosc_encode import COMPRESSORS, BloscEncoder  # loads numcodecs

            return BloscEncoder(settings) if settings["cname"] in COMPRESSORS else None
        case "crc32c":
            return Crc32cEncoder(at_start=settings["location"] == "start")
    return None
