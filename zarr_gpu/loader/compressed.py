"""Sparse matrices as AnnData stores them: a group with the arrays `data`, `indices` and `indptr`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.read import read_jobs
from zarr_gpu.errors import CorruptChunkError, MetadataError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.loader.arguments import MAX_POSITION
from zarr_gpu.loader.cast import Conversion
from zarr_gpu.loader.moving import SparseRows, first_outside
from zarr_gpu.loader.requests import Destination, Reading, Request
from zarr_gpu.loader.sources import Runs, Source, by_source, runs_of
from zarr_gpu.metadata.fields import as_shape
from zarr_gpu.tables import Shape, Table, offsets_of


def is_sparse(group: Group) -> bool:
    return group.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


@dataclass(frozen=True, eq=False)
class Compressed:
    """A CSR matrix, or the transpose of a CSC one."""

    name: str
    shape: Shape
    is_transposed: bool
    data: Source
    indices: Source
    indptr: Source

    @classmethod
    def open(cls, group: Group) -> "Compressed":
        attributes, name = group.attrs, group._place.name
        encoding = attributes.get("encoding-type")
        if not is_sparse(group):
            raise MetadataError(f'{name}: "encoding-type" must be "csr_matrix" or "csc_matrix", not {encoding!r:.80}')
        try:
            shape = as_shape(attributes.get("shape"), "shape")
        except MetadataError as error:
            raise MetadataError(f"{name}: {error}") from None
        is_transposed, arrays = encoding == "csc_matrix", [*map(group.get_array, ("data", "indices", "indptr"))]
        check_finished(arrays)
        return cls(name, shape[::-1] if is_transposed else shape, is_transposed, *map(Source, arrays))

    @classmethod
    def holding(cls, matrix: Any, device: str, conversion: Conversion) -> "Compressed":
        """A copy of a SciPy matrix."""
        csr = matrix.tocsr()
        indices, indptr = Source.holding(csr.indices, device), Source.holding(csr.indptr, device)
        return cls("a SciPy matrix", csr.shape, False, Source.holding(csr.data, device, conversion), indices, indptr)

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or max(self.shape) > MAX_POSITION:
            raise MetadataError(f"{self.name}: a sparse matrix cannot have the shape {self.shape}")
        shapes = self.data.shape, self.indices.shape, self.indptr.shape
        if len(shapes[0]) != 1 or shapes[1:] != (shapes[0], (self.shape[0] + 1,)):
            wanted = f"(n,), (n,) and ({self.shape[0] + 1},)"
            raise MetadataError(f"{self.name}: data, indices and indptr have the shapes {shapes}, not {wanted}")
        if not {self.indices.dtype.kind, self.indptr.dtype.kind} <= {"i", "u"} or not Gpu.holds(self.data.dtype):
            raise MetadataError(f"{self.name}: indices and indptr must hold integers, and data numbers")
        scaling = self.data.conversion.scaling
        if scaling is not None and (scaling.ndim > 1 or scaling[1]):
            raise ValueError(f"{self.name}: a sparse matrix takes one scale and no offset, so that its zeros stay")

    def converted(self, conversion: Conversion) -> "Compressed":
        return replace(self, data=self.data.converted(conversion))

    def line_entries(self) -> Table:
        """How many each row has."""
        whole = Runs(np.array([0]), np.array(self.shape[:1]), np.array([0]))
        return np.diff(_find_entries([(self, np.array([0]))], whole)[0])


def sparse_rows(matrices: Sequence[Compressed], starts: Table, rows: Table) -> Request:
    """Rows of matrices that lie end to end from `starts`, as `SparseRows`."""
    like = matrices[0]

    def start(destination: Destination) -> Reading:
        owner, runs = runs_of(starts, rows.reshape(-1))
        groups = [(matrices[number], chosen) for number, chosen in by_source(owner)]
        indptr, entries = _find_entries(groups, runs)
        is_narrow = all(np.can_cast(matrix.indices.dtype, np.int32) for matrix, _ in groups)
        data, indices = (
            destination.empty((int(indptr[-1]),), dtype, like.data.device)
            for dtype in (like.data.dtype, np.dtype(np.int32 if is_narrow else np.int64))
        )
        jobs = [matrix.data.runs_job(entries.take(chosen), data) for matrix, chosen in groups]
        jobs += [matrix.indices.runs_job(entries.take(chosen), indices) for matrix, chosen in groups]

        def result() -> SparseRows:
            if (place := first_outside(indices, like.shape[1])) is not None:
                run = entries.target.searchsorted(place, "right") - 1
                name, entry = matrices[owner[run]].name, entries.start[run] + place - entries.target[run]
                raise CorruptChunkError(f"{name}: indices[{entry}] is not from 0 to {like.shape[1] - 1}")
            return SparseRows(data, indices, indptr, (*rows.shape, like.shape[1]))

        return Reading(jobs, result)

    return Request(like.data.device, start)


def _find_entries(groups: list[tuple[Compressed, Table]], runs: Runs) -> tuple[Table, Runs]:
    """The indptr of the result, and the run of entries for each run of rows."""
    fenced = Runs(runs.start, runs.length + 1, offsets_of(runs.length + 1))
    pointers, first, last = np.empty(fenced.length.sum(), np.int64), fenced.target, fenced.target + runs.length
    read_jobs([matrix.indptr.runs_job(fenced.take(chosen), pointers) for matrix, chosen in groups])
    falls = np.append(pointers[1:] < pointers[:-1], False)
    falls[last] = False
    damaged = np.logical_or.reduceat(falls, first) | (pointers[first] < 0)
    for matrix, chosen in groups:
        if damaged[chosen].any() or pointers[last[chosen]].max() > matrix.data.shape[0]:
            raise CorruptChunkError(f"{matrix.name}: indptr does not rise within 0 to {matrix.data.shape[0]}")
    lengths = pointers[last] - pointers[first]
    if lengths.sum(dtype=float) > MAX_POSITION:
        raise MemoryError(f"{groups[0][0].name}: these rows have more than {MAX_POSITION} entries")
    indptr = np.append(0, np.delete(np.diff(pointers), last[:-1]).cumsum())
    return indptr, Runs(pointers[first], lengths, offsets_of(lengths))
