"""The public functions that concern the whole process, and no one array."""

import platform

from zarr_gpu.cuda import budget
from zarr_gpu.engine.scratch import release_host_scratch
from zarr_gpu.engine.shard_indexes import release_indexes

_REPORTED = ("zarr", "numpy", "numcodecs", "ml_dtypes", "fsspec", "obstore", "cupy", "kvikio", "nvidia-libnvcomp")


def release_memory() -> None:
    """Free the buffers and shard indexes that the library keeps between reads and writes.

    This covers device, pinned and host memory. Results are not affected, and neither are the caches of `Array.cached`.
    Later reads allocate what they need again.
    """
    budget.release_memory()
    release_host_scratch()
    release_indexes()


def print_debug_info() -> None:
    """Print the platform and the package versions that a bug report needs.

    The command `zarr-gpu doctor` also checks the GPU.
    """
    from importlib import metadata

    print(f"platform: {platform.platform()}\npython: {platform.python_version()}")
    packages = {f"{package.name}: {package.version}" for package in metadata.distributions()}
    print(*sorted(line for line in packages if line.startswith(_REPORTED)), sep="\n")
