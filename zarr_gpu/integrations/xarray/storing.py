"""Encoded values into arrays."""

from collections.abc import Iterable

import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.integrations.dask import store_blocks


def store_values(writes: Iterable[tuple[Array, tuple[slice, ...], xr.Variable]]) -> None:
    """Each variable into a region of an array. Dask's are computed together, as they may share their inputs."""
    delayed = []
    for array, region, variable in writes:
        if variable.chunks is None:
            array[(*region, ...)] = variable.data
        else:
            delayed.append(store_blocks(variable.data, array, region))
    if delayed:
        from dask.base import compute

        compute(*delayed)
