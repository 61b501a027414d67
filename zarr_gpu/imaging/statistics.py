"""`statistics`: the count, limits, mean, deviation and percentiles of an array along any axes, in one pass.

A line is all the items that give one item of the result. Boxes have the axes that are kept first and the reduced ones
last, so the blocks of a line follow each other, and only a few lines need a histogram at a time.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.occupancy import SparseSource, blocks_near, listed
from zarr_gpu.engine.blocks.pipeline import DEFAULT_ROOM_BYTES, ReductionJob, usual_block_bytes
from zarr_gpu.engine.blocks.sources import SlicedSource, Source, block_source
from zarr_gpu.engine.blocks.tiling import Box, Tiling, shape_of, whole_box
from zarr_gpu.errors import UnfinishedError
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.imaging.journal import digest, source_state
from zarr_gpu.imaging.progress import Report
from zarr_gpu.imaging.reducing import share_of, tiling_by_chunks
from zarr_gpu.imaging.running import Run
from zarr_gpu.imaging.sources import name_of, one_array
from zarr_gpu.imaging.summaries import BIN_BYTES, Histogram, Request, Summary, summarize
from zarr_gpu.imaging.targets import device_for
from zarr_gpu.imaging.tiles import even_parts
from zarr_gpu.metadata.dtypes import DType, kind_of
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Shape, Table, Values
from zarr_gpu.threads import core_count, parallel_map

# In a histogram. The most hold every value of 16 bits exactly; with little memory, larger types get the least.
_LEAST_BINS, _MOST_BINS = 1 << 14, 1 << 16
# On the CPU, the items of a tile. With fewer, the threads wait for the GIL, and merging histograms takes over.
_TILE_ITEMS = 1 << 20
# A tile takes about this much for each item while it is summarised, and a quarter of the room at most.
_TILE_ITEM_BYTES, _TILES_IN_ROOM = 32, 4
# In a summary, for each line and for each of its percentiles.
_LINE_BYTES, _PERCENTILE_BYTES = 48, 16


def has_statistics(dtype: DType) -> bool:
    return kind_of(dtype) in "biuf"


class _StatisticsJob(ReductionJob):
    def __init__(self, source: Source, axes: Shape, percents: Values, device: str, room: int) -> None:
        self._source, self.device, self._room = source, device, room
        self._order = (*(axis for axis in range(len(source.shape)) if axis not in axes), *axes)
        self.kept, self.item_bytes = len(source.shape) - len(axes), source.dtype.itemsize
        self.shape = tuple(source.shape[axis] for axis in self._order)
        self.line_items = math.prod(self.shape[self.kept :])
        self._most_tile_items = max(room // _TILES_IN_ROOM // _TILE_ITEM_BYTES, 1)
        bins = _MOST_BINS if self.item_bytes <= 2 else min(max(room // 256, _LEAST_BINS), _MOST_BINS)
        is_short = self.line_items <= max(min(self._most_tile_items, _TILE_ITEMS), _LEAST_BINS)
        self.request = Request(percents, bins, has_whole_lines=len(percents) > 0 and is_short)
        self.result_bytes = _LINE_BYTES + _PERCENTILE_BYTES * len(percents)
        self._line_bytes = self.result_bytes + (bins * BIN_BYTES if len(percents) and not is_short else 0)
        self.tiling = self._choose_tiling()

    def _choose_tiling(self) -> Tiling:
        """Blocks grow along the lines first, since each line of a block has a summary."""
        kept, chunks = self.kept, tuple(self._source.chunks[axis] for axis in self._order)
        usual, most = (size // self.item_bytes for size in (usual_block_bytes(self._room), self._room // 4))
        most_lines = max(self._room // 8 // self._line_bytes, 1)

        def lengths(axes: slice, usual: int, most: int) -> Shape:
            shape = self.shape[axes]
            return tiling_by_chunks(shape, chunks[axes], (0,) * len(shape), usual, most).largest_shape

        lines = max(min(math.prod(map(min, chunks[:kept], self.shape)), most_lines), 1)
        along = self.shape[kept:]
        if not self.request.has_whole_lines:
            along = lengths(slice(kept, None), usual // lines, most // lines)
        items = max(math.prod(along), 1)
        across = lengths(slice(kept), min(usual // items, most_lines), min(most // items, most_lines))
        grid = ChunkGrid.regular(tuple(max(length, 1) for length in across + along))
        return Tiling(self.shape, grid, (1,) * len(self.shape))

    def _in_source(self, box: Box) -> Box:
        return tuple(box[self._order.index(axis)] for axis in range(len(box)))

    def stored_boxes(self) -> list[tuple[int, Box]] | None:
        """The blocks that hold stored chunks, cut down to those; None if all do."""
        if not isinstance(self._source, SparseSource):
            return None
        occupancy, order, boxes = self._source.occupancy, list(self._order), []
        extents = ((starts[:, order], stops[:, order]) for starts, stops in occupancy.extents())
        uncut = self.kept if self.request.has_whole_lines else len(order)
        for number, box in blocks_near(extents, self.tiling, (0,) * len(order)):
            trimmed = occupancy.trimmed(self._in_source(box))
            boxes.append((number, (*(trimmed[axis] for axis in order[:uncut]), *box[uncut:])))
        return boxes

    def held_bytes(self, depth: int) -> int:
        lengths = self.tiling.largest_shape
        summary_bytes = math.prod(lengths[: self.kept]) * self._line_bytes
        return (depth + 1) * math.prod(lengths) * self.item_bytes + summary_bytes + self._room // _TILES_IN_ROOM

    def inputs(self, box: Box) -> list[tuple[Source, Box]]:
        return [(self._source, self._in_source(box))]

    def reduce(self, box: Box, values: list[Any], gpu: Gpu | None) -> Summary:
        block, kept, request = values[0].transpose(self._order), self.kept, self.request
        items = self._most_tile_items if gpu is not None else min(self._most_tile_items, _TILE_ITEMS)
        # A tile of short lines is mostly summary.
        items = items * _TILE_ITEM_BYTES // (_TILE_ITEM_BYTES + 2 * self.result_bytes // math.prod(block.shape[kept:]))
        items = max(items, self.line_items if request.has_whole_lines else 1)
        lengths = tuple(max(items // math.prod(block.shape[axis + 1 :]), 1) for axis in range(block.ndim))
        tiles = list(even_parts(whole_box(block.shape), lengths))
        threads = 1 if gpu is not None else max(min(core_count(), self._most_tile_items // items), 1)
        summary = Summary.empty(block.shape[:kept], block.dtype, request)
        for begin in range(0, len(tiles), 4 * threads):  # a few at a time, since each may have a histogram
            some = tiles[begin : begin + 4 * threads]
            parts = parallel_map(lambda tile: summarize(block[(*tile, ...)], kept, request), some, threads)
            for tile, part in zip(some, parts, strict=True):
                summary.add(tile[:kept], part, request.most_bins)
        return summary


@dataclass(frozen=True, eq=False)
class _Plan:
    """What every rank knows before it reads."""

    request: Request
    dtype: DType
    line_items: int
    missing: Table  # for each line, its items in no block
    fill: Values
    shape: Shape  # of the result
    percents_shape: Shape
    sample_shape: Shape  # that broadcasts against the source
    world_size: int
    job: str

    def add(self, summary: Summary, box: Box, other: Summary) -> None:
        """Merges `other`, and turns the histogram of each line that is now whole into its percentiles."""
        summary.add(box, other, self.request.most_bins)
        for cell in [each for each in summary.histograms if summary.seen[each] + self.missing[each] == self.line_items]:
            histogram, fill = summary.histograms.pop(cell), self.fill.astype(float).reshape(1) + 0
            if self.missing[cell] and not np.isnan(fill):
                filled = Histogram(fill, fill, self.missing[cell].reshape(1))
                histogram = histogram.merged(filled, self.request.most_bins)
            summary.percentiles[cell], summary.errors[cell] = histogram.percentiles(self.request.percents)

    def finished(self, parts: Sequence[Summary]) -> Summary:
        """Of the whole array, from the summaries of all ranks. The first of them is changed."""
        summary, whole, fill = parts[0], whole_box(self.missing.shape), self.fill.astype(float)
        for part in parts[1:]:
            self.add(summary, whole, part)
        if not np.isnan(fill) and self.missing.any():
            filled, has_fill = Summary.empty(self.missing.shape, self.dtype, self.request), self.missing > 0
            filled.count[...] = self.missing
            for out in filled.mean, filled.low, filled.high:
                np.copyto(out, self.fill.astype(out.dtype), where=has_fill)
            filled.percentiles[has_fill & (summary.count == 0)] = fill
            summary.add(whole, filled, self.request.most_bins)
        return summary


class Statistics:
    """What `statistics` has found. Each value is a NumPy array with the axes that were not reduced, or a scalar.

    Where there is nothing but NaN, the count is 0 and the other values are NaN.
    """

    def __init__(self, plan: _Plan, summary: Summary, rank: int | None) -> None:
        """`rank` is None once `summary` is that of the whole array."""
        self._plan, self._summary, self._rank = plan, summary, rank

    def __repr__(self) -> str:
        if self._rank is not None:
            return f"<Statistics of the share of rank {self._rank} of {self._plan.world_size}>"
        names = ["count", "min", "max", "mean", "std", *["percentiles"] * bool(len(self._plan.request.percents))]
        texts = (np.array2string(np.asarray(getattr(self, name)), separator=", ", threshold=16) for name in names)
        return f"<Statistics {' '.join(map('{}={}'.format, names, texts))}>"

    @staticmethod
    def merge(parts: Iterable["Statistics"]) -> "Statistics":
        """Join what the ranks of one call have returned.

        Parameters
        ----------
        parts : iterable of Statistics
            One from each rank, in any order. They can be pickled.

        Returns
        -------
        Statistics
            That of the whole array.

        Raises
        ------
        ValueError
            If a rank is missing or repeated, or if the calls or their sources differed.
        """
        ordered = sorted(parts, key=lambda part: part._rank or 0)
        if len(ordered) == 1 and ordered[0]._rank is None:
            return ordered[0]
        ranks = [part._rank for part in ordered]
        if not ordered or ranks != list(range((plan := ordered[0]._plan).world_size)):
            raise ValueError(f"merge takes the statistics of each rank once, and got those of the ranks {ranks}")
        if any(part._plan.job != plan.job for part in ordered):
            raise ValueError("these statistics are not of one call: their arguments or their sources differ")
        total = Summary.empty(plan.missing.shape, plan.dtype, plan.request)
        return Statistics(plan, plan.finished([total, *(part._summary for part in ordered)]), None)

    @property
    def _whole(self) -> Summary:
        if self._rank is not None:
            raise UnfinishedError(
                f"these are the statistics of rank {self._rank} alone; give those of all {self._plan.world_size} ranks "
                "to Statistics.merge"
            )
        return self._summary

    def _result(self, values: Values) -> Any:
        if not self._whole.count.all():
            values = np.where(self._whole.count > 0, values, np.nan)
        return values.reshape(self._plan.shape)[()]

    @cached_property
    def count(self) -> Any:
        """How many items are not NaN."""
        return self._whole.count.reshape(self._plan.shape)[()]

    @cached_property
    def min(self) -> Any:
        """The least value. It has the source's type if that is an integer or bool, and is otherwise float64."""
        return self._result(self._whole.low)

    @cached_property
    def max(self) -> Any:
        """The greatest value, of the same type as `min`."""
        return self._result(self._whole.high)

    @cached_property
    def mean(self) -> Any:
        """The mean, in float64."""
        return self._result(np.where(self._whole.low == self._whole.high, self._whole.low, self._whole.mean))

    @cached_property
    def std(self) -> Any:
        """The standard deviation of the population, as from `numpy.nanstd`."""
        whole = self._whole
        deviation = np.where(whole.low == whole.high, 0, np.sqrt(whole.squares / np.maximum(whole.count, 1)))
        return self._result(np.where(np.isinf(whole.low) | np.isinf(whole.high), np.nan, deviation))

    def _by_percent(self, values: Values) -> Any:
        return np.moveaxis(values, -1, 0).reshape(self._plan.percents_shape + self._plan.shape)[()]

    @cached_property
    def percentiles(self) -> Any:
        """The percentiles that were asked for, along a first axis, as from `numpy.nanpercentile`."""
        return self._by_percent(self._whole.percentiles)

    @cached_property
    def percentile_errors(self) -> Any:
        """The most by which each of `percentiles` can differ from NumPy's. It is 0 where they are exact."""
        return self._by_percent(self._whole.errors)

    @cached_property
    def scale(self) -> Any:
        """With `offset`, what `Cast` takes to give the values a mean of 0 and a deviation of 1.

        It is `1 / std`, or 1 where the values do not vary, in a shape that broadcasts against the source.
        """
        return (1 / np.where(self.std > 0, self.std, 1)).reshape(self._plan.sample_shape)[()]

    @cached_property
    def offset(self) -> Any:
        """`-mean * scale`, or 0 where the mean is not finite, in the shape of `scale`."""
        return np.where(np.isfinite(self.mean), -self.mean, 0).reshape(self._plan.sample_shape) * self.scale


