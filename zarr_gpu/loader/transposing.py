"""Turns a CSC matrix into CSR in bounded memory, since reading any of its rows takes a pass over all of it."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np

from zarr_gpu.api.creating import create_array
from zarr_gpu.array import Array
from zarr_gpu.group import Group
from zarr_gpu.loader import sparse
from zarr_gpu.loader.cast import Conversion
from zarr_gpu.loader.compressed import Compressed
from zarr_gpu.loader.sources import Source
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.tables import cut_by_weight

# A row that is read alone costs a chunk of this many entries.
_CHUNK_ENTRIES = 1 << 15


def by_rows(group: Group, conversion: Conversion) -> Compressed:
    stored, device = Compressed.open(group), group.config.device
    matrix = stored.converted(conversion)
    if not matrix.is_transposed:
        return matrix
    columns = stored.converted(Conversion(sparse.matrix_dtype(stored.data.dtype, None)))  # a type that SciPy has
    conversion = replace(conversion, dtype=matrix.data.dtype)
    if columns.data.shape[0] <= sparse.SLAB_ENTRIES:
        return Compressed.holding(sparse.scan_columns(columns, slice(None)), device, conversion)
    data, indices, indptr = (array.with_device(device) for array in _transposed(columns))
    return Compressed(matrix.name, matrix.shape[::-1], False, Source(data, conversion), Source(indices), Source(indptr))


def _transposed(columns: Compressed) -> tuple[Array, Array, Array]:
    """Each slab of columns is put aside as CSR, and then each band of rows is collected from all the slabs."""
    (width, height), (entries,) = columns.shape, columns.data.shape
    aside, slabs, row_entries = MemoryStore(_TemporaryObjects()), [], np.zeros(height, np.int64)
    for number, slab in enumerate(each.tocsr() for each in sparse.column_slabs(columns)):
        row_entries += np.diff(slab.indptr)
        parts = (_create(aside, f"{number}/{name}", data=getattr(slab, name)) for name in ("data", "indices", "indptr"))
        slabs.append(Compressed(columns.name, slab.shape, False, *(Source(part) for part in parts)))
    store, index_dtype = MemoryStore(_TemporaryObjects()), np.int32 if width < 1 << 31 else np.int64
    data = _create(store, "data", shape=(entries,), dtype=columns.data.dtype)
    indices = _create(store, "indices", shape=(entries,), dtype=index_dtype)
    indptr, done = _create(store, "indptr", shape=(height + 1,), dtype=np.int64), 0
    for begin, end in cut_by_weight(row_entries + 1, sparse.SLAB_ENTRIES):
        pieces = [sparse.host_matrix(slab, np.arange(begin, end)) for slab in slabs]
        band = sparse.scipy_sparse().hstack(pieces, format="csr")
        data[done : done + band.nnz], indices[done : done + band.nnz] = band.data, band.indices
        indptr[begin : end + 1] = band.indptr.astype(np.int64) + done
        done += band.nnz
    return data, indices, indptr


def _create(store: MemoryStore, name: str, **content: Any) -> Array:
    layout: dict[str, Any] = {"chunks": (_CHUNK_ENTRIES,), "shards": None, "compressors": None}
    return create_array(store, name=name, device="cpu", **layout, **content)


class _TemporaryObjects(MutableMapping[str, bytes]):
    """In a file without a name, which goes when the last process that holds it does, however that ends."""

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
