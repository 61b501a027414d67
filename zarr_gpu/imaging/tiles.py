"""Cuts a block into the tiles that a function is called on: free ones for the threads, or a model's fixed windows."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.engine.blocks.occupancy import Ranges, SparseSource, blocks_near, boxes_where
from zarr_gpu.engine.blocks.sources import Source
from zarr_gpu.engine.blocks.tiling import Box, Tiling, shape_of
from zarr_gpu.hierarchy.new_layout import as_lengths
from zarr_gpu.tables import Flags, Shape, Table, Values

T = TypeVar("T")

# A smaller tile is not worth a call and a thread.
_LEAST_ITEMS = 1 << 16
# SciPy's filters slow down on larger tiles, and a halo is still a small part of this.
_MOST_ITEMS = 1 << 24
# They are quicker still on tiles of this size, which pays while those with their halos hold this many times the block.
_BEST_ITEMS, _MOST_OVERLAP = 1 << 21, 1.3
# Rows this much longer than the halo are cut first, so that their length is not round.
_LEAST_HALOS_TO_CUT_ROWS = 16

BLENDS = ("linear", "gaussian", "mean")
# The deviation of the Gaussian weights, as a part of the window's length.
_GAUSSIAN_SIGMA = 1 / 8


@dataclass(frozen=True)
class Channels:
    """The axis that is never cut, in those arrays that have all `rank` axes. Boxes and tiles leave it out."""

    axis: int | None
    rank: int

    @classmethod
    def among(cls, axis: int | None, shapes: Sequence[Shape]) -> "Channels":
        rank = max(map(len, shapes))
        return cls(None if axis is None else normalize_axis_index(operator.index(axis), rank), rank)

    def without(self, per_axis: tuple[T, ...]) -> tuple[T, ...]:
        if self.axis is None or len(per_axis) < self.rank:
            return per_axis
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]

    def inserted(self, per_axis: tuple[T, ...], item: T, shape: Shape) -> tuple[T, ...]:
        """`per_axis` with `item` for the channels, if an array of `shape` has them."""
        if self.axis is None or len(shape) < self.rank:
            return per_axis
        return (*per_axis[: self.axis], item, *per_axis[self.axis :])

    def count(self, shape: Shape) -> int:
        return 1 if self.axis is None or len(shape) < self.rank else shape[self.axis]

    def whole(self, box: Box, shape: Shape) -> Box:
        """`box` with all the channels of an array of `shape`."""
        return self.inserted(box, slice(0, self.count(shape)), shape)

    def part(self, values: Any, box: Box) -> Any:
        """The view of `box` in `values`, with all its channels."""
        return values[(*self.whole(box, values.shape), ...)]

    def item_bytes(self, sources: Sequence[Source]) -> int:
        return sum(self.count(source.shape) * source.dtype.itemsize for source in sources)

    def per_axis(self, value: Any, name: str) -> Shape:
        """A user's lengths for the other axes. An entry for the channels may be given, and means nothing."""
        rank = self.rank - (self.axis is not None)
        lengths = as_lengths(value, name) * (1 if np.iterable(value) else rank)
        lengths = self.without(lengths) if len(lengths) == self.rank else lengths
        if len(lengths) != rank or min(lengths, default=0) < 0:
            raise ValueError(
                f"{name} must be 0 or more, once or for each of the {rank} axes other than channels: {value!r}"
            )
        return lengths

    def check_alike(self, shapes: Sequence[Shape]) -> None:
        for shape in shapes:
            if self.without(shape) != self.without(shapes[0]):
                raise ValueError(f"one source has shape {shapes[0]}, and another has {shape}{self.hint}")

    @property
    def hint(self) -> str:
        """Ends a message about shapes that differ."""
        return "; channel_axis names an axis in which they may differ" if self.axis is None else " beyond the channels"


class Tile(NamedTuple):
    core: Box  # what is kept of the result
    window: Box  # what the function sees; any part outside the array is padding


def thread_count(threads: int | None, is_model: bool) -> int | None:
    """How many threads call a user's function at once; None for one on each core."""
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads must be positive, not {threads}")
    return threads or (1 if is_model else None)


