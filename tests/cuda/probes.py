"""Small kernels for testing the layer and the simulator."""

import ctypes
import time

from zarr_gpu.cuda.program import PROGRAMS, Program
from zarr_gpu.testing import is_simulated

PRELUDE = "struct Probe { u32* values; u32 count, by; };\n"


class Probe(ctypes.Structure):
    _fields_ = [("values", ctypes.c_uint64), ("count", ctypes.c_uint32), ("by", ctypes.c_uint32)]


class InlineProgram(Program):
    def __init__(self, text):
        super().__init__([])
        self._text = text
        PROGRAMS.remove(self)

    def source(self):
        head, mark, assertions = super().source().partition("static_assert(ArgumentOf<decltype")
        return f"{head}{PRELUDE}{self._text}\n{mark}{assertions}"


PROGRAM = InlineProgram("""
KERNEL(64) add(const Probe probe) {
    if (grid_thread() < probe.count) probe.values[grid_thread()] += probe.by;
}

KERNEL(64) running_sum(const Probe probe) {
    DYNAMIC_SHARED(u32, totals);
    u32 sum = warp_inclusive_sum(probe.values[threadIdx.x]);
    if (lane_id() == WARP - 1) totals[threadIdx.x / WARP] = sum;
    __syncthreads();
    probe.values[threadIdx.x] = sum + (threadIdx.x < WARP ? 0 : totals[0]);
}

KERNEL(64) last_writer(const Probe probe) { probe.values[0] = grid_thread(); }

KERNEL(64) stall(const Probe probe) {
    if (lane_id() % 2) __syncwarp();
    else __syncthreads();
}
""")
ADD, RUNNING_SUM, LAST_WRITER, STALL = (
    PROGRAM.kernel(name, Probe) for name in ("add", "running_sum", "last_writer", "stall")
)


def add(work, address, count, by):
    work.launch(ADD, -(-count // 64), 64, values=address, count=count, by=by)


def launches_of_cupy(machine):
    """The names of the kernels that ran and are neither ours nor nvCOMP's."""
    ours = {name for program in PROGRAMS for name in program.kernels}
    return {name for name in machine.launches if name not in ours and not name.startswith("nvcomp")}


def busy_stream(gpu):
    """A stream on which new work will not run for a while, unless something waits for it."""
    stream = gpu.xp.cuda.Stream(non_blocking=True)
    stream.launch_host_func(time.sleep, 0 if is_simulated() else 0.05)
    return stream
