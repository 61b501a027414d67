"""Gives zarr-python's store classes to programs that name them. Ours are in `zarr_gpu.stores`."""

from typing import Any

from zarr_gpu.zarr_compat import class_of_zarr_python


def __getattr__(name: str) -> Any:
    return class_of_zarr_python("storage", name, "give a path, a URL, a dict, or a store of zarr_gpu.stores")
