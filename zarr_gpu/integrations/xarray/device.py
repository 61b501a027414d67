"""xarray's variables in GPU memory: `to_device`, and the adapters that let xarray index and combine CuPy arrays."""

from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr

from zarr_gpu.cuda.arrays import as_array, export, gpu_of, is_device_array, on_device_of
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.integrations.dask import blocks_to_dask
from zarr_gpu.integrations.dask_compat import meta_of
from zarr_gpu.integrations.xarray.compat import (
    BackendArray,
    OperatorHooks,
    as_compatible_data,
    held_by,
    indexing,
    with_variables,
)
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.options import Options

Movable = TypeVar("Movable", xr.Dataset, xr.DataArray, xr.DataTree, xr.Variable)


def to_device(dataset: Movable, device: str = "auto") -> Movable:
    """Return an xarray object whose numbers, those of its coordinates included, are on `device`.

    CuPy arrays do not mix with NumPy's, so move a coordinate or a mask before you compute with it. Times, text and
    other types that CuPy does not hold stay on the host. Values that are still unread or in dask stay so, and move
    when they are computed. Indexes stay on the host, so `sel` and alignment work as before.

    Parameters
    ----------
    dataset : xarray.Dataset, DataArray, DataTree or Variable
        It is left as it is, and shares with the result those arrays that are on `device` already. Of a DataArray that
        is itself a coordinate, such as `ds.lat`, only the values move.
    device : str
        `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. `"auto"` is a GPU if one can be used.

    Returns
    -------
    xarray.Dataset, DataArray, DataTree or Variable
        An object of the same kind, with the same values, attributes and encodings.

    Raises
    ------
    TypeError
        If `dataset` is none of those.
    DeviceError
        If the GPU that `device` names cannot be used.

    Examples
    --------
    >>> import xarray as xr
    >>> import zarr_gpu as zg
    >>> ds = zg.to_device(xr.Dataset({"t": ("lat", [280.0, 250.0])}, {"lat": [0.0, 85.0]}))
    >>> ds.t.where(ds.lat > 80).to_numpy()
    array([ nan, 250.])
    """
    resolve(Options(device=device).device)
    if isinstance(dataset, xr.DataTree):
        nodes = {path: node.to_dataset(inherit=node is dataset) for path, node in dataset.subtree_with_keys}
        return xr.DataTree.from_dict({path: to_device(node, device) for path, node in nodes.items()}, name=dataset.name)
    if isinstance(dataset, xr.Variable):
        return _moved(dataset, device)
    if isinstance(dataset, xr.Dataset):
        return with_variables(dataset, {name: _moved(variable, device) for name, variable in dataset.variables.items()})
    if not isinstance(dataset, xr.DataArray):
        raise TypeError(f"to_device takes a Dataset, DataArray, DataTree or Variable, not {type(dataset).__name__}")
    coords = dict(dataset.coords.variables)
    if dataset.name not in coords:  # xarray drops a coordinate that an operation's operands have on different devices
        coords = {name: _moved(variable, device) for name, variable in coords.items()}
    return with_variables(dataset, coords, _moved(dataset.variable.to_base_variable(), device))


def _moved(variable: xr.Variable, device: str) -> Any:
    held, gpu = held_by(variable), resolve(device)
    if not (isinstance(variable.dtype, np.dtype) and Gpu.holds(native(variable.dtype))):
        return variable.copy(deep=False)
    if isinstance(variable, xr.IndexVariable):
        if type(held) not in (indexing.PandasIndexingAdapter, _IndexOnDevice):  # a level of a MultiIndex
            return variable.copy(deep=False)
        labels = indexing.PandasIndexingAdapter(held.array, held.dtype)
        labels = labels if gpu is None else _IndexOnDevice(held.array, held.dtype, repr(gpu))
        return xr.IndexVariable(variable.dims, labels, variable.attrs, variable.encoding, fastpath=True)
    if variable.chunks is not None:
        meta = _values_on(meta_of(held), device)
        is_there = _gpu_holding(variable) is gpu
        data = held if is_there else held.map_blocks(partial(_values_on, device=device), meta=meta)
    elif isinstance(held, indexing.ExplicitlyIndexed) and not isinstance(held, indexing.PandasIndexingAdapter):
        data = convertible(indexing.MemoryCachedArray(lazily(MovedValues(variable, device))))
    else:
        data = _values_on(variable.data, device)
    return DeviceVariable(variable.dims, data, variable.attrs, variable.encoding)


