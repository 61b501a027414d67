"""What blocks are read from: an array or view of ours, or anything else that can be sliced."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import as_array
from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.engine.blocks.boxes import cell_shape, is_strided
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.engine.job import Field, field_dtype
from zarr_gpu.engine.results import prepare_selection
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write.casts import assign
from zarr_gpu.metadata.dtypes import DType, native
from zarr_gpu.plan.indexing import numpy_index
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.writers import key_lock
from zarr_gpu.tables import Shape


@dataclass(frozen=True, eq=False)
class StoredSource:
    stored: StoredArray
    selection: Selection
    field: Field

    @property
    def shape(self) -> Shape:
        return self.selection.shape

    @property
    def dtype(self) -> DType:
        return field_dtype(self.stored.metadata.dtype, self.field)

    @property
    def chunks(self) -> Shape:
        return cell_shape(self.selection, self.stored.layout.grid)

    @property
    def is_whole(self) -> bool:
        whole, maps = Selection.whole(self.stored.metadata.shape), self.selection.maps
        return self.shape == whole.shape and is_strided(self.selection) and maps == whole.maps

    def read(self, box: Box, out: Any) -> None:
        selection = self.selection.then(numpy_index((*box, ...), self.shape))
        prepare_selection(self.stored, selection, self.field, out).run()


@dataclass(frozen=True, eq=False)
class SlicedSource:
    """A NumPy, CuPy, HDF5, dask or zarr-python array."""

    data: Any

    @property
    def shape(self) -> Shape:
        return tuple(map(int, self.data.shape))

    @property
    def dtype(self) -> DType:
        return native(np.dtype(self.data.dtype))

    @property
    def chunks(self) -> Shape:
        try:
            return tuple(max(int(np.max(lengths)), 1) for lengths in self.data.chunks)
        except (AttributeError, TypeError, NotImplementedError):  # it has none, or no regular ones
            return (1,) * len(self.shape)

    def read(self, box: Box, out: Any) -> None:
        with key_lock(id(self.data)):  # netCDF4's arrays, for one, are not for several threads at once
            values = self.data[box or ...]
        assign(out, as_array(values))


Source: TypeAlias = StoredSource | SlicedSource


def block_source(data: Any) -> Source:
    if hasattr(data, "_stored"):
        return StoredSource(data._stored, data._selection or Selection.whole(data.shape), data._field)
    return SlicedSource(data)


def new_block(shape: Shape, dtype: DType, gpu: Gpu | None) -> Any:
    """On the GPU, for its current stream, if it can hold the type."""
    return gpu.empty(shape, dtype) if gpu is not None and gpu.holds(dtype) else np.empty(shape, dtype)
