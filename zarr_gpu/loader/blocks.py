"""Stretches of samples that are cheap to read together, because they share their chunks."""

from typing import Any, cast

import numpy as np

from zarr_gpu.loader.chance import Permutation, key_of, random_integers
from zarr_gpu.metadata.grid import VaryingAxis
from zarr_gpu.tables import Table, expand, offsets_of, run_starts


class Blocks:
    """Rows of (length, repeats), so that a regular grid takes a few rows however long it is."""

    def __init__(self, runs: Any) -> None:
        table = np.array(runs, np.int64).reshape(-1, 2)
        self.runs: Table = table[(table > 0).all(axis=1)]
        self.axis = VaryingAxis(cast(Any, self.runs))
        self.count, self.longest = int(self.runs[:, 1].sum()), int(self.runs[:, 0].max(initial=0))

    @classmethod
    def of_lengths(cls, lengths: Table) -> "Blocks":
        return cls(np.column_stack(_repeats(lengths)))

    @classmethod
    def of_labels(cls, labels: Table) -> "Blocks":
        """Neighbours with equal labels share a block."""
        return cls.of_lengths(_repeats(labels)[1])

    @classmethod
    def regular(cls, length: int, size: int) -> "Blocks":
        return cls([(length, size // length), (size % length, 1)])

    @classmethod
    def joined(cls, parts: "list[Blocks]") -> "Blocks":
        return cls(np.concatenate([part.runs for part in parts]))

    def between(self, start: int, stop: int) -> "Blocks":
        lengths, sizes = self.runs[:, 0], self.runs.prod(axis=1)
        low, high = (np.clip(edge - offsets_of(sizes), 0, sizes) for edge in (start, stop))
        head, ones = np.minimum(-low % lengths, high - low), np.ones_like(lengths)
        whole, tail = np.divmod(high - low - head, lengths)
        return Blocks(np.column_stack([head, ones, lengths, whole, tail, ones]))

    def at_most(self, longest: int) -> "Blocks":
        lengths = np.minimum(self.runs[:, 0], longest)
        whole, tail = np.divmod(self.runs.prod(axis=1), lengths)
        return Blocks(np.column_stack([lengths, whole, tail, np.ones_like(tail)]))

    def block_start(self, position: int) -> int:
        return int(self.axis.start_of(self.axis.chunk_at(np.array(position))))

    def samples(self, begin: int, end: int) -> Table:
        return np.arange(begin, end)


def _repeats(values: Table) -> tuple[Table, Table]:
    """Each stretch of equal neighbours, as its value and its length."""
    first = np.flatnonzero(run_starts(values))
    return values[first], np.diff(first, append=len(values))


class ShuffledBlocks:
    """The blocks in a random order, back to back. Only those that lack the commonest length take memory."""

    def __init__(self, blocks: Blocks, key: int) -> None:
        self._blocks, self._order = blocks, Permutation(key_of(key, "blocks"), blocks.count)
        self._turn_key = key_of(key, "turns")
        lengths, repeats = blocks.runs.T
        distinct, kind = np.unique(lengths, return_inverse=True)
        usual = distinct[np.bincount(kind, repeats).argmax()]
        run, within = expand(np.where(lengths == usual, 0, repeats))
        places = self._order.places_of(offsets_of(repeats)[run] + within)
        by_place = places.argsort()
        gaps = np.diff(places[by_place], prepend=-1, append=blocks.count) - 1
        odd = np.append(lengths[run][by_place], 0)
        self._stream = Blocks(np.column_stack([np.full_like(gaps, usual), gaps, odd, np.ones_like(gaps)]))

    def block_start(self, position: int) -> int:
        return self._stream.block_start(position)

    def samples(self, begin: int, end: int) -> Table:
        """Those at these positions, sorted."""
        first, last = self._stream.axis.chunk_at(np.array([begin, end - 1])).tolist()
        chosen, axis = self._order.at(np.arange(first, last + 1)), self._blocks.axis
        lengths = axis.length_of(chosen)
        starts = self.block_start(begin) + offsets_of(lengths)
        skipped = np.maximum(begin - starts, 0)
        counts = np.minimum(end - starts, lengths) - skipped
        # Each block starts at a random row, so that no sample is always the one left over.
        turned = (random_integers(self._turn_key, chosen) % lengths + skipped) % lengths
        wrapped, origins = np.maximum(turned + counts - lengths, 0), axis.start_of(chosen)
        firsts, counts = np.append(origins, origins + turned), np.append(wrapped, counts - wrapped)
        by_first = firsts.argsort()
        return ranges(firsts[by_first], counts[by_first])


def ranges(firsts: Table, counts: Table) -> Table:
    """`counts[i]` numbers from each `firsts[i]` on, end to end."""
    numbers = (firsts - offsets_of(counts)).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers
