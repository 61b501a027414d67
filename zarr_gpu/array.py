"""An open array."""

import math
import operator
from collections.abc import Callable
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
from zarr_gpu.hierarchy.nodes import with_actual_separator
from zarr_gpu.hierarchy.place import Place, with_documents
from zarr_gpu.hierarchy.reports import Report, byte_count, printable, table
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.v3 import parse_codecs
from zarr_gpu.options import Options
from zarr_gpu.plan.indexing import Indexer, block_index, numpy_index, outer_index, points_index
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape
from zarr_gpu.threads import release_locks_on_interrupt
from zarr_gpu.tuning import tuning
from zarr_gpu.views import Accessor, Indexable


def _getter(indexer: Callable[["WholeArray"], Indexer]) -> Callable[..., Any]:
    def get(self: "WholeArray", selection: Any = ..., *, out: Any = None, fields: Field = None) -> Any:
        return self._get(indexer(self), selection, _listed(fields), out)

    return get


def _setter(indexer: Callable[["WholeArray"], Indexer]) -> Callable[..., None]:
    def assign(self: "WholeArray", selection: Any, value: Any, *, fields: Field = None) -> None:
        self._set(indexer(self), selection, value, _listed(fields))

    return assign


def _listed(fields: Field | tuple[str, ...]) -> Field:
    return list(fields) if isinstance(fields, tuple) else fields


def _by_blocks(array: "WholeArray") -> Indexer:
    return partial(block_index, grid=array._context.metadata.grid)


class WholeArray(Indexable):
    def __bool__(self) -> bool:
        """True, as in zarr-python, so that `if group.get(name):` tells whether there is an array."""
        return True

    @property
    def blocks(self) -> Accessor:
        """Integers and slices count stored objects: shards, or chunks where there are none."""
        return Accessor(self, _by_blocks(self))

    get_basic_selection = get_mask_selection = _getter(lambda _: numpy_index)
    set_basic_selection = set_mask_selection = _setter(lambda _: numpy_index)
    get_orthogonal_selection, set_orthogonal_selection = _getter(lambda _: outer_index), _setter(lambda _: outer_index)
    get_coordinate_selection = _getter(lambda _: points_index)
    set_coordinate_selection = _setter(lambda _: points_index)
    get_block_selection, set_block_selection = _getter(_by_blocks), _setter(_by_blocks)


