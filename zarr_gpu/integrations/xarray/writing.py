"""Writes a dataset as xarray's own `to_zarr` lays it out, from NumPy, CuPy or dask arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from zarr_gpu.api.creating import WRITABLE, place_in, refuse_unknown
from zarr_gpu.api.opening import consolidate_metadata, open_group
from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import export
from zarr_gpu.errors import NodeExistsError, UnfinishedError
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.building import Build
from zarr_gpu.hierarchy.creation import format_for, group_node
from zarr_gpu.hierarchy.new_array import plan_array
from zarr_gpu.hierarchy.node import take_options
from zarr_gpu.hierarchy.place import Place, normal_path
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, MARK_PREFIX, check_finished, marks_in
from zarr_gpu.integrations.xarray.compat import FillValueCoder, encode_dataset_coordinates
from zarr_gpu.integrations.xarray.datasets import dataset_of
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS, encoded, is_time, store_values
from zarr_gpu.integrations.xarray.growing import cut_back, grow
from zarr_gpu.metadata.model import Format
from zarr_gpu.stores.lease import leased
from zarr_gpu.threads import release_locks_on_interrupt


@release_locks_on_interrupt()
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
    _check_same_names(dataset, stored, dim)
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


def _check_same_names(dataset: xr.Dataset, stored: xr.Dataset, dim: str) -> None:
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


_LAYOUT_KEYS = ("chunks", "shards", "compressors", "filters", "serializer", "chunk_key_encoding", "fill_value")
_ENCODING_KEYS = {*_LAYOUT_KEYS, *PACKING_KEYS, "dtype", "units", "calendar", "write_empty_chunks", "preferred_chunks"}


def to_zarr(
    dataset: xr.Dataset,
    store: Any,
    mode: str | None = None,
    *,
    group: str | None = None,
    append_dim: str | None = None,
    encoding: Mapping[str, Mapping[str, Any]] | None = None,
    zarr_format: Format | None = None,
    consolidated: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Group:
    """Stores `dataset` as a new group, or with `append_dim` at the end of the one that is there.

    Mode "w" replaces a group. `encoding` is per variable, as in xarray; `options` are those of `open_array`.
    """
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"to_zarr takes an xarray.Dataset, not {type(dataset).__name__}; see its to_dataset()")
    if mode not in ((None, "w-", "w") if append_dim is None else (None, "a", "a-")):
        raise ValueError(f'mode must be "w-" or "w", or with append_dim "a", not {mode!r}')
    if "region" in options:
        raise TypeError("to_zarr writes no region; from_dask(region=) does, and so does assigning to an array")
    if append_dim is not None and encoding:
        raise ValueError("an append keeps the stored encoding, and takes no other")
    place = place_in(store, group, True, storage_options)
    consolidated = consolidated and getattr(store, "supports_consolidated_metadata", True)
    _check_is_finished(dataset)
    try:
        if append_dim is not None:
            target = open_group(place.store, "r+", path=place.path, zarr_format=zarr_format, **options)
            return append(dataset, target, append_dim)
        zarr_format = format_for(place, zarr_format)
        _create(dataset, place, mode == "w", encoding or {}, zarr_format, consolidated and not place.path, options)
    except NodeExistsError as error:
        advice = 'mode="w" replaces it, and append_dim adds to it'
        raise NodeExistsError(str(error).replace("overwrite=True replaces it", advice)) from None
    except (TypeError, ValueError) as error:
        error.add_note(f"while writing a dataset to {place.name}")
        raise
    if consolidated and place.path:
        consolidate_metadata(place.store, zarr_format=zarr_format, **options)
    return open_group(place.store, "r+", path=place.path, **options)


def _create(
    dataset: xr.Dataset,
    place: Place,
    overwrite: bool,
    encoding: Mapping[str, Mapping[str, Any]],
    zarr_format: Format,
    is_consolidated: bool,
    keywords: dict[str, Any],
) -> None:
    options = take_options(keywords := dict(keywords), WRITABLE)
    refuse_unknown(keywords, "to_zarr")
    variables, attributes = encode_dataset_coordinates(dataset)
    attributes.pop(APPENDING_KEY, None)  # xarray's own engine shows it
    _check_names(variables, encoding)
    for name, chosen in encoding.items():
        variables[name].encoding = dict(chosen)
    variables = {name: encoded(name, variable, may_round=True) for name, variable in variables.items()}
    nodes, arrays = {"": group_node(zarr_format, attributes)}, {}
    for name, variable in variables.items():
        layout = _layout(variable, zarr_format)
        own_options = take_options(layout, options)
        nodes[name], arrays[name] = plan_array(place.child(name), own_options, zarr_format=zarr_format, **layout)
    build = Build(place, nodes, overwrite, options.durable, is_consolidated)
    build.run(lambda: store_values((Array(build.target(arrays[name])), (), each) for name, each in variables.items()))


def _check_is_finished(dataset: xr.Dataset) -> None:
    """Another engine shows the mark among the attributes."""
    check_finished(each.data for each in dataset.variables.values() if each.chunks is not None)
    attributes = {"the dataset": dataset.attrs} | {name: each.attrs for name, each in dataset.variables.items()}
    for name, keys in attributes.items():
        if marks_in(dict.fromkeys(map(str, keys))):
            raise UnfinishedError(f'{name} was opened from an unfinished job: it has an attribute "{MARK_PREFIX}..."')


def _check_names(variables: Mapping[Any, xr.Variable], encoding: Mapping[str, Mapping[str, Any]]) -> None:
    for name in variables:
        if not (isinstance(name, str) and name and "/" not in name and normal_path(name) == name):
            raise ValueError(f"{name!r} cannot name an array in a group")
    for name, chosen in encoding.items():
        if name not in variables:
            raise ValueError(f"encoding names {name!r}, which is not in the dataset")
        if unknown := chosen.keys() - _ENCODING_KEYS - {"coordinates"}:
            raise ValueError(f"the encoding of {name} has the unknown key {min(unknown)!r}")


def _layout(variable: xr.Variable, zarr_format: Format) -> dict[str, Any]:
    """The keywords of `create_array`. An encoding may have come from an array of another format or rank."""
    layout = {key: variable.encoding[key] for key in (*_LAYOUT_KEYS, "write_empty_chunks") if key in variable.encoding}
    if any(
        isinstance(given := layout.get(key), tuple | list) and len(given) != variable.ndim
        for key in ("chunks", "shards")
    ):
        layout = {key: value for key, value in layout.items() if key not in ("chunks", "shards", "filters")}
    if layout.get("chunks") is None:
        layout["chunks"] = tuple(max(*lengths, 1) for lengths in variable.chunks) if variable.chunks else "auto"
    attributes = dict(variable.attrs)
    mark = attributes.pop("_FillValue", None)
    if zarr_format == 2:
        layout |= {"fill_value": mark, "shards": None, "serializer": None}
    else:
        if mark is not None:
            attributes["_FillValue"] = FillValueCoder.encode(mark, variable.dtype)
        if layout.get("fill_value") is None and variable.dtype.kind == "f":
            layout["fill_value"] = np.nan
    if zarr_format == 2 and not variable.dims:
        attributes["_ARRAY_DIMENSIONS"] = []
    dtype = str if (variable.dtype.metadata or {}).get("element_type") is str else variable.dtype
    return layout | {
        "shape": variable.shape,
        "dtype": dtype,
        "dimension_names": variable.dims,
        "attributes": attributes,
    }
