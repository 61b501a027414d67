"""Draws samples at random, by their weights or on the foreground of a mask.

A draw depends only on the epoch's seed and the sample's number, so ranks and resumed runs agree on it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np

from zarr_gpu.loader.arguments import Indices, look_up, on_host
from zarr_gpu.loader.order import key_of, random_fractions, random_integers
from zarr_gpu.loader.sources import Source
from zarr_gpu.tables import Flags, Table, Values, offsets_of
from zarr_gpu.threads import check_cancelled, parallel_map

# A mask is read in blocks of whole chunks with about this many items. Changing any of these four changes the patches.
_BLOCK_ITEMS = 1 << 22
# Listing the foreground takes 8 bytes an item, so a block is searched in parts.
_PART_ITEMS = 1 << 19
# The foreground items that are kept of all the masks together, and the least for each.
_KEPT_ITEMS, _LEAST_KEPT_ITEMS = 1 << 17, 512
# Each holds a block.
_MASKS_AT_ONCE = 4
# With more blocks than this, a listing of the stored chunks may save more than it costs.
_UNLISTED_BLOCKS = 8


class Weights:
    """Draws among the `chosen` of `count` things, with replacement. It keeps 8 bytes for each, and any list of them.

    `weights` has an item for each of the things. So has `allowed`, outside of which nothing is drawn.
    """

    def __init__(self, weights: Any, count: int, chosen: Indices, allowed: Flags | None = None) -> None:
        table = _as_weights(weights, count)
        if allowed is not None:
            table *= allowed
        if isinstance(chosen, range):
            table = table[chosen.start : chosen.stop]
        else:
            chosen = chosen[table[chosen] > 0]
            table = table[chosen]
        if not (largest := table.max(initial=0)):
            raise ValueError("weights must be above zero for some of the samples that can be drawn")
        table /= largest
        self._chosen, self._through = chosen, table.cumsum(out=table)
        #: All that the draws depend on besides the seed.
        self.tables = chosen, self._through

    def draw(self, samples: Table, seed: int) -> Table:
        """Draw for each sample independently."""
        return self._at(random_fractions(key_of(seed, "lottery"), samples))  # saved states rely on this word

    def draw_evenly(self, samples: Table, count: int, seed: int) -> Table:
        """Draw sample `i` from the `i`-th of `count` equal parts of the total weight.

        So each thing is drawn about as often as its weight says, and neighbouring samples share their chunks.
        """
        return self._at((samples + random_fractions(key_of(seed, "weights"), samples)) / count)

    def draws_before(self, numbers: Table, count: int) -> Table:
        """Return about how many of `count` even draws fall below each number. `chosen` must be sorted."""
        chosen = self._chosen
        places = (
            np.clip(numbers - chosen.start, 0, len(chosen))
            if isinstance(chosen, range)
            else chosen.searchsorted(numbers)
        )
        share = np.where(places > 0, self._through[places - 1], 0) / self._through[-1]
        return np.minimum((share * count).round().astype(np.int64), count)

    def _at(self, fractions: Values) -> Table:
        total = self._through[-1]
        # Rounding must not reach the total, since the last things may weigh nothing.
        below = np.minimum(fractions * total, np.nextafter(total, 0))
        return look_up(self._chosen, self._through.searchsorted(below, "right"))


def _as_weights(weights: Any, count: int) -> Values:
    """Return a checked copy, in which a masked weight is 0."""
    table = np.ma.filled(on_host(weights), 0)
    if table.shape != (count,):
        raise ValueError(f"weights must have the shape ({count},), not {table.shape}")
    if table.dtype.kind != "O" and not np.can_cast(table.dtype, np.float64, "same_kind"):
        raise TypeError(f"weights must be real numbers, not {table.dtype}")
    table = table.astype(np.float64)
    if not (table.min(initial=0) >= 0 and np.isfinite(table.max(initial=0))):
        raise ValueError("weights must be finite and not negative")
    return table


class Foreground:
    """An even sample of the items of each mask that are neither zero nor NaN, from one pass over the masks.

    Only positions from `low` up to `high` on the trailing axes count. Those tables have a row for each mask.
    """

    def __init__(self, masks: list[Source], low: Table, high: Table) -> None:
        most_kept = max(_KEPT_ITEMS // max(len(masks), 1), _LEAST_KEPT_ITEMS)
        found = parallel_map(
            lambda number: _sample_mask(masks[number], low[number], high[number], most_kept),
            range(len(masks)),
            _MASKS_AT_ONCE,
        )
        #: The position of each item that was kept, and the number of its mask.
        self.points: Table = np.concatenate([np.empty((0, low.shape[1]), np.int64), *(kept for kept, _ in found)])
        self.owner: Table = np.arange(len(masks)).repeat([len(kept) for kept, _ in found])
        self._steps = np.array([step for _, step in found], np.float64)
        self.keep(np.ones(len(self.points), bool))

    def keep(self, chosen: Flags) -> None:
        self.points, self.owner = self.points[chosen], self.owner[chosen]
        self._counts = np.bincount(self.owner, minlength=len(self._steps))
        self._starts = offsets_of(self._counts)

    @property
    def sizes(self) -> Values:
        """About how many foreground items each mask has."""
        return self._counts * self._steps

    def draw(self, masks: Table, samples: Table, seed: int) -> Table:
        """Draw a position in each of these masks, which have some foreground."""
        return self.points[self._starts[masks] + random_integers(key_of(seed, "point"), samples) % self._counts[masks]]


def _sample_mask(mask: Source, low: Table, high: Table, most_kept: int) -> tuple[Table, int]:
    """Keep one at random of every `step` foreground items, and double the step whenever too many are kept.

    Returns the kept positions and the step.
    """
    kept, step, seen = np.empty((0, len(low)), np.int64), 1, 0
    for corner, flags in _foreground_blocks(mask, low, high):
        flat = flags.reshape(-1)
        for start in range(0, len(flat), _PART_ITEMS):
            if not len(found := np.flatnonzero(flat[start : start + _PART_ITEMS])):
                continue
            while len(kept) + len(found) // step > most_kept:
                kept, step = kept[_one_of_each(2, 0, len(kept), key_of("halving", step))], 2 * step
            places = start + found[_one_of_each(step, seen, seen + len(found), key_of("keeping", step)) - seen]
            positions = np.column_stack(np.unravel_index(places, flags.shape)) + corner
            kept, seen = np.concatenate([kept, positions[:, -len(low) :]]), seen + len(found)
    return kept, step


def _one_of_each(step: int, begin: int, end: int, key: int) -> Table:
    """Choose one of every `step` numbers at random, and return those from `begin` up to `end`."""
    groups = np.arange(begin // step, -(-end // step))
    numbers = groups * step + random_integers(key, groups) % step
    return numbers[(begin <= numbers) & (numbers < end)]


def _foreground_blocks(mask: Source, low: Table, high: Table) -> Iterator[tuple[list[int], Flags]]:
    """Yield the corner of each block that has some foreground, and where it has it."""
    leading = len(mask.shape) - len(low)
    starts, stops = [0] * leading + low.tolist(), [*mask.shape[:leading], *high.tolist()]
    if any(start >= stop for start, stop in zip(starts, stops, strict=True)):
        return
    cuts = _block_edges(mask.chunking(), starts, stops)
    is_stored = mask.occupancy() if math.prod(len(edges) - 1 for edges in cuts) > _UNLISTED_BLOCKS else None
    fill_is_background = False
    for spans in product(*map(pairwise, cuts)):
        check_cancelled()
        box = tuple(slice(*span) for span in spans)
        is_absent = is_stored is not None and not is_stored(box)
        if is_absent and fill_is_background:
            continue
        values = mask.read_on_host(box)
        flags = values.astype(bool, copy=False)
        if values.dtype.kind not in "biu":
            flags &= values == values
        if flags.any():
            yield [start for start, _ in spans], flags
        elif is_absent:
            fill_is_background = True


def _block_edges(chunking: list[tuple[int, int]], starts: list[int], stops: list[int]) -> list[list[int]]:
    """Return the edges of the blocks along each axis. They lie between chunks, and the last axis is cut last."""
    chunk_items = (min(length, stop - start) for (length, _), start, stop in zip(chunking, starts, stops, strict=True))
    room, cuts = max(_BLOCK_ITEMS // math.prod(chunk_items), 1), list[list[int]]()
    for (length, skipped), start, stop in reversed([*zip(chunking, starts, stops, strict=True)]):
        first = start - (start + skipped) % length
        chunks = min(-((first - stop) // length), room)
        cuts.insert(0, [start, *range(first + chunks * length, stop, chunks * length), stop])
        room //= chunks
    return cuts
