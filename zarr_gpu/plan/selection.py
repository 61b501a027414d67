"""Selections, and how index keys become them: by NumPy's rules, by the orthogonal ones, or by whole chunks.

A `Selection` says where each position of a result lies in the array. Selections compose, with no I/O.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.tables import Flags, Shape, Table, Values

Indexer: TypeAlias = Callable[[Any, Shape], "Selection"]

_VALID = "only integers, slices, ..., None and integer or boolean arrays are valid indices"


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


def numpy_index(key: Any, shape: Shape, points_first: bool = False) -> Selection:
    """Index arrays broadcast together, and their dimensions come first unless they stand side by side."""
    given = _terms(key)
    terms = _cover(given, shape)
    if not any(isinstance(term, np.ndarray) for term, _ in terms):
        return _outer_selection(terms, shape, given)
    pointwise = [place for place, term in enumerate(given) if isinstance(term, int | np.ndarray)]
    leading = next(place for place, (term, _) in enumerate(terms) if isinstance(term, int | np.ndarray))
    before = leading if not points_first and pointwise[-1] - pointwise[0] + 1 == len(pointwise) else 0
    points_shape, points = _points(terms, shape)
    maps: dict[int, AxisMap] = {}
    lengths: list[int] = []
    for term, axis in terms:
        if term is None:
            lengths.append(1)
        elif isinstance(term, slice):
            dim = len(lengths) + (len(points_shape) if len(lengths) >= before else 0)
            maps[axis], length = _line(term, shape[axis], dim)
            lengths.append(length)
        elif isinstance(term, int):
            maps[axis] = Line(_position(term, shape[axis], axis))
    for axis, table in points.items():
        maps[axis] = _placed(table, before + len(points_shape) - table.ndim, len(lengths) + len(points_shape))
    return Selection((*lengths[:before], *points_shape, *lengths[before:]), tuple(maps[a] for a in range(len(shape))))


def points_index(key: Any, shape: Shape) -> Selection:
    return numpy_index(key, shape, points_first=True)


def outer_index(key: Any, shape: Shape) -> Selection:
    """Select as `oindex` does: each index array along its own axes, whatever the others do."""
    given = _terms(key)
    return _outer_selection(_cover(given, shape), shape, given)


def block_index(key: Any, shape: Shape, grid: ChunkGrid) -> Selection:
    """Integers and slices count cells of the grid. No axis is dropped."""
    counts, ranges = grid.counts(shape), []
    for term, axis in _cover(_terms(key), counts):
        if isinstance(term, int):
            first = _position(term, counts[axis], axis)
            cells = [first, first + 1]
        elif isinstance(term, slice) and term.step in (None, 1):
            cells = list(term.indices(counts[axis])[:2])
        else:
            raise IndexError("blocks are selected by integers, and slices with a step of 1")
        ranges.append(slice(*grid.axes[axis].start_of(np.array(cells)).tolist()))
    return numpy_index((*ranges, ...), shape)


def _terms(key: Any) -> list[Any]:
    """The key's items as ints, slices, None, Ellipsis, and arrays of integers or booleans."""
    return [_term(item) for item in (key if isinstance(key, tuple) else (key,))]


def _term(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if hasattr(item, "__index__") and not hasattr(item, "shape") and not isinstance(item, bool):
        return operator.index(item)
    array = np.asarray(item)
    if not array.size and not isinstance(item, np.ndarray) and array.dtype.kind == "f":
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"{_VALID}, not {type(item).__name__} of {array.dtype}")
    return array if array.ndim or array.dtype.kind == "b" else int(array)


def _axes_taken(term: Any) -> int:
    if term is None or term is Ellipsis:
        return 0
    return term.ndim if isinstance(term, np.ndarray) and term.dtype.kind == "b" else 1


def _cover(terms: list[Any], shape: Shape) -> list[tuple[Any, int]]:
    """Each term with its first axis, and whole slices for the axes that no term names."""
    ellipses = [place for place, term in enumerate(terms) if term is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis")
    taken = sum(map(_axes_taken, terms))
    if taken > len(shape):
        raise IndexError(f"too many indices: the array has {len(shape)} axes, but {taken} were indexed")
    gap = ellipses[0] if ellipses else len(terms)
    covered, axis = [], 0
    for term in terms[:gap] + [slice(None)] * (len(shape) - taken) + terms[gap + 1 :]:
        covered.append((term, axis))
        axis += _axes_taken(term)
    return covered


def _outer_selection(terms: list[tuple[Any, int]], shape: Shape, given: list[Any]) -> Selection:
    maps: list[AxisMap] = []
    lengths: list[int] = []
    placed: list[tuple[int, int, Table]] = []
    for term, axis in terms:
        if term is None:
            lengths.append(1)
        elif isinstance(term, int):
            maps.append(Line(_position(term, shape[axis], axis)))
        elif isinstance(term, slice):
            line, length = _line(term, shape[axis], len(lengths))
            maps.append(line)
            lengths.append(length)
        else:
            points_shape, points = _points([(term, axis)], shape)
            placed += [(taken, len(lengths), table) for taken, table in points.items()]
            maps += points.values()
            lengths += points_shape
    for axis, dim, table in placed:
        maps[axis] = _placed(table, dim, len(lengths))
    return Selection(tuple(lengths), tuple(maps), not lengths and len(given) == len(shape))


def _points(terms: list[tuple[Any, int]], shape: Shape) -> tuple[Shape, dict[int, Table]]:
    """The shape that the index arrays among the terms broadcast to, and the coordinates on each of their axes."""
    shapes: list[Shape] = []
    points: dict[int, Table] = {}
    unchecked: dict[int, Values] = {}
    for term, axis in terms:
        if not isinstance(term, np.ndarray):
            continue
        if term.dtype.kind == "b":
            columns = _mask_coordinates(term, shape, axis)
            points.update(enumerate(columns, axis))
            shapes.append(columns[0].shape if columns else (int(term),))
        else:
            unchecked[axis] = term
            shapes.append(term.shape)
    try:
        points_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {', '.join(map(str, shapes))} do not broadcast together") from None
    for axis, table in unchecked.items():
        points[axis] = table.astype(np.int64) if 0 in points_shape else _positions(table, shape[axis], axis)
    return points_shape, points


def _mask_coordinates(mask: Flags, shape: Shape, first_axis: int) -> Sequence[Table]:
    for axis, length in enumerate(mask.shape, first_axis):
        if length not in (0, shape[axis]):
            raise IndexError(f"a mask of length {length} does not match axis {axis} of size {shape[axis]}")
    if not mask.ndim:
        return []
    # Several times quicker than `nonzero` of more than one axis.
    columns = [np.flatnonzero(mask)]
    for length in mask.shape[:0:-1]:
        above = columns[0] // max(length, 1)
        columns[0] -= above * length
        columns.insert(0, above)
    return columns


def _line(term: slice, size: int, dim: int) -> tuple[Line, int]:
    chosen = range(size)[term]
    return Line(chosen.start, chosen.step if len(chosen) > 1 else 1, dim), len(chosen)


def _position(index: int, size: int, axis: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return index % size


def _positions(indices: Values, size: int, axis: int) -> Table:
    """A copy, so that a lazy view does not follow the caller's array. Unsigned indices are checked before the cast."""
    lowest = int(indices.min())
    _position(lowest, size, axis)
    _position(int(indices.max()), size, axis)
    table = indices.astype(np.int64)
    return table % size if lowest < 0 else table


def _placed(table: Table, first_dim: int, rank: int) -> Table:
    return table.reshape((1,) * first_dim + table.shape + (1,) * (rank - first_dim - table.ndim))
