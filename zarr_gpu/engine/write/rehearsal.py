"""Some codecs refuse some values. A write of several objects through them is first tried without storing."""

from collections.abc import Callable
from typing import Any

from zarr_gpu.metadata.model import ArrayMetadata, CodecSpec
from zarr_gpu.metadata.v3 import parse_codecs
from zarr_gpu.stores.base import Buffer, Parts, Upload, Writer

_REFUSING_CODECS = ("cast_value", "scale_offset")


def may_refuse_values(metadata: ArrayMetadata) -> bool:
    """An array of objects takes anything, and only its codec finds out whether it can be stored."""
    return metadata.dtype.kind == "O" or any(map(_refuses, metadata.codecs))


def _refuses(codec: CodecSpec) -> bool:
    if codec.name == "sharding_indexed":
        return any(map(_refuses, parse_codecs(codec.configuration["codecs"])))
    return codec.name in _REFUSING_CODECS


class Rehearsal(Writer, Upload):
    """Finds every object missing, and stores nothing."""

    def begin(self, key: str, head_bytes: int = 0) -> Upload:
        return self

    def update(self, key: str, change: Callable[[Buffer | None], Parts | None], limit_bytes: int) -> None:
        change(None)

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    replace = append = commit = abort = _ignore
