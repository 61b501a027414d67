"""A store that is a zip file."""

from zarr_gpu.stores.zip.store import ZipStore

__all__ = ["ZipStore"]
