"""Moves bytes between open files and device memory through kvikio, which uses GPUDirect Storage where it can.

kvikio knows nothing of our streams. Its calls return when the bytes have arrived, so later work may use them;
but all earlier work on the memory must have been waited for.
"""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from zarr_gpu.errors import DeviceError
from zarr_gpu.limits import MiB
from zarr_gpu.threads import parallel_map

if TYPE_CHECKING:
    from zarr_gpu.cuda.context import Device

# The size of kvikio's own tasks. Reads are cut at its multiples in the file, which keeps the segments aligned.
SEGMENT_BYTES = 4 * MiB
# In compatibility mode each call in progress pins 16 MiB.
_MAX_THREADS = 16


@dataclass(frozen=True)
class DeviceBytes:
    """A range of device memory that someone else owns. It is measured and sliced like a buffer on the host."""

    gpu: "Device"
    address: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "DeviceBytes":
        start, stop, _ = part.indices(self.size)
        return DeviceBytes(self.gpu, self.address + start, max(0, stop - start))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"data": (self.address, False), "shape": (self.size,), "typestr": "|u1", "version": 3}


def read_ranges(descriptor: int, copies: Sequence[tuple[int, DeviceBytes]], threads: int) -> None:
    """Fill each target from its place in the file. Failures raise `OSError`."""
    segments = [
        (max(at, start), target[max(at - start, 0) : at + SEGMENT_BYTES - start])
        for start, target in copies
        if len(target)
        for at in range(start - start % SEGMENT_BYTES, start + len(target), SEGMENT_BYTES)
    ]
    if not segments:
        return
    with _reopened(segments[0][1].gpu, descriptor, "r") as file:
        # Not kvikio's pool: it has one thread by default, and after an error its tasks still write to the memory.
        parallel_map(lambda segment: _move(file.raw_read, *segment), segments, min(threads, _MAX_THREADS))


def write_range(descriptor: int, start: int, source: DeviceBytes) -> None:
    """Write device memory to its place in the file. Failures raise `OSError`."""
    with _reopened(source.gpu, descriptor, "r+") as file:  # "w" would truncate it
        _move(file.raw_write, start, source)


@contextmanager
def _reopened(gpu: "Device", descriptor: int, flags: str) -> Iterator[Any]:
    """Open the file with kvikio, which takes only a path. This path leads to it even if it has no name."""
    try:
        kvikio = import_module("kvikio")
    except ImportError as error:
        advice = "install the gds extra (gds-cuda12 for CUDA 12)"
        raise DeviceError(f"GpuDirectStore needs kvikio; {advice} ({error})") from error
    with gpu.activate():
        with _as_os_error():
            file = kvikio.CuFile(f"/proc/self/fd/{descriptor}", flags)
        try:
            yield file
        finally:
            file.close()


def _move(transfer: Callable[..., int], start: int, memory: DeviceBytes) -> None:
    done = 0
    with memory.gpu.activate():  # these calls use the thread's current context
        while done < len(memory):
            with _as_os_error():
                count = transfer(memory[done:], file_offset=start + done)
            if count <= 0:
                raise OSError(errno.EIO, f"kvikio stopped at byte {start + done}: the file was cut short")
            done += count


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # kvikio's only class, for the system's errors too
        raise OSError(errno.EIO, f"kvikio: {error}") from None
