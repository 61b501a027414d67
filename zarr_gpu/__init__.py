"""Reads and writes Zarr v2 and v3 in GPU memory, with a NumPy fallback."""

from importlib import import_module
from threading import RLock as _RLock
from typing import TYPE_CHECKING, Any

from zarr_gpu import storage as storage
from zarr_gpu.api.creating import (
    array,
    create,
    create_array,
    create_group,
    empty,
    empty_like,
    from_array,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from zarr_gpu.api.opening import (
    consolidate_metadata,
    group,
    load,
    open,
    open_array,
    open_consolidated,
    open_group,
    open_like,
    save,
    save_array,
    save_group,
)
from zarr_gpu.api.process import print_debug_info, release_memory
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
    UnfinishedError,
    UnsupportedError,
    ZarrError,
)
from zarr_gpu.group import Group
from zarr_gpu.stores import DiskCache, GpuDirectStore, LocalStore, MemoryStore, Store, ZipStore
from zarr_gpu.threads import PerProcess as _PerProcess
from zarr_gpu.views import View, read_many

if TYPE_CHECKING:
    from zarr_gpu import ome
    from zarr_gpu.imaging.copying import copy
    from zarr_gpu.imaging.labeling import label
    from zarr_gpu.imaging.mapping import map_blocks
    from zarr_gpu.imaging.reducing import reduce_blocks
    from zarr_gpu.imaging.statistics import Statistics, statistics
    from zarr_gpu.integrations.dask import from_dask, to_dask
    from zarr_gpu.integrations.xarray.device import to_device as to_device
    from zarr_gpu.integrations.xarray.writing import to_zarr as to_zarr
    from zarr_gpu.integrations.zarr_pipeline import ZarrGpuCodecPipeline as ZarrGpuCodecPipeline
    from zarr_gpu.loader.cast import Cast
    from zarr_gpu.loader.dataset import Dataset
    from zarr_gpu.loader.loader import Loader
    from zarr_gpu.loader.patches import Patches
    from zarr_gpu.loader.requests import Sampler
    from zarr_gpu.loader.samplers import Rows, Windows
    from zarr_gpu.loader.sparse import read_sparse

__version__ = "0.2.0"

# These load at first use. `import *` leaves out those that need a package that may not be installed.
_LAZY = {
    "Cast": "loader.cast",
    "Dataset": "loader.dataset",
    "Loader": "loader.loader",
    "Patches": "loader.patches",
    "Rows": "loader.samplers",
    "Sampler": "loader.requests",
    "Windows": "loader.samplers",
    "read_sparse": "loader.sparse",
    "copy": "imaging.copying",
    "map_blocks": "imaging.mapping",
    "reduce_blocks": "imaging.reducing",
    "statistics": "imaging.statistics",
    "Statistics": "imaging.statistics",
    "label": "imaging.labeling",
    "ome": "ome",
    "from_dask": "integrations.dask",
    "to_dask": "integrations.dask",
    "ZarrGpuCodecPipeline": "integrations.zarr_pipeline",
    "to_device": "integrations.xarray.device",
    "to_zarr": "integrations.xarray.writing",
}
_lazy_import_lock = _PerProcess(_RLock)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        hint = "; options such as device= are keywords of the call that opens or creates" if name == "config" else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
    # Two threads that enter these modules at different ends could each be given one that is half loaded.
    with _lazy_import_lock():
        module = import_module(f"{__name__}.{_LAZY[name]}")
    return module if name == "ome" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "Array",
    "Cast",
    "CorruptChunkError",
    "Dataset",
    "DeviceError",
    "DiskCache",
    "GpuDirectStore",
    "Group",
    "Loader",
    "LocalStore",
    "MemoryStore",
    "MetadataError",
    "NodeExistsError",
    "NodeNotFoundError",
    "Patches",
    "ReadOnlyError",
    "Rows",
    "Sampler",
    "Statistics",
    "Store",
    "StoreError",
    "UnfinishedError",
    "UnsupportedError",
    "View",
    "Windows",
    "ZarrError",
    "ZipStore",
    "__version__",
    "array",
    "consolidate_metadata",
    "copy",
    "create",
    "create_array",
    "create_group",
    "empty",
    "empty_like",
    "from_array",
    "from_dask",
    "full",
    "full_like",
    "group",
    "label",
    "load",
    "map_blocks",
    "ome",
    "ones",
    "ones_like",
    "open",
    "open_array",
    "open_consolidated",
    "open_group",
    "open_like",
    "print_debug_info",
    "read_many",
    "read_sparse",
    "reduce_blocks",
    "register_codec",
    "release_memory",
    "save",
    "save_array",
    "save_group",
    "set_memory_budget",
    "statistics",
    "to_dask",
    "zeros",
    "zeros_like",
]
