"""Where each cached chunk lies, looked up for a whole plan at once."""

from dataclasses import dataclass, field

import numpy as np

from zarr_gpu.tables import Flags, Table

NUMBER, SLAB, START, SIZE = range(4)
ENTRY_BYTES = 32

# New entries join the older ones when they are this share of them, so adding does not cost the whole table.
_MERGE_SHARE = 16


def _no_entries() -> Table:
    return np.empty((4, 0), np.int64)


@dataclass(frozen=True, eq=False)
class ChunkTable:
    """Entries are columns, sorted by chunk number. A change gives a new table, so readers need no lock."""

    older: Table = field(default_factory=_no_entries)
    newer: Table = field(default_factory=_no_entries)

    def find(self, numbers: Table) -> tuple[Flags, Table]:
        """Which of the chunks are here, and an entry for each, which means nothing for the others."""
        known, entries = np.zeros(len(numbers), bool), np.empty((4, len(numbers)), np.int64)
        for level in (self.older, self.newer):
            if level.size:
                nearest = level.take(level[NUMBER].searchsorted(numbers), axis=1, mode="clip")
                here = nearest[NUMBER] == numbers
                np.copyto(entries, nearest, where=here)
                known |= here
        return known, entries

    def with_entries(self, entries: Table) -> "ChunkTable":
        newer = _merged(self.newer, entries)
        if newer.size * _MERGE_SHARE < self.older.size:
            return ChunkTable(self.older, newer)
        return ChunkTable(_merged(self.older, newer))

    def without(self, numbers: Table) -> "ChunkTable":
        if not self.find(numbers)[0].any():
            return self
        return ChunkTable(*(level[:, ~np.isin(level[NUMBER], numbers)] for level in (self.older, self.newer)))

    def live_bytes(self) -> int:
        return sum(int(level[SIZE].sum()) + level.nbytes for level in (self.older, self.newer))


def _merged(first: Table, second: Table) -> Table:
    both = np.concatenate([first, second], axis=1)
    return both.take(both[NUMBER].argsort(kind="stable"), axis=1)
