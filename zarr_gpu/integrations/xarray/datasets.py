"""Opens groups as datasets. xarray interprets the attributes, and `decoding` then unpacks the data variables."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import xarray as xr

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, NodeNotFoundError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy import resizing
from zarr_gpu.hierarchy.place import normal_path
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, check_finished, marks_in, without_marks
from zarr_gpu.integrations.xarray.changes import VARIABLES_MARK
from zarr_gpu.integrations.xarray.compat import AbstractDataStore, StoreBackendEntrypoint
from zarr_gpu.integrations.xarray.decoding import dimensions_of, placed, stored_variable, without_netcdf
from zarr_gpu.integrations.xarray.encoding import with_fixed_meaning
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import Shape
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
    """Undecoded variables and attributes, in the form that xarray's decoding takes."""

    def __init__(self, variables: dict[str, xr.Variable], attributes: dict[str, Any]) -> None:
        self._variables, self._attributes = variables, attributes

    def get_variables(self) -> dict[str, xr.Variable]:
        return self._variables

    def get_attrs(self) -> dict[str, Any]:
        return self._attributes


def dataset_of(group: Group, drop_variables: str | Iterable[str] | None = None, **decoders: Any) -> xr.Dataset:
    """Open a group that is finished. The dataset is lazy and has no indexes: xarray adds those afterwards."""
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    arrays = settled_arrays(group)
    check_unmarked([group, *(array for name, array in arrays.items() if name not in dropped)])
    if any(name.startswith(VARIABLES_MARK) for name in group.metadata.attributes):  # it has waited for new variables
        newer = open_group(group.store, path=group.path)._with_options(group.config)
        if marks_in(newer.metadata.attributes) != marks_in(group.metadata.attributes):
            return dataset_of(newer, dropped, **decoders)
    dataset = decoded_dataset(group, arrays, dropped, **decoders)
    dataset.attrs = without_marks(dataset.attrs)  # any that were read have gone since
    for variable in dataset.variables.values():
        variable.attrs = without_marks(variable.attrs)
    return dataset


def check_unmarked(nodes: Iterable[Array | Group]) -> None:
    """Raise if one of them is unfinished. Only those that had a mark when they were opened cost a request."""
    check_finished(node for node in nodes if marks_in(node.metadata.attributes))


def decoded_dataset(
    group: Group,
    arrays: Mapping[str, Array],
    drop_variables: Collection[str],
    fill_value_masks: bool | None = None,
    mask_and_scale: bool | Mapping[str, bool] = True,
    **decoders: Any,
) -> xr.Dataset:
    """Decode a group's arrays, whether or not they are finished."""
    arrays, variables = {name: Array(with_fixed_meaning(array._opened)) for name, array in arrays.items()}, {}
    attributes = {name: value for name, value in group.metadata.attributes.items() if name != APPENDING_KEY}
    for name, array in arrays.items():
        # A dropped variable still counts, as its bounds take their units from it.
        with suppress(MetadataError, UnsupportedError) if name in drop_variables else nullcontext():
            variables[name] = stored_variable(array, fill_value_masks)
    # Every v2 array may have a fill value, but a record cannot be masked.
    masks = {name: not array.dtype.names and _choice(mask_and_scale, name) for name, array in arrays.items()}
    decoded = StoreBackendEntrypoint().open_dataset(
        _Contents(variables, without_netcdf(attributes)),
        mask_and_scale=masks,
        drop_variables=drop_variables,
        **decoders,
    )
    data = {name: placed(arrays[str(name)], decoded.variables[name]) for name in decoded.data_vars}
    coords = xr.Coordinates({name: decoded.variables[name] for name in decoded.coords}, indexes={})
    return xr.Dataset(data, coords, decoded.attrs)


def _choice(option: bool | Mapping[str, bool], name: str) -> bool:
    return option.get(name, True) if isinstance(option, Mapping) else option


def with_shape(array: Array, shape: Shape) -> Array:
    """Return the open array with another shape. The store does not change."""
    return Array(resizing.reshaped(array._context, shape))


def settled_arrays(group: Group) -> dict[str, Array]:
    """Return the group's arrays as they were before an append that is unfinished, or else as they are."""
    arrays = dict(group.arrays())
    if APPENDING_KEY in group.metadata.attributes:  # consolidated metadata may not know that the last one has grown
        stored = Group(group._place, group.metadata, group.config)
        arrays = {name: stored.get_array(name) for name in arrays}
    return arrays | {name: with_shape(arrays[name], shape) for name, shape in half_grown(group, arrays).items()}


def half_grown(group: Group, arrays: Mapping[str, Array]) -> dict[str, Shape]:
    """Return the old shapes of those arrays that an append has lengthened, if it has not lengthened them all."""
    appending: Any = group.metadata.attributes.get(APPENDING_KEY)
    if not (isinstance(appending, dict) and type(length := appending.get("length")) is int and length >= 0):
        return {}
    axes = {
        name: dims.index(appending["dim"])
        for name, a in arrays.items()
        if appending.get("dim") in (dims := dimensions_of(a))
    }
    lengths = {name: arrays[name].shape[axis] for name, axis in axes.items()}
    if min(lengths.values(), default=None) != length:
        return {}
    return {name: shape_along(arrays[name].shape, axes[name], length) for name in axes if lengths[name] > length}


def shape_along(shape: Shape, axis: int, length: int) -> Shape:
    """Return the shape with another length along one axis."""
    return (*shape[:axis], length, *shape[axis + 1 :])
