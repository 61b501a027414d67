"""Metadata documents as JSON: loading and dumping their text, and checked access to their fields.

Bare NaN and Infinity are read and written, as zarr-python does.
"""

import gc
import json
import reprlib
from collections.abc import Mapping, Set
from typing import Any, TypeAlias

import numpy as np

from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH, MAX_METADATA_VALUES, MAX_RANK, KiB
from zarr_gpu.metadata.departures import standardize
from zarr_gpu.tables import Shape

Document: TypeAlias = dict[str, Any]

# A position plus a chunk length has to fit in 64 signed bits.
MAX_LENGTH = (1 << 62) - 1

_EXTENSION_FIELDS = {"name", "configuration", "must_understand"}
# A value that we write must stay readable inside a document inside a consolidated copy.
_MAX_VALUE_DEPTH = MAX_METADATA_DEPTH - 10
# People read small documents. Indenting takes five times as long, and can triple the size.
_MAX_INDENTED_BYTES = 16 * KiB
_TOO_DEEP = f"the JSON nests deeper than the limit of {MAX_METADATA_DEPTH}"
_DECODER = json.JSONDecoder(strict=False)


class naming:
    """A context that puts a name, such as the file's, before the message of a parser's error."""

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
    """Check that a field is a JSON object. Null is taken for an empty one."""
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
    """Turn a float that holds an integer exactly into that integer, since JSON has one kind of number."""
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
    """Check a chunk shape against the array's. Some writers give an empty axis the length 0, which is read as 1."""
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
    """Return the name and the configuration of a v3 extension, which may be in its full or its short-hand form."""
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
    """Raise for an unknown field, since it may change what the chunks mean. Null and an empty list say nothing."""
    for field in document:
        if field not in known and document[field] not in (None, []) and not may_ignore(document[field]):
            name = within + field[:100]
            raise UnsupportedError(f'the field {name!r} is unknown, and not marked "must_understand": false')


def may_ignore(value: object) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False


def too_large(file: str) -> MetadataError:
    return MetadataError(f"{file}: the document is larger than the limit of {MAX_METADATA_BYTES} bytes")


def load_document(data: bytes, file: str) -> Document:
    """Parse a stored document, and return it in its standard form. `file` is its location, and ends in its key."""
    return as_document(parse_json(data, file), file)


def as_document(stored: Any, file: str) -> Document:
    """Return the standard form of a stored document's parsed JSON."""
    if not isinstance(document := standardize(stored, file), dict):
        with naming(file):
            raise invalid("the document", "a JSON object", stored)
    return document


def parse_json(data: bytes, file: str) -> Any:
    """Parse JSON within the limits. Strings may hold tabs and line breaks that their writer has not escaped."""
    _check_count(data, file)
    if file.endswith("/.zattrs") and (not data or data.isspace()):  # an empty file, for no attributes
        return {}
    try:
        value = _DECODER.decode(data.decode(json.detect_encoding(data), "surrogatepass"))
    except MemoryError:
        raise MetadataError(f"{file}: there is too little memory for a document of {len(data):,} bytes") from None
    except RecursionError:
        raise MetadataError(f"{file}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise MetadataError(f"{file}: not valid JSON: {error}") from None
    if _nests_too_deep(value):
        raise MetadataError(f"{file}: {_TOO_DEEP}")
    return value


def _check_count(data: bytes, file: str) -> None:
    """Count the values by the punctuation before them, which is quick and takes no memory."""
    count = 0
    for start in range(0, len(data) if len(data) > MAX_METADATA_VALUES else 0, MAX_METADATA_VALUES):
        count += sum(data.count(sign, start, start + MAX_METADATA_VALUES) for sign in (b",", b"[", b"{"))
        if count > MAX_METADATA_VALUES:
            raise MetadataError(f"{file}: has more values than the limit of {MAX_METADATA_VALUES:,}")


def _nests_too_deep(document: Any) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_METADATA_DEPTH):
        if not (level := gc.get_referents(*level)):  # what the lists and objects hold, without a Python loop
            return False
    return any(isinstance(value, dict | list) for value in level)


def dump_document(document: Document, file: str) -> bytes:
    data = dump_on_one_line(document, file)
    return data if len(data) > _MAX_INDENTED_BYTES else json.dumps(document, indent=2).encode()


def dump_on_one_line(document: Document, file: str) -> bytes:
    data = json.dumps(document).encode()
    if len(data) > MAX_METADATA_BYTES:
        raise too_large(file)
    _check_count(data, file)
    return data


def to_json(value: Any, field: str, depth: int = 0) -> Any:
    """Copy `value` into JSON's own types. NumPy and CuPy values become numbers and lists."""
    if depth > _MAX_VALUE_DEPTH:
        raise MetadataError(f"{field} nests deeper than the limit of {_MAX_VALUE_DEPTH}")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return _to_object(value, field, depth)
    if isinstance(value, list | tuple):
        return [to_json(item, field, depth + 1) for item in value]
    if hasattr(value, "tolist") and not _would_lose_meaning(value):
        return to_json(value.tolist(), field, depth + 1)
    if isinstance(value, str | int | float) and not isinstance(value, np.generic):
        return json.loads(json.dumps(value))  # an enumeration's value
    raise TypeError(f"{field}: JSON cannot hold a value of type {type(value).__name__}")


def _would_lose_meaning(value: Any) -> bool:
    """Tell whether `tolist` is of no use: times become bare counts, and long doubles stay what they are."""
    return isinstance(value, np.generic | np.ndarray) and value.dtype.char in "MmgG"


def _to_object(value: Mapping[Any, Any], field: str, depth: int) -> Document:
    converted = {}
    for key, item in value.items():
        name = to_json(key, field, depth + 1)
        if isinstance(name, list | dict):
            raise TypeError(f"{field}: JSON cannot hold a key of type {type(key).__name__}")
        converted[name if isinstance(name, str) else json.dumps(name)] = to_json(item, field, depth + 1)
    if len(converted) < len(value):
        raise ValueError(f"{field}: two keys are the same once they are written as text")
    return converted
