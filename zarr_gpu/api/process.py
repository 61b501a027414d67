"""What concerns the whole process."""

import platform

from zarr_gpu.cuda import budget
from zarr_gpu.engine.scratch import release_host_scratch
from zarr_gpu.engine.shard_indexes import release_indexes

_REPORTED = ("zarr", "numpy", "numcodecs", "ml_dtypes", "fsspec", "obstore", "cupy", "kvikio", "nvidia-libnvcomp")


def release_memory() -> None:
    """Gives back the device, pinned and host scratch that is kept between reads and writes, and shard indexes."""
    budget.release_memory()
    release_host_scratch()
    release_indexes()


def print_debug_info() -> None:
    """Prints the versions that a bug report needs. `zarr-gpu doctor` also checks the GPU."""
    from importlib import metadata

    print(f"platform: {platform.platform()}\npython: {platform.python_version()}")
    packages = {f"{package.name}: {package.version}" for package in metadata.distributions()}
    print(*sorted(line for line in packages if line.startswith(_REPORTED)), sep="\n")
