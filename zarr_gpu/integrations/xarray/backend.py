"""The engine's class, which `xarray.open_dataset(engine=)` also takes where the entry point is not installed."""

from zarr_gpu_plugins.for_xarray import ZarrGpuBackend as ZarrGpuBackend
