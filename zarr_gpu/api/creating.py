"""The public functions that create arrays and groups.

`create_array` does the work and describes the keywords. The others are zarr-python's shortcuts to it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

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
from zarr_gpu.options import LayoutKeywords, OptionKeywords, Options
from zarr_gpu.stores.resolve import format_named_by, open_store

WRITABLE = Options(read_only=False)
# For these keywords of `from_array`, None keeps the source's setting, as in zarr-python.
_NONE_KEEPS = ("attributes", "order", "chunk_key_encoding", "dimension_names")


class NewArrayKeywords(LayoutKeywords, OptionKeywords, total=False):
    """The keywords that every shortcut passes on to `create_array`."""

    name: str | None
    path: str | None
    zarr_format: Format | None
    storage_options: Mapping[str, Any] | None
    overwrite: bool


class FromArrayKeywords(NewArrayKeywords, total=False):
    shape: int | Iterable[int] | None
    dtype: Any
    fill_value: Any
    write_data: bool


class CreateKeywords(NewArrayKeywords, total=False):
    data: Any
    fill_value: Any
    write_data: bool


class FullKeywords(NewArrayKeywords, total=False):
    store: Any
    dtype: Any
    codecs: Iterable[Any] | None
    chunk_shape: Any


class EmptyKeywords(FullKeywords, total=False):
    fill_value: Any


class FullLikeKeywords(FullKeywords, total=False):
    shape: int | Iterable[int]


class EmptyLikeKeywords(FullLikeKeywords, total=False):
    fill_value: Any


def place_in(store: Any, path: str | None, writable: bool, storage_options: Mapping[str, Any] | None) -> Place:
    """Resolve the user's `store` and `path`. `store` may be zarr-python's StorePath, which has a path of its own."""
    normal = normal_path(path)
    if type(store).__name__ == "StorePath":
        store, normal = store.store, normal_path(f"{store.path}/{normal}")
    return Place(open_store(store, writable=writable, storage_options=storage_options), normal)


def refuse_unknown(keywords: Mapping[str, Any], function: str) -> None:
    """Raise Python's own error for the keywords that are left over."""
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
    compressor: Any = "auto",
    dimension_separator: str | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """Create an array, and open it for reading and writing.

    Give either `shape` and `dtype`, or `data`. Missing groups above the array are created too. The array appears only
    when it is complete, so a call that fails leaves the path as it was.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        A folder, a zip file, a URL, a mapping, or a store of this library or zarr-python. None is a new store in
        memory.
    name : str, optional
        The array's path within the store. By default it is the store's root.
    shape : int or tuple of int, optional
        The length of each axis. By default that of `data`.
    dtype : data-type, optional
        A type as NumPy, Zarr v3, zarr-python or PyTorch spells it. `str` and `bytes` give strings of any length. By
        default that of `data`.
    data : array_like, optional
        The initial values, on the host or on a GPU. A Zarr, HDF5 or dask array is copied in blocks, so it may be larger
        than memory.
    chunks : tuple, int or "auto"
        The shape of a chunk, the smallest part that is decoded alone. An axis may have -1 or None for its whole length,
        or a list of lengths for a rectilinear grid. One integer serves every axis. "auto" gives up to 256 KiB.
    shards : tuple, int, dict, "auto" or None
        The shape of a shard, which stores several chunks as one object. Each length must be a multiple of the chunk's.
        "auto" gives up to 64 MiB, and None turns sharding off. A dict has the keys "shape" and "index_location". By
        default a v3 array of more than 64 MiB is sharded if its `chunks` are automatic.
    filters : codec or list of codecs, optional
        The codecs that transform a chunk's values before they become bytes. A codec is a name, a dict, or an object of
        numcodecs or zarr-python. By default there are none.
    compressors : codec, list of codecs, "auto" or None
        The codecs that are applied to a chunk's bytes. "auto" is zstd, followed in v3 by a crc32c checksum. None stores
        the bytes as they are.
    serializer : codec or "auto"
        The codec that turns values into bytes, in v3 only. "auto" chooses it by the data type.
    fill_value : scalar, optional
        The value of elements that have not been written. By default zero, empty or NaT. In v2, None is stored as null.
    order : {"C", "F"}, optional
        The order of the elements in a stored chunk. Results are always in C order.
    zarr_format : {2, 3}, optional
        By default that of the nearest group above the array, or else 3.
    attributes : mapping, optional
        The array's attributes, which must have a JSON form.
    chunk_key_encoding : str or dict, optional
        How chunks are named: "default" or "v2", or a dict such as `{"name": "v2", "separator": "/"}`.
    dimension_names : sequence of str or None, optional
        A name for each axis. In v2 they are stored in xarray's attribute `_ARRAY_DIMENSIONS`.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    overwrite : bool
        Whether to replace an array or group at the path. Files that are not Zarr's are never deleted.
    write_data : bool
        With False, `data` gives only its shape and type.
    path : str, optional
        Another spelling of `name`.
    compressor : codec, "auto" or None
        Zarr v2's spelling of `compressors`.
    dimension_separator : {".", "/"}, optional
        Zarr v2's spelling of the separator in `chunk_key_encoding`.
    **options
        `device`, `decode`, `encode`, `missing`, `durable`, `write_empty_chunks` and `config`, as for `open_array`.

    Returns
    -------
    Array
        The new array.

    Raises
    ------
    NodeExistsError
        If an array or group is at the path and `overwrite` is false, or other files are in the way.
    MetadataError
        If the keywords do not describe a valid array.
    UnsupportedError
        If a codec or the data type is unknown.
    ReadOnlyError
        If the store cannot be written.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> scan = zg.create_array("scan.zarr", shape=(64, 256, 256), dtype="uint16", chunks=(16, 64, 64))
    >>> scan[0] = 7
    >>> scan[:2, 0, 0].tolist()
    [7, 0]
    >>> zg.create_array("survey.zarr", "raw/depth", data=[1.5, 2.5]).dtype
    dtype('float64')
    """
    if name is not None and path is not None:
        raise ValueError("give either name or path, not both")
    chosen = take_options(others := dict(options), WRITABLE)
    refuse_unknown(others, "create_array")
    context = new_array.create_array(
        place_in(store, path if name is None else name, True, storage_options),
        chosen,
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
        zarr_format=format_named_by(store, zarr_format),
        attributes=attributes,
        chunk_key_encoding=chunk_key_encoding,
        dimension_names=dimension_names,
        overwrite=overwrite,
        write_data=write_data,
        compressor=compressor,
        dimension_separator=dimension_separator,
    )
    return Array(context)


