"""The ways of choosing patches. Each gives the volume and the origin of any sample, without the others'.

Their `tables` are all that the answer depends on besides the seed.
"""

from typing import Any

import numpy as np

from zarr_gpu.loader.arguments import MAX_POSITION, as_indices, as_integers, at_least, listed, look_up, on_host
from zarr_gpu.loader.chance import key_of, random_fractions, random_integers
from zarr_gpu.loader.geometry import Geometry, per_axis
from zarr_gpu.loader.sources import locate_rows
from zarr_gpu.tables import Table, Values, offsets_of


class Lottery:
    """Draws among `chosen` by their weights, with replacement."""

    def __init__(self, weights: Any, count: int, chosen: Table) -> None:
        table: Values = on_host(weights).astype(np.float64)
        if table.shape != (count,):
            raise ValueError(f"weights must have the shape ({count},), not {table.shape}")
        if not (np.isfinite(table).all() and (table >= 0).all() and table[chosen].any()):
            raise ValueError("weights must be finite and not negative, and some must be above zero")
        self._chosen = chosen[table[chosen] > 0]
        self._through = (table[self._chosen] / table[self._chosen].max()).cumsum()
        self.tables = self._chosen, self._through

    def draw(self, samples: Table, seed: int) -> Table:
        marks = random_fractions(key_of(seed, "lottery"), samples) * self._through[-1]
        return self._chosen[self._through[:-1].searchsorted(marks, "right")]


class AtRandom:
    def __init__(self, geometry: Geometry, count: Any, weights: Any, indices: Any) -> None:
        extents = geometry.extents
        volumes = listed(as_indices(indices, len(extents)))
        geometry.check_room(volumes)
        sizes = extents.prod(axis=1, dtype=float)
        self._lottery = Lottery(sizes if weights is None else weights, len(extents), volumes)
        self._low, high = geometry.random_origins()
        self._unit, self._choices = geometry.unit, (high - self._low) // geometry.unit + 1
        covering = _total(-(-extents[volumes] // geometry.shape)) if count is None else count
        self.count = at_least(covering, 0, "count")
        self.tables = (*self._lottery.tables, self._low, self._choices, self._unit)

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        volume = self._lottery.draw(samples, seed)
        draws = np.column_stack([random_integers(key_of(seed, axis), samples) for axis in range(len(self._unit))])
        return volume, self._low[volume] + draws % self._choices[volume] * self._unit


class OnGrid:
    def __init__(self, geometry: Geometry, stride: Any, indices: Any) -> None:
        self._stride = per_axis(stride, len(geometry.unit), "stride", least=1)
        if (self._stride % geometry.unit).any():
            raise ValueError(f"the stride {stride} is not a multiple of every downsample")
        geometry.check_room(np.arange(len(geometry.extents)))
        (self._first, last), self._highest = geometry.covering_origins(), geometry.highest
        self._counts = (-((self._first - last) // self._stride) + 1) * (geometry.extents > 0)
        self._indices = as_indices(indices, _total(self._counts))
        self._starts, self.count = offsets_of(self._counts.prod(axis=1)), len(self._indices)
        self.tables = self._first, self._counts, self._stride, self._indices

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        volume, rest = locate_rows(self._starts, look_up(self._indices, samples))
        cells = self._counts[volume]
        for axis in reversed(range(cells.shape[1])):
            rest, cells[:, axis] = np.divmod(rest, cells[:, axis])
        return volume, np.minimum(self._first[volume] + cells * self._stride, self._highest[volume])


class AtOrigins:
    def __init__(self, geometry: Geometry, origins: Any, count: Any, weights: Any, indices: Any) -> None:
        self._volumes, self._origins = _as_origins(origins, *geometry.extents.shape)
        self._chosen = listed(as_indices(indices, len(self._origins)))
        _check_origins(geometry, self._volumes[self._chosen], self._origins[self._chosen])
        self.count, self._lottery = len(self._chosen) if count is None else at_least(count, 0, "count"), None
        if count is not None or weights is not None:
            given = len(self._origins)
            self._lottery = Lottery(np.ones(given) if weights is None else weights, given, self._chosen)
        self.tables = (self._volumes, self._origins, *(self._lottery.tables if self._lottery else [self._chosen]))

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        chosen = self._chosen[samples] if self._lottery is None else self._lottery.draw(samples, seed)
        return self._volumes[chosen], self._origins[chosen]


def _total(counts: Table) -> int:
    if counts.prod(axis=1, dtype=float).sum() > MAX_POSITION:
        raise ValueError(f"that would be more than {MAX_POSITION} patches")
    return int(counts.prod(axis=1).sum())


def _as_origins(origins: Any, volumes: int, rank: int) -> tuple[Table, Table]:
    table = as_integers(origins, "origins")
    if table.shape == (0,):
        table = table.reshape(0, 1 + rank)
    if table.shape[1:] == (rank,) and volumes == 1:
        return np.zeros(len(table), np.int64), table
    if table.shape[1:] != (1 + rank,):
        raise ValueError(f"origins must be rows of a volume's number and {rank} positions, not of shape {table.shape}")
    return listed(as_indices(table[:, 0], volumes, "the volumes' column of origins")), table[:, 1:]


def _check_origins(geometry: Geometry, volumes: Table, origins: Table) -> None:
    if (uneven := (origins % geometry.unit).any(axis=1)).any():
        raise ValueError(f"the origin {origins[uneven.argmax()].tolist()} is not a multiple of every downsample")
    if (outside := ((origins < geometry.lowest[volumes]) | (origins > geometry.highest[volumes])).any(axis=1)).any():
        first = outside.argmax()
        raise IndexError(
            f"the patch at {origins[first].tolist()} reaches outside {geometry.describe(volumes[first])}; "
            "pass pad= to fill what lies outside"
        )
