"""Sparse matrices as AnnData stores them: a group with the arrays `data`, `indices` and `indptr`.

`read_sparse` reads one whole or by rows. The samplers read rows of a CSR matrix, and first transpose a CSC one.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.cuda.sparse import MAX_SPARSE_INDEX, device_matrix, require_device_matrices
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.errors import CorruptChunkError, MetadataError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.loader.arguments import MAX_POSITION, as_indices, listed
from zarr_gpu.loader.cast import Conversion
from zarr_gpu.loader.moving import SparseRows, first_outside
from zarr_gpu.loader.requests import Destination, Reading, Request, read_requests
from zarr_gpu.loader.sources import Source, by_source, runs_of
from zarr_gpu.metadata.dtypes import numpy_dtype
from zarr_gpu.metadata.fields import as_shape
from zarr_gpu.plan.boxes import Runs
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.tables import Shape, Table, cut_by_weight, offsets_of

# Choosing rows of a CSC matrix takes a pass over all of it, about this many entries at a time.
SLAB_ENTRIES = 1 << 24
# A row that is read alone costs a chunk of this many entries.
_CHUNK_ENTRIES = 1 << 15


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
        """Copy a SciPy matrix."""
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
        """Count the entries of each row."""
        whole = Runs(np.array([0]), np.array(self.shape[:1]), np.array([0]))
        return np.diff(_find_entries([(self, np.array([0]))], whole)[0])


def sparse_rows(matrices: Sequence[Compressed], starts: Table, rows: Table) -> Request:
    """Request rows of matrices that lie end to end from `starts`, as `SparseRows`."""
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
    """Return the indptr of the result, and the run of entries for each run of rows."""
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


def read_sparse(group: Any, rows: Any = None, *, dtype: Any = None) -> Any:
    """Read a CSR or CSC group in AnnData's layout, in its own format: as a cupyx matrix on a GPU, and else as SciPy's.

    A GPU needs the `sparse-cuda12` or `sparse-cuda13` extra, and the CPU the `sparse` extra.

    Parameters
    ----------
    group : Group or store
        The group that holds `data`, `indices` and `indptr`. Its device is that of the result.
    rows : slice, mask or list of int, optional
        The rows to read. By default all are read.
    dtype : dtype, optional
        The type of the values. Types that the matrix class lacks become the smallest float that holds them:
        half precision, and on a GPU integers too.

    Returns
    -------
    scipy.sparse or cupyx.scipy.sparse matrix
        A CSR or CSC matrix, as the group is.

    Raises
    ------
    MetadataError
        If the group is not a sparse matrix.
    CorruptChunkError
        If `indptr` does not rise, or an index lies outside the matrix.
    UnsupportedError
        If SciPy is needed and missing, or the matrix is too large for CuPy's 32-bit indices.

    Examples
    --------
    >>> import numpy as np, zarr_gpu as zg
    >>> group = zg.create_group("X.zarr", attributes={"encoding-type": "csr_matrix", "shape": [2, 3]})
    >>> group["data"], group["indices"], group["indptr"] = np.array([5, 6]), np.array([1, 0]), np.array([0, 1, 2])
    >>> zg.read_sparse("X.zarr", rows=[1]).toarray().tolist()
    [[6, 0, 0]]
    """
    group = group if isinstance(group, Group) else open_group(group, mode="r")
    gpu = resolve(group.config.device)
    matrix = Compressed.open(group)
    matrix = matrix.converted(Conversion(matrix_dtype(matrix.data.dtype if dtype is None else numpy_dtype(dtype), gpu)))
    height, width = matrix.shape[::-1] if matrix.is_transposed else matrix.shape
    chosen = as_indices(rows, height, "rows")
    if gpu is not None:
        _check_fits(matrix, max(len(chosen), width, matrix.data.shape[0] if rows is None else 0))
        require_device_matrices(gpu)
    is_scanned = matrix.is_transposed and rows is not None
    if gpu is None or is_scanned:
        scipy_sparse()  # a missing package is named before the read, which may be long
    if is_scanned:
        found = scan_columns(matrix, listed(chosen))
        parts = (found.data, found.indices) if gpu is None else (gpu.upload(found.data), gpu.upload(found.indices))
        lines = SparseRows(*parts, found.indptr, found.shape[::-1])
    else:
        lines = _read_lines(matrix, np.arange(width) if matrix.is_transposed else listed(chosen), gpu)
    kind, shape = "csc_matrix" if matrix.is_transposed else "csr_matrix", (len(chosen), width)
    if gpu is None:
        return getattr(scipy_sparse(), kind)((lines.data, lines.indices, lines.indptr), shape=shape)
    _check_fits(matrix, len(lines.data))
    return device_matrix(gpu, kind, lines.data, lines.indices, lines.indptr, shape)


def scan_columns(matrix: Compressed, rows: Table | slice) -> Any:
    """Read these rows of a CSC group, as a SciPy matrix."""
    return scipy_sparse().hstack([slab[rows] for slab in column_slabs(matrix)], format="csc")


def column_slabs(matrix: Compressed) -> Iterator[Any]:
    """Yield all of a CSC group from left to right, as at least one SciPy matrix."""
    for begin, end in cut_by_weight(matrix.line_entries(), SLAB_ENTRIES) or [(0, 0)]:
        yield host_matrix(matrix, np.arange(begin, end))


def host_matrix(matrix: Compressed, lines: Table) -> Any:
    """Read these rows of a CSR matrix, or columns of a CSC one."""
    found = _read_lines(matrix, lines, None)
    csr = scipy_sparse().csr_matrix((found.data, found.indices, found.indptr), shape=found.shape)
    return csr.T if matrix.is_transposed else csr


def _read_lines(matrix: Compressed, lines: Table, gpu: Gpu | None) -> SparseRows:
    request = sparse_rows([matrix], np.zeros(1, np.int64), lines)
    return read_requests({"": request}, Destination(gpu))[""]


def matrix_dtype(dtype: np.dtype[Any], gpu: Gpu | None) -> np.dtype[Any]:
    is_lacking = dtype.name in ("float16", "bfloat16") or (gpu is not None and dtype.kind in "iu")
    return np.promote_types(dtype, np.float32) if is_lacking else dtype


def _check_fits(matrix: Compressed, size: int) -> None:
    if size > MAX_SPARSE_INDEX:
        raise UnsupportedError(
            f"{matrix.name}: a matrix on the GPU has at most {MAX_SPARSE_INDEX:,} rows, columns and entries, "
            f"not {size:,}; read fewer rows, or read on the CPU"
        )


def scipy_sparse() -> Any:
    try:
        return import_module("scipy.sparse")
    except ImportError as error:
        raise UnsupportedError("this sparse matrix needs SciPy; install the sparse extra") from error


def by_rows(group: Group, conversion: Conversion) -> Compressed:
    """Open a sparse group for reading by rows. A CSC one is copied as CSR."""
    stored, device = Compressed.open(group), group.config.device
    matrix = stored.converted(conversion)
    if not matrix.is_transposed:
        return matrix
    columns = stored.converted(Conversion(matrix_dtype(stored.data.dtype, None)))  # a type that SciPy has
    conversion = replace(conversion, dtype=matrix.data.dtype)
    if columns.data.shape[0] <= SLAB_ENTRIES:
        return Compressed.holding(scan_columns(columns, slice(None)), device, conversion)
    data, indices, indptr = (array.with_device(device) for array in _transposed(columns))
    return Compressed(matrix.name, matrix.shape[::-1], False, Source(data, conversion), Source(indices), Source(indptr))


def _transposed(columns: Compressed) -> tuple[Array, Array, Array]:
    """Transpose out of core: put each slab of columns aside as CSR, then collect each band of rows from the slabs."""
    (width, height), (entries,) = columns.shape, columns.data.shape
    aside, slabs, row_entries = MemoryStore(_TemporaryObjects()), [], np.zeros(height, np.int64)
    for number, slab in enumerate(each.tocsr() for each in column_slabs(columns)):
        row_entries += np.diff(slab.indptr)
        parts = (_create(aside, f"{number}/{name}", data=getattr(slab, name)) for name in ("data", "indices", "indptr"))
        slabs.append(Compressed(columns.name, slab.shape, False, *(Source(part) for part in parts)))
    store, index_dtype = MemoryStore(_TemporaryObjects()), np.int32 if width < 1 << 31 else np.int64
    data = _create(store, "data", shape=(entries,), dtype=columns.data.dtype)
    indices = _create(store, "indices", shape=(entries,), dtype=index_dtype)
    indptr, done = _create(store, "indptr", shape=(height + 1,), dtype=np.int64), 0
    for begin, end in cut_by_weight(row_entries + 1, SLAB_ENTRIES):
        parts_of_band = [host_matrix(slab, np.arange(begin, end)) for slab in slabs]
        band = scipy_sparse().hstack(parts_of_band, format="csr")
        data[done : done + band.nnz], indices[done : done + band.nnz] = band.data, band.indices
        indptr[begin : end + 1] = band.indptr.astype(np.int64) + done
        done += band.nnz
    return data, indices, indptr


def _create(store: MemoryStore, name: str, **content: Any) -> Array:
    layout: dict[str, Any] = {"chunks": (_CHUNK_ENTRIES,), "shards": None, "compressors": None}
    return create_array(store, name=name, device="cpu", **layout, **content)


class _TemporaryObjects(MutableMapping[str, bytes]):
    """Objects in a file without a name, which goes when the last process that holds it does, however that ends."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (closed with this object)
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TemporaryObjects, (), None, None, iter(self.items())

    def __getitem__(self, key: str) -> bytes:
        return os.pread(self._file.fileno(), *self._places[key])

    def __setitem__(self, key: str, value: bytes) -> None:
        with self._lock:
            place = len(value), self._file.tell()
            self._file.write(value)
            self._file.flush()
            self._places[key] = place

    def __delitem__(self, key: str) -> None:
        del self._places[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
