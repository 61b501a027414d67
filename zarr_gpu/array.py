"""An open array."""

import operator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index

from zarr_gpu.cuda.devices import resolve
from zarr_gpu.engine.cache.chunk_cache import ChunkCache
from zarr_gpu.engine.replacement import check_document
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.engine.write import write_selection
from zarr_gpu.engine.write.values import assignable
from zarr_gpu.hierarchy import resizing
from zarr_gpu.hierarchy.assignment import assign_in_blocks, goes_in_blocks
from zarr_gpu.hierarchy.description import ArrayDescription
from zarr_gpu.hierarchy.handle import Handle
from zarr_gpu.hierarchy.new.grids import as_lengths
from zarr_gpu.hierarchy.new.sources import as_source
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.hierarchy.reports import printable
from zarr_gpu.hierarchy.separators import with_actual_separator
from zarr_gpu.hierarchy.stored_arrays import with_documents
from zarr_gpu.hierarchy.unfinished import check_finished
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Shape
from zarr_gpu.threads import letting_go


class Array(ArrayDescription, Handle):
    """A Zarr array, indexed as NumPy's are. Made by `open_array` and `create_array`.

    It can be pickled, and shared by threads.
    """

    def __init__(self, stored: StoredArray) -> None:
        self._opened = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._opened,)

    def __repr__(self) -> str:
        where = printable(self._opened.name)
        return f"<Array {where} shape={self.shape} dtype={self.dtype} device={self.config.device}>"

    @cached_property
    def _stored(self) -> StoredArray:  # type: ignore[override]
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
        check_document(self._stored, node.document)

    def _remember(self, document: Document, attributes: Document) -> None:
        self._opened = self._stored = with_documents(self._stored, document, attributes)

    def cached(self, max_bytes: int, on: str = "device") -> Self:
        """The same array, keeping up to `max_bytes` of the stored chunks that it reads, on the device or the host.

        It sees this process's writes at once, and other writers' only in chunks that it has not yet kept.
        """
        return type(self)(replace(self._opened, cache=ChunkCache(self._opened.name, max_bytes, on)))

    @letting_go()
    def resize(self, new_shape: int | Shape, *more: int) -> None:
        """Values that are cut off are deleted, and new places hold the fill value."""
        self._check_writable()
        shape = as_lengths((new_shape, *more) if more else new_shape, "new_shape")
        if len(shape) != self.ndim:
            raise ValueError(f"{self._opened.name} has {self.ndim} axes, so it cannot take the shape {shape}")
        with resizing.reshaping(self._stored) as lease, self._changing():
            self._opened = self._stored = resizing.resize_with_note(self._stored, lease, shape)

    @letting_go()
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

        def write(longer: StoredArray, selection: Selection) -> None:
            (assign_in_blocks if in_blocks else write_selection)(longer, selection, values)

        with resizing.reshaping(self._stored) as lease, self._changing():
            self._opened = self._stored = resizing.append(self._stored, lease, block, axis, write)
            return self.shape
