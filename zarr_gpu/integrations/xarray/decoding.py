"""Stored arrays as xarray's lazy variables, which are masked and scaled on the device."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.backends.zarr import FillValueCoder
from xarray.core import indexing
from xarray.core.variable import as_compatible_data

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import address_of, as_array, export, gpu_of, is_device_array, on_device_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.engine.read.results import gpu_for
from zarr_gpu.errors import MetadataError
from zarr_gpu.integrations.dask import blocks_to_dask
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.grid import ChunkGrid, RegularAxis
from zarr_gpu.tables import Values
from zarr_gpu.threads import parallel_map

# They travel in the kernel's argument. A variable has one or two, unless its missing_value is a list.
MAX_FILLS = 8
_THREADS, _ITEMS = 256, 4
# On the host every step is a pass over the values, so they are taken in parts that stay in a core's cache.
_PART_ITEMS = 1 << 16
_PARTS_PER_TURN = 16

_UNSIGNED_KINDS = {("i", "true"): "u", ("u", "false"): "i"}


@dataclass(frozen=True)
class Unpacking:
    """The stored items are seen as `source` and cast to `dtype`; `fills` are masked; then come scale and offset."""

    source: DType
    dtype: DType
    fills: tuple[Any, ...] = ()
    scale: float | None = None
    offset: float | None = None

    @property
    def masked(self) -> Any:
        """xarray keeps a count of days or seconds as integers, and masks it with the bits of NaT."""
        return np.nan if self.dtype.kind == "f" else np.iinfo(np.int64).min

    def apply(self, stored: Any) -> Any:
        """`stored` is a C-ordered NumPy or CuPy array, which this may overwrite."""
        flat = stored.reshape(-1).view(self.source)
        if self != Unpacking(self.source, self.source):
            flat = self._on_host(flat) if isinstance(flat, np.ndarray) else self._on_device(flat)
        return flat.reshape(stored.shape)

    def _on_host(self, stored: Values) -> Values:
        result = stored if self.dtype == self.source else np.empty(stored.shape, self.dtype)

        def unpack(first: int) -> None:
            with np.errstate(all="ignore"):
                for start in range(first, min(first + _PART_ITEMS * _PARTS_PER_TURN, len(stored)), _PART_ITEMS):
                    self._unpack_part(stored[start : start + _PART_ITEMS], result[start : start + _PART_ITEMS])

        parallel_map(unpack, range(0, len(stored), _PART_ITEMS * _PARTS_PER_TURN))
        return result

    def _unpack_part(self, stored: Values, result: Values) -> None:
        if self.dtype != self.source:
            result[...] = stored
        for fill in self.fills:
            np.copyto(result, self.masked, where=result == fill)
        if self.scale is not None:
            result *= self.scale
        if self.offset is not None:
            result += self.offset

    def _on_device(self, stored: Any) -> Any:
        gpu = gpu_of(stored)
        result = stored if self.dtype == self.source else gpu.empty(stored.shape, self.dtype)
        fields: dict[str, Any] = {"stored": address_of(stored), "result": address_of(result), "count": stored.size}
        fields |= {"fills": tuple(map(self._bits, self.fills)), "fill_count": len(self.fills)}
        fields |= {"masked": self._bits(self.masked) if self.fills else 0}
        for name, value in (("scale", self.scale), ("offset", self.offset)):
            if value is not None:
                fields |= {name: self._bits(value), f"has_{name}": 1}
        blocks = -(-stored.size // (_THREADS * _ITEMS))
        kernel = kernel_for(self.source, self.dtype)
        with gpu.activate():
            kernel.launch(gpu, gpu.current_stream(), blocks, _THREADS, 0, kernel.pack(fields))
        return result

    def _bits(self, value: Any) -> int:
        with np.errstate(over="ignore"):
            return int.from_bytes(np.array(value, self.dtype).tobytes(), "little")


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("stored", "result", "count")),
        ("fills", ctypes.c_uint64 * MAX_FILLS),
        *((name, ctypes.c_uint64) for name in ("masked", "scale", "offset")),
        *((name, ctypes.c_uint32) for name in ("fill_count", "has_scale", "has_offset")),
    )


@cache
def kernel_for(source: DType, result: DType) -> Kernel:
    constants: dict[str, Any] = {"STORED": number_code(source), "RESULT": number_code(result)}
    constants |= {"MAX_FILLS": MAX_FILLS, "THREADS": _THREADS, "ITEMS": _ITEMS}
    return Program(["numbers.cu", "unpack.cu"], constants).kernel("unpack", _Arguments)


def unpacking_for(stored: DType, dtype: DType, encoding: Mapping[Any, Any]) -> Unpacking | None:
    """From the type and the encoding of the variable that xarray has decoded. None where only xarray can do it."""
    kind = _UNSIGNED_KINDS.get((stored.kind, str(encoding.get("_Unsigned"))))
    source = stored if kind is None else np.dtype(f"{kind}{stored.itemsize}")
    scale, offset = encoding.get("scale_factor"), encoding.get("add_offset")
    factors = [value for value in (scale, offset) if value is not None]
    if (marks := _marks(stored, source, encoding)) is None:
        return None
    if not marks and not factors:
        return Unpacking(source, dtype) if dtype == source or (dtype.kind == "b" and source.kind in "iu") else None
    results = ("float32", "float64") if factors else ("float16", "float32", "float64", "int64")
    if source.kind not in "iuf" or dtype.name not in results or len(marks) > MAX_FILLS:
        return None
    if not all(type(factor) in (int, float) for factor in factors):
        return None
    with np.errstate(all="ignore"):
        fills = [fill for mark in marks if (fill := _cast(mark, source, dtype)) is not None]
    return Unpacking(source, dtype, tuple(fills), scale, offset)


def _marks(stored: DType, source: DType, encoding: Mapping[Any, Any]) -> list[Any] | None:
    """The numbers that stand for missing values, but for NaN, which needs no masking."""
    given = [np.ravel(encoding[name]) for name in ("_FillValue", "missing_value") if name in encoding]
    if any(values.dtype.kind not in "iufc" for values in given):
        return None
    marks = {mark for values in given for mark in values if mark == mark}
    if any(np.iscomplexobj(mark) for mark in marks):
        return None
    if source != stored and "_FillValue" in encoding:
        fill = encoding["_FillValue"]
        marks = marks - {fill} | {np.asarray(fill).astype(stored).view(source)[()]}
    return list(marks)


def _cast(mark: Any, source: DType, dtype: DType) -> Any:
    """The value of `dtype` that equals the mark, if there is one. A float is first rounded as the stored ones were."""
    if source.kind == mark.dtype.kind == "f" and abs(mark) <= np.finfo(source).max:
        mark = source.type(mark)
    fill = mark.astype(dtype)
    return fill if fill == mark else None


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


DIMENSIONS_KEY = "_ARRAY_DIMENSIONS"


class LazyValues(BackendArray):
    """Reads what xarray selects, to the array's device. The engine takes every kind of index as it is."""

    def __init__(self, array: Array, unpacking: Unpacking | None = None) -> None:
        self._array, self._unpacking = array, unpacking  # xarray takes an attribute named `array` for the values
        self.shape, self.dtype = array.shape, unpacking.dtype if unpacking else array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return self._unpacked(self._view(key).read())

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        return self._unpacked(await self._view(key).read_async())

    def _view(self, key: indexing.ExplicitIndexer) -> Any:
        lazy = self._array.lazy
        return (lazy.vindex if isinstance(key, indexing.VectorizedIndexer) else lazy.oindex)[(*key.tuple, ...)]

    def _unpacked(self, values: Any) -> Any:
        return self._unpacking.apply(values) if self._unpacking else values


