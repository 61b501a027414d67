"""Samples that are boxes of volumes."""

from functools import partial
from typing import Any, Never

import numpy as np

from zarr_gpu.loader.arguments import checksum, refuse_options
from zarr_gpu.loader.cast import unwrap
from zarr_gpu.loader.columns import device_among, parts_by_name, position_requests, values_in_memory
from zarr_gpu.loader.geometry import Geometry, Layer, layers_of
from zarr_gpu.loader.placing import AtOrigins, AtRandom, OnGrid
from zarr_gpu.loader.requests import Request, from_sources, in_memory
from zarr_gpu.loader.several import Sources
from zarr_gpu.loader.sources import Source
from zarr_gpu.tables import Table
from zarr_gpu.views import Indexable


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
