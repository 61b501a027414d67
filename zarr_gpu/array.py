"""The `Array` class: an open array's properties, and the methods that change its shape.

Its indexing is in `views.py`, and what it shares with groups in `hierarchy/node.py`.
"""

import math
import operator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.codecs.registry import find_codec
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.cache import ChunkCache
from zarr_gpu.engine.coherence import check_document
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import objects_among
from zarr_gpu.engine.job import Field
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.values import assignable
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy import resizing
from zarr_gpu.hierarchy.assignment import assign_in_blocks, goes_in_blocks
from zarr_gpu.hierarchy.new_array import as_source
from zarr_gpu.hierarchy.new_layout import as_lengths
from zarr_gpu.hierarchy.node import Node
from zarr_gpu.hierarchy.place import Place, with_documents
from zarr_gpu.hierarchy.reports import Report, describe_bytes, printable, table
from zarr_gpu.hierarchy.separators import with_actual_separator
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.v3 import parse_codecs
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import Indexer, Selection, block_index, numpy_index, outer_index, points_index
from zarr_gpu.tables import Shape
from zarr_gpu.threads import release_locks_on_interrupt
from zarr_gpu.tuning import tuning
from zarr_gpu.views import Accessor, Indexable


class Array(Indexable, Node):
    """An open Zarr array. `open_array` and `create_array` return one.

    Brackets read and write by NumPy's rules. Results are CuPy arrays on a GPU, and NumPy arrays on the CPU;
    `np.asarray(array)` always reads to the host. An array can be pickled, and shared by threads.

    Examples
    --------
    >>> import zarr_gpu as zg
    >>> scan = zg.create_array("scan.zarr", shape=(4, 6), dtype="int16", chunks=(2, 3))
    >>> scan[1, ::2] = [1, 2, 3]
    >>> scan[1].tolist()
    [1, 0, 2, 0, 3, 0]
    >>> scan.oindex[[0, 1], [2, 4]].tolist()
    [[0, 0], [2, 3]]
    >>> scan.attrs["unit"] = "mV"
    """

    _opened: ArrayContext  # as its metadata has it; `_context` may take a request to learn its chunk keys

    def __init__(self, context: ArrayContext) -> None:
        self._opened = context

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opened,)

    def __repr__(self) -> str:
        where = printable(self._opened.name)
        return f"<Array {where} shape={self.shape} dtype={self.dtype} device={self.config.device}>"

    def __bool__(self) -> bool:
        """Return True, as in zarr-python, so that `if group.get(name):` tells whether there is an array."""
        return True

    @cached_property
    def _context(self) -> ArrayContext:  # type: ignore[override]
        return with_actual_separator(self._opened)

    @property
    def _place(self) -> Place:
        return Place(self._opened.store, self._opened.path)

    @property
    def config(self) -> Options:
        """The options that the array was opened with, such as `config.device` and `config.missing`."""
        return self._opened.options

    def _with_options(self, options: Options) -> Self:
        return type(self)(replace(self._opened, options=options))

    def _check_same(self, node: NodeMetadata) -> None:
        super()._check_same(node)
        check_document(self._context, node.document)

    def _remember(self, document: Document, attributes: Document) -> None:
        self._opened = self._context = with_documents(self._context, document, attributes)

    @property
    def metadata(self) -> ArrayMetadata:
        """The metadata as it was opened, or last changed through this object. `to_dict()` gives its JSON form."""
        return self._opened.metadata

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self.metadata.shape

    @property
    def dtype(self) -> DType:
        """The NumPy data type of the values that are read, always in native byte order."""
        return self.metadata.dtype

    @property
    def fill_value(self) -> Any:
        """The value of unwritten elements. None for a v2 array without one, where they read as zero or empty."""
        if self.metadata.format == 2 and self.metadata.document.get("fill_value") is None:
            return None
        return self.metadata.fill.copy()[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        """The name of each axis, or None if the array has no names."""
        return self.metadata.dimension_names

    @property
    def order(self) -> str:
        """The order of the elements in a stored chunk, "C" or "F". Results are always in C order."""
        if self.metadata.format == 2:
            return str(self.metadata.document["order"])
        return "F" if self.ndim > 1 and self._opened.layout.chain.axes == tuple(range(self.ndim))[::-1] else "C"

    @property
    def chunks(self) -> Shape:
        """The shape of a chunk, the smallest part that is decoded alone.

        A rectilinear grid has no one shape, and raises `UnsupportedError`; use `read_chunk_sizes`.
        """
        return self._regular_shape(self._opened.layout.grid, "read_chunk_sizes")

    @property
    def shards(self) -> Shape | None:
        """The shape of a shard, or None if the array has no shards.

        Shards of varying shape raise `UnsupportedError`; use `write_chunk_sizes`.
        """
        return self._regular_shape(self.metadata.grid, "write_chunk_sizes") if self._opened.layout.levels else None

    def _regular_shape(self, grid: ChunkGrid, instead: str) -> Shape:
        if not grid.is_regular:
            raise UnsupportedError(f"{self._opened.name} has a rectilinear grid, so no one shape; use {instead}")
        return grid.largest_shape

    @property
    def read_chunk_sizes(self) -> tuple[Shape, ...]:
        """For each axis, the length of every chunk within the array's shape. This is the form of dask's `chunks`."""
        return self._sizes(self._opened.layout.grid)

    @property
    def write_chunk_sizes(self) -> tuple[Shape, ...]:
        """For each axis, the length of every shard within the array's shape, or of every chunk if there are none."""
        return self._sizes(self.metadata.grid)

    def _sizes(self, grid: ChunkGrid) -> tuple[Shape, ...]:
        return tuple(
            tuple(np.diff(axis.start_of(np.arange(count)), append=size).tolist())
            for axis, count, size in zip(grid.axes, grid.counts(self.shape), self.shape, strict=True)
        )

    @property
    def cdata_shape(self) -> Shape:
        """The number of chunks along each axis."""
        return self._opened.layout.grid.counts(self.shape)

    @property
    def nchunks(self) -> int:
        """The number of chunks, whether they are stored or not."""
        return math.prod(self.cdata_shape)

    @property
    def nchunks_initialized(self) -> int:
        """The number of stored chunks, counting every chunk of a stored shard. This lists the store."""
        context, chunks = self._context, 0
        listing = context.store.list_keys(context.prefix)
        while listed := list(islice(listing, tuning.listed_keys)):
            shapes = context.metadata.grid.shapes_of(objects_among(context, listed))
            chunks += (
                int((shapes // np.array(self.chunks)).prod(axis=1).sum()) if context.layout.levels else len(shapes)
            )
        return chunks

    def nbytes_stored(self) -> int:
        """Add up the sizes of everything under the array's path, including its metadata. This lists the store.

        Returns
        -------
        int
            The size in bytes.
        """
        return sum(size for _, size in self._opened.store.list_sizes(self._opened.prefix))

    @property
    def filters(self) -> tuple[Document, ...]:
        """The codecs from array to array, as dicts."""
        return tuple(self._codecs()[0])

    @property
    def serializer(self) -> Document | None:
        """The codec from array to bytes, as a dict. It is None except in Zarr v3."""
        return self._codecs()[1]

    @property
    def compressors(self) -> tuple[Document, ...]:
        """The codecs from bytes to bytes, as dicts."""
        return tuple(self._codecs()[2])

    def _codecs(self) -> tuple[list[Document], Document | None, list[Document]]:
        """Return the codecs of the innermost chunks, as the dicts that `create_array` takes."""
        document, specs = self.metadata.document, self.metadata.codecs
        if self.metadata.format != 3:
            compressor = document["compressor"] if self.metadata.format == 2 else specs[0].configuration
            filters = document.get("filters") if self.metadata.format == 2 else None
            return deepcopy((filters or [], None, [compressor] if compressor else []))
        for _ in self._opened.layout.levels:
            specs = parse_codecs(specs[-1].configuration["codecs"])
        codecs = [{"name": spec.name, "configuration": deepcopy(spec.configuration)} for spec in specs]
        kinds = [getattr(find_codec(spec.name), "kind", None) for spec in specs]
        if "serializer" not in kinds:
            return codecs, None, []
        middle = kinds.index("serializer")
        return codecs[:middle], codecs[middle], codecs[middle + 1 :]

    @property
    def info(self) -> Report:
        """A summary of the array's layout and options, as text."""
        return table(self._facts())

    def info_complete(self) -> Report:
        """Summarise the array as `info` does, adding the bytes and chunks that are stored. This lists the store.

        Returns
        -------
        str
            The summary.
        """
        stored_bytes = self.nbytes_stored()
        ratio = f"{self.nbytes / stored_bytes:.1f}" if stored_bytes and self.nbytes < 1 << 1000 else None
        chunks = f"{self.nchunks_initialized} of {self.nchunks}"
        return table(
            self._facts() | {"Bytes stored": describe_bytes(stored_bytes), "Ratio": ratio, "Chunks stored": chunks}
        )

    def _facts(self) -> dict[str, object]:
        opened = self._opened
        chunks, shards = (
            grid.largest_shape if grid.is_regular else f"varying, up to {grid.largest_shape}"
            for grid in (opened.layout.grid, self.metadata.grid)
        )
        return {
            "Type": "Array",
            "Location": opened.name,
            "Zarr format": self.metadata.format,
            "Data type": self.dtype,
            "Fill value": self.fill_value,
            "Shape": self.shape,
            "Dimension names": self.dimension_names,
            "Shard shape": shards if opened.layout.levels else None,
            "Chunk shape": chunks,
            "Order": self.order,
            "Filters": self.filters or None,
            "Serializer": self.serializer,
            "Compressors": self.compressors or None,
            "Read-only": opened.options.read_only,
            "Device": opened.options.device,
            "Bytes": describe_bytes(self.nbytes),
        }

    def cached(self, max_bytes: int, on: str = "device") -> Self:
        """Return the same array with a cache for the stored chunks that it reads.

        Chunks are kept compressed, and once the cache is full it takes no more. It sees this process's writes at once,
        but **does not see other processes' writes** to chunks that it has kept.

        Parameters
        ----------
        max_bytes : int
            The most memory that the cache may take.
        on : {"device", "host"}
            Where the chunks are kept. Chunks that the host decodes stay on the host in either case.

        Returns
        -------
        Array
            A new object with an empty cache, which is freed with it.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> hot = zg.array([3, 1, 2]).cached(1 << 30)
        >>> [hot[:].tolist() for epoch in range(2)]  # the second read does not touch the store
        [[3, 1, 2], [3, 1, 2]]
        """
        return type(self)(replace(self._opened, cache=ChunkCache(self._opened.name, max_bytes, on)))

    @release_locks_on_interrupt()
    def resize(self, new_shape: int | Shape, *more: int) -> None:
        """Change the array's shape in place.

        Parameters
        ----------
        new_shape : int or tuple of int
            The new length of each axis. Data outside it is deleted, and new elements read as `fill_value`.
        *more : int
            The other lengths, in a call such as `resize(10, 20)`.

        Raises
        ------
        ReadOnlyError
            If the array is open for reading only.
        ValueError
            If the number of axes differs, or another writer has appended values that this would cut off unseen.
        UnsupportedError
            If the array has netCDF dimensions, or both v2 and v3 metadata.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> counts = zg.array([1, 2, 3])
        >>> counts.resize(2)
        >>> counts.resize(4)
        >>> counts[:].tolist()
        [1, 2, 0, 0]
        """
        self._check_writable()
        shape = as_lengths((new_shape, *more) if more else new_shape, "new_shape")
        if len(shape) != self.ndim:
            raise ValueError(f"{self._opened.name} has {self.ndim} axes, so it cannot take the shape {shape}")
        with resizing.reshaping(self._context) as lease, self._changing():
            self._opened = self._context = resizing.resize_with_note(self._context, lease, shape)

    @release_locks_on_interrupt()
    def append(self, data: Any, axis: int = 0) -> Shape:
        """Add values at the end of an axis. If the call fails, the array is as it was.

        Threads and processes may append at the same time, and each gets a range of its own.

        Parameters
        ----------
        data : array_like
            The values. Their shape is the array's, except along `axis`.
        axis : int
            The axis that grows.

        Returns
        -------
        tuple of int
            The array's new shape.

        Raises
        ------
        ReadOnlyError
            If the array is open for reading only.
        ValueError
            If the shape of `data` does not fit.

        Examples
        --------
        >>> import zarr_gpu as zg
        >>> log = zg.create_array("log.zarr", shape=(0, 2), dtype="int32")
        >>> log.append([[1, 2], [3, 4]])
        (2, 2)
        """
        self._check_writable()
        axis = normalize_axis_index(operator.index(axis), self.ndim)
        source = as_source(data, self.dtype)
        block = tuple(source.shape)
        if len(block) != self.ndim:
            raise ValueError(f"{self._opened.name} has {self.ndim} axes, so values of shape {block} do not fit")
        resolve(self.config.device)  # a GPU that is not there raises before the array grows
        check_finished([source])
        in_blocks = goes_in_blocks(resizing.reshaped(self._opened, block), Selection.whole(block), source)
        values = source if in_blocks else assignable(source, self.dtype, Selection.whole(block))

        def write(longer: ArrayContext, selection: Selection) -> None:
            (assign_in_blocks if in_blocks else write_selection)(longer, selection, values)

        with resizing.reshaping(self._context) as lease, self._changing():
            self._opened = self._context = resizing.append(self._context, lease, block, axis, write)
            return self.shape

    @property
    def blocks(self) -> Accessor:
        """Block indexing, to read or write: integers and slices count shards, or chunks if there are no shards."""
        return Accessor(self, self._block_indexer())

    def _block_indexer(self) -> Indexer:
        return partial(block_index, grid=self._context.metadata.grid)

    def get_basic_selection(self, selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        """Read `self[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection : index
            Integers and slices, or any other index of NumPy's.
        out : array, optional
            An array to read into, as for `read`.
        fields : str or list of str, optional
            The fields to read from an array of records.

        Returns
        -------
        array
            The values.
        """
        return self._get(numpy_index, selection, _listed(fields), out)

    def set_basic_selection(self, selection: Any, value: Any, *, fields: Field = None) -> None:
        """Assign to `self[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection, fields
            As for `get_basic_selection`.
        value : array_like
            The values, which are broadcast to the selection.
        """
        self._set(numpy_index, selection, value, _listed(fields))

    def get_orthogonal_selection(self, selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        """Read `self.oindex[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection : index
            For each axis an integer, a slice, or an array of integers or booleans.
        out : array, optional
            An array to read into, as for `read`.
        fields : str or list of str, optional
            The fields to read from an array of records.

        Returns
        -------
        array
            The values.
        """
        return self._get(outer_index, selection, _listed(fields), out)

    def set_orthogonal_selection(self, selection: Any, value: Any, *, fields: Field = None) -> None:
        """Assign to `self.oindex[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection, fields
            As for `get_orthogonal_selection`.
        value : array_like
            The values, which are broadcast to the selection.
        """
        self._set(outer_index, selection, value, _listed(fields))

    def get_coordinate_selection(self, selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        """Read `self.vindex[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection : index
            For each axis an array with the points' coordinates.
        out : array, optional
            An array to read into, as for `read`.
        fields : str or list of str, optional
            The fields to read from an array of records.

        Returns
        -------
        array
            The values.
        """
        return self._get(points_index, selection, _listed(fields), out)

    def set_coordinate_selection(self, selection: Any, value: Any, *, fields: Field = None) -> None:
        """Assign to `self.vindex[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection, fields
            As for `get_coordinate_selection`.
        value : array_like
            The values, which are broadcast to the selection.
        """
        self._set(points_index, selection, value, _listed(fields))

    def get_block_selection(self, selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        """Read `self.blocks[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection : index
            Integers and slices that count shards, or chunks if the array has no shards.
        out : array, optional
            An array to read into, as for `read`.
        fields : str or list of str, optional
            The fields to read from an array of records.

        Returns
        -------
        array
            The values.
        """
        return self._get(self._block_indexer(), selection, _listed(fields), out)

    def set_block_selection(self, selection: Any, value: Any, *, fields: Field = None) -> None:
        """Assign to `self.blocks[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection, fields
            As for `get_block_selection`.
        value : array_like
            The values, which are broadcast to the selection.
        """
        self._set(self._block_indexer(), selection, value, _listed(fields))

    def get_mask_selection(self, selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        """Read `self[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection : index
            An array of booleans, of the array's shape.
        out : array, optional
            An array to read into, as for `read`.
        fields : str or list of str, optional
            The fields to read from an array of records.

        Returns
        -------
        array
            The values.
        """
        return self._get(numpy_index, selection, _listed(fields), out)

    def set_mask_selection(self, selection: Any, value: Any, *, fields: Field = None) -> None:
        """Assign to `self[selection]`, as zarr-python's method of this name does.

        Parameters
        ----------
        selection, fields
            As for `get_mask_selection`.
        value : array_like
            The values, which are broadcast to the selection.
        """
        self._set(numpy_index, selection, value, _listed(fields))


def _listed(fields: Field | tuple[str, ...]) -> Field:
    return list(fields) if isinstance(fields, tuple) else fields