def _values_on(values: Any, device: str) -> Any:
    """Return a NumPy or CuPy array on the device, which is `values` itself if that is there."""
    if not (isinstance(values, np.ndarray | np.generic) or is_device_array(values)):
        return values  # a sparse array or one with units, which a plain copy would spoil
    gpu, values = resolve(device), as_array(values)
    if is_device_array(values) and gpu_of(values) is gpu:
        return values
    on_host = export(values, "numpy")
    return on_host if gpu is None else gpu.upload(on_host)


def _gpu_holding(variable: xr.Variable) -> Gpu | None:
    """Return the GPU that has the variable's values, or will have them when they are read or computed."""
    return gpu_of(as_array(sample)) if is_device_array(sample := _sample_of(variable)) else None


def _sample_of(variable: xr.Variable) -> Any:
    """Return an array of the kind that the variable holds, without reading its values."""
    if isinstance(held_by(variable), _Convertible):
        return _read_block(variable, (slice(0),) * variable.ndim)
    return variable.data if variable.chunks is None else meta_of(variable.data)


class MovedValues(BackendArray):
    """The values of a lazy variable, each selection of which is read and then moved to the device."""

    def __init__(self, variable: xr.Variable, device: str) -> None:
        self._lazy, self._device = held_by(variable), device
        self.shape, self.dtype = variable.shape, native(variable.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        values = indexing.apply_indexer(indexing.as_indexable(self._lazy), key)
        values = as_array(values.get_duck_array() if isinstance(values, indexing.ExplicitlyIndexed) else values)
        return _values_on(values if is_device_array(values) else np.asarray(values, self.dtype), self._device)


class _IndexOnDevice(indexing.PandasIndexingAdapter):
    """The labels of an index: pandas looks them up on the host, and arithmetic gets a copy on the device.

    The index itself stays a plain `PandasIndex`, since xarray refuses to align indexes of two classes.
    """

    __slots__ = ("_device",)

    def __init__(self, array: Any, dtype: Any = None, device: str = "cpu") -> None:
        super().__init__(array, dtype)
        self._device = device

    def get_duck_array(self) -> Any:
        return _values_on(super().get_duck_array(), self._device)

    def copy(self, deep: bool = True) -> Self:
        return type(self)(super().copy(deep).array, self.dtype, self._device)


class DeviceVariable(OperatorHooks):
    """A variable whose values may be on a GPU, and which is indexed, assigned to and computed with as NumPy's are.

    Its operators and reductions give another one. xarray's other functions give a plain variable.
    """

    __slots__ = ()

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, values: Any) -> None:
        xr.Variable.data.fset(self, convertible(values))  # type: ignore[attr-defined]

    @property
    def values(self) -> Any:
        """The values in NumPy. A copy from the GPU is read-only, or an assignment to it would be lost unseen."""
        if isinstance(held_by(self), _Convertible) or _gpu_holding(self) is None:
            return super().values
        values = export(as_array(self.compute().data), "numpy")
        values.flags.writeable = False
        return values

    @values.setter
    def values(self, values: Any) -> None:
        self.data = values

    def _operand(self, other: Any) -> Any:
        if not isinstance(other, xr.Variable | np.ndarray) or (gpu := _gpu_holding(self)) is None:
            return other
        if isinstance(other, xr.Variable):
            return _moved(xr.Variable(other.dims, other.data, other.attrs), repr(gpu))
        return _values_on(as_compatible_data(other), repr(gpu)) if Gpu.holds(other.dtype) else other

    def _result(self, result: Any) -> Any:
        if type(result) is not xr.Variable or _gpu_holding(result) is None:
            return result
        return DeviceVariable(result.dims, result.data, result.attrs, result.encoding, fastpath=True)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        return self._result(super().reduce(*args, **kwargs))

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        """Give dask blocks that stay on the GPU. An engine is not told of `chunks=`: xarray calls this afterwards."""
        chunked = super().chunk(*args, **kwargs)
        if not (isinstance(held_by(self), _Convertible) and hasattr(chunked.data, "dask")):
            return chunked
        meta = _sample_of(self)
        if not is_device_array(meta):
            return chunked
        name = f"{chunked.data.name}-{meta.device.id}"
        blocks = blocks_to_dask(partial(_read_block, self), chunked.data.chunks, meta, name)
        return chunked.copy(deep=False, data=blocks)

    def set_dims(self, dim: Any, shape: Any = None) -> Any:
        """Read lazy values before they are broadcast, which xarray would do in NumPy."""
        adds_dims = not {*([dim] if isinstance(dim, str) else dim)} <= {*self.dims}
        is_lazy = isinstance(held_by(self), _Convertible)
        result = xr.Variable.set_dims(self.compute() if is_lazy and adds_dims else self, dim, shape)
        return result if is_lazy and not adds_dims else self._result(result)

    def __getitem__(self, key: Any) -> Any:
        if not is_device_array(held_by(self)):
            return super().__getitem__(_key_on_host(key))
        with on_device_of(self.data):
            return xr.Variable.__getitem__(self._indexed_as_numpy(), _key_on_host(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(held_by(self), _Convertible):
            shared = self.data  # another variable may have the same cached values
            with on_device_of(shared):
                self.data = shared.copy()
        if not is_device_array(held_by(self)):
            return super().__setitem__(_key_on_host(key), value)
        with on_device_of(self.data):
            xr.Variable.__setitem__(self._indexed_as_numpy(), _key_on_host(key), _assignable(value, self.data))

    def _indexed_as_numpy(self) -> Any:
        return self.copy(deep=False, data=_numpy_indexing(self.data))


def _numpy_indexing(values: Any) -> Any:
    """xarray indexes CuPy by the array API, where it refuses points, and assigns to two lists as to points."""
    return indexing.NdArrayLikeIndexingAdapter(values)


def _key_on_host(key: Any) -> Any:
    """xarray looks into indices and masks with NumPy."""
    if isinstance(key, dict):
        return {dim: _key_on_host(part) for dim, part in key.items()}
    if isinstance(key, tuple):
        return tuple(map(_key_on_host, key))
    if isinstance(key, xr.Variable | xr.DataArray):
        return key.as_numpy() if is_device_array(key.data) else key
    return export(as_array(key), "numpy") if is_device_array(key) else key


def _assignable(value: Any, target: Any) -> Any:
    """Return the value on the GPU of `target`. xarray makes a NumPy array even of a number, and CuPy assigns none."""
    if isinstance(value, xr.Variable):
        return xr.Variable(value.dims, _assignable(value.compute().data, target))
    if isinstance(value, xr.DataArray):  # a variable takes its values by position
        return _assignable(value.variable, target).data
    values = as_array(as_compatible_data(value) if np.ma.isMaskedArray(value) else value)
    if not is_device_array(values):
        values = values.astype(target.dtype, copy=False)
    return _values_on(values, repr(gpu_of(target)))


def _read_block(variable: xr.Variable, key: Any) -> Any:
    return variable[key].data


def lazily(values: BackendArray) -> Any:
    """Wrap stored values so that selections are composed, and read only when they are needed."""
    return indexing.LazilyIndexedArray(values)


def convertible(values: Any) -> Any:
    """Wrap lazy values so that NumPy can take them, even if they are read to a GPU. Other values pass as they are."""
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
