"""Plans changes of a stored dataset: new values for its variables or a region of them, and new variables.

Values for an existing array take its type, packing and units, and are refused if they would lose their meaning there.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.cuda.arrays import export
from zarr_gpu.engine.blocks.tiling import Box
from zarr_gpu.group import Group
from zarr_gpu.hierarchy.place import join
from zarr_gpu.hierarchy.unfinished import marks_in
from zarr_gpu.integrations.xarray.changes import REGION_MARK, VARIABLES_MARK, Change, Write, mark_for, merged
from zarr_gpu.integrations.xarray.creating import Source, new_array, new_group
from zarr_gpu.integrations.xarray.datasets import decoded_dataset
from zarr_gpu.integrations.xarray.decoding import dimensions_of
from zarr_gpu.integrations.xarray.encoding import PACKING_KEYS, encoded, is_time, time_unit_of, with_fixed_meaning
from zarr_gpu.metadata.fields import to_json

Region: TypeAlias = Mapping[Any, slice | Literal["auto"]] | Literal["auto"]


class StoredDataset:
    """A group's arrays, to be written with a given dataset's variables.

    Each is decoded as far as the given variable of its name has been.
    """

    def __init__(self, group: Group, dataset: xr.Dataset) -> None:
        self.group = group
        self.arrays = {name: Array(with_fixed_meaning(array._opened)) for name, array in group.arrays()}
        self.given = {str(name): variable for name, variable in dataset.variables.items()}
        self.dims = {name: dimensions_of(array) for name, array in self.arrays.items()}
        self.sizes = {
            dim: size
            for name, dims in self.dims.items()
            for dim, size in zip(dims, self.arrays[name].shape, strict=False)
        }
        times = {name: name in self.given and is_time(self.given[name]) for name in self.arrays}
        self.variables = decoded_dataset(
            group,
            self.arrays,
            drop_variables=self.arrays.keys() - self.given.keys(),
            mask_and_scale={name: not variable.attrs.keys() & PACKING_KEYS for name, variable in self.given.items()},
            decode_times=times,
            decode_timedelta={
                name: is_a_time and self.given[name].dtype.kind == "m" for name, is_a_time in times.items()
            },
            concat_characters=False,
        ).variables

    def check_has_all(self, advice: str = "") -> None:
        """Raise if a given variable is not stored."""
        if extra := self.given.keys() - self.arrays.keys():
            raise ValueError(f"the stored dataset has no {', '.join(sorted(extra))}{advice}")

    def check_sizes(self, sizes: Mapping[Hashable, int]) -> None:
        """Raise if one of these dimensions is stored with another length."""
        for dim, size in sizes.items():
            if self.sizes.get(str(dim), size) != size:
                raise ValueError(f"{dim!r} has length {size}, and in the stored dataset {self.sizes[str(dim)]}")

    def in_stored_form(self, name: str, units: str | None = None, variable: xr.Variable | None = None) -> xr.Variable:
        """Encode a variable, by default the given one, as its array is, with its axes in that order.

        `units` replaces those of its times.
        """
        stored, array = self.variables[name], self.arrays[name]
        variable = self.given[name] if variable is None else variable
        if sorted(map(str, variable.dims)) != sorted(map(str, stored.dims)):
            raise ValueError(f"{name} has the dimensions {variable.dims}, and the stored one has {stored.dims}")
        _check_meaning(name, variable, stored, array)
        encoding = stored.encoding | ({"units": units} if units else {})
        variable = variable.to_base_variable().transpose(*stored.dims)
        variable.attrs = {key: value for key, value in variable.attrs.items() if key not in encoding}
        variable.encoding = {} if array.dtype.kind in "SUT" else encoding
        if array.dtype.kind in "mM":
            variable.encoding = {"dtype": array.dtype}
        values = encoded(name, variable, may_round=False)
        # xarray turns to a finer unit for times that the stored one cannot count. It keeps the origin.
        is_counted = is_time(variable) and array.dtype.kind not in "mM"
        if is_counted and time_unit_of(values.attrs["units"]) != time_unit_of(encoding["units"]):
            raise ValueError(f"{name}: the times are not whole numbers of the stored units, {encoding['units']!r}")
        if array.dtype.kind in "SU" and not ((text := values.to_numpy()).astype(array.dtype) == text).all():
            raise ValueError(f"{name}: values of type {variable.dtype} do not fit the stored {array.dtype}")
        return values

    def holds(self, name: str, values: xr.Variable, box: Box = ()) -> bool:
        """Return whether a box of an array has these encoded values already."""
        given: Any = values.compute().data
        stored = self.arrays[name].with_device("cpu").lazy[(*box, ...)].read()
        return xr.Variable(values.dims, export(given, "numpy")).equals(xr.Variable(values.dims, stored))


def _check_meaning(name: str, variable: xr.Variable, stored: xr.Variable, array: Array) -> None:
    """Values that were not decoded must be packed, and counted, as the stored ones are."""
    if is_time(variable):
        holds_times = "units" in stored.encoding or array.dtype.kind in "mM"
        if not holds_times or (variable.dtype.kind == "m") != (stored.dtype.kind == "m"):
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
        if not _are_same({key: new}, {key: old}):
            raise ValueError(f"{name} has {key} {new!r}, and the stored one has {old!r}")


def _are_same(attributes: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """Compare attributes, among which NaN equals NaN."""
    return xr.Variable((), 0, attributes).identical(xr.Variable((), 0, others))


def plan_variables(groups: Mapping[str, Group], sources: Mapping[str, Source], may_add: bool = True) -> Change:
    """Plan to give new values to the variables that are stored, and if it `may_add`, other variables and attributes.

    Both are by their paths from the top group. `groups` has those that exist.
    """
    top = groups[""]
    names = [(path, sorted(map(str, each.dataset.variables))) for path, each in sources.items()]
    change = _change_of(top, mark_for(VARIABLES_MARK, names))
    is_retry = change.mark in top.metadata.attributes
    for path, source in sources.items():
        if not may_add:
            _plan_in_group(change, _holding_all(groups, path, source.dataset), source, is_retry)
            change.attributes.clear()
        elif path in groups:
            _plan_in_group(change, StoredDataset(groups[path], source.dataset), source, is_retry)
        elif path.rpartition("/")[0] in groups:
            below = {
                other[len(path) + 1 :]: each for other, each in sources.items() if f"{other}/".startswith(f"{path}/")
            }
            change.new_nodes.append(new_group(top._place.child(path), below, top.zarr_format, top.config))
    return change


def _change_of(group: Group, mark: str) -> Change:
    return Change(group._place, group.zarr_format, group.config.durable, mark=mark)


def _holding_all(groups: Mapping[str, Group], path: str, dataset: xr.Dataset) -> StoredDataset:
    """Return the stored dataset at `path`, which must have all the given variables."""
    if path not in groups:
        raise ValueError(f'the stored dataset has no group {path}; mode="a" without a region adds one')
    stored = StoredDataset(groups[path], dataset)
    stored.check_has_all('; mode="a" without a region adds variables')
    return stored


def _plan_in_group(change: Change, stored: StoredDataset, source: Source, is_retry: bool) -> None:
    group, dataset = stored.group, source.dataset
    variables, attributes = source.contents()
    stored.check_sizes(dataset.sizes)
    new = {name: variable for name, variable in variables.items() if name not in stored.arrays}
    if (encoded_twice := source.encoding.keys() - new.keys()) and not is_retry:  # the first try may have stored them
        raise ValueError(f"{min(encoded_twice)} is stored and keeps its encoding, so it takes no other")
    for name, variable in variables.items():
        if name in new:
            change.new_nodes.append(new_array(group._place.child(name), variable, group.zarr_format, group.config))
            continue
        array, values = stored.arrays[name], stored.in_stored_form(name)
        if name in dataset.coords and not marks_in(array.metadata.attributes):
            if stored.holds(name, values):
                continue
            _check_labels_no_other(name, stored, dataset)
        change.updates.append(Write(array._context, _box_in(array, values.dims, {}), values))
    shared = {dim: name for name, dims in stored.dims.items() for dim in dims if dim in dataset.sizes}
    change.fixed_shapes += [stored.arrays[name]._context for name in set(shared.values())]
    # A stored variable keeps its attributes, so the group must name a new coordinate that no variable does.
    named = _coordinates_named([*(each.attrs for each in new.values()), *(a.attrs for a in stored.arrays.values())])
    if unnamed := sorted({str(name) for name in dataset.coords if name not in dataset.sizes} - named):
        attributes = merged(attributes, {"coordinates": " ".join(unnamed)})
    attributes, old = to_json(attributes, f"{group._place.name}: attributes"), group.metadata.attributes
    if not _are_same(merged(old, attributes), old):
        change.attributes[group._place] = attributes


def _coordinates_named(attributes: Iterable[Mapping[Any, Any]]) -> set[str]:
    return {name for each in attributes for name in str(each.get("coordinates", "")).split()}


def _check_labels_no_other(name: str, stored: StoredDataset, dataset: xr.Dataset) -> None:
    """Refuse a coordinate that came along with some variables, and would give the stored ones other labels."""
    dims = set(stored.dims[name])
    others = [other for other, its in stored.dims.items() if other not in stored.given and dims <= set(its)]
    if dataset.data_vars and others:
        raise ValueError(
            f"the coordinate {name} differs from the stored one, which also labels {others[0]}; "
            "leave it out with drop_vars, or write it alone to change it for all"
        )


def plan_region(groups: Mapping[str, Group], sources: Mapping[str, Source], region: Region) -> Change:
    """Plan new values for a region of stored variables. Both mappings are by paths from the top group."""
    _check_region(region, {dim for source in sources.values() for dim in source.dataset.sizes})
    updates: list[Write] = []
    slices: dict[str, dict[Hashable, slice]] = {}
    for path, (dataset, _) in sources.items():
        stored = _holding_all(groups, path, dataset)
        slices[path] = _slices_in(stored, dataset, region, slices.get(path.rpartition("/")[0], {}))
        stored.check_sizes({dim: size for dim, size in dataset.sizes.items() if dim not in slices[path]})
        is_part = any(size != stored.sizes.get(str(dim)) for dim, size in dataset.sizes.items())
        for name in stored.given:
            array, values = stored.arrays[name], stored.in_stored_form(name)
            box = _box_in(array, values.dims, slices[path])
            is_in_region = not region or not slices[path].keys().isdisjoint(values.dims)
            if is_in_region and name not in dataset.xindexes:
                # Workers that each write a part all bring the variables that are whole in it, and need not race.
                is_shared = is_part and values.shape == array.shape and not marks_in(array.metadata.attributes)
                if values.size and not (is_shared and stored.holds(name, values)):
                    updates.append(Write(array._context, box, values))
            elif not stored.holds(name, values, box):
                fault = "has other labels in this region" if is_in_region else "has none of the region's dimensions"
                raise ValueError(
                    f"{join(path, name)} {fault}, and differs from what is stored; leave it out with drop_vars"
                )
    boxes = [(write.place.relative_to(groups[""]._place), write.box) for write in updates]
    change = _change_of(groups[""], mark_for(REGION_MARK, boxes))
    change.updates = updates
    return change


def _check_region(region: Region, dims: set[Hashable]) -> None:
    if not isinstance(region, Mapping):
        if not (isinstance(region, str) and region == "auto"):
            raise TypeError(f'region must be "auto", or map dimensions to slices or "auto", not {region!r}')
        return
    for dim, part in region.items():
        if dim not in dims:
            raise ValueError(f"region names {dim!r}, which is not a dimension of the dataset")
        if not (part.step in (None, 1) if isinstance(part, slice) else isinstance(part, str) and part == "auto"):
            raise ValueError(f'the region of {dim!r} must be a slice without a step, or "auto", not {part!r}')


def _slices_in(
    stored: StoredDataset, dataset: xr.Dataset, region: Region, inherited: Mapping[Hashable, slice]
) -> dict[Hashable, slice]:
    """Resolve the region for one group. `inherited` is that of the group above, whose coordinates hold here too."""
    slices = dict(inherited)
    for dim, size in dataset.sizes.items():
        part = region.get(dim) if isinstance(region, Mapping) else "auto"
        if part is None or (length := stored.sizes.get(str(dim))) is None:
            continue
        if not isinstance(part, slice):
            part = _slice_by_labels(stored, dataset, dim) or inherited.get(dim, slice(None))
        start, stop, _ = part.indices(length)
        if max(stop - start, 0) != size:
            raise ValueError(f"{dim!r} has length {size}, and the region is {start}:{stop} of the stored {length}")
        slices[dim] = slice(start, start + size)
    return slices


def _slice_by_labels(stored: StoredDataset, dataset: xr.Dataset, dim: Hashable) -> slice | None:
    """Find the given labels among the stored ones, which they are compared with as stored. None without labels."""
    name = str(dim)
    if name not in stored.given or stored.dims[name] != (name,):
        return None
    labels = xr.IndexVariable(name, np.asarray(stored.arrays[name])).to_index()
    wanted = stored.in_stored_form(name).to_numpy()
    if not labels.is_unique:
        raise ValueError(f"the stored labels of {name!r} repeat, so its region must be given as a slice")
    places = labels.get_indexer(xr.IndexVariable(name, wanted).to_index())
    if (places < 0).any():
        raise KeyError(f"the stored {name!r} has no label {dataset[dim].to_numpy()[places < 0][0]}")
    if (np.diff(places) != 1).any():
        raise ValueError(f"the labels of {name!r} do not follow one another in the stored dataset")
    return slice(int(places[0]), int(places[-1]) + 1) if len(places) else slice(0, 0)


def _box_in(array: Array, dims: Iterable[Hashable], slices: Mapping[Hashable, slice]) -> Box:
    return tuple(slices.get(dim, slice(0, size)) for dim, size in zip(dims, array.shape, strict=True))
