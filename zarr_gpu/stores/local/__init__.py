"""A store that is a folder of files."""

from zarr_gpu.stores.local.direct import GpuDirectStore
from zarr_gpu.stores.local.store import LocalStore

__all__ = ["GpuDirectStore", "LocalStore"]
