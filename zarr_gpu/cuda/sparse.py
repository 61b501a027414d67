"""CuPy's sparse matrices."""

from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.tables import Shape, Table

# CuPy 14.0 casts all indices to int32, unchecked.
MAX_SPARSE_INDEX = (1 << 31) - 1


def device_matrix(gpu: Gpu, kind: str, data: Any, indices: Any, indptr: Table, shape: Shape) -> Any:
    """`kind` is "csr_matrix" or "csc_matrix". `indptr` is on the host."""
    with gpu.activate():
        make = getattr(import_module("cupyx.scipy.sparse"), kind)
        return make((data, indices, gpu.upload(indptr.astype(np.int32))), shape=shape)
