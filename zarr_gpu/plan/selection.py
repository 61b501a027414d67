"""A selection: where each position of a result lies in the array. Selections compose, with no I/O."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.tables import Shape, Table


class Line(NamedTuple):
    """The coordinate `start + step * i` at position `i` of the result's dimension `dim`; constant without one."""

    start: int
    step: int = 0
    dim: int | None = None


#: A table has the result's rank, and broadcasts to its shape.
AxisMap: TypeAlias = Line | Table


@dataclass(frozen=True, eq=False)
class Selection:
    shape: Shape
    maps: tuple[AxisMap, ...]  # one per axis of the array; all within its bounds
    is_scalar: bool = False  # NumPy would give an item, not a 0-d array

    @classmethod
    def whole(cls, shape: Shape) -> "Selection":
        return cls(shape, tuple(Line(0, 1, axis) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def coordinates(self, axis: int) -> Table:
        """The map of `axis` as a table."""
        found = self.maps[axis]
        if not isinstance(found, Line):
            return found
        shape = [size if dim == found.dim else 1 for dim, size in enumerate(self.shape)]
        return (found.start + found.step * np.arange(math.prod(shape))).reshape(shape)

    def start_along(self, axis: int) -> int:
        """The least coordinate of a selection that is not empty."""
        if not isinstance(found := self.maps[axis], Line):
            return int(found.min())
        return found.start + (0 if found.dim is None else min(found.step * (self.shape[found.dim] - 1), 0))

    def end_along(self, axis: int) -> int:
        """One past the furthest coordinate of a selection that is not empty."""
        if not isinstance(found := self.maps[axis], Line):
            return int(found.max()) + 1
        return found.start + (0 if found.dim is None else max(found.step * (self.shape[found.dim] - 1), 0)) + 1

    def then(self, inner: "Selection") -> "Selection":
        """What `inner` selects from this selection's result."""
        return Selection(inner.shape, tuple(_compose(outer, inner) for outer in self.maps), inner.is_scalar)


def _compose(outer: AxisMap, inner: Selection) -> AxisMap:
    if not isinstance(outer, Line):
        found = outer[tuple(0 if size == 1 else inner.coordinates(dim) for dim, size in enumerate(outer.shape))]
        return found if found.ndim else Line(int(found))
    if outer.dim is None:
        return outer
    chosen = inner.maps[outer.dim]
    if isinstance(chosen, Line):
        return Line(outer.start + outer.step * chosen.start, outer.step * chosen.step, chosen.dim)
    return outer.start + outer.step * chosen
