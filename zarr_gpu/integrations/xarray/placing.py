"""Moves the decoding of a data variable to the device, and keeps it there under dask."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import is_device_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.results import gpu_for
from zarr_gpu.integrations.xarray.unpacking import unpacking_for
from zarr_gpu.integrations.xarray.variables import LazyValues, lazily


class DeviceVariable(xr.Variable):
    """Overrides the two places where xarray turns lazy values into NumPy's.

    An engine is not told of `chunks=`: xarray calls `chunk` on the variables that it returns.
    """

    __slots__ = ()

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        chunked = super().chunk(*args, **kwargs)
        if not (self._is_lazy and hasattr(chunked.data, "dask")):
            return chunked
        meta = _read_block(self, (slice(0),) * self.ndim)
        if not is_device_array(meta):
            return chunked
        from zarr_gpu.integrations.dask import blocks_to_dask

        name = f"{chunked.data.name}-{meta.device.id}"
        return chunked.copy(
            deep=False, data=blocks_to_dask(partial(_read_block, self), chunked.data.chunks, meta, name)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_lazy:
            self.data = self.data.copy()  # another variable may share the cached values
        super().__setitem__(key, value)

    @property
    def _is_lazy(self) -> bool:
        return isinstance(self._data, indexing.ExplicitlyIndexed)


def _read_block(variable: xr.Variable, key: tuple[slice, ...]) -> Any:
    return variable[key].data


class _Uploaded(BackendArray):
    """The values that xarray decodes on the host, on the array's device."""

    def __init__(self, array: Array, decoded: xr.Variable) -> None:
        self._array, self._decoded = array, decoded._data
        self.shape, self.dtype = decoded.shape, decoded.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        values = np.asarray(indexing.apply_indexer(indexing.as_indexable(self._decoded), key), self.dtype)
        gpu = gpu_for(self._array._stored, self.dtype)
        return values if gpu is None else gpu.upload(values)


def placed(array: Array, decoded: xr.Variable) -> xr.Variable:
    """A data variable with the values of `decoded`, on the array's device if they are numbers that CuPy holds."""
    if not (Gpu.holds(array.dtype) and Gpu.holds(decoded.dtype)):
        return decoded
    unpacking = unpacking_for(array.dtype, decoded.dtype, decoded.encoding)
    values = LazyValues(array, unpacking) if unpacking else _Uploaded(array, decoded)
    return DeviceVariable(decoded.dims, lazily(values), decoded.attrs, decoded.encoding)
