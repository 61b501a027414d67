"""The properties of an open array, under zarr-python's names."""

import math
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np

from zarr_gpu.codecs.registry import find_codec
from zarr_gpu.engine.inventory import BATCH_KEYS, objects_among
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import UnsupportedError
from zarr_gpu.hierarchy.reports import Report, byte_count, table
from zarr_gpu.hierarchy.whole_array import WholeArray
from zarr_gpu.metadata.dtypes import DType
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata
from zarr_gpu.metadata.v3 import parse_codecs
from zarr_gpu.tables import Shape


class ArrayDescription(WholeArray):
    _opened: StoredArray  # as its documents have it; `_stored` may take a request to learn its chunk keys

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
        stored, chunks = self._stored, 0
        listing = stored.store.list_keys(stored.prefix)
        while listed := list(islice(listing, BATCH_KEYS)):
            shapes = stored.metadata.grid.shapes_of(objects_among(stored, listed))
            chunks += int((shapes // np.array(self.chunks)).prod(axis=1).sum()) if stored.layout.levels else len(shapes)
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
