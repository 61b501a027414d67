"""Says what a read would do, from its plan and the shard indexes, without fetching a chunk."""

from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.partial import Access
from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import occupancy
from zarr_gpu.engine.job import Field, ReadJob, Target, field_dtype
from zarr_gpu.engine.read.locate import ChunkRanges, Located, Part, locate
from zarr_gpu.engine.read.partial import fetches_parts
from zarr_gpu.engine.read.results import gpu_for
from zarr_gpu.engine.route import HOST_ROUTE, Route, choose_route
from zarr_gpu.engine.shard_indexes import Trust
from zarr_gpu.plan.planner import plan_selection, split_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import ByteRanges
from zarr_gpu.tables import VALID


@dataclass(frozen=True)
class Explanation:
    """What a read would do. `Array.explain` and `View.explain` return one, and `print` shows it in three lines.

    Attributes
    ----------
    device : str
        Where the result would go: "cpu" or "cuda:N".
    route : {"device", "host"}
        Where the chunks would be decoded.
    reason : str
        Why there.
    chunks : int
        The chunks that the selection touches.
    missing_chunks : int
        Those of them that are not stored.
    requests : int
        The requests for chunks, with neighbours merged. Those for shard indexes and Blosc's headers are not counted.
    stored_bytes : int
        The bytes that would be fetched. Where only some of Blosc's blocks are, this is an estimate.
    decoded_bytes : int
        The bytes that would be decoded, also an estimate with Blosc.
    wanted_bytes : int
        The size of the result.
    partial_chunks : int
        The chunks of which only a part would be decoded.
    """

    device: str
    route: str
    reason: str
    chunks: int
    missing_chunks: int
    requests: int
    stored_bytes: int
    decoded_bytes: int
    wanted_bytes: int
    partial_chunks: int = 0

    @property
    def amplification(self) -> float:
        """The stored bytes that are read for each byte that is wanted."""
        return self.stored_bytes / max(self.wanted_bytes, 1)

    def __str__(self) -> str:
        partial = f", {self.partial_chunks:,} decoded in part" if self.partial_chunks else ""
        return (
            f"{self.chunks:,} chunks ({self.missing_chunks:,} missing{partial}) in {self.requests:,} requests\n"
            f"{self.stored_bytes:,} bytes read and {self.decoded_bytes:,} decoded for {self.wanted_bytes:,} wanted: "
            f"{self.amplification:.3g} read per byte wanted\n"
            f"{self.route} route to {self.device}: {self.reason}"
        )


def explain(context: ArrayContext, selection: Selection, field: Field) -> Explanation:
    """Plan and locate a read as `read_jobs` would, and add up what it would fetch and decode."""
    dtype = field_dtype(context.metadata.dtype, field)
    gpu, parts = gpu_for(context, dtype.base), split_selection(selection, context.layout.grids)
    is_occupied = occupancy(context) if parts else lambda _: True
    route, totals = None, np.zeros(6, object)
    for part in [selection] if parts is None else (part for _, part in parts):
        plan = plan_selection(part, context.layout.grid)
        job = ReadJob(context, plan, Target(np.broadcast_to(np.empty((), dtype.base), plan.shape + dtype.shape)), field)
        if not (count := len(plan.chunks)):
            break
        route = route or (HOST_ROUTE if gpu is None else choose_route(gpu, [job]))
        on_host = route.decoder is None
        needed_bytes = job.needed_bytes if on_host else job.device_needed_bytes
        traffic = 0, 0 if context.layout.levels else count, 0
        if is_occupied(part):
            with context.store.snapshot() as reader:
                traffic = _traffic(locate(job, reader, Trust.NEVER), on_host)
        partial_chunks = int(np.count_nonzero(needed_bytes < job.decoded_bytes))
        totals += (count, int(needed_bytes.sum()), partial_chunks, *traffic)
    route = route or Route("nothing is selected")
    chunks, decoded_bytes, partial_chunks, found, requests, stored_bytes = totals.tolist()
    return Explanation(
        device="cpu" if gpu is None else repr(gpu),
        route=route.name,
        reason=route.reason,
        chunks=chunks,
        missing_chunks=chunks - found,
        requests=requests,
        stored_bytes=stored_bytes,
        decoded_bytes=decoded_bytes,
        wanted_bytes=selection.size * dtype.itemsize,
        partial_chunks=partial_chunks,
    )


def _traffic(located: Located, on_host: bool) -> tuple[int, int, int]:
    """Count the chunks that are stored, the requests for them, and the bytes that those fetch."""
    job, ranges = located.job, located.within
    if isinstance(ranges, ChunkRanges):
        present, sizes = ranges.start != ABSENT, ranges.size
        requests, fetched_bytes = int(located.opens_request[present].sum()), int(located.room_bytes[present].sum())
    else:
        nothing = np.zeros_like(located.object)
        asked = ByteRanges(located.keys, located.object, nothing, nothing)
        answers = located.reader.fetch(asked, np.empty(0, np.uint8))
        present, sizes = answers.status == VALID, answers.object_size
        requests, fetched_bytes = len(located.keys), int(sizes[present].sum())
    # The device route fetches one range of an uncompressed chunk, and all of a compressed one.
    takes_parts = on_host or job.context.layout.chain.access is Access.BYTES
    if takes_parts and job.spans is not None and fetches_parts(Part(located, 0, len(present))):
        parts, needed_bytes = (np.diff(job.spans.first), job.needed_bytes) if on_host else (1, job.device_needed_bytes)
        requests = int(np.where(present, parts, ranges is None).sum())
        fetched_bytes = round((sizes * (needed_bytes / job.decoded_bytes))[present].sum())
    return int(present.sum()), requests, fetched_bytes
