"""Checks of what samplers and the loader are given."""

import operator
import zlib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import as_array, export
from zarr_gpu.tables import Table, Values

Indices: TypeAlias = range | Table

# Sums and products of positions must stay within 64 bits.
MAX_POSITION = 1 << 60

_IN_CAST = "wrap the array in Cast(array, dtype, scale=, offset=)"
_AUTOMATIC = "the loader reads ahead on threads of its own; prefetch= says how far"
# Options that other loaders have, or that belong to another of our classes.
_ELSEWHERE = {
    **dict.fromkeys(("dtype", "scale", "offset", "mean", "std"), _IN_CAST),
    **dict.fromkeys(("num_workers", "pin_memory", "prefetch_factor", "persistent_workers"), _AUTOMATIC),
    **dict.fromkeys(("indices", "positions"), "give it to the sampler"),
    **dict.fromkeys(("batch_size", "shuffle", "seed", "transform", "framework"), "give it to the Loader"),
    "buffer_bytes": "give it to Rows",
    "collate_fn": "use transform=",
    "device": "open the arrays with device=",
}


def refuse_options(unknown: Mapping[str, object], taker: str) -> None:
    for name in unknown:
        raise TypeError(f"{taker} has no option {name!r}" + (f": {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""))


def checksum(*tables: Indices | Values) -> int:
    """Of numbers, whatever the machine's byte order."""
    total = 0
    for each in tables:
        table = np.array([each.start, each.stop]) if isinstance(each, range) else each
        total = zlib.crc32(repr(table.shape).encode(), total)
        total = zlib.crc32(np.ascontiguousarray(table, table.dtype.newbyteorder("<")).data, total)
    return total


def on_host(values: Any) -> Values:
    return export(as_array(values), "numpy")


def at_least(value: Any, least: int, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def as_integers(values: Any, what: str) -> Table:
    """A copy."""
    table = on_host(values)
    if table.size and table.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {table.dtype}")
    if table.size and max(int(table.max()), -int(table.min())) > MAX_POSITION:
        raise ValueError(f"{what} must lie within {MAX_POSITION} of zero")
    return table.astype(np.int64)


def as_indices(indices: Any, count: int, what: str = "indices") -> Indices:
    """Numbers below `count`, from a list, a mask, a range or a slice. The last two with a step of 1 stay a range."""
    if indices is None or isinstance(indices, slice):
        indices = range(count)[indices or slice(None)]
    if isinstance(indices, range):
        _check_bounds([*indices[:1], *indices[-1:]], count, what)
        if indices.step == 1:
            return indices if indices else range(0)
        return np.arange(indices.start, indices.stop, indices.step)
    table = on_host(indices)
    if table.ndim != 1:
        raise ValueError(f"{what} must have one axis, not the shape {table.shape}")
    if table.dtype.kind == "b":
        if len(table) != count:
            raise ValueError(f"{what} is a mask of length {len(table)}, and there are {count} to choose from")
        return np.flatnonzero(table)
    table = as_integers(table, what)
    _check_bounds([int(table.min()), int(table.max())] if len(table) else [], count, what)
    return table


def _check_bounds(extremes: list[int], count: int, what: str) -> None:
    for index in extremes:
        if not 0 <= index < count:
            raise IndexError(f"{what} has {index}, and there are {count} to choose from")


def look_up(indices: Indices, numbers: Table) -> Table:
    return numbers + indices.start if isinstance(indices, range) else indices[numbers]


def listed(indices: Indices) -> Table:
    return look_up(indices, np.arange(len(indices)))


def by_name(setting: Any, names: Collection[str], what: str) -> dict[str, Any]:
    """From one value for all the names, or a mapping of some. None stands for no value."""
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, setting)
    if unknown := [name for name in setting if name not in names]:
        raise ValueError(f"{what} names {unknown[0]!r}, and the arrays are {', '.join(map(repr, names))}")
    return {name: setting.get(name) for name in names}
