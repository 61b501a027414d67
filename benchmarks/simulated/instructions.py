"""Counts the PTX instructions that each kernel of a read or a write asks of the GPU, each warp as its busiest lane.

It knows nothing of memory or of the assembler, so it compares versions of a kernel and shows long serial chains. It
does not predict a time. nvCOMP's own kernels are not counted. The values are checked.
"""

import argparse
import ctypes
import itertools
import math
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import zarr_gpu
from benchmarks import fields
from benchmarks.simulated import build_library, declare_array
from benchmarks.workloads import SIZES, WHOLE_READS, Layout
from zarr_gpu.limits import KiB, MiB
from zarr_gpu.testing import build, ptx, simulate_gpu

DECLARATIONS = "extern unsigned long thread_instructions[];void start_thread(const char*,unsigned);\n"
COUNT = "thread_instructions[t->warp*32+t->lane]++;"
BLOCK_THREADS = "sim_block.ntid[0]*sim_block.ntid[1]*sim_block.ntid[2]"


class Total(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("warp_instructions", ctypes.c_ulong), ("longest_thread", ctypes.c_ulong))


def simulate_with_counter(folder: Path) -> ctypes.CDLL:
    """Start the simulator, with a count before every instruction that it translates."""
    counter = ctypes.CDLL(str(build_library("counter.c", folder)), os.RTLD_GLOBAL)
    translate, translate_statement = build.translate, ptx._run

    def counting(source: str) -> str:
        names = {ptx.c_name(name): name for name in re.findall(r"\.entry\s+(\w+)", source)}
        return DECLARATIONS + re.sub(
            r"static void run_(\w+)\(Thread\*t,u8\*p\)\{",
            lambda entry: f'{entry[0]}start_thread("{names[entry[1]]}",{BLOCK_THREADS});',
            translate(source),
        )

    build.translate, ptx._run = counting, lambda *arguments: COUNT + translate_statement(*arguments)
    os.environ["ZARR_GPU_SIMULATOR_CACHE"] = str(folder)  # these modules must not pass for ordinary ones
    simulate_gpu().switch_interval = 0
    return counter


def cut_down(layout: Layout, nbytes: int) -> Layout:
    """An array of about this size with the same chunks, two by two in the last axes, in one shard if any."""
    depth, height, width = layout.chunks
    layers = max(1, nbytes // (4 * math.prod(layout.chunks) * layout.dtype.itemsize))
    shape = layers * depth, 2 * height, 2 * width
    return replace(layout, shape=shape, shards=layout.shards and shape)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated.instructions", description=__doc__)
    parser.add_argument("verb", choices=("read", "write"))
    parser.add_argument("layout", choices=WHOLE_READS)
    parser.add_argument("--size", choices=SIZES, default="full", help="whose chunks to take")
    parser.add_argument("--mebibytes", type=float, default=4, help="the size of the array, if its chunks allow")
    arguments = parser.parse_args()
    layout = cut_down(SIZES[arguments.size].layouts[arguments.layout], int(arguments.mebibytes * MiB))
    values, reads = fields.generate(layout.field, layout.shape), arguments.verb == "read"
    with tempfile.TemporaryDirectory() as name:
        counter, path = simulate_with_counter(Path(name)), declare_array(layout, Path(name, "array"))
        on_cpu = zarr_gpu.open_array(path, mode="r+", device="cpu")
        on_gpu = zarr_gpu.open_array(path, mode="r+", device="cuda", decode="device", encode="device")
        if reads:
            on_cpu[...] = values
        else:
            on_gpu[...] = on_gpu.xp.asarray(values)
        if not np.array_equal(on_gpu[...].get() if reads else on_cpu[...], values):
            raise SystemExit("the values that were read differ from those that were written")
    counter.finish_block()
    table = ctypes.cast(ctypes.addressof(Total.in_dll(counter, "totals")), ctypes.POINTER(Total))
    totals, kibibytes = list(itertools.takewhile(lambda total: total.name, table)), values.nbytes / KiB
    print("| Kernel | Warp instructions a KiB | Longest thread |\n|---|---|---|")
    for total in totals:
        print(f"| {total.name.decode()} | {total.warp_instructions / kibibytes:.1f} | {total.longest_thread:,} |")
    print(f"| all | {sum(total.warp_instructions for total in totals) / kibibytes:.1f} | |")


if __name__ == "__main__":
    main()
