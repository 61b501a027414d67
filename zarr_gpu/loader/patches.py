"""Samples that are boxes of volumes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Never

import numpy as np

from zarr_gpu.engine.read.results import pad_value
from zarr_gpu.loader.arguments import (
    MAX_POSITION,
    as_indices,
    as_integers,
    at_least,
    by_name,
    checksum,
    listed,
    look_up,
    on_host,
    refuse_options,
)
from zarr_gpu.loader.cast import unwrap
from zarr_gpu.loader.columns import device_among, parts_by_name, position_requests, values_in_memory
from zarr_gpu.loader.order import key_of, random_fractions, random_integers
from zarr_gpu.loader.requests import Request, check_alike, from_sources, in_memory
from zarr_gpu.loader.sources import Source, Sources, locate_rows
from zarr_gpu.tables import Shape, Table, Values, offsets_of
from zarr_gpu.views import Indexable


@dataclass(frozen=True, eq=False)
class Layer:
    """One name's volumes. Its box for the origin `o` starts at its own item `o // downsample + shift`."""

    name: str
    volumes: list[Source]
    shape: Table
    downsample: Table
    shift: Table
    is_shifted: bool  # by the user's word, so that its extent may differ from the others'
    pad: Any

    def __post_init__(self) -> None:
        for volume in self.volumes:
            if len(volume.shape) < len(self.shape):
                raise ValueError(f"{volume.name} of shape {volume.shape} has too few axes for {self.box} patches")
            volume.conversion.check(self.sample_shape(volume), volume.name)
        check_alike(((volume.name, self.sample_shape(volume), volume.dtype) for volume in self.volumes), self.name)
        if self.pad is not None:
            pad_value(self.pad, self.volumes[0].dtype)

    @property
    def box(self) -> Shape:
        return tuple(self.shape.tolist())

    def sample_shape(self, volume: Source) -> Shape:
        return volume.shape[: -len(self.shape)] + self.box

    def extents(self) -> Table:
        return np.array([volume.shape[-len(self.shape) :] for volume in self.volumes], np.int64) * self.downsample

    def flush_origins(self) -> tuple[Table, Table]:
        """For each volume, the origins whose boxes touch its low sides and its high sides."""
        high = self.extents() - (self.shape + self.shift) * self.downsample
        return np.broadcast_to(-self.shift * self.downsample, high.shape), high


def layers_of(volumes: Mapping[str, list[Source]], shape: Any, downsample: Any, shift: Any, pad: Any) -> list[Layer]:
    shapes, factors = by_name(shape, volumes, "shape"), by_name(downsample, volumes, "downsample")
    shifts, pads, layers = by_name(shift, volumes, "shift"), by_name(pad, volumes, "pad"), []
    rank = np.size(next(iter(shapes.values())))
    for name, sources in volumes.items():
        if shapes[name] is None or np.shape(shapes[name]) != (rank,) or not rank:
            raise ValueError(
                f"{name!r} needs a shape: a length for each axis, and as many as the others, not {shapes[name]!r}"
            )
        own = per_axis(shapes[name], rank, "shape", least=1)
        factor = per_axis(1 if factors[name] is None else factors[name], rank, "downsample", least=1)
        if not isinstance(shape, Mapping):
            own, rest = np.divmod(own, factor)
            if rest.any():
                raise ValueError(f"the shape {shape} is not a multiple of the downsample {factors[name]} of {name!r}")
        is_shifted = shifts[name] is not None
        moved = per_axis(shifts[name] if is_shifted else 0, rank, "shift")
        layers.append(Layer(name, sources, own, factor, moved, is_shifted, pads[name]))
    return layers


def per_axis(values: Any, rank: int, what: str, least: int = -MAX_POSITION) -> Table:
    table = as_integers(values, what)
    if table.shape not in ((), (rank,)):
        raise ValueError(f"{what} must be one integer or {rank}, not {values!r}")
    if table.min() < least:
        raise ValueError(f"{what} must be at least {least}, not {values!r}")
    return np.broadcast_to(table, rank)


