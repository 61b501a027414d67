"""Parses N5 metadata: https://github.com/saalfeldlab/n5. N5 lists axes fastest first, so we reverse them."""

import numpy as np

from zarr_gpu.metadata.dtypes import native
from zarr_gpu.metadata.fields import Document, as_chunk_shape, as_shape, invalid, required, unsupported
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec, KeyEncoding, NodeMetadata

_STRUCTURE = {"n5", "dimensions", "blockSize", "dataType", "compression", "compressionType"}
_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float32", "float64")


def parse_node(document: Document) -> NodeMetadata:
    if "dimensions" in document and "dataType" in document:
        return NodeMetadata("n5", "array", document, {k: v for k, v in document.items() if k not in _STRUCTURE})
    return NodeMetadata("n5", "group", document, {k: v for k, v in document.items() if k != "n5"})


def parse_array(node: NodeMetadata) -> ArrayMetadata:
    document = node.document
    dimensions = as_shape(document["dimensions"], "dimensions")
    if document["dataType"] not in _TYPES:
        raise unsupported("dataType", document["dataType"])
    stored_dtype = np.dtype(document["dataType"]).newbyteorder(">")
    # Version 1 named the compression, without parameters.
    compression = document.get("compression", {"type": document.get("compressionType")})
    if not isinstance(compression, dict) or not isinstance(compression.get("type"), str):
        raise invalid("compression", "an object with a type", document.get("compression"))
    axes = document.get("axes")
    named = isinstance(axes, list) and len(axes) == len(dimensions) and all(isinstance(name, str) for name in axes)
    return ArrayMetadata(
        format="n5",
        shape=dimensions[::-1],
        dtype=native(stored_dtype),
        stored_dtype=stored_dtype,
        grid=ChunkGrid.regular(as_chunk_shape(required(document, "blockSize"), "blockSize", dimensions)[::-1]),
        key_encoding=KeyEncoding("n5", "/"),
        fill=np.zeros((), native(stored_dtype)),
        codecs=(CodecSpec("n5", compression),),
        dimension_names=tuple(document["axes"][::-1]) if named else None,
        attributes=node.attributes,
        document=document,
    )
