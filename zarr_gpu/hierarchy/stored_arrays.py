"""From an array's documents to what the engine knows of it."""

from dataclasses import replace

from zarr_gpu.engine.deletions import LastLook
from zarr_gpu.engine.stored import StoredArray
from zarr_gpu.errors import MetadataError, UnsupportedError
from zarr_gpu.hierarchy.place import Place
from zarr_gpu.metadata.fields import Document
from zarr_gpu.metadata.model import NodeMetadata
from zarr_gpu.metadata.parse import file_of, parse_array
from zarr_gpu.metadata.v2 import may_have_nested_keys
from zarr_gpu.options import Options


def stored_array(place: Place, node: NodeMetadata, options: Options, look: LastLook | None = None) -> StoredArray:
    """`look` is from before `node` was read; by default that has just happened."""
    last_look = LastLook.now() if look is None else replace(look)
    return StoredArray(place.store, place.path, parse_array(node, place.name), options, last_look=last_look)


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
    look = replace(stored.last_look, stamp=None, document=(None, ()))  # what it saw may be older than this
    changed, old = replace(stored, metadata=metadata, last_look=look), stored.metadata
    if "layout" in vars(stored) and (metadata.grid, metadata.codecs) == (old.grid, old.codecs):
        vars(changed)["layout"] = stored.layout  # binding the codecs takes longer than all the rest
    return changed
