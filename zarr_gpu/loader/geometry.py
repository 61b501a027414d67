"""Where patches may lie. Positions count items at full resolution, whatever each array's own is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.engine.results import pad_value
from zarr_gpu.loader.arguments import MAX_POSITION, as_integers, by_name
from zarr_gpu.loader.requests import check_alike
from zarr_gpu.loader.sources import Source
from zarr_gpu.tables import Shape, Table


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
