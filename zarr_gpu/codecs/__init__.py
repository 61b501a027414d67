"""The codecs, which turn chunks into stored bytes and back. The names here are for writing plugins."""

from typing import Any

from zarr_gpu.codecs.base import Codec, ElementCodec, Form, Rates, Source, as_bytes
from zarr_gpu.codecs.registry import register_codec
from zarr_gpu.codecs.settings import Settings
from zarr_gpu.zarr_compat import class_of_zarr_python

__all__ = ["Codec", "ElementCodec", "Form", "Rates", "Settings", "Source", "as_bytes", "register_codec"]


def __getattr__(name: str) -> Any:
    return class_of_zarr_python("codecs", name, 'give a codec as its name, or as {"name": ..., "configuration": ...}')
