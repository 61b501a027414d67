"""The table that the device's stages hand each other. `kernels/common.cu` has its other half."""

import ctypes
from dataclasses import dataclass

from zarr_gpu.tables import Table

# Any status from REFUSED up sends the chunk to the host decoder.
SOUND, ABSENT, REFUSED = 0, 1, 2


class RowsArgument(ctypes.Structure):
    """`Rows` as a field of a kernel's struct."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("addresses", "sizes", "statuses", "count")]


@dataclass(frozen=True, eq=False)
class Rows:
    """The chunks of a wave at one stage. Stages skip rows that are not SOUND, and never clear a status."""

    count: int
    addresses: int  # device u64[count]
    sizes: int  # device u64[count]
    statuses: int  # device i32[count], shared by all stages of the wave
    bounds: Table  # on the host: an upper bound on each size

    @property
    def argument(self) -> RowsArgument:
        return RowsArgument(self.addresses, self.sizes, self.statuses, self.count)
