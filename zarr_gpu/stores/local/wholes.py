"""Many whole files on one thread. Python's time for a small file rivals the system's, so the loop is kept bare."""

import os

import numpy as np

from zarr_gpu.stores.base import ANY_VERSION, FOUND, MISSING, NO_ROOM, Answers, Requests
from zarr_gpu.stores.local import files
from zarr_gpu.tables import Bytes

_ABSENT = MISSING, 0, 0, ANY_VERSION, False


def fetch_wholes(root: str, requests: Requests, buffer: Bytes, sound_folders: set[str]) -> Answers:
    """For requests with one row a key, and no versions."""
    room, used, rows = buffer.data, 0, []
    limit = len(room) if requests.limit_bytes is None else requests.limit_bytes
    # Keys mostly come in order, so those under an absent folder follow each other.
    absent_folder = "\0"
    try:
        for key in requests.keys:
            path = f"{root}/{key}"
            if path.startswith(absent_folder):
                rows.append(_ABSENT)
            elif (descriptor := files.open_descriptor(path)) is None:
                rows.append(_ABSENT)
                absent_folder = files.absent_folder_of(path, root, sound_folders) or "\0"
            else:
                try:
                    size, _, version, unsettled_ns = files.facts_of(descriptor)
                    if size > limit or used + size > len(room):
                        rows.append((NO_ROOM, 0, size, version, not unsettled_ns))
                        continue
                    if size > files.MAX_CALL_BYTES or os.preadv(descriptor, [room[used : used + size]], 0) < size:
                        files.read_into(descriptor, 0, buffer[used : used + size])
                finally:
                    os.close(descriptor)
                rows.append((FOUND, used, size, version, not unsettled_ns))
                used += size
    except OSError as error:
        raise files.failure(path, error) from None
    status, offset, sizes, versions, settled = np.array(rows, np.int64).reshape(-1, 5).T.copy()
    return Answers(status, offset, sizes, sizes.copy(), versions, settled.astype(bool))
