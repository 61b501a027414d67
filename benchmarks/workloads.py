"""The arrays and reads that are timed, at each size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.fields import (
    Field,
    Shape,
    dtype_of,
    labels,
    microscopy,
    noise,
    photographs,
    rare_frames,
    simulation,
    weather,
)
from zarr_gpu.limits import GiB, KiB, MiB


@dataclass(frozen=True)
class Layout:
    field: Field
    shape: Shape
    chunks: Shape
    codec: str
    shards: Shape | None = None
    zarr_format: int = 3
    order: str = "C"  # in v2

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.field)


@dataclass(frozen=True)
class Boxes:
    """A batch of boxes at uniformly random places, not aligned to chunks."""

    layout: str
    shape: Shape
    count: int

    def origins(self, array_shape: Shape) -> np.ndarray:
        last = np.subtract(array_shape, self.shape)
        return np.random.default_rng(0).integers(0, last + 1, (self.count, len(self.shape)))

    def selections(self, array_shape: Shape) -> list[tuple[slice, ...]]:
        return [
            tuple(slice(start, start + size) for start, size in zip(origin, self.shape, strict=True))
            for origin in self.origins(array_shape).tolist()
        ]


@dataclass(frozen=True)
class Size:
    name: str
    layouts: dict[str, Layout]
    crops: dict[str, Boxes]
    window: Boxes  # read one at a time, for latency
    remote_crops: Boxes
    points: int = 100_000
    rows: int = 4096
    batches: int = 32  # in a run of the loader
    peer_batches: int = 32  # of those, the first ones, which a peer reads
    dataloaders: bool = True  # whether peers also run in a PyTorch DataLoader
    arrays: int = 1000  # in the hierarchy
    decoder_batches: tuple[int, int] = (GiB, 64 * MiB)
    decoder_chunks: tuple[int, ...] = (64 * KiB, 256 * KiB, MiB, 4 * MiB, 32 * MiB)
    repeats: int = 5
    trial_seconds: float = 10  # a contender that has taken this long, with its checks, is not repeated further


ZSTD = {"name": "zstd", "configuration": {"level": 3, "checksum": False}}
CUBE, STACK = (1024, 1024, 1024), (512, 1024, 1024)
WHOLE_READS = {
    "zstd-32K-sharded": Layout(microscopy, CUBE, (1, 128, 128), "zstd", (32, 1024, 1024)),
    "zstd-64K-sharded": Layout(microscopy, CUBE, (32, 32, 32), "zstd", (256, 256, 512)),
    "zstd-256K-sharded": Layout(microscopy, CUBE, (32, 64, 64), "zstd", (256, 256, 512)),
    "zstd-1M": Layout(weather, STACK, (1, 512, 512), "zstd"),
    "zstd-16M": Layout(weather, STACK, (4, 1024, 1024), "zstd"),
    "zstd-1M-labels": Layout(labels, STACK, (64, 64, 64), "zstd"),
    "blosc-zstd-256K-sharded": Layout(microscopy, CUBE, (32, 64, 64), "blosc-zstd", (256, 256, 512)),
    "blosc-lz4-2M-v2": Layout(microscopy, CUBE, (64, 128, 128), "blosc-lz4", zarr_format=2),
    "gzip-1M": Layout(microscopy, CUBE, (32, 128, 128), "gzip"),
}

MANY_FILES = "100,000 files of 512 bytes"
# Unless the name says otherwise, a chunk is a file of 1 MiB of zstd. Most of these arrays are 32 MiB.
ODD_LAYOUTS = {
    "1-D": Layout(weather, (1 << 23,), (1 << 18,), "zstd"),
    "5-D": Layout(microscopy, (4, 4, 16, 256, 256), (2, 2, 8, 128, 128), "zstd"),
    "uint8": Layout(photographs, (32, 1024, 1024), (16, 256, 256), "zstd"),
    "float64": Layout(simulation, (16, 512, 512), (8, 128, 128), "zstd"),
    "4 KiB chunks in shards": Layout(microscopy, (32, 256, 512), (8, 16, 16), "zstd", (32, 256, 256)),
    "64 MiB chunks": Layout(microscopy, (64, 1024, 1024), (32, 1024, 1024), "zstd"),
    "2,000 files of 512 bytes": Layout(microscopy, (640, 800), (16, 16), "zstd"),
    MANY_FILES: Layout(microscopy, (4000, 6400), (16, 16), "zstd"),
    "mostly missing": Layout(rare_frames, (2048, 128, 128), (1, 128, 128), "zstd"),
    "incompressible": Layout(noise, (64, 512, 512), (32, 128, 128), "zstd"),
    "uncompressed": Layout(microscopy, (64, 512, 512), (32, 128, 128), "none"),
    "order F": Layout(microscopy, (64, 512, 512), (32, 128, 128), "blosc-lz4", zarr_format=2, order="F"),
}

# What goes through each interface: 32 KiB in four chunks, and 32 MiB in chunks of 256 KiB.
INPUTS = {
    "tiny": Layout(microscopy, (4, 64, 64), (4, 32, 32), "zstd"),
    "large": Layout(microscopy, (64, 512, 512), (16, 64, 128), "zstd"),
}
# 8 and 80 MiB, in chunks of 64 KiB.
SCALES = {
    f"{times}x": Layout(microscopy, (16 * times, 512, 512), (8, 64, 64), "zstd", (8, 256, 512)) for times in (1, 10)
}
# Chunks of 2 MiB and 64 planes, unless the name says otherwise.
DEEP_CHUNKS = {
    f"deep, {codec}": Layout(microscopy, (64, 512, 512), (64, 128, 128), codec)
    for codec in ("none", "blosc-lz4", "blosc-zstd", "zstd", "gzip")
} | {
    "deep, 8 MiB blosc-zstd in shards": Layout(weather, (64, 512, 512), (32, 256, 256), "blosc-zstd", (32, 512, 512)),
    "deep, 5-D blosc-lz4 in v2": Layout(microscopy, (1, 2, 40, 500, 500), (1, 1, 40, 250, 250), "blosc-lz4", None, 2),
}
FIXED_SIZE = ODD_LAYOUTS | INPUTS | SCALES | DEEP_CHUNKS

# Each other array is 2 GiB.
FULL = Size(
    "full",
    layouts=WHOLE_READS
    | FIXED_SIZE
    | {
        "zstd-64K-table": Layout(microscopy, (1 << 20, 1024), (32, 1024), "zstd", (1 << 15, 1024)),
        "zstd-16M-dates": Layout(weather, (128, 2048, 2048), (1, 2048, 2048), "zstd"),
    },
    crops={
        "crops-3d": Boxes("zstd-256K-sharded", (128, 128, 128), 64),
        "crops-2d": Boxes("zstd-32K-sharded", (1, 256, 256), 512),
        "timesteps": Boxes("zstd-1M", (2, 1024, 1024), 8),
        "blosc-crops": Boxes("blosc-lz4-2M-v2", (32, 128, 128), 64),
    },
    window=Boxes("zstd-64K-sharded", (1, 64, 64), 200),
    remote_crops=Boxes("zstd-256K-sharded", (64, 64, 64), 64),
)


def _halved(layout: Layout, times: int) -> Layout:
    """Halves the axis that holds the most files, and leaves chunks and shards as they are."""
    shape = np.array(layout.shape)
    for _ in range(times):
        shape[np.argmax(shape // (layout.shards or layout.chunks))] //= 2
    return replace(layout, shape=tuple(shape.tolist()))


# Each other array is 128 MiB. Batches of crops shrink too, so that they overlap little more than at full size.
SMALL = replace(
    FULL,
    name="small",
    layouts={name: _halved(layout, 4) for name, layout in FULL.layouts.items()} | FIXED_SIZE,
    crops={name: replace(boxes, count=max(2, boxes.count // 16)) for name, boxes in FULL.crops.items()},
    remote_crops=replace(FULL.remote_crops, count=16),
    decoder_batches=(128 * MiB, 32 * MiB),
    trial_seconds=1,
)


def _tiny(layout: Layout) -> Layout:
    rank = len(layout.shape)
    shards = layout.shards and (8, 16, 16)[-rank:]
    return replace(layout, shape=(2, 2, 8, 16, 32)[-rank:], chunks=(1, 2, 8, 8, 16)[-rank:], shards=shards)


def _few(boxes: Boxes) -> Boxes:
    return Boxes(boxes.layout, (2, 5, 7), 2)


# Shows that the rows run and give right values. Its times mean nothing.
TINY = replace(
    SMALL,
    name="tiny",
    layouts={name: _tiny(layout) for name, layout in SMALL.layouts.items()},
    crops={name: _few(boxes) for name, boxes in SMALL.crops.items()},
    window=_few(SMALL.window),
    remote_crops=_few(SMALL.remote_crops),
    points=20,
    rows=5,
    batches=2,
    dataloaders=False,
    arrays=12,
    decoder_batches=(16384, 4096),
    decoder_chunks=(2048,),
    repeats=0,
)

SIZES = {size.name: size for size in (TINY, SMALL, FULL)}


def metadata(layout: Layout) -> tuple[str, dict[str, Any]]:
    """The name and content of the array's metadata file. Every writer starts from the same one."""
    return (".zarray", _v2(layout)) if layout.zarr_format == 2 else ("zarr.json", _v3(layout))


