"""Presents stored arrays as xarray's lazy variables, and undoes their CF packing on the device that reads them.

`stored_variable` gives xarray an array with its attributes. From the variable that xarray then decodes, `placed` works
out the masking and scaling, which an `Unpacking` applies after each read.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import address_of, gpu_of
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.cuda.numbers import number_code
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.errors import MetadataError
from zarr_gpu.integrations.xarray.compat import BackendArray, FillValueCoder, indexing
from zarr_gpu.integrations.xarray.device import DeviceVariable, MovedValues, convertible, lazily
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.grid import ChunkGrid, RegularAxis
from zarr_gpu.tables import Values
from zarr_gpu.threads import parallel_map

DIMENSIONS_KEY = "_ARRAY_DIMENSIONS"
# Missing values travel in the kernel's argument. A variable has one or two, unless its missing_value is a list.
MAX_FILLS = 8
_THREADS, _ITEMS = 256, 4
# On the host every step is a pass over the values, so they are taken in parts that stay in a core's cache.
_PART_ITEMS = 1 << 16
_PARTS_PER_TASK = 16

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
        """Unpack a C-ordered NumPy or CuPy array, which this may overwrite."""
        flat = stored.reshape(-1).view(self.source)
        if self != Unpacking(self.source, self.source):
            flat = self._on_host(flat) if isinstance(flat, np.ndarray) else self._on_device(flat)
        return flat.reshape(stored.shape)

    def _on_host(self, stored: Values) -> Values:
        result = stored if self.dtype == self.source else np.empty(stored.shape, self.dtype)

        def unpack(first: int) -> None:
            with np.errstate(all="ignore"):
                for start in range(first, min(first + _PART_ITEMS * _PARTS_PER_TASK, len(stored)), _PART_ITEMS):
                    self._unpack_part(stored[start : start + _PART_ITEMS], result[start : start + _PART_ITEMS])

        parallel_map(unpack, range(0, len(stored), _PART_ITEMS * _PARTS_PER_TASK))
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
    """Return the kernel that unpacks one type to another."""
    constants: dict[str, Any] = {"STORED": number_code(source), "RESULT": number_code(result)}
    constants |= {"MAX_FILLS": MAX_FILLS, "THREADS": _THREADS, "ITEMS": _ITEMS}
    return Program(["numbers.cu", "unpack.cu"], constants).kernel("unpack", _Arguments)


def unpacking_for(stored: DType, dtype: DType, encoding: Mapping[Any, Any]) -> Unpacking | None:
    """Work out the unpacking from a decoded variable's type and encoding. None where only xarray can do it."""
    kind = _UNSIGNED_KINDS.get((stored.kind, str(encoding.get("_Unsigned"))))
    source = stored if kind is None else np.dtype(f"{kind}{stored.itemsize}")
    scale, offset = encoding.get("scale_factor"), encoding.get("add_offset")
    factors = [value for value in (scale, offset) if value is not None]
    if (missing := _missing_values(stored, source, encoding)) is None:
        return None
    if not missing and not factors:
        return Unpacking(source, dtype) if dtype == source or (dtype.kind == "b" and source.kind in "iu") else None
    results = ("float32", "float64") if factors else ("float16", "float32", "float64", "int64")
    if source.kind not in "iuf" or dtype.name not in results or len(missing) > MAX_FILLS:
        return None
    if not all(type(factor) in (int, float) for factor in factors):
        return None
    with np.errstate(all="ignore"):
        fills = [fill for value in missing if (fill := _cast(value, source, dtype)) is not None]
    return Unpacking(source, dtype, tuple(fills), scale, offset)


def _missing_values(stored: DType, source: DType, encoding: Mapping[Any, Any]) -> list[Any] | None:
    """Return the numbers that stand for missing values, but for NaN, which needs no masking."""
    given = [np.ravel(encoding[name]) for name in ("_FillValue", "missing_value") if name in encoding]
    if any(values.dtype.kind not in "iufc" for values in given):
        return None
    missing = {value for values in given for value in values if value == value}
    if any(np.iscomplexobj(value) for value in missing):
        return None
    if source != stored and "_FillValue" in encoding:
        fill = encoding["_FillValue"]
        missing = missing - {fill} | {np.asarray(fill).astype(stored).view(source)[()]}
    return list(missing)


def _cast(value: Any, source: DType, dtype: DType) -> Any:
    """Return the equal value of `dtype`, if there is one. A float is first rounded as the stored ones were."""
    if source.kind == value.dtype.kind == "f" and abs(value) <= np.finfo(source).max:
        value = source.type(value)
    fill = value.astype(dtype)
    return fill if fill == value else None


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


def without_netcdf(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out NCZarr's own attributes, as xarray's engine does."""
    return {name: value for name, value in attributes.items() if not name.lower().startswith("_nc")}


def stored_variable(array: Array, fill_value_masks: bool | None) -> xr.Variable:
    """Return the array as an undecoded variable on the host. By default its fill value masks only in v2."""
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
    """Return the names of the array's axes, or none unless every axis has one."""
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
    """Return for each axis one length, or where they vary all of them."""
    if grid.is_regular:
        return grid.largest_shape
    return tuple(
        axis.length if isinstance(axis, RegularAxis) else lengths or (0,)
        for axis, lengths in zip(grid.axes, array._sizes(grid), strict=True)
    )


def placed(array: Array, decoded: xr.Variable) -> xr.Variable:
    """Return `decoded` as a data variable, on the array's device if it has numbers that CuPy holds."""
    if not (Gpu.holds(array.dtype) and Gpu.holds(decoded.dtype)):
        return decoded
    unpacking = unpacking_for(array.dtype, decoded.dtype, decoded.encoding)
    values = LazyValues(array, unpacking) if unpacking else MovedValues(decoded, array.config.device)
    return DeviceVariable(decoded.dims, convertible(lazily(values)), decoded.attrs, decoded.encoding)
