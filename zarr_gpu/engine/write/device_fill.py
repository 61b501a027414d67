"""The fill value on the device: padding, and the test for chunks that need not be stored."""

import ctypes
import math

import numpy as np

from zarr_gpu.codecs.device.steps import ROW_ALIGNMENT, count_parts, words
from zarr_gpu.cuda.program import Kernel, Program
from zarr_gpu.cuda.workspace import Workspace
from zarr_gpu.tables import Flags, Table, Values

_THREADS = 256


class _Filling(ctypes.Structure):
    _fields_ = (
        *words("chunks", "sizes", "pattern", "differs"),
        ("pattern_vectors", ctypes.c_uint32),
        ("parts", ctypes.c_uint32),
    )


_PROGRAM = Program(["fill_chunks.cu"], {"THREADS": _THREADS})
_FILL = _PROGRAM.kernel("fill_chunks", _Filling)
_COMPARE = _PROGRAM.kernel("compare_with_fill", _Filling)


def fill_chunks(work: Workspace, addresses: Table, sizes: Table, fill: Values) -> None:
    """`fill` has the stored type. Chunks are aligned as `allocate_rows` leaves them."""
    if len(sizes):
        _launch(work, _FILL, addresses, sizes, fill, differs=0)


def differ_from_fill(work: Workspace, addresses: Table, sizes: Table, fill: Values) -> Flags:
    """Waits for the answer."""
    differs = work.zeros(4 * len(sizes))
    _launch(work, _COMPARE, addresses, sizes, fill, differs)
    answer = work.download(differs, len(sizes), np.uint32)
    work.wait()
    return answer != 0


def _launch(work: Workspace, kernel: Kernel, addresses: Table, sizes: Table, fill: Values, differs: int) -> None:
    pattern = np.frombuffer(fill.tobytes() * (ROW_ALIGNMENT // math.gcd(ROW_ALIGNMENT, fill.itemsize)), np.uint8)
    count, table = len(sizes), work.upload(np.stack([addresses, sizes]))
    parts = count_parts(count, int(sizes.max()), int(sizes.sum()))
    fields = {"chunks": table, "sizes": table + 8 * count, "differs": differs, "parts": parts}
    fields |= {"pattern": work.upload(pattern), "pattern_vectors": len(pattern) // ROW_ALIGNMENT}
    work.launch(kernel, count * parts, _THREADS, **fields)