class Geometry:
    """The first layer says what is to be covered, and those that cannot be padded bound the origins."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers, leader = layers, layers[0]
        self.extents, self.shape = leader.extents(), leader.shape * leader.downsample
        #: Origins are multiples of this, so that every layer's box starts on a whole item.
        self.unit: Table = np.lcm.reduce([layer.downsample for layer in layers])
        self._check_extents()
        low, high = np.full_like(self.extents, -MAX_POSITION), np.full_like(self.extents, MAX_POSITION)
        for layer in layers:
            if layer.pad is None:
                own_low, own_high = layer.flush_origins()
                low, high = np.maximum(low, own_low), np.minimum(high, own_high)
        self.lowest, self.highest = self._up(low), self._down(high)

    def covering_origins(self) -> tuple[Table, Table]:
        """The first and last origin of a grid over each volume."""
        near, far = self._layers[0].flush_origins()
        return self._allowed(self._down(near)), self._allowed(self._up(np.maximum(near, far)))

    def random_origins(self) -> tuple[Table, Table]:
        """The least and greatest. A volume that is smaller than the patch lies anywhere within it."""
        near, far = self._layers[0].flush_origins()
        low, high = self._up(np.minimum(near, far)), self._down(np.maximum(near, far))
        return self._allowed(np.minimum(low, high)), self._allowed(high)

    def check_room(self, volumes: Table) -> None:
        for volume in volumes[(self.lowest[volumes] > self.highest[volumes]).any(axis=1)][:1].tolist():
            raise ValueError(f"no patch fits within {self.describe(volume)}; pass pad= to fill what lies outside")

    def describe(self, volume: int) -> str:
        return ", ".join(f"{layer.volumes[volume].name} {layer.volumes[volume].shape}" for layer in self._layers)

    def _check_extents(self) -> None:
        aligned = [layer for layer in self._layers if not layer.is_shifted]
        for layer in aligned[1:]:
            slack = np.maximum(layer.downsample, aligned[0].downsample)
            if (differs := (abs(layer.extents() - aligned[0].extents()) >= slack).any(axis=1)).any():
                raise ValueError(
                    f"{layer.name!r} and {aligned[0].name!r} differ in extent: {self.describe(int(differs.argmax()))}; "
                    "give downsample= for a coarser array, or shift= (0 too) for one that covers another region"
                )

    def _allowed(self, origins: Table) -> Table:
        return np.clip(origins, self.lowest, self.highest)

    def _up(self, origins: Table) -> Table:
        return origins + -origins % self.unit

    def _down(self, origins: Table) -> Table:
        return origins - origins % self.unit


# Their `tables` are all that the answer depends on besides the seed.


class WeightedSampler:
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
        self._weighted = WeightedSampler(sizes if weights is None else weights, len(extents), volumes)
        self._low, high = geometry.random_origins()
        self._unit, self._choices = geometry.unit, (high - self._low) // geometry.unit + 1
        covering = _total(-(-extents[volumes] // geometry.shape)) if count is None else count
        self.count = at_least(covering, 0, "count")
        self.tables = (*self._weighted.tables, self._low, self._choices, self._unit)

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        volume = self._weighted.draw(samples, seed)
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
        self.count, self._weighted = len(self._chosen) if count is None else at_least(count, 0, "count"), None
        if count is not None or weights is not None:
            given = len(self._origins)
            self._weighted = WeightedSampler(np.ones(given) if weights is None else weights, given, self._chosen)
        self.tables = (self._volumes, self._origins, *(self._weighted.tables if self._weighted else [self._chosen]))

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        chosen = self._chosen[samples] if self._weighted is None else self._weighted.draw(samples, seed)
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


class Patches:
    """Boxes of `shape` at the same place in each array of a volume. A short shape means the trailing axes.

    `volumes` is a dict of arrays, or a list of such dicts; a single number or string in it is repeated for each of
    that volume's patches. Boxes are placed in one of three ways:

    - at random, `count` an epoch, in a volume that is drawn by its size or by `weights`; `indices` chooses volumes.
    - on a grid of `stride`; `indices` chooses patches.
    - at `origins`, each once, or `count` drawn by `weights`; `indices` chooses origins.

    `shape`, `pad`, `downsample` and `shift` may be dicts by name. For the origin `o`, an array's box starts at its item
    `o // downsample + shift`. Only an array with a `pad` value lets boxes reach outside it. With `positions`, batches
    also carry "source" and "position": the volume and the origin.
    """

    def __init__(
        self,
        volumes: Any,
        shape: Any,
        *,
        count: int | None = None,
        weights: Any = None,
        stride: Any = None,
        origins: Any = None,
        pad: Any = None,
        downsample: Any = None,
        shift: Any = None,
        indices: Any = None,
        positions: bool = False,
        **unknown: Never,
    ) -> None:
        refuse_options(unknown, "Patches")
        named = parts_by_name(volumes, positions, lambda _: True)
        if len({len(parts) for parts in named.values()}) > 1:
            counts = ", ".join(f"{name!r} {len(parts)}" for name, parts in named.items())
            raise ValueError(f"every name needs one array for each volume, and they have: {counts}")
        self._constants = {name: np.array(parts) for name, parts in named.items() if all(map(np.isscalar, parts))}
        device = device_among(named)
        stored = {
            name: [_volume(part, name, device) for part in named[name]] for name in named if name not in self._constants
        }
        if not stored:
            raise ValueError("a volume needs at least one array")
        layers = layers_of(stored, shape, downsample, shift, pad)
        self._layers, self._positions = [(layer, Sources(layer.volumes)) for layer in layers], positions
        self._placing = _placing(Geometry(layers), count, weights, stride, origins, indices)

    def __len__(self) -> int:
        return self._placing.count

    def fingerprint(self) -> int:
        return checksum(*self._placing.tables)

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        volumes, origins = self._placing.place(samples, seed)
        requests = {layer.name: _boxes(layer, sources, volumes, origins) for layer, sources in self._layers}
        requests |= {name: in_memory(values[volumes]) for name, values in self._constants.items()}
        return requests | position_requests(volumes, origins) if self._positions else requests


def _volume(part: Any, name: str, device: str) -> Source:
    array, conversion = unwrap(part)
    if isinstance(array, Indexable):
        return Source(array, conversion)
    return Source.holding(values_in_memory(array, name), device, conversion)


def _placing(
    geometry: Geometry, count: Any, weights: Any, stride: Any, origins: Any, indices: Any
) -> AtRandom | OnGrid | AtOrigins:
    if stride is not None:
        if any(other is not None for other in (count, weights, origins)):
            raise ValueError("a grid has every patch once, so stride cannot be combined with count, weights or origins")
        return OnGrid(geometry, stride, indices)
    if origins is None:
        return AtRandom(geometry, count, weights, indices)
    return AtOrigins(geometry, origins, count, weights, indices)


def _boxes(layer: Layer, sources: Sources, volumes: Table, origins: Table) -> Request:
    own, like = origins // layer.downsample + layer.shift, layer.volumes[0]
    return from_sources(
        like, (len(own), *layer.sample_shape(like)), partial(sources.boxes_jobs, volumes, own, layer.pad)
    )
