"""Some codecs refuse some values. A write of several objects through them is first tried without storing."""

from collections.abc import Callable
from typing import Any

from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec
from zarr_gpu.metadata.v3 import parse_codecs
from zarr_gpu.stores.base import Buffer, Parts, Store, Upload, Writer

_REFUSING_CODECS = ("cast_value", "scale_offset", "fixedscaleoffset", "zfp", "zfpy")


def may_refuse_values(metadata: ArrayMetadata) -> bool:
    """An array of objects takes anything, and only its codec finds out whether it can be stored."""
    return metadata.dtype.kind == "O" or any(_refuses(codec, metadata) for codec in metadata.codecs)


def _refuses(codec: CodecSpec, metadata: ArrayMetadata) -> bool:
    name, settings = codec.name.removeprefix("numcodecs."), codec.configuration
    if name == "sharding_indexed":
        return any(_refuses(inner, metadata) for inner in parse_codecs(settings["codecs"]))
    if name == "delta":  # differences of integers wrap around and back, unless they are narrowed
        return metadata.dtype.kind in "fc" or settings.get("astype") not in (None, settings.get("dtype"))
    return name in _REFUSING_CODECS


class Rehearsal(Writer, Upload):
    """Stores nothing. Old values are read, since a difference from them may be what is refused."""

    def __init__(self, store: Store) -> None:
        self._store = store.uncached

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        return self

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        change(*self._store.read([key], limit_bytes))

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    replace = append = commit = abort = _ignore
