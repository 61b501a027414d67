"""The values that a new array starts with, and the layout of one that it is modelled on."""

from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import as_array, is_device_array
from zarr_gpu.engine.blocks.copier import fill_new_array
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.casts import check_none_missing
from zarr_gpu.engine.write.values import assignable
from zarr_gpu.hierarchy.new.items import as_dtype
from zarr_gpu.hierarchy.overlap import holds, is_in_memory, place_of
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.dtypes import OBJECT, STRING, DType
from zarr_gpu.plan.selection import Selection


def as_source(data: Any, dtype: Any) -> Any:
    """A NumPy or CuPy array, or something that is read by slicing it: a Zarr, HDF5 or dask array."""
    if is_device_array(data) or (hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)):
        return as_array(data)
    if all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")) and not isinstance(data, np.generic):
        return data
    if dtype is not None:
        check_none_missing(data, as_dtype(dtype))
    return np.asarray(data, None if dtype is None else as_dtype(dtype))


def dtype_of(source: Any) -> DType:
    """An object array that holds text is stored as text."""
    dtype = as_dtype(source.dtype)
    if dtype == OBJECT and is_in_memory(source) and source.size and all(isinstance(x, str) for x in source.flat):
        return STRING
    return dtype


def checked_for(source: Any, stored: StoredArray, overwrite: bool) -> Any:
    """Raises what can be foreseen of writing `source`, while the store is still as it was."""
    shape = stored.metadata.shape
    if tuple(source.shape) != shape:
        raise ValueError(f"{stored.name}: data has shape {tuple(source.shape)}, not {shape}")
    if is_in_memory(source):
        return assignable(source, stored.metadata.dtype, Selection.whole(shape))
    if overwrite and (origin := place_of(source)) and holds(Place(stored.store, stored.path), origin):
        raise ValueError(f"{stored.name} cannot be overwritten with its own values; read them into memory first")
    check_finished([source])
    return source


def write_source(stored: StoredArray, source: Any) -> None:
    if is_in_memory(source):
        write_selection(stored, Selection.whole(stored.metadata.shape), source)
    else:
        fill_new_array(stored, source)


def layout_like(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, with what they leave open taken from a Zarr array, ours or zarr-python's, or else a chunked one."""
    keywords = {name: value for name, value in keywords.items() if not (isinstance(value, str) and value == "keep")}
    metadata = getattr(model, "metadata", None)
    model_format = getattr(metadata, "zarr_format", None)
    if metadata is None or model_format is None:
        chunks = getattr(model, "chunks", None)
        is_shape = isinstance(chunks, tuple) and all(isinstance(length, int) for length in chunks)
        return ({"chunks": chunks} if is_shape else {}) | keywords
    kept = {"fill_value": model.fill_value, "dimension_names": getattr(metadata, "dimension_names", None)}
    keywords["zarr_format"] = keywords.get("zarr_format") or (2 if model_format == 2 else 3)
    if keywords["zarr_format"] == 2 and None in (kept["dimension_names"] or ()):
        del kept["dimension_names"]
    if "chunks" not in keywords:
        kept |= _grids_like(model, with_shards=keywords["zarr_format"] == 3)
    if keywords["zarr_format"] == model_format:
        kept |= _codecs_like(model, metadata.to_dict(), keeps_type="dtype" not in keywords)
    if "dtype" in keywords and as_dtype(keywords["dtype"]).kind != np.dtype(model.dtype).kind:
        del kept["fill_value"]
    if "compressor" in keywords:
        kept.pop("compressors", None)
    return kept | keywords


def empty_like(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords for an array with the shape, type and layout of `model`."""
    source = as_source(model, None)
    return {"shape": tuple(source.shape), "dtype": dtype_of(source)} | layout_like(model, keywords)


def _grids_like(model: Any, with_shards: bool) -> dict[str, Any]:
    grid = model.metadata.to_dict().get("chunk_grid", {})
    varying = grid.get("configuration", {}).get("chunk_shapes")
    try:
        chunks = model.chunks
    except NotImplementedError:
        return {"chunks": varying if with_shards else "auto", "shards": None}
    if varying and all(isinstance(length, int) for length in varying) and tuple(varying) == chunks:
        varying = None
    return {"chunks": chunks, "shards": (varying or model.shards) if with_shards else None}


def _codecs_like(model: Any, document: dict[str, Any], keeps_type: bool) -> dict[str, Any]:
    """Filters and serializers are bound to a data type."""
    kept = {"compressors": model.compressors}
    if keeps_type:
        kept |= {"filters": model.filters, "serializer": model.serializer}
    if document["zarr_format"] == 2:
        return kept | {"order": document["order"], "dimension_separator": document.get("dimension_separator")}
    return kept | {"chunk_key_encoding": document["chunk_key_encoding"]}
