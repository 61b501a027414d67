"""The stores, which hold keys and their bytes: folders, memory, zip files, servers and a disk cache."""

from zarr_gpu.stores.base import Store
from zarr_gpu.stores.disk_cache import DiskCache
from zarr_gpu.stores.local import GpuDirectStore, LocalStore
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.stores.zip import ZipStore

__all__ = ["DiskCache", "GpuDirectStore", "LocalStore", "MemoryStore", "Store", "ZipStore"]
