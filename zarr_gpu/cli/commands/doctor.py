"""Say what this machine lacks for the GPU route and how to get it, and try a small decode and encode.

Exits with 0 only if those work on the GPU.
"""

import argparse
import platform
import re
from collections.abc import Iterator

from zarr_gpu import __version__
from zarr_gpu.cli import output
from zarr_gpu.cli.diagnosis import Check, driver_checks, installed_versions, package_checks, setting_checks
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS
from zarr_gpu.cli.trials import cpu_trial, gpu_trials
from zarr_gpu.cuda.driver import ask_driver
from zarr_gpu.testing import is_simulated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", help="the GPU to try: cuda (the default) or cuda:N")


def run(arguments: argparse.Namespace) -> int:
    if not re.fullmatch(r"cuda(:[0-9]+)?", arguments.device):
        arguments.parser.error("--device must be cuda or cuda:N")
    driver = ask_driver()
    system = f"zarr_gpu {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    parts = [*driver_checks(driver), *package_checks(driver, installed_versions())]
    if driver is None or not driver.cards:
        trials = [Check("decode", "skipped", "there is no GPU to try")]
    else:
        trials = list(gpu_trials(arguments.device))
    if works := all(trial.status == "ok" for trial in trials):  # such as with NVRTC from a CUDA toolkit
        parts = [part._replace(status="note", fix=None) if part.status == "problem" else part for part in parts]
    checks = [Check("system", "ok", system), cpu_trial(), *setting_checks(), *parts, *trials]
    ready = works and all(check.status != "problem" for check in checks)
    fixes = list(dict.fromkeys(check.fix for check in checks if check.fix))
    listed = [check._asdict() for check in checks]
    document = {"ready": ready, "simulated": is_simulated(), "checks": listed, "fixes": fixes}
    output.show(arguments.json, document, _lines(checks, ready, fixes))
    return DONE if ready else FOUND_PROBLEMS


def _lines(checks: list[Check], ready: bool, fixes: list[str]) -> Iterator[str]:
    for check in checks:
        yield f"{check.status:<8} {check.name:<9} {check.detail}"
    yield ""
    where = " on a simulated GPU, which says nothing about a real one" * is_simulated()
    yield (f"The GPU route works{where}." if ready else "The GPU route does not work here.") + " To do:" * bool(fixes)
    yield from (f"  {fix}" for fix in fixes)
