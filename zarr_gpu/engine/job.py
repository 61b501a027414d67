"""One array's share of a read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.engine.placement import Placement, place_chunks
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.target import Target
from zarr_gpu.plan.pieces import Picks, Plan
from zarr_gpu.tables import Shape, Table, Values, expand

Field: TypeAlias = str | list[str] | None


@dataclass(frozen=True, eq=False)
class Padding:
    plan: Plan
    value: Values  # 0-d, of the target's type


@dataclass(frozen=True, eq=False)
class Job:
    stored: StoredArray
    plan: Plan
    target: Target
    field: Field = None
    padding: Padding | None = None

    @cached_property
    def placement(self) -> Placement:
        return place_chunks(self.stored.layout, self.plan.chunks)

    @cached_property
    def shapes(self) -> Table:
        """Of each chunk."""
        return self.stored.layout.grid.shapes_of(self.plan.chunks)

    @cached_property
    def decoded_bytes(self) -> Table:
        """Of each chunk; for variable-length types, of its references alone."""
        grid, item_bytes = self.stored.layout.grid, self.stored.metadata.dtype.itemsize
        if grid.is_regular:
            return np.full(len(self.plan.chunks), math.prod(grid.largest_shape) * item_bytes)
        return self.shapes.prod(axis=1) * item_bytes

    def shapes_at(self, rows: Table) -> Iterable[Shape]:
        """May go on past the last row."""
        grid = self.stored.layout.grid
        return repeat(grid.largest_shape) if grid.is_regular else map(tuple, self.shapes[rows].tolist())

    def largest_bytes(self, rows: slice = slice(None)) -> int:
        """The most of `decoded_bytes` among these rows."""
        return self.decoded_bytes.item(0) if self.stored.layout.grid.is_regular else int(self.decoded_bytes[rows].max())

    @property
    def likely_stored_bytes(self) -> Table:
        """Room for each chunk if it did not compress at all."""
        return self.decoded_bytes + self.decoded_bytes // 64 + 256

    def end_along(self, axis: int) -> int:
        """One past the furthest item that it reads along an axis of the array."""
        plan = self.plan
        origins = self.stored.layout.grid.starts_of(plan.chunks)[plan.row, axis]
        for dim, kind in enumerate(plan.dims):
            start, count = plan.start[:, dim], plan.count[:, dim]
            if isinstance(kind, Picks) and axis in kind.axes:
                piece, within = expand(count)
                return (
                    int((origins[piece] + kind.local[kind.axes.index(axis)][start[piece] + within]).max(initial=-1)) + 1
                )
            if not isinstance(kind, Picks) and kind.axis == axis:
                return int((origins + start + (count - 1) * max(kind.step, 0)).max(initial=-1)) + 1
        raise AssertionError("every axis belongs to a dimension")

    def take(self, rows: Table) -> "Job":
        """The job for these chunks alone, in this order."""
        plan = self.plan.take(rows)
        return self if plan is self.plan and self.padding is None else Job(self.stored, plan, self.target, self.field)


def field_dtype(dtype: np.dtype[Any], field: Field) -> np.dtype[Any]:
    """The type that selecting a field, or a list of them, gives."""
    if field is None:
        return dtype
    for name in [field] if isinstance(field, str) else field:
        if name not in (dtype.names or ()):
            raise IndexError(f"{dtype} has no field {name!r}")
    return dtype[field] if isinstance(field, str) else np.dtype([(name, dtype[name]) for name in field])
