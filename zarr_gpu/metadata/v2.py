"""Parses Zarr v2 metadata: https://zarr-specs.readthedocs.io/en/latest/v2/v2.0.html."""

from typing import Any, Literal

import numpy as np

from zarr_gpu.errors import MetadataError
from zarr_gpu.metadata import nczarr
from zarr_gpu.metadata.dtypes import OBJECT, STRING, DType, native, parse_v2_dtype
from zarr_gpu.metadata.fields import Document, as_chunk_shape, as_list, as_separator, as_shape, invalid, required
from zarr_gpu.metadata.fill import boxed, parse_fill
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec, KeyEncoding, NodeMetadata
from zarr_gpu.tables import Values


def parse_node(node_type: Literal["array", "group"], document: Document, attributes: Document) -> NodeMetadata:
    if required(document, "zarr_format") != 2:
        raise invalid("zarr_format", "2", document["zarr_format"])
    return NodeMetadata(2, node_type, document, attributes)


def parse_array(node: NodeMetadata) -> ArrayMetadata:
    document = node.document
    shape = as_shape(required(document, "shape"), "shape")
    chunks = required(document, "chunks")
    if not shape and chunks == [1]:  # a scalar of netCDF's
        chunks = []
    codecs = _parse_codecs(document)
    stored_dtype = parse_v2_dtype(required(document, "dtype"))
    if stored_dtype == OBJECT and any(codec.name == "numcodecs.vlen-utf8" for codec in codecs):
        stored_dtype = STRING
    order = required(document, "order")
    if order not in ("C", "F"):
        raise invalid("order", '"C" or "F"', order)
    transpose = [CodecSpec("transpose", {"order": list(range(len(shape)))[::-1]})] if order == "F" else []
    return ArrayMetadata(
        format=2,
        shape=shape,
        dtype=native(stored_dtype),
        stored_dtype=stored_dtype,
        grid=ChunkGrid.regular(as_chunk_shape(chunks, "chunks", shape)),
        key_encoding=KeyEncoding("v2", as_separator(document.get("dimension_separator") or ".", "dimension_separator")),
        fill=_parse_fill(document.get("fill_value"), stored_dtype, codecs),
        codecs=(*transpose, *codecs),
        dimension_names=_dimension_names(node, len(shape)),
        attributes=node.attributes,
        document=document,
    )


def _parse_codecs(document: Document) -> list[CodecSpec]:
    filters = document.get("filters")
    codecs = (
        [] if filters is None else [_parse_codec(entry, "each of filters") for entry in as_list(filters, "filters")]
    )
    if (compressor := required(document, "compressor")) is not None:
        codecs.append(_parse_codec(compressor, "compressor"))
    return codecs


def _parse_codec(value: object, field: str) -> CodecSpec:
    if not isinstance(value, dict) or not isinstance(value.get("id"), str):
        raise invalid(field, "an object with an id", value)
    return CodecSpec(f"numcodecs.{value['id']}", {key: item for key, item in value.items() if key != "id"})


def _parse_fill(value: Any, dtype: DType, codecs: list[CodecSpec]) -> Values:
    if dtype == OBJECT:
        by_name = {codec.name: codec for codec in codecs}
        if (ragged := by_name.get("numcodecs.vlen-array")) and not value:
            return boxed(np.empty(0, native(parse_v2_dtype(ragged.configuration.get("dtype")))))
        if "numcodecs.vlen-bytes" not in by_name:
            return boxed(value)
    try:
        return parse_fill(value, dtype)
    except MetadataError:
        # Early zarr-python and netCDF wrote the fill of a byte string as plain text.
        if dtype.kind == "S" and isinstance(value, str) and value.isascii() and len(value) <= dtype.itemsize:
            return np.array(value, dtype)
        raise


def _dimension_names(node: NodeMetadata, rank: int) -> tuple[str | None, ...] | None:
    """Return xarray's or netCDF's names. They are only conventions, so names that do not fit are no error."""
    for given in (node.attributes.get("_ARRAY_DIMENSIONS"), nczarr.dimension_names(node)):
        names = [given] if isinstance(given, str) else given
        if isinstance(names, list) and len(names) == rank and all(isinstance(name, str) for name in names):
            return tuple(names)
    return None


def may_have_nested_keys(metadata: ArrayMetadata) -> bool:
    """Tell whether the separator is undeclared. Arrays from before `dimension_separator` may use either."""
    return metadata.format == 2 and len(metadata.shape) > 1 and not metadata.document.get("dimension_separator")
