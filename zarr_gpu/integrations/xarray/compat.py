"""All that is used of xarray beyond its public API, so that a new release of xarray is checked in one place."""

# ruff: noqa: E402
from typing import Any

import xarray as xr

from zarr_gpu.errors import UnsupportedError

_OLDEST_RELEASE = (2026, 9)

if tuple(map(int, xr.__version__.split(".")[:2])) < _OLDEST_RELEASE:
    raise UnsupportedError(f"zarr_gpu needs xarray 2026.9 or later, and finds {xr.__version__}")

from xarray.backends import AbstractDataStore, BackendArray, StoreBackendEntrypoint
from xarray.backends.api import DATAARRAY_NAME, DATAARRAY_VARIABLE
from xarray.backends.zarr import FillValueCoder, encode_zarr_variable
from xarray.coding.times import TIME_UNITS
from xarray.coding.variables import CFScaleOffsetCoder
from xarray.conventions import encode_dataset_coordinates
from xarray.core import indexing
from xarray.core.variable import as_compatible_data

__all__ = [
    "DATAARRAY_NAME",
    "DATAARRAY_VARIABLE",
    "TIME_UNITS",
    "AbstractDataStore",
    "BackendArray",
    "CFScaleOffsetCoder",
    "FillValueCoder",
    "OperatorHooks",
    "StoreBackendEntrypoint",
    "as_compatible_data",
    "encode_dataset_coordinates",
    "encode_zarr_variable",
    "held_by",
    "indexing",
    "was_chunked_by_opening",
    "with_variables",
]


def held_by(variable: xr.Variable) -> Any:
    """Return the variable's array, or its lazy wrapper, where `variable.data` would read the values."""
    return variable._data


def with_variables(model: Any, variables: dict[Any, xr.Variable], own: xr.Variable | None = None) -> Any:
    """Return a Dataset with other variables, or a DataArray with other coordinates and `own` as its variable.

    It keeps the indexes and the variables' classes, which the public constructors do not.
    """
    return model._replace(variables) if own is None else model._replace(own, variables, indexes=dict(model.xindexes))


def was_chunked_by_opening(layer_names: set[str]) -> bool:
    """Return whether a dask array with these layers has the blocks of `open_dataset(chunks=)`, and not of `chunk`."""
    return "open_dataset" in layer_names and "rechunk" not in layer_names


class OperatorHooks(xr.Variable):
    """A variable whose subclass sees the other operand of each of Python's operators, and the result."""

    __slots__ = ()

    def _operand(self, other: Any) -> Any:
        raise NotImplementedError

    def _result(self, result: Any) -> Any:
        raise NotImplementedError

    def _unary_op(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        return self._result(super()._unary_op(f, *args, **kwargs))

    def _binary_op(self, other: Any, f: Any, reflexive: bool = False) -> Any:
        return self._result(super()._binary_op(self._operand(other), f, reflexive))

    def _inplace_binary_op(self, other: Any, f: Any) -> Any:
        return super()._inplace_binary_op(self._operand(other), f)
