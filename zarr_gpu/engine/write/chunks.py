"""Makes chunks on the host: they are filled or decoded, given their new values, and encoded.

A `ScatterSource` has the new values, and a `ChunkEditor` decodes and encodes. Both work on a *stack*: chunks of one
shape along a further first axis. Encoded chunks travel as a `ChunkBatch` in which they lie back to back, and in which a
chunk that is not to be stored has the size `ABSENT`.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zarr_gpu.codecs.batch import ChunkBatch
from zarr_gpu.codecs.chain import CodecChain
from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.host_gather import ProjectionCopier
from zarr_gpu.engine.job import castable, describe_chunk
from zarr_gpu.engine.write.job import WriteJob
from zarr_gpu.errors import CorruptChunkError
from zarr_gpu.limits import KiB
from zarr_gpu.tables import Bytes, Flags, Shape, Table, Values, offsets_of, rows_where

# Ordinary chunks differ from the fill within their first items; the rest is compared in steps that stay in the cache.
_GLANCE_ITEMS, _COMPARE_BYTES = 64, 256 * KiB
# Copying a smaller stack takes less of the interpreter's time than finding out that it need not be copied.
_IN_PLACE_BYTES = 256 * KiB
_NOTHING = np.empty(0, np.uint8)


def packed(buffer: Bytes, sizes: Table) -> ChunkBatch:
    """The chunks of these sizes that lie back to back in `buffer`."""
    return ChunkBatch(buffer, offsets_of(np.maximum(sizes, 0)), sizes)


def batch_of(chunks: Sequence[Bytes | bytes | None]) -> ChunkBatch:
    """Put stored chunks, of which some may be absent, in one buffer."""
    parts = [np.frombuffer(chunk, np.uint8) for chunk in chunks if chunk is not None]
    sizes = np.array([ABSENT if chunk is None else len(chunk) for chunk in chunks], np.int64)
    return packed(parts[0] if len(parts) == 1 else np.concatenate([_NOTHING, *parts]), sizes)


def spread(chunks: ChunkBatch | None, present: Flags) -> ChunkBatch:
    """A batch with these chunks in the rows that are `present`, and absent ones in the others."""
    sizes = np.full(len(present), ABSENT)
    if chunks is None:
        return packed(_NOTHING, sizes)
    sizes[present] = chunks.sizes
    return packed(chunks.buffer, sizes)


def rows_of(chunks: ChunkBatch, begin: int, end: int) -> ChunkBatch:
    if end - begin == len(chunks.sizes):
        return chunks
    return ChunkBatch(chunks.buffer, chunks.offsets[begin:end], chunks.sizes[begin:end])


def parts_of(chunks: ChunkBatch, row: int | None = None) -> list[Bytes] | None:
    """The bytes of one chunk or of all, as a store's writer takes them. None if there are none."""
    first, last = (0, -1) if row is None else (row, row)
    start, stop = chunks.offsets.item(first), chunks.offsets.item(last) + max(chunks.sizes.item(last), 0)
    return [chunks.buffer[start:stop]] if start < stop else None


def has_null_fill(context: ArrayContext) -> bool:
    """Whether the fill value is null. Other readers then leave the content of a missing chunk undefined."""
    return context.metadata.document.get("fill_value") is None


def keeps_empty_chunks(context: ArrayContext) -> bool:
    return context.options.write_empty_chunks or has_null_fill(context)


