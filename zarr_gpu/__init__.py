"""Reads and writes Zarr v2 and v3 in GPU memory, with a NumPy fallback."""

from zarr_gpu.api.creating import create_array, create_group, from_array
from zarr_gpu.api.opening import consolidate_metadata, group, open, open_array, open_consolidated, open_group, open_like
from zarr_gpu.api.process import print_debug_info, release_memory
from zarr_gpu.api.saving import load, save, save_array, save_group
from zarr_gpu.api.shortcuts import array, create, empty, empty_like, full, full_like, ones, ones_like, zeros, zeros_like
from zarr_gpu.array import Array
from zarr_gpu.codecs import register_codec
from zarr_gpu.cuda.budget import set_memory_budget
from zarr_gpu.errors import (
    CorruptChunkError,
    DeviceError,
    MetadataError,
    NodeExistsError,
    NodeNotFoundError,
    ReadOnlyError,
    StoreError,
    UnsupportedError,
    ZarrError,
)
from zarr_gpu.group import Group
from zarr_gpu.stores import LocalStore, MemoryStore, Store, ZipStore
from zarr_gpu.views import View, read_many

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CorruptChunkError",
    "DeviceError",
    "Group",
    "LocalStore",
    "MemoryStore",
    "MetadataError",
    "NodeExistsError",
    "NodeNotFoundError",
    "ReadOnlyError",
    "Store",
    "StoreError",
    "UnsupportedError",
    "View",
    "ZarrError",
    "ZipStore",
    "__version__",
    "array",
    "consolidate_metadata",
    "create",
    "create_array",
    "create_group",
    "empty",
    "empty_like",
    "from_array",
    "full",
    "full_like",
    "group",
    "load",
    "ones",
    "ones_like",
    "open",
    "open_array",
    "open_consolidated",
    "open_group",
    "open_like",
    "print_debug_info",
    "read_many",
    "register_codec",
    "release_memory",
    "save",
    "save_array",
    "save_group",
    "set_memory_budget",
    "zeros",
    "zeros_like",
]
