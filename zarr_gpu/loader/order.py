"""Which samples make each batch of an epoch.

An epoch is one sequence of all the samples, and each rank takes a stretch of it. Every position can be computed
without those before it, so resuming replays nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zarr_gpu.loader.blocks import Blocks, ShuffledBlocks
from zarr_gpu.loader.chance import key_of, random_order
from zarr_gpu.tables import Table

# Longer chunks are cut up and decoded more than once, since a buffer of one or two would hardly be a shuffle.
_LEAST_MIXED_BLOCKS = 8
# In sequence, batches of at least this many chunks decode under a quarter of them twice, and need no buffer.
_UNBUFFERED_BLOCKS = 4


@dataclass(frozen=True)
class Share:
    """One rank's positions in the sequence."""

    first: int
    size: int
    batch_size: int

    @classmethod
    def of(cls, count: int, batch_size: int, rank: int, world_size: int, drop_last: bool) -> "Share":
        size = count // world_size
        return cls(rank * size, size - size % batch_size if drop_last else size, batch_size)

    @property
    def batches(self) -> int:
        return -(-self.size // self.batch_size)

    def span(self, batch: int) -> tuple[int, int]:
        begin = batch * self.batch_size
        return self.first + begin, self.first + min(begin + self.batch_size, self.size)


class Buffering(NamedTuple):
    blocks: Blocks
    members: Table | None  # the sample at each position of the blocks, where they are not in order
    rows: int  # that a buffer holds

    def fitted(self, shuffled: bool, batch_size: int) -> "Buffering | None":
        """With blocks that suit the buffer, or None if a buffer would gain nothing."""
        longest = self.blocks.longest
        if longest <= 1 or (not shuffled and longest * _UNBUFFERED_BLOCKS <= batch_size):
            return None
        rows = max(self.rows, batch_size, _LEAST_MIXED_BLOCKS)
        return Buffering(self.blocks.at_most(rows // (_LEAST_MIXED_BLOCKS if shuffled else 2)), self.members, rows)


class Pool(NamedTuple):
    """What one buffer holds. Position `begin + i` of the sequence is `samples[order[i]]`."""

    begin: int
    samples: Table
    order: Table

    @property
    def end(self) -> int:
        return self.begin + len(self.order)


class Pools:
    """A rank's share, cut between blocks into nearly equal buffers. Without a key nothing is shuffled."""

    def __init__(self, buffering: Buffering, share: Share, key: int | None) -> None:
        blocks, self._members, rows = buffering
        self._share, self._key = share, key
        self._stream = blocks if key is None else ShuffledBlocks(blocks, key)
        # Moving a cut back to the start of its block makes the next pool up to a block longer.
        self._count = 1 if share.size <= rows else -(-share.size // (rows - blocks.longest + 1))

    def holding(self, position: int) -> Pool:
        number = (position - self._share.first) * self._count // self._share.size
        while (end := self._edge(number + 1)) <= position:
            number += 1
        begin = self._edge(number)
        samples = self._stream.samples(begin, end)
        size = end - begin
        order = np.arange(size) if self._key is None else random_order(key_of(self._key, "pool", begin), size)
        return Pool(begin, samples if self._members is None else self._members[samples], order)

    def _edge(self, number: int) -> int:
        first = self._share.first
        even = first + number * self._share.size // self._count
        return even if number == self._count else max(first, self._stream.block_start(even))
