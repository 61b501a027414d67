"""Where stored bytes live."""

from zarr_gpu.stores.base import Store
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.memory import MemoryStore
from zarr_gpu.stores.zip import ZipStore

__all__ = ["LocalStore", "MemoryStore", "Store", "ZipStore"]
