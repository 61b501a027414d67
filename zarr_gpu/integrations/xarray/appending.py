"""Appends to a stored dataset along a dimension, so that a failure or a kill leaves it as it was.

Values are written beyond the arrays' ends, where no reader looks, and only then do the arrays grow, one by one.
Meanwhile an attribute of the group holds the old length, which counts if they are found to differ.
"""

import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace

import xarray as xr

from zarr_gpu.api.opening import open_group
from zarr_gpu.array import Array
from zarr_gpu.engine.coherence import check_in_place, node_lock
from zarr_gpu.engine.write import discard_outside
from zarr_gpu.group import Group
from zarr_gpu.hierarchy import resizing
from zarr_gpu.hierarchy.building import Build
from zarr_gpu.hierarchy.consolidation import refreshing_once
from zarr_gpu.hierarchy.node import change_attributes
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY, with_attributes
from zarr_gpu.integrations.xarray.changes import Write, write_values
from zarr_gpu.integrations.xarray.datasets import check_unmarked, half_grown, shape_along, with_shape
from zarr_gpu.integrations.xarray.encoding import is_time, with_time_unit
from zarr_gpu.integrations.xarray.updating import StoredDataset
from zarr_gpu.metadata.model import Format, NodeMetadata
from zarr_gpu.options import Options
from zarr_gpu.stores.lease import Lease, leased
from zarr_gpu.threads import cleaning_up, release_locks_on_interrupt

# These attributes are numbers in an array's units, and those name another array that may have no units of its own.
_DEPEND_ON_UNITS = {"add_offset", "scale_factor", "valid_range", "valid_min", "valid_max"}
_BOUNDS_KEYS = ("bounds", "climatology")
_FINE_UNITS, _UNITS_OF_NARROW_COUNTS = ("microseconds", "nanoseconds"), ("hours", "minutes", "seconds")


def open_for_writing(place: Place, zarr_format: Format | None, options: Options) -> Group:
    """Open the group as it is stored now."""
    return open_group(place.store, "r+", path=place.path, zarr_format=zarr_format)._with_options(options)


@release_locks_on_interrupt()
def open_settled(place: Place, zarr_format: Format | None, options: Options) -> Group:
    """Open the group for writing, after an append that is under way has ended, or one that was killed is undone."""
    group = open_for_writing(place, zarr_format, options)
    if APPENDING_KEY in group.attrs:
        with leased(place.store, place.prefix):
            _cut_back(group := open_for_writing(place, zarr_format, options))
    return group


@release_locks_on_interrupt()
def append(dataset: xr.Dataset, group: Group, dim: str) -> Group:
    """Append under the group's lease, or one appender would take another's half-grown arrays for what a kill left."""
    place = group._place
    with leased(place.store, place.prefix):
        _cut_back(group := open_for_writing(place, group.zarr_format, group.config))
        stored = StoredDataset(group, dataset)
        check_unmarked([group, *stored.arrays.values()])
        _check_matches(dataset, stored, dim)
        growing, finer = {}, _finer_units(stored, dim)
        for name in stored.given:
            values = stored.in_stored_form(name, finer.get(name))
            if dim in values.dims:
                growing[name] = values
            elif not stored.holds(name, values):
                raise ValueError(f"{name} does not run along {dim!r}, and differs from what is stored")
        if finer:
            _change_units(stored, finer, dim)
        _grow(group, [(stored.arrays[name], values) for name, values in growing.items()], dim, stored.sizes[dim])
    return group


def _check_matches(dataset: xr.Dataset, stored: StoredDataset, dim: str) -> None:
    if dim not in stored.sizes or dim not in dataset.sizes:
        raise ValueError(f"append_dim={dim!r} is not a dimension of both the stored and the new dataset")
    if square := [name for name, dims in stored.dims.items() if dims.count(dim) > 1]:
        raise ValueError(f"{square[0]} has {dim!r} twice, so it cannot grow along it")
    stored.check_has_all()
    if absent := {name for name, dims in stored.dims.items() if dim in dims} - stored.given.keys():
        raise ValueError(f"the new dataset lacks {', '.join(sorted(absent))}, which must grow along {dim!r}")
    stored.check_sizes({other: size for other, size in dataset.sizes.items() if other != dim})


def _finer_units(stored: StoredDataset, dim: str) -> dict[str, str]:
    """Return finer units for the times of a dataset of one step, where the new ones lie between the stored units.

    One step does not show how far apart the next will be, so xarray stores it in days. Bounds change with their times,
    and precede them in the result.
    """
    if stored.sizes[dim] > 1:
        return {}
    attributes = {name: array.metadata.attributes for name, array in stored.arrays.items()}
    bounds = {
        name: [other for key in _BOUNDS_KEYS if (other := str(own.get(key))) in attributes]
        for name, own in attributes.items()
    }
    finer: dict[str, str] = {}
    for name in sorted(bounds.keys() - {other for others in bounds.values() for other in others}):
        together = [*bounds[name], name]
        if not all(dim in stored.dims[each] and _may_change_units(stored, each) for each in together):
            continue
        is_wide = all(stored.arrays[each].dtype.itemsize == 8 for each in together)
        for unit in (None, *(_FINE_UNITS if is_wide else _UNITS_OF_NARROW_COUNTS)):
            units = {each: with_time_unit(stored.variables[each].encoding["units"], unit) for each in together if unit}
            with suppress(ValueError), warnings.catch_warnings(action="ignore", category=UserWarning):
                for each in together:
                    stored.in_stored_form(each, units.get(each))
                finer |= units
                break
    return finer


