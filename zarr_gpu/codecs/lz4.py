"""numcodecs' LZ4: the decoded size in four bytes, then one block."""

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes, require, wrap
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Values

HEADER_BYTES = 4
# Each further byte of a match's length adds at most this.
MAX_RATIO = 255


class Lz4(Codec):
    max_bytes = 0x7E000000

    def configure(self, settings: Settings, source: Source) -> None:
        self._lz4 = require("numcodecs.lz4")
        settings.ignore_unknown()
        self._acceleration = settings.integer("acceleration", -(1 << 31), (1 << 31) - 1, 1)

    def encoded_bound(self, decoded_bytes: Size) -> Size:
        return HEADER_BYTES + decoded_bytes + decoded_bytes // 255 + 16

    def encode(self, values: Values) -> Values:
        return wrap(self._lz4.compress(as_bytes(values), self._acceleration))

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        return ChunkBatch.join(self._lz4.compress(chunk, self._acceleration) for chunk in batch.views())

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        size = int.from_bytes(data[:HEADER_BYTES].data, "little")
        if not 0 < size <= MAX_RATIO * (len(data) - HEADER_BYTES):
            raise CorruptChunkError(f"declares {size} bytes, which a chunk of {len(data)} cannot hold")
        form.check_size(size)
        out = np.empty(size, BYTE) if out is None else out
        self._lz4.decompress(data, out)
        return out

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        if batch.sizes.min() <= HEADER_BYTES or (batch.words(batch.offsets) != form.size).any():
            return None
        return batch.mapped(self._lz4.decompress, out)


def decode_block(block: Bytes, size: int) -> Bytes:
    """A bare block, inside another format. The caller has checked `size`."""
    return wrap(require("numcodecs.lz4").decompress(size.to_bytes(HEADER_BYTES, "little") + block.tobytes()))