def _v2(layout: Layout) -> dict[str, Any]:
    compressors = {"blosc-lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}}
    return {
        "zarr_format": 2,
        "shape": layout.shape,
        "chunks": layout.chunks,
        "dtype": layout.dtype.str,
        "fill_value": 0,
        "order": layout.order,
        "filters": None,
        "compressor": compressors[layout.codec],
    }


def _v3(layout: Layout) -> dict[str, Any]:
    compressors = {
        "zstd": ZSTD,
        "gzip": _named("gzip", level=1),
        "blosc-lz4": _named(
            "blosc", cname="lz4", clevel=5, shuffle="shuffle", typesize=layout.dtype.itemsize, blocksize=0
        ),
        "blosc-zstd": _named(
            "blosc", cname="zstd", clevel=3, shuffle="bitshuffle", typesize=layout.dtype.itemsize, blocksize=0
        ),
    }
    little_endian = _named("bytes", endian="little")
    codecs = [little_endian] if layout.codec == "none" else [little_endian, compressors[layout.codec]]
    if layout.shards:
        index_codecs = [little_endian, {"name": "crc32c"}]
        codecs = [_named("sharding_indexed", chunk_shape=layout.chunks, codecs=codecs, index_codecs=index_codecs)]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": layout.shape,
        "data_type": layout.dtype.name,
        "fill_value": 0,
        "chunk_grid": _named("regular", chunk_shape=layout.shards or layout.chunks),
        "chunk_key_encoding": _named("default", separator="/"),
        "codecs": codecs,
    }


def _named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}
