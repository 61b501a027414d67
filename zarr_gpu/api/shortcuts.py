"""zarr-python's shorter ways to create an array. Without `store`, the array is in memory."""

from typing import Any

from zarr_gpu.api.creating import create_array, from_array
from zarr_gpu.array import Array
from zarr_gpu.hierarchy.new import sources


def create(
    shape: Any, *, store: Any = None, dtype: Any = None, codecs: Any = None, chunk_shape: Any = None, **keywords: Any
) -> Array:
    """As `create_array`, with float64 as the default type, and `codecs` for the whole v3 list."""
    if chunk_shape is not None:
        keywords["chunks"] = chunk_shape
    if codecs is not None:
        keywords |= {"serializer": list(codecs), "compressors": None}
    if dtype is None and keywords.get("data") is None:
        dtype = "float64"
    return create_array(store, shape=shape, dtype=dtype, **keywords)


def array(data: Any, *, store: Any = None, **keywords: Any) -> Array:
    """`from_array`, with the values first."""
    return from_array(store, data=data, **keywords)


def empty(shape: Any, **keywords: Any) -> Array:
    """It reads as its fill value, like any new array."""
    return create(shape, **keywords)


def full(shape: Any, fill_value: Any, **keywords: Any) -> Array:
    """An array that reads as `fill_value`. Takes the keywords of `create`."""
    return create(shape, fill_value=fill_value, **keywords)


def zeros(shape: Any, **keywords: Any) -> Array:
    """`full` with the fill value 0."""
    return full(shape, 0, **keywords)


def ones(shape: Any, **keywords: Any) -> Array:
    """`full` with the fill value 1."""
    return full(shape, 1, **keywords)


def empty_like(a: Any, **keywords: Any) -> Array:
    """With the shape and type of `a`, and its layout if it is a Zarr array."""
    return create(**sources.empty_like(a, keywords))


def full_like(a: Any, fill_value: Any = None, **keywords: Any) -> Array:
    """Without `fill_value`, that of `a`."""
    return empty_like(a, **keywords if fill_value is None else keywords | {"fill_value": fill_value})


def zeros_like(a: Any, **keywords: Any) -> Array:
    """`empty_like` with the fill value 0."""
    return full_like(a, 0, **keywords)


def ones_like(a: Any, **keywords: Any) -> Array:
    """`empty_like` with the fill value 1."""
    return full_like(a, 1, **keywords)
