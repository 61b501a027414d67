"""From an array's documents to what the engine knows of it."""

from dataclasses import replace

import numpy as np

from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import KeyEncoding, NodeMetadata
from zarr_gpu.metadata.parse import file_of, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.options import Options
from zarr_gpu.stores.base import MISSING, Requests

_FLAT, _NESTED = KeyEncoding("v2", "."), KeyEncoding("v2", "/")


def stored_array(place: Place, node: NodeMetadata, options: Options) -> StoredArray:
    return StoredArray(place.store, place.path, parse_array(node, place.name), options)


def with_codecs_checked(stored: StoredArray) -> StoredArray:
    """Binds the codecs now, and not at the first read, so that a fault is reported with its file."""
    try:
        _ = stored.layout
    except (MetadataError, UnsupportedError) as error:
        file = f"{stored.name}/{file_of(stored.metadata.format, 'array')}"
        raise type(error)(str(error).replace(stored.name, file, 1)) from error.__cause__
    return stored


def with_documents(stored: StoredArray, document: Document, attributes: Document) -> StoredArray:
    """The same array after a change. It keeps the separator that was found in the store."""
    metadata = parse_array(NodeMetadata(stored.metadata.format, "array", document, attributes), stored.name)
    if may_have_nested_keys(metadata):
        metadata = replace(metadata, key_encoding=stored.metadata.key_encoding)
    return replace(stored, metadata=metadata)


def with_actual_separator(stored: StoredArray) -> StoredArray:
    """Looks at the chunk keys of a v2 array whose document does not say how they are separated."""
    if may_have_nested_keys(stored.metadata) and _encoding_in_use(stored) is _NESTED:
        return replace(stored, metadata=replace(stored.metadata, key_encoding=_NESTED))
    return stored


def _encoding_in_use(stored: StoredArray) -> KeyEncoding:
    """The first chunk nearly always tells. Otherwise a listing is followed as far as its first chunk."""
    rank = len(stored.metadata.shape)
    for encoding in (_FLAT, _NESTED):
        zero = np.zeros(1, np.int64)
        request = Requests(encoding.keys(stored.prefix, np.zeros((1, rank), np.int64)), zero, zero, zero)
        if stored.store.fetch(request, np.empty(0, np.uint8)).status[0] != MISSING:
            return encoding
    patterns = {encoding: encoding.pattern(rank) for encoding in (_FLAT, _NESTED)}
    try:
        for key, _ in stored.store.list_sizes(stored.prefix):
            for encoding, pattern in patterns.items():
                if pattern.fullmatch(key, len(stored.prefix)):
                    return encoding
    except UnsupportedError:  # the store cannot be listed
        pass
    return _FLAT