class ArrayDescription(WholeArray):
    _opened: ArrayContext  # as its documents have it; `_context` may take a request to learn its chunk keys

    @property
    def metadata(self) -> ArrayMetadata:
        """As of when the array was opened, or last changed through this handle."""
        return self._opened.metadata

    @property
    def shape(self) -> Shape:
        return self.metadata.shape

    @property
    def dtype(self) -> DType:
        """Of the values that are read: always in native byte order."""
        return self.metadata.dtype

    @property
    def fill_value(self) -> Any:
        """None for a v2 array that has none; its absent chunks read as zero or empty."""
        if self.metadata.format == 2 and self.metadata.document.get("fill_value") is None:
            return None
        return self.metadata.fill.copy()[()]

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        return self.metadata.dimension_names

    @property
    def order(self) -> str:
        """Of the items in a stored chunk. Results are always in C order."""
        if self.metadata.format == 2:
            return str(self.metadata.document["order"])
        return "F" if self.ndim > 1 and self._opened.layout.chain.axes == tuple(range(self.ndim))[::-1] else "C"

    @property
    def chunks(self) -> Shape:
        """The shape of the smallest part that is read alone."""
        return self._regular_shape(self._opened.layout.grid, "read_chunk_sizes")

    @property
    def shards(self) -> Shape | None:
        """The shape of a shard, or None without sharding."""
        return self._regular_shape(self.metadata.grid, "write_chunk_sizes") if self._opened.layout.levels else None

    def _regular_shape(self, grid: ChunkGrid, instead: str) -> Shape:
        if not grid.is_regular:
            raise UnsupportedError(f"{self._opened.name} has a rectilinear grid, so no one shape; use {instead}")
        return grid.largest_shape

    @property
    def read_chunk_sizes(self) -> tuple[Shape, ...]:
        """Along each axis the length of every chunk, cut to the array, as dask gives them."""
        return self._sizes(self._opened.layout.grid)

    @property
    def write_chunk_sizes(self) -> tuple[Shape, ...]:
        """The same for stored objects: shards, where there are any."""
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
        """Stored or not."""
        return math.prod(self.cdata_shape)

    @property
    def nchunks_initialized(self) -> int:
        """The chunks that are stored, counting every chunk of a stored shard. Lists the store."""
        context, chunks = self._context, 0
        listing = context.store.list_keys(context.prefix)
        while listed := list(islice(listing, tuning.listed_keys)):
            shapes = context.metadata.grid.shapes_of(objects_among(context, listed))
            chunks += (
                int((shapes // np.array(self.chunks)).prod(axis=1).sum()) if context.layout.levels else len(shapes)
            )
        return chunks

    def nbytes_stored(self) -> int:
        """Of everything under the array's path, documents included. Lists the store."""
        return sum(size for _, size in self._opened.store.list_sizes(self._opened.prefix))

    @property
    def filters(self) -> tuple[Document, ...]:
        """The codecs from array to array, as dicts."""
        return tuple(self._codecs()[0])

    @property
    def serializer(self) -> Document | None:
        """The codec from array to bytes, as a dict. Only v3 has one."""
        return self._codecs()[1]

    @property
    def compressors(self) -> tuple[Document, ...]:
        """The codecs from bytes to bytes, as dicts."""
        return tuple(self._codecs()[2])

    def _codecs(self) -> tuple[list[Document], Document | None, list[Document]]:
        """Those of the innermost chunks, as the dicts that `create_array` takes."""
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
        """The layout and options, as text."""
        return table(self._facts())

    def info_complete(self) -> Report:
        """`info`, with what takes a listing of the store."""
        stored_bytes = self.nbytes_stored()
        ratio = f"{self.nbytes / stored_bytes:.1f}" if stored_bytes and self.nbytes < 1 << 1000 else None
        chunks = f"{self.nchunks_initialized} of {self.nchunks}"
        return table(
            self._facts() | {"Bytes stored": byte_count(stored_bytes), "Ratio": ratio, "Chunks stored": chunks}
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
            "Bytes": byte_count(self.nbytes),
        }


class Array(ArrayDescription, Node):
    """A Zarr array, indexed as NumPy's are. Made by `open_array` and `create_array`.

    It can be pickled, and shared by threads.
    """

    def __init__(self, context: ArrayContext) -> None:
        self._opened = context

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opened,)

    def __repr__(self) -> str:
        where = printable(self._opened.name)
        return f"<Array {where} shape={self.shape} dtype={self.dtype} device={self.config.device}>"

    @cached_property
    def _context(self) -> ArrayContext:  # type: ignore[override]
        return with_actual_separator(self._opened)

    @property
    def _place(self) -> Place:
        return Place(self._opened.store, self._opened.path)

    @property
    def config(self) -> Options:
        """The options that it was opened with."""
        return self._opened.options

    def _with_options(self, options: Options) -> Self:
        return type(self)(replace(self._opened, options=options))

    def _check_same(self, node: NodeMetadata) -> None:
        super()._check_same(node)
        check_document(self._context, node.document)

    def _remember(self, document: Document, attributes: Document) -> None:
        self._opened = self._context = with_documents(self._context, document, attributes)

    def cached(self, max_bytes: int, on: str = "device") -> Self:
        """The same array, keeping up to `max_bytes` of the stored chunks that it reads, on the device or the host.

        It sees this process's writes at once, and other writers' only in chunks that it has not yet kept.
        """
        return type(self)(replace(self._opened, cache=ChunkCache(self._opened.name, max_bytes, on)))

    @release_locks_on_interrupt()
    def resize(self, new_shape: int | Shape, *more: int) -> None:
        """Values that are cut off are deleted, and new places hold the fill value."""
        self._check_writable()
        shape = as_lengths((new_shape, *more) if more else new_shape, "new_shape")
        if len(shape) != self.ndim:
            raise ValueError(f"{self._opened.name} has {self.ndim} axes, so it cannot take the shape {shape}")
        with resizing.reshaping(self._context) as lease, self._changing():
            self._opened = self._context = resizing.resize_with_note(self._context, lease, shape)

    @release_locks_on_interrupt()
    def append(self, data: Any, axis: int = 0) -> Shape:
        """Grow the array by `data`, and return the new shape. If the call fails, the array is as it was.

        Parameters
        ----------
        data : array_like
            Its shape is the array's, except along `axis`. Appenders at work together each get their own range.
        axis : int
            The axis that grows.
        """
        self._check_writable()
        axis = normalize_axis_index(operator.index(axis), self.ndim)
        source = as_source(data, self.dtype)
        block = tuple(source.shape)
        if len(block) != self.ndim:
            raise ValueError(f"{self._opened.name} has {self.ndim} axes, so values of shape {block} do not fit")
        resolve(self.config.device)  # a GPU that is not there is refused before the array grows
        check_finished([source])
        in_blocks = goes_in_blocks(resizing.reshaped(self._opened, block), Selection.whole(block), source)
        values = source if in_blocks else assignable(source, self.dtype, Selection.whole(block))

        def write(longer: ArrayContext, selection: Selection) -> None:
            (assign_in_blocks if in_blocks else write_selection)(longer, selection, values)

        with resizing.reshaping(self._context) as lease, self._changing():
            self._opened = self._context = resizing.append(self._context, lease, block, axis, write)
            return self.shape