def _may_change_units(stored: StoredDataset, name: str) -> bool:
    array = stored.arrays[name]
    is_counted = is_time(stored.given[name]) and "units" in stored.variables[name].encoding
    return is_counted and array.dtype.kind == "i" and _DEPEND_ON_UNITS.isdisjoint(array.metadata.attributes)


def _change_units(stored: StoredDataset, finer: dict[str, str], dim: str) -> None:
    """Count the stored times in finer units. Each array changes in one step, and means the same before and after."""
    counts = {name: stored.in_stored_form(name, units, stored.variables[name]) for name, units in finer.items()}
    group = stored.group
    group.attrs[APPENDING_KEY] = {"dim": dim, "length": stored.sizes[dim]}  # consolidated metadata may fall behind
    for name, values in counts.items():
        _replace_counts(stored.arrays[name], values, finer[name])
        stored.arrays[name] = group.get_array(name)
    del group.attrs[APPENDING_KEY]


def _replace_counts(array: Array, counts: xr.Variable, units: str) -> None:
    metadata = array.metadata
    node = NodeMetadata(metadata.format, "array", metadata.document, {})
    node = with_attributes(node, metadata.attributes | {"units": units})
    build = Build(array._place, {"": node}, True, array.config.durable)
    build.run(lambda: write_values([Write(build.target(array._context), (), counts)]))


def _cut_back(group: Group) -> None:
    """Undo an append that was killed."""
    if APPENDING_KEY in group.attrs:
        arrays = dict(group.arrays())
        with refreshing_once(group.config.durable) as refresh:
            for array in arrays.values():  # the kill may have come before a refresh
                refresh.add(array._place, members_too=False)
            for name, shape in half_grown(group, arrays).items():
                arrays[name].resize(shape)
        del group.attrs[APPENDING_KEY]


def _grow(group: Group, parts: list[tuple[Array, xr.Variable]], dim: str, length: int) -> None:
    """Append encoded values to each array. `length` is that of the arrays now."""
    in_order = sorted(parts, key=lambda part: part[0].path)  # so that two appends never wait for each other
    growths = [_Growth(array, values, values.dims.index(dim)) for array, values in in_order]
    with ExitStack() as stack:
        leases = [stack.enter_context(resizing.reshaping(array._context)) for array, _ in in_order]
        for growth in growths:
            growth.check_length()
        try:
            for growth, lease in zip(growths, leases, strict=True):
                resizing.announce(lease, growth.longer.shape)
            _write_and_lengthen(group, growths, dim, length)
        except BaseException:
            with cleaning_up():  # or else the next append clears what is left
                _undo(group, growths)
                _clear_notes(leases)
            raise
        _clear_notes(leases)


def _clear_notes(leases: list[Lease]) -> None:
    for lease in leases:
        lease.note = None


def _write_and_lengthen(group: Group, growths: "list[_Growth]", dim: str, length: int) -> None:
    def lengthen(chosen: list[_Growth]) -> None:
        if chosen:
            group.attrs[APPENDING_KEY] = {"dim": dim, "length": length}
        # Consolidated metadata is rewritten twice, so that it never shows the whole old dataset beside the new one.
        for some in (chosen[:-1], chosen[-1:]):
            with refreshing_once(group.config.durable):
                for growth in some:
                    growth.lengthen()

    lengthen([growth for growth in growths if growth.must_precede_values])
    write_values(Write(growth.longer._context, growth.region, growth.values) for growth in growths)
    lengthen([growth for growth in growths if not growth.must_precede_values])
    del group.attrs[APPENDING_KEY]


def _undo(group: Group, growths: "list[_Growth]") -> None:
    with refreshing_once(group.config.durable):
        for growth in growths:
            growth.undo()
    change_attributes(group._place, group.zarr_format, {}, [APPENDING_KEY], group.config.durable)


class _Growth:
    """One array's part in an append."""

    def __init__(self, array: Array, values: xr.Variable, axis: int) -> None:
        self._array, self.values, self._axis, length = array, values, axis, array.shape[axis]
        self.longer = with_shape(array, shape_along(array.shape, axis, length + values.shape[axis]))
        self.region = (*[slice(None)] * axis, slice(length, None))
        self.must_precede_values = array.store.hides_outside_shape  # Icechunk takes no chunk outside the shape
        if self.longer.metadata.grid != array.metadata.grid:  # the stored document does not have the new chunks yet
            self.longer = Array(replace(self.longer._context, has_document=False))

    def check_length(self) -> None:
        if check_in_place(self._array._context) != self._array.shape:
            raise self._resized()

    def _resized(self) -> ValueError:
        return ValueError(f"{self._array._place.name} was resized by another writer during this append")

    def lengthen(self) -> None:
        shape = resizing.reserve(self._array._context, self.values.shape, self._axis).metadata.shape
        if shape != self.longer.shape:
            raise self._resized()

    def undo(self) -> None:
        with node_lock(self._array.store, self._array.path):
            resizing.resize(self.longer._context, self._array.shape)
        if not self.must_precede_values:
            discard_outside(self.longer._context, self._array.shape, lambda: None)
