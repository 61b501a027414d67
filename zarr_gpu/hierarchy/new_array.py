"""Plans a new array from the user's keywords, and creates it with its values. A call that fails changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import as_array, is_device_array
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks.copier import fill_new_array
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.values import assignable, check_none_missing
from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.building import Build, create_node
from zarr_gpu.hierarchy.creation import format_for, group_node
from zarr_gpu.hierarchy.new_layout import (
    DEFAULT,
    as_dtype,
    as_lengths,
    as_specs,
    choose_grids,
    fill_document,
    is_auto,
    sharded,
    v2_codecs,
    v3_codecs,
)
from zarr_gpu.hierarchy.overlap import holds, is_in_memory, place_of
from zarr_gpu.hierarchy.place import Place, stored_array
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.dtypes import (
    OBJECT,
    STRING,
    DType,
    parse_v2_dtype,
    parse_v3_dtype,
    write_v2_dtype,
    write_v3_dtype,
)
from zarr_gpu.metadata.fields import Document, as_object, as_shape, invalid, naming, to_json
from zarr_gpu.metadata.grid import write_grid
from zarr_gpu.metadata.model import Format, KeyEncoding, NodeMetadata
from zarr_gpu.metadata.v3 import parse_key_encoding
from zarr_gpu.options import ContentKeywords, LayoutKeywords, Options
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape

#: All the keywords of `create_array` below.
KEYWORDS = {*LayoutKeywords.__annotations__, *ContentKeywords.__annotations__, "overwrite"}
# The packages whose stores for zarr-python hold chunks just as they were written.
_ZARR_STORES = ("zarr", "icechunk")


def as_source(data: Any, dtype: Any) -> Any:
    """Return `data` as a NumPy or CuPy array, unless it is read by slicing, as a Zarr, HDF5 or dask array is."""
    if is_device_array(data) or (hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)):
        return as_array(data)
    if all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__")) and not isinstance(data, np.generic):
        return data
    if dtype is not None:
        check_none_missing(data, as_dtype(dtype))
    return np.asarray(data, None if dtype is None else as_dtype(dtype))


def dtype_of(source: Any) -> DType:
    """Return the data type with which `source` is stored. An object array that holds only text is stored as text."""
    dtype = as_dtype(source.dtype)
    if dtype == OBJECT and is_in_memory(source) and source.size and all(isinstance(x, str) for x in source.flat):
        return STRING
    return dtype


def checked_source(source: Any, context: ArrayContext, overwrite: bool) -> Any:
    """Return `source` ready to be written. Raise what can be foreseen, while the store is still as it was."""
    shape = context.metadata.shape
    if tuple(source.shape) != shape:
        raise ValueError(f"{context.name}: data has shape {tuple(source.shape)}, not {shape}")
    if is_in_memory(source):
        return assignable(source, context.metadata.dtype, Selection.whole(shape))
    if overwrite and (origin := place_of(source)) and holds(Place(context.store, context.path), origin):
        raise ValueError(f"{context.name} cannot be overwritten with its own values; read them into memory first")
    check_finished([source])
    return source


def write_source(context: ArrayContext, source: Any) -> None:
    if is_in_memory(source):
        write_selection(context, Selection.whole(context.metadata.shape), source)
    else:
        fill_new_array(context, source)


def layout_like(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Complete `keywords` from `model`: a Zarr array, ours or zarr-python's, or another array with chunks."""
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
    """Return the keywords for an array with the shape, type and layout of `model`."""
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
    """Return the model's codec keywords. Its filters and serializer suit only its own data type."""
    kept = {"compressors": "auto" if _is_decoded_by_store(model) else model.compressors}
    if keeps_type:
        kept |= {"filters": model.filters, "serializer": model.serializer}
    if document["zarr_format"] == 2:
        return kept | {"order": document["order"], "dimension_separator": document.get("dimension_separator")}
    return kept | {"chunk_key_encoding": document["chunk_key_encoding"]}


