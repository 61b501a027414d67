"""Serves the batches of zarr-python's codec pipeline with the engine.

The parts of a batch are joined into the selection that they came from, which is one read or write on other threads
than the event loop's. Whatever the engine cannot serve, or fails to, goes to zarr-python's own pipeline.
"""

import asyncio
import math
import re
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import zarr
from zarr.abc.store import Store as ZarrStore
from zarr.storage import FsspecStore, GpuMemoryStore, MemoryStore, StorePath

from zarr_gpu.codecs.layout import bind_layout
from zarr_gpu.cuda.arrays import as_array, gpu_of, is_device_array
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.read.background import read_in_background
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.engine.write import write_selection
from zarr_gpu.errors import CorruptChunkError, NodeNotFoundError, StoreError, UnsupportedError, ZarrError
from zarr_gpu.metadata.dtypes import native
from zarr_gpu.metadata.fields import to_json
from zarr_gpu.metadata.grid import ChunkGrid
from zarr_gpu.metadata.model import ArrayMetadata, NodeMetadata
from zarr_gpu.metadata.parse import file_of, parse_array
from zarr_gpu.options import Options
from zarr_gpu.plan.selection import AxisMap, Line, Selection
from zarr_gpu.stores.base import Store
from zarr_gpu.stores.remote.zarr_adapter import ZarrAdapter
from zarr_gpu.stores.resolve import open_store
from zarr_gpu.tables import Shape, Table
from zarr_gpu.zarr_compat import is_zarr_pythons_loop
from zarr_gpu_plugins.for_zarr import ZarrGpuCodecPipeline as ZarrGpuCodecPipeline

#: Serves the batch at hand with zarr-python's own pipeline.
Fallback: TypeAlias = Callable[[], Awaitable[Any]]

# The errors that zarr-python's FsspecStore takes for a missing key, unless it is told otherwise.
_USUAL_ABSENCES = {FileNotFoundError, IsADirectoryError, NotADirectoryError}
# Any other of fsspec's `client_kwargs` is a setting of the session that the store has made for itself.
_ADDRESS_KEYWORDS = {"endpoint_url", "region_name"}
_FSSPEC_PACKAGES = ("fsspec", "s3fs", "gcsfs", "adlfs")


class Entry(NamedTuple):
    """An item of a batch, as zarr-python orders it."""

    path: Any
    spec: Any
    in_chunk: Any
    in_result: Any
    is_complete: bool


class _Segment(NamedTuple):
    """Along one axis: where a chunk's items are in the array, and in the result."""

    source: range | Table
    target: range | Table


def selection_of(
    entries: Sequence[Entry], chunks: Table, grid: ChunkGrid, drop_axes: Sequence[int]
) -> Selection | None:
    """Join the entries, whose coordinates are `chunks`. None unless together they fill a result once."""
    origins = grid.starts_of(chunks)
    if not isinstance(entries[0].in_result, tuple):
        return _points(entries, origins)
    dropped = [axis in drop_axes or isinstance(key, int | np.integer) for axis, key in enumerate(entries[0].in_chunk)]
    # The batch is the product of its axes, so one entry stands for all that share a coordinate.
    representatives = [np.unique(column, return_index=True)[1].tolist() for column in chunks.T]
    if math.prod(map(len, representatives)) != len(entries) or len(entries[0].in_result) != dropped.count(False):
        return None
    shape: list[int] = []
    maps: list[AxisMap] = []
    for axis, rows in enumerate(representatives):
        sources = [
            _positions(entries[row].in_chunk[axis], entries[row].spec.shape[axis], int(origins[row, axis]))
            for row in rows
        ]
        if dropped[axis]:
            maps.append(Line(int(sources[0][0])))
            continue
        length = sum(map(len, sources))
        targets = [_positions(entries[row].in_result[len(shape)], length) for row in rows]
        if (found := _joined(list(map(_Segment, sources, targets)), length)) is None:
            return None
        along = [length if dim == len(shape) else 1 for dim in range(dropped.count(False))]
        maps.append(Line(found.start, found.step, len(shape)) if isinstance(found, range) else found.reshape(along))
        shape.append(length)
    return Selection(tuple(shape), tuple(maps))


def _points(entries: Sequence[Entry], origins: Table) -> Selection | None:
    counts = [len(entry.in_chunk[0]) for entry in entries]
    length = sum(counts)
    target = np.concatenate([_as_table(_positions(entry.in_result, length)) for entry in entries])
    maps = []
    for axis, column in enumerate(origins.T):
        source = np.concatenate([entry.in_chunk[axis] for entry in entries]).astype(np.int64) + column.repeat(counts)
        if (found := _placed(source, target)) is None:
            return None
        maps.append(found)
    return Selection((length,), tuple(maps))