def statistics(
    source: Any,
    axis: int | str | Iterable[int | str] | None = None,
    percentiles: float | Iterable[float] = (),
    *,
    keepdims: bool = False,
    device: str | None = None,
    progress: bool | Report | None = False,
    client: Any = None,
    rank: int = 0,
    world_size: int = 1,
    memory_bytes: int | None = None,
) -> Statistics:
    """Find the count, limits, mean, deviation and percentiles of an array of any size, skipping NaN.

    The array is read once, and sums are taken in float64. Chunks that are not stored count as the fill value, and are
    not read.

    Parameters
    ----------
    source : array, view, store, or OME-Zarr image or level
        Of real numbers or booleans. Anything else that can be sliced serves too.
    axis : int, str or sequence of them, optional
        The axes to reduce, by number or by dimension name. The default is all.
    percentiles : float or sequence of float
        From 0 to 100. They are exact for types of up to 16 bits, and for short axes. Otherwise they come from a
        histogram, and `percentile_errors` bounds their errors.
    keepdims : bool
        Keeps the reduced axes in the results, with length 1.
    device : str, optional
        Where to compute, in place of the source's device. The results are NumPy's in any case.
    progress : bool or callable
        True for a progress bar, or a function of the bytes that are done and of all bytes.
    client : distributed.Client, optional
        The dask cluster that reads the blocks.
    rank, world_size : int
        Reads only the share of number `rank` of `world_size`. `Statistics.merge` joins the results of all ranks.
    memory_bytes : int, optional
        The most that the blocks in flight take. The default is the GPU's memory budget, or 2 GiB on the CPU.

    Returns
    -------
    Statistics
        With `count`, `min`, `max`, `mean`, `std` and `percentiles`, and a `scale` and `offset` for `Cast`.

    Raises
    ------
    TypeError
        If the values are not real numbers.
    ValueError
        If an axis or a percentile is out of range, or the results would not fit in memory.
    UnfinishedError
        If the source is still being written, or its job was interrupted.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> raw = zg.create_array("raw.zarr", data=np.array([[1, 2, 3], [4, np.nan, 8]]), chunks=2)
    >>> found = zg.statistics(raw, axis=1, percentiles=[50])
    >>> found.count.tolist(), found.mean.tolist(), found.percentiles.tolist()
    ([3, 2], [2.0, 6.0], [[2.0, 6.0]])
    >>> normalised = zg.Cast(raw, "float32", scale=found.scale, offset=found.offset)
    """
    run, array = Run("statistics", progress, memory_bytes, False, client, rank, world_size), one_array(source)
    values, percents = block_source(array), _percents(percentiles)
    if not has_statistics(values.dtype):
        raise TypeError(f"{name_of(array)}: statistics need real numbers, not {values.dtype}")
    axes, device = _axes(axis, array), device_for([array], device, "auto")
    room = run.room_bytes(device)
    _check_size(array, axes, percents.size, max(room, DEFAULT_ROOM_BYTES))
    check_finished([array])
    values = replace(values, unmask=_with_nan) if isinstance(values, SlicedSource) else listed(values)
    job = _StatisticsJob(values, axes, percents.ravel(), device, room)
    boxes, shape = job.stored_boxes(), job.shape[: job.kept]
    kept_shape = tuple(1 if index in axes else size for index, size in enumerate(values.shape))
    first_kept = next((index for index in range(len(kept_shape)) if index not in axes), len(kept_shape))
    identity = (block_source(array), source_state(array), axes, percents, job.tiling) if world_size > 1 else ()
    plan = _Plan(
        job.request,
        values.dtype,
        job.line_items,
        _missing_items(job, boxes),
        values.context.metadata.fill if isinstance(values, SparseSource) else np.array(np.nan),
        kept_shape if keepdims else shape,
        percents.shape,
        kept_shape[first_kept:],
        world_size,
        digest((identity, world_size)),
    )
    summary = Summary.empty(shape, values.dtype, job.request)
    run.reduce(
        job,
        lambda: share_of(run, job.tiling, boxes),
        lambda block: plan.add(summary, block.box[: job.kept], block.value),
    )
    return Statistics(plan, summary, rank) if world_size > 1 else Statistics(plan, plan.finished([summary]), None)


