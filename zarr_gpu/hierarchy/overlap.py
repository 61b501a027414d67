"""Finds where a source of values is stored, and whether it could be the array that is being written."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zarr_gpu.cuda.arrays import is_device_array
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.stores.resolve import open_store

# Their arrays lie in files of other formats.
_OTHER_FORMATS = ("h5py", "netCDF4")
#: The objects through which dask reads our arrays, by the name of their layer. Each has its array as `source`.
layer_readers = weakref.WeakValueDictionary[str, Any]()


def place_of(data: Any) -> Place | None:
    """Return where an array or view of ours, or an array of zarr-python, is stored. None for anything else."""
    if hasattr(data, "_context"):
        return Place(data._context.store, data._context.path)
    return Place(open_store(data.store), data.path) if hasattr(data, "store_path") else None


def inputs_of(data: Any) -> Iterator[Any]:
    """Yield a source, and the arrays that a dask array was made from. What a task opens by itself is not seen."""
    yield data
    for name, layer in getattr(getattr(data, "dask", None), "layers", {}).items():
        if (reader := layer_readers.get(name)) is not None:
            yield reader.source
        elif layer.is_materialized():
            yield from (value for value in layer.values() if hasattr(value, "shape") and hasattr(value, "dtype"))


def is_in_memory(data: Any) -> bool:
    return isinstance(data, np.ndarray) or is_device_array(data)


def is_opaque(data: Any) -> bool:
    """Return whether `data` may read any Zarr array without saying so, as a dask array may."""
    return not (is_in_memory(data) or place_of(data) or type(data).__module__.startswith(_OTHER_FORMATS))


def holds(outer: Place, inner: Place) -> bool:
    """Return whether `inner` is `outer` or lies under it: by their names, and on a disk through links and mounts."""
    if f"{inner.name}/".startswith(f"{outer.name}/"):
        return True
    if not (outer.store.uncached.holds_files and os.path.exists(outer.name) and os.path.isabs(inner.name)):
        return False
    path = Path(os.path.realpath(inner.name))
    return any(os.path.exists(folder) and os.path.samefile(folder, outer.name) for folder in (path, *path.parents))


def is_same_node(first: Place, second: Place) -> bool:
    """Return whether both name one node. A folder that is also served, or a bucket's second URL, is not seen."""
    return holds(first, second) and holds(second, first)


def are_apart(first: Place, second: Place) -> bool:
    """Return whether their names prove that they are two different nodes."""
    one, other = first.store.uncached, second.store.uncached
    return (one == other or (one.holds_files and other.holds_files)) and not is_same_node(first, second)
