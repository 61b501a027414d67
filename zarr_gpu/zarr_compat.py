"""zarr-python's codecs and stores work here as they are, so their classes are found under the same names."""

from importlib.util import find_spec
from typing import Any

from zarr_gpu.importing import imported


def class_of_zarr_python(module: str, name: str, instead: str) -> Any:
    """For a module's `__getattr__`."""
    if not name[:1].isupper():
        raise AttributeError(f"module 'zarr_gpu.{module}' has no attribute {name!r}")
    if find_spec("zarr") is None:
        raise AttributeError(f"zarr_gpu.{module}.{name} would be zarr-python's, which is not installed; {instead}")
    return getattr(imported(f"zarr.{module}"), name)
