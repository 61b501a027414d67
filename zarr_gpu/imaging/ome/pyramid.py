"""Halves blocks on the CPU or the GPU, and makes every level of a pyramid from them in one pass over the source.

Each block of a level covers whole blocks of the level before, and those are visited depth first. So one block of each
level is being filled at a time, and every stored object is written once. The CPU and the GPU give the same bits.
"""

import copy
import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of, is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.engine.blocks.pipeline import BlockJob, Write, blocks_of, stream_blocks, usual_block_bytes
from zarr_gpu.engine.blocks.sources import Source, new_block
from zarr_gpu.engine.blocks.tiling import Box, Tiling, choose_tiling, shape_of, within
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape, Values
from zarr_gpu.threads import parallel_map

_AXES, _THREADS = 5, 256
# A thread makes this many items at once, so that its temporaries stay in the processor's cache.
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
    """The shape of the next level, which keeps an odd edge."""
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

    parallel_map(fill, list(_host_boxes(target.shape)))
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


def _host_boxes(shape: Shape) -> Iterator[Box]:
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
    """The mean is exact, with halves rounded to even."""
    shift, dtype = len(axes), values.dtype
    if dtype.itemsize < 8:
        rest = _sums(values, axes, f"{dtype.kind}{2 * dtype.itemsize}")
        is_odd = (rest >> shift) & 1
        return (rest + is_odd + ((1 << shift - 1) - 1)) >> shift
    whole, rest = _sums(values >> shift, axes, dtype), _sums(values & ((1 << shift) - 1), axes, dtype)
    is_odd = (whole + (rest >> shift)) & 1
    return whole + ((rest + is_odd + ((1 << shift - 1) - 1)) >> shift)


def _real_mean(values: Values, axes: list[int]) -> Values:
    """The mean is taken axis by axis in float64. Every NaN becomes the same one."""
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
    """In a tie the largest id wins, so that a label wins against the background."""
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


