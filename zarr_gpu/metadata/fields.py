"""Checked access to the fields of a JSON document."""

import reprlib
from collections.abc import Set
from typing import Any, TypeAlias

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_RANK
from zarr_gpu.tables import Shape

Document: TypeAlias = dict[str, Any]

# A position plus a chunk length has to fit in 64 signed bits.
MAX_LENGTH = (1 << 62) - 1

_EXTENSION_FIELDS = {"name", "configuration", "must_understand"}


class naming:
    """Puts the file's name before the message of a parser's error."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, MetadataError | UnsupportedError):
            raise type(error)(f"{self._file}: {error}") from None


def invalid(field: str, expected: str, value: object) -> MetadataError:
    return MetadataError(f"{field} must be {expected}, not {reprlib.repr(value)}")


def unsupported(field: str, value: object) -> UnsupportedError:
    return UnsupportedError(f"{field} {reprlib.repr(value)} is not supported")


def required(document: Document, field: str) -> Any:
    if field not in document:
        raise MetadataError(f"{field} is missing")
    return document[field]


def as_object(value: object, field: str) -> Document:
    """Null is taken for an empty object."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise invalid(field, "an object", value)
    return value


def as_list(value: object, field: str) -> list[Any]:
    if not isinstance(value, list):
        raise invalid(field, "a list", value)
    return value


def whole(value: Any) -> Any:
    """JSON has one kind of number, so 10.0 is 10 as long as a float holds it exactly."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 1 << 53 else value


def as_integer(value: object, field: str, least: int, most: int = MAX_LENGTH) -> int:
    value = whole(value)
    if type(value) is not int or not least <= value <= most:
        raise invalid(field, f"an integer from {least} to {most}", value)
    return value


def as_shape(value: object, field: str) -> Shape:
    lengths = as_list(value, field)
    if len(lengths) > MAX_RANK:
        raise MetadataError(f"{field} has {len(lengths)} axes; the limit is {MAX_RANK}")
    for length in lengths:
        if type(length) is not int or not 0 <= length <= MAX_LENGTH:
            return tuple(as_integer(length, f"each length in {field}", 0) for length in lengths)
    return tuple(lengths)


def as_chunk_shape(value: object, field: str, shape: Shape) -> Shape:
    """Some writers give an empty axis chunks of length 0, which is read as 1."""
    lengths = as_shape(value, field)
    if len(lengths) != len(shape):
        raise invalid(field, f"a list of {len(shape)} lengths, one for each axis", value)
    if 0 not in lengths:
        return lengths
    if any(size and not length for length, size in zip(lengths, shape, strict=True)):
        raise invalid(field, "a list of positive lengths", value)
    return tuple(length or 1 for length in lengths)


def as_separator(value: object, field: str) -> str:
    if not isinstance(value, str) or value not in (".", "/"):
        raise invalid(field, '"." or "/"', value)
    return value


def as_extension(value: object, field: str) -> tuple[str, Document]:
    """The name and configuration of a v3 extension, in its full or its short-hand form."""
    if isinstance(value, str):
        return value, {}
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise invalid(field, "a name, or an object with a name", value)
    if not _EXTENSION_FIELDS.issuperset(value):
        with naming(f'{field} {name!r:.80} has its settings under "configuration"'):
            check_understood(value, _EXTENSION_FIELDS)
    configuration = value.get("configuration")
    return name, configuration if type(configuration) is dict else as_object(configuration, f"{field}.configuration")


def check_understood(document: Document, known: Set[str], within: str = "") -> None:
    """An unknown field may change what the chunks mean, so Zarr v3 has a reader refuse it."""
    for field in document:
        if field not in known and not may_ignore(document[field]):
            name = within + field[:100]
            raise UnsupportedError(f'the field {name!r} is unknown, and not marked "must_understand": false')


def may_ignore(value: object) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False
