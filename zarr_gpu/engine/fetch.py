"""Fetches located chunks into a buffer, neighbours by one request."""

from typing import NamedTuple

import numpy as np

from zarr_gpu.codecs.shard_index import ABSENT
from zarr_gpu.engine.clock import clocked
from zarr_gpu.engine.locate import Located, Part, Ranges
from zarr_gpu.stores.base import CHANGED, FOUND, MISSING, WHOLE, Requests
from zarr_gpu.tables import Bytes, Table, rows_where, run_starts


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
    requests = Requests(keys, np.arange(len(keys)), np.zeros(len(keys), np.int64), whole, limit_bytes=limit_bytes)
    answers = located.reader.fetch(requests, buffer, threads)
    return Fetched(answers.status, answers.offset, answers.size)


def _fetch_ranges(part: Part, ranges: Ranges, buffer: Bytes, threads: int) -> Fetched:
    located, rows, size = part.located, part.rows, ranges.size[part.rows]
    present = rows_where(ranges.start[rows] != ABSENT)
    if len(present) == len(size):
        return Fetched(*_fetch_present(located, ranges, rows, buffer, threads), size)
    status, offset = np.where(located.changed[located.object[rows]], CHANGED, MISSING), np.zeros_like(size)
    if len(present):
        status[present], offset[present] = _fetch_present(located, ranges, part.begin + present, buffer, threads)
    return Fetched(status, offset, size)


def _fetch_present(
    located: Located, ranges: Ranges, rows: slice | Table, buffer: Bytes, threads: int
) -> tuple[Table, Table]:
    """The status and the offset of each row."""
    start, opens = ranges.start[rows], located.opens_request[rows].copy()
    opens[0] = True
    first, request = rows_where(opens), opens.cumsum() - 1
    object_of, request_start = located.object[rows][first], start[first]
    lengths = np.maximum.reduceat(start + ranges.size[rows], first) - request_start
    opens_key = run_starts(object_of)
    objects = object_of[opens_key]
    keys = [located.keys[number] for number in objects.tolist()]
    requests = Requests(keys, opens_key.cumsum() - 1, request_start, lengths, ranges.version[objects])
    answers = located.reader.fetch(requests, buffer, threads)
    # The index promised these bytes, so anything less means another object, even where no version says so.
    lost = (answers.status != FOUND) | (answers.size != lengths)
    located.changed[object_of[lost]] = True
    return np.where(lost, CHANGED, FOUND)[request], start + (answers.offset - request_start)[request]