def create_group(
    store: Any = None,
    *,
    path: str | None = None,
    zarr_format: Format | None = None,
    overwrite: bool = False,
    attributes: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[OptionKeywords],
) -> Group:
    """Create a group, with any missing groups above it, and open it for reading and writing.

    Parameters
    ----------
    store : str, path, mapping or store, optional
        Where to create it, as for `create_array`. None is a new store in memory.
    path : str, optional
        The group's path within the store. By default it is the store's root.
    zarr_format : {2, 3}, optional
        By default that of the nearest group above it, or else 3.
    overwrite : bool
        Whether to replace an array or group at the path. Files that are not Zarr's are never deleted.
    attributes : mapping, optional
        The group's attributes, which must have a JSON form.
    storage_options : mapping, optional
        The settings and credentials for a URL.
    **options
        `device`, `decode`, `encode`, `missing`, `durable`, `write_empty_chunks` and `config`, as for `open_array`.
        The group's members inherit them.

    Returns
    -------
    Group
        The new group.

    Raises
    ------
    NodeExistsError
        If an array or group is at the path and `overwrite` is false, or an array lies above it.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> survey = zg.create_group("survey.zarr", attributes={"year": 2026})
    >>> survey["depth"] = [1.5, 2.5]
    >>> list(survey)
    ['depth']
    """
    chosen = take_options(others := dict(options), WRITABLE)
    refuse_unknown(others, "create_group")
    place = place_in(store, path, True, storage_options)
    node = group_node(format_for(place, format_named_by(store, zarr_format)), attributes)
    create_node(place, node, overwrite, chosen.durable)
    return Group(place, node, chosen)


def from_array(store: Any, *, data: Any, **keywords: Unpack[FromArrayKeywords]) -> Array:
    """Create an array with the values of another, and by default with its layout.

    If `data` is a Zarr array, whatever is not given is kept from it: the format, chunks, shards, codecs, fill value,
    dimension names and attributes. Another chunked array, such as one of HDF5, gives its chunk shape.

    Parameters
    ----------
    store : str, path, mapping, store or None
        Where to create the array, as for `create_array`.
    data : array_like
        The values. A Zarr, HDF5 or dask array is copied in blocks.
    **keywords
        Those of `create_array`, such as `name`, `chunks`, `compressors`, `overwrite` and `device`. The value "keep" is
        the same as leaving one out.

    Returns
    -------
    Array
        The new array, open for reading and writing.

    Raises
    ------
    NodeExistsError
        If an array or group is at the path and `overwrite` is false.
    UnfinishedError
        If a job is still writing `data`, or was interrupted.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> source = zg.ones((100, 100), chunks=(10, 100))
    >>> zg.from_array("copy.zarr", data=source, compressors="lz4").chunks
    (10, 100)
    """
    given = {name: value for name, value in keywords.items() if value is not None or name not in _NONE_KEEPS}
    if hasattr(data, "metadata") and hasattr(data, "attrs"):
        given.setdefault("attributes", dict(data.attrs))
    return create_array(store, data=data, **layout_like(data, given))


def array(data: Any, *, store: Any = None, **keywords: Unpack[FromArrayKeywords]) -> Array:
    """Create an array from values, by default in memory. This is `from_array` with the values first.

    Parameters
    ----------
    data : array_like
        The values.
    store : str, path, mapping or store, optional
        Where to create the array. None is a new store in memory.
    **keywords
        Those of `create_array`, such as `path`, `dtype`, `chunks`, `compressors` and `device`.

    Returns
    -------
    Array
        The new array, open for reading and writing.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.array([[1, 2], [3, 4]], chunks=(1, 2))[1].tolist()
    [3, 4]
    """
    return from_array(store, data=data, **keywords)


