"""Stored arrays as xarray's variables, before any decoding."""

from typing import Any

import xarray as xr
from xarray.backends import BackendArray
from xarray.backends.zarr import FillValueCoder
from xarray.core import indexing

from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError
from zarr_gpu.integrations.xarray.unpacking import Unpacking
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.grid import ChunkGrid, RegularAxis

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
