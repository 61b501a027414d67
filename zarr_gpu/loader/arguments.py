"""Checks what samplers and the loader are given, and brings it into the form that they work with."""

import inspect
import operator
import sys
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from zarr_gpu.cuda.arrays import as_array, export
from zarr_gpu.tables import Table, Values

Indices: TypeAlias = range | Table
P = ParamSpec("P")

# Sums and products of positions must stay within 64 bits.
MAX_POSITION = 1 << 60

_IN_CAST = "wrap the array in Cast(array, dtype, scale=, offset=)"
_AUTOMATIC = "the loader reads ahead on threads of its own; prefetch= says how far"
# Options that other loaders have, or that belong to another of our classes.
_ELSEWHERE = {
    **dict.fromkeys(("dtype", "scale", "offset", "mean", "std"), _IN_CAST),
    **dict.fromkeys(("num_workers", "pin_memory", "prefetch_factor", "persistent_workers"), _AUTOMATIC),
    **dict.fromkeys(("indices", "positions", "weights"), "give it to the sampler"),
    **dict.fromkeys(("batch_size", "shuffle", "seed", "transform", "framework"), "give it to the Loader"),
    "remainder": "give it to the Loader",
    "foreground": "give it to Patches",
    "buffer_bytes": "give it to Rows",
    "collate_fn": "use transform=",
    "device": "open the arrays with device=",
}


def explains_unknown_options(init: Callable[P, None]) -> Callable[P, None]:
    """Make a constructor say where an option belongs that other loaders, or our other classes, take."""
    taker, known = init.__qualname__.partition(".")[0], inspect.signature(init).parameters

    @wraps(init)
    def checked(*arguments: P.args, **options: P.kwargs) -> None:
        for name in options:
            if name not in known:
                hint = f": {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""
                raise TypeError(f"{taker} has no option {name!r}{hint}")
        init(*arguments, **options)

    return checked


@dataclass(frozen=True)
class Transform:
    """A user's function of a batch or a sample, which gets a seed too if it takes one."""

    function: Callable[..., Any]
    takes_seed: bool
    is_by_name: bool  # since the seed is not its second positional parameter

    @classmethod
    def of(cls, function: Callable[..., Any] | None) -> "Transform | None":
        if function is None:
            return None
        if not callable(function):
            raise TypeError(f"transform must be a function, not {type(function).__name__}")
        return cls(function, *_seed_passing(function))

    def __call__(self, values: Any, seed: int) -> Any:
        if not self.takes_seed:
            return self.function(values)
        return self.function(values, seed=seed) if self.is_by_name else self.function(values, seed)


def _seed_passing(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Return whether it has a parameter `seed` or a second one without a default, and whether that must be named."""
    called: Any = function
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    if module is not None and type(function).__call__ is module.__call__:  # which takes anything
        called = called.forward
    try:
        signature = _signature(called)
    except (TypeError, ValueError):  # some compiled functions have no signature
        return False, False
    parameters = list(signature.parameters.values())
    named = [each for each in parameters[1:] if not _is_variadic(each)]
    if isinstance(function, partial):
        named = [each for each in named if each.name not in function.keywords]
    required = [each for each in named if each.default is each.empty]
    second = [each for each in required[:1] if each.kind is not each.KEYWORD_ONLY]
    seed = next((each for each in named if each.name == "seed"), second[0] if second else None)
    if not parameters or any(each is not seed for each in required):
        raise TypeError(f"transform must take the values and at most a seed, not {signature}")
    return seed is not None, seed is not None and (seed.kind is seed.KEYWORD_ONLY or seed is not parameters[1])


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator's wrapper has the parameters of what it wraps only if it passes on any arguments."""
    with suppress(TypeError, ValueError):
        own = inspect.signature(function, follow_wrapped=False)
        if not any(map(_is_variadic, own.parameters.values())):
            return own
    return inspect.signature(function)


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def checksum(*tables: Indices | Values) -> int:
    """Compute a checksum of numbers, whatever the machine's byte order."""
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


def as_count(count: Any) -> int:
    """Check the number of samples in an epoch."""
    if (number := at_least(count, 0, "count")) > MAX_POSITION:
        raise ValueError(f"a sampler has at most {MAX_POSITION} samples, not {number}")
    return number


def as_integers(values: Any, what: str) -> Table:
    """Return a copy of `values` as int64."""
    table = on_host(values)
    if table.size and table.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {table.dtype}")
    if table.size and max(int(table.max()), -int(table.min())) > MAX_POSITION:
        raise ValueError(f"{what} must lie within {MAX_POSITION} of zero")
    return table.astype(np.int64)


def as_indices(indices: Any, count: int, what: str = "indices") -> Indices:
    """Return the numbers below `count` that a list, mask, range or slice chooses. With a step of 1 they are a range."""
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
    """Return a setting for each name, from one for all or a mapping of some. None stands for no setting."""
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, setting)
    if unknown := [name for name in setting if name not in names]:
        raise ValueError(f"{what} names {unknown[0]!r}, and the arrays are {', '.join(map(repr, names))}")
    return {name: setting.get(name) for name in names}
