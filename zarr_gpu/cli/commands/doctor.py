"""Say what this machine lacks for the GPU route and how to get it, and try a small decode and encode.

Exits with 0 only if those work on the GPU.
"""

import argparse
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from zarr_gpu import __version__
from zarr_gpu.api.creating import create_array
from zarr_gpu.array import Array
from zarr_gpu.cli import output
from zarr_gpu.cli.output import DONE, FOUND_PROBLEMS, shell_command
from zarr_gpu.cuda.devices import resolve
from zarr_gpu.cuda.startup import Driver, ask_driver
from zarr_gpu.engine.read.loop import read_chunks
from zarr_gpu.engine.read.results import prepare_selection
from zarr_gpu.engine.route import Route
from zarr_gpu.errors import DeviceError
from zarr_gpu.plan.selection import Selection
from zarr_gpu.tables import Values
from zarr_gpu.testing import is_simulated

# The first driver series of each CUDA release, and the oldest GPUs that CUDA 13 compiles for.
_DRIVER_SERIES = {12: 525, 13: 580}
_OLDEST_FOR_CUDA_13 = (7, 5)
# The packages of pip and conda that may provide each part. A group holds the CUDA release, where the name has it.
_PARTS = {
    "CuPy": r"cupy(?:-cuda(\d\d)x)?",
    "nvCOMP": r"nvidia-libnvcomp-cu(\d\d)",
    "NVRTC": r"(?:nvidia-)?cuda-nvrtc(?:-cu(\d\d))?",
}
# Otherwise the release is the package's version, but that of conda's CuPy is the version of another package.
_RELEASE_FROM = {"cupy": "cuda-version"}
_OLDEST_VERSIONS = {"CuPy": 14, "nvCOMP": 6}
# The codecs that are tried. Between them they use our kernels, and nvCOMP's checksum and decoder.
_CODECS = {"zstd": "auto", "blosc-lz4": {"name": "blosc", "configuration": {"cname": "lz4"}}}


class Check(NamedTuple):
    """One line of the report. `fix` is a command, or else what to do."""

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
    """Each package's version; of two with one name, the one that Python imports. conda's come from its records."""
    records = (path.stem.rsplit("-", 2) for path in Path(sys.prefix, "conda-meta").glob("cuda-*.json"))
    distributions = reversed(list(metadata.distributions()))
    return {name: version for name, version, _ in records} | {
        re.sub(r"[-_.]+", "-", found.name or "").lower(): found.version for found in distributions
    }


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _providers(part: str, installed: dict[str, str]) -> dict[str, int | None]:
    """The packages that provide a part, each with its CUDA release; None for a CuPy that was built from source."""
    matches = filter(None, (re.fullmatch(_PARTS[part], name) for name in sorted(installed)))
    versions = {match[0]: match[1] or installed.get(_RELEASE_FROM.get(match[0], match[0])) for match in matches}
    return {name: _major(version) if version else None for name, version in versions.items()}


def package_checks(driver: Driver | None, installed: dict[str, str]) -> Iterator[Check]:
    newest, cupys = _newest_release(driver), _providers("CuPy", installed)
    release = next((found for found in cupys.values() if found and 12 <= found <= newest), newest)
    by_conda = cupys.keys() == {"cupy"} and "cuda-version" in installed
    for part in _PARTS:
        providers = _providers(part, installed)
        install = _conda_command(part, release) if by_conda else _pip("install", *_requirements(release))
        detail = ", ".join(f"{name} {installed[name]}" for name in providers)
        suitable = [name for name, found in providers.items() if found in (release, None)]
        if part == "CuPy" and (len(providers) > 1 or len(suitable) < len(providers)):
            # They all install into one folder, so each has to go.
            cause = "they overwrite each other" if len(providers) > 1 else f"this machine needs CUDA {release}"
            fix = install if by_conda else f"{_pip('uninstall', *providers)} && {install}"
            yield Check(part, "problem", f"{detail}: {cause}", fix)
        elif not suitable:
            yield Check(part, "problem", f"{detail}: not for CUDA {release}" if detail else "not installed", install)
        elif _major(installed[suitable[0]]) < _OLDEST_VERSIONS.get(part, 0):
            yield Check(part, "problem", f"{detail}: too old", install)
        else:
            yield Check(part, "ok", detail)


