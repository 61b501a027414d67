"""Where a source is stored, and whether its name or its kind lets it be the target."""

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
#: By the name of a layer of dask's, the object through which it reads an array of ours, which is its `source`.
layer_readers = weakref.WeakValueDictionary[str, Any]()


def place_of(data: Any) -> Place | None:
    """Where an array or view of ours, or an array of zarr-python, is stored."""
    if hasattr(data, "_context"):
        return Place(data._context.store, data._context.path)
    return Place(open_store(data.store), data.path) if hasattr(data, "store_path") else None


def inputs_of(data: Any) -> Iterator[Any]:
    """A source, and for a dask array the arrays that its graph was made from. What a task opens itself is not seen."""
    yield data
    for name, layer in getattr(getattr(data, "dask", None), "layers", {}).items():
        if (reader := layer_readers.get(name)) is not None:
            yield reader.source
        elif layer.is_materialized():
            yield from (value for value in layer.values() if hasattr(value, "shape") and hasattr(value, "dtype"))


def is_in_memory(data: Any) -> bool:
    return isinstance(data, np.ndarray) or is_device_array(data)


def is_opaque(data: Any) -> bool:
    """Whether it may read any Zarr array without saying so, as a dask array does."""
    return not (is_in_memory(data) or place_of(data) or type(data).__module__.startswith(_OTHER_FORMATS))


def holds(outer: Place, inner: Place) -> bool:
    """Whether `inner` is `outer` or lies under it, by their names, and on a disk through links and mounts too."""
    if f"{inner.name}/".startswith(f"{outer.name}/"):
        return True
    if not (outer.store.uncached.holds_files and os.path.exists(outer.name) and os.path.isabs(inner.name)):
        return False
    path = Path(os.path.realpath(inner.name))
    return any(os.path.exists(folder) and os.path.samefile(folder, outer.name) for folder in (path, *path.parents))


def is_same_node(first: Place, second: Place) -> bool:
    """By their names, which cannot tell for a folder that is also served, or a bucket with two addresses."""
    return holds(first, second) and holds(second, first)


def are_apart(first: Place, second: Place) -> bool:
    """Whether their names show that they are two nodes."""
    one, other = first.store.uncached, second.store.uncached
    return (one == other or (one.holds_files and other.holds_files)) and not is_same_node(first, second)
