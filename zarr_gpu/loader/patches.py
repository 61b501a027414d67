"""Samples that are boxes of volumes.

A `Layer` is the arrays of one name, and `Geometry` says where patches may lie in all the layers. `AtRandom`, `OnGrid`
and `AtOrigins` are the three ways to place them. The `tables` of each are all that it depends on besides the seed.
"""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.read.results import pad_value
from zarr_gpu.loader.arguments import (
    MAX_POSITION,
    as_count,
    as_indices,
    as_integers,
    by_name,
    checksum,
    explains_unknown_options,
    listed,
    look_up,
    on_host,
)
from zarr_gpu.loader.cast import unwrap
from zarr_gpu.loader.columns import (
    Columns,
    check_dimensions,
    device_among,
    parts_by_name,
    position_requests,
    values_in_memory,
)
from zarr_gpu.loader.draws import Foreground, Weights
from zarr_gpu.loader.order import key_of, random_fractions, random_integers
from zarr_gpu.loader.requests import Request, check_alike, from_sources, in_memory
from zarr_gpu.loader.sources import Source, Sources, locate_rows
from zarr_gpu.plan.boxes import folding_mode
from zarr_gpu.tables import Shape, Table, offsets_of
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
        if folding_mode(self.pad, self.volumes[0].dtype):
            for volume in self.volumes:
                if 0 in volume.shape[-len(self.shape) :]:
                    raise ValueError(f"pad={self.pad!r} needs values to repeat, and {volume.name} is empty")
        elif self.pad is not None:
            pad_value(self.pad, self.volumes[0].dtype)

    @property
    def box(self) -> Shape:
        return tuple(self.shape.tolist())

    def sample_shape(self, volume: Source) -> Shape:
        return volume.shape[: -len(self.shape)] + self.box

    def extents(self) -> Table:
        return np.array([volume.shape[-len(self.shape) :] for volume in self.volumes], np.int64) * self.downsample

    def flush_origins(self) -> tuple[Table, Table]:
        """Return for each volume the origins whose boxes touch its low sides and its high sides."""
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
    """Where patches may lie. The first layer says what is to be covered, and those without a pad bound the origins."""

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
        """Return the first and last origin of a grid over each volume."""
        near, far = self._layers[0].flush_origins()
        return self._allowed(self._down(near)), self._allowed(self._up(np.maximum(near, far)))

    def random_origins(self) -> tuple[Table, Table]:
        """Return the least and greatest origin in each volume. One smaller than the patch lies anywhere within it."""
        near, far = self._layers[0].flush_origins()
        low, high = self._up(np.minimum(near, far)), self._down(np.maximum(near, far))
        return self._allowed(np.minimum(low, high)), self._allowed(high)

    def origins_around(self, layer: Layer, volumes: Table, points: Table) -> tuple[Table, Table]:
        """Return the least and greatest origin at which the layer's box holds each of these items of it."""
        last = (points - layer.shift) * layer.downsample
        first = last - (layer.shape - 1) * layer.downsample
        return np.maximum(self._up(first), self.lowest[volumes]), np.minimum(self._down(last), self.highest[volumes])

    def reach(self, layer: Layer) -> tuple[Table, Table]:
        """Return for each volume the first of the layer's items that a patch can hold, and one past the last."""
        low, high = (origins // layer.downsample + layer.shift for origins in (self.lowest, self.highest))
        return np.maximum(low, 0), np.minimum(high + layer.shape, layer.extents() // layer.downsample)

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


class OnForeground:
    """Draws patches that hold an item of a mask's foreground, for a `share` of the samples."""

    def __init__(self, geometry: Geometry, mask: Layer, share: float, volumes: Table, weights: Any) -> None:
        self._geometry, self._mask, self._share = geometry, mask, share
        self._volumes = np.unique(volumes)
        if weights is not None:
            weights = on_host(weights).astype(np.float64)
            self._volumes = self._volumes[weights[self._volumes] > 0]
        low, high = (edges[self._volumes] for edges in geometry.reach(mask))
        self._foreground = found = Foreground([mask.volumes[number] for number in self._volumes], low, high)
        first, last = geometry.origins_around(mask, self._volumes[found.owner], found.points)
        found.keep(np.all(first <= last, axis=1))  # origins may lie further apart than a box is long
        if not len(found.points):
            where = mask.volumes[self._volumes[0]].name if len(self._volumes) == 1 else "any of the volumes"
            raise ValueError(f"{mask.name!r} has no foreground that a patch can hold in {where}: it is all 0 or NaN")
        sizes = found.sizes if weights is None else weights[self._volumes] * (found.sizes > 0)
        self._weights = Weights(sizes, len(sizes), self._volumes.searchsorted(volumes[np.isin(volumes, self._volumes)]))
        self.tables = (np.array([share]), self._volumes, found.points, *self._weights.tables)

    def choose(self, samples: Table, seed: int) -> Table:
        """Return the places of the samples that get such a patch. They are spread evenly over the epoch's numbers."""
        phase = random_fractions(key_of(seed, "share"), np.zeros(1, np.int64))
        return np.flatnonzero((samples * self._share % 1 + phase) % 1 < self._share)

    def draw(self, samples: Table, seed: int) -> tuple[Table, Table, Table]:
        """Return a volume for each sample, and the least and greatest origin that its patch may have."""
        masks = self._weights.draw(samples, seed)
        volumes, points = self._volumes[masks], self._foreground.draw(masks, samples, seed)
        return volumes, *self._geometry.origins_around(self._mask, volumes, points)


class AtRandom:
    """Places `count` patches an epoch anywhere, or with a `mask` a `share` of them on its foreground."""

    def __init__(
        self, geometry: Geometry, count: Any, weights: Any, indices: Any, mask: Layer | None, share: float
    ) -> None:
        extents = geometry.extents
        volumes = listed(as_indices(indices, len(extents)))
        geometry.check_room(volumes)
        sizes = extents.prod(axis=1, dtype=float)
        self._weights = Weights(sizes if weights is None else weights, len(extents), volumes)
        (self._low, self._high), self._unit = geometry.random_origins(), geometry.unit
        self.count = as_count(_total(-(-extents[volumes] // geometry.shape)) if count is None else count)
        self._foreground = OnForeground(geometry, mask, share, volumes, weights) if mask and share else None
        choices = (self._high - self._low) // self._unit + 1
        self.tables: tuple[Any, ...] = (*self._weights.tables, self._low, choices, self._unit)
        self.tables += self._foreground.tables if self._foreground else ()

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        volume = self._weights.draw(samples, seed)
        low, high = self._low[volume], self._high[volume]
        if self._foreground is not None:
            chosen = self._foreground.choose(samples, seed)
            volume[chosen], first, last = self._foreground.draw(samples[chosen], seed)
            # Such a patch keeps to the usual origins too, wherever it can.
            low[chosen], high[chosen] = (np.clip(edge[volume[chosen]], first, last) for edge in (self._low, self._high))
        draws = np.column_stack([random_integers(key_of(seed, axis), samples) for axis in range(len(self._unit))])
        return volume, low + draws % ((high - low) // self._unit + 1) * self._unit


class OnGrid:
    """Places patches `stride` apart, so that they cover each volume."""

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
    """Places patches at given origins: each once, or `count` drawn by `weights`."""

    def __init__(self, geometry: Geometry, origins: Any, count: Any, weights: Any, indices: Any) -> None:
        self._volumes, self._origins = _as_origins(origins, *geometry.extents.shape)
        self.given = len(self._origins)
        self._chosen = listed(as_indices(indices, self.given))
        _check_origins(geometry, self._volumes[self._chosen], self._origins[self._chosen])
        self.count, self._weights = len(self._chosen) if count is None else as_count(count), None
        if count is not None or weights is not None:
            self._weights = Weights(np.ones(self.given) if weights is None else weights, self.given, self._chosen)
        self.tables = (self._volumes, self._origins, *(self._weights.tables if self._weights else [self._chosen]))

    def numbers(self, samples: Table, seed: int) -> Table:
        """Return each sample's row of the origins."""
        return self._chosen[samples] if self._weights is None else self._weights.draw(samples, seed)

    def place(self, samples: Table, seed: int) -> tuple[Table, Table]:
        chosen = self.numbers(samples, seed)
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
    """A sampler whose samples are boxes at the same place in each array of a volume.

    The boxes lie at random places, or with `stride` on a grid, or at given `origins`. For the origin `o`, an array's
    box starts at its item `o // downsample + shift`.

    Parameters
    ----------
    volumes : dict, Group or xarray.Dataset, or a list of them
        The arrays of each volume by name: stored arrays, lazy views, xarray variables or values in memory. Any may be
        in a `Cast`. A single number or string is repeated for each of that volume's patches.
    shape : tuple of int, or a dict of them by name
        The shape of a box on the trailing axes; the other axes are taken whole. One shape counts items at full
        resolution. In a dict, each counts its array's own items.
    count : int, optional
        The patches in an epoch. At random places, the default is as many as would tile the volumes. With `origins`,
        this many are drawn with replacement.
    weights : array_like, optional
        How often each volume is drawn, or with `origins` each origin. By default a volume is drawn by its size.
    foreground : str, optional
        The name of an array that is a mask. Random patches then hold at least one of its items that is neither zero
        nor NaN, before any `Cast`. The mask is read once, when the sampler is made.
    foreground_share : float, optional
        The share of the patches that are drawn on the foreground, from 0 to the default of 1. The others lie anywhere.
    stride : int or tuple of int, optional
        Places the patches on a grid. The last patch of an axis moves back to fit, or overhangs if every array has a
        `pad`.
    origins : array_like of int, optional
        Rows of a volume's number and a position, or for one volume of a position alone.
    values : dict, optional
        Arrays with a row for each of `origins`, such as a class or an id. Batches have those rows under the same names,
        and the number of each patch's origin as "origin".
    pad : scalar, "reflect" or "edge", or a dict of them by name, optional
        What lies outside an array: a value, which is not scaled, or the array itself as `numpy.pad` mirrors or extends
        it. Without a pad, boxes stay inside.
    downsample : int or tuple of int, or a dict of them by name, optional
        How many times coarser an array is. Origins are multiples of it.
    shift : int or tuple of int, or a dict of them by name, optional
        For an array whose box is smaller than the others', or that covers another region.
    indices : list, mask, slice or range, optional
        Chooses volumes for random patches, patches of a grid, or origins.
    positions : bool, default False
        Whether batches also have "source", the number of each patch's volume, and "position", its origin.

    Raises
    ------
    ValueError
        If no patch fits, the arrays of a volume differ in extent, a mask has no foreground, or options conflict.
    IndexError
        If a patch at one of `origins` reaches outside an array that has no pad.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> mask = np.zeros((64, 64), "uint8")
    >>> mask[50, 9] = 1
    >>> volume = {"mask": zg.create_array(None, data=mask, chunks=(16, 16))}
    >>> (batch,) = zg.Loader(zg.Patches(volume, (8, 8), count=4, foreground="mask"), batch_size=4)
    >>> batch["mask"].sum(axis=(1, 2)).tolist()
    [1, 1, 1, 1]
    """

    @explains_unknown_options
    def __init__(
        self,
        volumes: Any,
        shape: Any,
        *,
        count: int | None = None,
        weights: Any = None,
        foreground: str | None = None,
        foreground_share: float | None = None,
        stride: Any = None,
        origins: Any = None,
        values: Mapping[str, Any] | None = None,
        pad: Any = None,
        downsample: Any = None,
        shift: Any = None,
        indices: Any = None,
        positions: bool = False,
    ) -> None:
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
        check_dimensions(named, range(-len(layers[0].shape), 0))
        self._layers, self._positions = [(layer, Sources(layer.volumes)) for layer in layers], positions
        mask, share = _as_foreground(foreground, foreground_share, layers)
        if values is not None and origins is None:
            raise ValueError("values has a row for each of origins; a value for a whole volume goes into its dict")
        if mask is not None and not (stride is None and origins is None):
            raise ValueError("foreground places patches at random, so it cannot be combined with stride or origins")
        self._placing: AtRandom | OnGrid | AtOrigins
        self._values: Columns | None = None
        if stride is not None:
            if any(other is not None for other in (count, weights, origins)):
                raise ValueError(
                    "a grid has every patch once, so stride cannot be combined with count, weights or origins"
                )
            self._placing = OnGrid(Geometry(layers), stride, indices)
        elif origins is None:
            self._placing = AtRandom(Geometry(layers), count, weights, indices, mask, share)
        else:
            self._placing = AtOrigins(Geometry(layers), origins, count, weights, indices)
            if values is not None:
                taken = {*named, *(("source", "position") if positions else ())}
                self._values = _origin_values(values, self._placing.given, taken)

    def __len__(self) -> int:
        return self._placing.count

    def fingerprint(self) -> int:
        return checksum(*self._placing.tables)

    def select(self, samples: Table, seed: int) -> dict[str, Any]:
        volumes, origins = self._placing.place(samples, seed)
        requests = {layer.name: _boxes(layer, sources, volumes, origins) for layer, sources in self._layers}
        requests |= {name: in_memory(values[volumes]) for name, values in self._constants.items()}
        if self._values is not None and isinstance(self._placing, AtOrigins):
            rows = self._placing.numbers(samples, seed)
            requests |= {name: column.request(rows) for name, column in self._values.by_name.items()}
        return requests | position_requests(volumes, origins) if self._positions else requests


def _volume(part: Any, name: str, device: str) -> Source:
    array, conversion = unwrap(part)
    if isinstance(array, Indexable):
        return Source(array, conversion)
    return Source.holding(values_in_memory(array, name), device, conversion)


def _as_foreground(name: Any, share: Any, layers: list[Layer]) -> tuple[Layer | None, float]:
    """Return the layer that is the mask, if there is one, and its share of the patches."""
    if name is None:
        if share is not None:
            raise ValueError("foreground_share needs foreground=, the name of a mask")
        return None, 0.0
    names = ", ".join(repr(layer.name) for layer in layers)
    if not isinstance(name, str):
        raise TypeError(f"foreground must be the name of an array ({names}), not a {type(name).__name__}")
    if (mask := next((layer for layer in layers if layer.name == name), None)) is None:
        raise ValueError(f"foreground names {name!r}, and the arrays are {names}")
    for volume in mask.volumes:
        if not Gpu.holds(volume.stored_dtype):
            raise TypeError(f"{volume.name} holds {volume.stored_dtype}, and a mask must hold numbers")
    if not (share is None or (isinstance(share, numbers.Real) and 0 <= float(share) <= 1)):
        raise ValueError(f"foreground_share must be a number from 0 to 1, not {share!r}")
    return mask, 1.0 if share is None else float(share)


def _origin_values(values: Any, count: int, taken: set[str]) -> Columns:
    if not isinstance(values, Mapping):
        raise TypeError(f'values must be a dict such as {{"label": labels}}, not {type(values).__name__}')
    if "origin" in (*values, *taken):
        raise ValueError('values= takes the name "origin", for the number of each origin')
    if clashes := [name for name in values if name in taken]:
        raise ValueError(f"values has the name {clashes[0]!r}, which a batch has already")
    return Columns({"origin": np.arange(count), **values}, positions=False)


def _boxes(layer: Layer, sources: Sources, volumes: Table, origins: Table) -> Request:
    own, like = origins // layer.downsample + layer.shift, layer.volumes[0]
    return from_sources(
        like, (len(own), *layer.sample_shape(like)), partial(sources.fill_boxes, volumes, own, layer.pad)
    )
