"""Times reads of the stored part of an array, within a budget of time and memory."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import cycle, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from zarr_gpu.array import Array
from zarr_gpu.cli.layouts import crop_cost, doublings
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.inventory import stored_objects
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.limits import MiB
from zarr_gpu.tables import Shape, Table

Size = TypeVar("Size")

# The limits of one read. Four waves are enough to keep the device route busy.
MAX_READ_BYTES, MAX_READ_CHUNKS, MAX_BATCH = 512 * MiB, 1 << 18, 256
# Reads stop growing once one takes this share of a row's time.
_READ_SHARE = 1 / 4
# A store without listings is asked for this many keys at most; past that, the objects are taken to be there.
_PROBES = 1024


class Timing(NamedTuple):
    shape: Shape  # of the largest result
    reads: int
    seconds: float
    nbytes: int


def sample_stored_objects(array: Array) -> Table:
    """Return the coordinates of some stored objects, shuffled. Unwritten parts would only time filling."""
    random = np.random.default_rng(0)
    try:
        objects = next(stored_objects(array._context, _PROBES), None)
    except UnsupportedError:
        return random.integers(0, array.metadata.grid.counts(array.shape), (_PROBES, array.ndim))
    if objects is None:
        raise ValueError(f"{array._opened.name} has no stored chunk to read")
    return random.permutation(objects.coordinates)


def _is_within_limits(array: Array, shape: Shape, count: int = 1) -> bool:
    if count * math.prod(shape) * array.dtype.itemsize > MAX_READ_BYTES:
        return False
    return count * crop_cost(array.shape, array._opened.layout.grid.largest_shape, shape, 1).chunks <= MAX_READ_CHUNKS


def check_crop(array: Array, crop: Shape) -> None:
    if not _is_within_limits(array, crop):
        raise ValueError(f"a crop of {crop} is past the limit of {MAX_READ_BYTES} bytes or {MAX_READ_CHUNKS} chunks")


def time_blocks(array: Array, sample: Table, seconds: float) -> Timing:
    """Time reads of the whole array, or if that is too large, of blocks of whole chunks and shards."""
    layout, shape = array._opened.layout, array.shape
    corners = cycle(array.metadata.grid.starts_of(sample).tolist())

    def read(block: Shape) -> Any:
        starts = [corner - corner % length for corner, length in zip(next(corners), block, strict=True)]
        return array.read(tuple(slice(start, start + length) for start, length in zip(starts, block, strict=True)))

    blocks = doublings(layout.grid.largest_shape, layout.grids[0].largest_shape, shape)
    return _time(
        array, read, [next(blocks), *takewhile(lambda block: _is_within_limits(array, block), blocks)], seconds
    )


def time_crops(array: Array, sample: Table, crop: Shape, seconds: float) -> Timing:
    """Time batches of crops, each centred on a random point of a stored object."""
    grid, random, shape = array.metadata.grid, np.random.default_rng(1), np.array(array.shape)

    def read(count: int) -> Any:
        objects = sample[random.integers(len(sample), size=count)]
        starts = grid.starts_of(objects)
        centres = starts + random.integers(0, np.minimum(grid.shapes_of(objects), shape - starts))
        return array.read_boxes((centres - np.array(crop) // 2).clip(0, shape - crop), crop)

    # Crops that share chunks share their decoding, which would flatter a small array.
    stored_items = min(array.size, len(sample) * math.prod(grid.largest_shape))
    most = stored_items // crop_cost(array.shape, array._opened.layout.grid.largest_shape, crop, 1).decoded_bytes
    counts = (count for (count,) in doublings((1,), (max(1, min(int(most) // 2, MAX_BATCH)),)))
    return _time(array, read, takewhile(lambda count: _is_within_limits(array, crop, count), counts), seconds)


def timed(array: Array, read: Callable[[], Any]) -> tuple[Any, float]:
    """Return the values of a read, and the seconds until they are complete on the array's device."""
    gpu, start = resolve(array.device), time.perf_counter()
    values = read()
    if gpu is not None:
        gpu.synchronize()
    return values, time.perf_counter() - start


def _time(array: Array, read: Callable[[Size], Any], sizes: Iterable[Size], seconds: float) -> Timing:
    """Time the largest size that is quick enough. The smaller ones compile kernels, pin memory and connect."""

    def once(size: Size) -> Timing:
        values, elapsed = timed(array, lambda: read(size))
        return Timing(values.shape, 1, elapsed, values.nbytes)

    for size in sizes:
        if all(once(size).seconds > seconds * _READ_SHARE for _ in range(2)):  # once may be a compilation
            break
    total = once(size)
    while total.seconds < seconds:
        one = once(size)
        shape = max(total.shape, one.shape, key=math.prod)
        total = Timing(shape, total.reads + 1, total.seconds + one.seconds, total.nbytes + one.nbytes)
    return total
