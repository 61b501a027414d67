"""Seeded arrays of many small chunks in every arrangement, and the stores that hold them."""

import json

import numpy as np

import zarr_gpu as zg
from tests.layouts import codec
from tests.reading.arrays import BLOSC, BYTES, CRC32C, GZIP, ZSTD, shard_of
from zarr_gpu.stores.base import Store

DTYPES = ["bool", "uint8", "int16", "uint16", "float32", "int64", "complex64"]
V2_COMPRESSORS = [None, {"id": "zstd", "level": 1}, {"id": "zlib", "level": 1}, {"id": "blosc", "cname": "lz4"}]


class SlowStore(zg.LocalStore):
    """Is treated as an object store is, and like one it holds nothing still for a read."""

    concurrency, gap_bytes = 3, 40
    snapshot = Store.snapshot


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_document(rng):
    """The name and the text of an array's document."""
    rank, dtype = int(rng.integers(1, 4)), np.dtype(pick(rng, DTYPES))
    chunks = rng.integers(1, (40, 7, 4)[rank - 1], rank)
    shape = rng.integers(1, chunks * (60, 11, 6)[rank - 1] + 1)
    fill = np.array(rng.integers(3)).astype(dtype).item()
    document = {"shape": shape.tolist(), "fill_value": [fill.real, 0] if dtype.kind == "c" else fill}
    if rng.random() < 0.15:
        document |= {"zarr_format": 2, "chunks": chunks.tolist(), "order": pick(rng, "CF"), "filters": None}
        document |= {"dtype": dtype.newbyteorder(pick(rng, "<>")).str, "compressor": pick(rng, V2_COMPRESSORS)}
        return ".zarray", json.dumps(document)
    document |= {"zarr_format": 3, "node_type": "array", "data_type": dtype.name}
    document |= {"chunk_key_encoding": {"name": "default"}, **_grid_and_codecs(rng, shape, chunks)}
    return "zarr.json", json.dumps(document)


def _grid_and_codecs(rng, shape, lengths):
    is_rectilinear, rank = rng.random() < 0.2, len(shape)
    codecs = [codec("transpose", order=rng.permutation(rank).tolist())] * int(rng.integers(2))
    codecs += [codec("bytes", endian=pick(rng, ["little", "little", "big"]))]
    codecs += pick(rng, [[], [ZSTD], [ZSTD, CRC32C], [BLOSC], [CRC32C], [GZIP]])
    unit = np.ones(rank, int)
    for _ in range(pick(rng, [0, 1] if is_rectilinear else [0, 1, 1, 1, 2])):
        index = {"index_location": pick(rng, ["start", "end"]), "index_codecs": pick(rng, [[BYTES], [BYTES, CRC32C]])}
        codecs, unit = [shard_of(lengths.tolist(), *codecs, **index)], lengths
        lengths = lengths * rng.integers(1, (13, 6, 4)[rank - 1], rank)
        if not is_rectilinear and rng.random() < 0.3:
            order = rng.permutation(rank)
            codecs, lengths = [codec("transpose", order=order.tolist()), *codecs], lengths[order.argsort()]
    if not is_rectilinear:
        return {"chunk_grid": codec("regular", chunk_shape=lengths.tolist()), "codecs": codecs}
    edges = [_edges(rng, *axis) for axis in zip(shape, unit, lengths, strict=True)]
    return {"chunk_grid": codec("rectilinear", kind="inline", chunk_shapes=edges), "codecs": codecs}


def _edges(rng, size, unit, longest):
    edges = unit * rng.integers(1, longest // unit + 2, size)
    return edges[: edges.cumsum().searchsorted(size) + 1].tolist()
