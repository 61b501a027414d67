"""Opens groups as datasets. xarray interprets the attributes, and `decoding` then unpacks the data variables."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, NodeNotFoundError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.place import normal_path
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, check_finished, marks_in
from zarr_gpu.integrations.xarray.compat import AbstractDataStore, StoreBackendEntrypoint
from zarr_gpu.integrations.xarray.decoding import placed, stored_variable, without_netcdf
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS
from zarr_gpu.integrations.xarray.growing import settled_arrays
from zarr_gpu.stores.resolve import open_store
from zarr_gpu_plugins.for_xarray import KEYWORDS, OPTIONS


def open_dataset(source: Any, **keywords: Any) -> xr.Dataset:
    """Open one group, with the keywords of the engine."""
    group, read = _open(source, **keywords)
    return read(group)


def open_groups(source: Any, **keywords: Any) -> dict[str, xr.Dataset]:
    """Open a group and all below it. As with xarray's own engine, paths are absolute unless `group` is given."""
    top, read = _open(source, **keywords)
    below = {path: member for path, member in top.members(None) if isinstance(member, Group)}
    own, prefix = (".", "") if keywords.get("group") else ("/", "/")
    return {own: read(top)} | {prefix + path: read(group) for path, group in below.items()}


def _open(
    source: Any,
    group: str | None = None,
    consolidated: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    **keywords: Any,
) -> tuple[Group, Callable[[Group], xr.Dataset]]:
    if unknown := keywords.keys() - KEYWORDS:
        raise TypeError(f'the engine "zarr_gpu" got an unexpected keyword argument {min(unknown)!r}')
    options = {name: keywords.pop(name) for name in OPTIONS if name in keywords}
    if not isinstance(dropped := keywords.get("drop_variables"), str | None):
        keywords["drop_variables"] = set(dropped)  # an iterator would serve only the first group
    store = open_store(source, storage_options=storage_options)
    found = _find(partial(open_group, store, use_consolidated=consolidated, **options), normal_path(group or ""))
    return found, partial(dataset_of, fill_value_masks=use_zarr_fill_value_as_mask, **keywords)


def _find(open_at: Callable[..., Group], path: str) -> Group:
    """xarray keeps consolidated metadata at the root, also for a dataset in a group below."""
    if path:
        with suppress(NodeNotFoundError):
            return open_at().get_group(path)
    return open_at(path=path)


class _Contents(AbstractDataStore):
    def __init__(self, variables: dict[str, xr.Variable], attributes: dict[str, Any]) -> None:
        self._variables, self._attributes = variables, attributes

    def get_variables(self) -> dict[str, xr.Variable]:
        return self._variables

    def get_attrs(self) -> dict[str, Any]:
        return self._attributes


def dataset_of(
    group: Group,
    drop_variables: str | Iterable[str] | None = None,
    fill_value_masks: bool | None = None,
    mask_and_scale: bool | Mapping[str, bool] = True,
    **decoders: Any,
) -> xr.Dataset:
    """Lazy, and without indexes: xarray adds those after an engine has returned."""
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    arrays, variables = {name: _decodable(array) for name, array in settled_arrays(group).items()}, {}
    nodes = [group, *(array for name, array in arrays.items() if name not in dropped)]
    check_finished(node for node in nodes if marks_in(node.metadata.attributes))  # with no request for the others
    attributes = {name: value for name, value in group.metadata.attributes.items() if name != APPENDING_KEY}
    for name, array in arrays.items():
        # A dropped variable still counts, as its bounds take their units from it.
        with suppress(MetadataError, UnsupportedError) if name in dropped else nullcontext():
            variables[name] = stored_variable(array, fill_value_masks)
    # Every v2 array may have a fill value, but a record cannot be masked.
    masks = {name: not array.dtype.names and _choice(mask_and_scale, name) for name, array in arrays.items()}
    decoded = StoreBackendEntrypoint().open_dataset(
        _Contents(variables, without_netcdf(attributes)),
        mask_and_scale=masks,
        drop_variables=dropped,
        **decoders,
    )
    data = {name: placed(arrays[str(name)], decoded.variables[name]) for name in decoded.data_vars}
    coords = xr.Coordinates({name: decoded.variables[name] for name in decoded.coords}, indexes={})
    return xr.Dataset(data, coords, decoded.attrs)


def _decodable(array: Array) -> Array:
    """Its reads fail once the attributes that say what its numbers mean have changed."""
    context = array._opened
    look = replace(context.last_check, stamp=None, document=(None, ()))
    return Array(replace(context, fixed_attributes=(*PACKING_KEYS, "units", "calendar"), last_check=look))


def _choice(option: bool | Mapping[str, bool], name: str) -> bool:
    return option.get(name, True) if isinstance(option, Mapping) else option
