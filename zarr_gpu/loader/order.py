"""Decides which samples make each batch of an epoch, on each rank.

An epoch is one sequence of all the samples, and each rank takes a segment of it. Any position can be computed without
those before it, so resuming replays nothing. The result is the same in every process and with every version of NumPy.
"""

import hashlib
import math
import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from zarr_gpu.loader.arguments import at_least
from zarr_gpu.loader.compat import is_before_lightning_launch
from zarr_gpu.metadata.grid import VaryingAxis
from zarr_gpu.tables import Flags, Table, Values, expand, offsets_of, run_starts

# Up to here a permutation is a table: a Feistel network over a few values reaches only some of their orders.
_LISTED_COUNT = 4096
# Each changes both halves. Two such rounds make a strong permutation, and the third is margin.
_DOUBLE_ROUNDS = 3
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXES = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
# Longer chunks are cut up and decoded more than once, since a buffer of one or two would hardly be a shuffle.
_LEAST_MIXED_BLOCKS = 8
# In sequence, batches of at least this many chunks decode under a quarter of them twice, and need no buffer.
_UNBUFFERED_BLOCKS = 4
# Every framework takes a seed below this, and PyTorch's generator on the CPU ignores the bits past 32.
_TRANSFORM_SEEDS = 1 << 31

REMAINDERS = ("pad", "uneven", "drop")


def key_of(*parts: int | str) -> int:
    """Return 64 bits that differ whenever a part does."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def epoch_seed(seed: int, epoch: int) -> int:
    return key_of(seed, epoch)


def transform_seed(seed: int, number: int) -> int:
    """Return the seed of a batch or a sample. Within an epoch no two are equal, since the factor is odd."""
    return (key_of(seed, "transform") + number * int(_GAMMA)) % _TRANSFORM_SEEDS


def random_integers(key: int, positions: Table) -> Table:
    """Return 63 bits for each position: SplitMix64's output there, started from `key`."""
    bits = positions.astype(np.uint64)
    bits *= _GAMMA
    bits += np.uint64(key)
    for shift, factor in _MIXES:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> 31
    bits >>= 1
    return bits.view(np.int64)


def random_fractions(key: int, positions: Table) -> Values:
    """Return a number from 0 to just under 1 for each position."""
    return (random_integers(key, positions) >> 10) * 2.0**-53


def random_order(key: int, count: int) -> Table:
    return stable_order(random_integers(key, np.arange(count)))


def stable_order(numbers: Table) -> Table:
    """Compute `numbers.argsort(kind="stable")`, ten times as quickly if they seldom agree in their high bits.

    NumPy sorts values with vector instructions, so each number's place rides in its low bits.
    """
    bits = len(numbers).bit_length()
    packed = numbers >> bits << bits | np.arange(len(numbers))
    packed.sort()
    order, high = packed & (1 << bits) - 1, packed >> bits
    tied = np.flatnonzero(high[1:] == high[:-1])
    tied = np.union1d(tied, tied + 1)
    order[tied] = order[tied][numbers[order[tied]].argsort(kind="stable")]
    return order


class Permutation:
    """A random permutation of `range(count)`, in constant memory.

    A number is split into two digits, and each is moved by a hash of the other. The few results past `count`
    go through again.
    """

    def __init__(self, key: int, count: int) -> None:
        self._count, self._base = count, math.isqrt(count) + 1
        self._listed = random_order(key, count) if count <= _LISTED_COUNT else None
        self._rounds = [(number % 2, key_of(key, number)) for number in range(2 * _DOUBLE_ROUNDS)]

    def at(self, places: Table) -> Table:
        return self._walk(places, 1) if self._listed is None else self._listed[places]

    def places_of(self, numbers: Table) -> Table:
        return self._walk(numbers, -1) if self._listed is None else self._listed.argsort()[numbers]

    def _walk(self, numbers: Table, direction: int) -> Table:
        digits = list(np.divmod(numbers, self._base))
        for digit, key in self._rounds[::direction]:
            move = random_integers(key, digits[1 - digit]) >> 1
            digits[digit] = (digits[digit] + direction * move) % self._base
        moved = digits[0] * self._base + digits[1]
        if (outside := moved >= self._count).any():
            moved[outside] = self._walk(moved[outside], direction)
        return moved


class Blocks:
    """Samples divided into blocks of neighbours, such as those that share a chunk.

    They are held as rows of (length, repeats), so that a regular grid takes a few rows however long it is.
    """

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
        """Put neighbours with equal labels into one block."""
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
    """Return the value and the length of each run of equal neighbours."""
    first = np.flatnonzero(run_starts(values))
    return values[first], np.diff(first, append=len(values))


class ShuffledBlocks:
    """The blocks in a random order, back to back. Only those that lack the commonest length take memory."""

    def __init__(self, blocks: Blocks, key: int) -> None:
        self._blocks, self._order = blocks, Permutation(key_of(key, "blocks"), blocks.count)
        self._rotation_key = key_of(key, "turns")  # saved states rely on the words in these keys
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
        """Return the samples at these positions, sorted."""
        first, last = self._stream.axis.chunk_at(np.array([begin, end - 1])).tolist()
        chosen, axis = self._order.at(np.arange(first, last + 1)), self._blocks.axis
        lengths = axis.length_of(chosen)
        starts = self.block_start(begin) + offsets_of(lengths)
        skipped = np.maximum(begin - starts, 0)
        counts = np.minimum(end - starts, lengths) - skipped
        # Each block starts at a random row, so that no sample is always the one left over.
        rotated = (random_integers(self._rotation_key, chosen) % lengths + skipped) % lengths
        wrapped, origins = np.maximum(rotated + counts - lengths, 0), axis.start_of(chosen)
        firsts, counts = np.append(origins, origins + rotated), np.append(wrapped, counts - wrapped)
        by_first = firsts.argsort()
        return ranges(firsts[by_first], counts[by_first])


