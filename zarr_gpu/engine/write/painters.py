"""Where the host finds the new values of a chunk."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.write.casts import may_saturate, saturated
from zarr_gpu.engine.write.chunks import ChunkEditor, arranged
from zarr_gpu.engine.write.job import Job
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Table, Values

# Copying a smaller chunk takes less of the interpreter's time than finding out that it need not be copied.
_IN_PLACE_BYTES = 256 * KiB


class Painter(ABC):
    def __init__(self, job: Job) -> None:
        self._job = job

    @abstractmethod
    def paint(self, row: int, chunk: Values) -> None:
        """Writes the row's new values into `chunk`, and leaves its other items."""

    def covered_chunk(self, row: int, editor: ChunkEditor) -> Values:
        chunk = editor.blank(self._job.shape_of(row), filled=self._job.needs_fill[row])
        self.paint(row, chunk)
        return chunk

    def lasting(self, rows: Table) -> "Painter":
        """A painter of these rows that stays valid after their wave."""
        return self

    def _paint_image(self, row: int, chunk: Values, image: Values) -> None:
        """`image` is a chunk of another type that has the row's new values in their places."""
        written: Values | bool = True
        if self._job.needs_fill[row]:
            written = np.zeros_like(chunk, bool)
            self._marker.scatter(row, written)
        with np.errstate(all="ignore"):
            np.copyto(chunk, saturated(image, chunk.dtype), "unsafe", written)

    @cached_property
    def _marker(self) -> PieceCopier:
        return PieceCopier(self._job.plan, np.broadcast_to(True, self._job.plan.shape))


class ValuePainter(Painter):
    """From a NumPy array of the plan's shape."""

    def __init__(self, job: Job, values: Values) -> None:
        super().__init__(job)
        self._copier, self._dtype = PieceCopier(job.plan, values), values.dtype
        self._may_hold_chunks = self._copier.may_hold_chunks(job.stored.metadata.dtype)

    def paint(self, row: int, chunk: Values) -> None:
        if self._dtype == chunk.dtype:
            return self._copier.scatter(row, chunk)
        if may_saturate(self._dtype, chunk.dtype):
            self._copier.scatter(row, image := np.zeros_like(chunk, self._dtype))
            return self._paint_image(row, chunk, image)
        with np.errstate(all="ignore"):  # a warning that is made an error must not end the write half-way
            self._copier.scatter(row, chunk)

    def covered_chunk(self, row: int, editor: ChunkEditor) -> Values:
        job = self._job
        if self._may_hold_chunks and job.chunk_bytes[row] >= _IN_PLACE_BYTES and not job.needs_fill[row]:
            shape, axes, dtype = job.shape_of(row), job.stored.layout.chain.axes, job.stored.metadata.dtype
            place = self._copier.place_of(row, shape, axes)
            if place is not None:
                return arranged(place.view(dtype), shape, axes)
        return super().covered_chunk(row, editor)


class FieldPainter(Painter):
    """From an array for each of some record fields."""

    def __init__(self, job: Job, fields: dict[str, Values]) -> None:
        super().__init__(job)
        self._copiers = {name: PieceCopier(job.plan, values) for name, values in fields.items()}

    def paint(self, row: int, chunk: Values) -> None:
        with np.errstate(all="ignore"):
            for name, copier in self._copiers.items():
                copier.scatter(row, chunk[name])


class ImagePainter(Painter):
    """From images: chunks that the device scattered values into. Their other items are undefined."""

    def __init__(self, job: Job, images: dict[int, Values]) -> None:
        super().__init__(job)
        self._images = images

    def paint(self, row: int, chunk: Values) -> None:
        self._paint_image(row, chunk, self._images[row])

    def covered_chunk(self, row: int, editor: ChunkEditor) -> Values:
        image = self._images[row]
        if image.dtype == self._job.stored.metadata.dtype and not self._job.needs_fill[row]:
            return image
        return super().covered_chunk(row, editor)

    def lasting(self, rows: Table) -> Painter:
        return ImagePainter(self._job, {row: self._images[row].copy("K") for row in rows.tolist()})
