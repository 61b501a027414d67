"""A look at the files before a fetch. A disk answers many short reads in little more time than one, if it is told of
them together. Whatever fails here is reported by the read itself."""

import os
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Requests
from zarr_gpu.stores.filling import clip
from zarr_gpu.stores.local import files, linux

# Longer reads keep the disk busy by themselves.
_ANNOUNCED_BYTES = 512 * KiB


def look_ahead(root: str, requests: Requests) -> int | None:
    """Judges by the middle row, and returns its size. Starts the reads if its bytes are not in memory."""
    row = len(requests.object) // 2
    with suppress(OSError):
        if file := files.open_file(f"{root}/{requests.keys[requests.object[row]]}"):
            try:
                start, size = clip(int(requests.start[row]), int(requests.size[row]), file.size)
                if size <= _ANNOUNCED_BYTES and linux.must_wait_for(file.descriptor, start):
                    _announce(root, requests)
                return size
            finally:
                os.close(file.descriptor)
    return None


def _announce(root: str, requests: Requests) -> None:
    rows = zip(requests.object.tolist(), requests.start.tolist(), requests.size.tolist(), strict=True)
    for index, own_rows in groupby(rows, itemgetter(0)):
        if file := files.open_file(f"{root}/{requests.keys[index]}"):
            try:
                for _, start, size in own_rows:
                    start, size = clip(start, size, file.size)
                    if size:  # none would mean all
                        os.posix_fadvise(file.descriptor, start, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(file.descriptor)
