"""Shards assembled from the specification, and the device's reading of their indexes."""

import numcodecs
import numpy as np

from tests.decoders.harness import fetch, place
from zarr_gpu.codecs.base import Form, Source
from zarr_gpu.codecs.chain import bind_chain
from zarr_gpu.codecs.shard_index import ShardLevel, chunk_rows
from zarr_gpu.metadata.model import CodecSpec

NO_CHUNK = 2**64 - 1


def level_of(at_start, big_endian, has_crc32c):
    specs = [CodecSpec("bytes", {"endian": "big" if big_endian else "little"})] + [CodecSpec("crc32c")] * has_crc32c
    return ShardLevel((0,), at_start, bind_chain(specs, Source(Form.array(np.dtype("u8"), (1, 2)), np.uint64(0), 3)))


def shard_of(level, chunks, changes=()):
    """None is an absent chunk. `changes` maps entries to the (offset, size) that the index is to claim."""
    big_endian, has_crc32c = level.index_format
    sizes = [len(chunk or b"") for chunk in chunks]
    offsets = np.cumsum([level.index_at_start * (16 * len(chunks) + 4 * has_crc32c), *sizes]).tolist()
    entries = {i: (NO_CHUNK,) * 2 if chunk is None else (offsets[i], sizes[i]) for i, chunk in enumerate(chunks)}
    index = np.array(list((entries | dict(changes)).values()), ">u8" if big_endian else "<u8").tobytes()
    index = bytes(numcodecs.CRC32C().encode(index)) if has_crc32c else index
    data = b"".join(chunk or b"" for chunk in chunks)
    return index + data if level.index_at_start else data + index


def look_up(work, level, shards, entry_counts, wanted, bound):
    """`wanted` lists (shard, entry)."""
    shard, entry = np.array(wanted, np.int64).reshape(-1, 2).T
    rows = chunk_rows(
        work, level, place(work, shards), np.array(entry_counts), shard, entry, np.full_like(shard, bound)
    )
    return fetch(work, rows)
