"""The index of a shard: an offset and a size for each chunk in it.

`ShardLevel` decodes and encodes one on the host. `chunk_rows` finds chunks in shards that are on the device, without
bringing their indexes to the host.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.codecs.batch import Size
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.device_decoding import StageDecoder, Step, launch_threads, open_view, step_program
from zarr_gpu.codecs.reorder import permute
from zarr_gpu.cuda.program import words
from zarr_gpu.cuda.workspace import BatchArgument, DeviceBatch, Workspace
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Flags, Shape, Table

ENTRY_BYTES = 16
ABSENT = -1  # all ones on disk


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


LOOKUP_PROGRAM = step_program("shard_index.cu")
_FIND_INDEXES = LOOKUP_PROGRAM.kernel("find_indexes", Indexes)
_LOOK_UP_CHUNKS = LOOKUP_PROGRAM.kernel("look_up_chunks", Lookup)


@dataclass(frozen=True)
class ShardLevel:
    """The index of the shards at one level of nesting.

    A table has a row of (offset, size) for each chunk, in the index's order. A shape counts the chunks of a shard.
    """

    axes: Shape  # the array's axes, from slowest to fastest in the index
    index_at_start: bool
    index_chain: CodecChain

    def index_bytes(self, entries: Size) -> Size:
        size = entries * ENTRY_BYTES
        for stage in self.index_chain.stages:
            encoded = stage.encoded_bytes(size)
            assert encoded is not None
            size = encoded
        return size

    @cached_property
    def index_format(self) -> tuple[bool, bool] | None:
        """Whether it is big-endian and whether a crc32c follows it; None if its codecs do anything else."""
        chain = self.index_chain
        stages = [(stage.name, stage.configuration.get("location")) for stage in chain.stages]
        if chain.axes != tuple(sorted(chain.axes)) or stages not in ([], [("crc32c", "end")]):
            return None
        return chain.stored_dtype == np.dtype(">u8"), bool(stages)

    @cached_property
    def checksum_decoder(self) -> StageDecoder | None:
        """For an index that has an `index_format`: the device decoder of its crc32c, if it has one."""
        return self.index_chain.stages[0].device_decoder(False) if self.index_chain.stages else None

    def decode_index(self, data: Bytes, shape: Shape) -> Table:
        try:
            index = self.index_chain.decode(data, (*permute(shape, self.axes), 2))
        except CorruptChunkError as error:
            raise CorruptChunkError(f"shard index {error}") from error.__cause__
        table = index.astype(np.int64, order="C").reshape(math.prod(shape), 2)
        _reject(table, ((table[:, 0] | table[:, 1]) < 0) & ((table[:, 0] & table[:, 1]) != ABSENT), "any shard")
        return table

    def encode_index(self, table: Table, shape: Shape) -> Bytes:
        return self.index_chain.encode(table.astype(np.uint64).reshape(*permute(shape, self.axes), 2))


def check_entries(table: Table, shard_bytes: int | Table, index_bytes: int = 0, index_at_start: bool = False) -> None:
    """Raise for rows of a decoded index that reach out of the shard or, if its size is given, into the index."""
    start, stop = (index_bytes, shard_bytes) if index_at_start else (0, shard_bytes - index_bytes)
    offsets, sizes = table[:, 0], table[:, 1]
    outside = (offsets < start) | (offsets > stop) | (sizes > stop - offsets)
    _reject(table, outside & (offsets != ABSENT), "the shard's data")


def _reject(table: Table, outside: Flags, place: str) -> None:
    if outside.any():
        offset, size = table[outside.argmax()].astype(np.uint64)
        raise CorruptChunkError(f"shard index puts {size} bytes at offset {offset}, outside {place}")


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
    big_endian, _ = level.index_format
    count = len(shard)
    table = work.allocate(20 * count)
    chunks = DeviceBatch(count, table, table + 8 * count, table + 16 * count, bounds)
    if count:
        indexes = _find_indexes(work, level, shards, level.index_bytes(entry_counts))
        wanted = work.upload(np.stack([shard, entry, bounds], dtype=np.int64))
        fields = {"shards": wanted, "entries": wanted + 8 * count, "bounds": wanted + 16 * count}
        fields |= {"at_start": level.index_at_start, "big_endian": big_endian}
        launch_threads(work, _LOOK_UP_CHUNKS, count, indexes=indexes, chunks=chunks.argument, **fields)
    return chunks


def _find_indexes(work: Workspace, level: ShardLevel, shards: DeviceBatch, index_bytes: Table) -> Step:
    """The step from shards to their indexes. It has statuses of its own, so that `shards` is left as it is."""
    own = DeviceBatch(shards.count, shards.addresses, shards.sizes, work.allocate(4 * shards.count), shards.bounds)
    step = open_view(work, own, index_bytes)
    fields = {"shard_statuses": shards.statuses, "at_start": level.index_at_start}
    launch_threads(work, _FIND_INDEXES, shards.count, step=step, **fields)
    if level.checksum_decoder is not None:
        level.checksum_decoder.decode(work, step.results(index_bytes), index_bytes)
    return step