def ranges(firsts: Table, counts: Table) -> Table:
    """Return `counts[i]` numbers from each `firsts[i]` on, end to end."""
    numbers = (firsts - offsets_of(counts)).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


class Ranks(NamedTuple):
    """This process's place among those that share an epoch."""

    rank: int
    world_size: int

    @classmethod
    def given(cls, rank: int | None, world_size: int | None) -> "Ranks | None":
        """Check what the user has passed. None leaves them to `of_this_process`."""
        if rank is None and world_size is None:
            return None
        if world_size is None or (rank is None and world_size != 1):
            raise ValueError("give both rank and world_size, or neither")
        ranks = cls(at_least(0 if rank is None else rank, 0, "rank"), at_least(world_size, 1, "world_size"))
        if ranks.rank >= ranks.world_size:
            raise ValueError(f"rank must be below the world_size of {world_size}, not {rank}")
        return ranks

    @classmethod
    def of_this_process(cls) -> "Ranks":
        """Ask torch.distributed, or else the variables that torchrun sets."""
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if size in (None, "", "1") or (rank is None and is_before_lightning_launch()):
            return cls(0, 1)
        if not (rank and size and rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ValueError(f"the variables RANK={rank!r} and WORLD_SIZE={size!r} must be numbers, the first lower")
        return cls(int(rank), int(size))


@dataclass(frozen=True)
class Share:
    """One rank's segment of the sequence, in batches."""

    ranks: Ranks
    batch_size: int
    remainder: str  # "drop" also where the samples divide evenly
    first: int  # position in the sequence
    own: int  # the positions that this rank has
    size: int  # the samples that it serves: one more, if it repeats its last to keep up with the others
    largest_size: int  # among the ranks

    @classmethod
    def of(cls, count: int, batch_size: int, ranks: Ranks, drop_last: bool, remainder: str) -> "Share":
        even, extra = divmod(count, ranks.world_size)
        if remainder == "drop" or not extra:
            remainder, extra = "drop", 0
        own, largest = even + (ranks.rank < extra), even + (extra > 0)
        size = largest if remainder == "pad" else own
        if drop_last:
            size, largest = size - size % batch_size, largest - largest % batch_size
        if count and not largest:
            raise ValueError(f"{count} samples make no batch of {batch_size} for each of {ranks.world_size} rank(s)")
        first = ranks.rank * even + min(ranks.rank, extra)
        return cls(ranks, batch_size, remainder, first, min(own, size), size, largest)

    @property
    def batches(self) -> int:
        return -(-self.size // self.batch_size)

    @property
    def most_batches(self) -> int:
        """Of any rank."""
        return -(-self.largest_size // self.batch_size)

    @property
    def end(self) -> int:
        return self.first + self.own

    def positions(self, batch: int) -> Table:
        """Return a batch's positions in the sequence. A rank that has none of its own repeats the very last."""
        return np.minimum(self.first + self._places(batch), self.end - 1)

    def repeats(self, batch: int) -> Flags:
        """Return which of a batch's samples are served elsewhere in the epoch too."""
        return self._places(batch) >= self.own

    def _places(self, batch: int) -> Table:
        return np.arange(batch * self.batch_size, min((batch + 1) * self.batch_size, self.size))


class Buffering(NamedTuple):
    """How a sampler's samples share chunks, and how many of them a shuffling buffer holds."""

    blocks: Blocks
    members: Table | None  # the sample at each position of the blocks, where they are not in order
    rows: int  # that a buffer holds

    def fitted(self, shuffled: bool, batch_size: int) -> "Buffering | None":
        """Return this with blocks that suit the buffer, or None if a buffer would gain nothing."""
        longest = self.blocks.longest
        if longest <= 1 or (not shuffled and longest * _UNBUFFERED_BLOCKS <= batch_size):
            return None
        rows = max(self.rows, batch_size, _LEAST_MIXED_BLOCKS)
        return Buffering(self.blocks.at_most(rows // (_LEAST_MIXED_BLOCKS if shuffled else 2)), self.members, rows)


class Buffer(NamedTuple):
    """What one buffer holds. Position `begin + i` of the sequence is `samples[order[i]]`."""

    begin: int
    samples: Table
    order: Table

    @property
    def end(self) -> int:
        return self.begin + len(self.order)


class Buffers:
    """A rank's share, cut between blocks into nearly equal buffers. Without a key nothing is shuffled."""

    def __init__(self, buffering: Buffering, share: Share, key: int | None) -> None:
        blocks, self._members, rows = buffering
        self._share, self._key = share, key
        self._stream = blocks if key is None else ShuffledBlocks(blocks, key)
        # Moving a cut back to the start of its block makes the next buffer up to a block longer.
        self._count = 1 if share.own <= rows else -(-share.own // (rows - blocks.longest + 1))

    def holding(self, position: int) -> Buffer:
        number = (position - self._share.first) * self._count // self._share.own
        while (end := self._edge(number + 1)) <= position:
            number += 1
        begin = self._edge(number)
        samples = self._stream.samples(begin, end)
        size = end - begin
        order = np.arange(size) if self._key is None else random_order(key_of(self._key, "pool", begin), size)
        return Buffer(begin, samples if self._members is None else self._members[samples], order)

    def _edge(self, number: int) -> int:
        first = self._share.first
        even = first + number * self._share.own // self._count
        return even if number == self._count else max(first, self._stream.block_start(even))
