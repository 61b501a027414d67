"""Checked access to a codec's configuration."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.metadata.fields import may_ignore, whole
from zarr_gpu.metadata.model import CodecSpec
from zarr_gpu.metadata.v3 import parse_codecs

REQUIRED: Any = object()


class Settings:
    """Each method reads one key, and records the value that it returns. Null counts as absent.

    `legacy` marks a configuration in numcodecs' terms, which no specification binds.
    """

    def __init__(self, given: Mapping[str, Any], legacy: bool = False) -> None:
        self.given = given
        self.legacy = legacy
        self._read: dict[str, Any] = {}
        self._ignore_unknown = False

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.given.get(key)
        if value is None and default is REQUIRED:
            raise MetadataError(f"{key} is missing")
        return self.keep(key, default if value is None else value)

    def keep(self, key: str, value: Any) -> Any:
        """Records `value` as the one in force."""
        self._read[key] = value
        return value

    def integer(self, key: str, low: int, high: int, default: Any = REQUIRED) -> int:
        value = whole(self.get(key, default))
        if self.legacy and isinstance(value, str):  # netCDF-C quotes its numbers
            with suppress(ValueError):
                value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"an integer from {low} to {high}")
        return self.keep(key, value)

    def number(self, key: str, default: Any = REQUIRED) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) <= float(np.finfo(np.float64).max):
            raise self.invalid(key, "a finite number")
        return value

    def choice(self, key: str, choices: Sequence[Any], default: Any = REQUIRED) -> Any:
        value = self.keep(key, whole(self.get(key, default)))
        if value is not default and not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self.invalid(key, "one of " + ", ".join(map(repr, choices)))
        return value

    def integers(self, key: str, length: int) -> tuple[int, ...]:
        value = self.get(key)
        if not isinstance(value, list | tuple) or len(value) != length or any(type(whole(n)) is not int for n in value):
            raise self.invalid(key, f"a list of {length} integers")
        return self.keep(key, tuple(map(whole, value)))

    def dtype(self, key: str, kinds: str, default: Any = REQUIRED) -> np.dtype[Any]:
        """A NumPy type string, of one of NumPy's `kinds`."""
        value = self.get(key, default)
        if isinstance(value, str) and "," not in value and "(" not in value:
            with suppress(TypeError, ValueError, SyntaxError):
                value = np.dtype(value)
        if not isinstance(value, np.dtype) or value.kind not in kinds or not value.itemsize:
            raise self.invalid(key, f"a NumPy type of kind {', '.join(kinds)}")
        self.keep(key, value.str)
        return value

    def codecs(self, key: str) -> tuple[CodecSpec, ...]:
        return parse_codecs(self.get(key), key)

    def ignore_unknown(self) -> None:
        """For streams that describe themselves: writers of v2 add keys that matter only to their own encoder."""
        self._ignore_unknown = self.legacy

    def invalid(self, key: str, expected: str) -> MetadataError:
        return MetadataError(f"{key} is {self.given.get(key)!r:.80}, expected {expected}")

    def finish(self) -> dict[str, Any]:
        """The configuration in force. A key that was never read may change what the bytes mean."""
        for key, value in self.given.items():
            if key not in self._read and not may_ignore(value) and not self._ignore_unknown:
                raise UnsupportedError(f"unknown configuration key {key!r:.80}")
        return self._read
