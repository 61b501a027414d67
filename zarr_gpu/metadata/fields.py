"""Checked access to the fields of a JSON document."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_RANK
from zarr_gpu.tables import Shape

Document: TypeAlias = dict[str, Any]

# A position plus a chunk length has to fit in 64 signed bits.
MAX_LENGTH = (1 << 62) - 1


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Puts the file's name before the message of a parser's error."""
    try:
        yield
    except (MetadataError, UnsupportedError) as error:
        raise type(error)(f"{file}: {error}") from None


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
    return tuple(as_integer(length, f"each length in {field}", 0) for length in lengths)


def as_chunk_shape(value: object, field: str, shape: Shape) -> Shape:
    """Some writers give an empty axis chunks of length 0, which is read as 1."""
    lengths = as_shape(value, field)
    if len(lengths) != len(shape):
        raise invalid(field, f"a list of {len(shape)} lengths, one for each axis", value)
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
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise invalid(field, "a name, or an object with a name", value)
    return value["name"], as_object(value.get("configuration"), f"{field}.configuration")


def may_ignore(value: object) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False