def _is_decoded_by_store(model: Any) -> bool:
    """Return whether it only looks uncompressed, since its store shows another format as Zarr, as tifffile's does."""
    if model.compressors or (origin := place_of(model)) is None:
        return False
    store = getattr(origin.store.uncached, "_store", None)
    return hasattr(store, "supports_writes") and type(store).__module__.partition(".")[0] not in _ZARR_STORES


@dataclass(frozen=True)
class ArraySpec:
    """The keywords of `create_array` that end up in the metadata."""

    shape: Shape
    dtype: DType
    chunks: Any = "auto"
    shards: Any = DEFAULT
    filters: Any = "auto"
    compressors: Any = "auto"
    serializer: Any = "auto"
    fill_value: Any = DEFAULT
    order: str | None = None
    attributes: Mapping[str, Any] | None = None
    chunk_key_encoding: Any = None
    dimension_separator: str | None = None
    dimension_names: Any = None

    def node(self, zarr_format: Format) -> NodeMetadata:
        """Check the keywords, and return the metadata in one of the formats."""
        as_shape(list(self.shape), "shape")
        if self.order not in (None, "C", "F"):
            raise invalid("order", '"C" or "F"', self.order)
        attributes = as_object(to_json(self.attributes, "attributes"), "attributes")
        if zarr_format == 3:
            return NodeMetadata(3, "array", self._v3_document() | {"attributes": attributes}, attributes)
        if (names := self._names()) and any(names):
            if None in names:
                raise invalid("dimension_names", "a name for every axis in Zarr v2", names)
            attributes["_ARRAY_DIMENSIONS"] = names
        return NodeMetadata(2, "array", self._v2_document(), attributes)

    def _v3_document(self) -> Document:
        data_type = write_v3_dtype(self.dtype)
        dtype = parse_v3_dtype(data_type)
        codecs = v3_codecs(self.filters, self.serializer, self.compressors, dtype)
        if self.order == "F" and len(self.shape) > 1 and codecs[0]["name"] != "transpose":
            codecs.insert(0, {"name": "transpose", "configuration": {"order": list(range(len(self.shape)))[::-1]}})
        may_shard = all(spec.name != "sharding_indexed" for spec in as_specs(self.serializer, "serializer"))
        grids = choose_grids(self.shape, dtype, self.chunks, self.shards, may_shard)
        encoding, names = self._key_encoding("default"), self._names()
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": data_type,
            "chunk_grid": write_grid(grids.stored),
            "chunk_key_encoding": {"name": encoding.name, "configuration": {"separator": encoding.separator}},
            "fill_value": fill_document(self.fill_value, dtype, 3, holds_bytes=True),
            "codecs": codecs if grids.inner is None else [sharded(codecs, grids.inner, grids.index_location, dtype)],
        } | ({} if names is None else {"dimension_names": names})

    def _v2_document(self) -> Document:
        type_string = write_v2_dtype(self.dtype)
        dtype = self.dtype if self.dtype.kind == "T" else parse_v2_dtype(type_string)
        grids = choose_grids(self.shape, dtype, self.chunks, self.shards, may_shard=False)
        encoding = self._key_encoding("v2")
        for needs_v3, what in (
            (grids.inner is not None, "shards"),
            (not grids.stored.is_regular, "chunks of varying length"),
            (not (self.serializer is None or is_auto(self.serializer)), "serializer"),
            (encoding.name != "v2", f"chunk_key_encoding {encoding.name!r}"),
        ):
            if needs_v3:
                raise MetadataError(f"Zarr v2 has no {what}; use zarr_format=3")
        codecs = v2_codecs(self.filters, self.compressors, dtype)
        holds_bytes = {"id": "vlen-bytes"} in (codecs["filters"] or ())
        return {
            "zarr_format": 2,
            "shape": list(self.shape),
            "chunks": list(grids.stored.largest_shape),
            "dtype": type_string,
            "fill_value": fill_document(self.fill_value, dtype, 2, holds_bytes),
            "order": self.order or "C",
            "dimension_separator": encoding.separator,
        } | codecs

    def _key_encoding(self, default_name: str) -> KeyEncoding:
        value = self.chunk_key_encoding or default_name
        if isinstance(value, tuple):
            value = dict(zip(("name", "separator"), value, strict=True))
        elif not isinstance(value, Mapping):
            value = {"name": value} if isinstance(value, str) else {"name": value.name, "separator": value.separator}
        value = {key: item for key, item in value.items() if item is not None}
        if separator := self.dimension_separator or value.get("separator"):
            value = {"name": value.get("name"), "configuration": {"separator": separator}}
        return parse_key_encoding(to_json(value, "chunk_key_encoding"))

    def _names(self) -> list[str | None] | None:
        if self.dimension_names is None:
            return None
        names = [self.dimension_names] if isinstance(self.dimension_names, str) else list(self.dimension_names)
        if len(names) != len(self.shape) or not all(name is None or isinstance(name, str) for name in names):
            raise invalid("dimension_names", f"{len(self.shape)} strings or Nones", self.dimension_names)
        return names


