"""How an array or group was opened. Members of a group inherit its options."""

import re
from dataclasses import dataclass
from typing import Any, TypedDict

_CHOICES = {
    "decode": ("auto", "device", "host", "nvcomp"),
    "encode": ("auto", "device", "host"),
    "missing": ("fill", "raise"),
}


@dataclass(frozen=True)
class Options:
    read_only: bool = True
    device: str = "auto"
    decode: str = "auto"
    encode: str = "auto"
    missing: str = "fill"
    durable: bool = True
    write_empty_chunks: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", self.device)):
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
