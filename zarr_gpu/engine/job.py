"""A job is one array's share of a read or a write: its chunks, where they are stored, and where their values go."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from zarr_gpu.codecs.layout import Layout
from zarr_gpu.codecs.partial import Access
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.plan.planner import ChunkPlan, Indexed
from zarr_gpu.plan.spans import Spans, wanted_spans
from zarr_gpu.tables import Flags, Shape, Table, Values, expand, sort_rows
from zarr_gpu.tuning import tuning

# Where more than this share of their items is wanted, chunks are decoded whole.
_MOST_SHARE = 0.75

Field: TypeAlias = str | list[str] | None


@dataclass(frozen=True, eq=False)
class Target:
    """The array that a read fills, and how its values are scaled.

    With a scale, each value becomes `value * scale + offset`, in `working_dtype` and before the cast.
    """

    values: Any  # NumPy or CuPy, of the plan's shape
    scale: Values | None = None  # float64, like `offset`; one item, or one for each position along `channel_dim`
    offset: Values | None = None
    channel_dim: int = 0
    working_dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (dtypes are immutable)


def working_dtype(source: np.dtype[Any], target: np.dtype[Any]) -> np.dtype[Any]:
    """float32, unless either type holds more than it does."""
    wide = any(dtype.itemsize > (4 if dtype.kind == "f" else 2) for dtype in (source, target))
    return np.dtype(np.float64 if wide else np.float32)


def check_cast(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    if source == target:
        return
    loses_imaginary_part = source.kind == "c" and target.kind not in "cbO"
    if loses_imaginary_part or not target.itemsize or not np.can_cast(source, target, "unsafe"):
        raise TypeError(f"{source} cannot be read as {target}")


def castable(values: Values, dtype: np.dtype[Any]) -> Values:
    """Values whose assignment to `dtype` is the same everywhere.

    NumPy leaves a float outside an integer's range to the processor. Here it saturates, and NaN gives 0.
    """
    if dtype.kind not in "iu" or "float" not in values.dtype.name:  # those of ml_dtypes have other kinds than "f"
        return values
    limits, wide = np.iinfo(dtype), values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    end = float(limits.max + 1)  # a power of two, so exact where the maximum is not
    if wide.min(initial=0) >= limits.min and wide.max(initial=0) < end:
        return wide
    beyond = wide >= end
    within = np.where(beyond | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(beyond, dtype.type(limits.max), within)


@dataclass(frozen=True, eq=False)
class ShardPlacement:
    """Where each chunk lies in its stored object.

    Tables have a row per chunk; lists have an item per level of sharding, outermost first.
    """

    objects: Table  # coordinates in the grid of stored objects
    entries: list[Table]
    entry_counts: list[Table]
    index_shapes: list[Table]  # chunks per shard, in array axes

    @cached_property
    def by_object(self) -> tuple[Table, Flags]:
        """The order that brings each object's chunks together, and which of them is then its first."""
        return sort_rows(list(self.objects.T), len(self.objects))


def place_chunks(layout: Layout, chunks: Table) -> ShardPlacement:
    if not layout.levels:
        return ShardPlacement(chunks, [], [], [])
    chunks = np.asfortranarray(chunks)  # so that NumPy's inner loops run down the columns
    entries, entry_counts, index_shapes = [], [], []
    for level, grid, inner in zip(layout.levels[::-1], layout.grids[-2::-1], layout.grids[:0:-1], strict=True):
        origins = inner.starts_of(chunks)
        chunks = grid.chunks_at(origins)
        within = inner.chunks_at(origins - grid.starts_of(chunks))
        alike = len(chunks) if grid.is_regular else 1  # the chunks that one row of `shapes` stands for
        shapes = inner.chunks_at(grid.shapes_of(chunks[:1] if grid.is_regular else chunks))
        entry = np.zeros(len(chunks), np.int64)
        for axis in level.axes:
            entry = entry * shapes[:, axis] + within[:, axis]
        entries.append(entry)
        entry_counts.append(shapes.prod(axis=1).repeat(alike))
        index_shapes.append(shapes.repeat(alike, axis=0))
    return ShardPlacement(chunks, entries[::-1], entry_counts[::-1], index_shapes[::-1])


