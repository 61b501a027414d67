"""Samples along the first axis."""

from typing import Any, Never

from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import as_indices, at_least, checksum, look_up, refuse_options
from zarr_gpu.loader.blocks import Blocks
from zarr_gpu.loader.columns import Columns
from zarr_gpu.loader.order import Buffering
from zarr_gpu.tables import Table

# What the tables that order and plan a buffer may take for each of its rows.
_LEAST_ROW_BYTES = 256
# An array whose rows are this much smaller than the largest costs little even if its chunks are decoded many times.
_MINOR_SHARE = 10


class Rows:
    """Sample `i` is row `i` of each array.

    `arrays` maps names to arrays, views, sparse groups or values in memory; a list of such dicts, or a list under a
    name, lies end to end. `indices` chooses rows. With `positions`, batches also carry "source" and "position".
    The loader mixes whole chunks in a buffer of `buffer_bytes`, and fills a second one meanwhile.
    """

    def __init__(
        self,
        arrays: Any,
        *,
        indices: Any = None,
        positions: bool = False,
        buffer_bytes: int = 256 * MiB,
        **unknown: Never,
    ) -> None:
        refuse_options(unknown, "Rows")
        self._buffer_bytes = at_least(buffer_bytes, 1, "buffer_bytes")
        self._columns = Columns(arrays, positions)
        self._indices = as_indices(indices, self._columns.count)

    def __len__(self) -> int:
        return len(self._indices)

    def fingerprint(self) -> int:
        return checksum(self._columns.edges, self._indices)

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        rows = look_up(self._indices, samples)
        requests = {name: column.request(rows) for name, column in self._columns.by_name.items()}
        return requests | self._columns.positions(rows)

    def buffering(self, shuffled: bool) -> Buffering | None:
        """Blocks follow the longest chunks among the arrays that matter."""
        columns = self._columns.by_name.values()
        stored = [(column.row_bytes, blocks) for column in columns if (blocks := column.blocks()) is not None]
        if not (stored and len(self)):
            return None
        largest = max(row_bytes for row_bytes, _ in stored)
        major = [blocks for row_bytes, blocks in stored if row_bytes * _MINOR_SHARE >= largest]
        blocks = min(major, key=lambda blocks: blocks.count)
        rows = self._buffer_bytes // max(sum(column.row_bytes for column in columns), _LEAST_ROW_BYTES)
        if isinstance(self._indices, range):
            return Buffering(blocks.between(self._indices.start, self._indices.stop), None, rows)
        members = self._indices.argsort(kind="stable") if shuffled else None
        chunks = blocks.axis.chunk_at(self._indices if members is None else self._indices[members])
        return Buffering(Blocks.of_labels(chunks), members, rows)
