"""Makes CuPy's sparse matrices, and says what is missing where it cannot."""

from importlib import import_module
from typing import Any

import numpy as np

from zarr_gpu.cuda.devices import Gpu
from zarr_gpu.errors import DeviceError
from zarr_gpu.tables import Shape, Table

# CuPy 14.0 casts all indices to int32, unchecked.
MAX_SPARSE_INDEX = (1 << 31) - 1


def require_device_matrices(gpu: Gpu) -> None:
    """Raise `DeviceError` unless CuPy can make a matrix. It loads cuSPARSE only then, and not on import."""
    try:
        device_matrix(
            gpu, "csr_matrix", gpu.empty(0, np.float32), gpu.empty(0, np.int32), np.zeros(2, np.int64), (1, 1)
        )
    except ImportError as error:
        reason = str(error).partition("\n")[0]  # the rest lists the folders that were searched
        raise DeviceError(
            "a sparse matrix on the GPU needs cuSPARSE and nvJitLink; install the sparse-cuda12 or sparse-cuda13 "
            f'extra, or open the group with device="cpu" ({reason})'
        ) from error


def device_matrix(gpu: Gpu, kind: str, data: Any, indices: Any, indptr: Table, shape: Shape) -> Any:
    """Make a cupyx matrix. `kind` is "csr_matrix" or "csc_matrix". `indptr` is on the host."""
    with gpu.activate():
        make = getattr(import_module("cupyx.scipy.sparse"), kind)
        return make((data, indices, gpu.upload(indptr.astype(np.int32))), shape=shape)
