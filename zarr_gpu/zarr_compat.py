"""All that is used of zarr-python beyond its public API, so that a new release is checked in one place.

zarr-python is optional, so each function imports what it needs. The base class of our pipeline is the one exception:
it is found in `zarr_gpu_plugins`, which must load without this package.
"""

from importlib.util import find_spec
from typing import Any

from zarr_gpu.importing import imported


def class_of_zarr_python(module: str, name: str, instead: str) -> Any:
    """Serve a module's `__getattr__`: zarr-python's codecs and stores work here as they are, under the same names."""
    if not name[:1].isupper():
        raise AttributeError(f"module 'zarr_gpu.{module}' has no attribute {name!r}")
    if find_spec("zarr") is None:
        raise AttributeError(f"zarr_gpu.{module}.{name} would be zarr-python's, which is not installed; {instead}")
    return getattr(imported(f"zarr.{module}"), name)


def pipeline_factory() -> Any:
    """Return the function that makes the configured pipeline from an array's metadata."""
    return imported("zarr.core.array").create_codec_pipeline


def is_zarr_pythons_loop(loop: Any) -> bool:
    """Return whether this is the event loop on which zarr-python's synchronous API runs its calls."""
    from zarr.core.sync import loop as loops

    return loop is loops[0]
