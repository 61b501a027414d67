"""xarray takes lazy values for NumPy's. These two classes cover the places where it would convert them."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing
from xarray.core.variable import as_compatible_data

from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array, on_device_of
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

    def __getitem__(self, key: Any) -> Any:
        if not is_device_array(self._data):
            return super().__getitem__(_on_host(key))
        with on_device_of(self._data):
            return xr.Variable.__getitem__(self._indexed_as_numpy(), _on_host(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._data, _Convertible):
            shared = self.data  # another variable may have the same cached values
            with on_device_of(shared):
                self.data = shared.copy()
        if not is_device_array(self._data):
            return super().__setitem__(_on_host(key), value)
        with on_device_of(self._data):
            xr.Variable.__setitem__(self._indexed_as_numpy(), _on_host(key), _beside(self._data, value))

    def _indexed_as_numpy(self) -> Any:
        return self.copy(deep=False, data=_numpy_indexing(self._data))


def _numpy_indexing(values: Any) -> Any:
    """xarray indexes CuPy by the array API, where it refuses points, and assigns to two lists as to points."""
    return indexing.NdArrayLikeIndexingAdapter(values)


def _on_host(key: Any) -> Any:
    """xarray looks into indices and masks with NumPy."""
    if isinstance(key, dict):
        return {dim: _on_host(part) for dim, part in key.items()}
    if isinstance(key, tuple):
        return tuple(map(_on_host, key))
    if isinstance(key, xr.Variable | xr.DataArray):
        return key.as_numpy() if is_device_array(key.data) else key
    return export(as_array(key), "numpy") if is_device_array(key) else key


def _beside(target: Any, value: Any) -> Any:
    """The value on the device of `target`. xarray makes a NumPy array even of a number, and CuPy assigns none."""
    if isinstance(value, xr.Variable):
        return xr.Variable(value.dims, _beside(target, value.compute().data))
    if isinstance(value, xr.DataArray):  # a variable takes its values by position
        return _beside(target, value.variable).data
    values = as_array(as_compatible_data(value) if np.ma.isMaskedArray(value) else value)
    if is_device_array(values) and gpu_of(values) is gpu_of(target):
        return values
    return gpu_of(target).upload(export(values, "numpy").astype(target.dtype, copy=False))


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
        return self._gathered("oindex", indexer)

    def _vindex_get(self, indexer: Any) -> Any:
        return self._gathered("vindex", indexer)

    def _gathered(self, kind: str, indexer: Any) -> Any:
        cached = self.array.array if isinstance(self.array, indexing.MemoryCachedArray) else None
        if not (isinstance(cached, indexing.IndexingAdapter) and is_device_array(values := cached.get_duck_array())):
            return convertible(getattr(self.array, kind)[indexer])
        with on_device_of(values):
            return getattr(_numpy_indexing(values), kind)[indexer]

    def transpose(self, order: Any) -> Any:
        return convertible(self.array.transpose(order))

    def __array__(self, dtype: Any = None, /, *, copy: bool | None = None) -> Any:
        return np.asarray(export(self.get_duck_array(), "numpy"), dtype, copy=copy)
