"""xarray takes lazy values for NumPy's. These two classes cover the places where it would convert them."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from zarr_gpu.cuda.arrays import export, is_device_array
from zarr_gpu.integrations.dask import blocks_to_dask


class DeviceVariable(xr.Variable):
    """An engine is not told of `chunks=`: xarray wraps the data of the variables that it returns, and calls `chunk`."""

    __slots__ = ()

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, values: Any) -> None:
        xr.Variable.data.fset(self, convertible(values))  # type: ignore[attr-defined]

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        chunked = super().chunk(*args, **kwargs)
        if not (isinstance(self._data, _Convertible) and hasattr(chunked.data, "dask")):
            return chunked
        meta = _read_block(self, (slice(0),) * self.ndim)
        if not is_device_array(meta):
            return chunked
        name = f"{chunked.data.name}-{meta.device.id}"
        blocks = blocks_to_dask(partial(_read_block, self), chunked.data.chunks, meta, name)
        return chunked.copy(deep=False, data=blocks)

    def set_dims(self, dim: Any, shape: Any = None) -> Any:
        broadcasts = isinstance(self._data, _Convertible) and not set([dim] if isinstance(dim, str) else dim) <= {
            *self.dims
        }
        return xr.Variable.set_dims(self.compute() if broadcasts else self, dim, shape)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._data, _Convertible):
            self.data = self.data.copy()  # another variable may share the cached values
        super().__setitem__(key, value)


def _read_block(variable: xr.Variable, key: Any) -> Any:
    return variable[key].data


def convertible(values: Any) -> Any:
    return _Convertible(values) if isinstance(values, indexing.ExplicitlyIndexed) else values


class _Convertible(indexing.ExplicitlyIndexedNDArrayMixin):
    """Lazy values that are copied to the host where xarray insists on NumPy, as `concat` does, and CuPy would refuse.

    With `__array_function__` they could stay on the device there, but xarray would then read them all to print them.
    """

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    def get_duck_array(self) -> Any:
        return self.array.get_duck_array()

    async def async_get_duck_array(self) -> Any:
        return await self.array.async_get_duck_array()

    def __getitem__(self, key: Any) -> Any:
        return convertible(self.array[key])

    def _oindex_get(self, indexer: Any) -> Any:
        return convertible(self.array.oindex[indexer])

    def _vindex_get(self, indexer: Any) -> Any:
        return convertible(self.array.vindex[indexer])

    def transpose(self, order: Any) -> Any:
        return convertible(self.array.transpose(order))

    def __array__(self, dtype: Any = None, /, *, copy: bool | None = None) -> Any:
        return np.asarray(export(self.get_duck_array(), "numpy"), dtype, copy=copy)
