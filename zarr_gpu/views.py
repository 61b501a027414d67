"""Reading and writing by selection, for arrays and for lazy views of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zarr_gpu.cuda.arrays import as_array, consumer_stream, export, is_device_array
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.blocks import masks
from zarr_gpu.engine.blocks.sources import is_strided
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.job import Field, field_dtype
from zarr_gpu.engine.read.background import read_in_background
from zarr_gpu.engine.read.explain import Explanation, explain
from zarr_gpu.engine.read.loop import read_jobs
from zarr_gpu.engine.read.results import PendingRead, check_destination, gpu_for, prepare_boxes, prepare_selection
from zarr_gpu.engine.write.assign import check_writable, may_refuse_values, write_selection
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.assignment import assign_in_blocks, goes_in_blocks
from zarr_gpu.hierarchy.overlap import place_of
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.limits import MiB
from zarr_gpu.options import Options
from zarr_gpu.plan.boxes import Boxes
from zarr_gpu.plan.indexing import Indexer, numpy_index, outer_index, points_index
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape
from zarr_gpu.tuning import tuning

# Iteration reads whole rows of chunks, up to this much at a time.
_ITERATION_BYTES = 256 * MiB
_TAKING_MASKS = (numpy_index, outer_index, points_index)


class Indexable:
    """What an array and a view have in common. An array has no selection and no field of its own."""

    _context: ArrayContext
    _selection: Selection | None = None
    _field: Field = None

    @property
    def config(self) -> Options:
        return self._context.options

    @property
    def shape(self) -> Shape:
        return (self._selection or self._context.metadata).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return field_dtype(self._context.metadata.dtype, self._field).base

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the decoded values."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """Where results go, here and now: "cpu" or "cuda:N"."""
        gpu = gpu_for(self._context, self.dtype)
        return "cpu" if gpu is None else repr(gpu)

    @property
    def xp(self) -> Any:
        """The module of the results: numpy or cupy."""
        gpu = gpu_for(self._context, self.dtype)
        return np if gpu is None else gpu.xp

    def __getitem__(self, key: Any) -> Any:
        return self._get(numpy_index, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._set(numpy_index, key, values)

    def read(
        self, selection: Any = ..., out: Any = None, dtype: DTypeLike | None = None, framework: str | None = None
    ) -> Any:
        """`self[selection]`, cast to `dtype`, as an array of `framework`; or written into `out`, which is returned."""
        return self._view(numpy_index, selection)._read(out, dtype, framework)

    async def read_async(
        self, selection: Any = ..., out: Any = None, dtype: DTypeLike | None = None, framework: str | None = None
    ) -> Any:
        """`read` on other threads. Once cancelled, it fetches nothing more and no longer writes to `out`."""
        check_destination(out, framework)

        def read(values: Any) -> Any:
            return self.read(selection, values, dtype, framework if framework == "numpy" else None)

        return await read_in_background(read, self.config.device, out, framework)

    def read_boxes(
        self, origins: Any, shape: Iterable[int], out: Any = None, dtype: DTypeLike | None = None, pad: Any = None
    ) -> Any:
        """Boxes of one shape at each row of `origins`, stacked. Each chunk is decoded once.

        A shape shorter than the rank means the trailing axes. With `pad`, boxes may reach outside the array.
        """
        selection = self._selection or Selection.whole(self.shape)
        try:
            boxes = Boxes.within(selection, _on_host(origins), shape, may_overhang=pad is not None)
        except (IndexError, ValueError) as error:
            raise (IndexError if isinstance(error, IndexError) else ValueError)(
                f"{self._context.name}: {error}"
            ) from None
        return prepare_boxes(self._context, boxes, self._field, out, dtype, _on_host(pad)).run()

    def explain(self, selection: Any = ...) -> Explanation:
        """The chunks, requests and bytes that `self[selection]` would take, its route, and why."""
        view = self._view(numpy_index, selection)
        return explain(self._context, view._selection, view._field)

    @property
    def oindex(self) -> "Accessor":
        """Each index array selects along its own axis."""
        return Accessor(self, outer_index)

    @property
    def vindex(self) -> "Accessor":
        """Index arrays select points together, and their dimensions come first."""
        return Accessor(self, points_index)

    @property
    def lazy(self) -> "LazyAccessor":
        """Indexing this, or its `oindex` or `vindex`, gives a view and reads nothing."""
        return LazyAccessor(self, numpy_index)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("stored values cannot be had without a copy")
        on_host = prepare_selection(self._context, self._view(numpy_index, ...)._selection, self._field, to_host=True)
        return np.asarray(on_host.run(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        length = len(self)
        chunk_rows = max(self._context.layout.grid.largest_shape[:1], default=1)
        affordable = max(1, _ITERATION_BYTES * length // max(self.nbytes, 1))
        rows = min(affordable, chunk_rows * max(1, affordable // 16 // chunk_rows))
        return (row for start in range(0, length, rows) for row in self[start : start + rows])

    def _get(self, indexer: Indexer, key: Any, fields: Field = None, out: Any = None) -> Any:
        if out is None and fields is None and (mask := self._large_mask(indexer, key)):
            return mask.read()
        return self._view(indexer, key, fields)._read(out)

    def _set(self, indexer: Indexer, key: Any, values: Any, fields: Field = None) -> None:
        check_writable(stored := self._context)
        if place_of(values) or hasattr(values, "dask"):
            check_finished([values])
        if fields is None and not may_refuse_values(stored) and (mask := self._large_mask(indexer, key)):
            return mask.write(values)
        view = self._view(indexer, key, fields)
        if view._field is None and goes_in_blocks(stored, view._selection, values):
            return assign_in_blocks(stored, view._selection, values)
        return write_selection(stored, view._selection, values, view._field)

    def _large_mask(self, indexer: Indexer, key: Any) -> masks.LargeMask | None:
        if not hasattr(key, "dtype") or key.dtype != np.bool_ or key.shape != self.shape or self._field is not None:
            return None
        context, selection, _ = parts_of(self)
        if self.size < tuning.large_mask_points or indexer not in _TAKING_MASKS or not is_strided(selection):
            return None
        count = int(np.count_nonzero(mask := np.asarray(_on_host(key))))
        return masks.LargeMask(context, selection, mask, count) if count >= tuning.large_mask_points else None

    def _view(self, indexer: Indexer, key: Any, fields: Field = None) -> "View":
        items = key if isinstance(key, tuple) else (key,)
        if named := [name for item in items for name in _field_names(item)]:
            single = len(named) == 1 and any(isinstance(item, str) for item in items)
            fields, items = named[0] if single else named, tuple(item for item in items if not _field_names(item))
            items = items or (...,)
        if fields is not None and self._field is not None:
            if isinstance(self._field, str):
                raise UnsupportedError(f"{self._context.name}: select fields of {self._field!r} after reading it")
            field_dtype(self.dtype, fields)
        try:
            selection = indexer(tuple(map(_on_host, items)), self.shape)
        except IndexError as error:
            raise IndexError(f"{self._context.name}: {error}") from None
        selection = selection if self._selection is None else self._selection.then(selection)
        return View(self._context, selection, self._field if fields is None else fields)


class View(Indexable):
    """Part of an array, to be read or written later, and indexed as an array is."""

    _selection: Selection

    def __init__(self, context: ArrayContext, selection: Selection, field: Field) -> None:
        field_dtype(context.metadata.dtype, field)
        self._context, self._selection, self._field = context, selection, field

    def __repr__(self) -> str:
        return f"<View of {self._context.name} shape={self.shape} dtype={self.dtype}>"

    def with_device(self, device: str) -> "View":
        """The same view, read into the memory of `device`."""
        stored = replace(self._context, options=replace(self._context.options, device=device))
        return View(stored, self._selection, self._field)

    def _read(self, out: Any = None, dtype: DTypeLike | None = None, framework: str | None = None) -> Any:
        check_destination(out, framework)
        if framework is None:
            pending = prepare_selection(self._context, self._selection, self._field, out, dtype)
            pending.run()
            return self._item_or_array(pending)
        to_host = framework == "numpy"
        with consumer_stream(None if to_host else resolve(self._context.options.device), framework):
            pending = prepare_selection(self._context, self._selection, self._field, None, dtype, to_host)
            return export(pending.run(), framework)

    def _item_or_array(self, pending: PendingRead) -> Any:
        """As NumPy and CuPy answer an index of integers alone: with a scalar, and with a 0-d array."""
        if pending.out is not None:
            return pending.out
        is_item = self._selection.is_scalar and isinstance(pending.values, np.ndarray)
        return pending.values[()] if is_item else pending.values


class Accessor:
    """Reads and writes by other rules than NumPy's."""

    def __init__(self, source: Indexable, indexer: Indexer) -> None:
        self._source, self._indexer = source, indexer

    def __getitem__(self, key: Any) -> Any:
        return self._source._get(self._indexer, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._source._set(self._indexer, key, values)


class LazyAccessor(Accessor):
    def __getitem__(self, key: Any) -> View:
        view = self._source._view(self._indexer, key)
        if field_dtype(view._context.metadata.dtype, view._field).shape:
            raise UnsupportedError(f"{view._context.name}: the field {view._field!r} has axes, so it has no lazy view")
        return view

    @property
    def oindex(self) -> "LazyAccessor":
        return LazyAccessor(self._source, outer_index)

    @property
    def vindex(self) -> "LazyAccessor":
        return LazyAccessor(self._source, points_index)


def read_many(reads: Iterable[tuple[Indexable, Any] | Indexable]) -> list[Any]:
    """The result of each `(array, selection)` or view. They share threads, requests in flight and waves."""
    pairs = [(item, ...) if isinstance(item, Indexable) else item for item in reads]
    views = [source._view(numpy_index, key) for source, key in pairs]
    pending = [prepare_selection(view._context, view._selection, view._field) for view in views]
    read_jobs([each.job for each in pending])
    for each in pending:
        each.result()
    return [view._item_or_array(each) for view, each in zip(views, pending, strict=True)]


def parts_of(source: Indexable) -> tuple[ArrayContext, Selection, Field]:
    """What the engine needs to read from an array or a view."""
    return source._context, source._selection or Selection.whole(source.shape), source._field


def _field_names(item: Any) -> Sequence[str]:
    if isinstance(item, str):
        return [item]
    return item if isinstance(item, list) and item and all(isinstance(name, str) for name in item) else ()


def _on_host(index: Any) -> Any:
    if type(index) in (int, slice) or not is_device_array(index):
        return index
    return export(as_array(index), "numpy")
