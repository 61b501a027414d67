"""Write a small sharded volume, read it back whole and as crops, and check the values."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.api.opening import open_array
from zarr_gpu.array import Array
from zarr_gpu.errors import ZarrError

SHAPE, SHARDS, CHUNKS = (256, 512, 512), (128, 256, 256), (32, 32, 64)
CROP, CROP_COUNT = (64, 64, 64), 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="zarr-gpu-demo-") as folder:
        array = create_array(
            folder, shape=SHAPE, dtype="uint16", chunks=CHUNKS, shards=SHARDS, device=arguments.device, durable=False
        )
        print(f"device  {array.device}, so arrays are {array.xp.__name__}.ndarray")
        volume = _volume()
        array[...] = volume
        stored_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        print(f"wrote   {SHAPE} uint16 in shards of {SHARDS}: {volume.nbytes / 1e6:.0f} MB as {stored_bytes / 1e6:.0f}")

        array = open_array(folder, device=arguments.device)
        _read_whole(array, volume)
        _read_crops(array, volume)
    print("All values are right.")
    return 0


def _volume() -> np.ndarray:
    """Waves under camera noise."""
    z, y, x = (np.arange(size, dtype="float32") for size in SHAPE)
    waves = (200 + 100 * np.sin(y / 40)[:, None] * np.cos(x / 30)).astype("uint16")
    volume = np.random.default_rng(0).integers(0, 16, SHAPE, dtype="uint16")
    volume += waves
    volume += z.astype("uint16")[:, None, None]
    return volume


def _read_whole(array: Array, volume: np.ndarray) -> None:
    seconds = _time_and_check(array.read, volume)
    print(f"whole   {volume.nbytes / 1e9 / seconds:.2f} GB/s on the {array.explain(...).route} route")


def _read_crops(array: Array, volume: np.ndarray) -> None:
    origins = np.random.default_rng(1).integers(0, np.subtract(SHAPE, CROP) + 1, (CROP_COUNT, len(CROP)))
    expected = np.lib.stride_tricks.sliding_window_view(volume, CROP)[tuple(origins.T)]
    seconds = _time_and_check(lambda: array.read_boxes(origins, CROP, dtype="float32"), expected)
    print(f"crops   {CROP_COUNT / seconds:,.0f} a second, as a float32 batch of {expected.shape}")


def _time_and_check(read: Callable[[], Any], expected: np.ndarray) -> float:
    """Times the second read: the first compiles kernels and pins memory."""
    read()
    start = time.perf_counter()
    values = read()
    seconds = time.perf_counter() - start
    if not np.array_equal(values if isinstance(values, np.ndarray) else values.get(), expected):
        raise ZarrError("the values that were read differ from those that were written")
    return seconds
