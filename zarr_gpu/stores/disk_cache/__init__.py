"""A store that keeps what it reads from another on a local disk."""

from zarr_gpu.stores.disk_cache.store import DiskCache

__all__ = ["DiskCache"]
