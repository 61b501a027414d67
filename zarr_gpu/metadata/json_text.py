"""JSON text to documents and back. Bare NaN and Infinity are read and written, as zarr-python does."""

import gc
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from zarr_gpu.errors import MetadataError
from zarr_gpu.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH, MAX_METADATA_VALUES, KiB
from zarr_gpu.metadata.fields import Document, invalid, naming

# A value that we write must stay readable inside a document inside a consolidated copy.
_MAX_VALUE_DEPTH = MAX_METADATA_DEPTH - 10
# People read small documents. Indenting takes five times as long, and can triple the size.
_MAX_INDENTED_BYTES = 16 * KiB
_TOO_DEEP = f"the JSON nests deeper than the limit of {MAX_METADATA_DEPTH}"


def too_large(file: str) -> MetadataError:
    return MetadataError(f"{file}: the document is larger than the limit of {MAX_METADATA_BYTES} bytes")


def load_document(data: bytes, file: str) -> Document:
    _check_count(data, file)
    try:
        document = json.loads(data)
    except MemoryError:
        raise MetadataError(f"{file}: there is too little memory for a document of {len(data):,} bytes") from None
    except RecursionError:
        raise MetadataError(f"{file}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise MetadataError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(document, dict):
        with naming(file):
            raise invalid("the document", "a JSON object", document)
    if _nests_too_deep(document):
        raise MetadataError(f"{file}: {_TOO_DEEP}")
    return document


def _check_count(data: bytes, file: str) -> None:
    """By the marks that come before values, which is quick and takes no memory."""
    count = 0
    for start in range(0, len(data) if len(data) > MAX_METADATA_VALUES else 0, MAX_METADATA_VALUES):
        count += sum(data.count(mark, start, start + MAX_METADATA_VALUES) for mark in (b",", b"[", b"{"))
        if count > MAX_METADATA_VALUES:
            raise MetadataError(f"{file}: has more values than the limit of {MAX_METADATA_VALUES:,}")


def _nests_too_deep(document: Document) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_METADATA_DEPTH):
        if not (level := gc.get_referents(*level)):  # what the lists and objects hold, with no loop turn for each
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
    """A copy of `value` in JSON's own types. NumPy and CuPy values become numbers and lists."""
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
    """Times would turn into bare counts, and long doubles stay what they are."""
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
