"""A group as a dataset. xarray interprets the attributes; the numbers of data variables are then decoded here."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import xarray as xr
from xarray.backends import AbstractDataStore, StoreBackendEntrypoint

from zarr_gpu.array import Array
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, check_finished, marks_in
from zarr_gpu.integrations.xarray.decoding import placed, stored_variable, without_netcdf
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS
from zarr_gpu.integrations.xarray.growing import settled_arrays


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
