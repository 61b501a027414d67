"""Fuzzes the decoding kernels on the emulator, under AddressSanitizer and UBSan."""

import argparse
import collections
import os
import sys

import numpy as np

from tests import emulator
from tests.fuzz.targets import TARGETS, WAVE_CASES
from zarr_gpu.codecs.device import steps
from zarr_gpu.cuda import budget, devices, workspace

# About a minute on one core.
DEFAULT_CASES = 20_000


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=DEFAULT_CASES, metavar="N", help="inputs for each target")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=list(TARGETS))
    return parser.parse_args()


def remove_slack():
    """No padding, and an allocation for each decoded row too, so that a stray byte meets a red zone."""
    workspace.PADDING_BYTES = 0
    steps.allocate_rows = lambda work, capacities: np.array([work.allocate(size) for size in capacities])


def main():
    arguments = parse_arguments()
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:]]
        os.execve(sys.executable, command, emulator.sanitizer_environment())
    emulator.install()
    remove_slack()
    with budget.lease(devices.resolve("cuda"), 0, 0) as taken:
        for name in arguments.only:
            print(f"{name}, seed {arguments.seed}: ", end="", flush=True)
            rng, tally = np.random.default_rng(arguments.seed), collections.Counter()
            for wave in range(-(-arguments.cases // WAVE_CASES)):
                emulator.machine.reverse = bool(wave % 2)
                tally.update(TARGETS[name](taken.work, rng))
            print(", ".join(f"{count} {verdict}" for verdict, count in sorted(tally.items())), flush=True)
    if emulator.machine.faults:
        sys.exit(f"undefined on a real GPU: {emulator.machine.faults}")


main()