def _positions(key: Any, length: int, origin: int = 0) -> range | Table:
    if isinstance(key, slice):
        start, stop, step = key.indices(length)
        return range(origin + start, origin + stop, step)
    key = np.ravel(key)
    return origin + (np.flatnonzero(key) if key.dtype == bool else key.astype(np.int64))


def _as_table(positions: range | Table) -> Table:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


def _joined(segments: Sequence[_Segment], length: int) -> range | Table | None:
    """Return the place in the array of each place in the result; a range where the user gave a slice."""
    if isinstance(first := segments[0].source, range):
        line = range(first.start, first.start + length * first.step, first.step)
        if all(_follows(segment, line) for segment in segments):
            return line
    sources, targets = (np.concatenate(list(map(_as_table, side))) for side in zip(*segments, strict=True))
    found = _placed(sources, targets)
    # With two index arrays, or one and an integer, zarr-python turns slices into arrays too. Runs copy faster.
    if found is not None and length > 1 and (steps := np.diff(found))[0] > 0 and (steps == steps[0]).all():
        return range(int(found[0]), int(found[-1]) + 1, int(steps[0]))
    return found


def _follows(segment: _Segment, line: range) -> bool:
    source, target = segment
    are_ranges = isinstance(source, range) and isinstance(target, range)
    return are_ranges and line[target[0] : target[-1] + 1] == source if len(target) else False


def _placed(source: Table, target: Table) -> Table | None:
    if len(source) != len(target) or not len(target) or target.max() >= len(target):
        return None
    table = np.full(len(target), -1, np.int64)
    table[target] = source
    return table if table.min() >= 0 else None


class Binding:
    """The engine's view of one array. zarr-python gives the metadata once, and the store and path with each chunk."""

    def __init__(self, metadata: Any) -> None:
        self._theirs = metadata
        self._last: tuple[tuple[Any, ...], Any, ArrayContext] | None = None
        self._needs_their_store = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self._theirs,)

    async def read(self, batch: Sequence[Any], out: Any, drop_axes: Sequence[int], fallback: Fallback) -> Any:
        """Fill `out`, and return the chunks' statuses where zarr-python looks at them."""
        found = self._locate(batch, out, drop_axes)
        if found is None or found[1].shape != out.shape:
            return await fallback()
        context, selection = found
        try:
            await read_in_background(
                lambda values: prepare_selection(context, selection, out=values).run(),
                context.options.device,
                out.as_ndarray_like(),
                None,
            )
        except CorruptChunkError:
            raise
        except NodeNotFoundError:  # zarr-python lists all that are missing, and does not count those within a shard
            return await fallback()
        except Exception as error:
            # zarr-python would read the fill value from a store that has lost sight of the whole array.
            if isinstance(error, StoreError) and not await _sees_array(Entry._make(batch[0]), context):
                raise
            return await self._after_failure(error, fallback)
        return ({"status": "present"},) * len(batch) if context.options.missing == "raise" else ()

    async def write(self, batch: Sequence[Any], value: Any, drop_axes: Sequence[int], fallback: Fallback) -> Any:
        """Store `value`. An assignment can be repeated, so zarr-python may take over one that has failed half-way."""
        found = self._locate(batch, value, drop_axes)
        if found is None or value.shape not in ((), found[1].shape):
            return await fallback()
        if self._asks_for_chunk_order or Entry._make(batch[0]).path.store.read_only:
            return await fallback()
        context, selection = found
        try:
            await read_in_background(
                lambda values: write_selection(context, selection, values),
                context.options.device,
                value.as_ndarray_like(),
                None,
            )
        except Exception as error:
            is_refusal = isinstance(error, ValueError | OverflowError) and not isinstance(error, ZarrError)
            if is_refusal or isinstance(error, CorruptChunkError):  # zarr-python would store other values
                raise
            return await self._after_failure(error, fallback)
        return None

    async def _after_failure(self, error: Exception, fallback: Fallback) -> Any:
        """If zarr-python's store succeeds where ours has failed, it serves this array from now on."""
        result = await fallback()
        self._needs_their_store = isinstance(error, OSError | UnsupportedError)
        return result

    @cached_property
    def _metadata(self) -> ArrayMetadata | None:
        """None for an array that only zarr-python understands."""
        theirs = self._theirs
        try:
            if not all(map(is_standard, _parts(theirs))):
                return None
            metadata = parse_array(NodeMetadata(theirs.zarr_format, "array", _document_of(theirs), {}), "")
            bind_layout(metadata, "").check_writable()
        except Exception:
            return None
        return metadata

    @cached_property
    def _asks_for_chunk_order(self) -> bool:
        """The engine writes a shard's chunks in C order. Morton order is zarr-python's default, and so no request."""
        return any(getattr(part, "subchunk_write_order", None) == "colexicographic" for part in _parts(self._theirs))

    def _locate(
        self, batch: Sequence[Any], buffer: Any, drop_axes: Sequence[int]
    ) -> tuple[ArrayContext, Selection] | None:
        """Return the array and the selection that a batch stands for, if the engine can serve it."""
        if self._needs_their_store or not batch or (metadata := self._metadata) is None:
            return None
        try:  # this changes nothing, and another release of zarr-python may shape its batches in any way
            entries = list(map(Entry._make, batch))
            options = _options_for(entries[0].spec, buffer, metadata)
            return self._locate_entries(entries, drop_axes, metadata, options) if options else None
        except Exception:
            return None

    def _locate_entries(
        self, entries: Sequence[Entry], drop_axes: Sequence[int], metadata: ArrayMetadata, options: Options
    ) -> tuple[ArrayContext, Selection] | None:
        if (found := _chunks_of(entries, metadata)) is None or _has_own_settings(store := entries[0].path.store):
            return None
        path, chunks = found
        # zarr-python does not tell a pipeline of a resize, which may add chunks of a new length.
        checked = entries[:1] if metadata.grid.is_regular else entries
        if metadata.grid.shapes_of(chunks[: len(checked)]).tolist() != [list(entry.spec.shape) for entry in checked]:
            return None
        if (selection := selection_of(entries, chunks, metadata.grid, drop_axes)) is None:
            return None
        shape = tuple(max(length, selection.end_along(axis)) for axis, length in enumerate(metadata.shape))
        context = self._context(store, path, metadata, shape, options)
        return None if _needs_callers_loop(context.store, store) else (context, selection)

    def _context(self, store: Any, path: str, metadata: ArrayMetadata, shape: Shape, options: Options) -> ArrayContext:
        """The last one is kept, with its bound codecs and the shard indexes that it has seen."""
        key, last = (id(store), path, shape, options), self._last
        if last is None or last[0] != key:
            stored = ArrayContext(open_store(store), path, replace(metadata, shape=shape), options, has_document=False)
            last = self._last = key, store, stored
        return last[2]


