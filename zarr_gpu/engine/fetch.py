"""Fetches located chunks into a buffer, neighbours by one request."""

from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.locate import Part, Ranges
from zarr_gpu.stores.base import CHANGED, FOUND, MISSING, WHOLE, Requests
from zarr_gpu.tables import Bytes, Table, run_starts


class Fetched(NamedTuple):
    """As a store's answers, with a row per chunk, or per shard where those are fetched whole."""

    status: Table
    offset: Table
    size: Table


@clocked("fetch")
def fetch_part(part: Part, buffer: Bytes, threads: int = 1) -> Fetched:
    """Objects that turn out to have changed are flagged in `part.located`."""
    located = part.located
    if isinstance(located.within, Ranges):
        return _fetch_ranges(part, located.within, buffer, threads)
    keys = located.keys[located.object[part.begin] : located.object[part.end - 1] + 1]
    limit_bytes = located.limit_bytes if located.within is None else None
    whole = np.full(len(keys), WHOLE)
    requests = Requests(keys, np.arange(len(keys)), np.zeros_like(whole), whole, limit_bytes=limit_bytes)
    answers = located.reader.fetch(requests, buffer, threads)
    return Fetched(answers.status, answers.offset, answers.size)


def _fetch_ranges(part: Part, ranges: Ranges, buffer: Bytes, threads: int) -> Fetched:
    located, object_of = part.located, part.located.object[part.rows]
    start, size = ranges.start[part.rows], ranges.size[part.rows]
    status, offset = np.where(located.changed[object_of], CHANGED, MISSING), np.zeros_like(start)
    present = np.flatnonzero(start != ABSENT)
    if len(present):
        opens = located.opens_request[part.rows][present]
        opens[0] = True
        start, object_of, first = start[present], object_of[present], np.flatnonzero(opens)
        lengths = np.maximum.reduceat(start + size[present], first) - start[first]
        opens_key = run_starts(object_of[first])
        objects = object_of[first[opens_key]]
        keys = [located.keys[number] for number in objects.tolist()]
        requests = Requests(keys, opens_key.cumsum() - 1, start[first], lengths, ranges.version[objects])
        answers = located.reader.fetch(requests, buffer, threads)
        # The index promised these bytes, so anything less means another object, even where no version says so.
        kept, request = (answers.status == FOUND) & (answers.size == lengths), opens.cumsum() - 1
        located.changed[object_of[first[~kept]]] = True
        status[present] = np.where(kept, FOUND, CHANGED)[request]
        offset[present] = start + (answers.offset - requests.start)[request]
    return Fetched(status, offset, size)
