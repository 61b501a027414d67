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
    """A codec's configuration, as `Codec.configure` is given it.

    Each method reads and checks one setting. Null counts as absent. A setting that the codec never reads is an error,
    since it may change what the stored bytes mean.
    """

    def __init__(self, given: Mapping[str, Any], legacy: bool = False) -> None:
        self.given = given
        self.legacy = legacy  # whether it is in numcodecs' terms, which no specification binds
        self._read: dict[str, Any] = {}
        self._ignore_unknown = False

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        """Read a setting of any type.

        Parameters
        ----------
        key : str
            The setting's name.
        default : optional
            The value of a setting that is absent. Without it, the setting is required.

        Returns
        -------
        object
            The value.

        Raises
        ------
        MetadataError
            If a required setting is absent.
        """
        value = self.given.get(key)
        if value is None and default is REQUIRED:
            raise MetadataError(f"{key} is missing")
        return self.keep(key, default if value is None else value)

    def keep(self, key: str, value: Any) -> Any:
        """Record `value` as the one in force, and return it."""
        self._read[key] = value
        return value

    def integer(self, key: str, low: int, high: int, default: Any = REQUIRED) -> int:
        """Read an integer.

        Parameters
        ----------
        key : str
            The setting's name.
        low, high : int
            The least and the greatest value that is valid.
        default : optional
            The value of a setting that is absent. Without it, the setting is required.

        Returns
        -------
        int
            The value.

        Raises
        ------
        MetadataError
            If it is absent and required, no integer, or out of range.
        """
        value = whole(self.get(key, default))
        if self.legacy and isinstance(value, str):  # netCDF-C quotes its numbers
            with suppress(ValueError):
                value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"an integer from {low} to {high}")
        return self.keep(key, value)

    def number(self, key: str, default: Any = REQUIRED) -> float:
        """Read a finite number.

        Parameters
        ----------
        key : str
            The setting's name.
        default : optional
            The value of a setting that is absent. Without it, the setting is required.

        Returns
        -------
        int or float
            The value.

        Raises
        ------
        MetadataError
            If it is absent and required, or no finite number.
        """
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) <= float(np.finfo(np.float64).max):
            raise self.invalid(key, "a finite number")
        return value

    def choice(self, key: str, choices: Sequence[Any], default: Any = REQUIRED) -> Any:
        """Read a setting that has one of a few values.

        Parameters
        ----------
        key : str
            The setting's name.
        choices : sequence
            The valid values. Types count, so 1 is not True.
        default : optional
            The value of a setting that is absent. Without it, the setting is required.

        Returns
        -------
        object
            The value.

        Raises
        ------
        MetadataError
            If it is absent and required, or none of the choices.
        """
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
        """Read a NumPy type string, such as "<f4".

        Parameters
        ----------
        key : str
            The setting's name.
        kinds : str
            The valid values of `numpy.dtype.kind`, as in "iu" for integers.
        default : optional
            The value of a setting that is absent. Without it, the setting is required.

        Returns
        -------
        numpy.dtype
            The value.

        Raises
        ------
        MetadataError
            If it is absent and required, or no type of those kinds.
        """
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
        """Allow a codec of numcodecs the settings that we do not read, because its stream describes itself."""
        self._ignore_unknown = self.legacy

    def invalid(self, key: str, expected: str) -> MetadataError:
        return MetadataError(f"{key} is {self.given.get(key)!r:.80}, expected {expected}")

    def finish(self) -> dict[str, Any]:
        """Return the configuration in force. Raises for a setting that was never read."""
        for key, value in self.given.items():
            if key not in self._read and value is not None and not may_ignore(value) and not self._ignore_unknown:
                raise UnsupportedError(f"unknown configuration key {key!r:.80}")
        return self._read
