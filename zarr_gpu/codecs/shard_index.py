"""The index of a shard: an offset and a size for each chunk in it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from zarr_gpu.codecs.base import Size
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.reorder import permute
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Flags, Shape, Table

ENTRY_BYTES = 16
ABSENT = -1  # all ones on disk


@dataclass(frozen=True)
class ShardLevel:
    """A table has a row of (offset, size) per chunk, in the index's order. A shape is the chunks per shard."""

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

    def decode_index(self, data: Bytes, shape: Shape) -> Table:
        try:
            index = self.index_chain.decode(data, (*permute(shape, self.axes), 2))
        except CorruptChunkError as error:
            raise CorruptChunkError(f"shard index {error}") from error.__cause__
        table = index.astype(np.int64, order="C").reshape(math.prod(shape), 2)
        _refuse(table, ((table[:, 0] | table[:, 1]) < 0) & ((table[:, 0] & table[:, 1]) != ABSENT), "any shard")
        return table

    def encode_index(self, table: Table, shape: Shape) -> Bytes:
        return self.index_chain.encode(table.astype(np.uint64).reshape(*permute(shape, self.axes), 2))


def check_entries(table: Table, shard_bytes: int | Table, index_bytes: int = 0, index_at_start: bool = False) -> None:
    """Refuses rows of a decoded index that reach out of the shard or, if its size is given, into the index."""
    start, stop = (index_bytes, shard_bytes) if index_at_start else (0, shard_bytes - index_bytes)
    offsets, sizes = table[:, 0], table[:, 1]
    outside = (offsets < start) | (offsets > stop) | (sizes > stop - offsets)
    _refuse(table, outside & (offsets != ABSENT), "the shard's data")


def _refuse(table: Table, outside: Flags, place: str) -> None:
    if outside.any():
        offset, size = table[outside.argmax()].astype(np.uint64)
        raise CorruptChunkError(f"shard index puts {size} bytes at offset {offset}, outside {place}")
