"""Fuzzes the decoding kernels on the simulator, under AddressSanitizer and UBSan."""

import argparse
import collections
import os
import sys

import numpy as np

from tests.fuzz.targets import TARGETS, WAVE_CASES
from zarr_gpu.cuda import budget, devices, workspace
from zarr_gpu.testing import simulate_gpu
from zarr_gpu.testing.build import sanitizer_environment

# About a minute on one core.
DEFAULT_CASES = 20_000


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=DEFAULT_CASES, metavar="N", help="inputs for each target")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=list(TARGETS))
    return parser.parse_args()


class WithoutPool:
    """A pool rounds sizes up and packs its pieces together, whereas the simulator guards each `cudaMalloc` exactly."""

    def __init__(self):
        self.malloc = sys.modules["cupy"].cuda.memory._malloc

    def free_all_blocks(self):
        """Each piece was freed when it was dropped."""


def remove_slack():
    """No padding, and an allocation for each piece of scratch and each decoded row, so that a stray byte is a fault."""
    sys.modules["cupy"].cuda.MemoryPool = WithoutPool
    workspace.PADDING_BYTES = 0
    workspace.Workspace.allocate_rows = lambda work, capacities: np.array([work.allocate(size) for size in capacities])


def main():
    arguments = parse_arguments()
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:]]
        os.execve(sys.executable, command, sanitizer_environment())
    machine = simulate_gpu()
    machine.seed(arguments.seed)
    remove_slack()
    with budget.lease(devices.resolve("cuda"), 0, 0) as taken:
        for name in arguments.only:
            print(f"{name}, seed {arguments.seed}: ", end="", flush=True)
            rng, tally = np.random.default_rng(arguments.seed), collections.Counter()
            for _ in range(-(-arguments.cases // WAVE_CASES)):
                tally.update(TARGETS[name](taken.work, rng))
            print(", ".join(f"{count} {verdict}" for verdict, count in sorted(tally.items())), flush=True)
    if faults := machine.take_faults():
        sys.exit(f"undefined on a real GPU: {faults}")


main()
