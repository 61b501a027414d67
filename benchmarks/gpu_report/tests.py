"""Runs the tests in parallel, and adds each outcome to the report as it comes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from benchmarks.gpu_report.outcomes import FAILED, SKIPPED, Outcome
from benchmarks.gpu_report.report import Report
from zarr_gpu.threads import core_count

_CHECKOUT = Path(__file__).resolve().parents[2]
_FRAMEWORKS = "tests/frameworks"
_LEFT_OUT = {
    "tests/remote": "needs servers; make test-remote runs it",
    "tests/toolchain": "needs no GPU; make test-toolchain runs it",
    "tests/integrations/cluster": "needs a dask cluster; make test-integrations runs it",
    "tests/integrations/ome": "needs the OME-Zarr tools; make test-integrations runs it",
}
# Each worker has a CUDA context of its own, which takes about 0.5 GiB of the device.
_MAX_WORKERS = 16
# pytest's statuses for "all passed", "some failed" and "none was selected".
_ORDINARY_ENDS = (0, 1, 5)
_SAVE_SECONDS = 2


def run_tests(report: Report, pytest_arguments: Sequence[str], timeout_seconds: float, simulate: bool = False) -> None:
    """PyTorch and JAX have a pytest of their own beside the rest, some of which fork."""
    report.outcomes += [Outcome(path, SKIPPED, reason) for path, reason in _LEFT_OUT.items()]
    common = ["--simulate-gpu" if simulate else "--gpu", "-q", "--tb=short", "--no-summary"]
    common += ["--continue-on-collection-errors"]
    common += ["-o", f"faulthandler_timeout={timeout_seconds}", "-o", "faulthandler_exit_on_timeout=true"]
    ordinary = ["tests", *(f"--ignore={path}" for path in (*_LEFT_OUT, _FRAMEWORKS))]
    start = time.monotonic()
    with ExitStack() as stack:
        runs = [
            _start_pytest(stack, [*common, *paths, *_in_parallel(workers), *pytest_arguments])
            for paths, workers in ((ordinary, min(core_count(), _MAX_WORKERS)), ([_FRAMEWORKS], 1))
        ]
        while runs:
            with suppress(subprocess.TimeoutExpired):
                runs[0][0].wait(_SAVE_SECONDS)
            for process, log in runs.copy():
                status = process.poll()
                report.outcomes += _new_outcomes(log)
                if status not in (None, *_ORDINARY_ENDS):
                    report.outcomes.append(Outcome("pytest", FAILED, f"ended with status {status}"))
                if status is not None:
                    runs.remove((process, log))
            report.test_seconds = time.monotonic() - start
            report.save()


def _in_parallel(workers: int) -> list[str]:
    """pytest-xdist also replaces a worker that crashes."""
    return ["-n", str(workers), "--dist=worksteal", "--max-worker-restart=100"] if find_spec("xdist") else []


def _start_pytest(stack: ExitStack, arguments: Sequence[str]) -> tuple["subprocess.Popen[bytes]", IO[bytes]]:
    log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_report.outcomes", f"--outcomes={log.name}"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or JAX takes three quarters of the GPU
    process = stack.enter_context(subprocess.Popen([*command, *arguments], cwd=_CHECKOUT, env=environment))
    stack.callback(process.terminate)
    return process, log


def _new_outcomes(log: IO[bytes]) -> list[Outcome]:
    """A line that is still being written is left for the next call."""
    *lines, rest = log.read().split(b"\n")
    log.seek(-len(rest), os.SEEK_CUR)
    return [Outcome(*json.loads(line)) for line in lines]
