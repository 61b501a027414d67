"""What the GPU route needs of a machine, and how to get what is missing."""

import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

from zarr_gpu.cli.output import shell_command
from zarr_gpu.cuda.driver import Driver

# The first driver series of each CUDA release, and the oldest GPUs that CUDA 13 compiles for.
_DRIVER_SERIES = {12: 525, 13: 580}
_OLDEST_FOR_CUDA_13 = (7, 5)
# The distributions that may provide each part. A group holds the CUDA release, where the name has it.
_PARTS = {
    "CuPy": r"cupy(?:-cuda(\d\d)x)?",
    "nvCOMP": r"nvidia-libnvcomp-cu(\d\d)",
    "NVRTC": r"nvidia-cuda-nvrtc(?:-cu(\d\d))?",
}
_OLDEST_VERSIONS = {"CuPy": 14, "nvCOMP": 6}


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem", "skipped"]
    detail: str
    fix: str | None = None


def driver_checks(driver: Driver | None) -> Iterator[Check]:
    if driver is None:
        fix = f"install NVIDIA's driver, {_DRIVER_SERIES[13]} or newer; start a container with docker run --gpus all"
        yield Check("driver", "problem", "no NVIDIA driver (libcuda.so.1) can be loaded", fix)
        return
    runs = "runs CUDA up to {}.{}".format(*driver.cuda_version)
    if driver.cuda_version[0] < 12:
        yield Check("driver", "problem", runs, f"update NVIDIA's driver to {_DRIVER_SERIES[12]} or newer")
    else:
        yield Check("driver", "ok", runs)
    if driver.cards:
        cards = ("{} (compute capability {}.{})".format(card.name, *card.capability) for card in driver.cards)
        yield Check("GPU", "ok", ", ".join(cards))
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Check("GPU", "problem", f"none with CUDA_VISIBLE_DEVICES={visible!r}", "unset CUDA_VISIBLE_DEVICES")
    else:
        yield Check("GPU", "problem", driver.error or "none found", "nvidia-smi  # says what the driver lacks")


def _newest_release(driver: Driver | None) -> int:
    if driver is None:
        return 13
    is_old = driver.cuda_version[0] < 13 or any(card.capability < _OLDEST_FOR_CUDA_13 for card in driver.cards)
    return 12 if is_old else 13


def installed_versions() -> dict[str, str]:
    return {re.sub(r"[-_.]+", "-", found.name or "").lower(): found.version for found in metadata.distributions()}


def _providers(part: str, installed: dict[str, str]) -> dict[str, int | None]:
    """The CUDA release of each; None for conda's CuPy, whose name does not say."""
    matches = filter(None, (re.fullmatch(_PARTS[part], name) for name in sorted(installed)))
    plain = {"nvidia-cuda-nvrtc": 13}
    return {match[0]: int(match[1]) if match[1] else plain.get(match[0]) for match in matches}


def package_checks(driver: Driver | None, installed: dict[str, str]) -> Iterator[Check]:
    newest, cupys = _newest_release(driver), _providers("CuPy", installed)
    release = next((found for found in cupys.values() if found and 12 <= found <= newest), newest)
    install = install_command(release)
    for part in _PARTS:
        providers = _providers(part, installed)
        detail = ", ".join(f"{name} {installed[name]}" for name in providers)
        suitable = [name for name, found in providers.items() if found in (release, None)]
        if part == "CuPy" and (len(providers) > 1 or len(suitable) < len(providers)):
            # They all install into one folder, so each has to go.
            cause = "they overwrite each other" if len(providers) > 1 else f"this machine needs CUDA {release}"
            yield Check(part, "problem", f"{detail}: {cause}", f"{_pip('uninstall', *providers)} && {install}")
        elif not suitable:
            yield Check(part, "problem", f"{detail}: not for CUDA {release}" if detail else "not installed", install)
        elif int(installed[suitable[0]].partition(".")[0]) < _OLDEST_VERSIONS.get(part, 0):
            yield Check(part, "problem", f"{detail}: too old", install)
        else:
            yield Check(part, "ok", detail)


def install_command(release: int) -> str:
    """Names the packages of our extra, so that it works wherever this library itself was installed from."""
    requirements = (text.partition(";") for text in metadata.requires("zarr_gpu") or ())
    return _pip("install", *(name.strip() for name, _, marker in requirements if f'"cuda{release}"' in marker))


def _pip(verb: str, *packages: str) -> str:
    if find_spec("pip"):
        return shell_command([sys.executable, "-m", "pip", verb, *packages])
    return shell_command(["uv", "pip", verb, "--python", sys.executable, *packages])


def setting_checks() -> Iterator[Check]:
    if (device := os.environ.get("ZARR_GPU_DEVICE")) == "cpu":
        yield Check("settings", "note", 'ZARR_GPU_DEVICE=cpu keeps device="auto" on the CPU', "unset ZARR_GPU_DEVICE")
    elif device and not re.fullmatch(r"auto|cuda(:[0-9]+)?", device):
        yield Check("settings", "problem", f"ZARR_GPU_DEVICE={device!r} names no device", "unset ZARR_GPU_DEVICE")
