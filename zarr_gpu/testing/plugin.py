"""The pytest plugin, for `pytest -p zarr_gpu.testing.plugin` where the entry point of that name is not installed."""

from zarr_gpu_plugins.for_pytest import *  # noqa: F403
