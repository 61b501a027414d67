"""All that is used of zarr-python beyond its public API, so that a new release is checked in one place.

zarr-python is optional, so each function imports what it needs. The base class of our pipeline is the one exception:
it is found in `zarr_gpu_plugins`, which must load without this package.
"""

from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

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


def run_on_zarr_pythons_loop(coroutine: Any) -> Any:
    """Run a coroutine on that loop, and wait for its result."""
    from zarr.core.sync import sync

    return sync(coroutine)


async def ensure_open(store: Any) -> None:
    """Open a store of zarr-python, unless it is open."""
    if not store._is_open:
        with suppress(ValueError):  # another call has just opened it
            await store._open()


def zip_mode(store: Any) -> str:
    """Return the mode in which a `ZipStore` opens its file."""
    return store._zmode


def open_settings(codec: Any) -> Iterable[str]:
    """Return the settings that the user left open. zarr-python's blosc holds stand-ins until it has seen the type."""
    return getattr(codec, "_tunable_attrs", ())


def registered_codec(name: str) -> Any:
    """Return the class of the v3 codec that zarr-python has under `name`, or None."""
    try:
        return imported("zarr.registry").get_codec_class(name)
    except (KeyError, getattr(imported("zarr.errors"), "UnknownCodecError", KeyError)):
        return None


def codec_kind(codec: type) -> Literal["array", "serializer", "bytes"]:
    """Tell what a codec class maps, in the words of `Codec.kind`."""
    bases = imported("zarr.abc.codec")
    if issubclass(codec, bases.ArrayArrayCodec):
        return "array"
    return "serializer" if issubclass(codec, bases.ArrayBytesCodec) else "bytes"


def chunk_spec(shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any) -> Any:
    """Describe a chunk in host memory, as zarr-python does for its codecs."""
    specs = imported("zarr.core.array_spec")
    config = specs.ArrayConfig(order="C", write_empty_chunks=True)
    return specs.ArraySpec(shape, _data_type(dtype), fill, config, imported("zarr.buffer.cpu").buffer_prototype)


@cache
def _data_type(dtype: np.dtype[Any]) -> Any:
    types = imported("zarr.dtype")
    return types.VariableLengthBytes() if dtype.kind == "O" else types.parse_data_type(dtype, zarr_format=3)


def run_codec(
    codec: Any, direction: Literal["encode", "decode"], values: np.ndarray[Any, Any], spec: Any, is_array: bool
) -> np.ndarray[Any, Any]:
    """Pass one chunk through a codec. `is_array` tells whether it takes `values` as an array or as bytes."""
    prototype = spec.prototype
    chunk = prototype.nd_buffer.from_numpy_array(values) if is_array else prototype.buffer.from_array_like(values)
    if _has_synchronous_form(codec.__class__, direction):
        result = getattr(codec, f"_{direction}_sync")(chunk, spec)
    else:
        (result,) = _wait_for(getattr(codec, direction)([(chunk, spec)]))
    return result.as_numpy_array()


@cache
def _has_synchronous_form(codec: type, direction: str) -> bool:
    """A subclass that overrides only the asynchronous form inherits a synchronous one that does something else."""
    forms = {f"_{direction}_sync", f"_{direction}_single", direction}
    return f"_{direction}_sync" in next(vars(base) for base in codec.__mro__ if forms & vars(base).keys())


def _wait_for(coroutine: Any) -> Any:
    """Run a coroutine in this thread, unless a loop runs here already, as in a notebook."""
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        with closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(coroutine)
    return run_on_zarr_pythons_loop(coroutine)
