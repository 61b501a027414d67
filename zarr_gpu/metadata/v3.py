"""Parses Zarr v3 metadata: https://zarr-specs.readthedocs.io/en/latest/v3/core/."""

from types import NoneType
from typing import Any

from zarr_gpu.metadata.dtypes import parse_v3_dtype
from zarr_gpu.metadata.fields import (
    Document,
    as_extension,
    as_list,
    as_object,
    as_separator,
    as_shape,
    check_understood,
    invalid,
    may_ignore,
    required,
    unsupported,
)
from zarr_gpu.metadata.fill import parse_fill
from zarr_gpu.metadata.grid import parse_grid
from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec, KeyEncoding, NodeMetadata

COPY_FIELD = "consolidated_metadata"

_COMMON_FIELDS = {"zarr_format", "node_type", "attributes"}
_ARRAY_FIELDS = _COMMON_FIELDS | {
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "dimension_names",
    "storage_transformers",
}
_KEY_ENCODINGS = {(name, separator): KeyEncoding(name, separator) for name in ("default", "v2") for separator in "./"}


def parse_node(document: Document) -> NodeMetadata:
    if required(document, "zarr_format") != 3:
        raise invalid("zarr_format", "3", document["zarr_format"])
    if required(document, "node_type") not in ("array", "group"):
        raise invalid("node_type", '"array" or "group"', document["node_type"])
    return NodeMetadata(3, document["node_type"], document, as_object(document.get("attributes"), "attributes"))


def check_group(node: NodeMetadata) -> None:
    """Raise if the group has a field that must be understood. Consolidated metadata of no stated kind is ignored."""
    copy = node.document.get(COPY_FIELD)
    is_known = not isinstance(copy, dict) or copy.get("kind") in (None, "inline")
    check_understood(node.document, _COMMON_FIELDS | {COPY_FIELD} if is_known else _COMMON_FIELDS)


def has_copy(document: Document) -> bool:
    """Tell whether a group has consolidated metadata of the kind that we read."""
    copy = document.get(COPY_FIELD)
    return isinstance(copy, dict) and copy.get("kind") == "inline"


def parse_array(node: NodeMetadata) -> ArrayMetadata:
    document = node.document
    check_understood(document, _ARRAY_FIELDS)
    for transformer in as_list(document.get("storage_transformers") or [], "storage_transformers"):
        if not may_ignore(transformer):
            raise unsupported("storage_transformers:", as_extension(transformer, "storage_transformers")[0])
    shape = as_shape(required(document, "shape"), "shape")
    dtype = parse_v3_dtype(required(document, "data_type"))
    codecs = parse_codecs(required(document, "codecs"))
    fill_dtype = dtype.newbyteorder(_byte_order(codecs)) if dtype.names else dtype
    return ArrayMetadata(
        format=3,
        shape=shape,
        dtype=dtype,
        stored_dtype=dtype,
        grid=parse_grid(required(document, "chunk_grid"), shape),
        key_encoding=parse_key_encoding(required(document, "chunk_key_encoding")),
        fill=parse_fill(required(document, "fill_value"), fill_dtype),
        codecs=codecs,
        dimension_names=_parse_dimension_names(document.get("dimension_names"), len(shape)),
        attributes=node.attributes,
        document=document,
    )


def parse_codecs(value: object, field: str = "codecs") -> tuple[CodecSpec, ...]:
    each = f"each of {field}"
    return tuple([CodecSpec(*as_extension(codec, each), not may_ignore(codec)) for codec in as_list(value, field)])


def _byte_order(codecs: tuple[CodecSpec, ...]) -> Any:
    """Return the byte order of the chunks, which is also that of a record's fill value if that is given as bytes."""
    for codec in codecs:
        if codec.name == "sharding_indexed":
            return _byte_order(parse_codecs(codec.configuration.get("codecs")))
        if codec.name == "bytes" and codec.configuration.get("endian") == "big":
            return ">"
    return "<"


def parse_key_encoding(value: object) -> KeyEncoding:
    name, configuration = as_extension(value, "chunk_key_encoding")
    if name not in ("default", "v2"):
        raise unsupported("chunk_key_encoding", name)
    check_understood(configuration, {"separator"}, "chunk_key_encoding.")
    separator = configuration.get("separator", "/" if name == "default" else ".")
    return _KEY_ENCODINGS[name, as_separator(separator, "chunk_key_encoding.separator")]


def _parse_dimension_names(value: object, rank: int) -> tuple[str | None, ...] | None:
    if value is None:
        return None
    names = as_list(value, "dimension_names")
    if len(names) != rank or not {str, NoneType}.issuperset(map(type, names)):
        raise invalid("dimension_names", f"a list of {rank} strings or nulls", value)
    return tuple(names)
