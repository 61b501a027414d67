"""Runs GPU code in tests on a machine without a GPU: the real CuPy, on a simulated device."""

from zarr_gpu.testing.machine import Machine
from zarr_gpu.testing.simulator import is_simulated, simulate_gpu

__all__ = ["Machine", "is_simulated", "simulate_gpu"]
