"""Indexing, which arrays share with their lazy views. Every read and write by selection starts here.

A key becomes a `Selection` in `Indexable._view`. `View._read` hands that to the engine's read loop, and
`Indexable._set` to its write path.
"""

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
from zarr_gpu.plan.selection import Indexer, Selection, numpy_index, outer_index, points_index
from zarr_gpu.tables import Shape
from zarr_gpu.tuning import tuning

# Iteration reads whole rows of chunks, up to this much at a time.
_ITERATION_BYTES = 256 * MiB
# The indexers that accept a mask of the array's whole shape.
_MASK_INDEXERS = (numpy_index, outer_index, points_index)


class Indexable:
    """The base class of arrays and views. An array has no selection and no field of its own."""

    _context: ArrayContext
    _selection: Selection | None = None
    _field: Field = None

    @property
    def config(self) -> Options:
        """The options that the array was opened with, such as `config.device` and `config.missing`."""
        return self._context.options

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return (self._selection or self._context.metadata).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy data type of the values that are read, always in native byte order."""
        return field_dtype(self._context.metadata.dtype, self._field).base

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the values once decoded, in bytes."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """Where a read from this thread puts its result: "cpu" or "cuda:N"."""
        gpu = gpu_for(self._context, self.dtype)
        return "cpu" if gpu is None else repr(gpu)

    @property
    def xp(self) -> Any:
        """The module of the results, `numpy` or `cupy`, for code that is to run on both."""
        gpu = gpu_for(self._context, self.dtype)
        return np if gpu is None else gpu.xp

    def __getitem__(self, key: Any) -> Any:
        """Read a selection, by NumPy's rules."""
        return self._get(numpy_index, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        """Write to a selection, by NumPy's rules."""
        self._set(numpy_index, key, values)

    def read(
        self, selection: Any = ..., out: Any = None, dtype: DTypeLike | None = None, framework: str | None = None
    ) -> Any:
        """Read a selection, with control over the type and the destination of the result.

        Parameters
        ----------
        selection : index, optional
            Whatever goes between NumPy's brackets, such as `np.s_[:2, 5]`. By default everything.
        out : array, optional
            A NumPy, CuPy, DLPack or `__cuda_array_interface__` array of the selection's shape, to read into. It decides
            the type and the device. After an error its contents are undefined.
        dtype : data-type, optional
            The type to cast to during the copy. A float outside an integer's range saturates, and NaN gives 0.
        framework : {"numpy", "cupy", "torch", "jax"}, optional
            The library whose array to return, ready on its current stream. It cannot be combined with `out`.

        Returns
        -------
        array
            `out` if it was given. By default a new CuPy array on a GPU, or a NumPy array on the CPU.

        Raises
        ------
        IndexError
            If the selection reaches outside the array.
        CorruptChunkError
            If a chunk or a shard index is damaged.
        StoreError
            If the store fails.

        Examples
        --------
        >>> import numpy as np
        >>> import zarr_gpu as zg
        >>> counts = zg.array([[1, 2], [3, 4]])
        >>> counts.read(np.s_[:, 0], dtype="float32", framework="numpy")
        array([1., 3.], dtype=float32)
        >>> row = counts.xp.empty(2, "uint8")
        >>> counts.read(1, out=row).tolist()
        [3, 4]
        """
        return self._view(numpy_index, selection)._read(out, dtype, framework)

    async def read_async(
        self, selection: Any = ..., out: Any = None, dtype: DTypeLike | None = None, framework: str | None = None
    ) -> Any:
        """Read a selection on other threads, leaving the event loop free.

        Once it is cancelled, it fetches nothing more and no longer writes to `out`.

        Parameters
        ----------
        selection, out, dtype, framework
            As for `read`.

        Returns
        -------
        array
            What `read` returns. It raises the same errors too.

        Examples
        --------
        >>> import asyncio
        >>> import zarr_gpu as zg
        >>> asyncio.run(zg.array([3, 1, 2]).read_async(slice(1, 3))).tolist()
        [1, 2]
        """
        check_destination(out, framework)

        def read(values: Any) -> Any:
            return self.read(selection, values, dtype, framework if framework == "numpy" else None)

        return await read_in_background(read, self.config.device, out, framework)

    def read_boxes(
        self, origins: Any, shape: Iterable[int], out: Any = None, dtype: DTypeLike | None = None, pad: Any = None
    ) -> Any:
        """Read many boxes of one shape, and stack them. Each chunk is decoded once, however many boxes it serves.

        Parameters
        ----------
        origins : array_like of int
            One row for each box, with its first index on each axis of `shape`. A negative index lies outside the array,
            and does not count from the end.
        shape : tuple of int
            The shape of a box. With fewer lengths than the array has axes, it means the trailing axes, and the others
            are taken whole.
        out : array, optional
            An array to read into, as for `read`.
        dtype : data-type, optional
            The type to cast to, as for `read`.
        pad : scalar, "reflect" or "edge", optional
            The value for the parts of boxes that lie outside the array, or a mode as for `numpy.pad`. Without it, there
            must be no such parts.

        Returns
        -------
        array
            The boxes, along a new first axis.

        Raises
        ------
        IndexError
            If a box reaches outside the array and `pad` is not given.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> image = zg.array([[1, 2, 3], [4, 5, 6]])
        >>> image.read_boxes([[0, 0], [1, 2]], (1, 2), pad=-1).tolist()
        [[[1, 2]], [[6, -1]]]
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
        """Report what reading a selection would cost, without fetching a chunk.

        Parameters
        ----------
        selection : index, optional
            Whatever goes between NumPy's brackets. By default everything.

        Returns
        -------
        Explanation
            The numbers of chunks, requests and bytes, where the chunks would be decoded, and why. It prints as text.

        Examples
        --------
        >>> import numpy as np
        >>> import zarr_gpu as zg
        >>> cost = zg.zeros((100, 100), chunks=(10, 10)).explain(np.s_[0])
        >>> cost.chunks, cost.decoded_bytes // cost.wanted_bytes
        (10, 10)
        """
        view = self._view(numpy_index, selection)
        return explain(self._context, view._selection, view._field)

    @property
    def oindex(self) -> "Accessor":
        """Orthogonal indexing, to read or write: each index array selects along its own axis."""
        return Accessor(self, outer_index)

    @property
    def vindex(self) -> "Accessor":
        """Point indexing, to read or write: index arrays select points together, and their dimensions come first."""
        return Accessor(self, points_index)

    @property
    def lazy(self) -> "LazyAccessor":
        """Lazy indexing: `a.lazy[key]`, `a.lazy.oindex[key]` and `a.lazy.vindex[key]` give a `View`."""
        return LazyAccessor(self, numpy_index)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        """Read everything into host memory, whatever the device."""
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
        check_writable(context := self._context)
        if place_of(values) or hasattr(values, "dask"):
            check_finished([values])
        if fields is None and not may_refuse_values(context) and (mask := self._large_mask(indexer, key)):
            return mask.write(values)
        view = self._view(indexer, key, fields)
        if view._field is None and goes_in_blocks(context, view._selection, values):
            return assign_in_blocks(context, view._selection, values)
        return write_selection(context, view._selection, values, view._field)

    def _large_mask(self, indexer: Indexer, key: Any) -> masks.LargeMask | None:
        """Return a mask that chooses so many elements that it is worked through in boxes, or else None."""
        if not hasattr(key, "dtype") or key.dtype != np.bool_ or key.shape != self.shape or self._field is not None:
            return None
        context, selection, _ = parts_of(self)
        if self.size < tuning.large_mask_points or indexer not in _MASK_INDEXERS or not is_strided(selection):
            return None
        count = int(np.count_nonzero(mask := np.asarray(_on_host(key))))
        return masks.LargeMask(context, selection, mask, count) if count >= tuning.large_mask_points else None

    def _view(self, indexer: Indexer, key: Any, fields: Field = None) -> "View":
        """Turn a key, which may name record fields, into a selection of the stored array."""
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
    """A part of an array that has been selected but not read. `array.lazy[key]` makes one.

    A view is indexed, read and written as an array is, and is accepted wherever an array is read.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> table = zg.array([[1, 2, 3], [4, 5, 6]])
    >>> column = table.lazy[:, 1]
    >>> column.shape
    (2,)
    >>> column[0] = 9
    >>> column[...].tolist()
    [9, 5]
    """

    _selection: Selection

    def __init__(self, context: ArrayContext, selection: Selection, field: Field) -> None:
        field_dtype(context.metadata.dtype, field)
        self._context, self._selection, self._field = context, selection, field

    def __repr__(self) -> str:
        return f"<View of {self._context.name} shape={self.shape} dtype={self.dtype}>"

    def with_device(self, device: str) -> "View":
        """Return the same view, with its results on another device.

        Parameters
        ----------
        device : {"auto", "cpu", "cuda", "cuda:N"}
            Where results go.

        Returns
        -------
        View
            A new view. This one is unchanged.
        """
        context = replace(self._context, options=replace(self._context.options, device=device))
        return View(context, self._selection, self._field)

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
        """Return the result. For integers alone, NumPy gives a scalar and CuPy a 0-d array, and so do we."""
        if pending.out is not None:
            return pending.out
        is_item = self._selection.is_scalar and isinstance(pending.values, np.ndarray)
        return pending.values[()] if is_item else pending.values


class Accessor:
    """What `oindex`, `vindex` and `blocks` return: brackets that follow the rules of `indexer`."""

    def __init__(self, source: Indexable, indexer: Indexer) -> None:
        self._source, self._indexer = source, indexer

    def __getitem__(self, key: Any) -> Any:
        return self._source._get(self._indexer, key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._source._set(self._indexer, key, values)


class LazyAccessor(Accessor):
    """What `lazy` returns: brackets that give a view."""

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
    """Read several selections together, from one array or from many.

    They share threads, requests and GPU work, so this is faster than reading them one after another.

    Parameters
    ----------
    reads : iterable
        Each item is a pair `(array, selection)`, or an array or view that is to be read whole.

    Returns
    -------
    list
        For each item, what `array[selection]` gives.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr_gpu as zg
    >>> image, label = zg.array([10, 20, 30]), zg.array([0, 1, 1])
    >>> [part.tolist() for part in zg.read_many([(image, np.s_[:2]), label.lazy[:2]])]
    [[10, 20], [0, 1]]
    """
    pairs = [(item, ...) if isinstance(item, Indexable) else item for item in reads]
    views = [source._view(numpy_index, key) for source, key in pairs]
    pending = [prepare_selection(view._context, view._selection, view._field) for view in views]
    read_jobs([each.job for each in pending])
    for each in pending:
        each.result()
    return [view._item_or_array(each) for view, each in zip(views, pending, strict=True)]


def parts_of(source: Indexable) -> tuple[ArrayContext, Selection, Field]:
    """Return what the engine needs to read from an array or a view."""
    return source._context, source._selection or Selection.whole(source.shape), source._field


def _field_names(item: Any) -> Sequence[str]:
    if isinstance(item, str):
        return [item]
    return item if isinstance(item, list) and item and all(isinstance(name, str) for name in item) else ()


def _on_host(index: Any) -> Any:
    """Copy an index or a value to the host if it lies on a GPU."""
    if type(index) in (int, slice) or not is_device_array(index):
        return index
    return export(as_array(index), "numpy")
