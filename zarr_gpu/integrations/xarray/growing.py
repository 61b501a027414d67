"""Lengthens all the arrays along a dimension, so that a failure or a kill leaves the dataset as it was.

Values are written beyond the arrays' ends, where no reader looks, and only then do the arrays grow, one by one.
Meanwhile an attribute of the group holds the old length, which counts if they are found to differ.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import xarray as xr

from zarr_gpu.array import Array
from zarr_gpu.engine.coherence import check_in_place, node_lock
from zarr_gpu.engine.write import discard_outside
from zarr_gpu.group import Group
from zarr_gpu.hierarchy import resizing
from zarr_gpu.hierarchy.consolidation import refreshing_once
from zarr_gpu.hierarchy.node import change_attributes
from zarr_gpu.hierarchy.unfinished import APPENDING_KEY
from zarr_gpu.integrations.xarray.decoding import dimensions_of
from zarr_gpu.integrations.xarray.encoding import store_values
from zarr_gpu.stores.lease import Lease
from zarr_gpu.tables import Shape
from zarr_gpu.threads import cleaning_up, release_locks_on_interrupt


def _with_shape(array: Array, shape: Shape) -> Array:
    """A handle only: the store does not change."""
    return Array(resizing.reshaped(array._context, shape))


def settled_arrays(group: Group) -> dict[str, Array]:
    """As they were before an append that is unfinished, or else as they are."""
    arrays = dict(group.arrays())
    if APPENDING_KEY in group.metadata.attributes:  # consolidated metadata may not know that the last one has grown
        stored = Group(group._place, group.metadata, group.config)
        arrays = {name: stored.get_array(name) for name in arrays}
    return arrays | {name: _with_shape(arrays[name], shape) for name, shape in _half_grown(group, arrays).items()}


def _half_grown(group: Group, arrays: Mapping[str, Array]) -> dict[str, Shape]:
    """The old shapes of those arrays that an append has lengthened, if it has not lengthened them all."""
    mark: Any = group.metadata.attributes.get(APPENDING_KEY)
    if not (isinstance(mark, dict) and type(length := mark.get("length")) is int and length >= 0):
        return {}
    axes = {
        name: dims.index(mark["dim"]) for name, a in arrays.items() if mark.get("dim") in (dims := dimensions_of(a))
    }
    lengths = {name: arrays[name].shape[axis] for name, axis in axes.items()}
    if min(lengths.values(), default=None) != length:
        return {}
    return {name: _along(arrays[name].shape, axes[name], length) for name in axes if lengths[name] > length}


def _along(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def cut_back(group: Group) -> None:
    """Undoes an append that was killed."""
    if APPENDING_KEY in group.attrs:
        arrays = dict(group.arrays())
        with refreshing_once(group.config.durable) as refresh:
            for array in arrays.values():  # the kill may have come before a refresh
                refresh.add(array._place, members_too=False)
            for name, shape in _half_grown(group, arrays).items():
                arrays[name].resize(shape)
        del group.attrs[APPENDING_KEY]


@release_locks_on_interrupt()
def grow(group: Group, parts: list[tuple[Array, xr.Variable]], dim: str, length: int) -> None:
    """`length` is that of the arrays now."""
    in_order = sorted(parts, key=lambda part: part[0].path)  # so that two appends never wait for each other
    growths = [_Growth(array, values, values.dims.index(dim)) for array, values in in_order]
    with ExitStack() as stack:
        leases = [stack.enter_context(resizing.reshaping(array._context)) for array, _ in in_order]
        for growth in growths:
            growth.check_length()
        try:
            for growth, lease in zip(growths, leases, strict=True):
                resizing.announce(lease, growth.longer.shape)
            _grow(group, growths, dim, length)
        except BaseException:
            with cleaning_up():  # or else the next append clears what is left
                _undo(group, growths)
                _clear_notes(leases)
            raise
        _clear_notes(leases)


def _clear_notes(leases: list[Lease]) -> None:
    for lease in leases:
        lease.note = None


def _grow(group: Group, growths: "list[_Growth]", dim: str, length: int) -> None:
    def show(chosen: list[_Growth]) -> None:
        if chosen:
            group.attrs[APPENDING_KEY] = {"dim": dim, "length": length}
        # Consolidated metadata is rewritten twice, so that it never shows the whole old dataset beside the new one.
        for some in (chosen[:-1], chosen[-1:]):
            with refreshing_once(group.config.durable):
                for growth in some:
                    growth.show()

    show([growth for growth in growths if growth.must_precede_values])
    store_values((growth.longer, growth.region, growth.values) for growth in growths)
    show([growth for growth in growths if not growth.must_precede_values])
    del group.attrs[APPENDING_KEY]


def _undo(group: Group, growths: "list[_Growth]") -> None:
    with refreshing_once(group.config.durable):
        for growth in growths:
            growth.undo()
    change_attributes(group._place, group.zarr_format, {}, [APPENDING_KEY], group.config.durable)


class _Growth:
    def __init__(self, array: Array, values: xr.Variable, axis: int) -> None:
        self._array, self.values, self._axis, length = array, values, axis, array.shape[axis]
        self.longer = _with_shape(array, _along(array.shape, axis, length + values.shape[axis]))
        self.region = (*[slice(None)] * axis, slice(length, None))
        self.must_precede_values = array.store.hides_outside_shape  # Icechunk takes no chunk outside the shape
        if self.longer.metadata.grid != array.metadata.grid:  # the stored document does not have the new chunks yet
            self.longer = Array(replace(self.longer._context, has_document=False))

    def check_length(self) -> None:
        if check_in_place(self._array._context) != self._array.shape:
            raise self._resized()

    def _resized(self) -> ValueError:
        return ValueError(f"{self._array._place.name} was resized by another writer during this append")

    def show(self) -> None:
        shape = resizing.reserve(self._array._context, self.values.shape, self._axis).metadata.shape
        if shape != self.longer.shape:
            raise self._resized()

    def undo(self) -> None:
        with node_lock(self._array.store, self._array.path):
            resizing.resize(self.longer._context, self._array.shape)
        if not self.must_precede_values:
            discard_outside(self.longer._context, self._array.shape, lambda: None)
