"""Samples that are rows along the first axis, or windows in time."""

from typing import Any, Never

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import (
    as_indices,
    as_integers,
    at_least,
    by_name,
    checksum,
    look_up,
    on_host,
    refuse_options,
)
from zarr_gpu.loader.columns import Columns
from zarr_gpu.loader.order import Blocks, Buffering
from zarr_gpu.loader.requests import in_memory
from zarr_gpu.loader.sources import locate_rows
from zarr_gpu.tables import Table, offsets_of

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


class Windows:
    """The sample at time `t` is `array[t + offsets]` of each array. `arrays` and `positions` are as for `Rows`.

    `offsets` is a list or an integer, or a dict of them by name; a name left out takes 0. An episode starts at each of
    `boundaries` and with each source. A window that would leave its episode is dropped, or with `edge="pad"` repeats
    the row at its edge, and `f"{name}_padded"` says where. `indices` chooses the times.
    """

    def __init__(
        self,
        arrays: Any,
        offsets: Any,
        *,
        boundaries: Any = None,
        edge: str = "drop",
        indices: Any = None,
        positions: bool = False,
        **unknown: Never,
    ) -> None:
        refuse_options(unknown, "Windows")
        if edge not in ("drop", "pad"):
            raise ValueError(f'edge must be "drop" or "pad", not {edge!r}')
        self._columns, self._pads = Columns(arrays, positions), edge == "pad"
        names, count = self._columns.by_name, self._columns.count
        self._offsets = {name: _as_offsets(own, name) for name, own in by_name(offsets, names, "offsets").items()}
        if self._pads and (taken := [name for name in names if f"{name}_padded" in names]):
            raise ValueError(f'edge="pad" takes the name "{taken[0]}_padded"')
        self._edges = _edges(boundaries, self._columns.edges)
        reach = np.concatenate([[0], *(own.reshape(-1) for own in self._offsets.values() if not self._pads)])
        first, end = self._edges[:-1] - reach.min(), self._edges[1:] - reach.max()
        chosen, self._times = as_indices(indices, count), None
        if isinstance(chosen, range):
            first, end = np.maximum(first, chosen.start), np.minimum(end, chosen.stop)
        else:
            episode, _ = locate_rows(self._edges, chosen)
            self._times = chosen[(first[episode] <= chosen) & (chosen < end[episode])]
        counts = np.maximum(end - first, 0)
        self._first_times, self._first_samples = first, offsets_of(counts)
        self._count = int(counts.sum()) if self._times is None else len(self._times)
        if len(chosen) and not self._count:
            raise ValueError(f"no window from {reach.min()} to {reach.max()} rows fits within an episode")

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> int:
        listed = () if self._times is None else (self._times,)
        return checksum(self._edges, self._first_times, self._first_samples, *listed)

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        times, requests = self._times_of(samples), {}
        episode, _ = locate_rows(self._edges, times)
        first, last = self._edges[episode], self._edges[episode + 1] - 1
        for name, offsets in self._offsets.items():
            wanted = np.add.outer(times, offsets)
            rows = np.clip(wanted.T, first, last).T
            requests[name] = self._columns.by_name[name].request(rows)
            if self._pads:
                requests[f"{name}_padded"] = in_memory(np.ascontiguousarray(rows != wanted))
        return requests | self._columns.positions(times)

    def _times_of(self, samples: Table) -> Table:
        if self._times is not None:
            return self._times[samples]
        episode, within = locate_rows(self._first_samples, samples)
        return self._first_times[episode] + within


def _as_offsets(offsets: Any, name: str) -> Table:
    table = as_integers(0 if offsets is None else offsets, f"the offsets of {name!r}")
    if table.ndim > 1 or not table.size:
        raise ValueError(f"the offsets of {name!r} must be an integer or a list of some, not of shape {table.shape}")
    return table


def _edges(boundaries: Any, sources: Table) -> Table:
    """Where each episode starts, and where the last ends."""
    values, count = on_host(() if boundaries is None else boundaries), sources[-1]
    if values.dtype.kind == "b" or (values.shape == (count,) and len(np.unique(values)) < count):
        raise ValueError(
            "boundaries are the rows at which episodes start, not a value for each row: "
            "pass np.flatnonzero(is_first), or np.flatnonzero(np.diff(episode)) + 1"
        )
    given = as_integers(values, "boundaries")
    if given.ndim != 1 or ((given < 0) | (given > count)).any():
        raise ValueError(f"boundaries must be a list of rows from 0 to {count}")
    return np.unique(np.concatenate([given, sources]))