def lazily(values: BackendArray) -> Any:
    return indexing.LazilyIndexedArray(values)


def without_netcdf(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.lower().startswith("_nc")}


def stored_variable(array: Array, fill_value_masks: bool | None) -> xr.Variable:
    """Its values are read to the host. By default the array's fill value marks missing values in v2 alone."""
    dims, attrs = _dimensions(array), dict(array.metadata.attributes)
    if array.zarr_format != 3:
        attrs = {name: value for name, value in without_netcdf(attrs).items() if name != DIMENSIONS_KEY}
    encoding = _layout(array, dims)
    if array.zarr_format == 2 if fill_value_masks is None else fill_value_masks:
        if array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
    else:
        if array.zarr_format == 3:
            encoding["fill_value"] = array.fill_value
        if "_FillValue" in attrs:
            attrs["_FillValue"] = _decoded_fill(attrs["_FillValue"], array)
    return xr.Variable(dims, lazily(LazyValues(array.with_device("cpu"))), attrs, encoding)


def _decoded_fill(value: Any, array: Array) -> Any:
    try:
        return FillValueCoder.decode(value, array.dtype)
    except Exception as error:  # of base64, struct or xarray itself
        raise MetadataError(f"{array._place.name}: _FillValue {value!r:.80} is not valid: {error}") from None