class ChunkEditor:
    """Decodes and encodes stacks. Each thread has one stack at a time, whose memory is used again for its next."""

    def __init__(self, context: ArrayContext, encoder: CodecChain | None = None, checks: bool = True) -> None:
        """`encoder` stands in for the array's codecs in `encode`. Without `checks`, the chunks have been tried."""
        self._context, self._chain, self._fill = context, context.layout.chain, context.metadata.fill
        self._encoder, self._checks = encoder or self._chain, checks
        self._keeps_empty = keeps_empty_chunks(context)
        self._glance = np.frombuffer(b"" if self._fill.dtype.hasobject else self._fill.tobytes() * _GLANCE_ITEMS, "u1")
        self._local = threading.local()

    def blank(self, count: int, shape: Shape) -> Values:
        """A stack whose items are undefined."""
        stack: Values | None = getattr(self._local, "stack", None)
        if stack is None or stack.shape[1:] != shape or len(stack) < count:
            flat = np.empty((count, math.prod(shape)), self._fill.dtype)
            stack = self._local.stack = self._chain.stacked(flat, shape)
        return stack[:count]

    def opened(self, old: ChunkBatch, shape: Shape, coordinates: Table) -> Values:
        """A stack with the old chunks' values, and the fill value for absent ones. `coordinates` are for messages."""
        stack, present = self.blank(len(old.sizes), shape), rows_where(old.sizes != ABSENT)
        if len(present) < len(stack):
            stack[...] = self._fill
        if len(present) > 1:
            with suppress(CorruptChunkError):  # it is raised again below, where its chunk is known
                return self._decode_together(old, present, stack)
        for at in present.tolist():
            data, chunk = old.buffer[old.offsets[at] :][: old.sizes[at]], stack[at : at + 1]
            try:
                chunk[...] = self._chain.decode(data, shape, None if stack.dtype.hasobject else _memory_of(chunk)[0])
            except CorruptChunkError as error:
                raise CorruptChunkError(f"{describe_chunk(self._context, coordinates[at])}: {error}") from error
        return stack

    def _decode_together(self, old: ChunkBatch, present: Table, stack: Values) -> Values:
        is_whole = len(present) == len(stack)
        scratch = _memory_of(stack) if is_whole else np.empty((len(present), stack[0].nbytes), np.uint8)
        chunks = self._chain.decode_many(old.buffer, old.offsets[present], old.sizes[present], stack.shape[1:], scratch)
        stack[... if is_whole else present] = chunks
        return stack

    def encode(self, stack: Values, inside: Table | None) -> ChunkBatch:
        """Encode a stack, in which chunks that need not be stored come out absent.

        `inside` has their extents, if known.
        """
        if self._keeps_empty or not (empty := self.is_fill(stack)).any():
            return self._encode_all(stack, inside)
        kept = rows_where(~empty)
        extents = None if inside is None else inside[kept]
        return spread(self._encode_all(stack[kept], extents) if len(kept) else None, ~empty)

    def _encode_all(self, stack: Values, inside: Table | None) -> ChunkBatch:
        if len(stack) == 1:
            encoded = batch_of([self._encoder.encode(stack[0, ...], inside, self._checks)])
        else:
            encoded = packed(*self._encoder.encode_many(stack, inside, self._checks))
        if np.may_share_memory(encoded.buffer, stack):
            self._local.stack = None  # uncompressed: the caller keeps the memory
        return encoded

    def is_fill(self, stack: Values) -> Flags:
        """Which chunks are all fill. It goes by bit pattern, which tells -0.0 from 0.0 and one NaN from another."""
        if stack.dtype.hasobject:
            return np.array([_all_items_are(stack[at, ...], self._fill[()]) for at in range(len(stack))])
        memory, size = _memory_of(stack), stack.itemsize
        glance = self._glance[: memory.shape[1]]
        alike = (memory[:, : len(glance)] == glance).all(axis=1)
        for at in range(len(glance), memory.shape[1], _COMPARE_BYTES):
            if not alike.any():
                break
            later = memory[:, at : at + _COMPARE_BYTES]  # each item must equal the one before
            alike &= (later == memory[:, at - size : at - size + later.shape[1]]).all(axis=1)
        return alike


def _memory_of(stack: Values) -> Bytes:
    """View a stack's bytes, with a row for each chunk."""
    return stack.ravel("K").view(np.uint8).reshape(len(stack), -1)


def _all_items_are(chunk: Values, fill: Any) -> bool:
    return isinstance(fill, str | bytes) and all(type(item) is type(fill) and item == fill for item in chunk.flat)


class ScatterSource(ABC):
    """The new values of a job's rows."""

    def __init__(self, job: WriteJob) -> None:
        self._job = job

    @abstractmethod
    def scatter(self, rows: Table, stack: Values) -> None:
        """Write the rows' new values into their chunks, and leave the other items."""

    def scatter_covered(self, rows: Table, stack: Values) -> Values:
        """Make whole chunks of rows that the write covers, padding them beyond the array's edge."""
        if (padded := self._job.needs_fill[rows]).any():
            stack[... if padded.all() else padded] = self._job.context.metadata.fill
        self.scatter(rows, stack)
        return stack

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> ChunkBatch:
        stack = self.scatter_covered(rows, editor.blank(len(rows), self._job.shape_of(rows[0])))
        return editor.encode(stack, self._job.inside[rows])

    def lasting(self, rows: Table) -> "ScatterSource":
        """A source for these rows that stays valid after their wave."""
        return self


