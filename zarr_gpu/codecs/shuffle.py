"""The byte shuffle of HDF5 and numcodecs, and the device's byte and bit shuffles, which Blosc uses too.

As in HDF5, bytes after the last whole element stay in place.
"""

import ctypes
from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.base import BYTE, Codec, Form, Source, as_bytes
from zarr_gpu.codecs.batch import ChunkBatch, Size
from zarr_gpu.codecs.device_decoding import (
    SIZES_PROGRAM,
    STEP_BYTES,
    StageDecoder,
    Step,
    launch_parts,
    open_step,
    size_targets,
    step_program,
)
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.cuda.program import words
from zarr_gpu.cuda.workspace import ALLOCATION_BYTES, DeviceBatch, Workspace
from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_CHUNK_BYTES
from zarr_gpu.tables import Bytes, Table, Values

# NumPy copies along the target's last axis, which is slow if that is a few bytes long.
MAX_COLUMN_COPIES = 16
NO_SHUFFLE, BYTE_SHUFFLE, BIT_SHUFFLE = range(3)
# Each block is shuffled by itself. A `block_bytes` of zero makes the row one block.
LAYOUT = np.dtype([("block_bytes", "u8"), ("item_bytes", "u4"), ("kind", "u4")])
# One GPU thread moves eight items, so larger ones are left to the host.
MAX_ITEM_BYTES = 4096


class Shuffling(ctypes.Structure):
    _fields_ = (("step", Step), *words("layouts", "layout_stride"))


SHUFFLE_PROGRAM = step_program("shuffle_layout.cu", "shuffle.cu")
_SHUFFLE_ROWS = SHUFFLE_PROGRAM.kernel("shuffle_rows", Shuffling)
_UNSHUFFLE_ROWS = SHUFFLE_PROGRAM.kernel("unshuffle_rows", Shuffling)


class Shuffle(Codec):
    def configure(self, settings: Settings, source: Source) -> None:
        item_bytes = 1 if source.fill.dtype.hasobject else source.fill.dtype.itemsize
        # netCDF-C writes 0 and shuffles by the item size.
        self._given = settings.integer("elementsize", 0, MAX_CHUNK_BYTES, 4 if source.format == 2 else item_bytes)
        self._element_bytes = settings.keep("elementsize", self._given or item_bytes)
        self.decodes_to_itself = self._element_bytes <= 1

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

    def device_decoder(self, trusted: bool) -> StageDecoder | None:
        return ShuffleDecoder(self._element_bytes) if self._element_bytes <= MAX_ITEM_BYTES else None


def _transpose(data: Bytes, rows: int, columns: int, out: Bytes | None) -> Bytes:
    """Transpose the matrix of bytes that lies along the last axis."""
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


def rearrange(work: Workspace, step: Step, layouts: int, *, forward: bool, per_row: bool = False) -> None:
    """Shuffle each valid row into its target, which has room for it, or undo that.

    `layouts` is the device address of a `LAYOUT`, or of one `per_row`. Rows of NO_SHUFFLE are not written.
    """
    launch_parts(work, _SHUFFLE_ROWS if forward else _UNSHUFFLE_ROWS, step, layouts=layouts, layout_stride=per_row)


@dataclass(frozen=True)
class ShuffleDecoder:
    item_bytes: int
    programs = (SIZES_PROGRAM, SHUFFLE_PROGRAM)

    def scratch_bytes(self, capacities: Table) -> Table:
        return capacities + (STEP_BYTES + ALLOCATION_BYTES + LAYOUT.itemsize)

    def decode(self, work: Workspace, rows: DeviceBatch, capacities: Table) -> DeviceBatch:
        step = open_step(work, rows, capacities)
        size_targets(work, step)
        rearrange(work, step, work.upload(np.array([(0, self.item_bytes, BYTE_SHUFFLE)], LAYOUT)), forward=False)
        return step.results(capacities)
