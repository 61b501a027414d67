"""Reads a sparse group as a SciPy or cupyx matrix."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.api.opening import open_group
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.cuda.sparse import MAX_SPARSE_INDEX, device_matrix, require_device_matrices
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.loader.arguments import as_indices, listed
from zarr_gpu.loader.cast import Conversion
from zarr_gpu.loader.compressed import Compressed, sparse_rows
from zarr_gpu.loader.moving import SparseRows
from zarr_gpu.loader.requests import Destination, read_requests
from zarr_gpu.metadata.dtypes import numpy_dtype
from zarr_gpu.tables import Table, cut_by_weight

# Choosing rows of a CSC matrix takes a pass over all of it, about this many entries at a time.
SLAB_ENTRIES = 1 << 24


def read_sparse(group: Any, rows: Any = None, *, dtype: Any = None) -> Any:
    """Read a CSR or CSC group in AnnData's layout, in its own format: as a cupyx matrix on a GPU, and else as SciPy's.

    A GPU needs the `sparse-cuda12` or `sparse-cuda13` extra, and the CPU the `sparse` extra.

    Parameters
    ----------
    group : Group or store
        The group that holds ``data``, ``indices`` and ``indptr``. Its device is that of the result.
    rows : slice, mask or list of int, optional
        The rows to read. By default all are read.
    dtype : dtype, optional
        The type of the values. Types that the matrix class lacks become the smallest float that holds them:
        half precision, and on a GPU integers too.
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
    """These rows of a CSC group, as a SciPy matrix."""
    return scipy_sparse().hstack([slab[rows] for slab in column_slabs(matrix)], format="csc")


def column_slabs(matrix: Compressed) -> Iterator[Any]:
    """All of a CSC group from left to right, as at least one SciPy matrix."""
    for begin, end in cut_by_weight(matrix.line_entries(), SLAB_ENTRIES) or [(0, 0)]:
        yield host_matrix(matrix, np.arange(begin, end))


def host_matrix(matrix: Compressed, lines: Table) -> Any:
    """These rows of a CSR matrix, or columns of a CSC one."""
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
