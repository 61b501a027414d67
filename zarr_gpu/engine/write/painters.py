"""Where the host finds the new values of a stack of chunks."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.target import castable
from zarr_gpu.engine.write.chunks import ChunkEditor
from zarr_gpu.engine.write.encoded import Encoded
from zarr_gpu.engine.write.job import Job
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Shape, Table, Values

# Copying a smaller stack takes less of the interpreter's time than finding out that it need not be copied.
_IN_PLACE_BYTES = 256 * KiB


class Painter(ABC):
    def __init__(self, job: Job) -> None:
        self._job = job

    @abstractmethod
    def paint(self, rows: Table, stack: Values) -> None:
        """Writes the rows' new values into their chunks, and leaves the other items."""

    def paint_covered(self, rows: Table, stack: Values) -> Values:
        """Pads them too."""
        if (padded := self._job.needs_fill[rows]).any():
            stack[... if padded.all() else padded] = self._job.stored.metadata.fill
        self.paint(rows, stack)
        return stack

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> Encoded:
        stack = self.paint_covered(rows, editor.blank(len(rows), self._job.shape_of(rows[0])))
        return editor.encode(stack, self._job.inside[rows])

    def lasting(self, rows: Table) -> "Painter":
        """A painter of these rows that stays valid after their wave."""
        return self


class ValuePainter(Painter):
    """From a NumPy array of the plan's shape."""

    def __init__(self, job: Job, values: Values) -> None:
        super().__init__(job)
        self._copier, self._values = PieceCopier(job.plan, values), values
        self._may_hold_chunks = self._copier.may_hold_chunks(job.stored.metadata.dtype)
        self._is_constant = not any(values.strides) and job.stored.layout.grid.is_regular
        self._constants: dict[Shape, Bytes | None] = {}  # by a chunk's extent inside the array

    def paint(self, rows: Table, stack: Values) -> None:
        self._copier.scatter(rows, stack)

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> Encoded:
        # The edges make up to 2 ** rank kinds of chunk, which are kept only if they are small.
        if self._is_constant and (self._job.stack_rows() > 1 or not self._job.needs_fill[rows].any()):
            return self._encode_constant(rows, editor)
        stack = self._in_place(rows)
        return super().encode_covered(rows, editor) if stack is None else editor.encode(stack, self._job.inside[rows])

    def _encode_constant(self, rows: Table, editor: ChunkEditor) -> Encoded:
        """One value makes the same bytes of all chunks that are alike."""
        kinds = list(map(tuple, self._job.inside[rows].tolist()))
        for at, kind in enumerate(kinds):
            if kind not in self._constants:
                encoded = super().encode_covered(rows[at : at + 1], editor)
                self._constants[kind] = encoded.data if encoded.parts else None
        return Encoded.of([self._constants[kind] for kind in kinds])

    def _in_place(self, rows: Table) -> Values | None:
        """The part of the values that is, byte for byte, the stack, if any is."""
        job, first = self._job, rows.item(0)
        if not self._may_hold_chunks or job.chunk_bytes[first] * len(rows) < _IN_PLACE_BYTES:
            return None
        shape, chain = job.shape_of(first), job.stored.layout.chain
        if job.needs_fill[rows].any() or (place := self._copier.place_of(first, shape, chain.axes)) is None:
            return None
        if len(rows) > 1 and (np.diff(job.plan.target[rows] @ self._values.strides) != len(place)).any():
            return None
        memory = as_strided(place, (len(rows), len(place)), (len(place), 1), writeable=False)
        return chain.stacked(memory.view(self._values.dtype), shape)


class FieldPainter(Painter):
    """From an array for each of some record fields."""

    def __init__(self, job: Job, fields: dict[str, Values]) -> None:
        super().__init__(job)
        self._copiers = {name: PieceCopier(job.plan, values) for name, values in fields.items()}

    def paint(self, rows: Table, stack: Values) -> None:
        for name, copier in self._copiers.items():
            copier.scatter(rows, stack[name])


class ImagePainter(Painter):
    """From images: chunks that the device scattered values into, each a stack of one. Other items are undefined."""

    def __init__(self, job: Job, images: dict[int, Values]) -> None:
        super().__init__(job)
        self._images = images
        self._marker = PieceCopier(job.plan, np.broadcast_to(True, job.plan.shape))

    def paint(self, rows: Table, stack: Values) -> None:
        written: Values | bool = True
        if self._job.needs_fill[rows].any():
            written = np.zeros_like(stack, bool)
            self._marker.scatter(rows, written)
        with np.errstate(all="ignore"):
            np.copyto(stack, castable(self._stack_of(rows), stack.dtype), "unsafe", written)

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> Encoded:
        if self._images[rows.item(0)].dtype != self._job.stored.metadata.dtype or self._job.needs_fill[rows].any():
            return super().encode_covered(rows, editor)
        return editor.encode(self._stack_of(rows), self._job.inside[rows])

    def _stack_of(self, rows: Table) -> Values:
        images = [self._images[row] for row in rows.tolist()]
        if len(images) == 1:
            return images[0]
        flat = np.empty((len(images), images[0].size), images[0].dtype)
        return np.concatenate(images, out=self._job.stored.layout.chain.stacked(flat, images[0].shape[1:]))

    def lasting(self, rows: Table) -> Painter:
        return ImagePainter(self._job, {row: self._images[row].copy("K") for row in rows.tolist()})
