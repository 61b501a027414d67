"""Where the chunks go that the host decodes."""

import numpy as np

from zarr_gpu.engine.host_gather import PieceCopier
from zarr_gpu.engine.job import Job
from zarr_gpu.engine.sharing import SharedJob
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.tables import Bytes, Shape, Table, Values


class Sink:
    """Takes the chunks of one job, from several threads. Their memory is reused when a call returns."""

    def place_of(self, row: int, shape: Shape) -> Bytes | None:
        """Memory that the chunk is to be decoded straight into, instead of being handed to `take`."""
        return None

    def take(self, row: int, chunk: Values) -> None:
        pass

    def take_many(self, rows: Table, chunks: Values) -> None:
        for slot, row in enumerate(rows.tolist()):
            self.take(row, chunks[slot, ...])

    def absent(self, rows: Table) -> None:
        pass

    def tolerates(self, row: int, damage: CorruptChunkError) -> bool:
        return False


class ResultSink(Sink):
    """Gathers into a NumPy result."""

    def __init__(self, job: Job) -> None:
        self._chain, self._field = job.stored.layout.chain, job.field
        self._fill = self._selected(job.stored.metadata.fill)
        self._copier = PieceCopier(job.plan, job.target.values, job.target)
        self._may_be_direct = job.field is None and self._copier.may_hold_chunks(self._chain.stored_dtype)

    def _selected(self, values: Values) -> Values:
        return values if self._field is None else values[self._field]

    def place_of(self, row: int, shape: Shape) -> Bytes | None:
        return self._copier.place_of(row, shape, self._chain.axes) if self._may_be_direct else None

    def take(self, row: int, chunk: Values) -> None:
        self._copier.gather(row, self._selected(chunk))

    def take_many(self, rows: Table, chunks: Values) -> None:
        self._copier.gather_many(rows, self._selected(chunks))

    def absent(self, rows: Table) -> None:
        self._copier.fill(rows, self._fill)


class SharedSink(Sink):
    """Gathers each chunk into all the results that want it."""

    def __init__(self, job: SharedJob) -> None:
        self._takers: list[list[tuple[ResultSink, int]]] = [[] for _ in job.plan.chunks]
        for outlet, rows in job.outlets:
            sink = ResultSink(outlet)
            for own_row, row in enumerate(rows.tolist()):
                self._takers[row].append((sink, own_row))

    def take(self, row: int, chunk: Values) -> None:
        for sink, own_row in self._takers[row]:
            sink.take(own_row, chunk)

    def absent(self, rows: Table) -> None:
        for row in rows.tolist():
            for sink, own_row in self._takers[row]:
                sink.absent(np.array([own_row]))


def sink_for(job: Job) -> Sink:
    return SharedSink(job) if isinstance(job, SharedJob) else ResultSink(job)