def _options_for(spec: Any, buffer: Any, metadata: ArrayMetadata) -> Options | None:
    """Translate zarr-python's settings and the place of its buffer. None if the engine cannot honour them."""
    if zarr.config.get("codec_pipeline.max_decompressed_nbytes", None):
        return None
    values = buffer.as_ndarray_like()
    if not all(map(is_standard, (buffer, *spec.prototype))):
        return None
    if not (isinstance(values, np.ndarray) or is_device_array(values)) or native(values.dtype) != metadata.dtype:
        return None
    return Options(
        read_only=False,
        device=repr(gpu_of(as_array(values))) if is_device_array(values) else "cpu",
        missing="fill" if getattr(spec.config, "read_missing_chunks", True) else "raise",
        durable=False,  # as zarr-python's own writes are
        write_empty_chunks=spec.config.write_empty_chunks,
    )


def _has_own_settings(store: Any) -> bool:
    """Return whether an fsspec store has a session, a class or a notion of missing keys that the user has given it."""
    if not isinstance(store, FsspecStore):
        return False
    filesystem = getattr(store.fs, "sync_fs", store.fs)
    options = filesystem.storage_options
    return (
        set(store.allowed_exceptions) != _USUAL_ABSENCES
        or type(filesystem).__module__.partition(".")[0] not in _FSSPEC_PACKAGES
        or not _ADDRESS_KEYWORDS.issuperset(options.get("client_kwargs") or ())
        or not all(_is_plain(value) for name, value in options.items() if name not in ("loop", "fo"))
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    return isinstance(value, str | int | float | None)


async def _sees_array(entry: Entry, context: ArrayContext) -> bool:
    """Return whether zarr-python's store finds the array's metadata or this chunk. Its errors pass."""
    document = StorePath(entry.path.store, context.prefix + file_of(context.metadata.format, "array"))
    return await document.get(entry.spec.prototype) is not None or await entry.path.exists()


def is_standard(part: Any) -> bool:
    """Return whether it is zarr-python's or numcodecs'. Another class may go by a standard name and differ."""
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
    is_elsewhere = not is_zarr_pythons_loop(asyncio.get_running_loop())
    return is_elsewhere and isinstance(ours, ZarrAdapter) and type(theirs) not in (MemoryStore, GpuMemoryStore)


def _chunks_of(entries: Sequence[Entry], metadata: ArrayMetadata) -> tuple[str, Table] | None:
    """Return the array's path and each entry's coordinates, from the keys."""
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
