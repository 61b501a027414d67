"""The options with which an array or group is opened, and the types of the keywords that many functions share.

`open_array` describes each option, and `create_array` each keyword of a new array.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

_DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
_CHOICES = {
    "decode": ("auto", "device", "host", "nvcomp"),
    "encode": ("auto", "device", "host"),
    "missing": ("fill", "raise"),
}


@dataclass(frozen=True)
class Options:
    """How an array or group was opened. The members of a group inherit its options."""

    read_only: bool = True
    device: str = "auto"
    decode: str = "auto"
    encode: str = "auto"
    missing: str = "fill"
    durable: bool = True
    write_empty_chunks: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.device, str) and _DEVICE.fullmatch(self.device)):
            raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {self.device!r}')
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")


class OptionKeywords(TypedDict, total=False):
    """The keywords that every call which opens or creates a node takes. None leaves an option as it is."""

    device: str | None
    decode: str | None
    encode: str | None
    missing: str | None
    durable: bool | None
    write_empty_chunks: bool | None
    config: Any


class LayoutKeywords(TypedDict, total=False):
    """The keywords of `create_array` that say how a new array is stored, and what describes it."""

    chunks: Any
    shards: Any
    filters: Any
    compressors: Any
    compressor: Any
    serializer: Any
    order: str | None
    attributes: Mapping[str, Any] | None
    chunk_key_encoding: Any
    dimension_separator: str | None
    dimension_names: Iterable[str | None] | None


class ContentKeywords(TypedDict, total=False):
    """The keywords of `create_array` that say what a new array holds."""

    shape: int | Iterable[int] | None
    dtype: Any
    data: Any
    fill_value: Any
    write_data: bool
