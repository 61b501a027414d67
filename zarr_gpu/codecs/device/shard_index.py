"""Finds chunks in shards that are on the device, without bringing their indexes to the host."""

import ctypes

import numpy as np

from zarr_gpu.codecs.device.crc32c import Crc32cDecoder
from zarr_gpu.codecs.device.steps import Step, launch_threads, open_view, step_program, words
from zarr_gpu.codecs.shard_index import ShardLevel
from zarr_gpu.cuda.workspace import BatchArgument, DeviceBatch, Workspace
from zarr_gpu.tables import Table


class Indexes(ctypes.Structure):
    _fields_ = (("step", Step), *words("shard_statuses", "at_start"))


class Lookup(ctypes.Structure):
    _fields_ = (
        ("indexes", Step),
        *words("shards", "entries", "bounds"),
        ("chunks", BatchArgument),
        ("at_start", ctypes.c_bool),
        ("big_endian", ctypes.c_bool),
    )


_PROGRAM = step_program("shard_index.cu")
_FIND_INDEXES = _PROGRAM.kernel("find_indexes", Indexes)
_LOOK_UP_CHUNKS = _PROGRAM.kernel("look_up_chunks", Lookup)


def chunk_rows(
    work: Workspace,
    level: ShardLevel,
    shards: DeviceBatch,
    entry_counts: Table,
    shard: Table,
    entry: Table,
    bounds: Table,
) -> DeviceBatch:
    """A row for each wanted chunk, which is entry `entry[i]` of shard `shard[i]`.

    It is MISSING if the shard or the chunk is, and REJECTED for a damaged index or a size past `bounds[i]`.
    `level.index_format` must not be None. Takes 44 bytes a chunk and 40 a shard, in six allocations.
    """
    assert level.index_format is not None
    big_endian, has_crc32c = level.index_format
    count = len(shard)
    table = work.allocate(20 * count)
    chunks = DeviceBatch(count, table, table + 8 * count, table + 16 * count, bounds)
    if count:
        indexes = _find_indexes(work, level, shards, level.index_bytes(entry_counts), has_crc32c)
        wanted = work.upload(np.stack([shard, entry, bounds], dtype=np.int64))
        fields = {"shards": wanted, "entries": wanted + 8 * count, "bounds": wanted + 16 * count}
        fields |= {"at_start": level.index_at_start, "big_endian": big_endian}
        launch_threads(work, _LOOK_UP_CHUNKS, count, indexes=indexes, chunks=chunks.argument, **fields)
    return chunks


def _find_indexes(
    work: Workspace, level: ShardLevel, shards: DeviceBatch, index_bytes: Table, has_crc32c: bool
) -> Step:
    """The step from shards to their indexes. It has statuses of its own, so that `shards` is left as it is."""
    own = DeviceBatch(shards.count, shards.addresses, shards.sizes, work.allocate(4 * shards.count), shards.bounds)
    step = open_view(work, own, index_bytes)
    fields = {"shard_statuses": shards.statuses, "at_start": level.index_at_start}
    launch_threads(work, _FIND_INDEXES, shards.count, step=step, **fields)
    if has_crc32c:
        Crc32cDecoder().decode(work, step.results(index_bytes), index_bytes)
    return step