def _with_nan(masked: Any) -> Values:
    if masked.dtype.kind != "f" and np.ma.is_masked(masked):
        raise TypeError(f"the source has masked items, which can be skipped only among floats, not {masked.dtype}")
    return np.asarray(masked.filled(np.nan) if masked.dtype.kind == "f" else masked)


def _percents(given: Any) -> Values:
    percents = np.array(list(given) if np.iterable(given) else given, float)
    if percents.ndim > 1 or not ((percents >= 0) & (percents <= 100)).all():
        raise ValueError(f"percentiles must be numbers from 0 to 100, not {given!r}")
    return percents


def _axis_names(array: Any) -> list[Any]:
    """Of our arrays, zarr-python's and xarray's. The `dims` of HDF5 are no names."""
    for owner in array, getattr(array, "metadata", None):
        if names := getattr(owner, "dimension_names", None):
            return list(names)
    return list(dims) if isinstance(dims := getattr(array, "dims", None), tuple) else []


def _axes(axis: Any, array: Any) -> Shape:
    rank, names = len(array.shape), _axis_names(array)
    given = range(rank) if axis is None else list(axis) if np.iterable(axis) and not isinstance(axis, str) else [axis]
    if unknown := [each for each in given if isinstance(each, str) and each not in names]:
        raise ValueError(f"{name_of(array)} has no axis {unknown[0]!r}; its dimension names are {names}")
    numbers = [names.index(each) if isinstance(each, str) else each for each in given]
    return tuple(sorted(normalize_axis_tuple(numbers, rank, "axis")))


def _check_size(array: Any, axes: Shape, percentiles: int, most_bytes: int) -> None:
    lines = math.prod(size for axis, size in enumerate(array.shape) if axis not in axes)
    if (needed := lines * (_LINE_BYTES + _PERCENTILE_BYTES * percentiles)) > most_bytes:
        raise ValueError(
            f"{name_of(array)}: the {lines:,} results would take {needed:,} bytes; reduce more axes, take a view of "
            "a part, or give a larger memory_bytes"
        )
    if math.prod(array.shape[axis] for axis in axes) >> 63:
        raise ValueError(f"{name_of(array)} has more items along the axes {axes} than 64 bits can count")


def _missing_items(job: _StatisticsJob, boxes: list[tuple[int, Box]] | None) -> Table:
    """For each line, how many of its items lie in none of the blocks."""
    if boxes is None:
        return np.broadcast_to(np.int64(0), job.shape[: job.kept])
    missing = np.full(job.shape[: job.kept], job.line_items)
    for _, box in boxes:
        missing[box[: job.kept]] -= math.prod(shape_of(box[job.kept :]))
    return missing
