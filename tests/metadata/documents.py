"""Small documents, and stores that hold them."""

import json

import tensorstore

import zarr_gpu

V2 = {
    "zarr_format": 2,
    "shape": [4],
    "chunks": [2],
    "dtype": "<i2",
    "fill_value": 0,
    "order": "C",
    "compressor": None,
    "filters": None,
}
V3 = {
    "zarr_format": 3,
    "node_type": "array",
    "shape": [4],
    "data_type": "int16",
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2]}},
    "chunk_key_encoding": {"name": "default"},
    "fill_value": 0,
    "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
}
N5 = {"dimensions": [4, 3], "blockSize": [2, 2], "dataType": "int16", "compression": {"type": "raw"}}


def store_of(documents):
    return {key: json.dumps(document).encode() for key, document in documents.items()}


def open_v2(**fields):
    return zarr_gpu.open_array(store_of({".zarray": V2 | fields}))


def open_v3(**fields):
    return zarr_gpu.open_array(store_of({"zarr.json": V3 | fields}))


def named(name, **configuration):
    return {"name": name, "configuration": configuration}


def regular(*lengths):
    return named("regular", chunk_shape=list(lengths))


def rectilinear(*axes):
    return named("rectilinear", kind="inline", chunk_shapes=list(axes))


def in_tensorstore(path, zarr_format, **keywords):
    driver = {2: "zarr", 3: "zarr3", "n5": "n5"}[zarr_format]
    return tensorstore.open({"driver": driver, "kvstore": f"file://{path}/"}, **keywords).result()
