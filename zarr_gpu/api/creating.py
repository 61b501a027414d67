"""Creates arrays and groups."""

from collections.abc import Iterable, Mapping
from typing import Any

from zarr_gpu.array import Array
from zarr_gpu.group import Group
from zarr_gpu.hierarchy import new_array
from zarr_gpu.hierarchy.building import create_node
from zarr_gpu.hierarchy.creation import format_for, group_node
from zarr_gpu.hierarchy.new_array import layout_like
from zarr_gpu.hierarchy.new_layout import DEFAULT
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.metadata.model import Format
from zarr_gpu.options import Options
from zarr_gpu.stores.resolve import open_store

WRITABLE = Options(read_only=False)


def place_in(store: Any, path: str | None, writable: bool, storage_options: Mapping[str, Any] | None) -> Place:
    """`store` may be zarr-python's StorePath, which has a path of its own."""
    normal = normal_path(path)
    if type(store).__name__ == "StorePath":
        store, normal = store.store, normal_path(f"{store.path}/{normal}")
    return Place(open_store(store, writable=writable, storage_options=storage_options), normal)


def refuse_unknown(keywords: Mapping[str, Any], function: str) -> None:
    if keywords:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(keywords)!r}")


def create_array(
    store: Any = None,
    name: str | None = None,
    *,
    shape: int | Iterable[int] | None = None,
    dtype: Any = None,
    data: Any = None,
    chunks: Any = "auto",
    shards: Any = DEFAULT,
    filters: Any = "auto",
    compressors: Any = "auto",
    serializer: Any = "auto",
    fill_value: Any = DEFAULT,
    order: str | None = None,
    zarr_format: Format | None = None,
    attributes: Mapping[str, Any] | None = None,
    chunk_key_encoding: Any = None,
    dimension_names: Iterable[str | None] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    write_data: bool = True,
    path: str | None = None,
    **more: Any,
) -> Array:
    """Creates an array at `name` (or `path`) in `store`, with any groups above it, and opens it for writing.

    Give `shape` and `dtype`, or `data`. By default it is Zarr v3, or has the format of the group above it; chunks
    hold up to 256 KiB and are stored with zstd and crc32c; and a large array whose `chunks` are automatic is
    sharded, unless `shards` is None. A codec is a name, a dict, or an object of numcodecs or zarr-python.
    `overwrite` replaces an array or group, and never deletes other files.

    `more` takes `compressor`, `dimension_separator`, and the options of `open_array`.
    """
    if name is not None and path is not None:
        raise ValueError("give either name or path, not both")
    options = take_options(more, WRITABLE)
    stored = new_array.create_array(
        place_in(store, path if name is None else name, True, storage_options),
        options,
        shape=shape,
        dtype=dtype,
        data=data,
        chunks=chunks,
        shards=shards,
        filters=filters,
        compressors=compressors,
        serializer=serializer,
        fill_value=fill_value,
        order=order,
        zarr_format=zarr_format,
        attributes=attributes,
        chunk_key_encoding=chunk_key_encoding,
        dimension_names=dimension_names,
        overwrite=overwrite,
        write_data=write_data,
        **more,
    )
    return Array(stored)


def from_array(store: Any, *, data: Any, **keywords: Any) -> Array:
    """As `create_array`, but what is not given is kept from `data` where that is a Zarr array, attributes too."""
    keywords = {name: value for name, value in keywords.items() if value is not None or name not in _NONE_KEEPS}
    if hasattr(data, "metadata") and hasattr(data, "attrs"):
        keywords.setdefault("attributes", dict(data.attrs))
    return create_array(store, data=data, **layout_like(data, keywords))


_NONE_KEEPS = ("attributes", "order", "chunk_key_encoding", "dimension_names")


def create_group(
    store: Any = None,
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    overwrite: bool = False,
    attributes: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Group:
    """Creates a group, with any groups above it. Its members are opened with `options`, as for `open_array`."""
    chosen = take_options(options, WRITABLE)
    refuse_unknown(options, "create_group")
    place = place_in(store, path, True, storage_options)
    node = group_node(format_for(place, zarr_format), attributes)
    create_node(place, node, overwrite, chosen.durable)
    return Group(place, node, chosen)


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
    return create(**new_array.empty_like(a, keywords))


def full_like(a: Any, fill_value: Any = None, **keywords: Any) -> Array:
    """Without `fill_value`, that of `a`."""
    return empty_like(a, **keywords if fill_value is None else keywords | {"fill_value": fill_value})


def zeros_like(a: Any, **keywords: Any) -> Array:
    """`empty_like` with the fill value 0."""
    return full_like(a, 0, **keywords)


def ones_like(a: Any, **keywords: Any) -> Array:
    """`empty_like` with the fill value 1."""
    return full_like(a, 1, **keywords)
