"""Describes the machine and the packages of a run."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.memory import Memory
from benchmarks.workloads import Size
from zarr_gpu.threads import core_count

PACKAGES = ("zarr_gpu", "zarr", "zarrs", "tensorstore", "cupy-cuda12x", "cupy-cuda13x")


def describe(size: Size, memory: Memory) -> str:
    packages = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            packages.append(f"{package} {version(package)}")
    return f"Size {size.name}; {core_count()} cores of {_processor()}; {memory.description}; {', '.join(packages)}."


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()
