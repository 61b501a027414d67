"""Arrays described by plain documents, so that a test states exactly what is stored."""

import json
import tracemalloc
from contextlib import contextmanager

import numpy as np

import zarr_gpu
from zarr_gpu.codecs.layout import bind_layout
from zarr_gpu.metadata import v2, v3

LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
BIG = {"name": "bytes", "configuration": {"endian": "big"}}


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def shard(chunk_shape, codecs=(LITTLE,), index_codecs=(LITTLE, {"name": "crc32c"}), **more):
    return codec(
        "sharding_indexed", chunk_shape=chunk_shape, codecs=list(codecs), index_codecs=list(index_codecs), **more
    )


def v3_document(codecs, data_type, shape, chunks=None, fill=0):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks or shape)}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill,
        "codecs": list(codecs),
    }


def v2_document(codecs, dtype, shape, chunks=None, fill=None, order="C"):
    """The last codec is the compressor."""
    return {
        "zarr_format": 2,
        "shape": list(shape),
        "chunks": list(chunks or shape),
        "dtype": dtype,
        "fill_value": fill,
        "order": order,
        "filters": list(codecs[:-1]) or None,
        "compressor": codecs[-1],
    }


def layout_of(document):
    if document["zarr_format"] == 3:
        return bind_layout(v3.parse_array(v3.parse_node(document)), "sample")
    return bind_layout(v2.parse_array(v2.parse_node("array", document, {})), "sample")


def v3_chain(codecs, data_type, shape, fill=0):
    return layout_of(v3_document(codecs, data_type, shape, fill=fill)).chain


def v2_chain(codecs, dtype, shape):
    return layout_of(v2_document(codecs, dtype, shape)).chain


def decode(chain, data, shape):
    return chain.decode(np.frombuffer(bytes(data), np.uint8), shape)


def save_document(folder, document):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ("zarr.json" if document["zarr_format"] == 3 else ".zarray")).write_text(json.dumps(document))
    return str(folder)


def open_ours(path, mode="r+"):
    return zarr_gpu.open_array(str(path), mode=mode, device="cpu")


def sample(shape, dtype, seed=0):
    """Small values with runs, so that every compressor finds something."""
    count = int(np.prod(shape))
    values = np.random.default_rng(seed).integers(0, 100, count // 3 + 1).repeat(3)[:count].reshape(shape)
    return (values / 7 if np.dtype(dtype).kind in "fc" else values % 2 if dtype == "|b1" else values).astype(dtype)


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
