"""Fetches and decodes every stored chunk on the host route, and goes on past damage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import BadIndex, Objects, StoredRanges, stored_chunks, stored_objects
from zarr_gpu.engine.job import ReadJob, Target
from zarr_gpu.engine.read.host import ChunkSink, decode_on_host
from zarr_gpu.engine.read.locate import ChunkRanges, Located, Part
from zarr_gpu.errors import CorruptChunkError, StoreError
from zarr_gpu.limits import MiB
from zarr_gpu.plan.planner import empty_plan
from zarr_gpu.stores.base import Reader
from zarr_gpu.tables import Table, cut_by_weight
from zarr_gpu.tuning import tuning

# Stored bytes between two reports: often enough for a progress bar, and work enough for all cores.
_STEP_BYTES = 256 * MiB
# At 1,000 requests a second, asking for this many keys takes three hours.
MAX_PROBES = 10_000_000
# Each failure of a remote store has used up all its retries, so this many in a row mean that it is gone.
_FAILURES_IN_A_ROW = 4


class Finding(NamedTuple):
    kind: Literal["chunk", "index", "unreadable"]
    key: str  # within the array
    cause: str
    region: list[tuple[int, int]]  # along each axis, the start and stop of the values that are affected


@dataclass
class Step:
    chunks: int = 0
    stored_bytes: int = 0
    findings: list[Finding] = field(default_factory=list)


def verify(context: ArrayContext) -> Iterator[Step]:
    context = replace(context, cache=None, options=replace(context.options, missing="fill"))
    grids, failures = context.layout.grids, 0
    chunks_per_object = math.prod(grids[0].largest_shape) / math.prod(grids[-1].largest_shape)
    for objects in stored_objects(context, MAX_PROBES):
        # Few enough that their findings can be held back until the store has served them all.
        for begin, end in cut_by_weight(objects.sizes / _STEP_BYTES + chunks_per_object / tuning.listed_chunks, 1):
            for step in _check_together(context, objects.take(slice(begin, end))):
                yield step
                failed = any(finding.kind == "unreadable" for finding in step.findings) and not step.chunks
                failures = failures + 1 if failed else 0
                if context.store.concurrency and failures == _FAILURES_IN_A_ROW:
                    raise StoreError(f"{context.name}: gave up after {failures} objects in a row could not be read")


def _check_together(context: ArrayContext, objects: Objects) -> Iterator[Step]:
    """Check objects in one go, or else one by one.

    One object that the store cannot serve fails a whole fetch, and is then looked for.
    """
    count = len(objects.sizes)
    try:
        yield from _check(context, objects) if count == 1 else list(_check(context, objects))
    except (StoreError, CorruptChunkError) as error:  # an archive checks its members itself
        if count == 1:
            yield Step(findings=[_unreadable(context, StoredRanges.of(context, objects), 0, str(error))])
            return
        for row in range(count):
            yield from _check_together(context, objects.take([row]))


def _check(context: ArrayContext, objects: Objects) -> Iterator[Step]:
    whole, other_bytes = StoredRanges.of(context, objects), int(objects.sizes.sum())  # indexes and gaps remain of these
    with context.store.snapshot() as reader:
        for found in stored_chunks(context, reader, whole):
            if isinstance(found, BadIndex):
                key = found.key.removeprefix(context.prefix)
                yield Step(findings=[Finding("index", key, found.cause, _region(context, found.depth, found.origin))])
                continue
            for begin, end in cut_by_weight(found.size, _STEP_BYTES):
                step = _decode(context, reader, found.take(slice(begin, end)))
                other_bytes -= step.stored_bytes
                yield step
    yield Step(stored_bytes=other_bytes)
    for row in np.flatnonzero(whole.changed).tolist():
        yield Step(findings=[_unreadable(context, whole, row, "it was replaced while it was being checked")])


class _Checker(ChunkSink):
    """Keeps nothing but what is wrong."""

    def __init__(self) -> None:
        self.damage: dict[int, str] = {}

    def tolerates(self, row: int, damage: CorruptChunkError) -> bool:
        self.damage[row] = str(damage)
        return True


def _decode(context: ArrayContext, reader: Reader, chunks: StoredRanges) -> Step:
    limit_bytes = context.layout.chain.stored_limit(context.layout.grid.largest_shape)
    damage = {
        row: f"{chunks.size[row]} bytes are stored, and such a chunk takes at most {limit_bytes}"
        for row in np.flatnonzero(chunks.size > limit_bytes).tolist()
    }
    if len(rows := np.flatnonzero(chunks.size <= limit_bytes)):
        checker = _Checker()
        decode_on_host([(Part(_located(context, reader, chunks.take(rows)), 0, len(rows)), checker)])
        damage |= {int(rows[row]): cause for row, cause in checker.damage.items()}
    findings = [
        Finding("chunk", _key(context, chunks, row), cause, _region(context, -1, chunks.origins[row]))
        for row, cause in sorted(damage.items())
    ]
    return Step(len(chunks.size), int(chunks.size.sum()), findings)


def _located(context: ArrayContext, reader: Reader, chunks: StoredRanges) -> Located:
    plan = replace(empty_plan((0,), chunks.origins.shape[1]), chunks=context.layout.grid.chunks_at(chunks.origins))
    job, count = ReadJob(context, plan, Target(None)), len(chunks.object)
    if not context.layout.levels:
        return Located(job, reader, context.keys(plan.chunks), np.arange(count), np.zeros(count, bool))
    ranges = ChunkRanges(chunks.start, chunks.size, chunks.version, context.store.gap_bytes)
    return Located(job, reader, chunks.keys, chunks.object, chunks.changed, ranges)


def _unreadable(context: ArrayContext, objects: StoredRanges, row: int, cause: str) -> Finding:
    return Finding("unreadable", _key(context, objects, row), cause, _region(context, 0, objects.origins[row]))


def _key(context: ArrayContext, ranges: StoredRanges, row: int) -> str:
    return ranges.keys[ranges.object[row]].removeprefix(context.prefix)


def _region(context: ArrayContext, depth: int, origin: Table) -> list[tuple[int, int]]:
    grid = context.layout.grids[depth]
    lengths = grid.shapes_of(grid.chunks_at(origin[None]))[0].tolist()
    axes = zip(origin.tolist(), lengths, context.metadata.shape, strict=True)
    return [(start, min(start + length, size)) for start, length, size in axes]
