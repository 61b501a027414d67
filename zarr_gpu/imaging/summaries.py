"""Summaries of values that can be merged in any order: their moments, their limits, and a histogram for percentiles.

A tile is summarised with NumPy or CuPy, wherever it is. Summaries themselves are small, and stay on the host.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from zarr_gpu.cuda.arrays import export, gpu_of, is_device_array
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.engine.write.values import assign
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.tables import Shape, Table, Values

#: Two limits and a count.
BIN_BYTES = 24
# Without these a float64 has only its sign and exponent left, which makes at most 4,096 bins.
_FRACTION_BITS = 52
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
# NumPy adds rows to each other quickly only if they have at least this many items.
_LEAST_ROW_ITEMS = 16


@dataclass(frozen=True, eq=False)
class Histogram:
    """Values in bins, each of those whose float64 bits differ only in the last `shift`.

    Only bins that hold values are kept, and the shift is the least that leaves few enough. So an outlier takes one bin
    and costs the others no precision, and few distinct values are kept exactly.
    """

    lows: Values  # the least value in each bin, rising
    highs: Values
    counts: Table
    shift: int = 0

    @classmethod
    def of_sorted(cls, values: Any, most_bins: int) -> Self:
        """`values` are at least one, with no NaN. They are float64, or on the host float32, and may be changed."""
        if values.itemsize == 4:
            first, end = values.searchsorted(np.array([-_SMALLEST_NORMAL, _SMALLEST_NORMAL]))
            if values[first:end].any():  # the bits of a subnormal number do not line up with those of its float64
                values = values.astype(float)
        values += 0  # makes a negative zero positive
        shift, starts, stops = _bins(values, 0, most_bins)
        lows, highs = (_on_host(values[each]).astype(float, copy=False) for each in (starts, stops - 1))
        return cls(lows, highs, _on_host(stops - starts), shift)

    @classmethod
    def of_small_integers(cls, values: Values) -> Self:
        least = int(values.min())
        counts = np.bincount(np.subtract(values, least, dtype=np.intp).ravel())
        present = np.flatnonzero(counts)
        return cls(present + float(least), present + float(least), counts[present])

    def merged(self, other: "Histogram", most_bins: int) -> "Histogram":
        order = (lows := np.concatenate([self.lows, other.lows])).argsort(kind="stable")
        highs, counts = np.concatenate([self.highs, other.highs]), np.concatenate([self.counts, other.counts])
        shift, starts, stops = _bins(lows := lows[order], max(self.shift, other.shift), most_bins)
        # Bins rise, so running totals serve, and are quicker than a reduction of each bin.
        highs, through = np.maximum.accumulate(highs[order])[stops - 1], counts[order].cumsum()[stops - 1]
        return Histogram(lows[starts], highs, np.diff(through, prepend=0), shift)

    def percentiles(self, percents: Values) -> tuple[Values, Values]:
        """Their estimates, and the most by which each can be wrong."""
        through = self.counts.cumsum()
        ranks, shares = _ranks(through[-1], percents)
        bins = through.searchsorted(ranks, "right")
        lows, highs, counts = self.lows[bins], self.highs[bins], self.counts[bins]
        before = ranks - (through[bins] - counts)
        values = _between(lows, highs, before / np.maximum(counts - 1, 1))
        with np.errstate(invalid="ignore"):
            errors = np.where((before == 0) | (before == counts - 1) | (lows == highs), 0, highs - lows)
        return _between(values[0], values[1], shares), errors.max(axis=0)


def _bins(values: Any, least_shift: int, most_bins: int) -> tuple[int, Any, Any]:
    """The least shift that leaves few enough bins of the sorted values, and where each of them starts and stops."""
    xp, bits = _xp(values), values.view(f"u{values.itemsize}")
    changes, lacking = bits[1:] ^ bits[:-1], _FRACTION_BITS - np.finfo(values.dtype).nmant

    def is_edge(shift: int) -> Any:
        return changes >= bits.dtype.type(1 << max(shift - lacking, 0))

    def fits(shift: int) -> bool:
        return int(xp.count_nonzero(is_edge(shift))) < most_bins

    shifts = [least_shift, *range(max(least_shift, lacking) + 1, _FRACTION_BITS + 1)]
    shift = shifts[bisect_left(shifts[:-1], True, key=fits)]
    ends = xp.zeros(1, np.int64), xp.flatnonzero(is_edge(shift)) + 1, xp.full(1, len(values), np.int64)
    edges = xp.concatenate(ends)
    return shift, edges[:-1], edges[1:]


def _ranks(counts: Any, percents: Values) -> tuple[Table, Values]:
    """The two sorted values that each percentile lies between, and its share of the way, as NumPy's default has it."""
    last = np.maximum(counts - 1, 0)
    positions = last * (percents / 100)
    below = np.minimum(positions.astype(np.int64), last)
    return np.stack([below, np.minimum(below + 1, last)]), positions - below


