"""Named arrays whose samples lie along the first axis, each made of one source or of several end to end."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from zarr_gpu.group import Group
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.loader.arguments import on_host
from zarr_gpu.loader.cast import UNCHANGED, Cast, Conversion, unwrap
from zarr_gpu.loader.compat import is_xarray_variable
from zarr_gpu.loader.order import Blocks
from zarr_gpu.loader.requests import Request, check_alike, from_sources, in_memory
from zarr_gpu.loader.sources import Filling, Source, Sources, locate_rows, runs_of
from zarr_gpu.loader.sparse import Compressed, by_rows, is_sparse, sparse_rows
from zarr_gpu.tables import Table, Values, offsets_of
from zarr_gpu.views import Indexable

# Rows of a sparse matrix ignore chunk boundaries, so a block of this many chunks decodes one more.
_SPARSE_BLOCK_CHUNKS = 2
# More lengths than this would drown a message.
_SPELT_SOURCES = 8


class Column(ABC):
    """The rows of one name."""

    row_bytes: int  # in a buffer

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.starts = offsets_of(np.array(lengths, np.int64))

    @abstractmethod
    def request(self, rows: Table) -> Request:
        """Request these rows. `rows` may have any shape."""

    @abstractmethod
    def blocks(self) -> Blocks | None:
        """Divide the rows into those that share their chunks. None if any rows are as cheap as any others."""


class StoredColumn(Column):
    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        for source in sources:
            if not source.shape:
                raise ValueError(f"{source.name} has no axes, so it has no rows")
            source.conversion.check(source.shape[1:], source.name)
        check_alike(((source.name, source.shape[1:], source.dtype) for source in sources), name)
        super().__init__([source.shape[0] for source in sources])
        self._sources, self._together, self._row_shape = sources, Sources(sources), sources[0].shape[1:]
        self.row_bytes = math.prod(self._row_shape) * sources[0].dtype.itemsize

    def request(self, rows: Table) -> Request:
        def fill(values: Any) -> Filling:
            (owner, runs), flat = runs_of(self.starts, rows.reshape(-1)), values.reshape(rows.size, *self._row_shape)
            return self._together.fill_runs(owner, runs, flat)

        return from_sources(self._sources[0], rows.shape + self._row_shape, fill)

    def blocks(self) -> Blocks:
        return Blocks.joined([source.blocks() for source in self._sources])


class SparseColumn(Column):
    def __init__(self, name: str, matrices: Sequence[Compressed]) -> None:
        check_alike(((matrix.name, matrix.shape[1:], matrix.data.dtype) for matrix in matrices), name)
        super().__init__([matrix.shape[0] for matrix in matrices])
        self._matrices = matrices
        self._row_entries = max(1, sum(matrix.data.shape[0] for matrix in matrices) // max(sum(self.lengths), 1))
        self.row_bytes = self._row_entries * (matrices[0].data.dtype.itemsize + matrices[0].indices.dtype.itemsize)

    def request(self, rows: Table) -> Request:
        return sparse_rows(self._matrices, self.starts, rows)

    def blocks(self) -> Blocks:
        chunk_entries = max(matrix.data.blocks().longest for matrix in self._matrices)
        length = max(1, _SPARSE_BLOCK_CHUNKS * chunk_entries // self._row_entries)
        return Blocks.joined([Blocks.regular(length, count) for count in self.lengths])


class MemoryColumn(Column):
    def __init__(self, name: str, parts: Sequence[tuple[Values, Conversion]]) -> None:
        for values, conversion in parts:
            if not values.ndim:
                raise ValueError(f"{name!r} has no axes, so it has no rows; positions=True tells the sources apart")
            conversion.check(values.shape[1:], repr(name))
        super().__init__([len(values) for values, _ in parts])
        if len(parts) > 1:
            parts = [(np.concatenate([conversion.apply(values) for values, conversion in parts]), UNCHANGED)]
        self._values, self._conversion = parts[0]
        self.row_bytes = math.prod(self._values.shape[1:]) * self._conversion.dtype_from(self._values.dtype).itemsize

    def request(self, rows: Table) -> Request:
        return in_memory(np.ascontiguousarray(self._values[rows]), self._conversion)

    def blocks(self) -> None:
        return None


class Columns:
    """Columns of one length. Those with several sources agree on where each starts."""

    def __init__(self, arrays: Any, positions: bool) -> None:
        named = parts_by_name(arrays, positions, lambda items: any(map(_is_array, items)))
        check_dimensions(named, range(1))
        device = device_among(named)
        self.by_name = {name: _column(name, [unwrap(part) for part in parts], device) for name, parts in named.items()}
        leader, most = max(self.by_name.items(), key=lambda item: len(item[1].lengths))
        self.count, self.starts, self._positions = sum(most.lengths), most.starts, positions
        for name, column in self.by_name.items():
            if column.lengths not in (most.lengths, [self.count]):
                raise ValueError(f"{name!r} has {_spelt(column.lengths)} rows, and {leader!r} {_spelt(most.lengths)}")

    @property
    def edges(self) -> Table:
        """Where each source starts, and where the last ends."""
        return np.append(self.starts, self.count)

    def positions(self, rows: Table) -> dict[str, Request]:
        return position_requests(*locate_rows(self.starts, rows)) if self._positions else {}


def _spelt(lengths: list[int]) -> str:
    if len(lengths) <= _SPELT_SOURCES:
        return " + ".join(map(str, lengths))
    return (
        f"{sum(lengths)} (from {len(lengths)} sources; arrays in a list lie end to end, and np.stack makes them rows)"
    )


def position_requests(source: Table, position: Table) -> dict[str, Request]:
    return {"source": in_memory(source), "position": in_memory(position)}


def parts_by_name(arrays: Any, positions: bool, are_parts: Callable[[Sequence[Any]], bool]) -> dict[str, list[Any]]:
    """Return the sources of each name, from a dict, a group or an xarray dataset, or a list of them.

    A list under a name is its sources if `are_parts(list)`.
    """
    if isinstance(arrays, Mapping | Group):
        named = {name: _parts(value, are_parts) for name, value in _members(arrays).items()}
    elif isinstance(arrays, Iterable) and not (isinstance(arrays, Indexable | str) or hasattr(arrays, "attrs")):
        sources = [_members(source) for source in arrays]
        for number, source in enumerate(sources):
            if source.keys() != sources[0].keys():
                raise ValueError(f"source {number} has the arrays {list(source)}, and source 0 {list(sources[0])}")
        named = {name: [source[name] for source in sources] for name in (sources[0] if sources else ())}
    else:
        wanted = 'a dict such as {"x": array}, a group opened by zarr_gpu, or a list of them'
        raise TypeError(f"expected {wanted}, not {type(arrays).__name__}")
    if not (named and all(named.values())):
        raise ValueError("a sampler needs at least one array")
    if positions and named.keys() & {"source", "position"}:
        raise ValueError('positions=True takes the names "source" and "position"')
    check_finished(unwrap(part)[0] for parts in named.values() for part in parts)
    return named


def check_dimensions(named: Mapping[str, list[Any]], axes: range) -> None:
    """Raise if xarray variables disagree on where a dimension lies. Equal lengths would hide that.

    The variables of a name must agree on all axes, and others on `axes`, along which samples are taken.
    """
    arrays = ((name, part.array if isinstance(part, Cast) else part) for name in named for part in named[name])
    kinds = dict.fromkeys((name, array.dims) for name, array in arrays if is_xarray_variable(array))
    for (name, dims), (other_name, other) in permutations(kinds, 2):
        for axis in range(len(dims)) if name == other_name else axes:
            if not -len(dims) <= axis < len(dims) or dims[axis] not in other:
                continue
            if other.index(dims[axis]) != (axis if axis >= 0 else len(other) + axis):
                raise ValueError(
                    f"{name!r} has the dimensions {dims} and {other_name!r} {other}, and axes count by position: "
                    "transpose them into one order, and leave out any variable that lacks an axis of the samples"
                )


def _parts(value: Any, are_parts: Callable[[Sequence[Any]], bool]) -> list[Any]:
    items, _ = unwrap(value)
    if not (isinstance(items, list | tuple) and are_parts(items)):
        return [value]
    return [value.around(item) for item in items] if isinstance(value, Cast) else list(items)


def _members(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Group):
        if is_sparse(source):
            raise TypeError('a sparse matrix needs a name, as in {"x": matrix}')
        members = sorted(source.members())
        return {name: member for name, member in members if not isinstance(member, Group) or is_sparse(member)}
    if not isinstance(source, Mapping):
        raise TypeError(f'each source must be a dict such as {{"x": array}}, not {type(source).__name__}')
    return source


def device_among(named: Mapping[str, list[Any]]) -> str:
    """Return the device for copies of what is in memory, which go where the stored arrays do."""
    arrays = (unwrap(part)[0] for parts in named.values() for part in parts)
    devices = (array.config.device for array in arrays if isinstance(array, Indexable | Group))
    return next((device for device in devices if device != "cpu"), "cpu")


def values_in_memory(array: Any, name: str) -> Values:
    """Return the values on the host, and refuse another library's lazy array, which would be read whole."""
    if isinstance(array, str | os.PathLike):
        raise TypeError(f"{name!r} must be an array, not a path; open it with zarr_gpu.open_array")
    if isinstance(array, list | tuple) and any(isinstance(unwrap(item)[0], Indexable) for item in array):
        raise TypeError(f"{name!r} has a list of arrays within one source; give each a name or a source of its own")
    if not (np.isscalar(array) or isinstance(array, Sequence) or _is_in_memory(array)):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        raise TypeError(f"{name!r} must be opened by zarr_gpu or be in memory, and is a {kind}")
    return on_host(array)


def _is_in_memory(array: Any) -> bool:
    return hasattr(array, "__dlpack__") or type(array).__module__.partition(".")[0] == "pandas"


def _is_scipy_matrix(array: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(array)


def _is_array(item: Any) -> bool:
    return isinstance(item, Cast | Group) or bool(getattr(item, "shape", ()))


def _column(name: str, parts: list[tuple[Any, Conversion]], device: str) -> Column:
    stored = [isinstance(array, Indexable) for array, _ in parts]
    sparse = [isinstance(array, Group) or _is_scipy_matrix(array) for array, _ in parts]
    if all(stored):
        return StoredColumn(name, [Source(*part) for part in parts])
    if all(sparse):
        return SparseColumn(name, [_by_rows(array, conversion, device) for array, conversion in parts])
    if any(stored + sparse):
        raise TypeError(f"the sources of {name!r} must be all stored arrays, all sparse, or all in memory")
    return MemoryColumn(name, [(values_in_memory(array, name), conversion) for array, conversion in parts])


def _by_rows(array: Any, conversion: Conversion, device: str) -> Compressed:
    return by_rows(array, conversion) if isinstance(array, Group) else Compressed.holding(array, device, conversion)
