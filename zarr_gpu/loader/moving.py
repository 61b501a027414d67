"""Copies chosen rows of an array or of a sparse matrix, on the host or on the GPU's current stream."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import address_of, gpu_of
from zarr_gpu.cuda.numbers import NUMBER_TYPES
from zarr_gpu.cuda.program import Kernel, Program, words
from zarr_gpu.loader.order import ranges
from zarr_gpu.tables import Shape, Table

_THREADS, _WARP = 256, 32
# The widest load and store.
_WORD_BYTES = 16


def _struct(*names: str) -> type[ctypes.Structure]:
    return type("Arguments", (ctypes.Structure,), {"_fields_": words(*names)})


_PROGRAM = Program(["sparse_indices.cu", "take_rows.cu"], {"THREADS": _THREADS})
_TAKE_ROWS = _PROGRAM.kernel("take_rows", _struct("source", "target", "rows", "row_words", "words", "word_bytes"))
_FIND_OUTSIDE = _PROGRAM.kernel("find_outside", _struct("indices", "index_bytes", "count", "bound", "first"))
_Spread = _struct("data", "indices", "index_bytes", "spans", "target", "rows", "width")


@cache
def spread_kernel(dtype: np.dtype[Any]) -> Kernel:
    constants = {"THREADS": _THREADS, "ITEM": NUMBER_TYPES.index(dtype.name)}
    return Program(["numbers.cu", "sparse_indices.cu", "spread_rows.cu"], constants).kernel("spread_rows", _Spread)


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows in CSR form, which stand for an array of `shape`. Every index is below its last length."""

    data: Any
    indices: Any  # int32 or int64
    indptr: Table  # on the host
    shape: Shape


def take_rows(source: Any, rows: Table, target: Any) -> None:
    """Do `target[...] = source[rows]`. Both are contiguous, and sparse rows become dense."""
    if not target.size:
        return
    if isinstance(source, SparseRows):
        spans = np.column_stack([source.indptr[rows], source.indptr[rows + 1]])
        (_spread_on_host if isinstance(target, np.ndarray) else _spread_on_device)(source, spans, target)
    elif isinstance(target, np.ndarray):
        source.take(rows, axis=0, out=target, mode="clip")  # the default mode copies everything twice
    else:
        row_bytes, table = target.nbytes // len(rows), gpu_of(target).upload(rows)
        word_bytes = math.gcd(_WORD_BYTES, row_bytes, address_of(source), address_of(target))
        sizes = {"row_words": row_bytes // word_bytes, "words": target.nbytes // word_bytes, "word_bytes": word_bytes}
        _launch(_TAKE_ROWS, sizes["words"], {"source": source, "target": target, "rows": table}, **sizes)


def _spread_on_host(source: SparseRows, spans: Table, target: Any) -> None:
    counts, flat = spans[:, 1] - spans[:, 0], target.reshape(-1)
    entries = ranges(spans[:, 0], counts)
    places = np.arange(0, flat.size, target.shape[1]).repeat(counts)
    places += source.indices.take(entries)
    flat.view(np.uint8).fill(0)
    with np.errstate(all="ignore"):
        np.add.at(flat, places, source.data.take(entries))


def _spread_on_device(source: SparseRows, spans: Table, target: Any) -> None:
    gpu, (rows, width) = gpu_of(target), target.shape
    with gpu.activate():
        gpu.xp.cuda.runtime.memsetAsync(address_of(target), 0, target.nbytes, gpu.current_stream().ptr)
    arrays = {"target": target, "data": source.data, "indices": source.indices, "spans": gpu.upload(spans)}
    sizes = {"index_bytes": source.indices.itemsize, "rows": rows, "width": width}
    _launch(spread_kernel(target.dtype), rows * _WARP, arrays, **sizes)


def first_outside(indices: Any, bound: int) -> int | None:
    """Find the place of the first index that is negative, or not below `bound`."""
    count = len(indices)
    if isinstance(indices, np.ndarray):
        inside = not count or (indices.min() >= 0 and int(indices.max()) < bound)
        return None if inside else int(((indices < 0) | (indices >= bound)).argmax())
    gpu = gpu_of(indices)
    first = gpu.upload(np.array([count]))
    arrays = {"first": first, "indices": indices}
    _launch(_FIND_OUTSIDE, count, arrays, index_bytes=indices.itemsize, count=count, bound=bound)
    found = int(gpu.download(first)[0])
    return found if found < count else None


def _launch(kernel: Kernel, threads: int, arrays: dict[str, Any], **sizes: int) -> None:
    gpu = gpu_of(next(iter(arrays.values())))
    fields = {name: address_of(array) for name, array in arrays.items()} | sizes
    with gpu.activate():
        kernel.launch(gpu, gpu.current_stream(), -(-threads // _THREADS), _THREADS, 0, kernel.pack(fields))
