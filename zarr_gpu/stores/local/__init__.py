"""A store that is a folder of files."""

from zarr_gpu.stores.local.store import GpuDirectStore, LocalStore

__all__ = ["GpuDirectStore", "LocalStore"]
