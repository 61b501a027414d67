"""Whole arrays to a store, and back."""

from contextlib import suppress
from functools import reduce
from typing import Any

from zarr_gpu.api.creating import WRITABLE, create_array, place_in
from zarr_gpu.api.opening import open, open_group
from zarr_gpu.array import Array
from zarr_gpu.errors import NodeExistsError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.new.array import create_group_of
from zarr_gpu.hierarchy.place import normal_path
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.threads import cleaning_up


def save_array(store: Any, arr: Any, *, mode: str = "a", **keywords: Any) -> None:
    """Takes the keywords of `create_array`. Only mode "w" or `overwrite` replaces what is there."""
    if mode not in ("a", "w", "w-"):
        raise ValueError(f'mode must be "a", "w" or "w-", not {mode!r}')
    keywords.setdefault("overwrite", mode == "w")
    create_array(store, data=arr, **keywords)


def save_group(
    store: Any, *args: Any, zarr_format: Any = None, path: str | None = None, storage_options: Any = None, **arrays: Any
) -> None:
    """Stores `args` as arr_0, arr_1 and so on, and `arrays` under their names.

    A new group appears whole. Arrays are added to an older one in turn, and deleted again if the call fails.
    """
    arrays = {f"arr_{number}": values for number, values in enumerate(args)} | arrays
    if not arrays:
        raise ValueError("there is no array to save")
    for name, values in arrays.items():
        if not hasattr(values, "shape"):
            raise TypeError(f"{name} must be an array, not {type(values).__name__}")
    place = place_in(store, path, True, storage_options)
    if all(name and "/" not in name and normal_path(name) == name for name in arrays):
        with suppress(NodeExistsError):
            return create_group_of(place, WRITABLE, zarr_format, arrays)
    group = open_group(place.store, "a", path=place.path, zarr_format=zarr_format)
    if taken := next((name for name in arrays if name in group), None):
        raise NodeExistsError(f"{group._place.name} already has a member {taken!r}")
    created = []
    try:
        for name, values in arrays.items():
            group.create_array(name, data=values)
            created.append(name)
    except BaseException:
        with cleaning_up():
            for name in created:
                del group[name]
        raise
    return None


def save(
    store: Any, *args: Any, zarr_format: Any = None, path: str | None = None, storage_options: Any = None, **arrays: Any
) -> None:
    """One array without a name is stored as an array, and anything else as a group."""
    if len(args) == 1 and not arrays:
        save_array(store, args[0], zarr_format=zarr_format, path=path, storage_options=storage_options)
    else:
        save_group(store, *args, zarr_format=zarr_format, path=path, storage_options=storage_options, **arrays)


def load(store: Any, path: str | None = None, zarr_format: Any = None, **options: Any) -> Any:
    """An array's values, or for a group a dict of its members' values."""
    node = open(store, path=path, zarr_format=zarr_format, **options)
    nodes = node._all_below() if isinstance(node, Group) else {"": node}
    check_finished(nodes.values())
    if isinstance(node, Array):
        return node[...]
    result: dict[str, Any] = {}
    for member_path, member in list(nodes.items())[1:]:
        *parents, name = member_path.split("/")
        holder = reduce(lambda values, parent: values.setdefault(parent, {}), parents, result)
        if not isinstance(holder, dict):
            raise UnsupportedError(f"{member._place.name} lies within an array; load it by its own path")
        holder[name] = member[...] if isinstance(member, Array) else {}
    return result
