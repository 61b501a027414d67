"""Whether two handles lead to the same stored objects, however each was opened."""

import gc
import os
import sys
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.hierarchy.attributes import change_attributes
from zarr_gpu.hierarchy.nodes import ZARR_FORMATS, find_node
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.stores.local import LocalStore
from zarr_gpu.stores.resolve import open_store

# These lead on to the whole program.
_OPAQUE = (type, ModuleType, FrameType)
_OPAQUE_PACKAGES = ("asyncio", "concurrent", "distributed", "logging", "threading")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Of a v2 or v3 document. Nodes that differ in one of them are not the same.
_TELLING_FIELDS = ("node_type", "shape", "data_type", "dtype", "chunk_grid", "chunks")


def place_of(data: Any) -> Place | None:
    """Where an array or view of ours, or an array of zarr-python, is stored."""
    if hasattr(data, "_stored"):
        return Place(data._stored.store, data._stored.path)
    return Place(open_store(data.store), data.path) if hasattr(data, "store_path") else None


def places_read(data: Any) -> set[Place]:
    """Those of the stored arrays that `data` is or refers to, as a function or a dask or xarray array does."""
    places, seen, waiting = set(), set(), [data]
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_OPAQUE_PACKAGES):
            continue
        seen.add(id(value))
        if kind is StoredArray:
            places.add(Place(value.store, value.path))
        elif kind.__module__ == "zarr.core.array" and hasattr(value, "store_path"):
            places.add(Place(open_store(value.store), value.path))
        else:
            waiting += _used_by(value) if kind is FunctionType else gc.get_referents(value)
    return places


def _used_by(function: FunctionType) -> list[Any]:
    """The globals of an installed package would lead on to the whole program."""
    own = [] if is_installed(sys.modules.get(function.__globals__.get("__name__", ""))) else [function.__globals__]
    named = [members[name] for members in own for name in names_in(function.__code__) if name in members]
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, *named]


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def is_installed(module: ModuleType | None) -> bool:
    """As against the user's own code."""
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    if file is None or module.__name__.partition(".")[0] == "zarr_gpu":
        return True
    # By the folder's name, since a .pth file or PYTHONPATH may add the packages of another environment.
    return file.startswith(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def holds(outer: Place, inner: Place) -> bool:
    """Whether `inner` is `outer` or lies under it, by their names, and on a disk through links and mounts too."""
    if f"{inner.name}/".startswith(f"{outer.name}/"):
        return True
    if not (isinstance(outer.store.uncached, LocalStore) and os.path.exists(outer.name) and os.path.isabs(inner.name)):
        return False
    path = Path(os.path.realpath(inner.name))
    return any(os.path.exists(folder) and os.path.samefile(folder, outer.name) for folder in (path, *path.parents))


def is_same_node(source: Place, target: Place) -> bool:
    """Names cannot tell for a folder that is also served, or a bucket with two addresses.

    So if the documents are alike, an attribute is set on the target for a moment and looked for in the source.
    """
    source, target = (Place(place.store.uncached, place.path) for place in (source, target))
    if holds(source, target) and holds(target, source):
        return True
    if source.store == target.store or all(isinstance(place.store, LocalStore) for place in (source, target)):
        return False
    node = find_node(target, ZARR_FORMATS)
    twin = node and find_node(source, [node.zarr_format])
    if not (node and twin) or any(twin.document.get(key) != node.document.get(key) for key in _TELLING_FIELDS):
        return False
    probe = f"zarr_gpu_probe/{os.urandom(16).hex()}"
    change_attributes(target, node.zarr_format, {probe: True}, (), durable=False)
    try:
        twin = find_node(source, [node.zarr_format])
    finally:
        change_attributes(target, node.zarr_format, {}, [probe], durable=True)
    return twin is not None and probe in twin.attributes


def overwrites(target: Place, source: Place) -> bool:
    """Whether replacing the node at `target` would delete the source."""
    return holds(target, source) or is_same_node(source, target)
