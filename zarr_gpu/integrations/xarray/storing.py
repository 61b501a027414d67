"""Encoded values into arrays."""

from collections.abc import Iterable

import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.integrations.dask import from_dask


def store_values(writes: Iterable[tuple[Array, tuple[slice, ...], xr.Variable]]) -> None:
    """Each variable into a region of an array. Dask's are computed together, as they may share their inputs."""
    delayed = []
    for array, region, variable in writes:
        if variable.chunks is None:
            array[(*region, ...)] = variable.data
        else:
            delayed.append(from_dask(variable.data, array, region=region, compute=False))
    if delayed:
        from dask.base import compute

        compute(*delayed)