def _between(first: Values, second: Values, share: Values) -> Values:
    with np.errstate(all="ignore"):
        step = second - first
        near = np.where(share < 0.5, first + step * share, second - step * (1 - share))
        far = np.where((share == 0) | (first == second), first, first * (1 - share) + second * share)
    return np.where(np.isfinite(step), near, far)


def _xp(values: Any) -> Any:
    return gpu_of(values).xp if is_device_array(values) else np


def _on_host(values: Any) -> Values:
    return export(values, "numpy") if is_device_array(values) else np.asarray(values)


@dataclass(frozen=True)
class Request:
    """What is to be found of each line of values. A line is all the items that give one item of the result."""

    percents: Values
    most_bins: int
    #: Each tile holds whole lines, so that percentiles come from sorting them and need no histogram.
    has_whole_lines: bool


@dataclass(eq=False)
class Summary:
    """What has been seen of each line. Each array has the shape of the result."""

    seen: Table  # items, NaN too
    count: Table
    mean: Values  # 0 while the count is
    squares: Values  # the sum of the squared distances from the mean
    low: Values
    high: Values
    percentiles: Values  # along one more axis; NaN until the whole line has been seen
    errors: Values
    histograms: dict[Shape, Histogram] = field(default_factory=dict)  # of lines that have been seen in part

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, request: Request) -> Self:
        """For values of `dtype`. Integers keep their type in the limits, since float64 does not hold them all."""
        if dtype.kind in "iu":
            low, high = np.full(shape, np.iinfo(dtype).max, dtype), np.full(shape, np.iinfo(dtype).min, dtype)
        else:
            low, high = (
                (np.ones(shape, bool), np.zeros(shape, bool))
                if dtype.kind == "b"
                else (np.full(shape, np.inf), np.full(shape, -np.inf))
            )
        counts, moments = np.zeros((2, *shape), np.int64), np.zeros((2, *shape))
        wide = (*shape, len(request.percents))
        return cls(
            counts[0, ...],
            counts[1, ...],
            moments[0, ...],
            moments[1, ...],
            low,
            high,
            np.full(wide, np.nan),
            np.zeros(wide),
        )

    def add(self, box: Box, other: "Summary", most_bins: int) -> None:
        """Merges `other` into the lines of `box`, by the formulas of Chan, Golub and LeVeque."""
        at: Any = (*box, ...)
        count, mean = self.count[at], self.mean[at]
        with np.errstate(all="ignore"):
            total, step = np.maximum(count + other.count, 1), other.mean - mean
            share, rest = other.count / total, count / total  # in a sparse array, `1 - share` would keep few digits
            self.squares[at] += other.squares + np.where((count > 0) & (share > 0), step * step * count * share, 0)
            near = np.where(share < 0.5, mean + step * share, other.mean - step * rest)
            mean[...] = np.where(np.isfinite(step), near, mean * rest + other.mean * share)
        count += other.count
        self.seen[at] += other.seen
        np.minimum(self.low[at], other.low, out=self.low[at])
        np.maximum(self.high[at], other.high, out=self.high[at])
        np.fmax(self.percentiles[at], other.percentiles, out=self.percentiles[at])
        self.errors[at] += other.errors
        for cell, histogram in other.histograms.items():
            own = tuple(index + part.start for index, part in zip(cell, box, strict=True))
            known = self.histograms.get(own)
            self.histograms[own] = histogram if known is None else known.merged(histogram, most_bins)