def _requirements(release: int) -> list[str]:
    """The packages of our extra. Naming them works wherever this library itself was installed from."""
    requirements = (text.partition(";") for text in metadata.requires("zarr_gpu") or ())
    return [name.strip() for name, _, marker in requirements if f'"cuda{release}"' in marker]


def _conda_command(part: str, release: int) -> str:
    """The command that installs a part as environment.yml does. pip's CuPy would overwrite conda's."""
    if part == "nvCOMP":
        return _pip("install", *(name for name in _requirements(release) if "nvcomp" in name))
    packages = f"cupy>={_OLDEST_VERSIONS['CuPy']}", f"cuda-version={release}"
    return shell_command(["conda", "install", "-p", sys.prefix, "-c", "conda-forge", *packages])


def _pip(verb: str, *packages: str) -> str:
    if find_spec("pip"):
        return shell_command([sys.executable, "-m", "pip", verb, *packages])
    return shell_command(["uv", "pip", verb, "--python", sys.executable, *packages])


def setting_checks() -> Iterator[Check]:
    if (device := os.environ.get("ZARR_GPU_DEVICE")) == "cpu":
        yield Check("settings", "note", 'ZARR_GPU_DEVICE=cpu keeps device="auto" on the CPU', "unset ZARR_GPU_DEVICE")
    elif device and not re.fullmatch(r"auto|cuda(:[0-9]+)?", device):
        yield Check("settings", "problem", f"ZARR_GPU_DEVICE={device!r} names no device", "unset ZARR_GPU_DEVICE")


def cpu_trial() -> Check:
    return _tried("CPU", "reads and writes", lambda: _compare(np.asarray(_written("auto", device="cpu"))))


def gpu_trials(device: str) -> Iterator[Check]:
    start = _tried("CUDA", f"starts on {device}", partial(resolve, device))
    yield start
    if start.status == "ok":
        for name, codecs in _CODECS.items():
            yield _tried("decode", f"{name} on the GPU", partial(_decode, device, codecs))
        write = partial(_written, "auto", device=device, encode="device")
        yield _tried("encode", "zstd on the GPU", lambda: _compare(np.asarray(write())))


def _tried(name: str, detail: str, trial: Callable[[], object]) -> Check:
    try:
        trial()
    except Exception as error:  # a broken installation raises anything, and saying so is the job
        return Check(name, "problem", f"{type(error).__name__}: {' '.join(str(error).split())}")
    return Check(name, "ok", detail)


def _sample() -> Values:
    return (np.arange(64 * 128) // 7 % 300).astype("uint16").reshape(64, 128)


def _written(codecs: Any, **options: Any) -> Array:
    values = _sample()
    array = create_array(None, shape=values.shape, dtype=values.dtype, chunks=(32, 64), compressors=codecs, **options)
    array[...] = array.xp.asarray(values)
    return array


def _decode(device: str, codecs: Any) -> None:
    """Read by the device route alone: an ordinary read would let the host cover for a decoder that fails."""
    gpu, context = resolve(device), _written(codecs, device="cpu")._context
    assert gpu is not None
    context = replace(context, options=replace(context.options, device=device))
    pending = prepare_selection(context, Selection.whole(context.metadata.shape))
    with gpu.activate():
        if read_chunks([pending.job], Route("a trial", gpu, context.layout.chain.device_decoder())):
            raise DeviceError("the GPU rejected a valid chunk")
    _compare(gpu.download(pending.result()))


def _compare(values: Values) -> None:
    if not np.array_equal(values, _sample()):
        raise DeviceError("the values that were read differ from those that were written")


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
