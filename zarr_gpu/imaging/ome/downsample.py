"""Halves an image along some of its last three axes, with the same bits on the GPU and on the CPU."""

import ctypes
import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of, is_device_array
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import parallel_map

_AXES, _THREADS = 5, 256
# New items in one turn of a thread. Its temporaries stay in the processor's cache.
_PART_ITEMS = 1 << 16


class _Downsampling(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("source", "target", "count")),
        *((name, ctypes.c_uint64 * _AXES) for name in ("source_shape", "target_shape")),
        *((name, ctypes.c_int64 * _AXES) for name in ("source_strides", "target_strides")),
        ("factors", ctypes.c_uint64 * _AXES),
    )


@cache
def kernel_for(type_name: str, labels: bool) -> Kernel:
    constants = {"CODE": NUMBER_TYPES.index(type_name), "LABELS": labels, "THREADS": _THREADS}
    return Program(["numbers.cu", "downsample.cu"], constants).kernel("downsample", _Downsampling)


def reduced(shape: Shape, factors: Shape) -> Shape:
    return tuple(-(-size // factor) for size, factor in zip(shape, factors, strict=True))


def downsample(source: Any, target: Any, factors: Shape, labels: bool) -> None:
    """Fills `target`, of the reduced shape, with the mean of the items that each covers; for `labels`, their mode."""
    if is_device_array(source):
        return _on_device(source, target, factors, labels)
    combine = _most_frequent if labels else _real_mean if source.dtype.kind == "f" else _integer_mean
    axes = [axis for axis, factor in enumerate(factors) if factor == 2]

    def fill(box: Box) -> None:
        covered = tuple(
            slice(part.start * factor, part.stop * factor) for part, factor in zip(box, factors, strict=True)
        )
        target[box] = combine(_evened(source[covered], axes), axes) if axes else source[covered]

    parallel_map(fill, list(_parts(target.shape)))
    return None


def _on_device(source: Any, target: Any, factors: Shape, labels: bool) -> None:
    gpu, ones = gpu_of(source), (1,) * (_AXES - source.ndim)
    fields = {
        "source": address_of(source),
        "target": address_of(target),
        "count": target.size,
        "factors": ones + factors,
    }
    fields |= {"source_shape": ones + source.shape, "source_strides": ones + source.strides}
    fields |= {"target_shape": ones + target.shape, "target_strides": ones + target.strides}
    with gpu.activate():
        kernel = kernel_for(source.dtype.name, labels)
        kernel.launch(gpu, gpu.current_stream(), -(-target.size // _THREADS), _THREADS, 0, kernel.pack(fields))


def _parts(shape: Shape) -> Iterator[Box]:
    steps = [max(1, _PART_ITEMS // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(shape, steps, strict=True))
    return itertools.product(*cuts)


def _evened(values: Values, axes: list[int]) -> Values:
    """At an odd edge the last item is taken twice, which changes neither mean nor mode."""
    widths = [(0, size % 2 * (axis in axes)) for axis, size in enumerate(values.shape)]
    return np.pad(values, widths, "edge") if any(map(any, widths)) else values


def _pairs(values: Values, axis: int) -> tuple[Values, Values]:
    before = (slice(None),) * axis
    return values[(*before, slice(0, None, 2))], values[(*before, slice(1, None, 2))]


def _sums(values: Values, axes: list[int], dtype: Any) -> Values:
    for axis in axes:
        values = np.add(*_pairs(values, axis), dtype=dtype)
    return values


def _integer_mean(values: Values, axes: list[int]) -> Values:
    """Exact, with halves rounded to even."""
    shift, dtype = len(axes), values.dtype
    if dtype.itemsize < 8:
        rest = _sums(values, axes, f"{dtype.kind}{2 * dtype.itemsize}")
        is_odd = (rest >> shift) & 1
        return (rest + is_odd + ((1 << shift - 1) - 1)) >> shift
    whole, rest = _sums(values >> shift, axes, dtype), _sums(values & ((1 << shift) - 1), axes, dtype)
    is_odd = (whole + (rest >> shift)) & 1
    return whole + ((rest + is_odd + ((1 << shift - 1) - 1)) >> shift)


def _real_mean(values: Values, axes: list[int]) -> Values:
    """Axis by axis in float64. Every NaN becomes the same one."""
    with np.errstate(all="ignore"):
        if values.dtype.itemsize < 8:  # float64 holds their sums, so halving them at the end is the same
            means = _sums(values, axes, np.float64)
            means *= 0.5 ** len(axes)
        else:
            means = values
            for axis in axes:
                means = _halfway(*_pairs(means, axis))
        means[np.isnan(means)] = np.nan
        return means.astype(values.dtype, copy=False)


def _halfway(a: Values, b: Values) -> Values:
    means = (a + b) * 0.5
    overflowed = np.isinf(means)
    means[overflowed] = a[overflowed] * 0.5 + b[overflowed] * 0.5
    return means


def _most_frequent(values: Values, axes: list[int]) -> Values:
    """Of equally frequent ones the largest."""
    corners = [values]
    for axis in axes:
        corners = [half for corner in corners for half in _pairs(corner, axis)]
    corners = [np.ascontiguousarray(corner) for corner in corners]
    best, best_count = corners[-1], np.zeros(corners[0].shape, np.uint8)
    for index in reversed(range(len(corners) - 1)):
        # Only later corners are counted: the first of each value then has its full count.
        item, count = corners[index], np.zeros_like(best_count)
        for later in corners[index + 1 :]:
            count += item == later
        wins = count + (item > best) > best_count
        best = best ^ (best ^ item) * wins  # several times quicker than np.where
        np.maximum(best_count, count, out=best_count)
    return best