def even_parts(box: Box, lengths: Shape) -> Iterator[Box]:
    """`box` in C order, in parts of these lengths or shorter."""
    parts = (
        [slice(at, min(at + n, a.stop)) for at in range(a.start, a.stop, n)] for a, n in zip(box, lengths, strict=True)
    )
    return itertools.product(*parts)


def with_halo(box: Box, halo: Shape, shape: Shape) -> Box:
    """As far as the array goes."""
    return tuple(slice(max(a.start - n, 0), min(a.stop + n, size)) for a, n, size in zip(box, halo, shape, strict=True))


def host_cores(box: Box, halo: Shape, threads: int, weight: int = 1) -> list[Box]:
    """Parts of `box`: enough for the threads, and small enough for the processor's caches.

    It is cut where that adds least halo. Each of its items stands for `weight` of them.
    """
    lengths, counts = shape_of(box), [1] * len(box)
    items = math.prod(lengths) * weight
    while math.prod(counts) < max(threads, items / _BEST_ITEMS) and items >= 2 * _LEAST_ITEMS * math.prod(counts):
        axis = min(range(len(box)), key=lambda axis: (halo[axis] + 0.5) * counts[axis] / lengths[axis])
        if counts[-1] == 1 and 0 < halo[-1] * _LEAST_HALOS_TO_CUT_ROWS <= lengths[-1]:
            axis = -1
        if lengths[axis] < 2 * counts[axis] * max(2 * halo[axis], 1):
            break
        more = list(counts)
        more[axis] *= 2
        overlap = math.prod(1 + 2 * reach * (n - 1) / size for reach, n, size in zip(halo, more, lengths, strict=True))
        if overlap > _MOST_OVERLAP and math.prod(counts) >= max(threads, items / _MOST_ITEMS):
            break
        counts = more
    return list(itertools.product(*map(_uneven_parts, box, halo, counts)))


