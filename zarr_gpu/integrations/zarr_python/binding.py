"""What the engine knows of an array that zarr-python has opened."""

import asyncio
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from zarr.abc.store import Store as ZarrStore
from zarr.core.sync import loop as zarr_loop
from zarr.storage import GpuMemoryStore, MemoryStore, StorePath

from zarr_gpu.codecs.layout import bind_layout
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.integrations.zarr_python.batches import Entry, selection_of
from zarr_gpu.metadata.json_text import to_json
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.parse import parse_array
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.remote.zarr_adapter import ZarrAdapter
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import Shape, Table


class Binding:
    """zarr-python gives a pipeline the metadata once, and the store and path only with each chunk."""

    def __init__(self, metadata: Any) -> None:
        self._theirs = metadata
        self._last: tuple[tuple[Any, ...], Any, StoredArray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self._theirs,)

    @cached_property
    def _metadata(self) -> ArrayMetadata | None:
        """None for an array that only zarr-python understands."""
        theirs = self._theirs
        if not all(map(is_standard, _parts(theirs))):
            return None
        try:
            metadata = parse_array(NodeMetadata(theirs.zarr_format, "array", _document_of(theirs), {}), "")
            bind_layout(metadata, "").check_writable()
        except (MetadataError, UnsupportedError, TypeError):
            return None
        return metadata

    @cached_property
    def asks_for_chunk_order(self) -> bool:
        """The engine writes a shard's chunks in C order. Morton order is zarr-python's default, and so no request."""
        return any(getattr(part, "subchunk_write_order", None) == "colexicographic" for part in _parts(self._theirs))

    def locate(
        self, entries: Sequence[Entry], drop_axes: Sequence[int], options: Options
    ) -> tuple[StoredArray, Selection] | None:
        """The array and the selection that a batch stands for, if the engine can serve it."""
        if (metadata := self._metadata) is None or (found := _chunks_of(entries, metadata)) is None:
            return None
        path, chunks = found
        # zarr-python does not tell a pipeline of a resize, which may add chunks of a new length.
        checked = entries[:1] if metadata.grid.is_regular else entries
        if metadata.grid.shapes_of(chunks[: len(checked)]).tolist() != [list(entry.spec.shape) for entry in checked]:
            return None
        if (selection := selection_of(entries, chunks, metadata.grid, drop_axes)) is None:
            return None
        shape = tuple(max(length, selection.end_along(axis)) for axis, length in enumerate(metadata.shape))
        stored = self._stored(store := entries[0].path.store, path, metadata, shape, options)
        return None if _needs_callers_loop(stored.store, store) else (stored, selection)

    def _stored(self, store: Any, path: str, metadata: ArrayMetadata, shape: Shape, options: Options) -> StoredArray:
        """The last one is kept, with its bound codecs and the shard indexes that it has seen."""
        key, last = (id(store), path, shape, options), self._last
        if last is None or last[0] != key:
            stored = StoredArray(open_store(store), path, replace(metadata, shape=shape), options, has_document=False)
            last = self._last = key, store, stored
        return last[2]


def is_standard(part: Any) -> bool:
    """A class from elsewhere may go by a standard name and do something else."""
    return (part if isinstance(part, type) else type(part)).__module__.partition(".")[0] in ("zarr", "numcodecs")


def _document_of(metadata: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # they are meant for those who store the document
        document = metadata.to_dict()
    return to_json({key: value for key, value in document.items() if key != "attributes"}, "metadata")


def _parts(metadata: Any) -> Iterator[Any]:
    yield metadata.dtype
    if metadata.zarr_format == 2:
        yield from filter(None, (*(metadata.filters or ()), metadata.compressor))
        return
    yield metadata.chunk_key_encoding
    codecs = list(metadata.codecs)
    for codec in codecs:
        codecs += (*getattr(codec, "codecs", ()), *getattr(codec, "index_codecs", ()))
    yield from codecs


def _needs_callers_loop(ours: Store, theirs: Any) -> bool:
    """The engine calls a store on zarr-python's loop. One that is used on another may have sessions or locks there."""
    is_elsewhere = asyncio.get_running_loop() is not zarr_loop[0]
    return is_elsewhere and isinstance(ours, ZarrAdapter) and type(theirs) not in (MemoryStore, GpuMemoryStore)


def _chunks_of(entries: Sequence[Entry], metadata: ArrayMetadata) -> tuple[str, Table] | None:
    """The array's path and each entry's coordinates, from the keys."""
    first, pattern = entries[0].path, metadata.key_encoding.pattern(len(metadata.shape))
    if not all(type(entry.path) is StorePath and entry.path.store is first.store for entry in entries):
        return None
    if not issubclass(type(first.store), ZarrStore):  # a proxy may only claim to be one
        return None
    if not (whole := re.fullmatch(f"(.*/|){pattern.pattern}", first.path, re.DOTALL)):
        return None
    prefix, rows = whole[1], []
    for entry in entries:
        key = entry.path.path
        if not (key.startswith(prefix) and (match := pattern.fullmatch(key, len(prefix)))):
            return None
        rows.append(tuple(map(int, match.groups())))
    return prefix.removesuffix("/"), np.array(rows, np.int64)