def create(
    shape: int | Iterable[int] | None,
    *,
    store: Any = None,
    dtype: Any = None,
    codecs: Iterable[Any] | None = None,
    chunk_shape: Any = None,
    **keywords: Unpack[CreateKeywords],
) -> Array:
    """Create an array by the older signature of zarr-python. New code should call `create_array`.

    Parameters
    ----------
    shape : int or tuple of int
        The length of each axis.
    store : str, path, mapping or store, optional
        Where to create the array. None is a new store in memory.
    dtype : data-type, optional
        By default float64, or the type of `data` if that is given.
    codecs : list of codecs, optional
        The whole v3 codec list, in place of `filters`, `serializer` and `compressors`.
    chunk_shape : tuple of int, optional
        Another spelling of `chunks`.
    **keywords
        Those of `create_array`, such as `path`, `chunks`, `fill_value`, `compressors`, `overwrite` and `device`.

    Returns
    -------
    Array
        The new array, open for reading and writing.

    Raises
    ------
    NodeExistsError
        If an array or group is at the path and `overwrite` is false.
    """
    if chunk_shape is not None:
        keywords["chunks"] = chunk_shape
    if codecs is not None:
        keywords["serializer"], keywords["compressors"] = list(codecs), None
    if dtype is None and keywords.get("data") is None:
        dtype = "float64"
    return create_array(store, shape=shape, dtype=dtype, **keywords)


def empty(shape: int | Iterable[int], **keywords: Unpack[EmptyKeywords]) -> Array:
    """Create an array with no stored chunks. Unlike NumPy's `empty`, it reads as its fill value.

    Parameters
    ----------
    shape : int or tuple of int
        The length of each axis.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks`, `fill_value` and `device`.

    Returns
    -------
    Array
        The new array, by default of float64 and in memory.
    """
    return create(shape, **keywords)


def full(shape: int | Iterable[int], fill_value: Any, **keywords: Unpack[FullKeywords]) -> Array:
    """Create an array whose elements all read as `fill_value`. No chunks are stored for it.

    Parameters
    ----------
    shape : int or tuple of int
        The length of each axis.
    fill_value : scalar
        The value of elements that have not been written.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`.

    Returns
    -------
    Array
        The new array, by default of float64 and in memory.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.full(3, 7, dtype="uint8")[:].tolist()
    [7, 7, 7]
    """
    return create(shape, fill_value=fill_value, **keywords)


def zeros(shape: int | Iterable[int], **keywords: Unpack[FullKeywords]) -> Array:
    """Create an array with the fill value 0.

    Parameters
    ----------
    shape : int or tuple of int
        The length of each axis.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`.

    Returns
    -------
    Array
        The new array, by default of float64 and in memory.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> zg.zeros((1000, 1000), store="zeros.zarr", dtype="int32", chunks=(100, 100)).nchunks
    100
    """
    return full(shape, 0, **keywords)


def ones(shape: int | Iterable[int], **keywords: Unpack[FullKeywords]) -> Array:
    """Create an array with the fill value 1.

    Parameters
    ----------
    shape : int or tuple of int
        The length of each axis.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`.

    Returns
    -------
    Array
        The new array, by default of float64 and in memory.
    """
    return full(shape, 1, **keywords)


def empty_like(a: Any, **keywords: Unpack[EmptyLikeKeywords]) -> Array:
    """Create an array with the shape and type of `a`, and no stored chunks.

    Parameters
    ----------
    a : array_like
        The model. A Zarr array also gives its format, chunks, shards, codecs, fill value and dimension names.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`. They override the model's.

    Returns
    -------
    Array
        The new array, by default in memory.
    """
    return create(**new_array.empty_like(a, dict(keywords)))


def full_like(a: Any, fill_value: Any = None, **keywords: Unpack[FullLikeKeywords]) -> Array:
    """Create an array like `a` whose elements all read as `fill_value`.

    Parameters
    ----------
    a : array_like
        The model, as for `empty_like`.
    fill_value : scalar, optional
        The value of elements that have not been written. By default that of `a`.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`. They override the model's.

    Returns
    -------
    Array
        The new array, by default in memory.
    """
    return empty_like(a, **keywords) if fill_value is None else empty_like(a, fill_value=fill_value, **keywords)


def zeros_like(a: Any, **keywords: Unpack[FullLikeKeywords]) -> Array:
    """Create an array like `a` with the fill value 0.

    Parameters
    ----------
    a : array_like
        The model, as for `empty_like`.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`. They override the model's.

    Returns
    -------
    Array
        The new array, by default in memory.
    """
    return full_like(a, 0, **keywords)


def ones_like(a: Any, **keywords: Unpack[FullLikeKeywords]) -> Array:
    """Create an array like `a` with the fill value 1.

    Parameters
    ----------
    a : array_like
        The model, as for `empty_like`.
    **keywords
        Those of `create`, such as `store`, `path`, `dtype`, `chunks` and `device`. They override the model's.

    Returns
    -------
    Array
        The new array, by default in memory.
    """
    return full_like(a, 1, **keywords)
