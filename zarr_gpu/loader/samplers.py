"""Samples that are rows along the first axis, or windows in time."""

from typing import Any

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.loader.arguments import (
    Indices,
    as_count,
    as_indices,
    as_integers,
    at_least,
    by_name,
    checksum,
    explains_unknown_options,
    look_up,
    on_host,
)
from zarr_gpu.loader.columns import Columns
from zarr_gpu.loader.draws import Weights
from zarr_gpu.loader.order import Blocks, Buffering
from zarr_gpu.loader.requests import in_memory
from zarr_gpu.loader.sources import locate_rows
from zarr_gpu.tables import Table, offsets_of

# What the tables that order and plan a buffer may take for each of its rows.
_LEAST_ROW_BYTES = 256
# An array whose rows are this much smaller than the largest costs little even if its chunks are decoded many times.
_MINOR_SHARE = 10


class Rows:
    """A sampler whose sample `i` is row `i` of each array.

    Parameters
    ----------
    arrays : dict, Group or xarray.Dataset, or a list of them
        The arrays by name: stored arrays, lazy views, xarray variables, sparse matrices or values in memory. Any may be
        in a `Cast`. The sources in a list lie end to end, and so do those in a list under one name.
    indices : list, mask, slice or range, optional
        The rows to use. By default all are used.
    weights : array_like, optional
        A number for each row, also for those that `indices` leaves out. Each epoch then draws rows in proportion to
        their weights, with replacement.
    count : int, optional
        The draws in an epoch, with `weights`. By default there are as many as `indices` chooses rows.
    positions : bool, default False
        Whether batches also have "source", the number of each row's source, and "position", the row within it.
    buffer_bytes : int, default 256 MiB
        The size of the buffer in which a `Loader` mixes whole chunks. It fills a second one meanwhile.

    Raises
    ------
    TypeError
        If an array is neither opened by this library nor in memory.
    ValueError
        If the arrays differ in length, the sources of a name differ in their rows, or the weights are not valid.
    IndexError
        If `indices` has a row that does not exist.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> labels = np.array([0] * 90 + [1] * 10)
    >>> images = zg.create_array(None, data=np.zeros((100, 8, 8), "uint8"), chunks=(10, 8, 8))
    >>> balanced = zg.Rows({"image": images, "label": labels}, weights=1 / np.bincount(labels)[labels])
    >>> (batch,) = zg.Loader(balanced, batch_size=100)
    >>> batch["image"].shape, int(batch["label"].sum())
    ((100, 8, 8), 50)
    """

    @explains_unknown_options
    def __init__(
        self,
        arrays: Any,
        *,
        indices: Any = None,
        weights: Any = None,
        count: int | None = None,
        positions: bool = False,
        buffer_bytes: int = 256 * MiB,
    ) -> None:
        self._buffer_bytes = at_least(buffer_bytes, 1, "buffer_bytes")
        self._columns = Columns(arrays, positions)
        self._indices = as_indices(indices, self._columns.count)
        self._count = _epoch_size(count, weights, len(self._indices))
        self._weights = None if weights is None else Weights(weights, self._columns.count, _sorted(self._indices))

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> int:
        return checksum(self._columns.edges, *(self._weights.tables if self._weights else [self._indices]))

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        weights = self._weights
        rows = look_up(self._indices, samples) if weights is None else weights.draw_evenly(samples, len(self), seed)
        requests = {name: column.request(rows) for name, column in self._columns.by_name.items()}
        return requests | self._columns.positions(rows)

    def buffering(self, shuffled: bool) -> Buffering | None:
        """Say which samples share chunks. That follows the longest chunks among the arrays that matter."""
        columns = self._columns.by_name.values()
        stored = [(column.row_bytes, blocks) for column in columns if (blocks := column.blocks()) is not None]
        if not (stored and len(self)):
            return None
        largest = max(row_bytes for row_bytes, _ in stored)
        major = [blocks for row_bytes, blocks in stored if row_bytes * _MINOR_SHARE >= largest]
        blocks = min(major, key=lambda blocks: blocks.count)
        rows = self._buffer_bytes // max(sum(column.row_bytes for column in columns), _LEAST_ROW_BYTES)
        if self._weights is not None:
            draws = self._weights.draws_before(blocks.axis.start_of(np.arange(blocks.count)), len(self))
            # The draws from a heavy chunk are spread over the epoch, so that no buffer is full of them.
            return Buffering(Blocks.of_lengths(np.diff(draws, append=len(self))).at_most(blocks.longest), None, rows)
        if isinstance(self._indices, range):
            return Buffering(blocks.between(self._indices.start, self._indices.stop), None, rows)
        members = self._indices.argsort(kind="stable") if shuffled else None
        chunks = blocks.axis.chunk_at(self._indices if members is None else self._indices[members])
        return Buffering(Blocks.of_labels(chunks), members, rows)