class PyramidJob(BlockJob):
    """Makes levels from `source`. Its blocks depend on each other, so they must all run in one place, in order.

    `factors[k]` lead from level k to the next. `targets` are the levels to write: all of them, or all but the first
    if the source is that level.
    """

    def __init__(
        self, source: Source, targets: Sequence[ArrayContext], factors: Sequence[Shape], labels: bool, room: int
    ) -> None:
        self._source, self.targets, self._factors, self._labels = source, targets, factors, labels
        self._first_written = len(factors) + 1 - len(targets)
        self._shapes = [source.shape] * self._first_written + [target.metadata.shape for target in targets]
        self.device, self.item_bytes = targets[0].options.device, source.dtype.itemsize
        # Even a block that grows for the source's chunks leaves most of the room to the other levels.
        rank, limits = len(source.shape), (usual_block_bytes(room) // self.item_bytes, room // 3 // self.item_bytes)
        grid = ChunkGrid.regular(self._aligned(0, (1,) * rank))
        self.tiling = choose_tiling(source.shape, grid, source.chunks, (0,) * rank, *limits)
        self._block_shapes = [self.tiling.largest_shape]
        for level, factor in enumerate(factors, 1):
            self._block_shapes.append(self._aligned(level, reduced(self._block_shapes[-1], factor)))
        #: The blocks of the last level. What lies under one is independent of all the rest.
        self.parts = Tiling(self._shapes[-1], ChunkGrid.regular(self._block_shapes[-1]), (1,) * rank)
        self._region: Box = tuple(slice(0, size) for size in self._shapes[-1])
        self._filling: dict[int, Any] = {}  # by level

    def only(self, part: Box) -> "PyramidJob":
        """The job for one of `parts`."""
        job = copy.copy(self)
        job._region, job._filling = part, {}
        return job

    def _aligned(self, level: int, least: Shape) -> Shape:
        """The smallest multiple of `least` that holds whole objects and whole pairs, or else all of the axis."""
        objects = self._source.chunks
        if level >= self._first_written:
            target = self.targets[level - self._first_written]
            if not target.metadata.grid.is_regular:
                raise UnsupportedError(f"{target.name}: the levels of a pyramid need chunks and shards of one shape")
            objects = target.metadata.grid.largest_shape
        pairs = self._factors[level] if level < len(self._factors) else least
        return tuple(map(min, map(math.lcm, least, objects, pairs), self._shapes[level]))

    def boxes(self) -> Iterator[tuple[int, Box]]:
        return enumerate(self._under(len(self._factors), self._region))

    def _under(self, level: int, region: Box) -> Iterator[Box]:
        """The blocks of level 0 that make up a region of whole blocks of this level."""
        grid = ChunkGrid.regular(self._block_shapes[level])
        for _, part in Tiling(shape_of(region), grid, (1,) * len(region)).boxes():
            box = tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(part, region, strict=True))
            if level == 0:
                yield box
            else:
                yield from self._under(level - 1, self._covered(level, box))

    def _covered(self, level: int, box: Box) -> Box:
        """The box of the level before that this one is made from, with any odd edge that it leaves out."""
        axes = zip(box, self._factors[level - 1], self._shapes[level], self._shapes[level - 1], strict=True)
        return tuple(slice(a.start * f, a.stop * f if a.stop < end else size) for a, f, end, size in axes)

    def held_bytes(self, depth: int) -> int:
        first, *others = (math.prod(shape) * self.item_bytes for shape in self._block_shapes)
        return (2 * depth + 1) * first + (depth + 1) * max(others, default=0) + sum(others)

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return [(self._source, box)]

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        finished = [(box, values[0].astype(self.targets[0].metadata.dtype, copy=False))]  # by level
        for level, factors in enumerate(self._factors, 1):
            below, block = finished[-1]
            axes = zip(below, factors, self._shapes[level], strict=True)
            part = tuple(slice(a.start // f, min(-(-a.stop // f), size)) for a, f, size in axes)
            if not all(shape_of(part)):  # an odd edge that this level leaves out
                break
            whole = self._block_around(level, part)
            if level not in self._filling:
                self._filling[level] = new_block(shape_of(whole), block.dtype, gpu)
            block = block[tuple(slice(length * f) for length, f in zip(shape_of(part), factors, strict=True))]
            downsample(block, self._filling[level][within(part, whole)], factors, self._labels)
            if any(a.stop != b.stop for a, b in zip(part, whole, strict=True)):
                break
            finished.append((whole, self._filling.pop(level)))
        return [
            Write(target, *each) for target, each in zip(self.targets, finished[self._first_written :], strict=False)
        ]

    def _block_around(self, level: int, part: Box) -> Box:
        axes = zip(part, self._block_shapes[level], self._shapes[level], strict=True)
        return tuple(slice(a.start // n * n, min((a.start // n + 1) * n, size)) for a, n, size in axes)


class FirstHalving(BlockJob):
    """Makes any chunk of the level after a `PyramidJob`'s source by itself, to check what that job has written."""

    def __init__(self, job: PyramidJob) -> None:
        self._job, self.targets, self.device, self.item_bytes = job, job.targets[:1], job.device, job.item_bytes
        (target,) = self.targets
        self.tiling = Tiling(target.metadata.shape, target.layout.grid, (1,) * len(target.metadata.shape))

    def chunk_under(self, part: Box) -> Box:
        """The chunk in the middle of what one of the job's `parts` is made from."""
        for level in range(len(self._job._factors), 1, -1):
            part = self._job._covered(level, part)
        middle = [(each.start + each.stop) // 2 for each in part]
        axes = zip(middle, self.targets[0].layout.grid.largest_shape, self.tiling.shape, strict=True)
        return tuple(slice(at - at % length, min(at - at % length + length, size)) for at, length, size in axes)

    def held_bytes(self, depth: int) -> int:
        chunk_bytes = math.prod(self.tiling.largest_shape) * self.item_bytes
        return (2 * depth + 1) * chunk_bytes * (math.prod(self._job._factors[0]) + 1)

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return self._job.inputs(self._job._covered(1, box))

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        factors, (target,) = self._job._factors[0], self.targets
        covered = values[0][tuple(slice(length * f) for length, f in zip(shape_of(box), factors, strict=True))]
        halved = new_block(shape_of(box), target.metadata.dtype, gpu)
        downsample(covered.astype(halved.dtype, copy=False), halved, factors, self._job._labels)
        return [Write(target, box, halved)]


class PyramidParts(BlockJob):
    """A job whose blocks are the parts of a `PyramidJob`, so they may run anywhere and in any order.

    A part may be larger than memory, so computing one streams its own blocks, and leaves nothing to write.
    """

    def __init__(self, job: PyramidJob, memory_bytes: int | None) -> None:
        self._job, self._memory_bytes = job, memory_bytes
        self.tiling, self.targets, self.device = job.parts, job.targets, job.device
        # Progress counts about the bytes of the source under a part.
        self.item_bytes = job.item_bytes * math.prod(job.tiling.shape) // math.prod(job.parts.shape)

    def held_bytes(self, depth: int) -> int:
        return 0

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return []

    def compute(self, box: Box, values: list[Any], gpu: Gpu | None) -> list[Write]:
        jobs = [self._job.only(box)]
        stream_blocks(jobs, blocks_of(jobs), self._memory_bytes)
        return []