def plan_array(
    place: Place,
    options: Options,
    *,
    shape: Any = None,
    dtype: Any = None,
    compressor: Any = "auto",
    zarr_format: Format | None = None,
    **layout: Any,
) -> tuple[NodeMetadata, ArrayContext]:
    """Return the metadata and the context that a new array would have. Nothing is written."""
    if unknown := layout.keys() - ArraySpec.__annotations__.keys():
        raise TypeError(f"create_array() got an unexpected keyword argument {min(unknown)!r}")
    if not is_auto(compressor):
        if not is_auto(layout.get("compressors", "auto")):
            raise ValueError("give either compressor or compressors, not both")
        layout["compressors"] = compressor
    if shape is None or dtype is None:
        raise ValueError(f"{place.name}: a new array needs shape and dtype, or data")
    chosen_format = format_for(place, zarr_format)
    with naming(place.name):
        node = ArraySpec(as_lengths(shape, "shape"), as_dtype(dtype), **layout).node(chosen_format)
    context = stored_array(place, node, options)
    context.layout.check_writable()
    return node, context


def create_array(
    place: Place,
    options: Options,
    *,
    shape: Any = None,
    dtype: Any = None,
    data: Any = None,
    overwrite: bool = False,
    write_data: bool = True,
    **layout: Any,
) -> ArrayContext:
    """Create the array at `place`, and write `data` to it if that is given."""
    source = None if data is None else as_source(data, dtype)
    if source is not None:
        shape, dtype = source.shape if shape is None else shape, dtype_of(source) if dtype is None else dtype
    node, context = plan_array(place, options, shape=shape, dtype=dtype, **layout)
    if source is None or not write_data:
        create_node(place, node, overwrite, options.durable)
        return context
    resolve(options.device)  # a GPU that is not there raises before anything is written
    source, build = checked_source(source, context, overwrite), Build(place, {"": node}, overwrite, options.durable)
    build.run(lambda: write_source(build.target(context), source))
    return context


def create_group_of(place: Place, options: Options, zarr_format: Format | None, arrays: Mapping[str, Any]) -> None:
    """Create a group with an array for each of the values. The group appears only when it is whole."""
    zarr_format, planned = format_for(place, zarr_format), []
    nodes = {"": group_node(zarr_format, None)}
    for name, data in arrays.items():
        source = as_source(data, None)
        nodes[name], context = plan_array(
            place.child(name), options, shape=source.shape, dtype=dtype_of(source), zarr_format=zarr_format
        )
        planned.append((context, checked_source(source, context, False)))
    build = Build(place, nodes, False, options.durable)

    def fill() -> None:
        for context, source in planned:
            write_source(build.target(context), source)

    build.run(fill)
