"""Host buffers that are kept between reads, because fresh pages cost as much as decoding into them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from zarr_gpu.limits import MiB
from zarr_gpu.tables import Bytes
from zarr_gpu.threads import PerProcess

# A buffer for each of 16 cores at chunks of 16 MiB.
KEPT_BYTES = 512 * MiB


class _Idle:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.buffers: list[Bytes] = []
        self.held_bytes = 0


_idle = PerProcess(_Idle)


@contextmanager
def host_scratch(least_bytes: int) -> Iterator[Bytes]:
    """The most recently used buffer, which is the likeliest to be in a processor's cache, or a larger one."""
    idle = _idle()
    with idle.lock:
        buffer = idle.buffers.pop() if idle.buffers else np.empty(0, np.uint8)
        idle.held_bytes -= len(buffer)
    if len(buffer) < least_bytes:
        buffer = np.empty(least_bytes + least_bytes // 8, np.uint8)
    # Not kept after an error: a store's interrupted requests may still be filling it.
    yield buffer
    with idle.lock:
        if idle.held_bytes + len(buffer) <= KEPT_BYTES:
            idle.buffers.append(buffer)
            idle.held_bytes += len(buffer)


def release_host_scratch() -> None:
    idle = _idle()
    with idle.lock:
        idle.buffers.clear()
        idle.held_bytes = 0
