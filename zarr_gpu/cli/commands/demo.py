"""Write a small sharded volume, read it back whole and as crops, and check the values."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.api.opening import open_array
from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.arguments import add_device
from zarr_gpu.cli.timing import timed
from zarr_gpu.errors import ZarrError
from zarr_gpu.testing import is_simulated

SHAPE, SHARDS, CHUNKS = (256, 512, 512), (128, 256, 256), (32, 32, 64)
CROP, CROP_COUNT = (64, 64, 64), 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="zarr-gpu-demo-") as folder:
        array = create_array(
            folder, shape=SHAPE, dtype="uint16", chunks=CHUNKS, shards=SHARDS, device=arguments.device, durable=False
        )
        volume = _volume()
        array[...] = volume
        array = open_array(folder, device=arguments.device)
        document = {
            "device": array.device,
            "simulated": is_simulated() and array.xp is not np,
            "module": array.xp.__name__,
            "route": array.explain(...).route,
            "bytes": volume.nbytes,
            "stored_bytes": sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()),
            "bytes_per_second": volume.nbytes / _time_and_check(array, array.read, volume),
            "crops_per_second": CROP_COUNT / _time_crops(array, volume),
        }
    output.show(arguments.json, document, _lines(document))
    return output.DONE


def _lines(document: dict[str, Any]) -> Iterator[str]:
    megabytes = f"{document['bytes'] / 1e6:.0f} MB as {document['stored_bytes'] / 1e6:.0f}"
    device = document["device"] + " (a simulated GPU, whose rates mean nothing)" * document["simulated"]
    yield f"device  {device}, so arrays are {document['module']}.ndarray"
    yield f"wrote   {SHAPE} uint16 in shards of {SHARDS}: {megabytes}"
    yield f"whole   {document['bytes_per_second'] / 1e9:.2f} GB/s on the {document['route']} route"
    yield f"crops   {document['crops_per_second']:,.0f} a second, as a float32 batch of {(CROP_COUNT, *CROP)}"
    yield "All values are right."


def _volume() -> np.ndarray:
    """Return a smooth pattern with noise on it, which compresses about as a camera's picture does."""
    z, y, x = (np.arange(size, dtype="float32") for size in SHAPE)
    waves = (200 + 100 * np.sin(y / 40)[:, None] * np.cos(x / 30)).astype("uint16")
    volume = np.random.default_rng(0).integers(0, 16, SHAPE, dtype="uint16")
    volume += waves
    volume += z.astype("uint16")[:, None, None]
    return volume


def _time_crops(array: Array, volume: np.ndarray) -> float:
    origins = np.random.default_rng(1).integers(0, np.subtract(SHAPE, CROP) + 1, (CROP_COUNT, len(CROP)))
    expected = np.lib.stride_tricks.sliding_window_view(volume, CROP)[tuple(origins.T)]
    return _time_and_check(array, lambda: array.read_boxes(origins, CROP, dtype="float32"), expected)


def _time_and_check(array: Array, read: Callable[[], Any], expected: np.ndarray) -> float:
    """Check the values of a second read and return its time. The first compiles kernels and pins memory."""
    read()
    values, seconds = timed(array, read)
    if not np.array_equal(values if isinstance(values, np.ndarray) else values.get(), expected):
        raise ZarrError("the values that were read differ from those that were written")
    return seconds
