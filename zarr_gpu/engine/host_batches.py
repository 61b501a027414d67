"""Cuts the host route's chunks into batches, and says how many threads work on them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from zarr_gpu.engine.locate import Entries, Part, Ranges
from zarr_gpu.limits import GiB, KiB, MiB
from zarr_gpu.tables import Table, cut_by_weight
from zarr_gpu.threads import core_count, core_share

# The decoded bytes of a thread's turn, which costs some 0.1 ms to start. Their stored bytes stay in the processor's
# caches, and decoding starts with a slow store's first answers.
BATCH_BYTES = 4 * MiB
# Batches shrink to this share of that as the work runs out, so that the cores finish together.
LAST_BATCH_SHARE = 4
# In a long read of a slow store's shards they grow this many times, since each request costs both sides time.
LONG_BATCH_FACTOR = 4
# A core decodes about as much as this many connections to an object store carry.
BATCHES_PER_CORE = 4
# Waking a thread takes about as long as decoding this much.
THREAD_BYTES = 128 * KiB
# Fewer threads work on chunks so large that all of them together would hold more.
SCRATCH_BYTES = 2 * GiB


class Pace(NamedTuple):
    """The bounds of a batch's decoded bytes, how many batches are under way at once, and how many cores decode them."""

    least_bytes: int
    most_bytes: int
    threads: int
    cores: int

    def batch_bytes(self, left_bytes: int, done_bytes: float) -> float:
        return max(self.least_bytes, min(self.most_bytes, (left_bytes - done_bytes) / (2 * self.threads - 1)))


def cut_batches(parts: Sequence[Part]) -> tuple[Pace, list[list[Part]]]:
    """The batches of each part."""
    weights = list(map(_weights, parts))
    part_bytes = [int(own.sum()) for own in weights]
    left_bytes = sum(part_bytes)
    pace, batches = _pace(parts, left_bytes), []
    for part, own, own_bytes in zip(parts, weights, part_bytes, strict=True):
        is_one_batch = own_bytes <= pace.least_bytes
        batches.append([part] if is_one_batch else _cut(part, own, partial(pace.batch_bytes, left_bytes)))
        left_bytes -= own_bytes
    return pace, batches


def _weights(part: Part) -> Table:
    """The bytes that each chunk counts for. With text, or the gap before it, it can take more stored than decoded."""
    located, decoded_bytes = part.located, part.located.job.decoded_bytes[part.rows]
    if isinstance(located.within, Ranges) and len(decoded_bytes) > 1:
        return np.maximum(decoded_bytes, located.room_bytes[part.rows])
    return decoded_bytes


def _pace(parts: Sequence[Part], total_bytes: int) -> Pace:
    largest_bytes = max(part.located.job.largest_bytes(part.rows) for part in parts)
    in_flight = max(part.located.job.stored.store.concurrency for part in parts)
    cores = max(1, min(core_count() if in_flight else core_share(), total_bytes // THREAD_BYTES))
    if total_bytes < THREAD_BYTES * len(parts):
        cores = 1  # the time is Python's, and threads would only fight for the interpreter
    core_bytes = total_bytes // cores + largest_bytes - 1
    if in_flight:
        # A slow store keeps the requests of one fetch in flight together, so only the cores need batches enough.
        enough = BATCHES_PER_CORE * cores
        may_merge = any(isinstance(part.located.within, Ranges) for part in parts)
        long_bytes = min(total_bytes // enough, BATCH_BYTES * LONG_BATCH_FACTOR) if may_merge else 0
        least = most = max(min(BATCH_BYTES, core_bytes), long_bytes)
        # Fewer long batches keep as many bytes in flight.
        threads = max(cores, min(in_flight, max(in_flight * BATCH_BYTES // max(most, BATCH_BYTES), enough)))
    elif len(parts) == 1 and total_bytes <= BATCH_BYTES // LAST_BATCH_SHARE:
        # Threads that each make a few short reads hand the interpreter to and fro, for longer than one takes for all.
        least, most, threads = total_bytes, total_bytes, 1
    else:
        least, most, threads = min(BATCH_BYTES // LAST_BATCH_SHARE, core_bytes), BATCH_BYTES, cores
    affordable = SCRATCH_BYTES // (max(largest_bytes, most) + largest_bytes)
    return Pace(least, most, max(1, min(threads, affordable)), max(1, min(cores, affordable)))


def _cut(part: Part, weights: Table, limit: Callable[[float], float]) -> list[Part]:
    """Never within a shard that is fetched whole."""
    bounds: Sequence[int] = range(part.begin, part.end + 1)
    if isinstance(part.located.within, Entries):
        firsts = np.flatnonzero(part.located.opens_request[part.rows])
        bounds, weights = [*(part.begin + firsts).tolist(), part.end], np.add.reduceat(weights, firsts)
    return [Part(part.located, bounds[begin], bounds[end]) for begin, end in cut_by_weight(weights, limit)]