def _uneven_parts(part: slice, halo: int, count: int) -> list[slice]:
    """A filter steps across rows, which is up to three times as slow if their length is round."""
    inner = [part.start + (part.stop - part.start) * index // count for index in range(1, count)]
    cuts = [part.start, *(cut - (halo > 0 and index % 2 == 0) for index, cut in enumerate(inner)), part.stop]
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


@dataclass(frozen=True)
class WindowAxis:
    """Windows of one length along an axis, on a grid that does not depend on the blocks.

    At an end of the axis a window moves inwards, unless it `overhangs`. Cores that then have one window are joined.
    """

    size: int
    length: int
    halo: int
    unit: int  # each window starts at a multiple of this
    overhangs: bool

    @property
    def step(self) -> int:
        return self.length - 2 * self.halo

    @cached_property
    def _last_start(self) -> int:
        return max(-((self.length - self.size) // self.unit) * self.unit, 0)

    @cached_property
    def _numbers(self) -> range:
        """Of the distinct windows."""
        count = -(-self.size // self.step)
        if self.overhangs:
            return range(count)
        if not self._last_start:
            return range(1)
        return range(self.halo // self.step, min(-(-(self._last_start + self.halo) // self.step) + 1, count))

    def _span(self, number: int) -> tuple[slice, slice]:
        start, stop = number * self.step, (number + 1) * self.step
        first = start - self.halo if self.overhangs else min(max(start - self.halo, 0), self._last_start)
        core = slice(0 if number == self._numbers[0] else start, self.size if number == self._numbers[-1] else stop)
        return core, slice(first, first + self.length)

    def spans(self, part: slice, blends: bool) -> list[tuple[slice, slice]]:
        """The core and the window of each one whose core reaches into `part`, or with `blends` whose window does."""
        reach = self.length if blends else 0
        first, last = (
            min(max(position // self.step, self._numbers[0]), self._numbers[-1])
            for position in (part.start - reach, part.stop - 1 + reach)
        )
        spans = map(self._span, range(first, last + 1))
        return [(core, window) for core, window in spans if window.start < part.stop and part.start < window.stop]

    def weights(self, window: slice, blend: str, crop: int, factor: int) -> Values:
        """For a result that lacks `crop` at both ends, and has an item for every `factor`.

        At each place in the array, those of all the windows add up to 1.
        """
        places = np.arange(window.start + crop, window.stop - crop, factor) + factor / 2
        inside = slice(max(window.start, 0), min(window.stop, self.size))
        total = sum(self._taper(places - other.start, blend, crop) for _, other in self.spans(inside, True))
        return self._taper(places - window.start, blend, crop) / total

    def _taper(self, places: Values, blend: str, crop: int) -> Values:
        depth = np.minimum(places - crop, self.length - crop - places)
        if blend == "linear":
            return (depth / max(2 * (self.halo - crop), 1)).clip(0, 1)
        if blend == "gaussian":
            return (depth > 0) * np.exp(-0.5 * ((places / self.length - 0.5) / _GAUSSIAN_SIGMA) ** 2)
        return (depth > 0).astype(float)


def fixed_tiles(box: Box, axes: Sequence[WindowAxis], blends: bool) -> list[Tile]:
    """Those that `box` needs, in C order."""
    spans = (axis.spans(part, blends) for part, axis in zip(box, axes, strict=True))
    return [
        Tile(tuple(core for core, _ in parts), tuple(window for _, window in parts))
        for parts in itertools.product(*spans)
    ]


@dataclass(frozen=True)
class StoredRegion:
    """Where any of the sources has a stored chunk, in any channel."""

    sources: Sequence[SparseSource]
    channels: Channels

    @classmethod
    def of(cls, sources: Sequence[Source], channels: Channels) -> "StoredRegion | None":
        """None if that may be everywhere."""
        sparse = [source for source in sources if isinstance(source, SparseSource)]
        return cls(sparse, channels) if len(sparse) == len(sources) and channels.without(sources[0].shape) else None

    def blocks(self, tiling: Tiling, reach: Shape) -> list[tuple[int, Box]]:
        """The numbers and boxes of the blocks within `reach` of it."""

        def extents() -> Iterator[tuple[Table, Table]]:
            for source in self.sources:
                axes = list(self.channels.without(tuple(range(len(source.shape)))))
                yield from ((starts[:, axes], stops[:, axes]) for starts, stops in source.occupancy.extents())

        return blocks_near(extents(), tiling, reach)

    def touches(self, parts: Sequence[Sequence[slice]]) -> Flags:
        """For each combination of one part of each axis, whether that box reaches into it."""
        shape, found = self.channels.without(self.sources[0].shape), np.zeros([*map(len, parts)], bool)
        ranges = tuple(map(_ranges, parts, shape))
        for source in self.sources:
            count = self.channels.count(source.shape)
            all_ranges = self.channels.inserted(ranges, _ranges([slice(0, count)], count), source.shape)
            found |= source.occupancy.touches(all_ranges).reshape(found.shape)
        return found

    def cores(self, box: Box, halo: Shape, units: Shape) -> list[Box]:
        """Boxes that cover what lies in `box` of the chunks that are stored, or within `halo` of one that is.

        Their edges are multiples of `units`.
        """
        first, without = self.sources[0], self.channels.without
        # Whole chunks are looked at, so that the outcome does not depend on where the box cuts them.
        wide = with_halo(box, tuple(map(int.__add__, without(first.chunks), units)), without(first.shape))
        around = without(first.occupancy.edges_in(self.channels.whole(wide, first.shape)))
        parts, edges = [], []
        for part, found, reach, unit in zip(box, around, halo, units, strict=True):
            found = np.unique(np.r_[found[:-1] // unit * unit, found[-1]])
            found = found[found.searchsorted(part.start, "right") - 1 : found.searchsorted(part.stop) + 1]
            parts.append([slice(start - reach, stop + reach) for start, stop in itertools.pairwise(found.tolist())])
            edges.append(found.clip(part.start, part.stop))
        return list(boxes_where(self.touches(parts), edges))


def _ranges(parts: Sequence[slice], size: int) -> Ranges:
    return np.array([max(part.start, 0) for part in parts]), np.array([min(part.stop, size) for part in parts])
