"""A look at the files before a fetch. A disk answers many short reads in little more time than one, if it is told of
them together. Whatever fails here is reported by the read itself."""

import os
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from zarr_gpu.limits import KiB
from zarr_gpu.stores.base import Requests
from zarr_gpu.stores.filling import clip
from zarr_gpu.stores.local import files, linux

# Longer reads keep the disk busy by themselves.
_ANNOUNCED_BYTES = 512 * KiB


class Sample(NamedTuple):
    """Of one row, which stands for all."""

    size: int | None = None
    is_in_memory: bool | None = None


def look_ahead(root: str, requests: Requests) -> Sample:
    """Judges by the middle row. Starts the reads if they are short, and its bytes are not in memory."""
    row = len(requests.object) // 2
    with suppress(OSError):
        if file := files.open_file(f"{root}/{requests.keys[requests.object[row]]}"):
            try:
                start, size = clip(int(requests.start[row]), int(requests.size[row]), file.size)
                is_in_memory = linux.is_in_memory(file.descriptor, start)
                if size <= _ANNOUNCED_BYTES and is_in_memory is False:
                    _announce(root, requests)
                return Sample(size, is_in_memory)
            finally:
                os.close(file.descriptor)
    return Sample()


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
