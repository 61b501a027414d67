"""Says what a read would do, from its plan and the shard indexes, without fetching a chunk."""

from dataclasses import dataclass

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.context import ArrayContext
from zarr_gpu.engine.inventory import occupancy
from zarr_gpu.engine.job import Field, ReadJob, Target, field_dtype
from zarr_gpu.engine.read.locate import ChunkRanges, Located, locate
from zarr_gpu.engine.read.results import gpu_for
from zarr_gpu.engine.route import HOST_ROUTE, Route, choose_route
from zarr_gpu.engine.shard_indexes import Trust
from zarr_gpu.plan.planner import plan_selection, split_selection
from zarr_gpu.plan.selection import Selection
from zarr_gpu.stores.base import ByteRanges
from zarr_gpu.tables import VALID


@dataclass(frozen=True)
class Explanation:
    device: str
    route: str  # where chunks are decoded: "device" or "host"
    reason: str
    chunks: int
    missing_chunks: int
    requests: int  # for chunks, with neighbours merged; shard indexes are not counted
    stored_bytes: int
    decoded_bytes: int
    wanted_bytes: int

    @property
    def amplification(self) -> float:
        """Stored bytes read per byte wanted."""
        return self.stored_bytes / max(self.wanted_bytes, 1)

    def __str__(self) -> str:
        return (
            f"{self.chunks:,} chunks ({self.missing_chunks:,} missing) in {self.requests:,} requests\n"
            f"{self.stored_bytes:,} bytes read and {self.decoded_bytes:,} decoded for {self.wanted_bytes:,} wanted: "
            f"{self.amplification:.3g} read per byte wanted\n"
            f"{self.route} route to {self.device}: {self.reason}"
        )


def explain(context: ArrayContext, selection: Selection, field: Field) -> Explanation:
    dtype = field_dtype(context.metadata.dtype, field)
    gpu, parts = gpu_for(context, dtype.base), split_selection(selection, context.layout.grids)
    is_occupied = occupancy(context) if parts else lambda _: True
    route, totals = None, np.zeros(5, object)
    for part in [selection] if parts is None else (part for _, part in parts):
        plan = plan_selection(part, context.layout.grid)
        job = ReadJob(context, plan, Target(np.broadcast_to(np.empty((), dtype.base), plan.shape + dtype.shape)), field)
        if not (count := len(plan.chunks)):
            break
        route = route or (HOST_ROUTE if gpu is None else choose_route(gpu, [job]))
        traffic = 0, 0 if context.layout.levels else count, 0
        if is_occupied(part):
            with context.store.snapshot() as reader:
                traffic = _traffic(locate(job, reader, Trust.NEVER))
        totals += (count, int(job.decoded_bytes.sum()), *traffic)
    route = route or Route("nothing is selected")
    chunks, decoded_bytes, found, requests, stored_bytes = totals.tolist()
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
    )


def _traffic(located: Located) -> tuple[int, int, int]:
    """Chunks that are stored, requests, and bytes."""
    if isinstance(located.within, ChunkRanges):
        present = located.within.start != ABSENT
        return int(present.sum()), int(located.opens_request[present].sum()), int(located.room_bytes[present].sum())
    nothing = np.zeros_like(located.object)
    answers = located.reader.fetch(ByteRanges(located.keys, located.object, nothing, nothing), np.empty(0, np.uint8))
    present = answers.status == VALID
    return int(present.sum()), len(located.keys), int(answers.object_size[present].sum())
