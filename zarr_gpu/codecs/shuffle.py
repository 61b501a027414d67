"""The byte shuffle of HDF5 and numcodecs. As in HDF5, bytes after the last whole element stay in place."""

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Size, Source, as_bytes
from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_CHUNK_BYTES
from zarr_gpu.tables import Bytes, Values

# NumPy copies along the target's last axis, which is slow if that is a few bytes long.
MAX_COLUMN_COPIES = 16


class Shuffle(Codec):
    def configure(self, settings: Settings, source: Source) -> None:
        item_bytes = 1 if source.fill.dtype.hasobject else source.fill.dtype.itemsize
        # netCDF-C writes 0 and shuffles by the item size.
        self._given = settings.integer("elementsize", 0, MAX_CHUNK_BYTES, 4 if source.format == 2 else item_bytes)
        self._element_bytes = settings.keep("elementsize", self._given or item_bytes)

    def encoded_bytes(self, decoded_bytes: Size) -> Size:
        return decoded_bytes

    def check_writable(self, form: Form) -> None:
        if not self._given:
            raise MetadataError("elementsize 0 means no shuffle to some readers; give the item size")
        if (form.size or 0) % self._element_bytes:
            raise MetadataError(f"elementsize {self._element_bytes} does not divide a chunk of {form.size} bytes")

    def encode(self, values: Values) -> Values:
        data = as_bytes(values)
        return _transpose(data, len(data) // self._element_bytes, self._element_bytes, None)

    def encode_many(self, batch: ChunkBatch, form: Form) -> ChunkBatch:
        if form.size is None:
            return super().encode_many(batch, form)
        shuffled = _transpose(batch.rows(), form.size // self._element_bytes, self._element_bytes, None)
        return ChunkBatch.split(shuffled, len(shuffled))

    def decode(self, values: Values, form: Form, out: Bytes | None) -> Values:
        data = as_bytes(values)
        return _transpose(data, self._element_bytes, len(data) // self._element_bytes, out)

    def decode_many(self, batch: ChunkBatch, encoded: Form, form: Form, out: Bytes) -> ChunkBatch | None:
        if form.size is None:
            return None
        _transpose(batch.rows(), self._element_bytes, form.size // self._element_bytes, out)
        return ChunkBatch.split(out, len(out))


def _transpose(data: Bytes, rows: int, columns: int, out: Bytes | None) -> Bytes:
    """Along the last axis."""
    out = np.empty(data.shape, BYTE) if out is None else out
    chunks, whole = data.shape[:-1], rows * columns
    source = data[..., :whole].reshape(*chunks, rows, columns)
    target = out[..., :whole].reshape(*chunks, columns, rows).mT
    if rows <= MAX_COLUMN_COPIES:
        for row in range(rows):
            target[..., row, :] = source[..., row, :]
    else:
        target[...] = source
    out[..., whole:] = data[..., whole:]
    return out