def describe_chunk(context: ArrayContext, chunk: Table) -> str:
    """The array and key of one chunk, and its place in its shard, for messages."""
    layout = context.layout
    objects = place_chunks(layout, chunk[None]).objects
    (key,) = context.metadata.key_encoding.keys("", objects)
    if not layout.levels:
        return f"{context.name}, chunk {key}"
    within = chunk - layout.grid.chunks_at(layout.grids[0].starts_of(objects))[0]
    return f"{context.name}, shard {key}, chunk {tuple(within.tolist())}"


@dataclass(frozen=True, eq=False)
class Padding:
    plan: ChunkPlan
    value: Values  # 0-d, of the target's type


@dataclass(frozen=True, eq=False)
class Job:
    """Some chunks of one array. Tables have a row for each chunk of the plan."""

    context: ArrayContext
    plan: ChunkPlan

    @cached_property
    def placement(self) -> ShardPlacement:
        return place_chunks(self.context.layout, self.plan.chunks)

    @cached_property
    def shapes(self) -> Table:
        """The shape of each chunk."""
        return self.context.layout.grid.shapes_of(self.plan.chunks)

    @cached_property
    def decoded_bytes(self) -> Table:
        """The decoded size of each chunk; for variable-length types, that of its references alone."""
        grid, item_bytes = self.context.layout.grid, self.context.metadata.dtype.itemsize
        if grid.is_regular:
            return np.full(len(self.plan.chunks), math.prod(grid.largest_shape) * item_bytes)
        return self.shapes.prod(axis=1) * item_bytes

    def shapes_at(self, rows: Table) -> Iterable[Shape]:
        """The shapes of these rows' chunks. The iterable may go on past the last row."""
        grid = self.context.layout.grid
        return repeat(grid.largest_shape) if grid.is_regular else map(tuple, self.shapes[rows].tolist())

    def largest_bytes(self, rows: slice = slice(None)) -> int:
        """The most of `decoded_bytes` among these rows."""
        is_regular = self.context.layout.grid.is_regular
        return self.decoded_bytes.item(0) if is_regular else int(self.decoded_bytes[rows].max())