def summarize(tile: Any, kept: int, request: Request) -> Summary:
    """The first `kept` axes of `tile` tell its lines apart, and the others run along them."""
    xp, shape, is_float = _xp(tile), tile.shape[:kept], tile.dtype.kind not in "biu"
    summary, rows = Summary.empty(shape, tile.dtype, request), _as_rows(tile, kept, sorts=len(request.percents) > 0)
    axis = None if len(rows) == 1 else 1  # CuPy gives each row to one block of threads, and a whole array to all

    def store(out: Values, found: Any) -> None:
        out[...] = _on_host(found).reshape(shape)

    with np.errstate(all="ignore"):
        total, count = rows.sum(axis), xp.full(len(rows), rows.shape[1])
        gaps = xp.isnan(rows) if is_float and bool(xp.isnan(total).any()) else None
        if gaps is not None:
            count -= xp.count_nonzero(gaps, axis)
        summary.seen[...] = rows.shape[1]
        store(summary.count, count)
        if len(request.percents):
            _add_percentiles(summary, tile, rows, request)

        def without_gaps(value: float) -> Any:
            if gaps is not None:
                xp.copyto(rows, value, where=gaps)
            return rows

        along = None if axis is None else tuple(range(kept, tile.ndim))
        store(summary.low, without_gaps(np.inf).min(axis) if is_float else tile.min(along))
        store(summary.high, without_gaps(-np.inf).max(axis) if is_float else tile.max(along))
        mean = (total if gaps is None else without_gaps(0).sum(axis)) / xp.maximum(count, 1)
        rows -= mean[:, None]
        without_gaps(0)
        store(summary.mean, mean)
        store(summary.squares, np.einsum("ij,ij->i", rows, rows) if xp is np else xp.square(rows, out=rows).sum(axis))
    return summary


def _as_rows(tile: Any, kept: int, sorts: bool) -> Any:
    """A float64 copy with a row for each line. If they run across the tile's memory, they do so in the copy too."""
    xp, lines = _xp(tile), math.prod(tile.shape[:kept])
    if sorts or lines < _LEAST_ROW_ITEMS or tile.strides[kept - 1] > tile.itemsize:
        assign(rows := xp.empty(tile.shape), tile)
        return rows.reshape(lines, -1)
    turned = tile.transpose(*range(kept, tile.ndim), *range(kept))
    assign(columns := xp.empty(turned.shape), turned)
    return columns.reshape(-1, lines).T


def _add_percentiles(summary: Summary, tile: Any, rows: Any, request: Request) -> None:
    xp, counts, cells = _xp(rows), summary.count.reshape(-1, 1), np.ndindex(summary.count.shape)
    if xp is np and tile.dtype.kind in "biu" and tile.itemsize <= 2 and not request.has_whole_lines:
        summary.histograms.update((cell, Histogram.of_small_integers(tile[cell])) for cell in cells)
        return
    ordered = rows.astype(np.float32 if xp is np and np.can_cast(tile.dtype, np.float32) else np.float64)
    ordered.sort(axis=1)  # NaN goes last
    if request.has_whole_lines:
        ranks, shares = _ranks(counts, request.percents)
        below, above = (_on_host(xp.take_along_axis(ordered, xp.asarray(each), 1)).astype(float) for each in ranks)
        summary.percentiles[...] = _between(below, above, shares).reshape(summary.percentiles.shape)
        return
    for cell, row, count in zip(cells, ordered, counts.ravel().tolist(), strict=True):
        if count:
            summary.histograms[cell] = Histogram.of_sorted(row[:count], request.most_bins)
