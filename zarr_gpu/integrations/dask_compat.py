"""All that is used of dask beyond its public API, so that a new release of dask is checked in one place."""

from typing import Any

_CONSTANT_LAYERS = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_REARRANGING_LAYERS = {"astype", "broadcast_to", "getitem", "rechunk", "transpose"}


def meta_of(values: Any) -> Any:
    """Return the empty array by which a dask array shows the kind of its blocks."""
    return values._meta


def layer_names(values: Any) -> set[str]:
    """Return the names of the operations that made a dask array, without their tokens."""
    return {str(name).partition("-")[0] for name in getattr(values.dask, "layers", ())}


def is_constant(values: Any) -> bool:
    """Return whether a dask array was made by `zeros`, `full` or the like, and so reads nothing."""
    return bool(names := layer_names(values) - _REARRANGING_LAYERS) and names <= _CONSTANT_LAYERS