class Windows:
    """A sampler whose sample at time `t` is `array[t + offsets]` of each array.

    Parameters
    ----------
    arrays : dict, Group or xarray.Dataset, or a list of them
        The arrays by name, as for `Rows`. Time is their first axis.
    offsets : int or list of int, or a dict of them by name
        The rows of a window, counted from `t`. An integer adds no axis, and a name that is left out takes 0.
    boundaries : list of int, optional
        The rows at which episodes start. One also starts with each source.
    edge : {"drop", "pad"}, default "drop"
        With "drop", a window that would leave its episode is no sample. With "pad" it repeats the episode's first or
        last row, and `batch["NAME_padded"]` is true there.
    indices : list, mask, slice or range, optional
        The values of `t` to use. By default all are used.
    weights : array_like, optional
        A number for each row. Each epoch then draws `t` in proportion to its weight, with replacement, among the times
        that have a window.
    count : int, optional
        The draws in an epoch, with `weights`. By default there are as many as there are windows.
    positions : bool, default False
        Whether batches also have "source", the number of each window's source, and "position", `t` within it.

    Raises
    ------
    ValueError
        If no window fits within an episode, or an option is not valid.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> series = zg.create_array(None, data=np.arange(5), chunks=2)
    >>> windows = zg.Windows({"past": series, "next": series}, {"past": [-1, 0], "next": 1})
    >>> (batch,) = zg.Loader(windows, batch_size=3, shuffle=False)
    >>> batch["past"].tolist(), batch["next"].tolist()
    ([[0, 1], [1, 2], [2, 3]], [2, 3, 4])
    """

    @explains_unknown_options
    def __init__(
        self,
        arrays: Any,
        offsets: Any,
        *,
        boundaries: Any = None,
        edge: str = "drop",
        indices: Any = None,
        weights: Any = None,
        count: int | None = None,
        positions: bool = False,
    ) -> None:
        if edge not in ("drop", "pad"):
            raise ValueError(f'edge must be "drop" or "pad", not {edge!r}')
        self._columns, self._pads = Columns(arrays, positions), edge == "pad"
        names, rows = self._columns.by_name, self._columns.count
        self._offsets = {name: _as_offsets(own, name) for name, own in by_name(offsets, names, "offsets").items()}
        if self._pads and (taken := [name for name in names if f"{name}_padded" in names]):
            raise ValueError(f'edge="pad" takes the name "{taken[0]}_padded"')
        self._edges = _edges(boundaries, self._columns.edges)
        reach = np.concatenate([[0], *(own.reshape(-1) for own in self._offsets.values() if not self._pads)])
        first, end = self._edges[:-1] - reach.min(), self._edges[1:] - reach.max()
        chosen, self._times = as_indices(indices, rows), None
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
        self._count, self._weights = _epoch_size(count, weights, self._count), None
        if weights is not None and self._times is not None:
            self._weights = Weights(weights, rows, _sorted(self._times))
        elif weights is not None:
            spans = np.column_stack([first, end])[counts > 0].reshape(-1)
            lengths = np.diff(spans, prepend=0, append=rows)  # of the times without a window and with one, in turn
            self._weights = Weights(weights, rows, range(rows), (np.arange(len(lengths)) % 2 > 0).repeat(lengths))

    def __len__(self) -> int:
        return self._count

    def fingerprint(self) -> int:
        chosen = self._weights.tables if self._weights else () if self._times is None else (self._times,)
        return checksum(self._edges, self._first_times, self._first_samples, *chosen)

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        weights, requests = self._weights, {}
        times = self._times_of(samples) if weights is None else weights.draw_evenly(samples, len(self), seed)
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


def _epoch_size(count: int | None, weights: Any, chosen: int) -> int:
    if count is not None and weights is None:
        raise ValueError("count is the number of draws by weights; without weights, indices chooses the samples")
    return chosen if count is None else as_count(count)


def _sorted(indices: Indices) -> Indices:
    return indices if isinstance(indices, range) else np.sort(indices)


def _as_offsets(offsets: Any, name: str) -> Table:
    table = as_integers(0 if offsets is None else offsets, f"the offsets of {name!r}")
    if table.ndim > 1 or not table.size:
        raise ValueError(f"the offsets of {name!r} must be an integer or a list of some, not of shape {table.shape}")
    return table


def _edges(boundaries: Any, sources: Table) -> Table:
    """Return where each episode starts, and where the last ends."""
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
