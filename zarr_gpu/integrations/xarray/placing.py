"""Moves the decoding of a data variable to the device."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from zarr_gpu.array import Array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.results import gpu_for
from zarr_gpu.integrations.xarray.on_device import DeviceVariable, convertible
from zarr_gpu.integrations.xarray.unpacking import unpacking_for
from zarr_gpu.integrations.xarray.variables import LazyValues, lazily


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
    return DeviceVariable(decoded.dims, convertible(lazily(values)), decoded.attrs, decoded.encoding)