class ArraySource(ScatterSource):
    """Takes the values from a NumPy array of the plan's shape."""

    def __init__(self, job: WriteJob, values: Values) -> None:
        super().__init__(job)
        self._copier, self._values = ProjectionCopier(job.plan, values), values
        self._may_hold_chunks = self._copier.may_hold_chunks(job.context.metadata.dtype)
        self._is_constant = not any(values.strides) and job.context.layout.grid.is_regular
        self._constants: dict[Shape, Bytes | None] = {}  # by a chunk's extent inside the array

    def scatter(self, rows: Table, stack: Values) -> None:
        self._copier.scatter(rows, stack)

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> ChunkBatch:
        # The edges make up to 2 ** rank kinds of chunk, which are kept only if they are small.
        if self._is_constant and (self._job.stack_rows() > 1 or not self._job.needs_fill[rows].any()):
            return self._encode_constant(rows, editor)
        stack = self._in_place(rows)
        return super().encode_covered(rows, editor) if stack is None else editor.encode(stack, self._job.inside[rows])

    def _encode_constant(self, rows: Table, editor: ChunkEditor) -> ChunkBatch:
        """Encode one value once for each extent of chunk."""
        kinds = list(map(tuple, self._job.inside[rows].tolist()))
        for at, kind in enumerate(kinds):
            if kind not in self._constants:
                encoded = super().encode_covered(rows[at : at + 1], editor)
                self._constants[kind] = encoded.buffer if len(encoded.buffer) else None
        return batch_of([self._constants[kind] for kind in kinds])

    def _in_place(self, rows: Table) -> Values | None:
        """The part of the values that is, byte for byte, the stack, if any is."""
        job, first = self._job, rows.item(0)
        if not self._may_hold_chunks or job.decoded_bytes[first] * len(rows) < _IN_PLACE_BYTES:
            return None
        shape, chain = job.shape_of(first), job.context.layout.chain
        if job.needs_fill[rows].any() or (place := self._copier.place_of(first, shape, chain.axes)) is None:
            return None
        if len(rows) > 1 and (np.diff(job.plan.target[rows] @ self._values.strides) != len(place)).any():
            return None
        memory = as_strided(place, (len(rows), len(place)), (len(place), 1), writeable=False)
        return chain.stacked(memory.view(self._values.dtype), shape)


class FieldSource(ScatterSource):
    """Takes the values from an array for each of some record fields."""

    def __init__(self, job: WriteJob, fields: dict[str, Values]) -> None:
        super().__init__(job)
        self._copiers = {name: ProjectionCopier(job.plan, values) for name, values in fields.items()}

    def scatter(self, rows: Table, stack: Values) -> None:
        for name, copier in self._copiers.items():
            copier.scatter(rows, stack[name])


class ChunkSource(ScatterSource):
    """Takes the values from chunks that the device has scattered them into, and whose other items are undefined.

    `scattered` has a stack of one chunk for each row.
    """

    def __init__(self, job: WriteJob, scattered: dict[int, Values]) -> None:
        super().__init__(job)
        self._scattered = scattered
        self._mask_copier = ProjectionCopier(job.plan, np.broadcast_to(True, job.plan.shape))

    def scatter(self, rows: Table, stack: Values) -> None:
        written: Values | bool = True
        if self._job.needs_fill[rows].any():
            written = np.zeros_like(stack, bool)
            self._mask_copier.scatter(rows, written)
        with np.errstate(all="ignore"):
            np.copyto(stack, castable(self._stack_of(rows), stack.dtype), "unsafe", written)

    def encode_covered(self, rows: Table, editor: ChunkEditor) -> ChunkBatch:
        if self._scattered[rows.item(0)].dtype != self._job.context.metadata.dtype or self._job.needs_fill[rows].any():
            return super().encode_covered(rows, editor)
        return editor.encode(self._stack_of(rows), self._job.inside[rows])

    def _stack_of(self, rows: Table) -> Values:
        chunks = [self._scattered[row] for row in rows.tolist()]
        if len(chunks) == 1:
            return chunks[0]
        flat = np.empty((len(chunks), chunks[0].size), chunks[0].dtype)
        return np.concatenate(chunks, out=self._job.context.layout.chain.stacked(flat, chunks[0].shape[1:]))

    def lasting(self, rows: Table) -> ScatterSource:
        return ChunkSource(self._job, {row: self._scattered[row].copy("K") for row in rows.tolist()})
