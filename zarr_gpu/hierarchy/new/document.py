"""The documents of a new array."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zarr_gpu.errors import MetadataError
from zarr_gpu.hierarchy.new.codecs import as_specs, is_auto, sharded, v2_codecs, v3_codecs
from zarr_gpu.hierarchy.new.grids import choose_grids
from zarr_gpu.hierarchy.new.items import DEFAULT, fill_document
from zarr_gpu.metadata.dtypes import DType, parse_v2_dtype, parse_v3_dtype, write_v2_dtype, write_v3_dtype
from zarr_gpu.metadata.fields import Document, as_object, as_shape, invalid
from zarr_gpu.metadata.grid_json import write_grid
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.metadata.model import Format, KeyEncoding, NodeMetadata
from zarr_gpu.metadata.v3 import parse_key_encoding
from zarr_gpu.tables import Shape


@dataclass(frozen=True)
class Blueprint:
    """The keywords of `create_array` that end up in the documents."""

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