def dimensions_of(array: Array) -> tuple[str, ...]:
    """Empty unless every axis has a name."""
    names: Any = array.dimension_names
    if array.zarr_format != 3:
        names = array.metadata.attributes.get(DIMENSIONS_KEY, nczarr.dimension_names(array.metadata))
    is_valid = isinstance(names, list | tuple) and [type(name) for name in names] == [str] * array.ndim
    return tuple(names) if is_valid else ()


def _dimensions(array: Array) -> tuple[str, ...]:
    if len(names := dimensions_of(array)) != array.ndim:
        where = "dimension_names" if array.zarr_format == 3 else f"the attribute {DIMENSIONS_KEY}"
        raise MetadataError(
            f"{array._place.name}: xarray needs a name for each of its {array.ndim} axes in {where}; "
            "drop_variables leaves an array out"
        )
    return names


def _layout(array: Array, dims: tuple[str, ...]) -> dict[str, Any]:
    layout = array._opened.layout
    objects = _chunk_lengths(array, layout.grids[0])
    codec = _v2_codec if array.zarr_format == 2 else dict
    encoding: dict[str, Any] = {
        "chunks": _chunk_lengths(array, layout.grid),
        "preferred_chunks": dict(zip(dims, objects, strict=True)),
        "compressors": tuple(map(codec, array.compressors)),
        "filters": tuple(map(codec, array.filters)),
        "shards": objects if layout.levels else None,
    }
    if array.dtype.kind == "T":
        encoding["dtype"] = array.dtype
    return encoding | ({"serializer": array.serializer} if array.zarr_format == 3 else {})


def _v2_codec(document: Any) -> Any:
    """zarr-python, which xarray's own writer hands the encoding to, takes v3's codecs as documents but not v2's."""
    from numcodecs import registry

    return registry.get_codec(document) if document["id"] in registry.codec_registry else document


def _chunk_lengths(array: Array, grid: ChunkGrid) -> tuple[Any, ...]:
    """Along each axis one length, or where they vary all of them."""
    if grid.is_regular:
        return grid.largest_shape
    return tuple(
        axis.length if isinstance(axis, RegularAxis) else lengths or (0,)
        for axis, lengths in zip(grid.axes, array._sizes(grid), strict=True)
    )


class _Uploaded(BackendArray):
    """The values that xarray decodes on the host, on the array's device."""

    def __init__(self, array: Array, decoded: xr.Variable) -> None:
        self._array, self._decoded = array, decoded._data
        self.shape, self.dtype = decoded.shape, decoded.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        values = np.asarray(indexing.apply_indexer(indexing.as_indexable(self._decoded), key), self.dtype)
        gpu = gpu_for(self._array._context, self.dtype)
        return values if gpu is None else gpu.upload(values)


def placed(array: Array, decoded: xr.Variable) -> xr.Variable:
    """A data variable with the values of `decoded`, on the array's device if they are numbers that CuPy holds."""
    if not (Gpu.holds(array.dtype) and Gpu.holds(decoded.dtype)):
        return decoded
    unpacking = unpacking_for(array.dtype, decoded.dtype, decoded.encoding)
    values = LazyValues(array, unpacking) if unpacking else _Uploaded(array, decoded)
    return DeviceVariable(decoded.dims, convertible(lazily(values)), decoded.attrs, decoded.encoding)
