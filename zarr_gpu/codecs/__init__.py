"""Codecs: the chunks of an array to stored bytes, and back. These names are for plugins."""

from zarr_gpu.codecs.base import Codec, ElementCodec, Form, Source, as_bytes
from zarr_gpu.codecs.registry import register_codec
from zarr_gpu.codecs.settings import Settings

__all__ = ["Codec", "ElementCodec", "Form", "Settings", "Source", "as_bytes", "register_codec"]
