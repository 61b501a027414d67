"""Reads a sparse group as a SciPy or cupyx matrix."""

from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.api.opening import open_group
from zarr_gpu.cuda.devices import Gpu, resolve
from zarr_gpu.cuda.sparse import MAX_SPARSE_INDEX, device_matrix
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.loader.arguments import as_indices, listed
from zarr_gpu.loader.cast import Conversion, as_dtype
from zarr_gpu.loader.compressed import Compressed, sparse_rows
from zarr_gpu.loader.moving import SparseRows
from zarr_gpu.loader.requests import Destination, read_requests
from zarr_gpu.tables import Table

# Choosing rows of a CSC matrix takes a pass over all of it, about this many entries at a time.
SLAB_ENTRIES = 1 << 24


def read_sparse(group: Any, rows: Any = None, *, dtype: Any = None) -> Any:
    """A CSR or CSC group in AnnData's layout, in its own format: a cupyx matrix on a GPU, and else a SciPy one.

    `rows` is a slice, a mask or a list. Types that the matrix class lacks become the smallest float that holds them:
    half precision, and on a GPU integers too.
    """
    group = group if isinstance(group, Group) else open_group(group, mode="r")
    gpu = resolve(group.config.device)
    wanted = _matrix_dtype(group.get_array("data").dtype if dtype is None else as_dtype(dtype), gpu)
    matrix = Compressed.open(group, Conversion(wanted))
    height, width = matrix.shape[::-1] if matrix.is_transposed else matrix.shape
    chosen = as_indices(rows, height, "rows")
    if gpu is not None:
        _check_fits(matrix, max(len(chosen), width, matrix.data.shape[0] if rows is None else 0))
    if matrix.is_transposed and rows is not None:
        found = scan_columns(matrix, listed(chosen))
        parts = (found.data, found.indices) if gpu is None else (gpu.upload(found.data), gpu.upload(found.indices))
        lines = SparseRows(*parts, found.indptr, found.shape[::-1])
    else:
        lines = _read_lines(matrix, np.arange(width) if matrix.is_transposed else listed(chosen), gpu)
    kind, shape = "csc_matrix" if matrix.is_transposed else "csr_matrix", (len(chosen), width)
    if gpu is None:
        return getattr(_scipy(), kind)((lines.data, lines.indices, lines.indptr), shape=shape)
    _check_fits(matrix, len(lines.data))
    return device_matrix(gpu, kind, lines.data, lines.indices, lines.indptr, shape)


def scan_columns(matrix: Compressed, rows: Table | slice) -> Any:
    """These rows of a CSC group, as a SciPy matrix."""
    sparse, (width, height) = _scipy(), matrix.shape
    step, slabs = max(1, SLAB_ENTRIES * width // max(matrix.data.shape[0], 1)), []
    for first in range(0, max(width, 1), step):
        lines = _read_lines(matrix, np.arange(first, min(first + step, width)), None)
        slab = sparse.csc_matrix((lines.data, lines.indices, lines.indptr), shape=(height, lines.shape[0]))
        slabs.append(slab[rows])
    return sparse.hstack(slabs, format="csc")


def _read_lines(matrix: Compressed, lines: Table, gpu: Gpu | None) -> SparseRows:
    request = sparse_rows([matrix], np.zeros(1, np.int64), lines)
    return read_requests({"": request}, Destination(gpu))[""]


def _matrix_dtype(dtype: np.dtype[Any], gpu: Gpu | None) -> np.dtype[Any]:
    is_lacking = dtype.name in ("float16", "bfloat16") or (gpu is not None and dtype.kind in "iu")
    return np.promote_types(dtype, np.float32) if is_lacking else dtype


def _check_fits(matrix: Compressed, size: int) -> None:
    if size > MAX_SPARSE_INDEX:
        raise UnsupportedError(
            f"{matrix.name}: a matrix on the GPU has at most {MAX_SPARSE_INDEX:,} rows, columns and entries, "
            f"not {size:,}; read fewer rows, or read on the CPU"
        )


def _scipy() -> Any:
    try:
        return import_module("scipy.sparse")
    except ImportError as error:
        raise UnsupportedError("this sparse matrix needs SciPy; install the sparse extra") from error
