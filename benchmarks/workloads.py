"""The arrays and reads that are timed, at each size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.fields import Field, Shape, labels, microscopy, noise, photographs, rare_frames, simulation, weather


@dataclass(frozen=True)
class Layout:
    field: Field
    shape: Shape
    chunks: Shape
    codec: str
    shards: Shape | None = None
    zarr_format: int = 3
    order: str = "C"  # in v2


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
    arrays: int = 1000  # in the hierarchy
    repeats: int = 5
    trial_seconds: float = 10  # a contender that has run for this long is not repeated further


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

# Unless the name says otherwise, a chunk is a file of 1 MiB of zstd. These have the same size in every run.
ODD_LAYOUTS = {
    "1-D": Layout(weather, (1 << 24,), (1 << 18,), "zstd"),
    "5-D": Layout(microscopy, (8, 4, 16, 256, 256), (2, 2, 8, 128, 128), "zstd"),
    "uint8": Layout(photographs, (64, 1024, 1024), (16, 256, 256), "zstd"),
    "float64": Layout(simulation, (32, 512, 512), (8, 128, 128), "zstd"),
    "4 KiB chunks in shards": Layout(microscopy, (32, 512, 512), (8, 16, 16), "zstd", (32, 256, 256)),
    "64 MiB chunks": Layout(microscopy, (64, 1024, 1024), (32, 1024, 1024), "zstd"),
    "100,000 files of 512 bytes": Layout(microscopy, (4000, 6400), (16, 16), "zstd"),
    "mostly missing": Layout(rare_frames, (2048, 128, 128), (1, 128, 128), "zstd"),
    "incompressible": Layout(noise, (128, 512, 512), (32, 128, 128), "zstd"),
    "uncompressed": Layout(microscopy, (128, 512, 512), (32, 128, 128), "none"),
    "order F": Layout(microscopy, (128, 512, 512), (32, 128, 128), "blosc-lz4", zarr_format=2, order="F"),
}

# Each array is 2 GiB.
FULL = Size(
    "full",
    layouts=WHOLE_READS
    | ODD_LAYOUTS
    | {
        "zstd-64K-table": Layout(microscopy, (1 << 20, 1024), (32, 1024), "zstd", (1 << 15, 1024)),
        "zstd-16M-dates": Layout(weather, (128, 2048, 2048), (1, 2048, 2048), "zstd"),
    },
    crops={
        "crops-3d": Boxes("zstd-256K-sharded", (128, 128, 128), 64),
        "crops-2d": Boxes("zstd-32K-sharded", (1, 256, 256), 512),
        "timesteps": Boxes("zstd-1M", (2, 1024, 1024), 8),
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


# Each array is 128 MiB. Batches of crops shrink too, so that they overlap little more than at full size.
SMALL = replace(
    FULL,
    name="small",
    layouts={name: _halved(layout, 4) for name, layout in FULL.layouts.items()} | ODD_LAYOUTS,
    crops={name: replace(boxes, count=max(2, boxes.count // 16)) for name, boxes in FULL.crops.items()},
    remote_crops=replace(FULL.remote_crops, count=16),
    trial_seconds=3,
)

SIZES = {size.name: size for size in (SMALL, FULL)}


def metadata(layout: Layout, dtype: np.dtype) -> tuple[str, dict[str, Any]]:
    """The name and content of the array's metadata file. Every writer starts from the same one."""
    return (".zarray", _v2(layout, dtype)) if layout.zarr_format == 2 else ("zarr.json", _v3(layout, dtype))


def _v2(layout: Layout, dtype: np.dtype) -> dict[str, Any]:
    compressors = {"blosc-lz4": {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}}
    return {
        "zarr_format": 2,
        "shape": layout.shape,
        "chunks": layout.chunks,
        "dtype": dtype.str,
        "fill_value": 0,
        "order": layout.order,
        "filters": None,
        "compressor": compressors[layout.codec],
    }


def _v3(layout: Layout, dtype: np.dtype) -> dict[str, Any]:
    compressors = {
        "zstd": _named("zstd", level=3, checksum=False),
        "gzip": _named("gzip", level=1),
        "blosc-zstd": _named(
            "blosc", cname="zstd", clevel=3, shuffle="bitshuffle", typesize=dtype.itemsize, blocksize=0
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
        "data_type": dtype.name,
        "fill_value": 0,
        "chunk_grid": _named("regular", chunk_shape=layout.shards or layout.chunks),
        "chunk_key_encoding": _named("default", separator="/"),
        "codecs": codecs,
    }


def _named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}
