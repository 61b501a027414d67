"""Appends a dataset to a stored one, in the stored types and units. All arrays grow, or none does."""

from typing import Any

import numpy as np
import xarray as xr

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import export
from zarr_gpu.group import Group
from zarr_gpu.integrations.xarray.datasets import dataset_of
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS, encoded, is_time
from zarr_gpu.integrations.xarray.growing import cut_back, grow
from zarr_gpu.stores.lease import leased
from zarr_gpu.threads import letting_go


@letting_go()
def append(dataset: xr.Dataset, group: Group, dim: str) -> Group:
    """Appenders take turns, or one would take the other's half-grown arrays for what a kill has left."""
    place = group._place
    with leased(place.store, place.prefix):
        group = open_group(place.store, "r+", path=place.path, zarr_format=group.zarr_format)._with_options(
            group.config
        )
        _append(dataset, group, dim)
    return group


def _append(dataset: xr.Dataset, group: Group, dim: str) -> None:
    cut_back(group)
    given = {str(name): variable for name, variable in dataset.variables.items()}
    stored, arrays = _stored_like(given, group), dict(group.arrays())
    _check_names(dataset, stored, dim)
    growing = {}
    for name, variable in given.items():
        values = _in_stored_form(name, variable, stored.variables[name], arrays[name])
        if dim in values.dims:
            growing[name] = values
        elif not _same_values(values, arrays[name]):
            raise ValueError(f"{name} does not run along {dim!r}, and differs from what is stored")
    grow(group, [(arrays[name], values) for name, values in growing.items()], dim, stored.sizes[dim])


def _stored_like(given: dict[str, xr.Variable], group: Group) -> xr.Dataset:
    """Each variable is decoded as far as the given one has been."""
    times = {name: name in given and is_time(given[name]) for name in group.array_keys()}
    spans = {name: is_a_time and given[name].dtype.kind == "m" for name, is_a_time in times.items()}
    masks = {name: not variable.attrs.keys() & PACKING_KEYS for name, variable in given.items()}
    return dataset_of(group, mask_and_scale=masks, decode_times=times, decode_timedelta=spans, concat_characters=False)


def _check_names(dataset: xr.Dataset, stored: xr.Dataset, dim: str) -> None:
    if dim not in stored.sizes or dim not in dataset.sizes:
        raise ValueError(f"append_dim={dim!r} is not a dimension of both the stored and the new dataset")
    if square := [name for name, variable in stored.variables.items() if variable.dims.count(dim) > 1]:
        raise ValueError(f"{square[0]} has {dim!r} twice, so it cannot grow along it")
    if extra := dataset.variables.keys() - stored.variables.keys():
        raise ValueError(f"the stored dataset has no {', '.join(sorted(map(str, extra)))}")
    needed = {name for name, variable in stored.variables.items() if dim in variable.dims}
    if absent := needed - dataset.variables.keys():
        raise ValueError(f"the new dataset lacks {', '.join(sorted(map(str, absent)))}, which must grow along {dim!r}")
    for other, size in dataset.sizes.items():
        if other != dim and stored.sizes.get(other) != size:
            raise ValueError(f"{other!r} has length {size}, and in the stored dataset {stored.sizes.get(other)}")


def _in_stored_form(name: str, variable: xr.Variable, stored: xr.Variable, array: Array) -> xr.Variable:
    if sorted(map(str, variable.dims)) != sorted(map(str, stored.dims)):
        raise ValueError(f"{name} has the dimensions {variable.dims}, and the stored one has {stored.dims}")
    _check_meaning(name, variable, stored, array)
    variable = variable.to_base_variable().transpose(*stored.dims)
    variable.encoding = {} if array.dtype.kind in "SUT" else stored.encoding
    variable.attrs = {key: value for key, value in variable.attrs.items() if key not in stored.encoding}
    values = encoded(name, variable, may_round=False)
    if is_time(variable):
        _check_time_units(name, values, stored)
    if not _holds(array, values):
        raise ValueError(f"{name}: values of type {variable.dtype} do not fit the stored {array.dtype}")
    return values


def _check_meaning(name: str, variable: xr.Variable, stored: xr.Variable, array: Array) -> None:
    """Values that were not decoded must be packed, and counted, as the stored ones are."""
    if is_time(variable):
        if "units" not in stored.encoding or (variable.dtype.kind == "m") != (stored.dtype.kind == "m"):
            raise ValueError(f"{name} holds another kind of time than the stored one, or that holds none")
        return
    kinds = {variable.dtype.kind, stored.dtype.kind}
    if len(kinds) > 1 and not any(kinds <= set(family) for family in ("iuf", "UTO", "SO")):
        raise ValueError(f"{name}: values of type {variable.dtype} do not fit the stored {array.dtype}")
    keys = [*PACKING_KEYS]
    if "since" in str(stored.attrs.get("units")):
        keys += ["units", "calendar"]
    elif "units" in variable.attrs and "units" in stored.attrs:
        keys += ["units"]
    for key in keys:
        new, old = variable.attrs.get(key), stored.attrs.get(key)
        if not xr.Variable((), 0, {key: new}).identical(xr.Variable((), 0, {key: old})):
            raise ValueError(f"{name} has {key} {new!r}, and the stored one has {old!r}")


def _check_time_units(name: str, values: xr.Variable, stored: xr.Variable) -> None:
    """xarray turns to a finer unit for times that the stored one cannot count. It keeps the origin."""
    new, old = (units.split()[0].lower().rstrip("s") for units in (values.attrs["units"], stored.encoding["units"]))
    if new != old:
        raise ValueError(f"{name}: the times are not whole numbers of the stored units, {stored.encoding['units']!r}")


def _holds(array: Array, values: xr.Variable) -> bool:
    if array.dtype.kind not in "SU":
        return True
    text = values.to_numpy()
    return bool((text.astype(array.dtype) == text).all())


def _same_values(values: xr.Variable, array: Array) -> bool:
    data: Any = values.compute().data
    return xr.Variable(values.dims, export(data, "numpy")).equals(xr.Variable(values.dims, np.asarray(array)))