@dataclass(frozen=True, eq=False)
class ReadJob(Job):
    """Chunks, and the result that their projections go to."""

    target: Target
    field: Field = None
    padding: Padding | None = None

    @property
    def likely_stored_bytes(self) -> Table:
        """Room for each chunk if it did not compress at all."""
        return self.decoded_bytes + self.decoded_bytes // 64 + 256

    @property
    def _plans(self) -> list[tuple[ChunkPlan, Table | None]]:
        """The plans that take values from its chunks, each with the rows of its own if they are not the job's."""
        return [(self.plan, None)]

    @cached_property
    def spans(self) -> Spans | None:
        """The wanted bytes of each chunk, if decoding no others can save work. Every route and store goes by this."""
        layout, count = self.context.layout, len(self.plan.chunks)
        if not (len(self.plan.row) and self.context.can_stack_chunks) or layout.chain.access is Access.WHOLE:
            return None
        shape, item_bytes = layout.grid.largest_shape, layout.chain.stored_dtype.itemsize
        if (items := math.prod(shape)) * item_bytes <= tuning.small_chunk_bytes:
            return None
        if sum(plan.count.prod(axis=1).sum(dtype=float) for plan, _ in self._plans) > _MOST_SHARE * count * items:
            return None
        spans = wanted_spans(self._plans, count, shape, layout.chain.axes, item_bytes)
        is_remote = layout.chain.access is Access.BYTES and self.context.store.concurrency
        return spans.joined() if is_remote else spans  # no chunk then takes a second request

    @cached_property
    def needed_bytes(self) -> Table:
        """The bytes that the host must decode of each chunk."""
        if self.spans is None:
            return self.decoded_bytes
        is_prefix = self.context.layout.chain.access is Access.PREFIX
        return self.spans.hulls()[1] if is_prefix else self._bytes_around(self.spans)

    @cached_property
    def device_needed_bytes(self) -> Table:
        """The bytes that the device must decode of each chunk. It takes whole hulls, and stops no stream early."""
        if self.spans is None or self.context.layout.chain.access is Access.PREFIX:
            return self.decoded_bytes
        return self._bytes_around(self.spans.joined())

    def _bytes_around(self, spans: Spans) -> Table:
        """Add up each chunk's spans, or the blocks that hold them. Blocks are taken to have their usual size."""
        sizes = spans.stop - spans.start
        if self.context.layout.chain.access is Access.BLOCKS:
            block_bytes = tuning.codec_block_bytes
            sizes = ((spans.stop - 1) // block_bytes - spans.start // block_bytes + 1) * block_bytes
        sizes = sizes if len(sizes) == len(self.plan.chunks) else np.add.reduceat(sizes, spans.first[:-1])
        return np.minimum(sizes, self.decoded_bytes)

    def end_along(self, axis: int) -> int:
        """One past the furthest item that it reads along an axis of the array."""
        plan = self.plan
        origins = self.context.layout.grid.starts_of(plan.chunks)[plan.row, axis]
        for dim, kind in enumerate(plan.dims):
            start, count = plan.start[:, dim], plan.count[:, dim]
            if isinstance(kind, Indexed) and axis in kind.axes:
                projection, within = expand(count)
                local = kind.local[kind.axes.index(axis)][start[projection] + within]
                return int((origins[projection] + local).max(initial=-1)) + 1
            if not isinstance(kind, Indexed) and kind.axis == axis:
                return int((origins + start + (count - 1) * max(kind.step, 0)).max(initial=-1)) + 1
        raise AssertionError("every axis belongs to a dimension")

    def take(self, rows: Table) -> "ReadJob":
        """The job for these chunks alone, in this order."""
        plan = self.plan.take(rows)
        is_same = plan is self.plan and self.padding is None
        return self if is_same else ReadJob(self.context, plan, self.target, self.field)


def field_dtype(dtype: np.dtype[Any], field: Field) -> np.dtype[Any]:
    """The type that selecting a field, or a list of them, gives."""
    if field is None:
        return dtype
    for name in [field] if isinstance(field, str) else field:
        if name not in (dtype.names or ()):
            raise IndexError(f"{dtype} has no field {name!r}")
    return dtype[field] if isinstance(field, str) else np.dtype([(name, dtype[name]) for name in field])


class Output(NamedTuple):
    """A job whose chunk `i` is decoded as row `rows[i]` of another. The rows rise."""

    job: ReadJob
    rows: Table


@dataclass(frozen=True, eq=False)
class SharedJob(ReadJob):
    """Several jobs of one array, joined so that each chunk is decoded once.

    Its plan only lists the chunks: the projections and the targets are those of the outputs.
    """

    outputs: Sequence[Output] = ()

    @property
    def _plans(self) -> list[tuple[ChunkPlan, Table | None]]:
        return [(job.plan, rows) for job, rows in self.outputs]

    def take(self, rows: Table) -> "SharedJob":
        places = np.full(len(self.plan.chunks), -1)
        places[rows] = np.arange(len(rows))
        outputs = [_output(job, places[own]) for job, own in self.outputs]
        return replace(self, plan=self.plan.take(rows), outputs=[each for each in outputs if len(each.rows)])


def share_chunks(jobs: Sequence[ReadJob]) -> list[ReadJob]:
    """Join the jobs of each array where that saves work. Each has at least one chunk."""
    if len(jobs) < 2:
        return list(jobs)
    by_array = defaultdict[Hashable, list[ReadJob]](list)
    for job in jobs:
        context = job.context
        by_array[context.store, context.path, context.options.missing, id(context.cache)].append(job)
    return [job for group in by_array.values() for job in _joined(group)]


def _joined(jobs: list[ReadJob]) -> list[ReadJob]:
    first = jobs[0].context.metadata
    # An array that was opened before a resize has another grid.
    if len(jobs) == 1 or any(job.context.metadata.document != first.document for job in jobs):
        return jobs
    chunks = np.concatenate([job.plan.chunks for job in jobs])
    order, opens = sort_rows(list(chunks.T), len(chunks))
    if opens.all() and len(chunks) * jobs[0].largest_bytes() > tuning.small_job_bytes * len(jobs):
        return jobs
    rows, distinct = np.empty_like(order), chunks[order[opens]]
    rows[order] = opens.cumsum() - 1
    own_rows = np.split(rows, np.cumsum([len(job.plan.chunks) for job in jobs[:-1]]))
    none = np.empty((len(distinct), 0), np.int64)
    plan = ChunkPlan((), (), distinct, np.arange(len(distinct)), none, none, none)
    return [SharedJob(jobs[0].context, plan, jobs[0].target, outputs=list(map(_output, jobs, own_rows)))]


def _output(job: ReadJob, rows: Table) -> Output:
    """Sort a job's chunks by these rows, and leave out those whose row is negative."""
    order = rows.argsort()[np.count_nonzero(rows < 0) :]
    return Output(job.take(order), rows[order])
